"""Winograd convolution with a vector across channels. This is traced: see runtime/cpu/tracing.py.

A thread transforms a block of patches into its scratch. Then, a panel of outputs at a time, it
multiplies them and transforms the sums into the target. Only the filters come from further away
than its own cache. A tile that fails its checks is then summed again, directly.
"""

import functools
import math
from itertools import chain
from typing import NamedTuple

from faltung.conv.algorithms.winograd.correlation import ELEMENTS, PATCH, TILE
from faltung.conv.algorithms.winograd.cpu import direct, transforms
from faltung.conv.algorithms.winograd.cpu.checks import Levels, Limits, load_all, store_all
from faltung.conv.algorithms.winograd.cpu.filters import limits_of
from faltung.conv.algorithms.winograd.cpu.params import (
    FIRST_TAP_SLAB,
    SLABS,
    SUMMARY_SLAB,
    Form,
    Params,
)
from faltung.conv.feature_maps import View
from faltung.fusion.languages import CPU
from faltung.runtime.cpu import tracing
from faltung.runtime.cpu.borders import resolve
from faltung.runtime.cpu.products import Product, Rows, multiply
from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector
from faltung.runtime.cpu.tracing import (
    Int,
    Integer,
    current,
    either,
    loop,
    maximum,
    minimum,
    select,
    when,
)


class _Panel(NamedTuple):
    first_output: Int
    slabs: Pointer
    limits: Pointer  # [field][output]


class _Channels(NamedTuple):
    """A vector's worth of the channels of one plane."""

    start: Pointer
    view: View
    left: Integer  # from the first of them to the last of the tensor
    lie_apart: bool

    @classmethod
    def of(
        cls, params: Params, form: Form, name: str, sample: Int, plane: Int, first: Int
    ) -> "_Channels":
        address, view = getattr(params.addresses, name), getattr(params, name)
        start = Pointer.at(address) + (sample * view.sample_stride + first * view.channel_stride)
        start += plane * view.plane_stride
        return cls(start, view, view.channels - first, getattr(form, f"{name}_lies_apart"))

    def load(self, row: Int, col: Int) -> Vector:
        if self.lie_apart:
            return self._at(row, col).gather(self.view.channel_stride, self.left)
        return self._at(row, col).load_first(self.left)

    def load_whole(self, row: Int, col: Int) -> Vector:
        return self._replace(left=current().lanes).load(row, col)

    def load_padded(self, row: Int, col: Int) -> Vector:
        """Zeros where either is negative."""
        return self.load(maximum(row, 0), maximum(col, 0)).only_if((row >= 0) & (col >= 0))

    def store(self, row: Int, col: Int, values: Vector) -> None:
        if self.lie_apart:
            self._at(row, col).scatter(values, self.view.channel_stride, self.left)
        else:
            self._at(row, col).store_first(values, self.left)

    def _at(self, row: Int, col: Int) -> Pointer:
        return self.start + (row * self.view.row_stride + col * self.view.col_stride)


def winograd(params: Params, form: Form) -> None:
    sharing, lanes = params.sharing, current().lanes
    width = form.vectors * lanes
    patches = Pointer.of_thread(params.addresses.scratch, sharing.scratch_per_thread)
    sums = patches + ELEMENTS * sharing.patch_pitch
    limits = sums + ELEMENTS * sharing.sum_pitch
    levels = limits + len(Limits._fields) * width  # [tile][peak, quiet]
    panels = (params.target.channels + width - 1) // width
    blocks = (params.tiles.total + sharing.block - 1) // sharing.block
    for task in tracing.tasks(blocks * sharing.runs):
        first = task // sharing.runs * sharing.block
        tiles = minimum(params.tiles.total - first, sharing.block)
        for tile in loop(0, tiles):
            patch = patches + tile * sharing.tile_pitch
            _transform_patch(params, form, first + tile, patch, levels + 2 * tile)
        for number in tracing.share(panels, task % sharing.runs, sharing.runs):
            slabs = Pointer.at(params.addresses.filters) + number * SLABS * params.filter_pitch
            for element in loop(0, ELEMENTS):
                product = Product(
                    sums + element * sharing.sum_pitch,
                    Rows(patches + element * sharing.patch_pitch, sharing.tile_pitch),
                    slabs + element * params.filter_pitch,
                    tiles,
                    params.planes.taps * params.source.channels,
                    form.vectors,
                )
                multiply(params.addresses.multiply, product)
            for within in loop(0, width, lanes):
                summaries = slabs + (SUMMARY_SLAB * params.filter_pitch + within)
                of_filters = limits_of(summaries, params.source.channels, params.planes.taps, width)
                store_all(of_filters, limits + within, width)
            panel = _Panel(number * width, slabs, limits)
            for tile in loop(0, tiles):
                of_tile = sums + tile * width
                _finish_tile(params, form, first + tile, panel, of_tile, levels + 2 * tile)


