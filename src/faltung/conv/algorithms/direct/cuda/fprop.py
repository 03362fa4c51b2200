"""The host side of direct_fprop.cu, which also serves dgrad."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from faltung.conv.algorithms.direct.correlation import Correlation
from faltung.conv.algorithms.direct.cuda import model
from faltung.conv.algorithms.direct.cuda.operands import FOLDER
from faltung.conv.algorithms.direct.cuda.patch import Filter, Layout, Source
from faltung.conv.algorithms.direct.cuda.target import Target
from faltung.conv.algorithms.direct.cuda.walk import Walk, march_of
from faltung.fusion.stages import Statistics
from faltung.runtime.borders import Border
from faltung.runtime.cuda import wgmma
from faltung.runtime.cuda.nvrtc import Program
from faltung.runtime.cuda.wgmma import CHUNK_BYTES, WARPGROUP_SIZE
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Derive, Plan
from faltung.runtime.sizes import ceil_div, round_up

_FILTER_THREADS = 128  # as in direct_filters.cu
_MOST_SUMS, _SPARE_REGISTERS = 144, 36  # of a thread
_TABLE_PADDING = 512  # bytes


class Tile(NamedTuple):
    rows: int  # 1 or 8
    products: int  # side by side, of 64 pixels each
    outputs: int  # in a slice
    chunks: int  # of inputs, in a group
    warpgroups: int
    shares_windows: bool  # between products, which then lie a dilation apart

    @property
    def cols(self) -> int:
        return self.products * wgmma.ROWS // self.rows

    @property
    def registers(self) -> int:
        """The most that a thread can have."""
        return min(model.REGISTERS // self.warpgroups // 8 * 8, 255)


class Tiling:
    """A correlation, cut into tiles."""

    def __init__(
        self, correlation: Correlation, source: Source, target: Target, tile: Tile, gpu: Gpu
    ) -> None:
        self.correlation, self.source, self.target = correlation, source, target
        self.tile, self.gpu = tile, gpu
        planes, rows, cols = correlation.lines
        self.stack, self.width = planes.stacked, planes.stacked * tile.outputs
        self.slices = ceil_div(correlation.outputs, tile.outputs)
        self.groups = ceil_div(correlation.inputs, tile.chunks * source.chunk)
        self.parts = planes.taps // self.stack * self.groups
        self.filter_chunks = self.parts * rows.taps * cols.taps * tile.chunks * self.width
        # How far apart products begin, if they take turns along a row.
        self.interleaving = cols.dilation if tile.shares_windows else int(target.adjacent > 1)
        last_col = tile.cols - 1 + tile.shares_windows * _skew(correlation, tile.products)
        size = ((tile.rows - 1) * rows.stride + rows.reach, last_col * cols.stride + cols.reach)
        phases = cols.stride * (tile.products if self.interleaving else 1)
        self.layout = Layout.of(source, tile.chunks, *size, phases)

    @functools.cached_property
    def walk(self) -> Walk:
        tile, lines = self.tile, self.correlation.lines
        workers = max(self.gpu.multiprocessors // self.slices, 1) * tile.warpgroups
        lengths = tuple(line.length for line in lines)
        return Walk.of(self.correlation.samples, lengths, (1, tile.rows, tile.cols), workers)

    @property
    def blocks(self) -> int:
        return ceil_div(self.walk.shares, self.tile.warpgroups) * self.slices

    @property
    def shared_bytes(self) -> int:
        return (self.filter_chunks + 2 * self.tile.warpgroups * self.layout.size) * CHUNK_BYTES

    @property
    def table_floats(self) -> int:
        inputs = self.groups * self.tile.chunks * self.source.chunk
        return self.source.prologue.tabled * inputs + self.target.tabled * self.tile.outputs

    @functools.cached_property
    def registers(self) -> int:
        tile = self.tile
        loaded = self.layout.registers(self.source) + self.target.registers(
            tile.outputs, tile.products
        )
        return tile.products * self.width // 2 + loaded + _SPARE_REGISTERS

    @property
    def fits(self) -> bool:
        """The fewest warpgroups may spill, as a last resort."""
        tables = self.tile.warpgroups * (4 * self.table_floats + _TABLE_PADDING)
        most = self.tile.registers * (1.5 if self.tile.warpgroups == 2 else 1.05)
        return self.shared_bytes + tables <= self.gpu.shared_bytes and self.registers <= most

    @functools.cached_property
    def work(self) -> model.Work:
        tile, correlation, target, layout = self.tile, self.correlation, self.target, self.layout
        count = windows = self.filter_chunks / self.width / 2 * tile.products
        if tile.shares_windows:
            taps = correlation.cols.taps
            windows *= (taps + (tile.products - 1) ** 2) / (taps * tile.products)
        products, reading = model.of_products(count, self.width, windows)
        values, sums = tile.products * tile.outputs / 2, tile.products * self.width / 2
        copies = (self.stack > 1) + tile.shares_windows * (2 * self.parts - 1)
        instructions = (
            self.parts * layout.instructions(self.source)
            + values * target.instructions
            + copies * sums
        )
        loaded = self.parts * layout.loaded_bytes(self.source)
        stored = values * WARPGROUP_SIZE * target.bytes
        shared = reading + 2 * (loaded + stored * target.waste) / model.SHARED_BYTES_PER_CYCLE

        steps = self.walk.steps(march_of(correlation), self.stack - 1, self._planes_of_zeros)
        steps *= ceil_div(self.blocks, self.gpu.multiprocessors) * model.slowdown(
            self.registers, tile.registers
        )
        each = steps * tile.warpgroups
        moved = (
            correlation.problem.source.bytes
            + correlation.pixels * correlation.outputs * target.moved_bytes(tile.cols)
        )
        in_turn = model.in_turn(instructions, self.parts * (1 + tile.shares_windows / 2))
        return model.Work(
            each * products,
            each * instructions,
            each * shared,
            each * (loaded + stored),
            moved / self.gpu.multiprocessors,
            steps * in_turn,
        )

    @property
    def _planes_of_zeros(self) -> int:
        """That the kernel skips."""
        planes = self.correlation.planes
        before = max(-planes.source.first, 0)
        after = max(planes.source.first + planes.length + self.stack - 1 - planes.source.size, 0)
        return min(before + after, self.stack - 1) * (self.correlation.border == Border.CONSTANT)

    def plan(self) -> Plan:
        tile, correlation, dtype = self.tile, self.correlation, self.source.dtype
        program = Program.of(
            FOLDER / "direct_fprop.cu",
            Factor=dtype,
            kBorder=correlation.border,
            Layout=self.layout,
            **Filter.along(correlation.lines),
            **self.target.constants(tile.outputs),
            kMarch=march_of(correlation),
            kRows=tile.rows,
            kCols=tile.cols,
            kInterleaving=self.interleaving,
            kSharesWindows=tile.shares_windows,
            kPrefetches=self.layout.rows == 1 and self.source.has_whole_rows,
            kStack=self.stack,
            kWarpgroups=tile.warpgroups,
            kHasTables=self.table_floats > 0,
        )
        widths = (self.width, *[self.width * tile.products] * tile.shares_windows)
        program = wgmma.with_products(program, dtype, *widths)
        filters = self._filters()
        target, statistics = self.target.launched(tile.outputs, self.walk)
        launch = program._replace(shared_bytes=self.shared_bytes).launch(
            self.blocks,
            tile.warpgroups * WARPGROUP_SIZE,
            operands={"filters": filters.result, "source": self.source.argument, "target": target},
            params={"walk": self.walk},
        )
        return Plan([filters, launch, *statistics])

    def _filters(self) -> Derive:
        (planes, rows, cols), weight = self.correlation.lines, self.correlation.weight
        chunks, device = self.slices * self.filter_chunks, self.correlation.problem.device
        filters = Buffer.flat("filters", chunks * CHUNK_BYTES, torch.uint8, device)
        order = {
            "chunks": chunks,
            "run": self.target.run(self.tile.outputs),
            "outputs": self.tile.outputs,
            "stack": self.stack,
            "col_taps": cols.taps,
            "group_chunks": self.tile.chunks,
            "row_taps": rows.taps,
            "groups": self.groups,
            "plane_taps": planes.taps // self.stack,
        }
        launch = Program.of(FOLDER / "direct_filters.cu", Factor=self.source.dtype).launch(
            ceil_div(chunks, _FILTER_THREADS),
            _FILTER_THREADS,
            operands={"weight": weight, "filters": filters},
            params=order,
        )
        return Derive(("direct", *weight.values(), *order.values()), Plan([launch]), filters)


def _skew(correlation: Correlation, products: int) -> int:
    """Products that lie a dilation apart reach so many columns further than neighbours would."""
    return (products - 1) * (correlation.cols.dilation - 1)


def _can_share_windows(correlation: Correlation, products: int) -> bool:
    cols, problem = correlation.cols, correlation.problem
    covers_all_cols = cols.stride == 1 and math.gcd(cols.dilation, products) == 1
    # Neighbours are stored together, and the pivot of statistics is a thread's first pixel.
    may_skew = (
        problem.result.is_channels_last and problem.epilogue.statistics is not Statistics.CHANNELS
    )
    return 1 < products <= cols.taps and covers_all_cols and (may_skew or cols.dilation == 1)


def tilings(given: Correlation, source: Buffer, gpu: Gpu) -> Iterator[Tiling]:
    """Those that fit a multiprocessor, and are worth weighing."""
    for correlation in given.orientations:
        flat, square = [1] * (correlation.rows.taps == 1), [8] * (correlation.rows.length > 1)
        for rows, products in itertools.product(flat + square or [1], (1, 2, 3, 4)):
            if products != 3:
                yield from _of_a_shape(correlation, source, gpu, rows, products, False)
            if _can_share_windows(correlation, products):
                skewed = correlation.from_col(-_skew(correlation, products))
                yield from _of_a_shape(skewed, source, gpu, rows, products, True)


def _of_a_shape(
    correlation: Correlation, buffer: Buffer, gpu: Gpu, rows: int, products: int, shares: bool
) -> Iterator[Tiling]:
    problem, lines, stack = correlation.problem, correlation.lines, correlation.planes.stacked
    filter_bytes = (
        math.prod(line.taps for line in lines) * correlation.inputs * problem.dtype.itemsize
    )
    slices = [
        outputs
        for outputs in model.even_pieces(correlation.outputs, 8, (8, 16, 32, 48, 64, 96, 128))
        if outputs * filter_bytes < gpu.shared_bytes and stack * outputs <= wgmma.MOST_COLS
    ]
    # More products would have to make up for narrower slices, which they never do.
    widest = min(wgmma.MOST_COLS if shares else math.inf, 2 * _MOST_SUMS) // (products * stack)
    if not (slices := [n for n in (slices if products == 1 else slices[:2]) if n <= widest]):
        return iter(())
    run = (4 if products > 1 else 2) if correlation.border == Border.CONSTANT else 1
    source = Source.of(
        buffer, problem.prologue, [line.source for line in lines], run, problem.dtype
    )
    target = Target.of(correlation, math.gcd(products, 4))

    def of_a_group(outputs: int, chunks: int) -> Iterator[Tiling]:
        tiles = (Tile(rows, products, outputs, chunks, n, shares) for n in (2, 3, 4))
        tilings = (Tiling(correlation, source, target, tile, gpu) for tile in tiles)
        return itertools.takewhile(lambda tiling: tiling.fits, tilings)

    chunks = round_up(ceil_div(correlation.inputs, source.chunk), 2)
    groups = model.even_pieces(chunks, 2, (2, 4, 8, 16))
    of_slices = (model.of_the_first(2, (of_a_group(n, each) for each in groups)) for n in slices)
    return model.of_the_first(2 if products == 1 else 1, of_slices)
