"""How a correlation is cut into tiles for the GPU's transforms. See tiles.cuh."""

import functools
import itertools
import math
from typing import NamedTuple

from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Shape
from faltung.runtime.sizes import ceil_div, even_patch, round_up

# Of a transform. They are few, since each is compiled, and at most a third apart from 48 up.
LENGTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
FOLDS = (512, 64, 1024)  # the columns of a folded signal, the faster first
MOST_POINTS = 2**25  # of scratch for the source, at 16 bytes each
_LONGEST_AXIS = 2**30  # Positions are 32-bit.
_ALIGNED_COLS = 8  # a line of the cache
_RIVALS = 4  # lengths of each axis that are tried together
# What a point costs more with these lengths, from a 63x63 filter of a 4096x4096 image on an H200.
_PENALTIES = {320: 1.1, 384: 1.1, 512: 1.05, 640: 1.2, 768: 1.3, 1024: 1.2}


class Side(NamedTuple):
    """Tile t covers `extent` positions of an array's axis, from `start + t * step`."""

    size: int = 1
    stride: int = 0
    start: int = 0
    step: int = 0
    extent: int = 1
    tiles: int = 1
    border: Border = Border.CONSTANT


class Scratch(NamedTuple):
    rows: int
    cols: int
    used_rows: int
    used_cols: int


class Cut(NamedTuple):
    """One axis. Of its targets and its taps, the `long` ones are tiled and the `short` are not."""

    planes: int  # the transform's length, unless it is folded
    fold: int
    long: int
    short: int
    step: int

    @property
    def length(self) -> int:
        return self.planes * (self.fold or 1)

    @property
    def tiles(self) -> int:
        return ceil_div(self.long, self.step)

    def of_source(self, axis: Axis, stride: int) -> Side:
        extent = min(self.step + self.short - 1, self.length)
        return Side(axis.size, stride, -axis.padding, self.step, extent, self.tiles, axis.border)

    def tiled(self, stride: int) -> Side:
        return Side(self.long, stride, 0, self.step, self.step, self.tiles)

    def whole(self, stride: int) -> Side:
        return Side(self.short, stride, extent=self.short)


class Tiling(NamedTuple):
    cuts: tuple[Cut, ...]
    samples: int

    @property
    def lengths(self) -> Shape:
        """Of the transforms along the planes, rows and columns."""
        first, *others = self.cuts
        return (first.planes, *([1, first.fold], [1], [])[len(others)], *(c.planes for c in others))

    @property
    def points(self) -> int:
        """Of a pair."""
        return math.prod(self.lengths)

    @property
    def pairs(self) -> int:
        """Of a channel."""
        return ceil_div(self.samples * math.prod(cut.tiles for cut in self.cuts), 2)

    @property
    def work(self) -> float:
        """In points of a channel. The filter's spectrum counts as half a pair."""
        penalty = math.prod(_PENALTIES.get(cut.planes, 1) for cut in self.cuts)
        return (self.pairs + 0.5) * self.points * penalty

    def scratch(self, rows: Side, cols: Side) -> Scratch:
        width = self.cuts[0].fold or round_up(cols.extent, _ALIGNED_COLS)
        return Scratch(self.lengths[1], width, rows.extent, width)


@functools.lru_cache(1024)
def choose(
    axes: tuple[Axis, ...], samples: int, sums_samples: bool, pads_with_zeros: bool
) -> Tiling | None:
    """The least work. None if the filter is too large, or reaches past a whole turn of a border."""
    if not 1 <= len(axes) <= 3 or not all(map(_is_near, axes)):
        return None
    folds = FOLDS if len(axes) == 1 else (0,)
    rivals = [_cuts(axis, folds, sums_samples, pads_with_zeros) for axis in axes]
    tilings = (Tiling(cuts, samples) for cuts in itertools.product(*rivals))
    fitting = (t for t in tilings if t.points * (t.pairs if sums_samples else 1) <= MOST_POINTS)
    return min(fitting, key=lambda tiling: tiling.work, default=None)


def _is_near(axis: Axis) -> bool:
    turns = axis.border in (Border.REFLECT, Border.MIRROR, Border.WRAP) and axis.size > 1
    is_far = turns and max(axis.padding, axis.overhang) >= axis.size
    return not is_far and max(axis.size, axis.length, axis.taps) + abs(axis.padding) < _LONGEST_AXIS


def _cuts(axis: Axis, folds: Shape, sums_samples: bool, pads_with_zeros: bool) -> list[Cut]:
    """The few with the fewest points in all, and the shortest, in case those are too large."""
    long, short = (axis.taps, axis.length) if sums_samples else (axis.length, axis.taps)
    # In a circle, the zeros before the source also serve as those after it.
    circle = max(axis.size + max(axis.padding, axis.overhang), long, short)
    may_wrap = pads_with_zeros and axis.border == Border.CONSTANT
    cuts = []
    for fold, planes in itertools.product(folds, LENGTHS):
        length = planes * (fold or 1)
        room = long if may_wrap and length >= circle else length - short + 1
        if room > 0:
            cuts.append(Cut(planes, fold, long, short, even_patch(long, room)))
    best = sorted(cuts, key=lambda c: c.length * (c.tiles + 0.1) * _PENALTIES.get(c.planes, 1))
    return [*best[:_RIVALS], *[cut for cut in cuts if 2 * cut.step >= min(short, long)][:1]]
