"""What the kernel is told: at compile time, and with each call."""

from typing import NamedTuple

import torch

from faltung.ndimage.problem import Rounding
from faltung.ndimage.stencil import Grid


class Tile(NamedTuple):
    """A register tile of `rows` x `vectors` targets."""

    rows: int
    vectors: int
    patch: int  # filter rows that are unrolled at once


class Form(NamedTuple):
    """All that the kernel is specialised on."""

    source: torch.dtype
    target: torch.dtype
    rounding: Rounding
    divides: bool
    is_separable: bool
    sums_in_parts: bool
    row_taps: int
    tile: Tile
    pitch: int  # of a window's lines. As a constant, it makes a tile's addresses constants too.


class Addresses(NamedTuple):
    source: int = 0
    target: int = 0
    scalars: int = 0
    taps: int = 0
    scratch: int = 0


class Extent(NamedTuple):
    planes: int
    rows: int
    cols: int  # counts elements, not pixels


class Job(NamedTuple):
    addresses: Addresses
    tasks: int
    grid: Grid
    block: Extent  # the size of one
    blocks: Extent  # how many of them cover a sample
    window_size: int  # elements under one plane of a block
    scratch_per_thread: int
