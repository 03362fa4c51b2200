"""A dense feature map as the kernels see it: matrices, each of whose columns has one table entry.

    input                            matrices   rows     columns   adjacent in memory
    channels last                    N          H·W      C         columns
    channels last, one table row     1          N·H·W    C         columns
    channels first                   1          H·W      N·C       rows

For wide accesses, `widened` makes one row of several pixels, or of a whole small sample.
"""

import math
from typing import NamedTuple

import torch

from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer

# Across samples, accesses are wide whatever H·W is. But each column leaves a partial sum, so the
# columns must be long, and the partial sums of a channel few enough for one block to merge.
_LEAST_SAMPLES = 16
_SMALL_MAP = 256  # positions
_LARGEST_ODD_MAP = 4096


class Matrix(NamedTuple):
    samples: int
    rows: int
    columns: int
    is_row_major: bool
    table_samples: int
    channels: int
    spread: int = 1  # neighbouring columns that belong to one channel

    @classmethod
    def of(cls, input: Operand, is_per_sample: bool) -> "Matrix":
        samples, channels, *size = input.shape
        positions, table = math.prod(size), (samples if is_per_sample else 1, channels)
        if input.is_channels_last or positions == 1:
            return cls(table[0], samples * positions // table[0], channels, True, *table)
        return cls(1, positions, samples * channels, False, *table)

    def widened(self, pack: int) -> "Matrix":
        """The same memory, with rows that accesses of `pack` elements divide, where that can be."""
        if self.is_row_major:
            pixels = math.gcd(self.rows, pack // math.gcd(pack, self.columns))
            return self._replace(rows=self.rows // pixels, columns=self.columns * pixels)
        is_small = self.rows <= (_LARGEST_ODD_MAP if self.rows % pack else _SMALL_MAP)
        if is_small and self.repeats >= _LEAST_SAMPLES:
            columns = self.channels * self.rows
            return Matrix(1, self.repeats, columns, True, 1, self.channels, self.rows)
        return self

    @property
    def period(self) -> int:
        """A column's entry in the table is `sample · period + column // spread % period`."""
        return self.table_samples * self.channels // self.samples

    @property
    def repeats(self) -> int:
        """How often the entries recur along a row."""
        return self.columns // (self.period * self.spread)


class Partials(NamedTuple):
    """Two sums over each split of each column, shaped (table samples, repeats, C, spread, splits).

    They are the mean and the sum of squared deviations, or backward Σdz and Σdz·(x - mean).
    """

    first: Buffer
    second: Buffer
    counts: Buffer | int  # of the elements in each split, or in every one
    shape: tuple[int, int, int, int, int]

    @classmethod
    def new(cls, matrix: Matrix, splits: int, device: torch.device) -> "Partials":
        shape = (matrix.table_samples, matrix.repeats, matrix.channels, matrix.spread, splits)
        sizes = {"first": math.prod(shape), "second": math.prod(shape), "counts": splits}
        buffers = [Buffer.flat(name, size, torch.float32, device) for name, size in sizes.items()]
        return cls(buffers[0], buffers[1], buffers[2], shape)
