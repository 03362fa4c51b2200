"""One memory format, channels last, for the whole region around a graph's convolutions.

Tensor cores want channels last. Given anything else, cuDNN transposes on the way into every layer
and on the way out. This turns the layers, and copies each feature map once, where it enters.

Some operators inside, such as torch's group norm, would turn it back. Later patterns absorb most
of them, so here they only count as channels last, and layout_edges.py deals with those that remain.
"""

from torch.fx import Graph, Node

from faltung.graph import nodes
from faltung.graph.patterns import editing, feature_maps, regions
from faltung.graph.patterns.layer import Layer

# Inductor turns most images channels last by itself, and the estimates allow for that, but not for
# the copies that our norms would then need. So the model's format has to be clearly faster.
_PREFERENCE = 1.25


def rewrite(graph: Graph) -> None:
    layers = {
        node: layer
        for node in graph.nodes
        if (layer := Layer.of(node)) and any(map(regions.has_two_formats, (node, layer.input)))
    }
    region = regions.ahead_of(layers)
    if not layers or not _pays(layers, region):
        return
    for node in list(graph.nodes):
        editing.refresh_node(node)
        readers = regions.readers(node, region)
        if node in layers and (layer := Layer.of(node)):
            editing.replace(node, layer._replace(channels_last=True).insert(node))
        elif not readers or regions.is_channels_last(node):
            continue
        elif nodes.operation(node) == "contiguous" and region[node]:
            node.replace_all_uses_with(node.all_input_nodes[0], readers.__contains__)
        elif region.get(node):
            node.meta["val"] = regions.to_channels_last(nodes.traced(node))
        else:
            copy = editing.emit(node.next, regions.to_channels_last, node)
            node.replace_all_uses_with(copy, readers.__contains__)


def _pays(layers: dict[Node, Layer], region: dict[Node, list[Node]]) -> bool:
    as_given = turned = 0.0
    for layer in layers.values():
        traced = layer.traced
        input, weight = map(regions.to_channels_last, (traced.input, traced.weight))
        as_given += traced.microseconds
        turned += traced._replace(input=input, weight=weight, channels_last=True).microseconds
    entries = {each for read in region.values() for each in read if not region.get(each)}
    edges = (entries - layers.keys()) | _exits(layers)
    copied = [node for node in edges if not regions.is_channels_last(node)]
    return turned + sum(map(feature_maps.copy_microseconds, copied)) < _PREFERENCE * as_given


def _exits(layers: dict[Node, Layer]) -> set[Node]:
    """The feature maps after the layers that go to what may need the model's format."""
    after, waiting = set[Node](), list(layers)
    while waiting:
        if (node := waiting.pop()) not in after and regions.has_two_formats(node):
            after.add(node)
            waiting += filter(regions.takes_either_format, node.users)
    return {node for node in after if not all(map(editing.is_known, node.users))}
