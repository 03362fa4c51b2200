"""What comes before and after a convolution's sums, as values.

    x ──► Prologue ──► padding, sums ──► Epilogue ──► y, and its statistics

In a `Problem` their fields are `Operand`s. With tensors in the same places, `apply` computes them
in torch's operators: that is both their definition, and the plain pass that the planner adds for
an algorithm that does not fuse them. Every tensor but the bias broadcasts to the feature map.
"""

import enum
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.fusion.activations import IDENTITY, Activation
from faltung.runtime.layout import Operand


class Prologue(NamedTuple):
    """`gate · activation((x - mean) · scale · pixel_scale + (other - other_mean) · other_scale +
    shift)`, without the terms that are None.

    A batch, instance or group norm is a mean, a scale and a shift for each sample and channel. Its
    gradient also reads an `other` feature map. A norm over channels has a `pixel_scale`, and
    squeeze-and-excite a `gate`. With a feature map `beside` it, x is the two side by side along
    channels, as after a U-Net's skip connection.
    """

    mean: Any = None
    scale: Any = None
    pixel_scale: Any = None
    other: Any = None
    other_mean: Any = None
    other_scale: Any = None
    shift: Any = None
    activation: Activation = IDENTITY
    gate: Any = None
    beside: Any = None

    def apply(self, x: Tensor) -> Tensor:
        return _times(self.activation.apply(self.before_activation(x)), self.gate)

    def before_activation(self, x: Tensor) -> Tensor:
        x = _times(self.centred(x), self.scale, self.pixel_scale)
        if self.other is not None:
            x = x + _times(_centred(self.other, self.other_mean), self.other_scale)
        return x if self.shift is None else x + self.shift

    def centred(self, x: Tensor) -> Tensor:
        return _centred(x if self.beside is None else torch.cat([x, self.beside], 1), self.mean)


class Slope(NamedTuple):
    """For dgrad: what carries a gradient back through a prologue's gate and activation."""

    input: Any
    prologue: Prologue


class Statistics(enum.Enum):
    """Two more outputs: the mean and the sum of squared deviations, over the other axes.

    After a `Slope` they are Σdz and Σdz·(x - mean), which a norm's gradient needs. For each pixel,
    dz is first multiplied by its channel's scale.
    """

    CHANNELS = "for each sample and channel"
    PIXELS = "for each sample and pixel"

    def axes(self, dims: int) -> tuple[int, ...]:
        return tuple(range(2, dims)) if self is Statistics.CHANNELS else (1,)

    def layout(self, output: Operand) -> Operand:
        axes = self.axes(len(output.shape))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(output.shape))
        dtype = torch.promote_types(output.dtype, torch.float32)
        return output._replace(dtype=dtype).dense(False, shape)


class Epilogue(NamedTuple):
    """`activation(sums · scale + bias + residual) · slope`. The fields are in the order of use."""

    scale: Any = None
    bias: Any = None  # for each channel, or for each channel and position
    residual: Any = None
    activation: Activation = IDENTITY
    slope: Slope | None = None
    statistics: Statistics | None = None

    @property
    def parts(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v is not None and v != IDENTITY}

    def split(self, fusible: Collection[str], dtype: torch.dtype) -> tuple["Epilogue", "Epilogue"]:
        """The longest beginning that a kernel can fuse, and the rest.

        Its operands must have `dtype`, unless "types" is among what is `fusible`.
        """
        fused, rest = dict[str, Any](), dict[str, Any]()
        if self.statistics and "statistics" not in fusible:  # They are sums of the slope's input.
            fusible = [name for name in fusible if name != "slope"]
        for name, part in self.parts.items():
            fits = "types" in fusible or getattr(part, "dtype", dtype) == dtype
            fits &= name in fusible
            (fused if fits and not rest else rest)[name] = part
        return Epilogue(**fused), Epilogue(**rest)

    def apply(self, sums: Tensor, dtype: torch.dtype | None = None, inplace: bool = False) -> Any:
        """The output in `dtype`, or a tuple of that and its statistics."""
        dtype = dtype or sums.dtype
        types = [t.dtype for t in (self.scale, self.bias, self.residual) if t is not None]
        sums = sums.to(functools.reduce(torch.promote_types, [sums.dtype, dtype, *types]))
        add = Tensor.add_ if inplace else Tensor.add
        sums = _times(sums, self.scale)
        if self.bias is not None:
            sums = add(sums, per_channel(self.bias, sums.dim() - 2))
        if self.residual is not None:
            sums = add(sums, self.residual)
        sums = self.activation.apply(sums, inplace)
        if self.slope is not None:
            x, prologue = self.slope
            slope = prologue.activation.slope(torch, prologue.before_activation(widened(x)))
            sums = _times(sums, slope, prologue.gate)
        output = sums.to(dtype)
        return output if self.statistics is None else (output, *self.statistics_of(output))

    def statistics_of(self, output: Tensor) -> list[Tensor]:
        if (statistics := self.statistics) is None:
            return []
        values, axes = widened(output), statistics.axes(output.dim())
        if self.slope is None:
            mean = values.mean(axes, keepdim=True)
            return [mean, (values - mean).square().sum(axes, keepdim=True)]
        x, prologue = self.slope
        values = _times(values, prologue.scale) if statistics is Statistics.PIXELS else values
        terms = (values, values * prologue.centred(widened(x)))
        return [term.sum(axes, keepdim=True) for term in terms]


def operands(stage: Prologue | Slope | Epilogue, prefix: str = "") -> dict[str, Operand]:
    """Those that it has, by the names that they have in a plan."""
    found: dict[str, Operand] = {}
    for name, field in stage._asdict().items():
        if isinstance(field, Prologue | Slope):
            found |= operands(field, f"{prefix}{name}_")
        elif isinstance(field, Operand):
            found[prefix + name] = field
    return found


def filled(stage: Any, tensors: Iterator[Any]) -> Any:
    """With tensors, or buffers, in the place of its operands, in their order."""

    def fill(field: Any) -> Any:
        if isinstance(field, Prologue | Slope):
            return filled(field, tensors)
        return next(tensors) if isinstance(field, Operand) else field

    return stage._make(map(fill, stage))


def per_channel(bias: Tensor, dims: int) -> Tensor:
    """`bias`, shaped to broadcast over a batch of feature maps with `dims` axes."""
    return bias.reshape(-1, *[1] * dims) if bias.dim() == 1 else bias


def widened(x: Tensor) -> Tensor:
    """In at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _centred(x: Tensor, mean: Tensor | None) -> Tensor:
    return x if mean is None else x - mean


def _times(x: Tensor, *factors: Any) -> Tensor:
    return functools.reduce(torch.mul, [factor for factor in factors if factor is not None], x)
