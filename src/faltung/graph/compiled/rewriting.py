"""Taking one of Dynamo's graphs through the patterns."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from faltung.graph import layouts, patterns
from faltung.graph.compiled import fences, operators, overwrites
from faltung.runtime import machines

_OF_INTEREST = re.compile("conv|batch_norm|instance_norm|group_norm|faltung")
_TRANSFORMS = re.compile("increment_nesting|dual_level")  # Our operators have no rules for those.
# Where gradients are off at first, a copy of an input at the graph's start would cut its gradient.
_SWITCHES_GRADIENTS = re.compile("set_grad_enabled")


def rewrite(module: fx.GraphModule, chosen: Iterable[patterns.Pattern] = patterns.PATTERNS) -> bool:
    """In place. Gives False if it has left the graph alone."""
    graph = module.graph
    if not _is_suitable(module):
        return False
    operators.lower(module, lambda checkpointed: rewrite(checkpointed, chosen))
    overwrites.remove(graph)
    with fences.standing(graph):
        layouts.reshape_for_views(graph)
        patterns.rewrite(graph, chosen)
    for node in graph.nodes:
        if "val" in node.meta:
            node.meta.setdefault("example_value", node.meta.pop("val"))
    graph.lint()
    module.recompile()
    return True


def _is_suitable(module: fx.GraphModule) -> bool:
    found = [n for m in module.modules() if isinstance(m, fx.GraphModule) for n in m.graph.nodes]
    calls = " ".join(str(node.target) for node in found if node.op.startswith("call"))
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return (
        bool(_OF_INTEREST.search(calls))
        and not (_TRANSFORMS.search(calls) or any(map(_reshapes_in_place, found)))
        and (torch.is_grad_enabled() or not _SWITCHES_GRADIENTS.search(calls))
        and any(map(operators.is_plain_tensor, values))
        and not any(isinstance(machines.describe(d), machines.Unserved) for d in devices)
    )


def _reshapes_in_place(node: fx.Node) -> bool:
    """As `unsqueeze_` does, after which the values of earlier nodes would be wrong."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    name = str(name).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)
