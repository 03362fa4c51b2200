"""Winograd convolution with a vector across channels. This is traced: see runtime/tracing.py.

A thread transforms a block of patches into its scratch. Then, a panel of outputs at a time, it
multiplies them and transforms the sums into the target. Only the filters come from further away
than its own cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from faltung.conv.correlation import ELEMENTS, PATCH, TILE
from faltung.conv.cpu.activation import activate
from faltung.conv.cpu.winograd import transforms
from faltung.conv.cpu.winograd.job import FiltersJob, Form, Job, Registers
from faltung.conv.cpu.winograd.products import Product, multiply
from faltung.conv.stencil import View
from faltung.runtime.simd import Pointer, Vector
from faltung.runtime.traced_borders import resolve
from faltung.runtime.tracing import (
    Int,
    Integer,
    current,
    loop,
    maximum,
    minimum,
    share,
    take_thread_number,
    tasks,
    when,
)

FILTER_TASK = 64  # inputs


class _Channels(NamedTuple):
    """A vector's worth of the channels of one sample."""

    start: Pointer
    view: View
    left: Int  # from the first of them to the last of the map
    lie_apart: bool

    @classmethod
    def of(cls, address: int, view: View, sample: Int, first: Int, lie_apart: bool) -> "_Channels":
        start = Pointer.at(address) + (sample * view.sample_stride + first * view.channel_stride)
        return cls(start, view, view.channels - first, lie_apart)

    def load(self, row: Int, col: Int) -> Vector:
        if self.lie_apart:
            return self._at(row, col).gather(self.view.channel_stride, self.left)
        return self._at(row, col).load_first(self.left)

    def store(self, row: Int, col: Int, values: Vector) -> None:
        if self.lie_apart:
            self._at(row, col).scatter(values, self.view.channel_stride, self.left)
        else:
            self._at(row, col).store_first(values, self.left)

    def _at(self, row: Int, col: Int) -> Pointer:
        return self.start + (row * self.view.row_stride + col * self.view.col_stride)


def winograd(job: Job, form: Form) -> None:
    sharing, width = job.sharing, form.registers.vectors * current().lanes
    per_thread = ELEMENTS * (sharing.patch_pitch + sharing.sum_pitch)
    patches = Pointer.at(job.addresses.scratch) + take_thread_number() * per_thread
    sums = patches + ELEMENTS * sharing.patch_pitch
    panels = (job.target.channels + width - 1) // width
    blocks = (job.tiles.total + sharing.block - 1) // sharing.block
    for task in tasks(blocks * sharing.runs):
        first = task // sharing.runs * sharing.block
        tiles = minimum(job.tiles.total - first, sharing.block)
        for tile in loop(0, tiles):
            _transform_patch(job, form, first + tile, patches + tile * current().lanes)
        for panel in share(panels, task % sharing.runs, sharing.runs):
            filters = Pointer.at(job.addresses.filters) + panel * ELEMENTS * job.filter_pitch
            for element in loop(0, ELEMENTS):
                product = Product(
                    sums + element * sharing.sum_pitch,
                    patches + element * sharing.patch_pitch,
                    filters + element * job.filter_pitch,
                    job.source.channels,
                    sharing.block,
                )
                multiply(product, tiles, form.registers)
            for tile in loop(0, tiles):
                _finish_tile(job, form, first + tile, panel * width, sums + tile * width)


def winograd_filters(job: FiltersJob, registers: Registers) -> None:
    """A panel that overhangs the outputs repeats the last of them."""
    filters, lanes = job.filters, current().lanes
    width = registers.vectors * lanes
    parts = (filters.inputs + FILTER_TASK - 1) // FILTER_TASK
    for task in tasks((filters.outputs + width - 1) // width * parts):
        panel, first = task // parts, task % parts * FILTER_TASK
        for input in loop(first, minimum(first + FILTER_TASK, filters.inputs)):
            for within in loop(0, width, lanes):
                output = minimum(panel * width + within, filters.outputs - 1)
                taps = Pointer.at(job.weight) + input * filters.input_stride
                taps += output * filters.output_stride
                cols = [
                    [
                        (taps + (row * filters.row_stride + col * filters.col_stride)).gather(
                            filters.output_stride, filters.outputs - output
                        )
                        for row in range(3)
                    ]
                    for col in range(3)
                ]
                place = Pointer.at(job.transformed) + panel * ELEMENTS * job.pitch
                rows = transforms.along_both(transforms.of_filter, cols)
                _store_elements(rows, place + (input * width + within), job.pitch)


def _corner(job: Job, tile: Int) -> tuple[Int, Int, Int]:
    """The sample, and the first row and column in the target."""
    line = tile // job.tiles.cols
    return line // job.tiles.rows, line % job.tiles.rows * TILE, tile % job.tiles.cols * TILE


def _transform_patch(job: Job, form: Form, tile: Int, patches: Pointer) -> None:
    sample, top, left = _corner(job, tile)
    view, tiles = job.source, job.tiles
    rows = [resolve(top - tiles.top + step, view.rows, form.border) for step in range(PATCH)]
    cols = [resolve(left - tiles.left + step, view.cols, form.border) for step in range(PATCH)]
    for first in loop(0, view.channels, current().lanes):
        source = _Channels.of(job.addresses.source, view, sample, first, form.source_lies_apart)
        patch = (
            [
                source.load(maximum(row, 0), maximum(col, 0)).only_if((row >= 0) & (col >= 0))
                for row in rows
            ]
            for col in cols
        )
        transformed = transforms.along_both(transforms.of_patch, patch)
        _store_elements(transformed, patches + first * job.sharing.block, job.sharing.patch_pitch)


def _store_elements(rows: Iterator[transforms.Line], place: Pointer, pitch: Integer) -> None:
    for row in rows:
        for values in row:
            place.store(values)
            place += pitch


def _finish_tile(job: Job, form: Form, tile: Int, first_output: Int, sums: Pointer) -> None:
    (sample, top, left), lanes = _corner(job, tile), current().lanes
    addresses, pitch = job.addresses, job.sharing.sum_pitch
    outputs = minimum(job.target.channels - first_output, form.registers.vectors * lanes)
    for within in loop(0, outputs, lanes):
        where = (sample, first_output + within)
        target = _Channels.of(addresses.target, job.target, *where, form.target_lies_apart)
        residual = _Channels.of(addresses.residual, job.residual, *where, form.residual_lies_apart)
        if form.has_bias:
            start = Pointer.at(addresses.bias) + (first_output + within) * job.bias_stride
            bias = start.gather(job.bias_stride, target.left)
        cols = (
            [(sums + within + (row * PATCH + col) * pitch).load() for row in range(PATCH)]
            for col in range(PATCH)
        )
        for down, line in enumerate(transforms.along_both(transforms.of_sums, cols)):
            for right, values in enumerate(line):
                row, col = top + down, left + right
                with when((row < job.target.rows) & (col < job.target.cols)):
                    if form.has_bias:
                        values += bias
                    if form.has_residual:
                        values += residual.load(row, col)
                    target.store(row, col, activate(values, form.activation))
