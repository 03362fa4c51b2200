"""Moving rows between an array and a thread's scratch. This is traced."""

from typing import Any

from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct.stencil import Scalars
from faltung.ndimage.problem import Rounding
from faltung.runtime.cpu import borders
from faltung.runtime.cpu.simd import Pointer, Vector
from faltung.runtime.cpu.tracing import (
    Int,
    Integer,
    current,
    either,
    loop,
    maximum,
    minimum,
    select,
)


def scalar(params: Any, name: str) -> Vector:
    return (Pointer.at(params.scalars) + Scalars._fields.index(name)).load_one()


def read(params: Any, row: Pointer, left: Int, count: Int, line: Pointer) -> None:
    """Copies `count` elements of the padded row, from position `left`."""
    cols, channels, lanes = params.grid.cols, params.grid.channels, current().lanes
    first = minimum(maximum(-left, 0), count)
    inside = maximum(minimum(count, cols.size * channels - left) - first, 0)
    inside = select(inside >= lanes, inside, 0)
    for step in loop(0, inside, lanes):
        index = first + minimum(step, inside - lanes)  # The last vector overlaps the one before.
        (line + index).store((row + (left + index)).load())
    for step in loop(0, count - inside):
        index = select(step < first, step, step + inside)
        shown = borders.resolve((left + index) // channels, cols.size, cols.border)
        with either(shown >= 0) as (has_data, is_blank):
            with has_data:
                element = row + (shown * channels + (left + index) % channels)
                (line + index).store_one(element.load_one())
            with is_blank:
                (line + index).store_one(scalar(params, "cval"))


def fill(value: Vector, start: Integer, stop: Integer, line: Pointer) -> None:
    for index in loop(start, stop, current().lanes):
        (line + index).store(value)


def finish(params: Any, form: Any, sums: Vector) -> Vector:
    """Turns sums into values that the target's type can hold."""
    if form.divides:
        sums /= scalar(params, "divisor")
    if not precision.is_integer(form.target):
        return sums
    lowest, highest = scalar(params, "lowest"), scalar(params, "highest")
    if form.rounding == Rounding.NEAREST:
        return sums.round().clamp(lowest, highest)
    most = Vector.full(precision.LARGEST_NUDGE)
    nudge = (sums * scalar(params, "nudge")).clamp(-most, most)
    return ((lowest <= sums) & (sums <= highest)).choose(sums + nudge, sums)
