"""The host side of direct_wgrad.cu and direct_reduce.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from faltung.conv.algorithms.direct.correlation import Correlation, Line
from faltung.conv.algorithms.direct.cuda import model
from faltung.conv.algorithms.direct.cuda.operands import FOLDER
from faltung.conv.algorithms.direct.cuda.patch import Filter, Layout, Source
from faltung.conv.algorithms.direct.cuda.stacking import Stacking
from faltung.conv.algorithms.direct.cuda.walk import Walk, march_of
from faltung.fusion.stages import Prologue
from faltung.runtime.borders import Border
from faltung.runtime.cuda import wgmma
from faltung.runtime.cuda.driver import WARP_SIZE
from faltung.runtime.cuda.nvrtc import Program
from faltung.runtime.cuda.wgmma import CHUNK_BYTES, WARPGROUP_SIZE
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div, round_up

_WARPGROUPS, _REDUCE_THREADS = 4, 512  # as in the two kernels
_MOST_REGISTERS, _CONSUMER_SPARE, _PRODUCER_SPARE = 248, 26, 20
_MOST_SUMS = 3 * 96 * WARPGROUP_SIZE  # of a block
_MOST_COLS = 192  # ptxas wants one product to fit the 128 registers that a thread starts with.
_MOST_CHUNKS = 24 * WARPGROUP_SIZE  # that a producer loads at once
_RING_BYTES = 512
# Tensor cores cut their sums off, which shrinks them by about 2^-24 with each product.
_MOST_PRODUCTS_IN_A_SUM = 4096


class Tile(NamedTuple):
    rows: int
    cols: int
    inputs: int  # in a slice
    outputs: int
    consumers: int


class Batches(NamedTuple):
    """A consumer keeps some batches `in_flight`, each with `size` products for every sum."""

    in_flight: int
    size: int


class Tiling:
    """A weight's gradient, cut into slices, and the sum over pixels into tiles."""

    def __init__(
        self, stacking: Stacking, input: Source, gradient: Source, tile: Tile, gpu: Gpu
    ) -> None:
        self.stacking, self.correlation = stacking, stacking.correlation
        self.input, self.gradient, self.tile, self.gpu = input, gradient, tile, gpu
        planes, rows, cols = self.lines = stacking.lines
        self.panels = tile.outputs // 8 if stacking.along_cols else 1
        self.width = stacking.taps * tile.outputs // self.panels
        self.products = ceil_div(planes.taps * rows.taps * cols.taps * tile.inputs, wgmma.ROWS)
        self.slices = ceil_div(input.channels, tile.inputs) * ceil_div(
            gradient.channels, tile.outputs
        )
        self.depth = tile.rows * tile.cols // (2 * input.chunk)  # products in a step, for each sum

        size = (tile.rows + rows.reach - 1, tile.cols + cols.reach - 1)
        self.input_layout = Layout.of(input, tile.inputs // input.chunk, *size)
        chunks, halo = tile.outputs // gradient.chunk, stacking.halo
        self.gradient_layout = (
            Layout.of(gradient, chunks, tile.rows, tile.cols + halo)
            if stacking.along_cols
            else Layout.row_by_row(gradient, chunks, tile.rows + halo, tile.cols)
        )
        self.slot_bytes = (self.input_layout.size + self.gradient_layout.size) * CHUNK_BYTES
        self.slots = min((gpu.shared_bytes - _RING_BYTES) // self.slot_bytes, planes.reach + 2)
        loaded = self.input_layout.registers(input) + self.gradient_layout.registers(gradient)
        self.registers = loaded + _PRODUCER_SPARE  # that a producer needs

    @functools.cached_property
    def walk(self) -> Walk:
        tile, workers = (1, *self.tile[:2]), max(self.gpu.multiprocessors // self.slices, 1)
        walk = Walk.of(self.correlation.samples, self.stacking.lengths, tile, workers)
        waves = ceil_div(walk.total * self.depth, walk.shares * _MOST_PRODUCTS_IN_A_SUM)
        return walk._replace(shares=walk.shares * waves)

    @property
    def own(self) -> tuple[int, int]:
        """The products and the panels of the busiest consumer."""
        if self.stacking.along_cols:
            return self.products, self.panels // self.tile.consumers
        return ceil_div(self.products, self.tile.consumers), 1

    @functools.cached_property
    def batches(self) -> Batches:
        """The most that leave producers their registers, or else the fewest."""
        sizes = [n for n in (4, 2, 1) if n * self.own[0] <= 4 and self.depth % n == 0] or [1]
        choices = [*(Batches(2, n) for n in sizes), Batches(1, sizes[-1])]
        fitting = (each for each in choices if self.shares_of_registers(each)[1] >= self.registers)
        return next(fitting, choices[-2 if self.own[0] < 3 else -1])

    def shares_of_registers(self, batches: Batches) -> tuple[int, int]:
        """A consumer's and a producer's."""
        (products, panels), consumers = self.own, self.tile.consumers
        needed = products * (panels * self.width // 2 + 4 * math.prod(batches)) + _CONSUMER_SPARE
        rest = (model.REGISTERS - consumers * round_up(needed, 8)) // (_WARPGROUPS - consumers)
        return round_up(needed, 8), min(rest // 8 * 8, _MOST_REGISTERS)

    @property
    def fits(self) -> bool:
        consumers, along_cols = self.tile.consumers, self.stacking.along_cols
        all_have_work = self.panels % consumers == 0 if along_cols else self.products >= consumers
        if not all_have_work or self.slots <= self.lines[0].reach or self.width > _MOST_COLS:
            return False
        consumer, producer = self.shares_of_registers(self.batches)
        return consumer <= _MOST_REGISTERS and self.registers <= 1.5 * producer

    @functools.cached_property
    def work(self) -> model.Work:
        tile, correlation, problem = self.tile, self.correlation, self.correlation.problem
        windows = self.products * self.depth * (tile.consumers if self.stacking.along_cols else 1)
        count = self.products * self.panels * self.depth
        multiplying, reading = model.of_products(count, self.width, windows)
        pairs = ((self.input_layout, self.input), (self.gradient_layout, self.gradient))
        loaded = sum(layout.loaded_bytes(source) for layout, source in pairs)
        producing = sum(layout.instructions(source) for layout, source in pairs)
        consuming = 60 * tile.consumers + windows * 12 / self.input.chunk
        waits = self.depth / math.prod(self.batches) / 4
        consumer = math.prod(self.own) * self.depth * self.width / 2 + model.in_turn(0, waits)
        producer = model.in_turn(producing, 2) / (_WARPGROUPS - tile.consumers)

        waves = ceil_div(self.walk.shares * self.slices, self.gpu.multiprocessors)
        march = march_of(correlation)
        steps, loads = (
            waves * self.walk.steps(march, n) for n in (0, correlation.planes.reach - 1)
        )
        loads *= model.slowdown(self.registers, self.shares_of_registers(self.batches)[1])
        phases = math.prod(line.source.step for line in correlation.lines)
        partial_sums = 2 * waves * 4 * wgmma.ROWS * self.products * self.panels * self.width
        return model.Work(
            steps * multiplying,
            steps * consuming + loads * producing,
            steps * reading + 2 * loads * loaded / model.SHARED_BYTES_PER_CYCLE,
            loads * loaded + partial_sums,
            (problem.input.bytes / phases + problem.output.bytes) / self.gpu.multiprocessors,
            max(steps * consumer, loads * producer),
        )

    def plan(self) -> Plan:
        tile, correlation, dtype = self.tile, self.correlation, self.input.dtype
        matrix = {  # of partial_sums.cuh
            "Factor": dtype,
            **Filter.along(self.lines),
            "kStack": self.stacking.taps,
            "kColStacking": correlation.cols.dilation * self.stacking.along_cols,
            "kInputs": tile.inputs,
            "kOutputs": tile.outputs,
        }
        consumer, producer = self.shares_of_registers(self.batches)
        program = Program.of(
            FOLDER / "direct_wgrad.cu",
            **matrix,
            kBorder=correlation.border,
            Input=self.input_layout,
            Gradient=self.gradient_layout,
            kMarch=march_of(correlation),
            kRows=tile.rows,
            kCols=tile.cols,
            kConsumers=tile.consumers,
            kConsumerRegisters=consumer,
            kProducerRegisters=producer,
            kSlots=self.slots,
            kBatches=self.batches.in_flight,
            kBatch=self.batches.size,
        )
        program = wgmma.with_products(program, dtype, self.width)
        floats = self.slices * self.products * wgmma.ROWS * self.panels * self.width
        device = correlation.problem.device
        sources = {"input": self.input.argument, "gradient": self.gradient.argument}
        sums = Buffer.flat("partial sums", self.walk.shares * floats, torch.float32, device)
        multiply = program._replace(shared_bytes=self.slots * self.slot_bytes).launch(
            self.walk.shares * self.slices,
            _WARPGROUPS * WARPGROUP_SIZE,
            operands=sources | {"partial_sums": sums},
            params={"walk": self.walk},
        )
        reduce = Program.of(FOLDER / "direct_reduce.cu", **matrix).launch(
            floats // (4 * WARP_SIZE),
            _REDUCE_THREADS,
            operands={"partial_sums": sums, "weight": correlation.weight},
            params={
                "shares": self.walk.shares,
                "slices": self.slices,
                "col_taps": correlation.cols.taps,
            },
        )
        return Plan([multiply, reduce])


def tilings(given: Correlation, input: Buffer, gradient: Buffer, gpu: Gpu) -> Iterator[Tiling]:
    """Those that fit a multiprocessor, and are worth weighing."""
    for correlation in given.orientations:
        for stacking in Stacking.each_of(correlation):
            yield from _of_a_stacking(stacking, input, gradient, gpu)


def _of_a_stacking(
    stacking: Stacking, input: Buffer, gradient: Buffer, gpu: Gpu
) -> Iterator[Tiling]:
    correlation, lines, problem = stacking.correlation, stacking.lines, stacking.correlation.problem
    run = 2 if correlation.border == Border.CONSTANT else 1
    sources = (
        Source.of(input, problem.prologue, [line.source for line in lines], run, problem.dtype),
        Source.of(gradient, Prologue(), [line.target for line in lines], 2, problem.dtype),
    )

    def of_a_size(channels: tuple[int, int], consumers: int, pixels: int) -> list[Tiling]:
        if pixels * sum(channels) > _MOST_CHUNKS * sources[0].chunk:
            return []
        tile = Tile(*_shape(stacking, pixels, 2 * sources[0].chunk), *channels, consumers)
        tiling = Tiling(stacking, *sources, tile, gpu)
        return [tiling] * tiling.fits

    def of_a_slice(channels: tuple[int, int]) -> Iterator[Tiling]:
        sizes = (512, 256, 128, 64, 32)
        by_consumers = (
            model.of_the_first(2, (of_a_size(channels, n, size) for size in sizes))
            for n in (3, 2, 1)
        )
        return model.of_the_first(2, by_consumers)

    return model.of_the_first(3, map(of_a_slice, _slices(stacking)))


def _slices(stacking: Stacking) -> list[tuple[int, int]]:
    """Inputs and outputs whose sums a block can hold. Those that read the least come first."""
    correlation, taps = stacking.correlation, math.prod(line.taps for line in stacking.lines)
    channels = (correlation.inputs, correlation.outputs)
    pairs = itertools.product(*(model.even_pieces(n, 8, (8, 16, 32, 64, 128)) for n in channels))
    fitting = [
        (i, o) for i, o in pairs if round_up(taps * i, wgmma.ROWS) * stacking.taps * o <= _MOST_SUMS
    ]
    return sorted(fitting, key=lambda pair: math.prod(map(ceil_div, channels, pair)) * sum(pair))


def _shape(stacking: Stacking, pixels: int, least_cols: int) -> tuple[int, int]:
    """The rows and columns with which halos and overhanging tiles waste the least."""
    (_, rows, cols), lines = stacking.lengths, stacking.correlation.lines

    def loaded(height: int) -> float:
        width = pixels // height
        size = (height + (lines[1].reach - 1) / 2) * (width + (lines[2].reach - 1) / 2)
        return ceil_div(rows, height) * ceil_div(cols, width) * (size + pixels)

    heights = [n for n in (1, 2, 4, 8, 16) if n * least_cols <= pixels]
    height = 1 if lines[1] == Line() else min(heights, key=loaded)
    return height, pixels // height
