"""One pass over float32 buffers on a CPU, for any formula of them. They broadcast, as in torch.

A copy is the formula that is just a buffer. With views, that also concatenates and upsamples.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from faltung.fusion import transposing
from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.languages import CPU
from faltung.fusion.stages import Prologue
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.cpu.simd import Pointer, Vector
from faltung.runtime.cpu.tracing import Int, Integer, loop, minimum, tasks
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Launch, Plan
from faltung.runtime.sizes import ceil_div, even_patch

OPERATIONS: dict[Any, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}
_TASK_ELEMENTS = 2**13
_TRANSPOSED_COLS = 64  # in a task, so that the cache lines under them are used up
_FEW_COLS = 4  # as a photograph has channels. Vectors then span the axis before.
_APART = 2  # in a `Form`, for any stride but 0 and 1
_WORK_OF_AN_ELEMENT = 16  # in multiply-adds that take as long


@dataclasses.dataclass(frozen=True)
class Formula:
    operation: str | Activation
    terms: tuple[Any, ...]  # formulas and buffers, or in a `Form` the numbers of buffers

    @staticmethod
    def of(operation: str | Activation, first: Any, *others: Any) -> Any:
        """Just `first`, if the operation does nothing or its other term is None."""
        is_idle = operation == IDENTITY or None in others
        return first if is_idle else Formula(operation, (first, *others))


def buffers(formula: Any) -> list[Buffer]:
    terms = map(buffers, formula.terms) if isinstance(formula, Formula) else [[formula]]
    return list(dict.fromkeys(buffer for found in terms for buffer in found))


class Form(NamedTuple):
    formula: Any
    outer_axes: int
    col_strides: tuple[int, ...]  # of each buffer, with the target last


class Params(NamedTuple):
    tasks: int
    task_rows: int
    task_cols: int
    # The sizes of the axes, then for each buffer its address and strides. Vectors span the last.
    values: tuple[int, ...]


def launch(formula: Any, target: Buffer, cpu: Cpu) -> Launch:
    """It `takes` all of their layouts."""
    sources, shape = buffers(formula), target.layout.shape
    given = [*sources, target]
    layouts = [each.layout.broadcast(shape) for each in given]
    axes, most = _axes(layouts, cpu), cpu.threads_for(math.prod(shape) * _WORK_OF_AN_ELEMENT)
    if isinstance(formula, Buffer) and transposing.takes(axes):
        return transposing.launch(formula, target, axes, most)
    sizes, *strides = zip(*axes, strict=True)
    col_strides = tuple(min(each[-1], _APART) for each in strides)
    widest = _TRANSPOSED_COLS if _APART in col_strides and sizes[-2] > 1 else _TASK_ELEMENTS
    cols = even_patch(sizes[-1], max(widest, _TASK_ELEMENTS // sizes[-2]), CACHE_LINE_FLOATS)
    rows = even_patch(sizes[-2], max(_TASK_ELEMENTS // cols, 1))
    count = math.prod(sizes[:-2]) * ceil_div(sizes[-2], rows) * ceil_div(sizes[-1], cols)
    places = (each for pair in zip(given, strides, strict=True) for each in (pair[0], *pair[1]))
    values: tuple[Any, ...] = (*sizes, *places)
    form = Form(_numbered(formula, sources), len(sizes) - 2, col_strides)
    params = Params(count, rows, cols, values)
    return Program(elementwise, Params, form).launch(min(most, count), params)


def takes(layout: Operand) -> bool:
    return layout.dtype == torch.float32 and 0 not in layout.shape


def prologue_pass(prologue: Prologue, source: Buffer, target: Buffer, cpu: Cpu) -> Plan:
    """The prologue holds buffers."""
    steps, start, of = Plan(), 0, Formula.of
    for x in filter(None, (source, prologue.beside)):
        part = (1, start, x.layout.shape[1])
        own = Prologue._make(
            each.view(each.layout.broadcast(target.layout.shape)).narrow(*part)
            if isinstance(each, Buffer)
            else each
            for each in prologue._replace(beside=None)
        )
        other = own.other and of("mul", of("sub", own.other, own.other_mean), own.other_scale)
        z = of("mul", of("mul", of("sub", x, own.mean), own.scale), own.pixel_scale)
        z = of(own.activation, of("add", of("add", z, other), own.shift))
        steps.append(launch(of("mul", z, own.gate), target.narrow(*part), cpu))
        start += part[2]
    return steps


def _numbered(formula: Any, sources: list[Buffer]) -> Any:
    if not isinstance(formula, Formula):
        return sources.index(formula)
    return Formula(formula.operation, tuple(_numbered(term, sources) for term in formula.terms))


def _axes(layouts: list[Any], cpu: Cpu) -> list[tuple[int, ...]]:
    """A size and strides for each of at least two, in the target's order. Neighbours are merged."""
    columns = zip(layouts[-1].shape, *(layout.strides for layout in layouts), strict=True)
    axes: list[tuple[int, ...]] = []
    for size, *strides in sorted((a for a in columns if a[0] > 1), key=lambda axis: -axis[-1]):
        follows = axes and axes[-1][1:] == tuple(size * stride for stride in strides)
        axes.append((size * (axes.pop()[0] if follows else 1), *strides))
    axes = [(1, *[1] * len(layouts))] * (2 - len(axes)) + axes
    if axes[-1][0] <= _FEW_COLS and axes[-1][0] < cpu.processor.lanes < axes[-2][0]:
        axes[-2:] = axes[-1], axes[-2]
    return axes


