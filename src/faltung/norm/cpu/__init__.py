"""A norm on a CPU: the host side of kernels.py and tables.py. Backward's small step is torch's."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from faltung.fusion.activations import Activation
from faltung.norm import formulas
from faltung.norm.cpu import kernels, tables
from faltung.norm.cpu.kernels import Addresses, Form, Params
from faltung.norm.matrix import Matrix, Partials
from faltung.norm.problem import Norm, Table
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Call, Plan
from faltung.runtime.sizes import ceil_div, even_patch

_TASK_ELEMENTS = 2**16
_WORK_OF_AN_ENTRY = 64  # in multiply-adds that take as long
# A float32 sum of a task has at most a few hundred terms in each lane.
_TASK_ROWS = {True: 512, False: 4096}  # by `is_row_major`


class Kernels:
    """As `cuda.Kernels`. Its `Partials` are merged already, to one for each entry of the table."""

    def __init__(self, plan: Plan, cpu: Cpu) -> None:
        self._plan, self._cpu = plan, cpu

    def moments(self, input: Buffer, is_per_sample: bool) -> Partials:
        matrix, dtype = Matrix.of(input.layout, is_per_sample), input.layout.dtype
        form = Form(matrix.is_row_major, dtype, dtype)
        return self._sum(kernels.norm_moments, matrix, form, Addresses(input), torch.float64)

    def apply(
        self, activation: Activation, input: Buffer, table: Table, residual: Any, output: Buffer
    ) -> None:
        matrix = Matrix.of(input.layout, table.is_per_sample)
        types = (input.layout.dtype, output.layout.dtype)
        form = Form(matrix.is_row_major, *types, activation, residual is not None)
        self._launch(
            kernels.norm_apply, matrix, form, Addresses(input, None, residual, output, *table[:3])
        )

    def gradient_sums(
        self,
        norm: Norm,
        grad_output: Buffer,
        input: Buffer,
        table: Table,
        kept: Buffer | None,
        grad_residual: Buffer | None,
    ) -> Partials:
        matrix = Matrix.of(input.layout, table.is_per_sample)
        types = (input.layout.dtype, grad_output.layout.dtype)
        form = Form(matrix.is_row_major, *types, norm.activation, bool(kept), norm.keeps_output)
        addresses = Addresses(input, grad_output, kept, grad_residual, *table[:3])
        return self._sum(kernels.norm_gradient_sums, matrix, form, addresses, torch.float32)

    def grad_input(
        self,
        activation: Activation,
        grad_output: Buffer,
        input: Buffer,
        table: Table,
        terms: tuple[Any, Any],
        grad_input: Buffer,
    ) -> None:
        matrix = Matrix.of(input.layout, table.is_per_sample)
        types = (input.layout.dtype, grad_output.layout.dtype)
        form = Form(matrix.is_row_major, *types, activation, has_terms=any(terms))
        addresses = Addresses(input, grad_output, None, grad_input, *table[:3], *terms)
        self._launch(kernels.norm_grad_input, matrix, form, addresses)

    def merge(self, partials: Partials, are_moments: bool, first: Buffer, second: Buffer) -> None:
        self._add_up(partials[:2], (first, second), (1, 1, math.prod(partials.shape)), 0)

    def coefficients(
        self, norm: Norm, partials: Partials, vectors: tuple[Any, ...], table: Table
    ) -> None:
        """`vectors` are the weight, the bias, and the running mean and variance, without gaps."""
        moments, running = partials[:2], vectors[2:]
        if not norm.uses_input_stats:
            moments, running = running, (None, None)
        tensors = tables.Tensors._make((*moments, *vectors[:2], *running, *table))
        types = tables.Tensors._make(each and each.layout.dtype for each in tensors)
        (samples, repeats, channels, *_), numbers = partials.shape, (norm.eps, norm.momentum)
        sizes = (samples, repeats, channels, norm.set_channels(channels), partials.counts)
        params = tables.TableParams._make((tensors, struct.pack("2d", *numbers), *sizes))
        self._small_step(tables.norm_coefficients, params, types, math.prod(partials.shape))

    def gradient_coefficients(
        self,
        norm: Norm,
        partials: Partials,
        set_elements: int,
        weight: Buffer | None,
        variance: Buffer,
        terms: tuple[Any, Any],
        gradients: tuple[Any, Any],
    ) -> None:
        given = (norm, set_elements, *partials[:2], weight, variance)
        self._plan.append(Call(_fill_gradients, (*given, *terms, *gradients)))

    def _sum(
        self, kernel: Any, matrix: Matrix, form: Form, addresses: Addresses, real: torch.dtype
    ) -> Partials:
        splits, layout = ceil_div(matrix.rows, _task_rows(matrix)), addresses.input.layout
        # In both orders of a matrix, all that shares an entry lies along the middle axis.
        shape = (matrix.samples, splits * matrix.repeats, matrix.period)
        entries = (matrix.table_samples, matrix.channels)
        partial = layout._replace(dtype=real).dense(False, shape)
        total = layout._replace(dtype=torch.float64).dense(False, entries)
        first, second = (Buffer.new(name, partial) for name in "12")
        sums = [Buffer.new(name, total) for name in "12"]
        self._launch(kernel, matrix, form, addresses._replace(first=first, second=second), real)
        count = matrix.rows * matrix.repeats
        self._add_up((first, second), sums, shape, count if kernel is kernels.norm_moments else 0)
        return Partials(sums[0], sums[1], count, (entries[0], 1, entries[1], 1, 1))

    def _add_up(self, partials: Any, totals: Any, shape: tuple[int, int, int], count: int) -> None:
        params = tables.SumsParams._make((*partials, *totals, *shape, count))
        types = (partials[0].layout.dtype, totals[0].layout.dtype)
        self._small_step(tables.norm_add_up, params, types, math.prod(shape))

    def _small_step(self, kernel: Any, params: Any, types: Any, entries: int) -> None:
        program = Program(kernel, type(params), types, torch.float64)
        threads = self._cpu.threads_for(entries * _WORK_OF_AN_ENTRY)
        self._plan.append(program.launch(threads, params))

    def _launch(
        self,
        kernel: Any,
        matrix: Matrix,
        form: Form,
        addresses: Addresses,
        real: torch.dtype = torch.float32,
    ) -> None:
        rows = _task_rows(matrix)
        multiple = CACHE_LINE_FLOATS if matrix.is_row_major else 1
        columns = even_patch(matrix.columns, _TASK_ELEMENTS // rows * multiple, multiple)
        counts = (ceil_div(matrix.rows, rows), ceil_div(matrix.columns, columns))
        params = Params(addresses, *matrix[:3], matrix.period, *counts, rows, columns)
        threads = self._cpu.threads_for(4 * math.prod(matrix[:3]))
        self._plan.append(Program(kernel, Params, form, real).launch(threads, params))


def _task_rows(matrix: Matrix) -> int:
    return even_patch(matrix.rows, _TASK_ROWS[matrix.is_row_major], CACHE_LINE_FLOATS)


def _fill_gradients(
    norm: Norm,
    elements: int,
    total: Tensor,
    centred: Tensor,
    weight: Any,
    variance: Tensor,
    *results: Any,
) -> None:
    variance = variance.flatten(1)
    if results[0] is not None:
        _store(
            results[:2], formulas.gradient_terms(norm, elements, (total, centred), weight, variance)
        )
    _store(results[2:], formulas.parameter_gradients(norm, centred, total, variance))


def _store(targets: Any, values: Any) -> None:
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            target.copy_(value.view_as(target))
