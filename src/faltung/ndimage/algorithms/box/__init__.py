"""A factor of equal weights along one axis, on a CPU, in a time that its length does not change."""

import math

import numpy as np
import torch

from faltung.ndimage.algorithms.box import kernel
from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.algorithms.direct.stencil import SHORTEST_LINE, Grid, Size, Stencil, arrange
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import machines
from faltung.runtime.cpu import compiler
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div, even_patch, round_up

_FEWEST_TAPS = 15  # Below, direct sums are faster.
_EXTREME = 1e100  # of a weight
_PANEL_ROWS = 16
_TASK_LENGTH = 1024  # along the axis, unless the box is longer
# In elements. Narrower strips would read memory slowly, but the sums of a block must fit in L3.
_WIDEST_STRIP, _MOST_SUFFIXES = 1024, 2**18
_WORK_OF_AN_ELEMENT = 16  # in multiply-adds


def is_long(factor: Factor, device: torch.device) -> bool:
    """Whether it is a box that direct sums would take longer for."""
    is_cpu = isinstance(machines.describe(device), machines.Cpu)
    if not is_cpu or len(factor.spans) != 1 or factor.shape[0] < _FEWEST_TAPS:
        return False
    weights = factor.tensor().detach()
    return 1 / _EXTREME < abs(float(weights[0])) < _EXTREME and bool((weights == weights[0]).all())


def supports(factor: Factor, source: Operand, target: Operand) -> bool:
    return is_long(factor, target.device) and _grid(factor, source, target) is not None


def _grid(factor: Factor, source: Operand, target: Operand) -> Grid | None:
    grid = arrange(factor.spans, source, target)
    return grid if grid and (grid.cols.taps > 1 or grid.line >= SHORTEST_LINE) else None


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    ends, device = (source.layout, target.layout), target.layout.device
    grid, cpu = _grid(factor, *ends), machines.describe(device)
    assert grid is not None
    assert isinstance(cpu, machines.Cpu)
    taps, is_innermost = grid.taps, grid.cols.taps > 1
    task, length, width = _task(grid)
    tasks = Size(*map(ceil_div, (grid.planes.length, grid.rows.length, grid.cols.length), task))
    panel = (min(taps, length) + 2) * width
    per_thread = compiler.scratch_per_thread(panel + is_innermost * (length + taps) * width, 8)
    work = math.prod(target.layout.shape) * _WORK_OF_AN_ELEMENT
    threads = min(cpu.threads_for(work), grid.samples.length * math.prod(tasks))
    scratch = Buffer.flat("block sums", threads * per_thread, torch.float64, device)

    scalars = Stencil(grid, *ends, arithmetic, cval, factor.divisor, False).scalars
    # Sums in float64 have digits to spare for an offset in float32.
    has_pivots = arithmetic.has_pivots and arithmetic.real == torch.float64
    numbers = (np.array(each, np.float64) for each in (scalars, _factors(factor, has_pivots)))
    params = (source, target, scratch, per_thread, panel, *(each.tobytes() for each in numbers))
    kinds = (source.layout.dtype, target.layout.dtype, arithmetic.rounding)
    form = kernel.Form(*kinds, factor.divisor != 1, has_pivots, is_innermost)
    program = compiler.Program(kernel.box, kernel.Params, form, torch.float64)
    return Plan([program.launch(threads, kernel.Params._make((*params, grid, task, tasks)))])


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


def _factors(factor: Factor, has_pivots: bool) -> kernel.Factors:
    weights = factor.tensor().detach().double().numpy()
    shrink = 0.5 ** (len(weights).bit_length() + 1) if has_pivots else 1.0
    gain = pivots.gain(weights)
    weight = weights[0] if weights[0] % 1 == 0 else gain / len(weights)
    return kernel.Factors(gain, weight, shrink, 1 / shrink)
