"""The region around a graph's convolutions: the operators that work in either memory format."""

import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Node

from faltung.fusion.activations import DEFINITIONS
from faltung.graph import nodes
from faltung.graph.patterns import editing, feature_maps
from faltung.graph.patterns.layer import Layer
from faltung.runtime.layout import in_format

# Those that torch defines by other operators have no tag.
_POINTWISE = (*DEFINITIONS, "hardtanh", "prelu", "softplus", "clip", "to", "type_as", "dropout")
_NORMS = ("batch_norm", "instance_norm", "group_norm")
_OTHERS = (*_NORMS, "cat", "concat", "pad", "slice", "narrow", "clone", "contiguous", "glu")
_FAMILIES = ("upsample", "pool", "conv")


def has_two_formats(node: Node) -> bool:
    """Whether it is a batch of feature maps, with several channels and several positions."""
    value = nodes.traced(node)
    if not (isinstance(value, Tensor) and value.is_floating_point() and 3 <= value.dim() <= 5):
        return False
    _, channels, *size = nodes.example_sizes(value.shape)
    return value.layout == torch.strided and min(channels, math.prod(size)) > 1


def is_channels_last(node: Node) -> bool:
    return feature_maps.operand(node).is_channels_last


def is_pointwise(node: Node) -> bool:
    """Its result has its inputs' format, and their gradients have the format of its own."""
    name = nodes.operation(node)
    return bool(name) and (name in _POINTWISE or torch.Tag.pointwise in node.target.tags)  # type: ignore[union-attr]


def is_ours(node: Node) -> bool:
    return editing.is_known(node) and not nodes.operation(node) and node.target != operator.getitem


def takes_either_format(node: Node) -> bool:
    """Whether its result has the axes of its inputs, and would as soon have their format."""
    if node.target is operator.getitem:
        return takes_either_format(node.all_input_nodes[0])
    name = nodes.operation(node)
    is_listed = name in _OTHERS or any(word in name for word in _FAMILIES)
    return is_listed or is_pointwise(node) or is_ours(node)


def feature_maps_into(node: Node) -> list[Node]:
    """The feature maps that a node of the region reads, other than weights and broadcast ones."""
    if node.target is operator.getitem:
        return node.all_input_nodes[:1]
    read = node.all_input_nodes
    if layer := Layer.of(node):
        read = [*filter(None, (layer.input, layer.prologue.beside, layer.epilogue.residual))]
    dims = nodes.traced_tensors(node)[0].dim()
    maps = [each for each in read if has_two_formats(each) and nodes.traced(each).dim() == dims]
    return [each for each in maps if 0 not in feature_maps.operand(each).strides]


def ahead_of(layers: Iterable[Node]) -> dict[Node, list[Node]]:
    """The layers and all that leads to them in either format, each with its feature maps."""
    region, waiting = dict[Node, list[Node]](), list(layers)
    while waiting:
        if (node := waiting.pop()) not in region:
            region[node] = feature_maps_into(node)
            waiting += filter(takes_either_format, region[node])
    return region


def readers(node: Node, region: dict[Node, list[Node]]) -> list[Node]:
    return [user for user in node.users if has_two_formats(node) and node in region.get(user, ())]


def to_channels_last(tensor: Tensor) -> Tensor:
    return in_format(tensor, channels_last=True)
