"""Sending each remaining convolution to our operator, if one of its passes gains by our kernels."""

from torch.fx import Graph

from faltung.graph.patterns import editing
from faltung.graph.patterns.layer import Layer, is_fused


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not is_fused(node) and (layer := Layer.of(node)) and layer.traced.runs_our_kernels:
            editing.replace(node, layer.insert(node))
