"""The three passes of a locally connected layer. This is traced: see runtime/tracing.py.

At each position, a thread holds the windows of a chunk of samples in its scratch, a row each, in
the order of the weights. Every pass is then a product of contiguous rows, at any batch size, and
the weights stream past once for each chunk.

    forward            output[sample, o] = window[sample] · weight[o]
    input gradient     window[sample] = Σ output[sample, o] weight[o], added back into the map
    weight gradient    weight[o] = Σ output[sample, o] window[sample]
"""

from collections.abc import Iterator

from faltung.conv.cpu.local.job import Axis, Form, Job
from faltung.conv.cpu.local.products import Matrix, combine, dots
from faltung.conv.problem import Pass
from faltung.runtime.simd import Pointer, Vector
from faltung.runtime.traced_borders import resolve
from faltung.runtime.tracing import (
    Bool,
    Int,
    Integer,
    current,
    either,
    loop,
    minimum,
    share,
    take_thread_number,
    tasks,
    when,
)

_Position = tuple[Int, Int, Int]


def local(job: Job, form: Form) -> None:
    scratch = Pointer.at(job.addresses.scratch) + take_thread_number() * job.scratch_per_thread
    positions = job.planes.length * job.rows.length * job.cols.length
    stripes = (positions + job.stripe - 1) // job.stripe
    turns = (stripes - job.first_stripe + job.stripe_step - 1) // job.stripe_step
    chunks = (job.samples + job.chunk - 1) // job.chunk
    for task in tasks(turns * job.shares):
        first = (job.first_stripe + task // job.shares * job.stripe_step) * job.stripe
        for number in loop(first, minimum(first + job.stripe, positions)):
            line = number // job.cols.length
            position = (line // job.rows.length, line % job.rows.length, number % job.cols.length)
            for group in loop(0, job.groups):
                for chunk in share(chunks, task % job.shares, job.shares):
                    _chunk(job, form, scratch, position, group, chunk * job.chunk)


def _chunk(
    job: Job, form: Form, scratch: Pointer, position: _Position, group: Int, first: Int
) -> None:
    samples = minimum(job.samples - first, job.chunk)
    input = Pointer.at(job.addresses.input) + first * job.input_sample_stride + group * form.inputs
    weight = Pointer.at(job.addresses.weight) + group * job.outputs * job.filter_stride
    output = Pointer.at(job.addresses.output) + first * job.output_sample_stride
    output += group * job.outputs * job.output_channel_stride
    for place, axis in zip(position, (job.planes, job.rows, job.cols), strict=True):
        weight += place * axis.weight_stride
        output += place * axis.output_stride
    windows = Matrix(scratch, samples, form.pitch)
    filters = Matrix(weight, job.outputs, job.filter_stride)

    def in_output(channel: Int, sample: Int) -> Pointer:
        return output + (sample * job.output_sample_stride + channel * job.output_channel_stride)

    if form.pass_ == Pass.FORWARD:
        _gather(job, form, input, position, windows)
        dots(filters, windows, form.depth, form.tile, in_output)
        return

    # Samples of the map often lie a power of two apart, and would evict each other from the cache.
    gradients = scratch + job.chunk * form.pitch

    def by_sample(sample: Int, channel: Int) -> Pointer:
        return gradients + (sample * job.outputs + channel)

    for sample in loop(0, samples):
        for channel in loop(0, job.outputs):
            by_sample(sample, channel).store_one(in_output(channel, sample).load_one())

    if form.pass_ == Pass.INPUT_GRADIENT:
        combine(windows, by_sample, filters, form.depth, form.tile, adds=False)
        _scatter(job, form, input, position, windows)
    else:
        _gather(job, form, input, position, windows)
        combine(filters, lambda o, s: by_sample(s, o), windows, form.depth, form.tile, first > 0)


def _taps(job: Job, form: Form, position: _Position) -> Iterator[tuple[Int, Bool, Int]]:
    """A loop: where each tap lies in a window, whether it shows the map, and where in that."""

    def along(axis: Axis, place: Int) -> Iterator[tuple[Int, Int]]:
        for tap in loop(0, axis.taps):
            padded = place * axis.stride + tap * axis.dilation - axis.padding
            yield tap, resolve(padded, axis.size, form.border)

    planes, rows, cols = job.planes, job.rows, job.cols
    for deep, plane in along(planes, position[0]):
        for down, row in along(rows, position[1]):
            for right, col in along(cols, position[2]):
                tap = (deep * rows.taps + down) * cols.taps + right
                offset = plane * planes.input_stride + row * rows.input_stride
                exists = (plane >= 0) & (row >= 0) & (col >= 0)
                yield tap * form.inputs, exists, offset + col * cols.input_stride


def _vectors(form: Form) -> Iterator[tuple[Integer, int]]:
    """A loop over a tap's channels: where each vector starts, and how much of it is filled."""
    lanes = current().lanes
    whole = form.inputs - form.inputs % lanes
    for start in range(0, whole, lanes) if whole <= 8 * lanes else loop(0, whole, lanes):
        yield start, lanes
    if whole < form.inputs:
        yield whole, form.inputs - whole


def _gather(job: Job, form: Form, input: Pointer, position: _Position, windows: Matrix) -> None:
    """A tap's last vector spills into the next one's place, which is written after it."""
    for start, exists, offset in _taps(job, form, position):
        with either(exists) as (has_data, is_blank):
            with has_data:
                for sample in loop(0, windows.rows):
                    source = input + (sample * job.input_sample_stride + offset)
                    place = windows.start + (sample * form.pitch + start)
                    for channel, count in _vectors(form):
                        (place + channel).store((source + channel).load_first(count))
            with is_blank:
                for sample in loop(0, windows.rows):
                    place = windows.start + (sample * form.pitch + start)
                    for channel, _ in _vectors(form):
                        (place + channel).store(Vector.zeros())


def _scatter(job: Job, form: Form, input: Pointer, position: _Position, windows: Matrix) -> None:
    for start, exists, offset in _taps(job, form, position):
        with when(exists):
            for sample in loop(0, windows.rows):
                target = input + (sample * job.input_sample_stride + offset)
                place = windows.start + (sample * form.pitch + start)
                for channel, count in _vectors(form):
                    sums = (target + channel).load_first(count) + (place + channel).load()
                    (target + channel).store_first(sums, count)
