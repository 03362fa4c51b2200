"""The host side of binary_layer.cu."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from faltung.binary import operands
from faltung.binary import problem as problems
from faltung.binary.bits import BitTensor
from faltung.binary.gpu import form, weights
from faltung.binary.gpu.form import Window
from faltung.binary.problem import Problem, Result, Run
from faltung.runtime import cuda
from faltung.runtime.layout import WIDEST_ACCESS, in_format
from faltung.runtime.sizes import ceil_div

_INDEX_BITS = 31
_ZERO = 0  # that the compiler must not know of: see `arrived` in windows.cuh


class Divisor(NamedTuple):
    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = _INDEX_BITS + (value - 1).bit_length()
        return cls(value, ceil_div(2**shift, value), shift)


def prepare(problem: Problem) -> Run | None:
    """None if the kernel cannot take it."""
    geometry, gpu = problem.geometry, cuda.describe(problem.device)
    spans = [axis.before + axis.size + axis.after for axis in (geometry.rows, geometry.cols)]
    largest = max(geometry.pixels, 2 * math.prod(spans) * Window.of(problem).items)
    tile = form.choose_tile(problem, gpu)
    has_types = {(problem.floats or problem).dtype, problem.dtype} <= set(problems.VALUE_TYPES)
    if not (tile and geometry.samples and has_types and largest < 2**_INDEX_BITS):
        return None

    panels = ceil_div(geometry.outputs, tile.outputs)
    tiles = ceil_div(geometry.pixels, form.TILE_PIXELS)
    walkers = min(max(gpu.multiprocessors // panels, 1), tiles)
    (sample_stride, *strides), as_residual = operands.residual(problem, form.addend_type(problem))
    axes = map(_axis, (geometry.rows, geometry.cols), [geometry.pool] * 2, strides)
    launch = cuda.Launch(
        form.program(problem, tile, gpu),
        problem.device,
        panels * walkers,
        tile.groups * form.GROUP_SIZE,
        (*axes, geometry.pixels, geometry.pad_value, sample_stride, walkers, _ZERO),
        shared_bytes=form.shared_bytes(problem, tile),
    )

    has_bits, window = problem.floats is None, Window.of(problem)
    arrange = functools.partial(weights.arrange, has_bits=has_bits, window=window, tile=tile)
    order = (has_bits, window, tile.outputs, tile.run, tile.steps)
    new_words, new_values = operands.allocators(problem, problem.dtype)
    shape = geometry.result_shape

    def run(input: Any, weight: BitTensor, channels: Sequence[Any], residual: Any) -> Result:
        source = input._words if has_bits else in_format(input.detach(), window.channels_last)
        filters = weight._derived.get(order, arrange, weight)
        tap_sums = weight._derived.get("tap sums", operands.tap_sums, weight)
        addend: Tensor | None = as_residual(residual)
        if addend is not None and addend.data_ptr() % WIDEST_ACCESS:
            addend = addend.clone()
        words, values = new_words(), new_values()
        tensors = (source, filters, tap_sums, *channels, addend, words, values)
        launch(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        return operands.result(words, values, shape)

    return run


def _axis(axis: problems.Axis, pool: int, residual_stride: int) -> tuple[Any, ...]:
    pooled = Divisor.of(ceil_div(axis.length, pool))
    sizes = (axis.size, axis.length, axis.stride, axis.before, min(pool, axis.length))
    return *sizes, residual_stride, pooled
