"""Box sums along one axis, in float64. This is traced: see runtime/cpu/tracing.py.

The axis is cut into blocks as long as the box. A window is then the end of one block and the start
of the next, so two additions give its sum, and nothing is ever subtracted again:

    source    │ a b c d │ e f g h │
    window          c d   e f           suffix sum (c + d) + prefix sum (e + f)

The windows that begin in a block share a pivot: the median of its last element and the two beside
that. Each holds two of the three, and a lone spike is never chosen. Vectors run across the axis.
Where that is the innermost one, a few rows are first transposed into a panel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from faltung.ndimage.algorithms.direct.cpu import lines
from faltung.ndimage.algorithms.direct.stencil import Grid, Size
from faltung.ndimage.problem import Rounding
from faltung.runtime.cpu import borders, tracing
from faltung.runtime.cpu.simd import Pointer, Vector, store_transposed
from faltung.runtime.cpu.tracing import Int, Integer, current, either, loop, maximum, minimum, when

_Load = Callable[[Int], Vector]  # from a line across the axis, at an index


class Form(NamedTuple):
    source: torch.dtype
    target: torch.dtype
    rounding: Rounding
    divides: bool
    has_pivots: bool
    is_innermost: bool


class Params(NamedTuple):
    source: Any
    target: Any
    scratch: Any
    scratch_per_thread: int
    panel: int  # where it begins in a thread's scratch
    scalars: Any
    factors: Any  # the address of the `Factors`
    grid: Grid
    task: Size  # of one. Along the filtered axis it has whole blocks.
    tasks: Size  # how many of them cover a sample


class Factors(NamedTuple):
    """A result is `gain * pivot + weight * Σ (value - pivot)`."""

    gain: Any
    weight: Any
    shrink: Any  # a power of two that keeps the sums from overflowing
    grow: Any  # its inverse


def box(params: Params, form: Form) -> None:
    grid, tasks = params.grid, params.tasks
    for number in tracing.tasks(grid.samples.length * tasks.planes * tasks.rows * tasks.cols):
        sample, plane, row, col = tasks.locate(number)
        source = Pointer.at(params.source, form.source) + sample * grid.source.sample
        target = Pointer.at(params.target, form.target) + sample * grid.target.sample
        ends = source + plane * grid.source.plane, target + plane * grid.target.plane
        corner = row * params.task.rows, col * params.task.cols
        (_along_rows if form.is_innermost else _down_columns)(params, form, *ends, *corner)


def _down_columns(
    params: Params, form: Form, source: Pointer, target: Pointer, top: Int, left: Int
) -> None:
    grid, rows = params.grid, params.grid.rows

    def col(index: Int) -> Int:
        """The last vector overlaps the one before."""
        return minimum(left + index, grid.line - current().lanes)

    def read(row: Integer) -> Iterator[_Load]:
        shown = borders.resolve(top + row - rows.padding, rows.size, rows.border)
        with either(shown >= 0) as (has_data, is_blank):
            with has_data:
                yield lambda index: (source + (shown * grid.source.row + col(index))).load()
            with is_blank:
                yield lambda _: lines.scalar(params, "cval")

    def place(row: Int, index: Int) -> Pointer:
        return target + ((top + row) * grid.target.row + col(index))

    length = minimum(params.task.rows, rows.length - top)
    _sum(params, form, read, place, rows.taps, length, minimum(params.task.cols, grid.line - left))


def _along_rows(
    params: Params, form: Form, source: Pointer, target: Pointer, top: Int, left: Int
) -> None:
    """`left` counts pixels. Each element of the rows becomes a line of the panel."""
    grid, cols, lanes, height = params.grid, params.grid.cols, current().lanes, params.task.rows
    panel = Pointer.of_thread(params.scratch, params.scratch_per_thread) + params.panel
    length, width = minimum(params.task.cols, cols.length - left), grid.channels * height

    def row(index: Int) -> Int:
        """Past the last row, the work on that is repeated."""
        return minimum(top + index, grid.rows.length - 1)

    def place(pixel: Integer, index: Int) -> Pointer:
        return panel + (pixel * width + index)

    def read(pixel: Integer) -> Iterator[_Load]:
        yield lambda index: place(pixel, index).load()

    span = (left - cols.padding) * grid.channels, (length + cols.taps - 1) * grid.channels
    _fill_panel(params, panel, lambda index: source + row(index) * grid.source.row, *span)
    _sum(params, form, read, place, cols.taps, length, width)

    count, target = length * grid.channels, target + left * grid.channels
    whole = count // lanes * lanes
    for first in loop(0, height, lanes):
        rows = [target + row(first + n) * grid.target.row for n in range(lanes)]
        for at in loop(0, whole, lanes):
            square = [(panel + ((at + n) * height + first)).load() for n in range(lanes)]
            store_transposed(square, [start + at for start in rows])
    for index in loop(0, height):
        for at in loop(whole, count):
            value = (panel + (at * height + index)).load_one()
            (target + (row(index) * grid.target.row + at)).store_one(value)


def _fill_panel(
    params: Params, panel: Pointer, row: Callable[[Int], Pointer], left: Int, count: Int
) -> None:
    """With `count` elements of each padded row, from position `left`."""
    cols, channels = params.grid.cols, params.grid.channels
    lanes, height, before = current().lanes, params.task.rows, minimum(maximum(-left, 0), count)
    inside = maximum(minimum(count, cols.size * channels - left) - before, 0) // lanes * lanes
    for first in loop(0, height, lanes):
        rows = [row(first + n) + left for n in range(lanes)]
        for at in loop(before, before + inside, lanes):
            places = [panel + ((at + n) * height + first) for n in range(lanes)]
            store_transposed([(start + at).load() for start in rows], places)
    for step in loop(0, count - inside):
        at = tracing.select(step < before, step, step + inside)
        shown = borders.resolve((left + at) // channels, cols.size, cols.border)
        element, line = shown * channels + (left + at) % channels, panel + at * height
        lines.fill(lines.scalar(params, "cval"), 0, height, line)
        with when(shown >= 0):
            for index in loop(0, height):
                (line + index).store_one((row(index) + element).load_one())


def _sum(
    params: Params,
    form: Form,
    read: Callable[[Integer], Iterator[_Load]],
    place: Callable[[Int, Int], Pointer],
    taps: int,
    length: Int,
    width: Integer,
) -> None:
    """`length` lines of results, each `width` wide. A result may replace its first line."""
    lanes = current().lanes
    pitch = (width + (lanes - 1)) // lanes * lanes
    pivots = Pointer.of_thread(params.scratch, params.scratch_per_thread)
    prefixes, suffixes = pivots + pitch, pivots + 2 * pitch
    gain, weight, shrink, grow = ((Pointer.at(params.factors) + n).load_one() for n in range(4))

    def add(line: Integer, earlier: Pointer, sums: Pointer) -> Iterator[tuple[Int, Vector]]:
        for load in read(line):
            for index in loop(0, width, lanes):
                value = load(index)
                if form.has_pivots:
                    value = shrink * value - (pivots + index).load()
                (sums + index).store(total := (earlier + index).load() + value)
                yield index, total

    def finish(line: Int, index: Int, total: Vector) -> None:
        total *= weight
        if form.has_pivots:
            total = grow * total.plus(gain, (pivots + index).load())
        place(line, index).store(lines.finish(params, form, total))

    def choose_pivots(middle: Int, after: Int) -> None:
        """They are kept shrunk. The suffixes and prefixes have room for the other two values."""
        samples = (pivots, prefixes, suffixes)
        for line, sample in zip((middle - 1, middle, after), samples, strict=True):
            for load in read(line):
                for index in loop(0, width, lanes):
                    (sample + index).store(load(index))
        for index in loop(0, width, lanes):
            first, second, third = ((sample + index).load() for sample in samples)
            median = first.minimum(second).maximum(third.minimum(first.maximum(second)))
            (pivots + index).store(median.is_finite().choose(shrink * median, Vector.zeros()))

    for start in loop(0, length, taps):
        last = minimum(taps, length - start) - 1  # Suffixes that begin later are not kept apart.
        if form.has_pivots:
            choose_pivots(middle := start + (taps - 1), middle + minimum(last, 1))
        for sums in (prefixes, suffixes + last * pitch):
            lines.fill(Vector.zeros(), 0, width, sums)
        for step in loop(0, taps):
            tap = taps - 1 - step
            later, own = (suffixes + minimum(each, last) * pitch for each in (tap + 1, tap))
            for _ in add(start + tap, later, own):
                pass
        for index in loop(0, width, lanes):
            finish(start, index, (suffixes + index).load())
        for tap in loop(1, last + 1):
            for index, prefix in add(start + tap + (taps - 1), prefixes, prefixes):
                finish(start + tap, index, prefix + (suffixes + (tap * pitch + index)).load())
