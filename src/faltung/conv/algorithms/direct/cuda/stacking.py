"""For wgrad: the taps along one axis that lie side by side in a product's columns.

They shift the gradient and not the input, so along that axis the sums run over the input.
"""

from typing import NamedTuple

from faltung.conv.algorithms.direct.correlation import Correlation, Line
from faltung.conv.algorithms.direct.cuda import model
from faltung.runtime.borders import Border
from faltung.runtime.layout import Shape
from faltung.runtime.sizes import ceil_div


class Stacking(NamedTuple):
    correlation: Correlation
    along_cols: bool  # or else along rows
    taps: int

    @classmethod
    def each_of(cls, correlation: Correlation) -> list["Stacking"]:
        """Only 16-bit factors can be read transposed, and so from any column."""
        rows, cols = correlation.rows.stacked, correlation.cols.taps
        can_shift = rows == 1 and cols > 1 and correlation.problem.dtype.itemsize == 2
        counts = model.even_pieces(cols, 1, (4, 6, 12)) if can_shift else []
        return [cls(correlation, False, rows), *(cls(correlation, True, n) for n in counts)]

    @property
    def line(self) -> Line:
        return self.correlation.cols if self.along_cols else self.correlation.rows

    @property
    def halo(self) -> int:
        """Of the gradient."""
        return (self.taps - 1) * self.line.dilation

    @property
    def summed(self) -> range:
        """The coordinates, but for those at which the input has only padding of zeros."""
        source, first, end = self.line.source, 0, self.line.length + self.halo
        if self.correlation.border == Border.CONSTANT and self.taps == self.line.taps:
            first = max(ceil_div(-source.first, source.step), 0)
            end = min(ceil_div(source.size - source.first, source.step), end)
        return range(first, max(end, first + 1))

    @property
    def lines(self) -> list[Line]:
        """From the first coordinate that is summed, with the taps that shift the input."""
        line, lines, first = self.line, list(self.correlation.lines), self.summed.start
        lines[1 + self.along_cols] = line._replace(
            source=line.source.after(first),
            target=line.target.after(first - self.halo),
            taps=ceil_div(line.taps, self.taps),
            dilation=line.dilation * self.taps,
        )
        return lines

    @property
    def lengths(self) -> Shape:
        lengths = [line.length for line in self.correlation.lines]
        lengths[1 + self.along_cols] = len(self.summed)
        return tuple(lengths)
