"""Changing a captured graph, so that each new node is traced and marked as the others are."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from faltung.graph import lowering, nodes
from faltung.graph.inputs import Inputs
from faltung.graph.randomness import OwnRandomNumbers

Key = TypeVar("Key")
Probe = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and arguments that include nodes


def call(target: Any, first: Node, *others: Any, like: Node | None = None) -> Node:
    """A new node, at the graph's point of insertion.

    With `like`, which has its shape and type, it is not traced. `pad` cannot be, on symbolic sizes.
    """
    node = first.graph.call_function(target, (first, *others))
    node.meta["val"] = nodes.traced(like) if like else target(*fx.map_arg(node.args, nodes.traced))
    nodes.mark_if_constant(node)
    return node


def constant(value: Tensor, like: Node) -> Node:
    """A new weight. `value` must have the type and the device of `like`."""
    module = like.graph.owning_module
    assert module is not None
    count = len(list(module.named_buffers(remove_duplicate=False)))
    module.register_buffer(name := f"constant_{count}", value)
    node = like.graph.get_attr(name)
    node.meta["val"] = nodes.traced(like).new_empty(value.shape)
    nodes.mark_weight(node, value)
    return node


def observe(module: fx.GraphModule, probes: dict[Key, Probe], inputs: Inputs) -> dict[Key, Any]:
    """What each function gives for its nodes' values, in one run of a copy of the graph."""
    module, copies = nodes.copy(module)
    calls = []
    for function, args in probes.values():
        calls.append(module.graph.call_function(function, fx.map_arg(args, copies.__getitem__)))
        max(calls[-1].all_input_nodes).append(calls[-1])  # No value is kept for longer than needed.
    module.graph.output_node().args = (calls,)
    finish(module)
    with OwnRandomNumbers():
        return dict(zip(probes, lowering.plain(module).forward(*inputs.operands), strict=True))


def finish(module: fx.GraphModule) -> None:
    """Drops what nothing reads, and restores that no operator overwrites what another can see."""
    module.graph.eliminate_dead_code(_must_stay)
    for node in list(module.graph.nodes):
        if nodes.overwrites(node) and len((target := node.all_input_nodes[0]).users) > 1:
            with module.graph.inserting_before(node):
                node.update_arg(0, call(torch.ops.aten.clone.default, target))
    module.recompile()


def _must_stay(node: Node) -> bool:
    return nodes.is_random(node) or (node.is_impure() and not nodes.overwrites(node))
