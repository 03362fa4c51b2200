"""The kernel parameters that describe feature maps and axes. Strides count elements.

`Fixed` numbers are compiled in, and those that vary with the size of a feature map never are.
"""

import math
from typing import NamedTuple

from faltung.runtime.axis import Axis
from faltung.runtime.cuda.triton import Fixed, Multiple
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import ceil_div

# Tiles and windows overhang the tensors, so offsets need headroom below 2^31.
_MOST_IN_32_BITS = 2**31 - 2**24


class Length(NamedTuple):
    """`n // value` is `2 * n * reciprocal >> 32 + shift`, for any n below 2^31."""

    value: int
    reciprocal: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Length":
        shift = (value - 1).bit_length()
        return cls(value, ceil_div(2 ** (31 + shift), value), shift)


class Precision(NamedTuple):
    """How tiles are multiplied."""

    name: str  # Triton's
    rounds_windows: bool = False  # to TF32, in the kernel
    rounds_others: bool = False
    is_halved: bool = False  # since the largest floats would round up to a bfloat16 infinity

    @classmethod
    def of(cls, name: str) -> "Precision":
        return cls(name, is_halved=name.startswith("bf16"))


class View(NamedTuple):
    sample: int
    channel: int
    axes: tuple[int, ...]
    run: int  # how many rows of a tile lie next to each other in memory, aligned
    is_turned: bool  # whether rows lie closer together than channels


class FeatureMap(NamedTuple):
    pack: int  # the elements to which its accesses are aligned
    view: View

    @classmethod
    def of(cls, operand: Operand, channels: int, rows_are_positions: bool = False) -> "FeatureMap":
        """`channels` are those of a group. With `rows_are_positions`, a tile's rows skip none."""
        axes = zip(operand.shape, operand.strides, strict=True)
        sample, channel, *strides = (stride if size > 1 else 0 for size, stride in axes)
        if channel == 1 and channels > 1:
            pack = operand.pack(channels, sample, *strides)
            outer = [Multiple(stride, pack) for stride in (sample, *strides)]
            view = View(outer[0], Fixed(1), tuple(outer[1:]), Fixed(1), False)
            return cls(pack, view)
        run = 1
        if rows_are_positions:
            stretch, gaps = 1, list[int]()
            for size, stride in zip(operand.shape[:1:-1], strides[::-1], strict=True):
                if stride == stretch and not gaps:
                    stretch *= size
                elif size > 1:
                    gaps.append(stride)
            run = operand.pack(stretch, sample, channel, *gaps)
        view = View(sample, Multiple(channel, run), tuple(strides), Fixed(run), channel != 1)
        return cls(run, view)


class Gather(NamedTuple):
    """How windows are gathered along an axis of the source: the input, or for dgrad the output."""

    size: int
    length: int  # of the target
    padding: int
    taps: int
    stride: int
    dilation: int
    overhangs: bool  # whether a window can leave the source
    tap_step: int  # between the taps that one target meets
    source_step: int  # between the places that those taps read
    inverse: int = Fixed(0)  # of -source_step, modulo tap_step
    spread: int = Fixed(1)  # how many phases lie side by side in a tile's columns
    lead: int = Fixed(0)  # how far the first of them lies ahead of the target

    @classmethod
    def of(cls, axis: Axis) -> "Gather":
        steps = (Fixed(axis.taps), Fixed(axis.stride), Fixed(axis.dilation))
        overhangs = max(axis.padding, axis.overhang) > 0
        return cls(axis.size, axis.length, axis.padding, *steps, overhangs, Fixed(1), steps[2])

    def transposed(self) -> "Gather":
        common = math.gcd(self.stride, self.dilation)
        tap_step, source_step = self.stride // common, self.dilation // common
        return self._replace(
            size=self.length,
            length=self.size,
            overhangs=True,
            tap_step=Fixed(tap_step),
            source_step=Fixed(-source_step),
            inverse=Fixed(pow(source_step, -1, tap_step)),
        )

    def spread_out(self) -> "Gather":
        """A transposed axis as one of stride 1, whose every target stands for all the phases."""
        return self._replace(
            padding=self.padding // self.stride,
            taps=Fixed(self.taps // self.stride),
            stride=Fixed(1),
            tap_step=Fixed(1),
            spread=self.stride,
            lead=self.padding % self.stride,
        )


def is_wide(*operands: Operand, numbers: tuple[int, ...] = ()) -> bool:
    """Whether offsets or counts need 64 bits."""
    spans = [sum(map(int.__mul__, operand.shape, operand.strides)) for operand in operands]
    counts = [math.prod(operand.shape) for operand in operands]
    return max(*spans, *counts, *numbers) > _MOST_IN_32_BITS
