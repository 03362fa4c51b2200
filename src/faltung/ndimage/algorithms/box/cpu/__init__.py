"""Boxes on a CPU: the host side of kernel.py."""

import math

import numpy as np
import torch

from faltung.ndimage.algorithms.box.cpu import kernel
from faltung.ndimage.algorithms.direct.stencil import Grid, Size, Stencil
from faltung.runtime import machines
from faltung.runtime.cpu import compiler
from faltung.runtime.plan import Buffer, Launch
from faltung.runtime.sizes import ceil_div, even_patch, round_up

FEWEST_TAPS = 15  # Below, direct sums are faster.
_PANEL_ROWS = 16
_TASK_LENGTH = 1024  # along the axis, unless the box is longer
# In elements. Narrower strips would read memory slowly, but the sums of a block must fit in L3.
_WIDEST_STRIP, _MOST_SUFFIXES = 1024, 2**18
_WORK_OF_AN_ELEMENT = 16  # in multiply-adds


def launch(stencil: Stencil, gain: float, weight: float, source: Buffer, target: Buffer) -> Launch:
    grid, arithmetic, device = stencil.grid, stencil.arithmetic, target.layout.device
    cpu = machines.describe(device)
    assert isinstance(cpu, machines.Cpu)
    taps, is_innermost = grid.taps, grid.cols.taps > 1
    task, length, width = _task(grid)
    tasks = Size(*map(ceil_div, (grid.planes.length, grid.rows.length, grid.cols.length), task))
    panel = (min(taps, length) + 2) * width
    per_thread = compiler.scratch_per_thread(panel + is_innermost * (length + taps) * width, 8)
    work = math.prod(target.layout.shape) * _WORK_OF_AN_ELEMENT
    threads = min(cpu.threads_for(work), grid.samples.length * math.prod(tasks))
    scratch = Buffer.flat("block sums", threads * per_thread, torch.float64, device)

    shrink = 0.5 ** (taps.bit_length() + 1) if arithmetic.has_pivots else 1.0
    factors = kernel.Factors(gain, weight, shrink, 1 / shrink)
    numbers = (np.array(each, np.float64) for each in (stencil.scalars, factors))
    params = (source, target, scratch, per_thread, panel, *(each.tobytes() for each in numbers))
    kinds = (source.layout.dtype, target.layout.dtype, arithmetic.rounding)
    form = kernel.Form(*kinds, stencil.divisor != 1, arithmetic.has_pivots, is_innermost)
    program = compiler.Program(kernel.box, kernel.Params, form, torch.float64)
    return program.launch(threads, kernel.Params._make((*params, grid, task, tasks)))


def _task(grid: Grid) -> tuple[Size, int, int]:
    """Its size; its most targets along the axis; and the elements across that."""
    lanes, step = compiler.processor().lanes_of(torch.float64), round_up(_TASK_LENGTH, grid.taps)
    if grid.cols.taps > 1:
        rows = min(_PANEL_ROWS, grid.rows.length, max(_MOST_SUFFIXES // grid.taps, 1))
        task = Size(1, round_up(rows, lanes), step)
        return task, min(step, grid.cols.length), task.rows * grid.channels
    length = min(step, grid.rows.length)
    widest = min(_WIDEST_STRIP, max(_MOST_SUFFIXES // min(grid.taps, length), lanes))
    width = round_up(even_patch(grid.line, widest), lanes)
    return Size(1, step, width), length, width
