"""The plans of a norm's passes. Each public method of `Planner` is one, and gives its results."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from faltung.fusion.activations import IDENTITY
from faltung.norm import cpu, cuda, formulas
from faltung.norm.matrix import Partials
from faltung.norm.problem import Kind, Norm, Table, like, statistic
from faltung.runtime import executor, machines
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Plan, copy, in_layout


def build(name: str, options: tuple[Any, ...], *operands: Operand | None) -> Callable[..., Any]:
    """The function for `Planner(...).name(*tensors)`. `options` are the rest of the planner's."""
    device = next(operand.device for operand in operands if operand)
    planner = Planner(machines.describe(device), *options)
    method = getattr(planner, name)
    given = dict(zip(inspect.signature(method).parameters, operands, strict=True))
    results = method(*(operand and Buffer(name, operand) for name, operand in given.items()))
    return executor.build(planner.plan, given, results, device)


def plan(name: str, norm: Norm, detail: tuple[int, ...], *given: Any) -> tuple[Plan, list[Buffer]]:
    """The same on buffers, for a larger plan. Gives the steps and their results."""
    planner = Planner(machines.describe(given[0].layout.device), norm, detail)
    results = getattr(planner, name)(*given)
    return planner.plan, results


class Planner:
    """`detail` has the number of positions for `coefficients`. For `backward` it says which of the
    gradients of the input, the weight and the bias are wanted."""

    def __init__(self, machine: Any, norm: Norm, detail: tuple[int, ...]) -> None:
        self.plan, self._norm, self._detail = Plan(), norm, detail
        kernels = cuda.Kernels if isinstance(machine, machines.Gpu) else cpu.Kernels
        self._kernels = kernels(self.plan, machine)

    def moments(self, input: Buffer) -> list[Buffer]:
        results = [Buffer(name, statistic(input.layout)) for name in ("mean", "squares")]
        self._kernels.merge(self._kernels.moments(self._dense(input), True), True, *results)
        return results

    def coefficients(
        self,
        mean: Buffer,
        squares: Buffer,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
    ) -> list[Buffer]:
        (samples, channels, *_), (positions,) = mean.layout.shape, self._detail
        layout, row = statistic(mean.layout), statistic(mean.layout, self._norm.is_per_sample)
        table = Table(*(Buffer(f"table_{name}", row) for name in Table._fields))
        first, second = (self._in_layout(each, layout) for each in (mean, squares))
        outer = (samples, 1) if self._norm.is_per_sample else (1, samples)
        partials = Partials(first, second, positions, (*outer, channels, 1, 1))
        self._fill(table, partials, positions, weight, bias, running_mean, running_var)
        return list(table)

    def apply(
        self, input: Buffer, mean: Buffer, scale: Buffer, shift: Buffer, residual: Any
    ) -> list[Buffer]:
        return [self._output(self._dense(input), self._table(mean, scale, shift), residual)]

    def forward(
        self,
        input: Buffer,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        residual: Any,
    ) -> list[Buffer]:
        norm, input = self._norm, self._dense(input)
        table, (_, channels, *size) = Buffer("table", norm.table(input.layout)), input.layout.shape
        if norm.uses_input_stats:
            partials = self._kernels.moments(input, norm.is_per_sample)
        else:
            partials = Partials(running_mean, running_var, 1, (1, 1, channels, 1, 1))
        self._fill(_rows(table), partials, math.prod(size), weight, bias, running_mean, running_var)
        return [self._output(input, _rows(table), residual), table]

    def sums(
        self,
        grad_output: Buffer,
        input: Buffer,
        mean: Buffer,
        scale: Buffer,
        shift: Buffer,
        kept: Any,
    ) -> list[Buffer]:
        """Σdz and Σdz·(x - mean). With `kept`, the output or the residual, also dz."""
        input, table = self._dense(input), self._table(mean, scale, shift)
        partials, dz = self._sums(self._as_output(grad_output, input), input, table, kept)
        results = [Buffer(name, table.mean.layout.dense(False)) for name in ("total", "centred")]
        self._kernels.merge(partials, False, *results)
        return [*results, dz] if dz else results

    def backward(
        self, grad_output: Buffer, input: Buffer, weight: Any, bias: Any, table: Buffer, kept: Any
    ) -> list[Buffer]:
        """The gradients that are wanted. With `kept` also the residual's."""
        norm, input = self._norm, self._dense(input)
        rows, grad_output = _rows(table), self._as_output(grad_output, input)
        given = {"grad_input": input, "grad_weight": weight, "grad_bias": bias}
        grad_input, grad_weight, grad_bias = (
            Buffer(name, like(each.layout)) if is_wanted else None
            for (name, each), is_wanted in zip(given.items(), self._detail, strict=True)
        )
        factor, offset = (
            Buffer.new(name, rows.mean.layout) if grad_input and norm.uses_input_stats else None
            for name in ("factor", "offset")
        )
        needs_sums, dz = factor or grad_weight or grad_bias, None
        if needs_sums or kept:
            partials, dz = self._sums(grad_output, input, rows, kept)
        if needs_sums:
            self._kernels.gradient_coefficients(
                *(norm, partials, norm.set_elements(input.layout.shape), self._vector(weight)),
                *(rows.variance, (factor, offset), (grad_weight, grad_bias)),
            )
        if grad_input:
            activation, gradient = (IDENTITY, dz) if dz else (norm.activation, grad_output)
            self._kernels.grad_input(
                activation, gradient, input, rows, (factor, offset), grad_input
            )
        return [each for each in (grad_input, grad_weight, grad_bias, dz) if each]

    def _fill(
        self,
        rows: Table,
        partials: Partials,
        positions: int,
        weight: Any,
        bias: Any,
        *running: Any,
    ) -> None:
        norm = self._norm
        # The running statistics of an instance norm take a second sum, over samples.
        tracks_instances = norm.uses_input_stats and norm.kind == Kind.INSTANCE and any(running)
        dense: list[Any] = [None if tracks_instances else self._vector(each) for each in running]
        vectors = (self._vector(weight), self._vector(bias), *dense)
        self._kernels.coefficients(norm, partials, vectors, rows)
        if tracks_instances:
            update = functools.partial(formulas.update_running, norm, positions)
            self.plan.append(Call(update, (rows.mean, rows.variance, *running)))
        elif norm.uses_input_stats:
            self.plan += [copy(a, b) for a, b in zip(dense, running, strict=True) if a != b]

    def _output(self, input: Buffer, table: Table, residual: Any) -> Buffer:
        output = Buffer("output", self._norm.output(input.layout))
        residual = residual and self._as_output(residual, input)
        self._kernels.apply(self._norm.activation, input, table, residual, output)
        return output

    def _sums(
        self, grad_output: Buffer, input: Buffer, table: Table, kept: Any
    ) -> tuple[Partials, Any]:
        dz = kept and Buffer("grad_residual", self._norm.output(input.layout))
        kept = kept and self._as_output(kept, input)
        return self._kernels.gradient_sums(self._norm, grad_output, input, table, kept, dz), dz

    def _dense(self, input: Buffer) -> Buffer:
        return self._in_layout(input, like(input.layout))

    def _as_output(self, given: Buffer, input: Buffer) -> Buffer:
        return self._in_layout(given, self._norm.output(input.layout))

    def _vector(self, given: Buffer | None) -> Any:
        return given and self._in_layout(given, like(given.layout))

    def _table(self, *coefficients: Buffer) -> Table:
        """Kernels load several entries at once, so these must be aligned too."""
        layout = statistic(coefficients[0].layout)
        return Table(*(self._in_layout(each, layout, is_aligned=True) for each in coefficients))

    def _in_layout(self, given: Buffer, layout: Operand, is_aligned: bool = False) -> Buffer:
        """Any stride will do along an axis of length 1."""
        axes = zip(layout.shape, layout.strides, given.layout.strides, strict=True)
        fits = all(size == 1 or wanted == stride for size, wanted, stride in axes)
        fits &= given.layout.dtype == layout.dtype
        fits &= not (is_aligned and given.layout.misalignment)
        return given if fits else in_layout(self.plan, given, layout)


def _rows(table: Buffer) -> Table:
    count, *shape = table.layout.shape
    row = Operand(tuple(shape), table.layout.strides[1:], torch.float32, table.layout.device)
    return Table(*(table.view(row, index * math.prod(shape)) for index in range(count)))
