"""A norm on a CPU: our kernels pass over memory, and torch's operators do the small steps."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from faltung.fusion.activations import Activation
from faltung.norm import formulas
from faltung.norm.cpu import kernels
from faltung.norm.cpu.kernels import Addresses, Form, Params
from faltung.norm.matrix import Matrix, Partials
from faltung.norm.problem import Norm, Table
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Call, Plan, copy
from faltung.runtime.sizes import ceil_div, even_patch

_TASK_ELEMENTS = 2**16
# A float32 sum of a task has at most a few hundred terms in each lane.
_TASK_ROWS = {True: 512, False: 4096}  # by `is_row_major`


class Kernels:
    """As `cuda.Kernels`. Its `Partials` are merged already, to one for each entry of the table."""

    def __init__(self, plan: Plan, cpu: Cpu) -> None:
        self._plan, self._cpu = plan, cpu

    def moments(self, input: Buffer, is_per_sample: bool) -> Partials:
        matrix, dtype = Matrix.of(input.layout, is_per_sample), input.layout.dtype
        form = Form(matrix.is_row_major, dtype, dtype)
        sums = self._sum(kernels.norm_moments, matrix, form, Addresses(input), torch.float64)
        self._plan.append(Call(_centre, sums[:3]))
        return sums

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
        for source, target in zip(partials[:2], (first, second), strict=True):
            self._plan.append(
                copy(source, target.view(target.layout.dense(False, source.layout.shape)))
            )

    def coefficients(
        self, norm: Norm, partials: Partials, vectors: tuple[Any, ...], table: Table
    ) -> None:
        self._plan.append(Call(_fill_table, (norm, *partials[:3], *vectors, *table)))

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
        parts = [Buffer.new(n, layout._replace(dtype=real).dense(False, shape)) for n in "12"]
        sums = [
            Buffer.new(n, layout._replace(dtype=torch.float64).dense(False, entries)) for n in "12"
        ]
        self._launch(
            kernel, matrix, form, addresses._replace(first=parts[0], second=parts[1]), real
        )
        add_up = functools.partial(_add_up, entries)
        self._plan += [
            Call(add_up, (part,), (total,)) for part, total in zip(parts, sums, strict=True)
        ]
        return Partials(
            sums[0], sums[1], matrix.rows * matrix.repeats, (entries[0], 1, entries[1], 1, 1)
        )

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


def _add_up(shape: tuple[int, int], parts: Tensor) -> Tensor:
    return parts.sum(1, dtype=torch.float64).view(shape)


def _centre(total: Tensor, squares: Tensor, count: int) -> None:
    """Makes Σx and Σx² moments."""
    squares.sub_(total.square() / count).clamp_(min=0)
    total.div_(count)


def _fill_table(norm: Norm, first: Tensor, second: Tensor, count: int, *tensors: Any) -> None:
    weight, bias, *running = tensors[:4]
    mean, variance = (each.reshape(-1, tensors[-1].shape[1]).double() for each in (first, second))
    if norm.uses_input_stats:
        elements = count * len(mean)  # of a batch norm's set: only that has running statistics here
        mean, variance = formulas.statistics(norm, mean, variance, count)
        formulas.update_running(norm, elements, mean, variance, *running)
    _store(tensors[4:], formulas.table(norm, mean, variance, weight, bias))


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
