"""Boxes on a GPU: the host side of box.cu."""

import math
from pathlib import Path

import numpy as np
import torch

from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct.stencil import Grid, Stencil
from faltung.ndimage.problem import Rounding
from faltung.runtime.borders import Border
from faltung.runtime.cuda import nvrtc
from faltung.runtime.plan import Buffer, Launch
from faltung.runtime.sizes import ceil_div, even_patch

FEWEST_TAPS = 48  # Below, direct sums are faster.
_THREADS = 512
_RUN = 15  # An odd length spreads the runs of a row over all banks.
_MOST_HALO = 0.65  # of a tile. Longer boxes are faster by transforms.
_LEAST_LINE = 512  # elements of a row, since a block takes only one
_LONGEST_AXIS = 2**30  # Positions are 32-bit.


def takes(grid: Grid) -> bool:
    is_wide = grid.cols.taps == 1 or grid.line >= _LEAST_LINE
    fits = grid.taps <= _MOST_HALO * _span(_width(grid))
    return is_wide and fits and max(grid.rows.size, grid.cols.size) < _LONGEST_AXIS


def _width(grid: Grid) -> int:
    """Of a tile, across the box's axis. A narrower one has less halo, and reads shorter runs."""
    return grid.channels if grid.cols.taps > 1 else 16 if 4 * grid.taps <= _span(16) else 8


def _span(width: int) -> int:
    return _THREADS // width * _RUN


def launch(stencil: Stencil, gain: float, weight: float, source: Buffer, target: Buffer) -> Launch:
    grid, width = stencil.grid, _width(stencil.grid)
    if grid.cols.taps > 1:
        (*outer, (axis, *along)), across = grid.strided_axes, grid.channels
    else:
        (*outer, (axis, *along), _), across = grid.strided_axes, grid.line
    step = even_patch(axis.length, _span(width) - axis.taps + 1)
    counts = [each.length for each, *_ in outer] + [1] * (3 - len(outer))
    steps = [tuple(each) for _, *each in outer] + [(0, 0)] * (3 - len(outer))
    tiles = ceil_div(axis.length, step), ceil_div(across, width)
    are_narrow = all(precision.is_narrow(each.layout.dtype) for each in (source, target))
    holds_cval = abs(stencil.cval) <= torch.finfo(torch.float32).max
    staged = stencil.arithmetic.real if are_narrow and holds_cval else torch.float64
    program = nvrtc.Program.of(
        Path(__file__).with_name("box.cu"),
        Source=source.layout.dtype,
        Target=target.layout.dtype,
        Staged=staged,
        Border=Border,
        kThreads=_THREADS,
        kRun=_RUN,
        kWidth=width,
        kRoundsToNearest=stencil.arithmetic.rounding == Rounding.NEAREST,
    )
    params = {
        "counts": tuple(counts),
        "outer": tuple({"source": a, "target": b} for a, b in steps),
        "along": dict(zip(("source", "target"), along, strict=True)),
        **{name: getattr(axis, name) for name in ("size", "length", "taps", "padding", "border")},
        "across": across,
        "step": step,
        "tiles_along": tiles[0],
        "tiles_across": tiles[1],
    }
    return program._replace(shared_bytes=_THREADS * _RUN * staged.itemsize).launch(
        math.prod((*counts, *tiles)),
        _THREADS,
        pointers={"source": source, "target": target},
        params=params,
        values=np.array([*stencil.scalars, weight], np.float64).tobytes(),
    )
