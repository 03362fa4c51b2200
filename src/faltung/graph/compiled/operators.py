"""Turning Dynamo's calls of torch's functions into ATen operators, as `torch.export` has them.

Norms and convolutions stay whole, and autocast's casts become nodes. Each call is recorded by
itself, so one that is not understood stays as Dynamo wrote it.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node, map_arg

from faltung import conv
from faltung.graph import nodes
from faltung.graph.patterns import recording
from faltung.runtime import torch_compat

# Their functions do nothing but call operators. Others may hold an autograd function, or a switch.
_PLAIN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "einops.einops")
_SWITCHES_GRADIENTS = ("requires_grad_", "detach_", "retain_grad", "register_hook")


def lower(module: fx.GraphModule, rewrite: Callable[[fx.GraphModule], object]) -> None:
    """Gives each node its value. `rewrite` is for the graphs of activation checkpoints."""
    graph, contexts = module.graph, dict[Node, Any]()
    for node in graph.nodes:
        node.meta["val"] = node.meta.get("example_value")
    with _keeping_modes():
        for node in list(graph.nodes):
            # A cast that is not repeated would have no node.
            torch.set_autocast_cache_enabled(False)
            if node.target in torch_compat.MODE_SWITCHES:
                contexts[node] = node.target(*map_arg(node.args, contexts.get))
            elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
                rewrite(getattr(module, node.args[0].target))
            elif node.target is operator.getitem and isinstance(node.args[0], tuple | list):
                node.replace_all_uses_with(node.args[0][node.args[1]])
                graph.erase_node(node)
            elif _is_plain_call(node):
                with contextlib.suppress(recording.Unrecordable):
                    _lower(node)
    # Unused queries would count as users of the tensors that they measure.
    for node in reversed(graph.nodes):
        if not node.users and is_query(node) and "unbacked_bindings" not in node.meta:
            graph.erase_node(node)


def is_plain_tensor(value: Any) -> bool:
    """Whether it stands for a dense tensor of no subclass, whose sizes patterns can compute."""
    if not (isinstance(value, Tensor) and torch_compat.is_fake(value)):
        return False
    is_dense = value.layout == torch.strided and not value.is_nested
    return is_dense and all(_has_example(n) and recording.can_compute(n) for n in value.shape)


def is_query(node: Node) -> bool:
    """Whether it only gives sizes or numbers."""
    kinds = (torch.Size, int, torch.SymInt, torch.SymFloat, torch.SymBool)
    is_call = node.op.startswith("call") and not node.is_impure()
    return is_call and isinstance(nodes.traced(node), kinds)


def _has_example(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or torch_compat.size_hint(size, unknown=-1) > 0


@contextlib.contextmanager
def _keeping_modes() -> Iterator[None]:
    """A graph may end inside a block of autocast."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        yield


def _is_plain_call(node: Node) -> bool:
    if node.op == "call_method":
        is_plain = node.target not in _SWITCHES_GRADIENTS
    else:
        home = getattr(node.target, "__module__", None) or ""
        homes = (*_PLAIN_MODULES, operator.add.__module__, *torch_compat.OPERATOR_MODULES)
        is_plain = node.op == "call_function" and home in homes
    results = torch_compat.tree_leaves(nodes.traced(node))
    inputs = [nodes.traced(each) for each in node.all_input_nodes]
    return (
        is_plain
        and not ("unbacked_bindings" in node.meta or node.kwargs.get("requires_grad"))
        and (all(map(is_plain_tensor, results)) or node.target is operator.setitem)
        and all(is_plain_tensor(value) or _is_number(value) for value in inputs)
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat) and _has_example(value)


def _lower(node: Node) -> None:
    def call(args: Any, kwargs: Any) -> Any:
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        assert callable(node.target)
        is_ours = node.target is torch.ops.faltung.convolution
        result = conv.in_torch_operators(*args) if is_ours else None
        return node.target(*args, **kwargs) if result is None else result

    steps, result = recording.record(node.graph, call, node.args, node.kwargs)
    new = recording.insert(node, steps, result, node.all_input_nodes)
    if isinstance(new, Node):
        new.meta.setdefault("example_value", node.meta.get("example_value"))
    for user in list(node.users):
        given = (user.args, user.kwargs)
        user.args, user.kwargs = map_arg(given, lambda each: new if each is node else each)
    node.graph.erase_node(node)
