"""Questions about the feature maps of a graph, and about what moving them costs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from faltung.conv import fused
from faltung.graph import nodes
from faltung.graph.patterns import editing
from faltung.runtime.layout import Operand


def operand(node: Node) -> Operand:
    """Its value at the sizes that were traced. This adds no guard on them."""
    value = nodes.traced(node)
    shape, strides = map(nodes.example_sizes, (value.shape, value.stride()))
    return Operand(shape, strides, value.dtype, value.device)


def copy_microseconds(node: Node) -> float:
    """The estimate for one pass that reads and writes it, and for another over its gradient."""
    layout, passes = operand(node), 1 + editing.needs_gradient(node)
    return passes * fused.pointwise_microseconds(2 * layout.bytes, layout.device)


class Uncast(NamedTuple):
    """A node, and the types to which its value is then cast in turn."""

    node: Node
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, node: Node) -> "Uncast":
        dtypes = [nodes.traced(node).dtype]
        while editing.is_cast(node):
            node = node.all_input_nodes[0]
            dtypes.insert(0, nodes.traced(node).dtype)
        return cls(node, tuple(dtypes))

    def skipping(self, before: Node) -> Node:
        """The casts of the node's input instead, for a node that only moves values about."""
        source = editing.uncast(self.node.all_input_nodes[0])
        for dtype in self.dtypes:
            if torch.promote_types(nodes.traced(source).dtype, dtype) != dtype:
                source = editing.emit(before, _cast_to(dtype), source)
        return editing.emit(before, _cast_to(self.dtypes[-1]), source)


def _cast_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(dtype)
