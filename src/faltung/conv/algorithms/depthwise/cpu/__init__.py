"""Depthwise convolution on the CPU: tiles, blocks and the host side of kernels.py."""

import math

import torch

from faltung.conv.algorithms.depthwise.cpu import filters, in_place, kernels
from faltung.conv.algorithms.depthwise.cpu.params import (
    Addresses,
    Extent,
    FiltersParams,
    Form,
    Params,
    Tile,
)
from faltung.conv.algorithms.depthwise.stencil import Stencil
from faltung.conv.algorithms.depthwise.tiling import Cut
from faltung.conv.feature_maps import View
from faltung.conv.problem import Pass
from faltung.runtime.cpu import compiler
from faltung.runtime.cpu.compiler import Program
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Derive, Launch, Plan, in_layout
from faltung.runtime.sizes import ceil_div, even_patch, round_up

TRANSPOSING_COST = 1  # elementwise passes
_FLOAT_BYTES = 4
_SCRATCH_BYTES = 256 * 1024  # for a block's windows, so that they stay in L2
_MOST_PLANES = 32  # in a block
_TASKS = 256  # at least, where there is the work: enough to keep many threads evenly busy
_MOST_SUMMED_PLANES = 4096  # in one float32 partial sum, which keeps wgrad within 1e-5


def prefers_nchw(transposed: Stencil, cpu: Cpu) -> bool:
    """A vector of channels must be mostly full, and match the source's channels one to one."""
    few_channels = 2 * transposed.target.view.channels < cpu.processor.lanes
    return few_channels or transposed.fan_in * transposed.fan_out > 1


def technique(stencil: Stencil, cpu: Cpu) -> str:
    return f"{cpu.processor.name} across {'channels' if stencil.channels_last else 'columns'}"


def work(stencil: Stencil, cpu: Cpu) -> tuple[str, dict[str, float]]:
    if in_place.takes(stencil, cpu):
        return "in place", in_place.work(stencil, cpu)
    tile = choose_tile(stencil, cpu)
    params, rows, cols = _params(stencil, tile), stencil.rows, stencil.cols
    planes = params.blocks * params.block.planes * params.channel_blocks
    planes *= 1 if stencil.is_wgrad else stencil.fan_in
    vectors = planes * params.block.rows * params.block.cols / tile.vector_cols
    window = (
        params.window_rows * params.window_cols / (tile.vector_cols if cols.upsampling == 1 else 1)
    )
    products = vectors * stencil.taps / (stencil.planes.upsampling * rows.upsampling)
    amounts = {"planes": planes, "lines": planes * params.window_rows, "copies": planes * window}
    amounts |= {"products": products, "strided products": products * (cols.stride > 1)}
    amounts |= {"filters": planes * stencil.taps, "weights": stencil.filters * stencil.taps}
    return "channels" if stencil.channels_last else "columns", amounts


def choose_tile(stencil: Stencil, cpu: Cpu) -> Tile:
    """The largest tile that leaves registers for a line of the window, and for the other factor."""
    processor, axis, view = cpu.processor, stencil.rows, stencil.target.view
    roomy = processor.registers >= 32
    if axis.is_trivial and view.rows == 1:
        rows, vectors = 1, 4 if stencil.is_wgrad or view.cols < 64 else 8
    elif stencil.is_wgrad:
        rows, vectors = 4, 2 if roomy or axis.taps <= 4 else 1
    else:
        heights = [round_up(height, axis.upsampling) for height in ((8, 7) if roomy else (5, 4))]
        rows, vectors = min(heights, key=lambda height: round_up(view.rows, height)), 2
    if not stencil.channels_last and view.cols <= processor.lanes:
        vectors = 1
    patch = even_patch(axis.taps, 8 if stencil.is_wgrad else 32, axis.upsampling)
    return Tile(processor.lanes, stencil.channels_last, rows, vectors, patch)


def fprop(
    stencil: Stencil,
    cpu: Cpu,
    source: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    target: Buffer,
) -> Plan:
    """Dgrad too."""
    if in_place.takes(stencil, cpu):
        return in_place.plan(stencil, cpu, source, weight, bias, residual, target)
    tile = choose_tile(stencil, cpu)
    params, channels = _params(stencil, tile), stencil.target.view.channels
    params = params._replace(tasks=min(params.blocks * params.channel_blocks, _TASKS))
    size, extent = round_up(channels, tile.pixel) * stencil.fan_in * stencil.taps, _extent(stencil)
    packed = Buffer.flat("packed filters", size, torch.float32, source.layout.device)
    form = (tile.pixel, stencil.pass_ == Pass.DGRAD)
    weight = in_layout(packing := Plan(), weight, weight.layout.contiguous)
    order = FiltersParams(weight, packed, channels, stencil.fan_in, extent, extent.rows, 1)
    addresses = Addresses(source, target, packed, None, bias, residual)
    launch = _launch(stencil, cpu, tile, params, addresses)
    # It costs no more threads to share this out if the next kernel has them anyway.
    packing.append(Program(filters.pack_filters, FiltersParams, form).launch(launch.threads, order))
    return Plan([Derive(("depthwise", form), packing, packed), launch])


