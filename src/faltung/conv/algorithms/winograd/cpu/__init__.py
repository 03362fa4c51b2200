"""Winograd convolution on the CPU: panels, tasks and the host side of kernel.py."""

import itertools

import torch

from faltung.conv.algorithms.winograd.correlation import ELEMENTS, Correlation
from faltung.conv.algorithms.winograd.cpu import kernel
from faltung.conv.algorithms.winograd.cpu.checks import Limits
from faltung.conv.algorithms.winograd.cpu.filters import SUMMARY_SIZE, winograd_filters
from faltung.conv.algorithms.winograd.cpu.params import (
    SLABS,
    Addresses,
    FiltersParams,
    Form,
    Params,
    Sharing,
)
from faltung.runtime.cpu import products
from faltung.runtime.cpu.compiler import Processor, Program, odd_lines
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Launch, Plan
from faltung.runtime.sizes import ceil_div, even_patch, round_up

_MOST_SCRATCH_BYTES = 192 * 2**20  # of all threads
# Tiles in a block. A small one stays in L2, and a large one reads the filters less often. On Zen 4,
# resnet-56 takes 12.1 ms with 24 and 13.4 with 132; resnet-7 takes 7.5 with 66 and 8.9 with 24.
_SMALL_BLOCK, _LARGE_BLOCK = 24, 72
_CACHED_FILTERS = 128 * 128  # up to which small blocks are the faster
_NARROWNESS = 0.6  # A panel of n vectors takes 1 + this / n times as long for each.
_MOST_PATCHES = 2**16  # tiles times inputs, in a block
# In the time that one tile's products with one panel take:
_TRANSFORM_COST = 0.3  # of a tile's patches
_FETCH_COST = 3  # of a panel's filters


def technique(correlation: Correlation, cpu: Cpu) -> str:
    return f"with {cpu.processor.name} across channels"


def padded_channels(correlation: Correlation, cpu: Cpu) -> tuple[str, int, int]:
    (outputs, inputs), lanes = correlation.filters[:2], cpu.processor.lanes
    depth = correlation.planes.taps * round_up(inputs, lanes)
    return "vectors", depth, round_up(outputs, panel_vectors(outputs, cpu.processor) * lanes)


def panel_vectors(outputs: int, processor: Processor) -> int:
    """The most that the outputs fill."""

    def waste(vectors: int) -> float:
        return round_up(outputs, vectors * processor.lanes) * (1 + _NARROWNESS / vectors)

    return min(range(1, products.panel_vectors(processor) + 1), key=waste)


def transform_filters(correlation: Correlation, cpu: Cpu) -> tuple[Launch, Buffer]:
    filters = correlation.filters
    vectors = panel_vectors(filters.outputs, cpu.processor)
    pitch = _slab_pitch(correlation, width := vectors * cpu.processor.lanes)
    size = ceil_div(filters.outputs, width) * SLABS * pitch
    transformed = correlation.scratch("transformed filters", size)
    weight = correlation.buffers.weight
    params = FiltersParams(weight, transformed, filters, correlation.planes, pitch)
    program = Program(winograd_filters, FiltersParams, vectors)
    return program.launch(cpu.threads_for(size), params), transformed


def correlate(correlation: Correlation, cpu: Cpu, transformed: Buffer) -> Plan:
    outputs, views = correlation.filters.outputs, correlation.views
    source, _, bias, residual, target = correlation.buffers
    vectors = panel_vectors(outputs, cpu.processor)
    has = (bias is not None, residual is not None)
    lie_apart = [view.channels > 1 and view.channel_stride != 1 for view in views]
    form = Form(vectors, correlation.border, correlation.activation, *has, *lie_apart)
    threads = cpu.threads_for(ELEMENTS * correlation.tiles.total * correlation.depth * outputs)
    sharing = _share_out(correlation, vectors, cpu._replace(threads=threads))
    size = sharing.scratch_per_thread
    threads = min(threads, _MOST_SCRATCH_BYTES // (size * torch.float32.itemsize))
    scratch = correlation.scratch("patches and sums", threads * size)
    addresses = Addresses(source, transformed, bias, residual, target, scratch, products.MULTIPLY)
    pitch = _slab_pitch(correlation, vectors * cpu.processor.lanes)
    others = (correlation.planes, correlation.tiles, correlation.bias_stride, pitch)
    params = Params._make((addresses, sharing, *views, *others))
    return Plan([Program(kernel.winograd, Params, form).launch(threads, params)])


def _share_out(correlation: Correlation, vectors: int, cpu: Cpu) -> Sharing:
    """The blocks and runs with which the busiest thread finishes first."""
    outputs, tiles = correlation.filters.outputs, correlation.tiles.total
    lanes = cpu.processor.lanes
    rows, width = products.tile_rows(cpu.processor)[vectors], vectors * lanes
    depth = correlation.depth + -correlation.filters.inputs % lanes
    panels = ceil_div(outputs, width)
    most = _SMALL_BLOCK if correlation.depth * outputs <= _CACHED_FILTERS else _LARGE_BLOCK
    most = min(most, max(_MOST_PATCHES // depth, rows))

    def cost(choice: tuple[int, int]) -> float:
        block, runs = choice
        task = block * _TRANSFORM_COST + ceil_div(panels, runs) * (block + _FETCH_COST)
        return ceil_div(ceil_div(tiles, block) * runs, cpu.threads) * task

    blocks = [even_patch(tiles, limit, rows) for limit in range(rows, most + 1, rows)]
    block, runs = min(itertools.product(blocks, range(1, min(panels, cpu.threads) + 1)), key=cost)
    pitches = (odd_lines(block * odd_lines(depth)), odd_lines(block * width))
    for_checks = odd_lines(len(Limits._fields) * width + 2 * block)
    return Sharing(block, runs, odd_lines(depth), *pitches, ELEMENTS * sum(pitches) + for_checks)


def _slab_pitch(correlation: Correlation, width: int) -> int:
    return odd_lines(max(correlation.depth, SUMMARY_SIZE) * width)
