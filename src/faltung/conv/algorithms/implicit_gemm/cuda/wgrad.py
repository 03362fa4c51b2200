"""The host side of kernels/wgrad.py."""

import math

import torch

from faltung.conv.algorithms.implicit_gemm.cuda import reorder, tiles
from faltung.conv.algorithms.implicit_gemm.cuda.kernels.wgrad import gemm_wgrad, reduce_splits
from faltung.conv.algorithms.implicit_gemm.cuda.packing import Packed
from faltung.conv.algorithms.implicit_gemm.cuda.params import (
    FeatureMap,
    Gather,
    Length,
    Precision,
    is_wide,
)
from faltung.conv.algorithms.implicit_gemm.cuda.tiles import Tile, Tiling
from faltung.conv.problem import Problem
from faltung.runtime.cuda import triton
from faltung.runtime.cuda.triton import Fixed, Multiple, Pointer, struct
from faltung.runtime.plan import Buffer, Launch, Plan
from faltung.runtime.sizes import ceil_div


def plan(problem: Problem, tiling: Tiling) -> Plan:
    geometry, steps, (input, grad_output, result) = problem.geometry, Plan(), problem.buffers
    groups, channels, total = geometry.groups, geometry.inputs_per_group, result
    if not geometry.is_local:
        packed = Packed.of(result.layout, geometry, tiling.packing, is_transposed=False)
        groups, _, channels = packed.operand.shape[:3]
        total = result if packed.is_as_given else Buffer.new("packed gradient", packed.operand)
    input = reorder.interleaved(steps, input, groups, channels)
    # No window shifts the output's gradient, so channels first is as good, if it is aligned.
    if not tiles.has_rows_innermost(problem):
        outputs = problem.output.shape[1] // groups
        grad_output = reorder.interleaved(steps, grad_output, groups, outputs)

    splits = math.prod(geometry.output_shape[2:]) if geometry.is_local else tiling.splits
    sums, elements = total, math.prod(total.layout.shape)
    if splits > 1 and not geometry.is_local:
        sums = Buffer.flat("partial sums", splits * elements, torch.float32, problem.device)
    steps.append(_launch(problem, tiling, groups, splits, input, grad_output, sums))
    if sums is not total:
        steps.append(_reduce(sums, total, splits, elements))
    return steps if total is result else Plan([*steps, reorder.unpack(packed, total, result)])


def _launch(problem: Problem, tiling: Tiling, groups: int, splits: int, *buffers: Buffer) -> Launch:
    source, target, sums = (buffer.layout for buffer in buffers)
    geometry, tile, by_position = problem.geometry, tiling.tile, problem.geometry.is_local
    samples, _, *size = target.shape
    channels, cols = source.shape[1] // groups, target.shape[1] // groups
    depth = channels * math.prod(geometry.filter_size)
    rows = samples if by_position else samples * math.prod(size)
    input = FeatureMap.of(source, channels)
    grad_output = FeatureMap.of(target, cols, not by_position)
    is_flat = not by_position and target.strides == target.dense(channels_last=True).strides
    params = struct(
        source=input.view,
        target=grad_output.view,
        row_stride=Fixed(target.shape[1]),  # of a flat target, whose rows lie equally far apart
        axes=tuple(map(Gather.of, geometry.axes)),
        lengths=tuple(map(Length.of, size)),
        groups=groups if groups > 1 else Fixed(1),
        channels=Fixed(channels),  # of the source, in a group
        depth=Fixed(depth),
        rows=Multiple(rows, grad_output.view.run),
        cols=Fixed(cols),
        col_blocks=Fixed(ceil_div(cols, tile.cols)),
        share=ceil_div(rows, tile.rows * (1 if by_position else splits)),  # tiles in a split
        tile=Tile(*map(Fixed, tile)),
        precision=Precision.of(tiling.precision),
        border=geometry.border.name.lower(),
        by_position=by_position,
        is_flat=is_flat,
        is_wide=is_wide(source, target, sums, numbers=geometry.padded_size),
    )
    pointers = struct(
        source=Pointer(buffers[0], input.pack),
        target=Pointer(buffers[1], grad_output.pack),
        sums=Pointer(buffers[2]),  # [split][group][col][k]
    )
    blocks = splits * groups * params.col_blocks * ceil_div(depth, tile.depth)
    return triton.launch(gemm_wgrad, blocks, pointers, params, tiling.warps, tiling.stages)


def _reduce(sums: Buffer, total: Buffer, splits: int, elements: int) -> Launch:
    tile = (64, 32) if splits > 16 else (4, 512)
    params = struct(
        splits=splits,
        elements=Multiple(elements, math.gcd(elements, 4)),
        tile_splits=Fixed(tile[0]),
        tile_elements=Fixed(tile[1]),
        is_wide=is_wide(sums.layout),
    )
    pointers = struct(partial_sums=Pointer(sums), total=Pointer(total))
    return triton.launch(reduce_splits, ceil_div(elements, tile[1]), pointers, params)
