"""Fprop, dgrad and wgrad of a locally connected layer. This is traced: see runtime/cpu/tracing.py.

At each position, a thread holds the windows of a chunk of samples in its scratch, a row each, in
the order of the weights. Every pass is then a product of contiguous rows, at any batch size, and
the weights stream past once for each chunk.

    fprop    output[sample, o] = window[sample] · weight[o]
    dgrad    window[sample] = Σ output[sample, o] weight[o], added back into the input
    wgrad    weight[o] = Σ output[sample, o] window[sample]
"""

from collections.abc import Iterator

from faltung.conv.algorithms.implicit_gemm.cpu.params import Form, Params
from faltung.conv.algorithms.implicit_gemm.cpu.products import Matrix, combine, dots
from faltung.conv.problem import Pass
from faltung.runtime.axis import Axis
from faltung.runtime.cpu import tracing
from faltung.runtime.cpu.borders import resolve
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS
from faltung.runtime.cpu.simd import Pointer, Vector
from faltung.runtime.cpu.tracing import Bool, Int, Integer, current, either, loop, minimum, when

_Position = tuple[Int, Int, Int]
_AHEAD = 6  # samples, which lie too far apart for the processor to foresee


def local(params: Params, form: Form) -> None:
    scratch = Pointer.of_thread(params.addresses.scratch, params.scratch_per_thread)
    rows, cols = params.rows.length, params.cols.length
    positions = params.planes.length * rows * cols
    stripes = (positions + params.stripe - 1) // params.stripe
    turns = (stripes - params.first_stripe + params.stripe_step - 1) // params.stripe_step
    chunks = (params.samples + params.chunk - 1) // params.chunk
    for task in tracing.tasks(turns * params.shares):
        first = (params.first_stripe + task // params.shares * params.stripe_step) * params.stripe
        for number in loop(first, minimum(first + params.stripe, positions)):
            line = number // cols
            position = (line // rows, line % rows, number % cols)
            for group in loop(0, params.groups):
                for chunk in tracing.share(chunks, task % params.shares, params.shares):
                    _chunk(params, form, scratch, position, group, chunk * params.chunk)


def _chunk(
    params: Params, form: Form, scratch: Pointer, position: _Position, group: Int, first: Int
) -> None:
    samples = minimum(params.samples - first, params.chunk)
    input = Pointer.at(params.addresses.input) + first * params.input_sample_stride
    input += group * form.inputs
    weight = Pointer.at(params.addresses.weight) + group * params.outputs * params.filter_stride
    output = Pointer.at(params.addresses.output) + first * params.output_sample_stride
    output += group * params.outputs * params.output_channel_stride
    all_steps = (params.plane_steps, params.row_steps, params.col_steps)
    for place, steps in zip(position, all_steps, strict=True):
        weight += place * steps.weight
        output += place * steps.output
    windows = Matrix(scratch, samples, form.pitch)
    filters = Matrix(weight, params.outputs, params.filter_stride)

    def in_output(channel: Int, sample: Int) -> Pointer:
        offset = sample * params.output_sample_stride + channel * params.output_channel_stride
        return output + offset

    if form.pass_ == Pass.FPROP:
        _gather(params, form, input, position, windows)
        dots(filters, windows, form.depth, form.tile, in_output)
        return

    # Samples often lie a power of two apart, and would evict each other from the cache.
    gradients = scratch + params.chunk * form.pitch

    def by_sample(sample: Int, channel: Int) -> Pointer:
        return gradients + (sample * params.outputs + channel)

    channel_stride = Int(tracing.word(params.output_channel_stride))
    for sample in loop(0, samples):
        with either(channel_stride.equals(1)) as (are_adjacent, lie_apart):
            with are_adjacent:
                for channel, count in Vector.cover(params.outputs):
                    in_output(channel, sample + _AHEAD).prefetch()
                    values = in_output(channel, sample).load_first(count)
                    by_sample(sample, channel).store_first(values, count)
            with lie_apart:
                for channel in loop(0, params.outputs):
                    by_sample(sample, channel).store_one(in_output(channel, sample).load_one())

    if form.pass_ == Pass.DGRAD:
        combine(windows, by_sample, filters, form.depth, form.tile, adds=False)
        _scatter(params, form, input, position, windows)
    else:
        _gather(params, form, input, position, windows)
        combine(filters, lambda o, s: by_sample(s, o), windows, form.depth, form.tile, first > 0)


def _taps(params: Params, form: Form, position: _Position) -> Iterator[tuple[Int, Bool, Int]]:
    """A loop: where each tap lies in a window, whether it shows the input, and where in that."""

    def along(axis: Axis, place: Int) -> Iterator[tuple[Int, Int]]:
        for tap in loop(0, axis.taps):
            padded = place * axis.stride + tap * axis.dilation - axis.padding
            yield tap, resolve(padded, axis.size, form.border)

    planes, rows, cols = params.planes, params.rows, params.cols
    for deep, plane in along(planes, position[0]):
        for down, row in along(rows, position[1]):
            for right, col in along(cols, position[2]):
                tap = (deep * rows.taps + down) * cols.taps + right
                offset = plane * params.plane_steps.input + row * params.row_steps.input
                exists = (plane >= 0) & (row >= 0) & (col >= 0)
                yield tap * form.inputs, exists, offset + col * params.col_steps.input


def _vectors(form: Form) -> Iterator[tuple[Integer, int]]:
    """A loop over a tap's channels: where each vector starts, and how much of it is filled."""
    lanes = current().lanes
    whole = form.inputs - form.inputs % lanes
    for start in range(0, whole, lanes) if whole <= 8 * lanes else loop(0, whole, lanes):
        yield start, lanes
    if whole < form.inputs:
        yield whole, form.inputs - whole


def _prefetch(start: Pointer, channels: int) -> None:
    """The processor does so by itself further into a long stretch."""
    for channel in range(0, min(channels, 8 * CACHE_LINE_FLOATS), CACHE_LINE_FLOATS):
        (start + channel).prefetch()


def _gather(
    params: Params, form: Form, input: Pointer, position: _Position, windows: Matrix
) -> None:
    """A tap's last vector spills into the next one's place, which is written after it."""
    for start, exists, offset in _taps(params, form, position):
        with either(exists) as (has_data, is_blank):
            with has_data:
                for sample in loop(0, windows.rows):
                    source = input + (sample * params.input_sample_stride + offset)
                    place = windows.start + (sample * form.pitch + start)
                    _prefetch(source + _AHEAD * params.input_sample_stride, form.inputs)
                    for channel, count in _vectors(form):
                        (place + channel).store((source + channel).load_first(count))
            with is_blank:
                for sample in loop(0, windows.rows):
                    place = windows.start + (sample * form.pitch + start)
                    for channel, _ in _vectors(form):
                        (place + channel).store(Vector.zeros())


def _scatter(
    params: Params, form: Form, input: Pointer, position: _Position, windows: Matrix
) -> None:
    for start, exists, offset in _taps(params, form, position):
        with when(exists):
            for sample in loop(0, windows.rows):
                target = input + (sample * params.input_sample_stride + offset)
                place = windows.start + (sample * form.pitch + start)
                _prefetch(target + _AHEAD * params.input_sample_stride, form.inputs)
                for channel, count in _vectors(form):
                    sums = (target + channel).load_first(count) + (place + channel).load()
                    (target + channel).store_first(sums, count)
