"""A large filter of an image by our own Fourier transforms, on a CPU, for results up to float32.

The kernel takes ordinary tiles several times as fast as `fft` does. It leaves the others to the
guards: those with a value that is not finite, or with windows far below their largest value.
"""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from faltung import spectral
from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct.stencil import Grid, Size, Stencil, Strides, arrange
from faltung.ndimage.algorithms.fused_fft.cpu import kernel
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import machines, memory
from faltung.runtime.axis import Axis
from faltung.runtime.cpu import compiler, fourier
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Plan
from faltung.runtime.sizes import ceil_div, even_patch
from faltung.spectral import guarded

# The sides of a transform, and the nanoseconds that each adds for an element, on an EPYC core.
_RATES = {128: 1.6, 256: 1.8, 512: 2.2, 1024: 2.8}
_CALL, _SPECTRUM = 2e5, 15  # nanoseconds, and those for an element of the weights' transform


def supports(factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic) -> bool:
    """Of what `fft` does. The two filtered axes must be the innermost, and a weight a fraction."""
    is_narrow = arithmetic.real == torch.float32 and not precision.is_integer(target.dtype)
    if not is_narrow or len(factor.spans) != 2 or max(factor.shape) > max(_RATES) // 2:
        return False
    grid = arrange(factor.spans, source, target)
    if not (grid and grid.channels == factor.divisor == 1 and grid.cols.taps > 1):
        return False
    return bool(factor.tensor().frac().any())  # Sums of integers would need rounding.


def nanoseconds(factor: Factor, source: Operand, target: Operand) -> float:
    tiles = _tiling(arrange(factor.spans, source, target))
    each = sum(_RATES[side] for side in tiles.size)
    return _CALL + _SPECTRUM * math.prod(tiles.size) + each * tiles.elements


def _tiling(grid: Grid | None) -> spectral.Tiling:
    def side(axis: Axis) -> int:
        fitting = (n for n in _RATES if n >= axis.taps)
        return min(fitting, key=lambda n: ceil_div(axis.length, n - axis.taps + 1) * n * _RATES[n])

    assert grid is not None
    size = side(grid.rows), side(grid.cols)
    steps = (even_patch(a.length, n - a.taps + 1) for a, n in zip(grid[2:4], size, strict=True))
    return spectral.Tiling(grid[:4], (1, 1, *steps), size)


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    ends, device = (source.layout, target.layout), target.layout.device
    grid, cpu = arrange(factor.spans, *ends), machines.describe(device)
    assert grid is not None
    assert isinstance(cpu, machines.Cpu)
    first, second = map(memory.axis_order(*target.layout[:2]).index, factor.axes)
    weights = factor.tensor().detach().double()
    weights, tiles = weights if first < second else weights.T, _tiling(grid)
    (rows, cols), lanes = tiles.size, cpu.processor.lanes_of(torch.float64)
    step = Size(*tiles.steps[1:])
    counts = grid.blocks(step)
    pairs = ceil_div(grid.samples.length * math.prod(counts), 2)
    threads = min(cpu.threads, pairs)
    needed = lanes * (3 * cols + 2 * lanes) + 2 * cols * (rows + kernel.SPARE_POINTS)
    per_thread = compiler.scratch_per_thread(needed, torch.float64.itemsize)
    spectrum = Buffer.flat("spectrum", 2 * rows * cols, torch.float64, device)
    failed = Buffer.flat("failed pairs", pairs, torch.int64, device)
    scratch = Buffer.flat("strips", threads * per_thread, torch.float64, device)

    magnitude = float(weights.abs().sum())
    bounds = kernel.Bounds(2 * guarded.ERROR * magnitude, guarded.RANGE * magnitude, guarded.RANGE)
    scalars = Stencil(grid, *ends, arithmetic, cval, 1, False).scalars
    params = kernel.Params._make([
        *(source, target, spectrum, failed, scratch, per_thread),
        *(np.array(numbers, np.float64).tobytes() for numbers in (scalars, bounds)),
        *map(fourier.twiddle_factors, tiles.size),
        *(int(weights.count_nonzero()), grid, step, counts),
    ])  # fmt: skip
    form = kernel.Form(source.layout.dtype, target.layout.dtype, rows, cols)
    program = compiler.Program(kernel.overlap_save, kernel.Params, form, torch.float64)
    repeat = functools.partial(_repeat_with_guards, weights, grid, tiles, cval)
    return Plan([
        Call(functools.partial(_spectrum, weights, rows, cols, lanes), (), (spectrum,)),
        program.launch(threads, params),
        Call(repeat, (failed, source, target)),
    ])  # fmt: skip


def _spectrum(weights: Tensor, rows: int, cols: int, lanes: int) -> Tensor:
    """Conjugated and divided by its size, in the kernel's order."""
    spectrum = torch.fft.fft2(weights, (rows, cols), norm="forward").conj_physical_()
    for axis, size in enumerate((rows, cols)):
        spectrum = spectrum.index_select(
            axis, torch.tensor(fourier.bit_reversal(size), device="cpu")
        )
    return torch.view_as_real(spectrum).view(rows, -1, lanes, 2).permute(1, 0, 3, 2).flatten()


@torch.inference_mode()  # Like the kernels, it may fill an output that was made in this mode.
def _repeat_with_guards(
    weights: Tensor,
    grid: Grid,
    tiles: spectral.Tiling,
    cval: float,
    failed: Tensor,
    source: Tensor,
    target: Tensor,
) -> None:
    def as_grid(array: Tensor, shape: list[int], strides: Strides) -> Tensor:
        return array.as_strided(shape, (*strides, 1))

    if not failed.any():
        return
    source = as_grid(source, [axis.size for axis in tiles.axes], grid.source)
    target = as_grid(target, [axis.length for axis in tiles.axes], grid.target)
    correlate = spectral.Guarded(weights, tiles.size, False)
    for place in itertools.compress(tiles.places(), failed.repeat_interleave(2).tolist()):
        target[place] = correlate(tiles.read(source, place, cval, torch.float64))
