"""Fprop of a channels-last source where it lies, with a vector across channels.

A register tile is a few targets of one row. For each row of the filter it loads each pixel under it
once. Taps in the zero padding are skipped, so no window is copied, whatever the dilation. Without a
stride, a tile's targets lie a dilation apart, and so share pixels as they would without one.
"""

import math
from typing import Any, NamedTuple

import torch

from faltung.conv.algorithms.depthwise.cpu import filters
from faltung.conv.algorithms.depthwise.cpu.params import Extent, FiltersParams
from faltung.conv.algorithms.depthwise.stencil import Stencil
from faltung.conv.feature_maps import View
from faltung.conv.problem import Pass
from faltung.fusion.activations import Activation
from faltung.fusion.languages import CPU
from faltung.runtime.borders import Border
from faltung.runtime.cpu.compiler import Program
from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector, register_tile
from faltung.runtime.cpu.tracing import (
    Int,
    Integer,
    current,
    loop,
    maximum,
    minimum,
    share,
    tasks,
    when,
)
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Derive, Plan, in_layout
from faltung.runtime.sizes import ceil_div, even_patch, round_up

_BAND = 8  # rows, whose tiles find most of their pixels in L1
_WINDOW_BYTES = 16 * 1024  # under a tile, over all of a task's channels
_TASKS_PER_THREAD = 8
# Past both, a copied window pays, since its rows cannot evict each other. On Zen 3, 7x7 taps on
# 256x64x64 take 1.25 ms in place and 0.82 copied, and 3x3 taps 0.29 and 0.52.
_FEW_TAPS, _FEW_COLS = 25, 14


class Form(NamedTuple):
    """All that the kernel is specialised on. The first four are along a row."""

    width: int
    taps: int
    stride: int
    dilation: int
    has_residual: bool
    activation: Activation


class Slide(NamedTuple):
    taps: int
    stride: int
    dilation: int
    padding: int


class Params(NamedTuple):
    """A unit is one tile in each row of a band, for a chunk of the channels."""

    source_address: Any
    target_address: Any
    residual_address: Any
    filters: Any  # [channel block][plane][row][col][lane]
    bias: Any
    source: View
    target: View
    residual: View
    planes: Slide
    rows: Slide
    padding: int  # of the columns
    spacing: int  # between a tile's targets
    tiles: int  # in a row
    band: int
    bands: int
    chunk: int
    chunks: int
    tasks: int


def takes(stencil: Stencil, cpu: Cpu) -> bool:
    """A row of the filter must leave registers for a tile."""
    is_plain = all((a.upsampling, a.border) == (1, Border.CONSTANT) for a in stencil.axes)
    is_plain &= stencil.channels_last and not (stencil.is_wgrad or stencil.has_long_sums)
    is_plain &= not stencil.residual or stencil.residual.view.channel_stride == 1
    is_light = stencil.planes.taps == 1 and stencil.taps <= _FEW_TAPS
    has_gaps = any(max(axis.stride, axis.dilation) > 1 for axis in stencil.axes)
    pays = is_light or has_gaps or stencil.target.view.cols <= _FEW_COLS
    return is_plain and pays and stencil.cols.taps <= cpu.processor.registers - 7


def work(stencil: Stencil, cpu: Cpu) -> dict[str, float]:
    form, params = _arrange(stencil, cpu)
    samples, channels, planes, rows, *_ = params.target
    vectors = ceil_div(channels, cpu.processor.lanes)
    tiles = samples * planes * rows * params.tiles * vectors
    products = tiles * form.width * stencil.taps
    loads = tiles * len(_uses(form)) * stencil.taps // form.taps
    # Pixels that lie a large power of 2 apart compete for a few of the cache's sets.
    pitch = params.spacing * params.source.col_stride * torch.float32.itemsize
    amounts = {"tiles": tiles, "vectors": products, "loads": loads}
    amounts["colliding loads"] = loads * (pitch % 1024 == 0)
    return {**amounts, "weights": channels * stencil.taps}


