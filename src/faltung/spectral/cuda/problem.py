"""A correlation for the GPU's transforms, and its three arrays as the kernels see them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer
from faltung.spectral.cuda import tiles
from faltung.spectral.cuda.tiles import Cut, Side, Tiling


class Levels(NamedTuple):
    """How a sum becomes an integer: see `as_level` in scalar.cuh."""

    rounds_to_nearest: bool = False
    divisor: float = 1  # A target of floats ignores it, like all the others.
    nudge: float = 0
    lowest: float = 0
    highest: float = 0


class Correlation(NamedTuple):
    """Each channel with its own weights. All three arrays are (samples, channels, *axes).

    The weights have one sample. With `sums_samples` they have all, and the target has one.
    """

    axes: tuple[Axis, ...]
    source: Buffer
    weights: Buffer
    target: Buffer
    is_flipped: bool = False
    sums_samples: bool = False
    cval: float = 0.0
    levels: Levels = Levels()
    keeps_flat: bool = False  # whether a flat region must stay flat to the last digit

    @property
    def samples(self) -> int:
        return self.source.layout.shape[0]

    @property
    def channels(self) -> int:
        return self.source.layout.shape[1]

    @property
    def tiling(self) -> Tiling | None:
        return tiles.choose(self.axes, self.samples, self.sums_samples, self.cval == 0)

    @property
    def first_tap(self) -> Buffer:
        """Flipped weights are read from their end, with negative strides."""
        steps = zip(self.axes, self.weights.layout.strides[2:], strict=True)
        last = sum((axis.taps - 1) * stride for axis, stride in steps)
        return self.weights.at(last) if self.is_flipped else self.weights


class Array(NamedTuple):
    """The struct of that name in tiles.cuh."""

    planes: Side
    rows: Side
    cols: Side
    sample_stride: int
    channel_stride: int
    tiles: int

    @classmethod
    def of(cls, layout: Operand, sides: Iterable[Side]) -> "Array":
        planes, *others = sides
        rows, cols = [Side()] * (2 - len(others)) + others
        samples, channel_stride = layout.shape[0], layout.strides[1]
        count = samples * math.prod(side.tiles for side in (planes, rows, cols))
        return cls(planes, rows, cols, layout.strides[0] * (samples > 1), channel_stride, count)


class Arrays(NamedTuple):
    source: Array
    weights: Array  # from `Correlation.first_tap`
    target: Array

    @classmethod
    def of(cls, correlation: Correlation) -> "Arrays":
        tiling = correlation.tiling
        assert tiling
        source, weights, target = (
            each.layout for each in (correlation.source, correlation.weights, correlation.target)
        )
        tap_strides = [-each if correlation.is_flipped else each for each in weights.strides[2:]]
        of_weights, of_target = (
            (Cut.tiled, Cut.whole) if correlation.sums_samples else (Cut.whole, Cut.tiled)
        )
        return cls(
            Array.of(source, map(Cut.of_source, tiling.cuts, correlation.axes, source.strides[2:])),
            Array.of(weights, map(of_weights, tiling.cuts, tap_strides)),
            Array.of(target, map(of_target, tiling.cuts, target.strides[2:])),
        )