def elementwise(params: Params, form: Form) -> None:
    """This is traced: see runtime/cpu/tracing.py."""
    unread: Iterator[Int] = iter(params.values)  # type: ignore[arg-type]
    sizes = [next(unread) for _ in range(form.outer_axes + 2)]
    given = [(Pointer.at(next(unread)), [next(unread) for _ in sizes]) for _ in form.col_strides]
    steps = [*[1] * form.outer_axes, params.task_rows, params.task_cols]
    for task in tasks(params.tasks):
        corner, rest = list[Int](), task
        for size, step in reversed(list(zip(sizes, steps, strict=True))):
            pieces = (size + step - 1) // step
            corner, rest = [rest % pieces * step, *corner], rest // pieces
        cols = minimum(sizes[-1] - corner[-1], params.task_cols)
        starts = [start + sum(map(operator.mul, corner, strides)) for start, strides in given]
        for row in loop(0, minimum(sizes[-2] - corner[-2], params.task_rows)):
            lines = [
                _Line(start + row * strides[-2], strides[-1] if kind == _APART else kind)
                for start, (_, strides), kind in zip(starts, given, form.col_strides, strict=True)
            ]
            for col, count in Vector.cover(cols):
                values = _value(form.formula, [line.load(col, count) for line in lines[:-1]])
                lines[-1].store(col, count, values)


class _Line(NamedTuple):
    start: Pointer
    stride: Integer

    def load(self, col: Int, count: Integer) -> Vector:
        if isinstance(self.stride, Int):
            return (self.start + col * self.stride).gather(self.stride, count)
        return (self.start + col).load_first(count) if self.stride else self.start.load_one()

    def store(self, col: Int, count: Integer, values: Vector) -> None:
        if isinstance(self.stride, Int):
            (self.start + col * self.stride).scatter(values, self.stride, count)
        else:
            (self.start + col).store_first(values, count)


def _value(formula: Any, loaded: list[Vector]) -> Vector:
    if not isinstance(formula, Formula):
        return loaded[formula]
    terms = [_value(term, loaded) for term in formula.terms]
    if isinstance(formula.operation, Activation):
        return formula.operation.value(CPU, *terms)
    return OPERATIONS[formula.operation](*terms)
