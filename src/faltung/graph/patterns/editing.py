"""What patterns do to a graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from faltung.graph import nodes
from faltung.graph.patterns import recording
from faltung.runtime import torch_compat

_LIBRARY = torch.library.Library("faltung", "FRAGMENT")
_CASTS = ("to", "type_as", torch_compat.TO_COPY)


def emit(before: Node, function: Callable[..., Any], *args: Any) -> Any:
    """Adds `function(*args)` ahead of a node. Nodes stand for tensors, in `args` and the result.

    The new nodes will run under the caller's autocast, so they must be of operators that it leaves
    alone, or be given the types that it would choose.
    """
    given: list[Node] = []
    map_arg(args, given.append)
    with torch_compat.without_autocast():
        steps, result = recording.record(before.graph, function, *args)
    return recording.insert(before, steps, result, given)


def graph_operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an operator of a function. Inductor caches no graph that calls other functions."""

    def define(function: Callable[..., Any]) -> Any:
        def run(*arguments: Any) -> Any:
            with torch_compat.without_autocast():
                return function(*arguments)

        name = f"graph_{function.__name__}"
        _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
        return getattr(torch.ops.faltung, name).default

    return define


def replace(old: Node, new: Node) -> None:
    """For every user of `old` but `new` itself. What no longer has users stays until the end."""
    old.replace_all_uses_with(new, lambda user: user is not new)


def erase_from(first: Node) -> None:
    """Erases the node and all that depends on it, which must have been replaced."""
    for user in list(first.users):
        if user in first.users:
            erase_from(user)
    first.graph.erase_node(first)


def is_known(node: Node) -> bool:
    """Whether it calls one of torch's operators or of ours, or picks from the results of one."""
    if node.target is operator.getitem:
        return all(map(is_known, node.all_input_nodes[:1]))
    schema = nodes.schema(node)
    return schema is not None and schema.name.startswith(("aten::", "faltung::"))


def remove_unused(graph: Graph) -> None:
    def must_stay(node: Node) -> bool:
        return not is_known(node) or node.is_impure() or nodes.takes_statistics(node)

    for node in reversed(graph.nodes):
        if not node.users and not must_stay(node):
            graph.erase_node(node)


def refresh(graph: Graph) -> None:
    """Computes the nodes' values again, for the strides that they now have."""
    for node in graph.nodes:
        refresh_node(node)


def refresh_node(node: Node) -> None:
    has_inputs = is_known(node) and all(map(_has_value, node.all_input_nodes))
    if has_inputs and "unbacked_bindings" not in node.meta:
        with recording.fake_mode(node.graph), torch_compat.symbolic_kernels():
            node.meta["val"] = _value(node)


def _has_value(node: Node) -> bool:
    return nodes.traced(node) is not None


def _value(node: Node) -> Any:
    assert callable(node.target)
    if nodes.overwrites(node):
        is_first = nodes.schema(node).name.endswith("_") and isinstance(nodes.traced(node), Tensor)
        return nodes.traced(node.all_input_nodes[0] if is_first else node)
    args, kwargs = map_arg((node.args, node.kwargs), nodes.traced)
    with torch_compat.without_autocast(), torch.set_grad_enabled(needs_gradient(node)):
        value, old = node.target(*args, **kwargs), nodes.traced(node)
    # Autocast may act inside an operator, as it does in upsampling.
    return value.to(old.dtype) if isinstance(old, Tensor) else value


def needs_gradient(node: Node) -> bool:
    is_needed = any(each.requires_grad for each in nodes.traced_tensors(node))
    return is_needed and torch.is_grad_enabled()


def is_cast(node: Node) -> bool:
    """Whether it only changes a tensor from one type of float to another, of 16 bits or more."""
    if nodes.operation(node) not in _CASTS:
        return False
    before, after = nodes.traced(node.all_input_nodes[0]), nodes.traced(node)
    are_floats = all(each.is_floating_point() and each.itemsize > 1 for each in (before, after))
    return are_floats and before.device == after.device and before.dtype != after.dtype


def uncast(node: Node) -> Node:
    """The node before any casts that lose nothing."""
    while is_cast(node):
        source = node.all_input_nodes[0]
        before, after = nodes.traced(source).dtype, nodes.traced(node).dtype
        if torch.promote_types(before, after) != after:
            break
        node = source
    return node


def before_rounding(node: Node) -> Node:
    """A weight as it was before autocast."""
    return node.all_input_nodes[0] if is_cast(node) else node
