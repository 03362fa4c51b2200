"""Filters on the CPU: tiles, blocks and the host side of kernel.py."""

import math

import torch

from faltung.ndimage.cpu import kernel
from faltung.ndimage.cpu.job import Addresses, Extent, Form, Job, Tile
from faltung.ndimage.stencil import LONGEST_SUM, Grid, Launch, Scalars, Stencil
from faltung.runtime import cpu
from faltung.runtime.sizes import ceil_div, even_patch, round_up
from faltung.runtime.threads import threads_for

MOST_SLAB_BYTES = 2**24  # Larger images between passes would leave the cache.
_WINDOW_BYTES = 2**18  # of a block, so that its windows stay in L2
_WIDEST_BYTES = 8192  # of a block's rows
_LEAST_BLOCK_ROWS = 25
_MOST_BLOCK_PLANES = 32
# Long tasks keep threads apart. Two that first touch one huge page of the target both clear it.
_TASKS_PER_THREAD = 4


def fuses(row_taps: int, col_taps: int, channels: int) -> bool:
    return max(row_taps, col_taps) <= LONGEST_SUM


def choose_tile(grid: Grid) -> Tile:
    """The largest tile that leaves registers for a line of the window, and for the taps."""
    patch = even_patch(grid.rows.taps, 32)
    if grid.rows.length == grid.rows.taps == 1:
        return Tile(1, kernel.LINE_VECTORS, patch)
    return Tile(8 if cpu.processor().registers >= 32 else 5, 2, patch)


def prepare(stencil: Stencil, tile: Tile | None = None) -> Launch:
    """The benchmark's sweep gives a `tile` of its own."""
    grid, (real, rounding, _) = stencil.grid, stencil.arithmetic
    tile = tile or choose_tile(grid)
    job, pitch = _cut(stencil, tile)
    kinds = (stencil.source.dtype, stencil.target.dtype, rounding)
    flags = (stencil.divisor != 1, stencil.is_separable, stencil.sums_in_parts)
    form = Form(*kinds, *flags, grid.rows.taps, tile, pitch)
    run = cpu.load(kernel.filter_blocks, Job, form, real)
    fixed, values = cpu.pack(job[2:]), stencil.values
    blocks = grid.samples.length * math.prod(job.blocks)
    work = math.prod(stencil.target.shape) * grid.taps

    def launch(source: int, target: int, taps: int) -> None:
        threads = 1 if blocks == 1 else threads_for(work)
        scratch = torch.empty(threads * job.scratch_per_thread, dtype=real, device="cpu")
        scalars = values.buffer_info()[0]
        taps = taps or scalars + len(Scalars._fields) * values.itemsize
        addresses = (source, target, scalars, taps, scratch.data_ptr())
        run(cpu.pack((*addresses, min(blocks, threads * _TASKS_PER_THREAD))) + fixed, threads)

    return launch


def _cut(stencil: Stencil, tile: Tile) -> tuple[Job, int]:
    """Blocks tall enough for their halo not to matter, and then as wide as fits. Also the pitch."""
    grid, itemsize = stencil.grid, stencil.arithmetic.real.itemsize
    lanes = cpu.processor().lanes_of(stencil.arithmetic.real)
    halo_rows, halo_cols = grid.rows.taps - 1, (grid.cols.taps - 1) * grid.channels
    step = lanes * (kernel.LINE_VECTORS if stencil.is_separable else tile.vectors)

    tallest = 1 if tile.rows == 1 else min(max(_LEAST_BLOCK_ROWS, 6 * halo_rows), 1024)
    room = min(_WINDOW_BYTES // (grid.planes.taps * (tallest + halo_rows)), _WIDEST_BYTES)
    widest = 1 << (max(room // itemsize, 2 * step, min(halo_cols, 1024)).bit_length() - 1)
    # An odd number of cache lines spreads a column of the window over the cache's sets.
    cache_line = cpu.CACHE_LINE_BYTES // itemsize
    pitch = widest + (2 * ceil_div(halo_cols + lanes, 2 * cache_line) + 1) * cache_line

    block = Extent(
        even_patch(grid.planes.length, _MOST_BLOCK_PLANES),
        round_up(even_patch(grid.rows.length, tallest), tile.rows),
        round_up(even_patch(grid.line, widest), step),
    )
    blocks = Extent(*map(ceil_div, (grid.planes.length, grid.rows.length, grid.line), block))
    window_size = (block.rows + halo_rows) * pitch
    scratch = pitch + tile.rows * tile.vectors * lanes + grid.planes.taps * window_size
    scratch_per_thread = cpu.scratch_per_thread(scratch, itemsize)
    return Job(Addresses(), 0, grid, block, blocks, window_size, scratch_per_thread), pitch
