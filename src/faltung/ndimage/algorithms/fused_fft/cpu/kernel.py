"""Overlap-save in float64, with its checks. This is traced: see runtime/cpu/tracing.py.

The weights are real, so one complex transform serves two tiles, as its real and imaginary parts.
Each one-dimensional transform runs on a strip that fits in L1, with a row or a column in each lane:

    rows of the source ─▶ strip ─transposed─▶ columns ─transposed─▶ strip ─▶ rows of the target
                          forward             forward, product, inverse     inverse

The checks are the first ones of spectral/guarded.py. A pair that fails them is marked.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from faltung.ndimage.algorithms.direct.cpu import lines
from faltung.ndimage.algorithms.direct.stencil import Grid, Size
from faltung.runtime.cpu import borders, tracing
from faltung.runtime.cpu.fourier import Strip
from faltung.runtime.cpu.simd import Accumulator, Mask, Pointer, Vector, store_transposed
from faltung.runtime.cpu.tracing import Int, Integer, current, either, loop, minimum, when

SPARE_POINTS = 1  # after each strip of columns, which spreads them over the cache's sets


class Form(NamedTuple):
    source: torch.dtype
    target: torch.dtype
    rows: int  # of a transform
    cols: int


class Bounds(NamedTuple):
    """Shares of the largest magnitude in a pair of tiles."""

    error: Any  # of a sum
    small_sum: Any
    small_value: Any


class Params(NamedTuple):
    source: Any
    target: Any
    spectrum: Any  # as strips of columns
    failed: Any  # a word for each pair
    scratch: Any
    scratch_per_thread: int
    scalars: Any
    bounds: Any
    row_twiddles: Any
    col_twiddles: Any
    read_taps: int  # those that are not zero
    grid: Grid
    step: Size  # the targets of a tile
    tiles: Size  # how many of them cover a sample


def overlap_save(params: Params, form: Form) -> None:
    count = params.grid.samples.length * params.tiles.planes * params.tiles.rows * params.tiles.cols
    for number in tracing.tasks((count + 1) // 2):
        tiles = [_Tile(params, form, minimum(2 * number + part, count - 1)) for part in (0, 1)]
        pair = _Pair(params, form, tiles)
        largest = pair.transform_rows()
        tracing.write(params.failed, number, 1)
        with when(largest.is_finite().holds_everywhere()):
            error, small_sum, small_value = (
                largest * (Pointer.at(params.bounds) + n).load_one() for n in range(3)
            )
            pair.filter_columns()
            with either((small_sum <= pair.restore_rows(error)).holds_everywhere()) as (
                fine,
                small,
            ):
                with fine:
                    tracing.write(params.failed, number, 0)
                with small:
                    is_few = pair.count_below(small_value) < Vector.of(params.read_taps)
                    with when(is_few.holds_everywhere()):
                        tracing.write(params.failed, number, 0)


class _Tile:
    def __init__(self, params: Params, form: Form, number: Int) -> None:
        grid, step = params.grid, params.step
        sample, plane, row, col = params.tiles.locate(number)
        self.top, self.left = row * step.rows, col * step.cols
        self.rows = minimum(step.rows, grid.rows.length - self.top)
        self.cols = minimum(step.cols, grid.cols.length - self.left)
        self.read_rows = self.rows + grid.rows.taps - 1
        self.read_cols = self.cols + grid.cols.taps - 1
        self.source = Pointer.at(params.source, form.source) + sample * grid.source.sample
        self.source += plane * grid.source.plane
        self.target = Pointer.at(params.target, form.target) + sample * grid.target.sample
        self.target += plane * grid.target.plane + self.top * grid.target.row + self.left
        self._params = params

    def read(self, row: Int, line: Pointer) -> None:
        """It may write up to a vector past `read_cols`."""
        params, grid = self._params, self._params.grid
        shown = borders.resolve(
            self.top + row - grid.rows.padding, grid.rows.size, grid.rows.border
        )
        with either(shown >= 0) as (has_data, is_blank):
            with has_data:
                source, left = self.source + shown * grid.source.row, self.left - grid.cols.padding
                lines.read(params, source, left, self.read_cols, line)
            with is_blank:
                lines.fill(lines.scalar(params, "cval"), 0, self.read_cols, line)


class _Pair:
    """A thread's scratch holds a line for each lane, a strip of rows, and all strips of columns."""

    def __init__(self, params: Params, form: Form, tiles: list[_Tile]) -> None:
        self.params, self.form, self.tiles, self.lanes = params, form, tiles, current().lanes
        self.lines = Pointer.of_thread(params.scratch, params.scratch_per_thread)
        self.strip = Strip(self.line(self.lanes), form.cols)

    def line(self, lane: Integer) -> Pointer:
        return self.lines + lane * (self.form.cols + 2 * self.lanes)

    def columns(self, first: Integer) -> Strip:
        strips = self.strip.at(self.form.cols, 0)
        return Strip(strips + first * 2 * (self.form.rows + SPARE_POINTS), self.form.rows)

    def squares(self) -> Iterator[tuple[Int, int]]:
        """A loop along the strip of rows: the first column of a square of vectors, and its part."""
        for col in loop(0, self.form.cols, self.lanes):
            yield from ((col, part) for part in (0, 1))

    def transform_rows(self) -> Vector:
        """Gives the largest magnitude, which is NaN if a value is not finite."""
        form, lanes, zeros = self.form, range(self.lanes), Vector.zeros()
        largest, poison = Accumulator(zeros), Accumulator(zeros)
        for top in loop(0, form.rows, self.lanes):
            for part, tile in enumerate(self.tiles):
                for lane in loop(0, self.lanes):
                    with when(is_read := top + lane < tile.read_rows):
                        tile.read(top + lane, self.line(lane))
                    filled = tracing.select(is_read, tile.read_cols, 0)
                    lines.fill(zeros, filled, form.cols, self.line(lane))
                for col in loop(0, form.cols, self.lanes):
                    square = [(self.line(n) + col).load() for n in lanes]
                    magnitudes = [*map(abs, square)]
                    poison.set(poison.value + sum(magnitudes[1:], magnitudes[0]))
                    largest.set(largest.value.maximum(functools.reduce(Vector.maximum, magnitudes)))
                    store_transposed(square, [self.strip.at(col + n, part) for n in lanes])
            self.strip.transform(Pointer.at(self.params.col_twiddles))
            for col, part in self.squares():
                square = [self.strip.at(col + n, part).load() for n in lanes]
                store_transposed(square, [self.columns(col).at(top + n, part) for n in lanes])
        return largest.value.reduce(Vector.maximum) + 0 * poison.value.reduce()

    def filter_columns(self) -> None:
        form, twiddles = self.form, Pointer.at(self.params.row_twiddles)
        for col in loop(0, form.cols, self.lanes):
            spectrum = Strip(Pointer.at(self.params.spectrum) + col * 2 * form.rows, form.rows)
            (strip := self.columns(col)).transform(twiddles)
            for point in loop(0, form.rows):
                strip.store(point, strip.load(point).times(spectrum.load(point)))
            strip.transform(twiddles, is_inverse=True)

    def restore_rows(self, error: Vector) -> Vector:
        """Stores the sums, with zeros for those within `error` of it. Gives the least magnitude."""
        lanes, least = range(self.lanes), Accumulator(Vector.full(math.inf))

        def finished(sums: Vector) -> Vector:
            least.set(least.value.minimum(abs(sums)))
            return (abs(sums) > error).choose(sums, Vector.zeros())

        for top in loop(0, self.params.step.rows, self.lanes):
            for col, part in self.squares():
                square = [self.columns(col).at(top + n, part).load() for n in lanes]
                store_transposed(square, [self.strip.at(col + n, part) for n in lanes])
            self.strip.transform(Pointer.at(self.params.col_twiddles), is_inverse=True)
            for part, tile in enumerate(self.tiles):
                for col in loop(0, tile.cols, self.lanes):
                    square = [self.strip.at(col + n, part).load() for n in lanes]
                    store_transposed(square, [self.line(n) + col for n in lanes])
                whole = tile.cols // self.lanes * self.lanes
                for lane in loop(0, minimum(self.lanes, tile.rows - top)):
                    line = self.line(lane)
                    target = tile.target + (top + lane) * self.params.grid.target.row
                    for col in loop(0, whole, self.lanes):
                        (target + col).store(finished((line + col).load()))
                    for col in loop(whole, tile.cols):
                        (target + col).store_one(finished((line + col).load_one()))
        return least.value.reduce(Vector.minimum)

    def count_below(self, limit: Vector) -> Vector:
        count, zeros = Accumulator(Vector.zeros()), Vector.zeros()
        for tile in self.tiles:
            for row in loop(0, tile.read_rows):
                tile.read(row, self.lines)
                for col in loop(0, tile.read_cols, self.lanes):
                    is_small = abs((self.lines + col).load()) < limit
                    is_small &= Mask.first(tile.read_cols - col)
                    count.set(count.value + is_small.choose(Vector.full(1), zeros))
        return count.value.reduce()
