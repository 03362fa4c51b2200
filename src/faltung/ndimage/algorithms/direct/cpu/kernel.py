"""The filter kernel. This is traced: see runtime/cpu/tracing.py.

A thread takes a block of the target and walks down it, a row of register tiles at a time. Just
ahead of each, it copies the source rows that it needs to a window in its scratch, converted and
with borders, so the arithmetic has no masks and reads from cache. A separable filter does its
columns on that way in. A 3D filter keeps a ring of windows, and copies each plane once.
"""

import itertools

from faltung.ndimage.algorithms.direct.cpu import lines
from faltung.ndimage.algorithms.direct.cpu.differences import Pivots
from faltung.ndimage.algorithms.direct.cpu.params import Form, Params
from faltung.ndimage.algorithms.direct.stencil import LONGEST_SUM
from faltung.runtime.cpu import borders, tracing
from faltung.runtime.cpu.compiler import CACHE_LINE_BYTES
from faltung.runtime.cpu.simd import Pointer, Sums, Vector, register_tile
from faltung.runtime.cpu.tracing import Int, Integer, current, either, loop, minimum, select, when

LINE_VECTORS = 8  # independent sums that keep two multiply-add units of latency 4 busy


def filter_blocks(params: Params, form: Form) -> None:
    blocks = params.blocks
    total = params.grid.samples.length * blocks.planes * blocks.rows * blocks.cols
    for task in tracing.tasks(params.tasks):
        for number in tracing.share(total, task, params.tasks):
            block = _Block(params, form, number)
            for plane in loop(0, block.planes):
                for row in loop(0, block.rows, form.tile.rows):
                    block.filter_rows(plane, row)


