"""The bias of a shortcut's convolution, moved to the layer that adds the shortcut.

cuDNN leaves a bias to a pass of its own, and two biases of one sum have the same gradient.
"""

from torch.fx import Graph, Node

from faltung.graph import nodes
from faltung.graph.patterns import editing, producers
from faltung.graph.patterns.layer import Layer, is_fused


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if (user := adder_of(node)) and producers.cost_of_bias(node) > 0:
            _, moved = producers.without_bias(node)
            layer = Layer.at(user)
            dtype = nodes.traced(layer.weight).dtype
            own = editing.before_rounding(layer.epilogue.bias)
            bias = editing.emit(user, lambda a, b, dtype=dtype: (a + b).to(dtype), own, moved)
            layer._replace(epilogue=layer.epilogue._replace(bias=bias)).replace(user)


def adder_of(node: Node) -> Node | None:
    """Its only user, if that is a layer with a bias, which has the node only for its residual."""
    if not ((user := nodes.only_user(node)) and is_fused(user)):
        return None
    layer = Layer.at(user)
    is_added = layer.epilogue.residual is node and layer.flat()[0].count(node) == 1
    return user if is_added and layer.epilogue.bias is not None else None
