"""Removing what changes no value, and would only stand between the parts of another pattern.

That is dropout with no chance of dropping, a factor of 1, a copy, and a cast there and back.
"""

from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph import nodes
from faltung.graph.patterns import editing

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def rewrite(graph: Graph) -> None:
    for node in graph.nodes:
        # A result must not become an input's or another result's memory.
        if (same := _equal_to(node)) and not any(user.op == "output" for user in node.users):
            editing.replace(node, same)


def _equal_to(node: Node) -> Node | None:
    name = nodes.operation(node)
    if not name or nodes.overwrites(node) or not node.all_input_nodes:
        return None
    given, source = nodes.arguments(node), node.all_input_nodes[0]
    if name in _DROPOUTS:
        is_equal = given["train"] is False or given["p"] == 0
    elif name in ("mul", "div"):
        is_equal = given["other"] == 1 and given.get("rounding_mode") is None
    elif editing.is_cast(node):
        is_equal, source = True, editing.uncast(source)
    else:
        is_equal = name in ("clone", "alias")
    before, after = nodes.traced(source), nodes.traced(node)
    return (
        source if is_equal and isinstance(before, Tensor) and before.dtype == after.dtype else None
    )
