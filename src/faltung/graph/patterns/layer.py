"""A convolution in a graph, with whatever patterns have fused into it."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from faltung.conv import ConvOptions, fused
from faltung.errors import ArgumentError
from faltung.fusion.stages import Epilogue
from faltung.graph import nodes
from faltung.graph.patterns import editing

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Layer(fused.Layer):
    """It has nodes for its tensors, and its padding is a pair for each axis."""

    @classmethod
    def of(cls, node: Node) -> "Layer | None":
        """If the node is a convolution of a batch that is not empty, or a fused layer."""
        if is_fused(node):
            return cls._make(cls.parse(*node.args))  # type: ignore[arg-type]
        if nodes.operation(node) not in _CONVOLUTIONS + _TRANSPOSED:
            return None
        given = nodes.arguments(node)
        input, weight = nodes.traced(given["input"]), nodes.traced(given["weight"])
        is_batch = input.dim() == weight.dim() and 0 not in nodes.example_sizes(input.shape)
        if not (is_batch and weight.dtype in _DTYPES and (options := _options(node, given))):
            return None
        layer = cls(given["input"], given["weight"], options, epilogue=Epilogue(bias=given["bias"]))
        try:
            layer.traced.forward_pass()
        except ArgumentError:
            return None
        return layer

    @classmethod
    def at(cls, node: Node) -> "Layer":
        """For a node that is known to be one."""
        layer = cls.of(node)
        assert layer is not None
        return layer

    @property
    def traced(self) -> fused.Layer:
        """With the values of its nodes."""
        tensors, text = self.flat()
        return fused.Layer.parse(map_arg(tensors, nodes.traced), text)

    @property
    def needs_gradient(self) -> bool:
        return self.traced.needs_gradient

    @property
    def microseconds(self) -> float:
        return self.traced.microseconds

    def insert(self, before: Node) -> Any:
        """Its node, or with statistics a node for each of its three results."""
        tensors, text = self.flat()
        return editing.emit(before, lambda *given: fused.Layer.parse(given, text).run(), *tensors)

    def replace(self, old: Node) -> Any:
        """Takes the place of another layer, which has statistics only if this one has."""
        new = self.insert(old)
        if not isinstance(nodes.traced(old), tuple):
            editing.replace(old, new if isinstance(new, Node) else new[0])
        for pick in list(old.users):
            editing.replace(pick, new[pick.args[1]])
        editing.erase_from(old)
        return new


def is_fused(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) is torch.ops.faltung.fused_layer


def _options(node: Node, given: dict[str, Any]) -> ConvOptions | None:
    """None if one of them is symbolic."""
    taps = nodes.traced(given["weight"]).shape[2:]
    is_transposed = nodes.operation(node) in _TRANSPOSED or given.get("transposed", False)

    def per_axis(name: str) -> tuple[Any, ...]:
        values = tuple(given[name]) if isinstance(given[name], list | tuple) else (given[name],)
        return values * len(taps) if len(values) == 1 else values

    stride, dilation, groups = per_axis("stride"), per_axis("dilation"), given["groups"]
    extra = per_axis("output_padding") if is_transposed else ()
    sides = taps if isinstance(given["padding"], str) else per_axis("padding")
    if not all(isinstance(number, int) for number in (*stride, *dilation, groups, *extra, *sides)):
        return None
    if isinstance(given["padding"], str):
        is_same = given["padding"] == "same"
        totals = [step * (size - 1) * is_same for size, step in zip(taps, dilation, strict=True)]
    else:
        totals = [2 * side for side in sides]
    padding = tuple((total // 2, total - total // 2) for total in totals)
    return ConvOptions(stride, padding, dilation, groups, extra or None)
