"""A norm's passes over memory on a CPU. A task is a rectangle of one matrix: see matrix.py."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.languages import CPU
from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, current, loop, minimum, tasks

_ROWS_AT_ONCE = 4  # that are summed in registers, before the partial sums in memory are updated


class Form(NamedTuple):
    """All that a kernel is specialised on."""

    is_row_major: bool
    input: torch.dtype
    output: torch.dtype
    activation: Activation = IDENTITY
    has_extra: bool = False
    keeps_output: bool = False
    has_terms: bool = False


class Addresses(NamedTuple):
    input: Any
    grad_output: Any = None
    extra: Any = None  # the residual, or backward perhaps the output
    result: Any = None
    mean: Any = None
    scale: Any = None
    shift: Any = None
    factor: Any = None
    offset: Any = None
    first: Any = None  # partial sums, shaped (samples, splits, columns)
    second: Any = None


class Params(NamedTuple):
    addresses: Addresses
    samples: Any
    rows: Any
    columns: Any
    period: Any
    splits: Any
    tiles: Any
    task_rows: Any
    task_columns: Any


class Spot(NamedTuple):
    """A vector of neighbouring elements, or one element in every lane."""

    addresses: Addresses
    form: Form
    place: Int
    entry: Int
    is_vector: bool

    def read(self, name: str) -> Vector:
        dtype = self.form.input if name == "input" else self.form.output
        return _load(Pointer.at(getattr(self.addresses, name), dtype) + self.place, self.is_vector)

    def look_up(self, name: str) -> Vector:
        pointer = Pointer.at(getattr(self.addresses, name)) + self.entry
        return _load(pointer, self.is_vector and self.form.is_row_major)

    def write(self, values: Vector, dtype: torch.dtype) -> None:
        _store(Pointer.at(self.addresses.result, dtype) + self.place, values, self.is_vector)

    def centred(self) -> Vector:
        return self.read("input") - self.look_up("mean")

    def affine(self) -> Vector:
        return self.look_up("shift").plus(self.centred(), self.look_up("scale"))

    def gradient_before(self, z: Vector) -> Vector:
        return self.read("grad_output") * self.form.activation.slope(CPU, z)


def norm_moments(params: Params, form: Form) -> None:
    """Σx and Σx². In float64 they have digits to spare for a large mean."""
    _sum(params, form, lambda spot: ((x := spot.read("input")), x * x))


def norm_gradient_sums(params: Params, form: Form) -> None:
    def terms(spot: Spot) -> tuple[Vector, Vector]:
        if form.has_extra:
            kept = spot.read("extra")
            dz = spot.gradient_before(kept if form.keeps_output else spot.affine() + kept)
            spot.write(dz, form.output)
        else:
            dz = spot.gradient_before(spot.affine())
        return dz, dz * spot.centred()

    _sum(params, form, terms)


def norm_apply(params: Params, form: Form) -> None:
    for spot in _spots(params, form):
        z = spot.affine() + spot.read("extra") if form.has_extra else spot.affine()
        spot.write(form.activation.value(CPU, z), form.output)


def norm_grad_input(params: Params, form: Form) -> None:
    for spot in _spots(params, form):
        dx = spot.gradient_before(spot.affine()) * spot.look_up("scale")
        if form.has_terms:
            dx += spot.look_up("offset").plus(spot.centred(), spot.look_up("factor"))
        spot.write(dx, form.input)


class _Task:
    def __init__(self, params: Params, form: Form, number: Int) -> None:
        self._params, self._form = params, form
        line, tile = number // params.tiles, number % params.tiles
        self._sample, top = line // params.splits, line % params.splits * params.task_rows
        left = tile * params.task_columns
        self.rows = (top, minimum(top + params.task_rows, params.rows))
        self.columns = (left, minimum(left + params.task_columns, params.columns))
        sums = (params.addresses.first, params.addresses.second)
        self.partials = [Pointer.at(address) + line * params.columns for address in sums]

    def spot(self, row: Int, column: Int, is_vector: bool) -> Spot:
        params = self._params
        if self._form.is_row_major:
            place = (self._sample * params.rows + row) * params.columns + column
            entry = self._sample * params.columns + column
        else:
            place, entry = column * params.rows + row, column % params.period
        return Spot(params.addresses, self._form, place, entry, is_vector)


def _spots(params: Params, form: Form) -> Iterator[Spot]:
    """Every element, in the order of memory."""
    for number in tasks(params.samples * params.splits * params.tiles):
        task = _Task(params, form, number)
        outer, inner = (task.rows, task.columns) if form.is_row_major else (task.columns, task.rows)
        for line in loop(*outer):
            for start, is_vector in _vectors(*inner):
                yield task.spot(*((line, start) if form.is_row_major else (start, line)), is_vector)


_Terms = Callable[[Spot], tuple[Vector, Vector]]


def _sum(params: Params, form: Form, terms: _Terms) -> None:
    for number in tasks(params.samples * params.splits * params.tiles):
        sum_task = _sum_across_columns if form.is_row_major else _sum_along_columns
        sum_task(_Task(params, form, number), terms)


def _sum_across_columns(task: _Task, terms: _Terms) -> None:
    for column, is_vector in _vectors(*task.columns):
        for partial in task.partials:
            _store(partial + column, Vector.zeros(), is_vector)
    for top in loop(*task.rows, _ROWS_AT_ONCE):
        for column, is_vector in _vectors(*task.columns):
            sums = [Accumulator(Vector.zeros()) for _ in task.partials]
            for row in loop(top, minimum(top + _ROWS_AT_ONCE, task.rows[1])):
                for total, term in zip(sums, terms(task.spot(row, column, is_vector)), strict=True):
                    total.set(total.value + term)
            for partial, total in zip(task.partials, sums, strict=True):
                _store(
                    partial + column, _load(partial + column, is_vector) + total.value, is_vector
                )


def _sum_along_columns(task: _Task, terms: _Terms) -> None:
    for column in loop(*task.columns):
        of_vectors, of_rest = ([Accumulator(Vector.zeros()) for _ in range(2)] for _ in range(2))
        for row, is_vector in _vectors(*task.rows):
            sums = of_vectors if is_vector else of_rest
            for total, term in zip(sums, terms(task.spot(row, column, is_vector)), strict=True):
                total.set(total.value + term)
        for partial, vectors, rest in zip(task.partials, of_vectors, of_rest, strict=True):
            (partial + column).store_one(vectors.value.reduce() + rest.value)


def _vectors(start: Int, stop: Int) -> Iterator[tuple[Int, bool]]:
    """A loop over whole vectors, then one over the rest. Masked accesses cannot convert types."""
    end = stop - (stop - start) % current().lanes
    yield from ((place, True) for place in loop(start, end, current().lanes))
    yield from ((place, False) for place in loop(end, stop))


def _load(pointer: Pointer, is_vector: bool) -> Vector:
    return pointer.load() if is_vector else pointer.load_one()


def _store(pointer: Pointer, values: Vector, is_vector: bool) -> None:
    (pointer.store if is_vector else pointer.store_one)(values)
