"""The time that a multiprocessor of Hopper needs for a kernel, by which tiles are chosen.

The constants were fitted to the times of 500 tiles on an H200.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from faltung.runtime.sizes import even_patch, round_up

Item = TypeVar("Item")
SHARED_BYTES_PER_CYCLE = 128
SECTOR_BYTES = 32  # the least that L2 moves
REGISTERS = 512  # of a thread of each warpgroup, together
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 28.0, 17.8
# Tensor cores keep the register file so busy that every other instruction adds to their time.
_ADDED_BY_AN_INSTRUCTION = 0.88
_INSTRUCTION_IN_TURN, _WAIT = 2.1, 630.0  # cycles, as one warp sees them
_OVERLAP = 3.8  # the power of the norm over the limits: at infinity, only the largest would count
_SPILLED_REGISTERS = 25  # that double the time


class Work(NamedTuple):
    """Of one multiprocessor."""

    products: float  # cycles of its tensor cores
    instructions: float  # of each scheduler
    shared: float  # cycles of shared memory and L1, which are one
    l2_bytes: float
    memory_bytes: float
    in_turn: float  # cycles of the warpgroup that takes longest

    @property
    def cycles(self) -> float:
        limits = (
            self.products + _ADDED_BY_AN_INSTRUCTION * self.instructions,
            self.shared,
            self.l2_bytes / _L2_BYTES_PER_CYCLE,
            self.memory_bytes / _MEMORY_BYTES_PER_CYCLE,
            self.in_turn,
        )
        return sum(limit**_OVERLAP for limit in limits) ** (1 / _OVERLAP)


def of_products(count: float, cols: int, windows: float) -> tuple[float, float]:
    """The cycles of tensor cores, and those of reading the right factors and the left `windows`."""
    return count * cols / 2, count * cols / 4 + 16 * windows


def in_turn(instructions: float, waits: float) -> float:
    return _INSTRUCTION_IN_TURN * instructions + _WAIT * waits


def slowdown(registers: int, most: int) -> float:
    return 1 + max(registers - most, 0) / _SPILLED_REGISTERS


@functools.cache
def even_pieces(total: int, multiple: int, limits: tuple[int, ...]) -> list[int]:
    """For each limit, the least multiple that cuts `total` into as few pieces; largest first."""
    pieces = {round_up(even_patch(total, most), multiple) for most in limits}
    return sorted(pieces, reverse=True)


def of_the_first(count: int, groups: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """The items of the first groups that have any. To weigh every tile would take 100 ms."""
    return itertools.chain(*itertools.islice(filter(None, map(list, groups)), count))
