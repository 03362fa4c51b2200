"""The host side of walk.cuh."""

import math
from typing import NamedTuple

from faltung.conv.algorithms.direct.correlation import Correlation, Line
from faltung.runtime.layout import Shape
from faltung.runtime.sizes import ceil_div

_STEPS_OF_A_START = 0.3  # for which a segment waits for its first loads


class Walk(NamedTuple):
    tiles: Shape  # along each axis of a sample
    total: int
    shares: int

    @classmethod
    def of(cls, samples: int, lengths: Shape, tile: Shape, workers: int) -> "Walk":
        tiles = tuple(map(ceil_div, lengths, tile))
        total = samples * math.prod(tiles)
        return cls(tiles, total, min(workers, total))

    def steps(self, march: int, extra: int = 0, skipped: int = 0) -> float:
        """Of the longest share, if each segment takes some `extra`, and each line skips some."""
        length = ceil_div(self.total, self.shares)
        lines = length / self.tiles[march]
        return length + (extra + _STEPS_OF_A_START) * (1 + lines) - skipped * lines


def march_of(correlation: Correlation) -> int:
    """The outermost axis along which anything happens."""
    return next((axis for axis, line in enumerate(correlation.lines) if line != Line()), 2)
