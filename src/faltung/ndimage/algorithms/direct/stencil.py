"""One pass over memory, in the form that the kernels take.

However many axes an array has, a kernel sees samples of planes of rows. A row is a line of
neighbouring elements: columns, each of a few channels.

    (H, W)       filtered over H and W     rows H, cols W
    (H, W, 3)    filtered over H and W     rows H, cols W, 3 channels
    (N, H, W)    filtered over H           planes N, rows H, cols W with one tap
    (D, H, W)    filtered over D           rows D, cols H * W with one tap
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from faltung.ndimage import precision
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Span
from faltung.runtime import memory
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import ceil_div

# Of an axis that is not filtered. A constant one costs kernels a test.
_ANY_BORDER = Border.REFLECT
MOST_SPANS = 3
MOST_CHANNELS = 8
# Over a flat image rounding errors do not cancel: a float32 sum of n equal terms is off by up to
# 1e-8 * n. Kernels add up a longer filter as partial sums.
LONGEST_SUM = 128
SHORTEST_LINE = 16  # elements; shorter ones leave most of a vector or a warp idle


class Size(NamedTuple):
    planes: int = 1
    rows: int = 1
    cols: int = 1

    def locate(self, number: Any) -> tuple[Any, Any, Any, Any]:
        """The sample, plane, row and column of a block, where a sample has so many blocks."""
        line = number // self.cols
        sheet = line // self.rows
        return sheet // self.planes, sheet % self.planes, line % self.rows, number % self.cols


class Strides(NamedTuple):
    sample: int
    plane: int
    row: int


class _Run(NamedTuple):
    """An axis of the grid, with its stride in each array."""

    axis: Axis = Axis(border=_ANY_BORDER)
    strides: tuple[int, int] = (0, 0)
    is_filtered: bool = False


class Grid(NamedTuple):
    samples: Axis
    planes: Axis
    rows: Axis
    cols: Axis
    channels: int
    source: Strides
    target: Strides

    @property
    def line(self) -> int:
        """The elements in a row of the target."""
        return self.cols.length * self.channels

    @property
    def filter_shape(self) -> Size:
        return Size(self.planes.taps, self.rows.taps, self.cols.taps)

    @property
    def strided_axes(self) -> list[tuple[Axis, int, int]]:
        """From the samples to the columns, each with its strides in the source and the target."""
        strides = ((*each, self.channels) for each in (self.source, self.target))
        return list(zip((self.samples, self.planes, self.rows, self.cols), *strides, strict=True))

    def blocks(self, block: Size) -> Size:
        """How many cover a sample. Their columns count elements, not pixels."""
        return Size(*map(ceil_div, (self.planes.length, self.rows.length, self.line), block))

    @property
    def taps(self) -> int:
        return self.planes.taps * self.rows.taps * self.cols.taps


class Scalars(NamedTuple):
    """The real numbers that a kernel is given ahead of its taps."""

    cval: float
    nudge: float
    lowest: float
    highest: float
    divisor: float  # On a GPU, this begins the `Header`.


class Stencil(NamedTuple):
    grid: Grid
    source: Operand
    target: Operand
    arithmetic: Arithmetic
    cval: float
    divisor: float
    is_separable: bool  # if so, the weights are those of the rows, then those of the columns

    @property
    def real_name(self) -> str:
        return "float32" if self.arithmetic.real == torch.float32 else "float64"

    @property
    def has_pivots(self) -> bool:
        return self.arithmetic.has_pivots and self.grid.taps > 1

    @property
    def has_partial_sums(self) -> bool:
        is_long = self.grid.taps > LONGEST_SUM and not self.is_separable
        return is_long and self.arithmetic.real == torch.float32

    @property
    def scalars(self) -> Scalars:
        is_integer = precision.is_integer(self.target.dtype)
        lowest, highest = precision.limits(self.target.dtype) if is_integer else (0, 0)
        return Scalars(self.cval, self.arithmetic.nudge, lowest, highest, self.divisor)

    def reals(self, *runs: Any) -> np.ndarray[Any, Any]:
        """Runs of numbers, one after another in the type of the sums."""
        with np.errstate(over="ignore"):
            return np.concatenate([np.ravel(run) for run in runs]).astype(self.real_name)

    def factors(self, weights: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        """The one filter, or those of the rows and of the columns, each with three axes."""
        if not self.is_separable:
            return [weights.reshape(self.grid.filter_shape)]
        rows, cols = np.split(weights, [self.grid.rows.taps])
        return [rows.reshape(1, -1, 1), cols.reshape(1, 1, -1)]


def arrange(
    spans: tuple[Span, ...], source: Operand, target: Operand, order: tuple[int, ...] = ()
) -> Grid | None:
    """The grid, if the axes make one in `order`, or else the target's. Filtered axes keep that."""
    filtered = {span.axis: span for span in spans}
    runs: list[_Run] = []
    for index in order or memory.axis_order(target.shape, target.strides):
        axis = Axis(source.shape[index], target.shape[index], border=_ANY_BORDER)
        run = _Run(axis, (source.strides[index], target.strides[index]))
        if span := filtered.get(index):
            axis = axis._replace(taps=span.taps, padding=span.anchor, border=span.border)
            runs.append(_Run(axis, run.strides, is_filtered=True))
        elif runs and not runs[-1].is_filtered and _follows(runs[-1], run):
            length = runs.pop().axis.length * axis.length
            runs.append(_Run(axis._replace(size=length, length=length), run.strides))
        elif axis.length > 1:
            runs.append(run)

    cols, channels = runs.pop() if runs else _Run(), 1
    if max(cols.axis.size, cols.axis.length) > 1 and cols.strides != (1, 1):
        return None
    is_pixel = not cols.is_filtered and cols.axis.length <= MOST_CHANNELS
    if is_pixel and runs and runs[-1].is_filtered and _follows(runs[-1], cols):
        channels, cols = cols.axis.length, runs.pop()
    if len(runs) > 3 or sum(run.is_filtered for run in runs) > 2:
        return None
    outer = [_Run()] * (3 - len(runs)) + sorted(runs, key=lambda run: run.is_filtered)
    (samples, planes, rows), strides, _ = zip(*outer, strict=True)
    of_source, of_target = map(Strides._make, zip(*strides, strict=True))
    return Grid(samples, planes, rows, cols.axis, channels, of_source, of_target)


def _follows(outer: _Run, inner: _Run) -> bool:
    """Whether each step of `outer` begins where `inner` ends, in both arrays."""
    return outer.strides == (
        inner.strides[0] * inner.axis.size,
        inner.strides[1] * inner.axis.length,
    )
