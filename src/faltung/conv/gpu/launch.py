"""The host side of stencil.cuh: constants, grids and arguments that all depthwise kernels share."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.conv.cut import Cut
from faltung.conv.stencil import Apply, Map, Stencil, View, Weights
from faltung.runtime import cuda, memory, nvrtc
from faltung.runtime.borders import Border
from faltung.runtime.memory import Allocator
from faltung.runtime.sizes import ceil_div

_FOLDER = Path(__file__).parent
_SUM_WARPS = 16
_WAVE_COST = 0.04  # of a weight gradient's time, for starting blocks and adding up their sums
# A float32 sum of n terms is off by about 3e-8 * sqrt(n), so this keeps weight gradients in 1e-5.
_MOST_TERMS = 16384
# Tiles and windows overhang the tensors, so positions need headroom below 2^31.
_MOST_IN_32_BITS = 2**30


class Access(NamedTuple):
    """What a kernel knows about a tensor at compile time."""

    pack: int
    col_stride: int  # 0 if it is known only at run time


class Blocks(NamedTuple):
    """How a kernel shares out its work."""

    threads: int
    resident: int  # blocks that fit on a multiprocessor, which caps the registers of a thread
    channels: int  # that one block covers
    threads_per_tile: int


class Kernel(NamedTuple):
    """A `.cu` file of this folder, with the choices made for one stencil."""

    file: str
    rows: Cut
    cols: Cut
    source_pack: int
    target_pack: int
    blocks: Blocks
    constants: dict[str, int]


def readable_pack(stencil: Stencil) -> int:
    """The widest pack of the source. Columns past a border are read one by one."""
    if stencil.channels_last or stencil.border == Border.CONSTANT:
        return stencil.source.pack
    return 1


def prepare_apply(
    stencil: Stencil, new_target: Allocator, kernel: Kernel, tiles_per_walker: int
) -> Apply:
    """Ready a forward pass or an input gradient."""
    blocks = kernel.blocks
    channel_blocks = ceil_div(stencil.target.view.channels, blocks.channels)
    threads_wanted = _tiles(stencil, kernel) * blocks.threads_per_tile
    # Walking several tiles spreads the cost of staging filters, but must not leave the card idle.
    parts = max(
        ceil_div(threads_wanted, blocks.threads * tiles_per_walker),
        min(ceil_div(threads_wanted, blocks.threads), _capacity(stencil, blocks) // channel_blocks),
    )
    launch = _launch(stencil, kernel, channel_blocks, parts, parts * channel_blocks)

    def apply(
        source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        target = new_target()
        launch(
            source.data_ptr(),
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            target.data_ptr(),
        )
        return target

    return apply


def prepare_weights(
    stencil: Stencil, new_gradient: Allocator, kernel: Kernel, sums_per_block: int
) -> Weights:
    """Ready a weight gradient: partial sums over shares of the tiles, then their total."""
    blocks = kernel.blocks
    channel_blocks = ceil_div(stencil.filters, blocks.channels)
    blocks_per_part = channel_blocks * stencil.planes.taps
    blocks_per_part *= kernel.rows.patches * kernel.cols.patches
    threads_wanted = _tiles(stencil, kernel) * blocks.threads_per_tile
    parts = _parts_in_full_waves(blocks_per_part, _capacity(stencil, blocks))
    terms = _tiles(stencil, kernel) * kernel.rows.tile * kernel.cols.tile
    parts = max(parts, terms // (blocks.threads // blocks.threads_per_tile * _MOST_TERMS))
    parts = min(parts, ceil_div(threads_wanted, blocks.threads))
    accumulate = _launch(stencil, kernel, channel_blocks, parts, parts * blocks_per_part)

    shape = (parts * sums_per_block, stencil.filters * stencil.taps)
    program = nvrtc.Program.of(_FOLDER / "sum_parts.cu", Scalar=stencil.dtype, kWarps=_SUM_WARPS)
    sum_blocks = ceil_div(shape[1], cuda.WARP_SIZE)
    add_up = cuda.Launch(program, stencil.device, sum_blocks, _SUM_WARPS * cuda.WARP_SIZE, shape)
    new_partial_sums = memory.allocator(shape, (shape[1], 1), torch.float32, stencil.device)

    def weights(source: Tensor, target: Tensor) -> Tensor:
        gradient = new_gradient()
        partial_sums = new_partial_sums()
        accumulate(source.data_ptr(), target.data_ptr(), partial_sums.data_ptr())
        add_up(partial_sums.data_ptr(), gradient.data_ptr())
        return gradient

    return weights


def _parts_in_full_waves(blocks_per_part: int, capacity: int) -> int:
    """Blocks run in waves. Few waves are best, unless the last leaves much of the card idle."""

    def cost(parts: int) -> float:
        waves = ceil_div(parts * blocks_per_part, capacity)
        return waves / parts * (1 + _WAVE_COST * waves)

    return min((max(waves * capacity // blocks_per_part, 1) for waves in range(1, 5)), key=cost)


def _capacity(stencil: Stencil, blocks: Blocks) -> int:
    """How many blocks the card runs at once."""
    return cuda.describe(stencil.device).multiprocessors * blocks.resident


def _tiles(stencil: Stencil, kernel: Kernel) -> int:
    view = stencil.target.view
    return view.samples * view.planes * kernel.rows.tiles(view.rows) * kernel.cols.tiles(view.cols)


def _launch(
    stencil: Stencil, kernel: Kernel, channel_blocks: int, parts: int, grid: int
) -> cuda.Launch:
    source, target = stencil.source.view, stencil.target.view
    residual = stencil.residual or Map(View(), 1)
    tiles = _tiles(stencil, kernel)
    threads = parts * kernel.blocks.threads
    reach = max(axis.reach + abs(axis.padding) for axis in stencil.axes)
    largest = max(tiles, threads, stencil.filters, *source[:5], *target[:5]) + 64 * reach
    largest = max(largest, *source[-2:], *target[-2:], *residual.view[-2:])
    program = nvrtc.Program.of(
        _FOLDER / kernel.file,
        Scalar=stencil.dtype,
        **index_types(largest),
        Planes=stencil.planes,
        Rows=kernel.rows,
        Cols=kernel.cols,
        Source=access(source, kernel.source_pack),
        Target=access(target, kernel.target_pack),
        Residual=access(residual.view, math.gcd(residual.pack, kernel.target_pack)),
        kChannelsLast=stencil.channels_last,
        kBorder=stencil.border,
        kFlipped=stencil.flipped,
        kFanIn=stencil.fan_in,
        kFanOut=stencil.fan_out,
        kHasBias=stencil.has_bias,
        kHasResidual=stencil.residual is not None,
        kActivation=stencil.activation,
        kThreads=kernel.blocks.threads,
        kResidentBlocks=kernel.blocks.resident,
        **kernel.constants,
    )
    tile_grid = (kernel.rows.tiles(target.rows), kernel.cols.tiles(target.cols))
    walkers = threads // kernel.blocks.threads_per_tile
    job = (source, target, residual.view, *tile_grid, tiles, walkers, channel_blocks)
    return cuda.Launch(program, stencil.device, grid, kernel.blocks.threads, job)


def index_types(largest: int) -> dict[str, torch.dtype]:
    if largest < _MOST_IN_32_BITS:
        return {"Index": torch.int32, "Unsigned": torch.uint32}
    return {"Index": torch.int64, "Unsigned": torch.uint64}


def access(view: View, pack: int) -> Access:
    """Other strides than these two could depend on the image's size, and recompile with it."""
    return Access(pack, view.col_stride if view.col_stride in (1, view.channels) else 0)
