"""Operands and results, in the forms that the kernels of both devices have."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.binary.bits import WORD_BITS, BitTensor
from faltung.binary.problem import Problem, Result
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import ceil_div

_Allocator = Callable[[], Tensor | None]


def set_bits(words: Tensor) -> Tensor:
    """Their number, along the last axis."""
    counts = words.view(torch.uint8)
    for shift, mask in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        counts = (counts & mask) + (counts >> shift & mask)
    return counts.sum(-1)


def tap_sums(weight: BitTensor) -> Tensor:
    """[rows of taps][cols of taps][output]: the sum of the signs in that corner of a filter."""
    outputs, inputs, *taps = weight.shape
    signs = 2 * set_bits(weight._words).view(outputs, *taps or (1, 1)) - inputs
    return F.pad(signs.cumsum(1).cumsum(2), (1, 0, 1, 0)).movedim(0, -1).int().contiguous()


def residual(
    problem: Problem, dtype: torch.dtype | None
) -> tuple[tuple[int, ...], Callable[[Any], Any]]:
    """Its strides along samples, rows and columns, and what makes its channels neighbours."""
    if (given := problem.residual) is None or dtype is None:
        return (0, 0, 0), lambda residual: None
    axes = len(problem.geometry.sums_shape)
    samples, _, *size = (1,) * (axes - len(given.shape)) + given.shape
    wanted = given._replace(dtype=dtype).dense(True, (samples, problem.geometry.outputs, *size))
    sample, _, rows, cols, *_ = (*wanted.broadcast(problem.geometry.sums_shape).strides, 0, 0)
    if (given.shape, given.dtype) == (wanted.shape, wanted.dtype) and given.is_dense(True):
        return (sample, rows, cols), lambda residual: residual
    new_copy = wanted.allocator()
    return (sample, rows, cols), lambda residual: new_copy().copy_(residual.detach())


def allocators(problem: Problem, dtype: torch.dtype) -> tuple[_Allocator, _Allocator]:
    """Of the words and of the values. One gives None if the problem has no such result."""
    samples, outputs, *size = problem.geometry.result_shape
    shape = (samples, *size, ceil_div(outputs, WORD_BITS))
    words = Operand(shape, (), torch.int32, problem.device).dense(False)
    values = Operand((samples, outputs, *size), (), dtype, problem.device)
    return (
        words.allocator() if problem.channels.threshold else lambda: None,
        values.dense(True).allocator() if problem.gives_values else lambda: None,
    )


def result(words: Tensor | None, values: Any, shape: torch.Size) -> Result:
    if words is None:
        return values
    bits = BitTensor(words, shape)
    return bits if values is None else (bits, values)
