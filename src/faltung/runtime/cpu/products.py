"""A matrix product in register tiles, which kernels call. This is traced: see tracing.py.

    sums[row, column] = Σ left[row, k] · right[k, column]

The columns are a panel: a few whole vectors. The rows of `right` and `sums` have no gaps. One
function serves all panels and all kernels, so a layer's channels compile nothing.
"""

import functools
from typing import NamedTuple

import torch

from faltung.runtime.cpu import compiler, tracing
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Processor
from faltung.runtime.cpu.simd import Pointer, Sums, register_tile
from faltung.runtime.cpu.tracing import Int, Integer, current, loop, minimum, select, when

# The most terms summed in registers. Their factors stay in L1, and short sums are accurate.
_STRETCH = 160
_UNROLLED = 4
ROWS_MULTIPLE = 24  # which every tile's rows divide


class Rows(NamedTuple):
    start: Pointer
    pitch: Integer


class Product(NamedTuple):
    sums: Pointer
    left: Rows
    right: Pointer
    rows: Integer
    depth: Integer
    vectors: Integer
    adds: Integer = 0  # If 1, to the sums that are there.
    # Rows of as many vectors that the caller will need next. They are only prefetched.
    ahead: tuple[Rows, ...] = ()


def tile_rows(processor: Processor) -> dict[int, int]:
    """By the vectors in a panel: as many as leave registers for the factors, and their pointers."""
    return {1: 8, 2: 8, 3: 8, 4: 6} if processor.registers >= 32 else {1: 8, 2: 6, 3: 4}


def panel_vectors(processor: Processor) -> int:
    """Those of the fastest tile."""
    return 4 if processor.registers >= 32 else 2


def multiply(function: Int, product: Product) -> None:
    """`function` is the kernel's parameter that was given `MULTIPLY`."""
    sums, left, right, *sizes, ahead = product
    hints: list[Integer] = [word for rows in ahead for word in (rows.start.address, rows.pitch)]
    addresses = (sums.address, left.start.address, left.pitch, right.address)
    tracing.call_address(function, *addresses, *sizes, *hints, *[0] * (4 - len(hints)))


def _multiply(sums: Int, left: Int, pitch: Int, right: Int, *others: Int) -> None:
    rows, depth, vectors, adds, *ahead = others
    length = -(-depth // -(-depth // _STRETCH) // _UNROLLED) * _UNROLLED
    for count, height in tile_rows(compiler.processor()).items():
        with when(vectors.equals(count)):
            for first in loop(0, depth, length):
                stretch = Product(
                    Pointer.at(sums),
                    Rows(Pointer.at(left) + first, pitch),
                    Pointer.at(right) + first * count * current().lanes,
                    rows,
                    minimum(depth - first, length),
                    count,
                    select(first > 0, 1, adds),
                )
                wanted = [select(first + length < depth, 0, address) for address in ahead[::2]]
                coming = tuple(map(Rows, map(Pointer.at, wanted), ahead[1::2]))
                _cover(stretch._replace(ahead=coming), count, height)


def _cover(stretch: Product, vectors: int, height: int) -> None:
    """A short tile waits for its few sums. So the last two share their rows evenly."""
    rows = Int(tracing.word(stretch.rows))
    is_short = (rows % height > 0) & (rows % height <= height // 2) & (rows > height)
    whole = rows // height - select(is_short, 1, 0)
    for turn in loop(0, whole):
        _tile(stretch, turn, turn * height, register_tile(height, vectors), _UNROLLED)
    rest = rows - whole * height
    first = select(rest > height, rest - rest // 2, rest)
    for top in loop(whole * height, rows, first):
        for short in range(1, height):
            with when(minimum(first, rows - top).equals(short)):
                _tile(stretch, top // height, top, register_tile(short, vectors), _UNROLLED // 2)


def _tile(stretch: Product, turn: Integer, top: Integer, sums: Sums, unrolled: int) -> None:
    """The first few turns at a stretch prefetch the next one, a cache line for each term."""
    lanes = current().lanes
    width = len(sums[0]) * lanes
    for start, pitch in stretch.ahead:
        with when(start.address > 0):
            for row in loop(top, top + len(sums)):
                for col in range(0, width, CACHE_LINE_FLOATS):
                    (start + (row * pitch + col)).prefetch()
    lefts = [stretch.left.start + (top + row) * stretch.left.pitch for row in range(len(sums))]
    coming = stretch.right + stretch.depth * (width + minimum(turn * CACHE_LINE_FLOATS, width))

    def add_term(k: Int) -> None:
        (coming + k * CACHE_LINE_FLOATS).prefetch()
        factors = [(stretch.right + (k * width + col)).load() for col in range(0, width, lanes)]
        for left, line in zip(lefts, sums, strict=True):
            value = (left + k).load_one()
            for total, factor in zip(line, factors, strict=True):
                total.add_product(value, factor)

    end = stretch.depth // unrolled * unrolled
    for first in loop(0, end, unrolled):
        for step in range(unrolled):
            add_term(first + step)
    for k in loop(end, stretch.depth):
        add_term(k)
    corner = stretch.sums + top * width
    totals = [total for line in sums for total in line]
    with when(stretch.adds > 0):
        for index, total in enumerate(totals):
            total.set(total.value + (corner + index * lanes).load())
    for index, total in enumerate(totals):
        (corner + index * lanes).store(total.value)


class _Function:
    """As a kernel's argument, it travels as its address."""

    name = "multiply"

    @property
    def source(self) -> str:
        processor = compiler.processor()
        return tracing.record(
            _multiply, 12, torch.float32, processor.lanes, processor.register_class
        )

    def load(self, device: torch.device) -> tuple[int, int]:
        return self._address(compiler.processor()), 0

    @functools.cache  # noqa: B019
    def _address(self, processor: Processor) -> int:
        return compiler.load(self.name, None, lambda: self.source)


MULTIPLY = _Function()
