"""The kernel's parameters: at compile time, and at run time.

An item has four bytes: a word of 32 signs, or one float. Strides count items.

    source      [sample][row][col][item]
    filters     [panel][item of a filter][output in the panel]
    tap sums    [rows of taps][cols of taps][output]     of the signs, over that corner of a filter
    windows     [pixel in the block][item of a window]   in a thread's scratch
    table       [each of `Channel`][output]              likewise
    sums        [pixel in the block][output in the run]  likewise, and so are the pooled values
"""

import enum
from typing import Any, NamedTuple

import torch

from faltung.binary.problem import Channels
from faltung.runtime.axis import Axis
from faltung.runtime.sizes import ceil_div, round_up

GROUP = 32  # outputs whose bits make a word
SUMMANDS = 3  # counts of a nibble each, whose sum still fits in a nibble
LONGEST_RUN = 512
SUM_PITCH = LONGEST_RUN + 16  # An odd number of cache lines spreads pixels over the cache's sets.


class Product(enum.Enum):
    WORDS = "a vector popcount"
    ADDERS = "full adders, and a popcount of bytes"
    BYTES = "a popcount of bytes"  # by a table of nibbles on x86
    LOOKUPS = "tables of counts"
    FLOATS = "floats"


class Channel(enum.IntEnum):
    """A bit is set where `a * DIRECTION >= LIMIT`."""

    SCALE, BIAS, SLOPE, DIRECTION, LIMIT = range(5)


class Registers(NamedTuple):
    pixels: int
    vectors: int


class Form(NamedTuple):
    """All that the kernel is specialised on."""

    product: Product
    registers: Registers
    inputs: int
    items: int  # of a pixel
    outputs: int
    padded_outputs: int
    taps: tuple[int, int]
    dilation: tuple[int, int]
    has_floats: bool  # in the epilogue
    dtypes: tuple[torch.dtype | None, ...]  # of the tensor for each `Channel`, if there is one
    has_residual: bool
    has_pool: bool
    gives_values: bool

    @property
    def depth(self) -> int:
        return self.taps[0] * self.taps[1] * self.items

    @property
    def pairs(self) -> int:
        return ceil_div(self.depth, 2)

    @property
    def pitch(self) -> int:
        """The items of a window or a filter. Those of bits are as in pairs.py or lookups.py."""
        if self.product == Product.LOOKUPS:
            return round_up(self.depth, SUMMANDS)
        return self.depth if self.product == Product.FLOATS else 2 * self.pairs + 1

    @property
    def table_items(self) -> int:
        return len(Channel) * self.padded_outputs

    def has(self, which: Channel) -> bool:
        return self.dtypes[which] is not None


class Addresses(NamedTuple):
    source: Any
    blank: Any  # a row of taps outside the image
    filters: Any
    tables: Any  # of lookups.py
    tap_sums: Any
    channels: Channels
    residual: Any
    bits: Any
    values: Any
    scratch: Any


class Pair(NamedTuple):
    rows: int
    cols: int


class Params(NamedTuple):
    """A task is a block of pooled pixels, for a run of the outputs."""

    addresses: Addresses
    rows: Axis
    cols: Axis
    pooled: Pair  # lengths
    residual_sample_stride: int
    residual_strides: Pair
    pixels: int
    pool: int
    outside: int  # by how much a sign outside the image exceeds the -1 that the products take
    block: int
    run: int
    scratch_per_thread: int
