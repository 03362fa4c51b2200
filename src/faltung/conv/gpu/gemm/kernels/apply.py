"""The forward pass and the input gradient: target[row, col] = Σ gathered[row, k] weight[k, col].

    row   a sample, and a place along each axis
    col   a channel of the target, within a group
    k     a tap, and a channel of the source

A block takes a tile of rows and columns, and starts from one place in the target. Targets that lie
a stride apart meet the same taps of a transposed convolution, so each place within one stride, a
phase, has blocks of its own that visit only those taps. With `by_position` every place has, and
rows are samples alone. Such a block can have its own weights, and skips the taps in the padding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from faltung.conv.gpu.gemm.kernels.epilogue import finish
from faltung.conv.gpu.gemm.kernels.indices import (
    gather,
    outer_and,
    outer_sum,
    positions_of,
    split,
    unravel,
)


class Taps(NamedTuple):
    """Those that a block visits along an axis."""

    first: tl.tensor
    count: tl.tensor
    origin: tl.tensor  # the place in the source that the first one reads, for the first row


@triton.jit
def taps_from(place: tl.tensor, axis: tl.tuple, job: tl.tuple) -> Taps:
    if job.is_transposed:
        # Tap t meets a source where `place + padding - t * dilation` is a multiple of the stride.
        steps, rest = split(place + axis.padding, axis.stride // axis.tap_step)
        first = steps % axis.tap_step * axis.inverse % axis.tap_step
        count = tl.where(rest == 0, (axis.taps - first + axis.tap_step - 1) // axis.tap_step, 0)
        origin = (place + axis.padding - first * axis.dilation) // axis.stride
    else:
        first, count, origin = 0, axis.taps, place * axis.stride - axis.padding
    if job.by_position and job.border == "constant":
        ahead = axis.size - 1 - origin if job.is_transposed else origin
        step = -axis.source_step if job.is_transposed else axis.source_step
        skipped = tl.cdiv(tl.maximum(-ahead, 0), step)
        count = tl.minimum(count, tl.cdiv(tl.maximum(axis.size - ahead, 0), step))
        count = tl.maximum(count - skipped, 0)
        first += skipped * axis.tap_step
        origin += skipped * axis.source_step
    return Taps(first, count, origin)


@triton.jit
def sum_products(
    pointers: tl.tuple,
    job: tl.tuple,
    part: tl.tensor,
    group: tl.tensor,
    starts: tl.tuple,
    samples: tl.tensor,
    places: tl.tuple,
    has_row: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    source = pointers.source + group * job.channels * job.source.channel
    weight = pointers.weight + group * job.weight.group
    depth, counts, corners = job.channels, (), ()
    for index in tl.static_range(len(job.axes)):
        axis = job.axes[index]
        taps = taps_from(starts[index], axis, job)
        depth *= taps.count
        counts += (tl.maximum(taps.count, 1),)
        corners += (taps.origin + places[index] * (1 if job.is_transposed else axis.stride),)
        output_place = taps.origin if job.is_transposed else starts[index]
        weight += taps.first * job.weight.taps[index] + output_place * job.weight.positions[index]

    steps = tl.cdiv(depth, job.tile.depth)
    share = tl.cdiv(steps, job.parts)
    sums = tl.zeros((job.tile.rows, job.tile.cols), tl.float32)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        ks = step * job.tile.depth + tl.arange(0, job.tile.depth)
        if job.channels % job.tile.depth == 0:  # One tap serves the whole step.
            tap, stretch = split(step, job.channels // job.tile.depth)
            channels = stretch * job.tile.depth + tl.arange(0, job.tile.depth)
            tap += tl.zeros_like(ks)
            has_k = tl.full((job.tile.depth,), True, tl.int1)
        else:
            tap, channels = split(ks, job.channels)
            has_k = ks < depth
        outermost, visits = unravel(tap, counts[1:])
        visits = (outermost,) + visits
        shifts, offsets = (), channels * job.weight.depth
        for index in tl.static_range(len(job.axes)):
            shifts += (visits[index] * job.axes[index].source_step,)
            offsets += visits[index] * job.axes[index].tap_step * job.weight.taps[index]
            if job.is_transposed:
                offsets += shifts[index] * job.weight.positions[index]
        windows = gather(source, job, samples, corners, has_row, channels, shifts, has_k, 0)
        if job.weight_channels < job.channels:
            has_k &= channels < job.weight_channels
        filters = tl.load(
            weight + outer_sum(offsets, cols * job.weight.col), outer_and(has_k, cols < job.cols), 0
        )
        sums = tl.dot(windows, filters, sums, input_precision=job.precision)
    return sums


@triton.jit
def apply(pointers: tl.tuple, job: tl.tuple) -> None:
    """With several parts, one launch stores their sums and a second adds them up."""
    part, block = split(tl.program_id(0), job.blocks)
    number, col_block = split(block, job.col_blocks)
    number, group = split(number, job.groups)
    if job.by_position:
        number, row_block = split(number, job.row_blocks)
        _, starts = unravel(number, job.starts)
    else:
        row_block, starts = unravel(number, job.starts)
    rows = row_block * job.tile.rows + tl.arange(0, job.tile.rows)
    cols = col_block * job.tile.cols + tl.arange(0, job.tile.cols)
    has_row = rows < job.rows
    if job.by_position:
        samples, places = rows, (tl.zeros_like(rows),) * len(job.axes)
    else:
        samples, places = positions_of(rows, job)

    tile_size: tl.constexpr = job.tile.rows * job.tile.cols
    within = outer_sum(tl.arange(0, job.tile.rows) * job.tile.cols, tl.arange(0, job.tile.cols))
    if job.stage == "add parts":
        sums = tl.zeros((job.tile.rows, job.tile.cols), tl.float32)
        for each in range(job.parts):
            sums += tl.load(pointers.parts + (each * job.blocks + block) * tile_size + within)
    else:
        sums = sum_products(pointers, job, part, group, starts, samples, places, has_row, cols)
    if job.stage == "store parts":
        tl.store(pointers.parts + tl.program_id(0) * tile_size + within, sums)
    else:
        finish(sums, pointers, job, group, starts, samples, places, has_row, cols)