def plan(stencil: Stencil, cpu: Cpu, *buffers: Any) -> Plan:
    (form, params), (source, weight, bias, residual, target) = _arrange(stencil, cpu), buffers
    lanes, channels = cpu.processor.lanes, params.target.channels
    size = round_up(channels, lanes) * stencil.taps
    packed = Buffer.flat("packed filters", size, torch.float32, source.layout.device)
    weight = in_layout(packing := Plan(), weight, weight.layout.contiguous)
    lines = Extent(stencil.taps // form.taps, 1, form.taps)
    order = FiltersParams(weight, packed, channels, 1, lines, 1, 1)
    kind = (lanes, stencil.pass_ == Pass.DGRAD)
    threads = min(_threads(stencil, cpu), params.tasks)
    packing.append(Program(filters.pack_filters, FiltersParams, kind).launch(threads, order))
    params = Params._make((source, target, residual, packed, bias, *params[5:]))
    launch = Program(depthwise_in_place, Params, form).launch(threads, params)
    return Plan([Derive(("depthwise in place", *kind), packing, packed), launch])


def _threads(stencil: Stencil, cpu: Cpu) -> int:
    return cpu.threads_for(math.prod(stencil.target.view[:5]) * stencil.taps)


def _arrange(stencil: Stencil, cpu: Cpu) -> tuple[Form, Params]:
    cols, target = stencil.cols, stencil.target.view
    spacing = cols.dilation if cols.stride == 1 else 1
    in_phase, room = ceil_div(target.cols, spacing), cpu.processor.registers - 1 - cols.taps
    width = min((min(room, 8), min(room, 7)), key=lambda width: ceil_div(in_phase, width) * width)
    fused = (stencil.residual is not None, stencil.epilogue.activation)
    form = Form(width, cols.taps, cols.stride, cols.dilation // spacing, *fused)

    window = len(_uses(form)) * stencil.taps // cols.taps + stencil.taps
    most = max(_WINDOW_BYTES // (window * torch.float32.itemsize), 32)
    chunk, band = even_patch(target.channels, most, 16), even_patch(target.rows, _BAND)
    tiles = min(spacing, target.cols) * ceil_div(in_phase, width)
    bands, chunks = ceil_div(target.rows, band), ceil_div(target.channels, chunk)
    units = target.samples * target.planes * bands * tiles * chunks
    slides = (Slide(a.taps, a.stride, a.dilation, a.padding) for a in stencil.axes[:2])
    views = (stencil.source.view, target, stencil.residual.view if stencil.residual else View())
    count = min(units, _TASKS_PER_THREAD * _threads(stencil, cpu))
    cut = (tiles, band, bands, chunk, chunks, count)
    return form, Params._make((*[None] * 5, *views, *slides, cols.padding, spacing, *cut))


def _uses(form: Form) -> dict[int, list[tuple[int, int]]]:
    """For each pixel under a tile, in order: the targets that read it, and by which taps."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for target in range(form.width):
        for tap in range(form.taps):
            uses.setdefault(target * form.stride + tap * form.dilation, []).append((target, tap))
    return dict(sorted(uses.items()))


def depthwise_in_place(params: Params, form: Form) -> None:
    """Dgrad too, without a stride. This and what follows is traced: see runtime/cpu/tracing.py."""
    target = params.target
    units = target.samples * target.planes * params.bands * params.tiles * params.chunks
    for task in tasks(params.tasks):
        for unit in share(units, task, params.tasks):
            first, number = unit % params.chunks * params.chunk, unit // params.chunks
            tile, line = number % params.tiles, number // params.tiles
            top, sheet = line % params.bands * params.band, line // params.bands
            phases = minimum(params.spacing, target.cols)
            col = tile // phases * form.width * params.spacing + tile % phases
            sample, plane = sheet // target.planes, sheet % target.planes
            planes = _taps_inside(params.planes, plane, params.source.planes)
            for row in loop(top, minimum(top + params.band, target.rows)):
                rows = _taps_inside(params.rows, row, params.source.rows)
                for start, count in Vector.cover(minimum(target.channels - first, params.chunk)):
                    corner = (sample, first + start, plane, row, col)
                    sums = _sum(params, form, corner, count, planes, rows)
                    _store(params, form, sums, corner, count)


def _taps_inside(slide: Any, place: Int, size: Integer) -> tuple[Int, Int]:
    """The first tap that reads the source, and one past the last."""
    start = place * slide.stride - slide.padding
    end = (size - start + slide.dilation - 1) // slide.dilation
    return maximum(-(start // slide.dilation), 0), minimum(end, slide.taps)


def _at(address: Any, view: View, place: tuple[Integer, ...]) -> Pointer:
    strides = (view.sample_stride, 1, *view[7:])
    return Pointer.at(address) + sum(a * b for a, b in zip(place, strides, strict=True))


def _sum(params: Params, form: Form, corner: Any, count: Integer, *taps: Any) -> list[Any]:
    (sample, channel, plane, row, col), source, lanes = corner, params.source, current().lanes
    planes, rows, bias = params.planes, params.rows, Accumulator(Vector.zeros())
    with when(params.bias > 0):
        bias.set((Pointer.at(params.bias) + channel).load_first(count))
    (sums,) = register_tile(1, form.width, bias.value)
    left = col * form.stride - params.padding
    top = (plane * planes.stride - planes.padding, row * rows.stride - rows.padding)
    window = _at(params.source_address, source, (sample, channel, *top, left))
    for plane_tap in loop(*taps[0]):
        for row_tap in loop(*taps[1]):
            line = window + plane_tap * planes.dilation * source.plane_stride
            line += row_tap * rows.dilation * source.row_stride
            number = channel * planes.taps * rows.taps + (plane_tap * rows.taps + row_tap) * lanes
            filter = Pointer.at(params.filters) + number * form.taps
            weights = [(filter + tap * lanes).load() for tap in range(form.taps)]
            for pixel, uses in _uses(form).items():
                position = left + pixel * params.spacing
                with when((position >= 0) & (position < source.cols)):
                    values = (line + pixel * params.spacing * source.col_stride).load_first(count)
                    for target, tap in uses:
                        sums[target].add_product(weights[tap], values)
    return sums


def _store(params: Params, form: Form, sums: list[Any], corner: Any, count: Integer) -> None:
    *line, first = corner
    for index, total in enumerate(sums):
        with when((col := first + index * params.spacing) < params.target.cols):
            values, place = total.value, (*line, col)
            if form.has_residual:
                values += _at(params.residual_address, params.residual, place).load_first(count)
            target = _at(params.target_address, params.target, place)
            target.store_first(form.activation.value(CPU, values), count)
