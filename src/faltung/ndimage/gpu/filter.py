"""Filters on the GPU: the host side of filter.cu."""

import math
import sys
from pathlib import Path

from faltung.ndimage.gpu import tiles
from faltung.ndimage.gpu.tiles import Tiling
from faltung.ndimage.stencil import Launch, Stencil
from faltung.runtime import cuda, nvrtc
from faltung.runtime.borders import Border
from faltung.runtime.sizes import ceil_div

MOST_SLAB_BYTES = sys.maxsize  # Each slab costs launches, so there are as few as memory allows.
# On an H200, 8192² with 17 taps takes 261 µs in one pass, and two passes take about 300. With 33
# taps, one takes 696 and two take 334.
_MOST_FUSED_TAPS = 17


def fuses(row_taps: int, col_taps: int, channels: int) -> bool:
    """Threads repeat each other's work on the columns, so long filters are faster in two passes."""
    is_one_patch = (col_taps - 1) * channels <= tiles.WIDEST_PATCH
    return max(row_taps, col_taps) <= _MOST_FUSED_TAPS and is_one_patch


def prepare(stencil: Stencil, tiling: Tiling | None = None) -> Launch:
    """The benchmark's sweep gives a `tiling` of its own."""
    grid, tiling = stencil.grid, tiling or tiles.choose(stencil)
    program = nvrtc.Program.of(
        Path(__file__).with_suffix(".cu"),
        Source=stencil.source.dtype,
        Target=stencil.target.dtype,
        Real=stencil.arithmetic.real,
        Border=Border,
        Planes=tiling.planes,
        Rows=tiling.rows,
        Cols=tiling.cols,
        kChannels=grid.channels,
        kThreadRows=tiling.thread_rows,
        kThreadCols=tiling.thread_cols,
        kResidentBlocks=tiling.resident_blocks,
        kSourcePack=tiles.source_pack(stencil, tiling.cols.tile),
        kTargetPack=tiles.target_pack(stencil, tiling.cols.tile),
        kSkew=tiles.skew(stencil, tiling.cols.tile),
        kLoads=tiling.loads,
        kRounding=stencil.arithmetic.rounding,
        kIsSeparable=stencil.is_separable,
        kSumsInParts=stencil.sums_in_parts,
        kTapsByValue=len(stencil.taps or ()),
    )
    blocks = tuple(map(ceil_div, (grid.planes.length, grid.rows.length, grid.line), tiling.block))
    values = stencil.values
    if stencil.taps is None:
        values.append(0)  # C++ has no empty array.
    count = grid.samples.length * math.prod(blocks)
    return cuda.Launch(program, stencil.source.device, count, tiles.THREADS, (grid, blocks), values)
