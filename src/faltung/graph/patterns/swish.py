"""`x * sigmoid(x)` as the one activation that it is, so that other patterns can fuse it."""

import torch.nn.functional as F
from torch.fx import Graph

from faltung.graph import nodes
from faltung.graph.patterns import editing


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if nodes.operation(node) == "sigmoid" and (user := nodes.only_user(node)):
            x = node.all_input_nodes[0]
            is_product = nodes.operation(user) == "mul" and set(user.all_input_nodes) == {x, node}
            if is_product and nodes.traced(x).is_floating_point():
                editing.replace(user, editing.emit(user, F.silu, x))
