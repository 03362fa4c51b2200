"""The rules that share a matrix out among blocks and threads. walk.cuh has the diagram."""

from typing import NamedTuple

from faltung.norm.matrix import Matrix
from faltung.runtime.layout import WIDEST_ACCESS
from faltung.runtime.machines import Gpu
from faltung.runtime.sizes import ceil_div, even_patch, power_of_two

THREADS = 256
_LEAST_STEPS = 8  # of a thread, to pay for its coefficients and its share of a merge
# These are from a sweep on an H200. Halving or doubling one changes the time by a few percent.
_LOADS = 4  # of 16 bytes that a thread has in flight for each tensor; twice as many if narrower
_POINTWISE_STEPS = 8
_POINTWISE_BLOCKS = 4  # for each multiprocessor, before threads take more steps
_TILE_BYTES = 256  # of a row. Each block leaves a partial sum for each of its columns.


class Access(NamedTuple):
    pack: int
    bytes: int  # of a pack of the widest type

    @property
    def loads(self) -> int:
        return _LOADS if self.bytes == WIDEST_ACCESS else 2 * _LOADS


class Walk(NamedTuple):
    rows: int
    columns: int
    spread: int
    period: int
    blocks: int
    tiles: int  # blocks across the columns
    splits: int  # blocks down the columns
    slots: int  # threads of a block across
    walkers: int  # threads of a block down
    split_step: int  # steps from the start of one split to that of the next
    stride: int  # steps from one of a thread's packs to its next
    span: int  # steps from a thread's first pack to past its last


def for_sums(matrix: Matrix, access: Access, blocks: int) -> Walk:
    """For about so many `blocks`. The splits interleave, so they cross memory as one front."""
    steps, tiles, slots, walkers = _block(matrix, access, _TILE_BYTES // access.bytes)
    wanted = blocks // (matrix.samples * tiles)
    splits = max(min(wanted, steps // (walkers * access.loads)), 1)
    grid = (matrix.samples * tiles * splits, tiles, splits, slots, walkers)
    return Walk(*_sizes(matrix), *grid, walkers, splits * walkers, steps)


def pointwise(matrix: Matrix, access: Access, gpu: Gpu) -> Walk:
    """Many splits, each of which is one piece of memory."""
    steps, tiles, slots, walkers = _block(matrix, access, THREADS)
    wanted = ceil_div(gpu.multiprocessors * _POINTWISE_BLOCKS, matrix.samples * tiles)
    rounds = min(steps // (wanted * walkers), _POINTWISE_STEPS) // access.loads
    span = max(rounds, 1) * access.loads * walkers
    splits = ceil_div(steps, span)
    grid = (matrix.samples * tiles * splits, tiles, splits, slots, walkers)
    return Walk(*_sizes(matrix), *grid, span, walkers, span)


def _block(matrix: Matrix, access: Access, most_slots: int) -> tuple[int, int, int, int]:
    """The steps down a column, the tiles, and a block's slots and walkers."""
    steps = matrix.rows if matrix.is_row_major else matrix.rows // access.pack
    walkers = min(power_of_two(steps // _LEAST_STEPS + 1) // 2 or 1, THREADS)
    if not matrix.is_row_major:
        return steps, ceil_div(matrix.columns, THREADS // walkers), THREADS // walkers, walkers
    packs = matrix.columns // access.pack
    # An even number of slots keeps tiles to whole sectors of 32 bytes.
    slots = even_patch(packs, max(most_slots, THREADS // walkers), multiple=2)
    return steps, ceil_div(packs, slots), slots, THREADS // slots


def _sizes(matrix: Matrix) -> tuple[int, int, int, int]:
    return matrix.rows, matrix.columns, matrix.spread, matrix.period
