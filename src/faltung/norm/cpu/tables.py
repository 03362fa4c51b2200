"""A norm's small steps on a CPU, in float64. This is traced: see runtime/cpu/tracing.py."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, loop, minimum, tasks, when

TASK_ENTRIES = 64


class SumsParams(NamedTuple):
    """Two kinds of partial sum, shaped (samples, splits, columns), and their totals."""

    first_partials: Any
    second_partials: Any
    first: Any
    second: Any
    samples: int
    splits: int
    columns: int
    terms: int  # If not 0, so many make Σx and Σx², which become the moments.


def norm_add_up(params: SumsParams, types: tuple[torch.dtype, torch.dtype]) -> None:
    """`types` are those of the partial sums and of the totals."""
    for entry in _entries(params.samples * params.columns):
        sample, column = entry // params.columns, entry % params.columns
        totals = [Accumulator(Vector.zeros()) for _ in range(2)]
        for split in loop(0, params.splits):
            place = (sample * params.splits + split) * params.columns + column
            for total, partials in zip(totals, params[:2], strict=True):
                total.set(total.value + (Pointer.at(partials, types[0]) + place).load_one())
        with when(params.terms > 0):
            mean = totals[0].value / Vector.of(params.terms)
            squares = totals[1].value - mean * totals[0].value
            totals[0].set(mean)
            totals[1].set((squares < 0.0).choose(Vector.zeros(), squares))
        for total, address in zip(totals, params[2:4], strict=True):
            (Pointer.at(address, types[1]) + entry).store_one(total.value)


class Tensors(NamedTuple):
    """Their addresses, or as the kernel's specialisation their types. Each may be None."""

    first: Any  # moments shaped (table samples, repeats, channels), or the running statistics
    second: Any
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    mean: Any
    scale: Any
    shift: Any
    variance: Any


class TableParams(NamedTuple):
    tensors: Tensors
    numbers: Any  # eps and the momentum, as float64
    samples: int
    repeats: int
    channels: int
    set_channels: int
    terms: int  # the elements behind each pair of moments


def norm_coefficients(params: TableParams, types: Tensors) -> None:
    """As `statistics`, `update_running` and `table` of formulas.py."""

    def at(name: str, index: Int) -> Pointer:
        return Pointer.at(getattr(params.tensors, name), getattr(types, name)) + index

    eps, momentum = ((Pointer.at(params.numbers) + index).load_one() for index in range(2))
    sets, members = params.channels // params.set_channels, params.repeats * params.set_channels
    for number in _entries(params.samples * sets):
        sample, start = number // sets, number % sets * params.set_channels
        sums, spread = Accumulator(Vector.zeros()), Accumulator(Vector.zeros())
        for member in _members(params, sample, start):
            sums.set(sums.value + at("first", member).load_one())
        mean = sums.value / Vector.of(members)
        for member in _members(params, sample, start):
            own, offset = at("second", member).load_one(), at("first", member).load_one() - mean
            spread.set(spread.value + own / Vector.of(params.terms) + offset * offset)
        variance, elements = spread.value / Vector.of(members), Vector.of(params.terms * members)
        unbiased = variance * elements / (elements - 1.0)
        for channel in loop(start, start + params.set_channels):
            for name, latest in (("running_mean", mean), ("running_var", unbiased)):
                if getattr(types, name):
                    old = at(name, channel).load_one()
                    at(name, channel).store_one(old * (1.0 - momentum) + latest * momentum)
            scale = at("weight", channel).load_one() if types.weight else Vector.full(1)
            shift = at("bias", channel).load_one() if types.bias else Vector.zeros()
            row = (mean, scale / (variance + eps).sqrt(), shift, variance)
            for name, value in zip(Tensors._fields[-4:], row, strict=True):
                at(name, sample * params.channels + channel).store_one(value)


def _members(params: TableParams, sample: Int, start: Int) -> Iterator[Int]:
    for repeat in loop(sample * params.repeats, (sample + 1) * params.repeats):
        first = repeat * params.channels + start
        yield from loop(first, first + params.set_channels)


def _entries(count: Any) -> Iterator[Int]:
    for task in tasks((count + TASK_ENTRIES - 1) // TASK_ENTRIES):
        yield from loop(task * TASK_ENTRIES, minimum((task + 1) * TASK_ENTRIES, count))
