"""Filters on the GPU: the host side of filter.cu."""

import math
import sys
from pathlib import Path

import numpy as np

from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.algorithms.direct.cuda import tiles
from faltung.ndimage.algorithms.direct.cuda.tiles import Tiling
from faltung.ndimage.algorithms.direct.pivots import Group, Method, Weights
from faltung.ndimage.algorithms.direct.stencil import Stencil
from faltung.runtime.borders import Border
from faltung.runtime.cuda import nvrtc
from faltung.runtime.plan import Buffer, Launch, Plan

MOST_SLAB_BYTES = sys.maxsize  # Each slab costs launches, so there are as few as memory allows.
# On an H200, 8192² with 17 taps takes 261 µs in one pass, and two passes take about 300. With 33
# taps, one takes 696 and two take 334.
_MOST_FUSED_TAPS = 17
_FOLDER = Path(__file__).parent
_PREPARING_THREADS = 256
_HEADER_SIZE, _USUAL_METHOD = 4 + pivots.MOST_SAMPLES, 1  # as in taps.cuh


def fuses(row_taps: int, col_taps: int, channels: int) -> bool:
    """Threads repeat each other's work on the columns, so long filters are faster in two passes."""
    is_one_patch = (col_taps - 1) * channels <= tiles.WIDEST_PATCH
    return max(row_taps, col_taps) <= _MOST_FUSED_TAPS and is_one_patch


def launch(
    stencil: Stencil, weights: Weights, source: Buffer, target: Buffer, tiling: Tiling | None = None
) -> Launch:
    """For weights that travel as a kernel argument. The benchmark's sweep gives a `tiling`."""
    tiling, factors = tiling or tiles.choose(stencil), stencil.factors(weights)
    taps = pivots.prepare(stencil, np.asarray(math.prod(factors)), _shareable(stencil, tiling))
    scale = taps.scale
    if stencil.has_pivots:  # Each factor is scaled by itself.
        factors, _, scales = map(list, zip(*map(pivots.scaled, factors), strict=True))
        scale = 2 * math.prod(each / 2 for each in scales)
    values = stencil.reals(taps.gain, scale, _USUAL_METHOD, taps.samples, *factors)
    return _launch(stencil, tiling, taps.method, taps.method, values, source, target, None)


def plan_for_tensor(stencil: Stencil, weights: Buffer, source: Buffer, target: Buffer) -> Plan:
    """For weights on the GPU, which the host must not wait to see. A first kernel looks at them."""
    grid, real, device = stencil.grid, stencil.arithmetic.real, stencil.source.device
    tiling = tiles.choose(stencil)
    group = pivots.groups(grid.filter_shape, _shareable(stencil, tiling))[0]
    usual = pivots.method(stencil, grid.taps, group, has_zeros=False)
    general = pivots.method(stencil, grid.taps, Group(), has_zeros=True)
    constants = {"Weight": weights.layout.dtype, "Real": real, "kThreads": _PREPARING_THREADS}
    # Extreme weights stay doubles, whatever the type of the sums.
    taps = Buffer.flat("taps", _HEADER_SIZE + grid.taps * 8 // real.itemsize, real, device)
    params = {
        "filter": grid.filter_shape,
        "group": usual.group,
        "ideals": pivots.IDEAL_PLACES,
        "has_pivots": stencil.has_pivots,
        "divisor": stencil.divisor,
    }
    prepare = nvrtc.Program.of(_FOLDER / "prepare_taps.cu", **constants).launch(
        1, _PREPARING_THREADS, pointers={"weights": weights, "header": taps}, params=params
    )
    unused = np.zeros(_HEADER_SIZE - 1)
    return Plan([prepare, _launch(stencil, tiling, usual, general, unused, source, target, taps)])


def _shareable(stencil: Stencil, tiling: Tiling) -> Group:
    """A thread's tile. With several channels, its columns show different ones."""
    cols = tiling.cols.tile if stencil.grid.channels == 1 else 1
    return Group(tiling.planes.tile, tiling.rows.tile, cols)


def _launch(
    stencil: Stencil,
    tiling: Tiling,
    usual: Method,
    general: Method,
    values: Weights,
    *buffers: Buffer | None,
) -> Launch:
    """`values` follow the divisor: the rest of a header, then the taps unless a buffer has them."""
    grid, taps = stencil.grid, len(values) - (_HEADER_SIZE - 1)
    program = nvrtc.Program.of(
        _FOLDER / "filter.cu",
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
        kResidentBlocks=tiles.resident_blocks(stencil, tiling, usual, taps > 0),
        kSourcePack=tiles.source_pack(stencil, tiling.cols.tile),
        kTargetPack=tiles.target_pack(stencil, tiling.cols.tile),
        kSkew=tiles.skew(stencil, tiling.cols.tile),
        kLoads=tiling.loads,
        kRounding=stencil.arithmetic.rounding,
        kIsSeparable=stencil.is_separable,
        kHasPartialSums=stencil.has_partial_sums,
        kTapsByValue=taps,
        Usual=usual,
        General=general,
        kHasTwoMethods=usual != general,
    )
    blocks = grid.blocks(tiling.block)
    return program.launch(
        grid.samples.length * math.prod(blocks),
        tiles.THREADS,
        pointers=dict(zip(("source", "target", "header"), buffers, strict=True)),
        params={**grid._asdict(), "blocks": blocks},
        values=stencil.reals(stencil.scalars, values, 0).tobytes(),  # C++ has no empty array.
    )
