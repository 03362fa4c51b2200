"""Removing what changes no value, and would only stand between the parts of another pattern.

That is dropout with no chance of dropping, a factor of 1, a term of 0, a copy, an `expand`
that broadcasting would do, a cast there and back, and one that autocast repeats for each user.
"""

from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph import nodes
from faltung.graph.patterns import editing


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        # A result must not become an input's or another result's memory.
        if (same := _equal_to(node)) and not any(user.op == "output" for user in node.users):
            editing.replace(node, same)
            graph.erase_node(node)  # Dropout counts as random, and would stay.


def _equal_to(node: Node) -> Node | None:
    name = nodes.operation(node)
    if not name or nodes.overwrites(node) or not node.all_input_nodes:
        return None
    given, source = nodes.arguments(node), node.all_input_nodes[0]
    if name in nodes.DROPOUTS:
        is_equal = given["train"] is False or given["p"] == 0
    elif name in ("mul", "div"):
        is_equal = given["other"] == 1 and given.get("rounding_mode") is None
    elif name in ("expand", "expand_as"):
        is_equal = all(_broadcasts(user, node) for user in node.users)
    elif name in ("add", "sub"):
        is_equal = given["other"] == 0
    elif editing.is_cast(node) and (first := _first_alike(node, source)) is not node:
        return first
    elif editing.is_cast(node):
        is_equal, source = True, editing.uncast(source)
    else:
        is_equal = name in ("clone", "alias")
    before, after = nodes.traced(source), nodes.traced(node)
    is_equal = is_equal and isinstance(before, Tensor) and before.dtype == after.dtype
    return source if is_equal else None


def _broadcasts(user: Node, expanded: Node) -> bool:
    """Whether its other operand has the shape of the expanded one."""
    others = [nodes.traced(each) for each in user.all_input_nodes if each is not expanded]
    is_product = nodes.operation(user) in ("mul", "div") and not nodes.overwrites(user)
    shapes = [str(each.shape) for each in others if isinstance(each, Tensor)]
    has_axes = nodes.traced(expanded.all_input_nodes[0]).dim() > 0  # A scalar promotes otherwise.
    return is_product and has_axes and shapes == [str(nodes.traced(expanded).shape)]


def _first_alike(cast: Node, source: Node) -> Node:
    """Others may change what the graph does not compute itself, between two casts of it."""
    others = filter(editing.is_cast, source.users) if editing.is_known(source) else [cast]
    dtype = nodes.traced(cast).dtype
    return min(each for each in others if nodes.traced(each).dtype == dtype)
