"""Each pass as correlations of a source with a weight, over three axes: planes, rows and columns.

Fprop is one. Dgrad flips the weight, and wgrad is the gradient of a correlation's weight. With a
stride, those two come apart into phases: the positions that leave the same remainder meet the same
taps, and for them the layer has no stride.
"""

import itertools
import math
from typing import NamedTuple

from faltung.conv.problem import Pass, Problem
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer
from faltung.runtime.sizes import ceil_div, reach


class Span(NamedTuple):
    """Coordinate c is position `first + step * c` of a feature map's axis."""

    size: int = 1
    stride: int = 1  # in pixels
    first: int = 0
    step: int = 1

    def after(self, coordinates: int) -> "Span":
        return self._replace(first=self.first + self.step * coordinates)


class Line(NamedTuple):
    """Tap t of the target's coordinate i reads the source's `i * stride + t * dilation`."""

    source: Span = Span()
    target: Span = Span()
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    first_tap: int = 0  # These two count the weight's elements.
    tap_stride: int = 0

    @property
    def length(self) -> int:
        return ceil_div(self.target.size - self.target.first, self.target.step)

    @property
    def reach(self) -> int:
        return reach(self.taps, self.dilation)

    @property
    def is_pointwise(self) -> bool:
        same = all(span == Span(self.length, span.stride) for span in (self.source, self.target))
        return same and (self.taps, self.stride, self.first_tap) == (1, 1, 0)

    @property
    def stacked(self) -> int:
        """The taps that each coordinate of the source meets, for neighbours in the target."""
        return self.taps if (self.stride, self.dilation) == (1, 1) else 1


class Correlation(NamedTuple):
    problem: Problem
    planes: Line
    rows: Line
    cols: Line

    @property
    def lines(self) -> tuple[Line, Line, Line]:
        return self.planes, self.rows, self.cols

    @property
    def orientations(self) -> list["Correlation"]:
        """Itself, and with planes and rows swapped where that makes a difference."""
        planes, rows = (
            (line.length, line.taps, line.stride, line.dilation) for line in self.lines[:2]
        )
        return [self, *[self._replace(planes=self.rows, rows=self.planes)] * (planes != rows)]

    def from_col(self, first: int) -> "Correlation":
        """The same without a stride, if its coordinates begin at another column."""
        source, target = (span.after(first) for span in (self.cols.source, self.cols.target))
        return self._replace(cols=self.cols._replace(source=source, target=target))

    @property
    def samples(self) -> int:
        return self.problem.geometry.input_shape[0]

    @property
    def pixels(self) -> int:
        """Of the target, in all samples."""
        return self.samples * math.prod(line.length for line in self.lines)

    @property
    def inputs(self) -> int:
        """In a group."""
        return self.problem.source_shape[1] // self.problem.geometry.groups

    @property
    def outputs(self) -> int:
        geometry = self.problem.geometry
        is_reversed = self.problem.pass_ == Pass.DGRAD
        return geometry.inputs_per_group if is_reversed else geometry.outputs_per_group

    @property
    def border(self) -> Border:
        """The planner folds in the borders of dgrad."""
        return Border.CONSTANT if self.problem.pass_ == Pass.DGRAD else self.problem.geometry.border

    @property
    def weight(self) -> dict[str, object]:
        """As in weight.cuh."""
        weight, first = self.problem.weight, sum(line.first_tap for line in self.lines)
        outputs, inputs = weight.strides[:2][:: -1 if self.problem.pass_ == Pass.DGRAD else 1]
        strides = {"output": outputs, "input": inputs}
        for name, line in zip(("plane", "row", "col"), self.lines, strict=True):
            strides[name] = line.tap_stride
        sizes = {"outputs": self.outputs, "inputs": self.inputs}
        data = Buffer("weight", weight).at(first)
        return {"data": data, **sizes, **{f"{name}_stride": n for name, n in strides.items()}}


def pixel_stride(operand: Operand) -> int:
    """That of the last axis that has several pixels, or 0."""
    axes = zip(operand.shape[2:], operand.strides[2:], strict=True)
    return [0, *(stride for size, stride in axes if size > 1)][-1]


def is_evenly_spaced(operand: Operand) -> bool:
    """Whether a sample's pixels, counted in order, lie `pixel_stride` apart."""
    sizes, pixel = operand.shape[2:], pixel_stride(operand)
    axes = enumerate(zip(sizes, operand.strides[2:], strict=True))
    return all(n == 1 or stride == pixel * math.prod(sizes[i + 1 :]) for i, (n, stride) in axes)


def correlations(problem: Problem) -> list[Correlation]:
    """One for each phase."""
    geometry, choices = problem.geometry, []
    phases_of = {Pass.FPROP: _of_fprop, Pass.DGRAD: _of_dgrad, Pass.WGRAD: _of_wgrad}[problem.pass_]
    for index, axis in enumerate(geometry.axes):
        shapes = (geometry.input_shape, geometry.output_shape)
        input, output = (Span(each[2 + index], math.prod(each[3 + index :])) for each in shapes)
        lines = phases_of(axis, input, output, problem.weight.strides[2 + index])
        choices.append([line._replace(dilation=1) if line.taps == 1 else line for line in lines])
    return [Correlation(problem, *_merged(lines)) for lines in itertools.product(*choices)]


def _of_fprop(axis: Axis, input: Span, output: Span, tap: int) -> list[Line]:
    return [Line(input.after(-axis.padding), output, axis.taps, axis.stride, axis.dilation, 0, tap)]


def _of_wgrad(axis: Axis, input: Span, output: Span, tap: int) -> list[Line]:
    apart, dilation = _taps_of_a_phase(axis)
    lines = []
    for first in range(min(apart, axis.taps)):
        source = input.after(first * axis.dilation - axis.padding)._replace(step=axis.stride)
        taps = ceil_div(axis.taps - first, apart)
        lines.append(Line(source, output, taps, 1, dilation, first * tap, apart * tap))
    return lines


def _of_dgrad(axis: Axis, input: Span, output: Span, tap: int) -> list[Line]:
    """A phase that meets no tap is left out."""
    apart, dilation = _taps_of_a_phase(axis)
    lines = []
    for last in range(max(axis.taps - apart, 0), axis.taps):
        shift, phase = divmod(last * axis.dilation - axis.padding, axis.stride)
        target, taps = input._replace(first=phase, step=axis.stride), last // apart + 1
        lines.append(
            Line(output.after(-shift), target, taps, 1, dilation, last * tap, -apart * tap)
        )
    return [line for line in lines if line.length > 0]


def _taps_of_a_phase(axis: Axis) -> tuple[int, int]:
    """How far apart they are in the filter, and in the phase's coordinates."""
    common = math.gcd(axis.stride, axis.dilation)
    return axis.stride // common, axis.dilation // common


def _merged(lines: tuple[Line, ...]) -> list[Line]:
    """Three lines, of which those in front may be idle. Neighbours without a filter become one."""
    merged: list[Line] = []
    for line in lines:
        if line.is_pointwise and merged and merged[-1].is_pointwise:
            size = merged.pop().length * line.length
            line = Line(line.source._replace(size=size), line.target._replace(size=size))
        merged.append(line)
    merged = [line for line in merged if not (line.is_pointwise and line.length == 1)]
    return [*[Line()] * (3 - len(merged)), *merged]
