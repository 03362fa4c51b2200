"""Pooling of float32 feature maps on a CPU, in 1D to 3D, with a vector across channels."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.runtime.axis import Axis
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.cpu.simd import Accumulator, Mask, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, Integer, loop, maximum, minimum, select, tasks
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Launch, Plan
from faltung.runtime.sizes import ceil_div, even_patch

BY_WINDOW, BY_PADDED_WINDOW = -1, -2  # divisors, besides any positive number
_TASK_ELEMENTS = 2**14  # that are read
_LONGEST_SUM = 128  # of a mean over a whole feature map, which is taken in stages
_WORK_OF_AN_ELEMENT = 16  # in multiply-adds that take as long


class Line(NamedTuple):
    size: int
    length: int
    taps: int
    stride: int
    padding: int
    source_stride: int


class Params(NamedTuple):
    source: Any
    target: Any
    sample_stride: int
    planes: Line
    rows: Line
    cols: Line
    channels: int
    pixels: int  # of the target, in all samples
    task_channels: int
    task_pixels: int
    divisor: int


def launch(
    source: Buffer, target: Buffer, axes: Sequence[Axis], divisor: int | None, cpu: Cpu
) -> Launch:
    """Without a `divisor` it takes the largest. The target is dense, and both are channels last."""
    given = zip(axes, source.layout.strides[2:], strict=True)
    lines = [Line(*axis[:4], axis.padding, stride) for axis, stride in given]
    lines = [Line(1, 1, 1, 1, 0, 0)] * (3 - len(lines)) + lines
    samples, channels, *size = target.layout.shape
    pixels, taps = samples * math.prod(size), math.prod(axis.taps for axis in axes)
    task_channels = even_patch(channels, _TASK_ELEMENTS // taps or 1, CACHE_LINE_FLOATS)
    counts = (channels, pixels, task_channels, _TASK_ELEMENTS // (taps * task_channels) or 1)
    params = Params._make((source, target, source.layout.strides[0], *lines, *counts, divisor))
    threads = cpu.threads_for(pixels * channels * taps * _WORK_OF_AN_ELEMENT)
    return Program(pool, Params, divisor is not None).launch(threads, params)


def mean(source: Buffer, target: Buffer, cpu: Cpu) -> Plan:
    """Over the positions of a dense feature map that is channels last."""
    samples, channels, *size = source.layout.shape
    steps, left = Plan(), math.prod(size)
    source = source.view(source.layout.dense(True, (samples, channels, left)))
    while left > _LONGEST_SUM:
        taps = even_patch(left, _LONGEST_SUM)
        axis = Axis(left, left := ceil_div(left, taps), taps, taps)
        sums = Buffer.new("partial sums", source.layout.dense(True, (samples, channels, left)))
        steps.append(launch(source, sums, [axis], 1, cpu))
        source = sums
    return Plan([*steps, launch(source, target, [Axis(left, 1, left)], math.prod(size), cpu)])


def pool(params: Params, is_mean: bool) -> None:
    """This is traced: see runtime/cpu/tracing.py."""
    lines = (params.planes, params.rows, params.cols)
    slices = -(-params.channels // params.task_channels)
    combine = operator.add if is_mean else _larger
    for task in tasks(-(-params.pixels // params.task_pixels) * slices):
        first, channel = task // slices * params.task_pixels, task % slices * params.task_channels
        for pixel in loop(first, minimum(first + params.task_pixels, params.pixels)):
            rest, windows = pixel, list[tuple[Int, Int]]()
            padded: Integer = 1
            for line in reversed(lines):
                start, rest = rest % line.length * line.stride - line.padding, rest // line.length
                windows.insert(0, (maximum(start, 0), minimum(start + line.taps, line.size)))
                padded *= minimum(line.taps, line.size + line.padding - start)
            inside = math.prod(end - begin for begin, end in windows)
            divisor = select(params.divisor < BY_WINDOW, padded, inside)
            divisor = select(params.divisor > 0, params.divisor, divisor)
            source = Pointer.at(params.source) + (rest * params.sample_stride + channel)
            target = Pointer.at(params.target) + (pixel * params.channels + channel)
            channels = minimum(params.channels - channel, params.task_channels)
            for lane, count in Vector.cover(channels):
                total = Accumulator(Vector.full(0 if is_mean else -math.inf))
                for plane in loop(*windows[0]):
                    for row in loop(*windows[1]):
                        for col in loop(*windows[2]):
                            at = zip((plane, row, col), lines, strict=True)
                            place = source + (lane + sum(i * line.source_stride for i, line in at))
                            values = place.load_first(count)
                            total.set(combine(total.value, values))
                result = total.value / Vector.of(divisor) if is_mean else total.value
                (target + lane).store_first(result, count)


def _larger(so_far: Vector, values: Vector) -> Vector:
    """NaN, if either is."""
    is_number: Mask = values.equals(values)
    return is_number.choose(values.maximum(so_far), values)
