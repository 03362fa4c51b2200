"""Gathering the windows of a block of pixels. This is traced; params.py has the layout.

Every store is of a whole vector. What it writes past its own values is overwritten by the next, or
lies in the gap after a window.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from faltung.conv.algorithms.direct.correlation import Line
from faltung.conv.algorithms.direct.cpu.params import TERMS, FeatureMap, Form, Params
from faltung.fusion.activations import IDENTITY
from faltung.fusion.languages import CPU
from faltung.runtime.cpu.borders import resolve
from faltung.runtime.cpu.products import Rows
from faltung.runtime.cpu.simd import Pointer, Vector
from faltung.runtime.cpu.tracing import (
    Int,
    Integer,
    current,
    either,
    loop,
    maximum,
    minimum,
    select,
)


class Block(NamedTuple):
    """Pixels are numbered along the target's columns, then its rows, planes and samples."""

    first: Int
    pixels: Int
    group: Int


class Segment(NamedTuple):
    """A block's pixels in one row."""

    sample: Int
    plane: Int
    row: Int
    col: Int
    cols: Int
    offset: Int  # of the first, in the block

    @classmethod
    def at(cls, params: Params, block: Block, pixel: Int) -> "Segment":
        planes, rows, cols = (line.length for line in (params.planes, params.rows, params.cols))
        line, col = pixel // cols, pixel % cols
        sheet, index = line // rows, pixel - block.first
        count = minimum(cols - col, block.pixels - index)
        return cls(sheet // planes, sheet % planes, line % rows, col, count, index)


def segments(params: Params, block: Block) -> Iterator[Segment]:
    cols = params.cols.length
    for start in loop(block.first // cols * cols, block.first + block.pixels, cols):
        yield Segment.at(params, block, maximum(start, block.first))


def pixel_of(tensor: FeatureMap, sample: Int, pixel: Integer) -> Pointer:
    offset = sample * tensor.sample_stride + pixel * tensor.pixel_stride
    return Pointer.at(tensor.address) + offset


def gather(params: Params, form: Form, block: Block, first: Int, end: Int, windows: Rows) -> None:
    """The lines from `first` to `end`."""
    planes, rows, cols, inputs = params.planes, params.rows, params.cols, params.channels.inputs
    for segment in segments(params, block):
        inner = _unbroken_cols(params, form, segment)
        for line in loop(first, end):
            plane = _shown(planes, segment.plane, line // rows.taps, form)
            row = _shown(rows, segment.row, line % rows.taps, form)
            start = plane * planes.source.stride + row * rows.source.stride
            start = select((plane >= 0) & (row >= 0), start, -1)
            low, high = (select(start >= 0, each, 0) for each in inner)
            places = windows.start + (segment.offset - segment.col) * windows.pitch
            places += (line - first) * cols.taps * inputs
            source = pixel_of(params.source, segment.sample, start) + block.group * inputs
            step = cols.source.stride * params.source.pixel_stride
            for col in loop(segment.col + low, segment.col + high):
                pixels = source + _position(cols, col, 0) * step
                _copy(pixels, places + col * windows.pitch, cols.taps * inputs)
            for other in loop(0, segment.cols - (high - low)):
                col = segment.col + select(other < low, other, other + high - low)
                place = places + col * windows.pitch
                _by_taps(params, form, block, segment.sample, start, col, place)


def _unbroken_cols(params: Params, form: Form, segment: Segment) -> tuple[Integer, Integer]:
    """Those of a segment whose lines are plain copies of one stretch of the source."""
    cols: Any = params.cols
    if form.terms or form.before != IDENTITY:
        return 0, 0
    step = cols.source.step * cols.source.stride * params.source.pixel_stride
    taps_touch = (cols.dilation * step).equals(params.channels.inputs) | cols.taps.equals(1)
    left, right = (_position(cols, segment.col, tap) for tap in (0, cols.taps - 1))
    apart = cols.source.step * cols.stride
    low = minimum(maximum(-(left // apart), 0), segment.cols)
    high = minimum(-((right - cols.source.size) // apart), segment.cols)
    return low, select(taps_touch, maximum(high, low), low)


def _by_taps(
    params: Params, form: Form, block: Block, sample: Int, start: Int, col: Int, place: Pointer
) -> None:
    """One line of one window. `start` is its row's first pixel, or -1 for a row of zeros."""
    cols, inputs = params.cols, params.channels.inputs
    for tap in loop(0, cols.taps):
        shown = _shown(cols, col, tap, form)
        with either((start >= 0) & (shown >= 0)) as (is_pixel, is_padding):
            with is_pixel:
                pixel = start + shown * cols.source.stride
                _prepare(params, form, block, sample, pixel, place + tap * inputs)
            with is_padding:
                for input in loop(0, inputs, current().lanes):
                    (place + (tap * inputs + input)).store(Vector.zeros())


def _position(line: Line, coordinate: Int, tap: Integer) -> Int:
    return line.source.first + line.source.step * (coordinate * line.stride + tap * line.dilation)


def _shown(line: Line, coordinate: Int, tap: Int, form: Form) -> Int:
    return resolve(_position(line, coordinate, tap), line.source.size, form.border)


def _copy(source: Pointer, target: Pointer, length: Integer) -> None:
    for index, count in Vector.cover(length):
        (target + index).store((source + index).load_first(count))


def _prepare(
    params: Params, form: Form, block: Block, sample: Int, pixel: Int, place: Pointer
) -> None:
    """The prologue of one pixel's channels in the block's group."""
    inputs, own = params.channels.inputs, params.own_channels
    first = block.group * inputs
    start = pixel_of(params.source, sample, pixel) + first
    parts: list[tuple[Pointer, Integer, Integer]] = [(start, first, inputs)]
    if "beside" in form.terms:
        beside = (pixel_of(params.beside, sample, pixel), own, inputs - own)
        parts = [(start, first, own), beside]
    for source, channel, length in parts:
        for index, count in Vector.cover(length):
            terms = {
                name: (pixel_of(tensor, sample, 0) + (channel + index)).load_first(count)
                for name, tensor in zip(TERMS, params.terms, strict=True)
                if name in form.terms
            }
            values = _prologue(form, (source + index).load_first(count), terms)
            (place + (channel - first + index)).store(values)


def _prologue(form: Form, x: Vector, terms: dict[str, Vector]) -> Vector:
    x = x - terms["mean"] if "mean" in terms else x
    x = x * terms["scale"] if "scale" in terms else x
    x = form.before.value(CPU, x + terms["shift"] if "shift" in terms else x)
    return x * terms["gate"] if "gate" in terms else x
