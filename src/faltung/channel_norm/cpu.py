"""The CPU's kernel, which reads a row three times from L1. See runtime/cpu/tracing.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

from faltung.fusion.activations import Activation
from faltung.fusion.languages import CPU
from faltung.runtime.cpu.simd import Accumulator, Mask, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, loop, minimum, tasks


class Form(NamedTuple):
    is_centred: bool
    is_unit_length: bool
    eps: float
    activation: Activation


class Params(NamedTuple):
    source: Any
    scale: Any
    shift: Any
    target: Any
    rows: int
    channels: int
    task_rows: int


def channel_norm(params: Params, form: Form) -> None:
    for task in tasks(-(-params.rows // params.task_rows)):
        first = task * params.task_rows
        for row in loop(first, minimum(first + params.task_rows, params.rows)):
            _normalize(params, form, row * params.channels)


def _normalize(params: Params, form: Form, start: Int) -> None:
    source, target = (Pointer.at(address) + start for address in (params.source, params.target))

    def total(term: Callable[[Vector], Vector]) -> Vector:
        sums = Accumulator(Vector.zeros())
        for channel, count in Vector.cover(params.channels):
            values = term((source + channel).load_first(count))
            sums.set(sums.value + Mask.first(count).choose(values, Vector.zeros()))
        return sums.value.reduce()

    share, mean = 1.0 / Vector.of(params.channels), Vector.zeros()
    if form.is_centred:  # About one of the row's values, a large mean costs no digits.
        pivot = source.load_one()
        mean = pivot.plus(share, total(lambda x: x - pivot))
    squares = total(lambda x: (x - mean) * (x - mean))
    if form.is_unit_length:
        factor = 1.0 / Vector.full(form.eps).maximum(squares.sqrt())
    else:
        factor = 1.0 / (squares * share + form.eps).sqrt()
    for channel, count in Vector.cover(params.channels):
        given = (source, Pointer.at(params.scale), Pointer.at(params.shift))
        x, scale, shift = ((each + channel).load_first(count) for each in given)
        values = shift.plus((x - mean) * factor, scale)
        (target + channel).store_first(form.activation.value(CPU, values), count)
