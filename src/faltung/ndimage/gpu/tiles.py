"""The rule that gives filter.cu its tile. `faltung bench filter --sweep` is the evidence for it."""

import enum
import math
from typing import NamedTuple

from faltung.ndimage.stencil import Stencil
from faltung.runtime.layout import WIDEST_ACCESS, Operand
from faltung.runtime.sizes import even_patch, round_up

THREADS = 128
_SHARED_BYTES = 48 * 1024
_MOST_UNROLLED = 4096  # multiply-adds; twice as many compile for over 3 s
_MOST_PATCH = 36  # taps along an axis
WIDEST_PATCH = 48  # elements that a patch's columns reach; a line of them sits in registers
_MOST_DIRECT_TAPS = 49


class Loads(enum.Enum):
    """How a block in the interior gets its window."""

    PLAIN = "plain"
    READ_ONLY = "read-only"  # through the texture cache
    STAGED = "staged"  # through shared memory, as at the borders


class Extent(NamedTuple):
    taps: int
    tile: int  # targets of one thread
    patch: int  # taps that are unrolled at once


class Tiling(NamedTuple):
    planes: Extent
    rows: Extent
    cols: Extent
    thread_cols: int
    loads: Loads
    resident_blocks: int = 4

    @property
    def thread_rows(self) -> int:
        return THREADS // self.thread_cols

    @property
    def block(self) -> tuple[int, int, int]:
        return (
            self.planes.tile,
            self.thread_rows * self.rows.tile,
            self.thread_cols * self.cols.tile,
        )


def choose(stencil: Stencil) -> Tiling:
    grid = stencil.grid
    cols = WIDEST_ACCESS // stencil.arithmetic.real.itemsize
    taps = grid.planes.taps * grid.rows.taps * grid.cols.taps
    can_be_direct = (
        stencil.source.dtype == stencil.arithmetic.real and source_pack(stencil, cols) == cols
    )
    loads = Loads.READ_ONLY if can_be_direct and taps <= _MOST_DIRECT_TAPS else Loads.STAGED
    if grid.rows.length == grid.rows.taps == grid.planes.taps == 1:
        return fitted(stencil, (1, 1, cols), THREADS, loads)
    if grid.planes.taps > 1:
        return fitted(stencil, (4, 2, cols), 16, loads)
    if grid.line <= 16 * cols:
        return fitted(stencil, (1, 4, cols), 8, loads)
    return fitted(stencil, (1, 4 if taps <= 25 else 8, cols), 32, loads)


def fitted(stencil: Stencil, tile: tuple[int, int, int], thread_cols: int, loads: Loads) -> Tiling:
    """The largest patch that compiles quickly, and whose window fits in shared memory."""
    grid, (planes, rows, cols) = stencil.grid, tile
    widest = min(WIDEST_PATCH // grid.channels + 1, _MOST_PATCH)
    if grid.rows.taps > 1 and not stencil.is_separable:
        widest = min(widest, 16)
    if grid.cols.taps > widest:
        widest -= widest % cols  # Each patch must start as well aligned as the first.
    across = Extent(grid.cols.taps, cols, even_patch(grid.cols.taps, widest, cols))
    budget = max(_MOST_UNROLLED // (math.prod(tile) * across.patch), 1)
    highest = grid.rows.taps if stencil.is_separable else min(budget, _MOST_PATCH)
    down = Extent(grid.rows.taps, rows, even_patch(grid.rows.taps, highest))
    deep = Extent(grid.planes.taps, planes, even_patch(grid.planes.taps, budget // down.patch or 1))
    tiling = Tiling(deep, down, across, thread_cols, loads)
    while _shared_bytes(stencil, tiling) > _SHARED_BYTES:
        tiling = _shrunk(tiling, stencil.is_separable)
    return tiling


def _shrunk(tiling: Tiling, is_separable: bool) -> Tiling:
    planes, rows = tiling.planes, tiling.rows
    if planes.patch > planes.tile:
        return tiling._replace(
            planes=planes._replace(patch=even_patch(planes.taps, planes.patch - 1))
        )
    if planes.tile > 1:
        return tiling._replace(planes=planes._replace(tile=planes.tile // 2))
    if rows.tile > 1:
        return tiling._replace(rows=rows._replace(tile=rows.tile // 2))
    assert not is_separable
    return tiling._replace(rows=rows._replace(patch=even_patch(rows.taps, rows.patch - 1)))


def _shared_bytes(stencil: Stencil, tiling: Tiling) -> int:
    """The size of `Window` in window.cuh."""
    planes, rows, cols = tiling.block
    lines = (planes + tiling.planes.patch - 1) * (rows + tiling.rows.patch - 1)
    pack = tiling.cols.tile
    halo = skew(stencil, pack) + (tiling.cols.patch - 1) * stencil.grid.channels
    return lines * (round_up(cols + halo, pack) * stencil.arithmetic.real.itemsize + 8) + 16


def source_pack(stencil: Stencil, cols: int) -> int:
    grid = stencil.grid
    steps = [axis.source_stride for axis in grid[:3] if axis.size > 1]
    return _pack(stencil.source, [*steps, grid.cols.size * grid.channels], cols)


def target_pack(stencil: Stencil, cols: int) -> int:
    steps = [axis.target_stride for axis in stencil.grid[:3] if axis.length > 1]
    return _pack(stencil.target, [*steps, stencil.grid.line], cols)


def skew(stencil: Stencil, cols: int) -> int:
    return -stencil.grid.cols.anchor * stencil.grid.channels % source_pack(stencil, cols)


def _pack(operand: Operand, steps: list[int], cols: int) -> int:
    """`cols` if every row starts and ends on a multiple of that many elements, or else 1."""
    start = operand.misalignment // operand.dtype.itemsize
    return cols if math.gcd(start, *steps) % cols == 0 else 1
