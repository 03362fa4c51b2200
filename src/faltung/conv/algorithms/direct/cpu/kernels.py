"""Dense layers with a vector across output channels. This is traced: see runtime/cpu/tracing.py.

A thread gathers the windows of a block of pixels into its scratch, with the prologue applied and
the border filled in. It multiplies them by a panel of filters at a time, and finishes each panel's
sums while they are in L1. A 1x1 layer without a prologue multiplies the source where it lies.
"""

from faltung.conv.algorithms.direct.cpu import windows
from faltung.conv.algorithms.direct.cpu.params import FeatureMap, FiltersParams, Form, Params
from faltung.conv.algorithms.direct.cpu.windows import Block, Segment, pixel_of
from faltung.fusion.languages import CPU
from faltung.runtime.cpu import products
from faltung.runtime.cpu.products import Product, Rows
from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, current, loop, minimum, select, share, tasks, when


def direct_fprop(params: Params, form: Form) -> None:
    """Dgrad too."""
    sharing, channels, lanes = params.sharing, params.channels, current().lanes
    scratch = Pointer.of_thread(params.scratch, sharing.scratch_per_thread)
    lines, line_length = params.planes.taps * params.rows.taps, params.cols.taps * channels.inputs
    is_gathered = sharing.slab > 0
    slab = select(is_gathered, sharing.slab, 1)
    vectors = channels.first_vector(channels.panels, lanes)
    blocks = (params.pixels + sharing.block - 1) // sharing.block
    for task in tasks(blocks * channels.groups * sharing.runs):
        run, unit = task % sharing.runs, task // sharing.runs
        first = unit // channels.groups * sharing.block
        block = Block(first, minimum(params.pixels - first, sharing.block), unit % channels.groups)
        gathered = scratch + (sharing.scratch_per_thread - sharing.block * sharing.window_pitch)
        in_place = Pointer.at(params.source.address)
        in_place += first * params.source.pixel_stride + block.group * channels.inputs
        left = Rows(
            Pointer.at(select(is_gathered, gathered.address, in_place.address)),
            select(is_gathered, sharing.window_pitch, params.source.pixel_stride),
        )
        for line in loop(0, lines, slab):
            end = minimum(line + slab, lines)
            with when(is_gathered):
                windows.gather(params, form, block, line, end, left)
            for panel in share(channels.panels, run, sharing.runs):
                start = channels.first_vector(panel, lanes)
                count = channels.first_vector(panel + 1, lanes) - start
                filters = (block.group * vectors + start) * lines + line * count
                output = block.group * channels.outputs + start * lanes
                product = Product(
                    scratch + (panel - channels.panels * run // sharing.runs) * sharing.sum_pitch,
                    left,
                    Pointer.at(params.filters) + filters * line_length * lanes,
                    block.pixels,
                    (end - line) * line_length,
                    count,
                    minimum(line, 1),
                    _written_soon(params, form, block, output),
                )
                products.multiply(params.multiply, product)
                with when(end.equals(lines)):
                    outputs = minimum(channels.outputs - start * lanes, count * lanes)
                    _finish(params, form, block, Rows(product.sums, count * lanes), output, outputs)


def _written_soon(params: Params, form: Form, block: Block, output: Int) -> tuple[Rows, ...]:
    """Only a hint, which is right where the block's pixels are neighbours in the target."""
    tensors = (params.target, params.residual)[: 1 + form.has_residual]
    segment = Segment.at(params, block, block.first)
    return tuple(_rows(params, tensor, segment, output) for tensor in tensors)


def _rows(params: Params, tensor: FeatureMap, segment: Segment, output: Int) -> Rows:
    """Of a feature map in the target's shape."""
    spans = (params.planes.target, params.rows.target, params.cols.target)
    places = (span.first + span.step * at for span, at in zip(spans, segment[1:4], strict=True))
    offset = sum(place * span.stride for place, span in zip(places, spans, strict=True))
    pitch = spans[2].step * spans[2].stride * tensor.pixel_stride
    return Rows(pixel_of(tensor, segment.sample, offset) + output, pitch)


def _finish(params: Params, form: Form, block: Block, sums: Rows, first: Int, outputs: Int) -> None:
    for segment in windows.segments(params, block):
        target = _rows(params, params.target, segment, first)
        residual = _rows(params, params.residual, segment, first)
        for output, count in Vector.cover(outputs):
            bias = Accumulator(Vector.zeros())
            with when(params.bias > 0):
                bias.set((Pointer.at(params.bias) + (first + output)).load_first(count))
            for col in loop(0, segment.cols):
                values = (sums.start + ((segment.offset + col) * sums.pitch + output)).load()
                values += bias.value
                if form.has_residual:
                    values += (residual.start + (col * residual.pitch + output)).load_first(count)
                place = target.start + (col * target.pitch + output)
                place.store_first(form.after.value(CPU, values), count)


def direct_filters(params: FiltersParams, _: None) -> None:
    """A vector that overhangs a group's outputs repeats the last of them."""
    channels, weight, lanes = params.channels, params.weight, current().lanes
    planes, rows, cols = params.planes, params.rows, params.cols
    vectors = channels.first_vector(channels.panels, lanes)
    depth = planes.taps * rows.taps * cols.taps * channels.inputs
    for task in tasks(channels.groups * channels.panels):
        group, panel = task // channels.panels, task % channels.panels
        start, end = (channels.first_vector(panel + step, lanes) * lanes for step in (0, 1))
        packed = Pointer.at(params.filters) + (group * vectors * lanes + start) * depth
        for output in loop(start, end, lanes):
            filter = Pointer.at(weight.data)
            filter += group * weight.group_stride + output * weight.output_stride
            for tap in loop(0, planes.taps * rows.taps * cols.taps):
                line = tap // cols.taps
                offset = line // rows.taps * planes.tap_stride + line % rows.taps * rows.tap_stride
                given = filter + (offset + tap % cols.taps * cols.tap_stride)
                for input in loop(0, channels.inputs):
                    place = (tap * channels.inputs + input) * (end - start) + output - start
                    first = given + input * weight.input_stride
                    values = first.gather(weight.output_stride, channels.outputs - output)
                    (packed + place).store(values)
