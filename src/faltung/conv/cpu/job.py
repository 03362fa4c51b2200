"""What the depthwise kernels are told: at compile time, and with each call."""

from typing import NamedTuple

from faltung.conv.stencil import Axis, View
from faltung.runtime.borders import Border


class Tile(NamedTuple):
    """A register tile of `rows` x `vectors` targets.

    A vector spans neighbouring channels if they are innermost, and otherwise neighbouring columns.
    Each vector of the source is loaded once for all the rows that use it, for one column of the
    filter at a time.
    """

    lanes: int
    channels_last: bool
    rows: int
    vectors: int
    patch: int  # filter rows that are unrolled at once

    @property
    def pixel(self) -> int:
        """How many channels a vector spans."""
        return self.lanes if self.channels_last else 1

    @property
    def vector_cols(self) -> int:
        return self.lanes // self.pixel

    @property
    def cols(self) -> int:
        return self.vectors * self.vector_cols


class Form(NamedTuple):
    """All that a kernel is specialised on. Of padding, it knows only the rows' phase."""

    planes: Axis
    rows: Axis
    cols: Axis
    border: Border
    fan_in: int
    fan_out: int
    tile: Tile


class Addresses(NamedTuple):
    source: int = 0
    target: int = 0
    filters: int = 0  # [channel block][fan][plane][col][row][pixel]; partial sums have [part] first
    bias: int = 0
    scratch: int = 0


class Extent(NamedTuple):
    planes: int
    rows: int
    cols: int


class Job(NamedTuple):
    """The target is cut into blocks, each one vector's worth of channels deep."""

    addresses: Addresses
    source: View
    target: View
    padding: Extent
    block: Extent  # the size of one
    grid: Extent  # how many of them cover a sample
    window_rows: int  # of the source under one plane of a block
    window_cols: int
    scratch_per_thread: int  # in elements
    blocks: int  # in one channel block
    channel_blocks: int
    tasks: int