class _Block:
    """The targets that a thread is working on: a corner, and how far they go from it."""

    def __init__(self, params: Params, form: Form, number: Int) -> None:
        grid = params.grid
        self.params, self.form, self.grid = params, form, grid
        sample, plane, row, col = params.blocks.locate(number)
        self.plane = plane * params.block.planes
        self.row, self.col = row * params.block.rows, col * params.block.cols
        self.planes = minimum(params.block.planes, grid.planes.length - self.plane)
        self.rows = minimum(params.block.rows, grid.rows.length - self.row)
        self.cols = minimum(params.block.cols, grid.line - self.col)
        self.source = Pointer.at(params.source, form.source) + sample * grid.source.sample
        self.target = Pointer.at(params.target, form.target) + sample * grid.target.sample
        # The thread's scratch holds a line on its way in, a tile on its way out, and the ring.
        self.line = Pointer.of_thread(params.scratch, params.scratch_per_thread)
        self.tile = self.line + form.pitch
        self.ring = self.tile + form.tile.rows * form.tile.vectors * current().lanes

    def window(self, plane: Int) -> Pointer:
        """`plane` counts from the first that the block reads."""
        return self.ring + plane % self.grid.planes.taps * self.params.window_size

    def filter_rows(self, plane: Int, row: Int) -> None:
        """One row of tiles."""
        params, form, grid, tile = self.params, self.form, self.grid, self.form.tile
        reach = form.row_taps - 1
        for tap in loop(select(plane > 0, grid.planes.taps - 1, 0), grid.planes.taps):
            for line in loop(select(row > 0, row + reach, 0), row + tile.rows + reach):
                self.fill(plane + tap, line)

        target = self.target + (self.plane + plane) * grid.target.plane
        target += (self.row + row) * grid.target.row + self.col
        # The source rows that the next row of tiles will copy are prefetched during this one.
        newest = self.plane + plane + grid.planes.taps - 1 - grid.planes.padding
        coming = self.source + newest * grid.source.plane + self.col
        coming += (self.row + row + tile.rows + reach - grid.rows.padding) * grid.source.row
        tile_cols = tile.vectors * current().lanes
        places = _samples(params.taps.samples, form.method.samples)
        samples = [self.window(plane + deep) + offset for deep, offset in places]
        for col in loop(0, self.cols, tile_cols):
            _prefetch(coming + col, grid.source.row, tile.rows, tile_cols)
            sums = self.sum_tile(samples, plane, row * form.pitch + col)
            rows, cols = minimum(self.rows - row, tile.rows), minimum(self.cols - col, tile_cols)
            with either((rows >= tile.rows) & (cols >= tile_cols)) as (whole, partial):
                with whole:
                    results = [[lines.finish(params, form, v.value) for v in line] for line in sums]
                    _store(results, target + col, grid.target.row)
                with partial:
                    _store([[v.value for v in line] for line in sums], self.tile, tile_cols)
                    for line in loop(0, rows):
                        for index in loop(0, cols):
                            value = (self.tile + (line * tile_cols + index)).load_one()
                            place = target + (line * grid.target.row + col + index)
                            place.store_one(lines.finish(params, form, value))

    def fill(self, plane: Int, line: Int) -> None:
        """One line of one window."""
        params, form, grid = self.params, self.form, self.grid
        place = self.window(plane) + line * form.pitch
        padded = self.line if form.line_method else place
        source_plane, source_row = (
            borders.resolve(position - axis.padding, axis.size, axis.border)
            for position, axis in ((self.plane + plane, grid.planes), (self.row + line, grid.rows))
        )
        count = self.cols + (grid.cols.taps - 1) * grid.channels
        with either((source_plane >= 0) & (source_row >= 0)) as (has_data, is_blank):
            with has_data:
                offset = source_plane * grid.source.plane + source_row * grid.source.row
                left = self.col - grid.cols.padding * grid.channels
                lines.read(params, self.source + offset, left, count, padded)
            with is_blank:
                lines.fill(lines.scalar(params, "cval"), 0, count, padded)
        # The last tile overhangs the block, and all of its lanes have a say in `either_way`.
        step = current().lanes * (LINE_VECTORS if form.line_method else form.tile.vectors)
        lines.fill(Vector.zeros(), count, count + -self.cols % step, padded)
        if form.line_method:
            places = _samples(params.line_taps.samples, form.line_method.samples)
            for col in loop(0, self.cols, step):
                sums = register_tile(1, LINE_VECTORS)
                samples = [padded + (at + col) for _, at in places]
                pivots = Pivots(form.line_method, params.line_taps, samples, sums, 0)
                for _ in pivots.either_way(sums):
                    _add_line(sums, pivots, padded + col, 0, grid.channels, grid.cols.taps)
                _store([[v.value for v in sums[0]]], place + col, 0)

    def sum_tile(self, samples: list[Pointer], plane: Int, corner: Int) -> Sums:
        form, grid, pitch = self.form, self.grid, self.form.pitch
        sums = register_tile(form.tile.rows, form.tile.vectors)
        pivots = Pivots(form.method, self.params.taps, [at + corner for at in samples], sums, pitch)
        for is_rare in pivots.either_way(sums):
            if not form.method.is_mirrored:
                self.add_taps(sums, pivots, plane, corner, 1 if is_rare else form.tile.patch)
            elif form.row_taps > 1:
                _add_line(sums, pivots, self.ring + corner, pitch, pitch, form.row_taps)
            else:
                _add_line(sums, pivots, self.ring + corner, pitch, grid.channels, grid.cols.taps)
        return sums

    def add_taps(self, sums: Sums, pivots: Pivots, plane: Int, corner: Int, patch: int) -> None:
        """A long sum stays accurate as partial sums, each added to its total in scratch."""
        form, grid, pitch = self.form, self.grid, self.form.pitch
        totals = [
            (sum, self.tile + place * current().lanes)
            for place, sum in enumerate(itertools.chain(*sums) if form.has_partial_sums else ())
        ]

        def end_partial_sum() -> None:
            for sum, total in totals:
                total.store(total.load() + sum.value)
                sum.set(Vector.zeros())

        def add_column(window: Pointer, taps: Pointer, step: Integer) -> None:
            rest = form.row_taps % patch
            whole = form.row_taps - rest
            for top in loop(0, whole, patch):
                _slide(sums, pivots, window + top * pitch, pitch, taps + top * step, step, patch)
                if form.row_taps > LONGEST_SUM:
                    end_partial_sum()
            _slide(sums, pivots, window + whole * pitch, pitch, taps + whole * step, step, rest)

        if form.line_method:
            add_column(self.ring + corner, pivots.taps, 1)
            return
        for _, total in totals:
            total.store(Vector.zeros())
        partial_cols = max(LONGEST_SUM // form.row_taps, 1)
        for tap_plane in loop(0, grid.planes.taps):
            window = self.window(plane + tap_plane) + corner
            sheet = pivots.taps + tap_plane * form.row_taps * grid.cols.taps
            for tap_col in loop(0, grid.cols.taps):
                add_column(window + tap_col * grid.channels, sheet + tap_col, grid.cols.taps)
                if form.has_partial_sums:
                    with when((tap_plane * grid.cols.taps + tap_col + 1) % partial_cols < 1):
                        end_partial_sum()
        for sum, total in totals:
            sum.set(total.load() + sum.value)


def _samples(address: Int, count: int) -> list[tuple[Int, Int]]:
    return [(tracing.read(address, 2 * i), tracing.read(address, 2 * i + 1)) for i in range(count)]


def _add_line(
    sums: Sums, pivots: Pivots, window: Pointer, pitch: int, step: int, taps: int
) -> None:
    """A filter along one axis, a tap at a time. Its taps lie `step` apart in the window."""

    def add(sums: Sums, tap: Integer) -> None:
        _slide(sums, pivots, window + tap * step, pitch, pivots.taps + tap, 0, 1)

    if not pivots.method.is_mirrored:
        for tap in loop(0, taps):
            add(sums, tap)
        return
    far_half = register_tile(len(sums), len(sums[0]))
    for tap in loop(0, taps // 2):
        add(sums, tap)
    for tap in loop(0, taps // 2):
        add(far_half, taps - 1 - tap)
    for near, far in zip(itertools.chain(*sums), itertools.chain(*far_half), strict=True):
        near.set(near.value + far.value)
    add(sums, taps // 2)


def _slide(
    sums: Sums,
    pivots: Pivots,
    window: Pointer,
    pitch: int,
    taps: Pointer,
    step: Integer,
    count: int,
) -> None:
    """Adds a column of `count` taps. Each vector is loaded once, for all the rows that use it."""
    weights: list[Vector] = []
    for line in range(len(sums) + count - 1 if count else 0):
        if line < count:  # Loading each at its first use keeps few of them live.
            weights.append((taps + line * step).load_one())
        for vector in range(len(sums[0])):
            values = (window + (line * pitch + vector * current().lanes)).load()
            for row in range(max(line - count + 1, 0), min(line + 1, len(sums))):
                weight = weights[line - row]
                sums[row][vector].add_product(weight, pivots.factor(weight, values, row, vector))


def _store(tile: list[list[Vector]], corner: Pointer, pitch: Integer) -> None:
    for row, line in enumerate(tile):
        for vector, values in enumerate(line):
            (corner + (row * pitch + vector * current().lanes)).store(values)


def _prefetch(corner: Pointer, pitch: Integer, rows: int, cols: int) -> None:
    for row in range(rows):
        for col in range(0, cols, CACHE_LINE_BYTES // corner.dtype.itemsize):
            (corner + (row * pitch + col)).prefetch()