def _corner(params: Params, tile: Int) -> tuple[Int, ...]:
    """The sample, the plane, and the first row and column in the target."""
    planes, rows, cols = params.target.planes, params.tiles.rows, params.tiles.cols
    line = tile // cols
    image = line // rows
    return image // planes, image % planes, line % rows * TILE, tile % cols * TILE


def _transform_patch(
    params: Params, form: Form, tile: Int, patches: Pointer, noted: Pointer
) -> None:
    sample, plane, top, left = _corner(params, tile)
    view, tiles, levels, lanes = params.source, params.tiles, Levels(), current().lanes
    rows = [resolve(top - tiles.top + step, view.rows, form.border) for step in range(PATCH)]
    cols = [resolve(left - tiles.left + step, view.cols, form.border) for step in range(PATCH)]
    for tap in loop(0, params.planes.taps):
        shown = resolve(plane - params.planes.front + tap, view.planes, form.border)
        seen = [select(shown < 0, -1, row) for row in rows]
        is_inside = functools.reduce(minimum, [*seen, *cols]) >= 0
        for first in loop(0, view.channels, lanes):
            source = _Channels.of(params, form, "source", sample, maximum(shown, 0), first)
            place = patches + (tap * view.channels + first)
            loads = (source.load_whole, source.load_padded)
            with either(is_inside & (source.left >= lanes)) as branches:
                for branch, load in zip(branches, loads, strict=True):
                    with branch:
                        patch = (
                            [levels.note(y, x, load(row, col)) for y, row in enumerate(seen)]
                            for x, col in enumerate(cols)
                        )
                        elements = transforms.along_both(transforms.of_patch, patch)
                        store_all(chain.from_iterable(elements), place, params.sharing.patch_pitch)
    halves = (top + TILE // 2 < params.target.rows, left + TILE // 2 < params.target.cols)
    for index, level in enumerate(levels.peak_and_quiet(*halves)):
        (noted + index).store_one(level)


class _Tile:
    """One tile of the target, for a vector of outputs."""

    def __init__(self, params: Params, form: Form, corner: tuple[Int, ...], output: Int) -> None:
        self.params, self.form, (sample, plane, self.top, self.left) = params, form, corner
        self.target = _Channels.of(params, form, "target", sample, plane, output)
        self.residual = _Channels.of(params, form, "residual", sample, plane, output)
        if form.has_bias:
            start = Pointer.at(params.addresses.bias) + output * params.bias_stride
            self.bias = start.gather(params.bias_stride, self.target.left)
        self.smallest = Accumulator(Vector.full(math.inf))  # magnitude of a sum

    def finish(self, down: Integer, right: Integer, sums: Vector) -> None:
        row, col, view = self.top + down, self.left + right, self.params.target
        with when((row < view.rows) & (col < view.cols)):
            self.smallest.set(abs(sums).minimum(self.smallest.value))
            if self.form.has_bias:
                sums += self.bias
            if self.form.has_residual:
                sums += self.residual.load(row, col)
            self.target.store(row, col, self.form.activation.value(CPU, sums))


def _finish_tile(
    params: Params, form: Form, number: Int, panel: _Panel, sums: Pointer, levels: Pointer
) -> None:
    corner, lanes, pitch = _corner(params, number), current().lanes, params.sharing.sum_pitch
    width = form.vectors * lanes
    for within in loop(0, minimum(params.target.channels - panel.first_output, width), lanes):
        tile, elements = _Tile(params, form, corner, panel.first_output + within), sums + within
        cols = (
            [(elements + (row * PATCH + col) * pitch).load() for row in range(PATCH)]
            for col in range(PATCH)
        )
        for down, line in enumerate(transforms.along_both(transforms.of_sums, cols)):
            for right, values in enumerate(line):
                tile.finish(down, right, values)

        limits = load_all(Limits, panel.limits + within, width)
        peak, quiet = levels.load_one(), (levels + 1).load_one()
        with when(limits.hold(peak, quiet, tile.smallest.value).fails_anywhere()):
            taps = panel.slabs + (FIRST_TAP_SLAB * params.filter_pitch + within)
            direct.sum_tile(params, form, corner, taps, elements)
            for place in loop(0, TILE * TILE):
                tile.finish(place // TILE, place % TILE, (elements + place * pitch).load())
