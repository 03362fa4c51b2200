"""A depthwise pass in the one form that its kernels know: a 3D stencil from source to target.

The forward pass slides the filter over the input. The input gradient slides the flipped filter
over the output gradient, upsampled by the stride; the kernels skip the zeros that this implies.
The weight gradient walks the forward stencil, with the output gradient as a target that it reads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.conv.epilogue import Activation
from faltung.conv.problem import Geometry, Pass
from faltung.runtime.borders import Border
from faltung.runtime.layout import WIDEST_ACCESS, Operand, Shape
from faltung.runtime.sizes import reach

# What a back end makes of a stencil. Weights and biases are contiguous.
Apply = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
"""(source, weight, bias, residual) -> target"""
Weights = Callable[[Tensor, Tensor], Tensor]
"""(source, target) -> weight gradient"""


class Axis(NamedTuple):
    """Tap t of target i reads source `(i * stride + t * dilation - padding) / upsampling`.

    Where that is no whole number, it reads zero.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    upsampling: int = 1
    padding: int = 0

    @property
    def reach(self) -> int:
        return reach(self.taps, self.dilation)


class View(NamedTuple):
    """Sizes and strides, in elements, of a tensor with five axes."""

    samples: int = 0
    channels: int = 0
    planes: int = 0
    rows: int = 0
    cols: int = 0
    sample_stride: int = 0
    channel_stride: int = 0
    plane_stride: int = 0
    row_stride: int = 0
    col_stride: int = 0


class Map(NamedTuple):
    """A batch of feature maps as a kernel sees it."""

    view: View
    pack: int  # how many neighbours along the innermost axis one aligned access can move


class Stencil(NamedTuple):
    """Filter f joins source channel `f // fan_out` to target channel `f // fan_in`.

    One of the two fans is 1. Filters lie one after another in memory, in torch's order.
    """

    planes: Axis
    rows: Axis
    cols: Axis
    border: Border
    flipped: bool
    fan_in: int
    fan_out: int
    source: Map
    target: Map
    channels_last: bool
    dtype: torch.dtype
    device: torch.device
    has_bias: bool = False
    residual: Map | None = None
    activation: Activation = Activation.IDENTITY

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.planes, self.rows, self.cols

    @property
    def filters(self) -> int:
        return self.target.view.channels * self.fan_in

    @property
    def taps(self) -> int:
        return self.planes.taps * self.rows.taps * self.cols.taps


def axes_of(geometry: Geometry, pass_: Pass) -> tuple[Axis, Axis, Axis]:
    """The stencil's planes, rows and columns."""
    axes = [Axis(), Axis()]
    for index in _working_axes(geometry):
        taps, stride = geometry.filter_size[index], geometry.stride[index]
        dilation = geometry.dilation[index] if taps > 1 else 1
        before = geometry.before[index]
        if pass_ == Pass.INPUT_GRADIENT:
            axes.append(Axis(taps, 1, dilation, stride, geometry.reach[index] - 1 - before))
        else:
            axes.append(Axis(taps, stride, dilation, 1, before))
    return axes[-3], axes[-2], axes[-1]


def map_of(operand: Operand, geometry: Geometry, channels_last: bool) -> Map:
    """`operand`, which has the shape of the geometry's input or output, with five axes."""
    kept = [2 + index for index in _working_axes(geometry)]
    missing = 3 - len(kept)

    def lifted(values: Shape, filler: int) -> Shape:
        return (*values[:2], *[filler] * missing, *(values[axis] for axis in kept))

    sizes = lifted(operand.shape, 1)
    axes = zip(sizes, lifted(operand.strides, 0), strict=True)
    strides = [stride if size > 1 else 0 for size, stride in axes]
    innermost = 1 if channels_last else 4
    if sizes[innermost] == 1:
        strides[innermost] = 1
    pack = 1
    if strides[innermost] == 1:
        outer_strides = strides[:innermost] + strides[innermost + 1 :]
        aligned = math.gcd(WIDEST_ACCESS, operand.misalignment) // operand.dtype.itemsize
        pack = math.gcd(aligned, sizes[innermost], *outer_strides)
    return Map(View(*sizes, *strides), pack)


def _working_axes(geometry: Geometry) -> list[int]:
    """The spatial axes along which anything happens, so that a lone column becomes a row."""
    lengths = zip(geometry.input_shape[2:], geometry.before, geometry.after, strict=True)
    working = [index for index, length in enumerate(lengths) if length != (1, 0, 0)]
    return working or [geometry.dims - 1]