def wgrad(stencil: Stencil, cpu: Cpu, source: Buffer, target: Buffer, gradient: Buffer) -> Plan:
    tile = choose_tile(stencil, cpu)
    params, extent = _params(stencil, tile), _extent(stencil)
    # The number of splits does not depend on that of the threads, so neither do the result's bits.
    splits = params.blocks * params.block.planes // _MOST_SUMMED_PLANES
    splits = min(max(ceil_div(_TASKS, params.channel_blocks), splits), params.blocks)
    params = params._replace(tasks=splits * params.channel_blocks)
    rows = round_up(extent.rows, tile.patch)
    size = params.tasks * extent.planes * extent.cols * rows * tile.pixel
    sums = Buffer.flat("partial sums", size, torch.float32, source.layout.device)
    launch = _launch(stencil, cpu, tile, params, Addresses(source, target, sums, None))
    order = FiltersParams(gradient, sums, stencil.filters, 1, extent, rows, splits)
    reduce = Program(filters.reduce_splits, FiltersParams, tile.pixel)
    return Plan([launch, reduce.launch(launch.threads, order)])


def _extent(stencil: Stencil) -> Extent:
    return Extent(*(axis.taps for axis in stencil.axes))


def _params(stencil: Stencil, tile: Tile) -> Params:
    """Cuts the target into the largest blocks whose windows fit the scratch."""
    view = stencil.target.view
    windows = stencil.planes.taps * (1 if stencil.is_wgrad else stencil.fan_in)
    gradient_blocks = 1 if stencil.is_wgrad else 0
    pixels = _SCRATCH_BYTES // (_FLOAT_BYTES * tile.pixel * (windows + gradient_blocks))
    widest = max(pixels // (4 * tile.rows * stencil.rows.stride), 64) // stencil.cols.stride
    cols = _even_block(view.cols, widest, tile.cols)
    window_cols = cols * stencil.cols.stride + stencil.cols.reach - 1
    window_cols = round_up(window_cols * tile.pixel, tile.lanes) // tile.pixel
    tallest = max(pixels // window_cols - stencil.rows.reach, stencil.rows.reach)
    rows = _even_block(view.rows, tallest // stencil.rows.stride, tile.rows)
    row_taps = round_up(stencil.rows.taps, tile.patch) if stencil.is_wgrad else stencil.rows.taps
    window_rows = Cut.of(stencil.rows, rows, row_taps).window
    planes = _even_block(view.planes, _MOST_PLANES, 1)

    scratch = windows * (window_rows * window_cols * tile.pixel + tile.lanes)
    scratch += gradient_blocks * (rows * cols * tile.pixel + tile.lanes)
    block = Extent(planes, rows, cols)
    grid = Extent(*map(ceil_div, view[2:5], block))
    return Params(
        Addresses(None, None, None, None),
        stencil.source.view,
        view,
        stencil.residual.view if stencil.residual else View(),
        Extent(*(axis.padding for axis in stencil.axes)),
        block,
        grid,
        window_rows,
        window_cols,
        scratch_per_thread=compiler.scratch_per_thread(scratch),
        blocks=view.samples * math.prod(grid),
        channel_blocks=ceil_div(stencil.filters if stencil.is_wgrad else view.channels, tile.pixel),
        tasks=0,
    )


def _even_block(length: int, most: int, tile: int) -> int:
    return round_up(even_patch(length, max(most, 1)), tile)


def _launch(stencil: Stencil, cpu: Cpu, tile: Tile, params: Params, addresses: Addresses) -> Launch:
    planes, rows, cols = (axis._replace(padding=0) for axis in stencil.axes)
    rows = rows._replace(padding=stencil.rows.padding % rows.upsampling)
    along = params.residual.channel_stride if tile.channels_last else params.residual.col_stride
    fused = (addresses.bias is not None, int(along == 1) if stencil.residual else None)
    options = (tile, stencil.has_long_sums, *fused, stencil.epilogue.activation)
    form = Form(planes, rows, cols, stencil.fan_in, stencil.fan_out, *options)
    work = math.prod(params.target[:5]) * stencil.fan_in * stencil.taps
    threads = min(cpu.threads_for(work), params.tasks)
    size, device = threads * params.scratch_per_thread, addresses.source.layout.device
    addresses = addresses._replace(scratch=Buffer.flat("windows", size, torch.float32, device))
    function = kernels.depthwise_wgrad if stencil.is_wgrad else kernels.depthwise_fprop
    return Program(function, Params, form).launch(threads, params._replace(addresses=addresses))
