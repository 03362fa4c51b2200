"""A 3x3 convolution of stride 1 as Winograd's kernels see it, on either device.

Fprop and dgrad are both a correlation of a source with filters. For dgrad the weight is flipped,
and has its two channel axes swapped.

F(4x4, 3x3) cuts the target into tiles of 4x4, each under a patch of 6x6 of the source:

    tile = Aᵀ [ Σ over channels (G filter Gᵀ) ⊙ (Bᵀ patch B) ] A

That is a matrix product for each of the 36 elements, and a quarter of the multiplications.
Each tile must then pass the checks of error_model.py.

A volume is taken plane by plane. The planes under a filter then count as further input channels.
"""

import math
from typing import NamedTuple

import torch

from faltung.conv.feature_maps import FeatureMap, View
from faltung.conv.problem import Pass, Problem
from faltung.fusion.activations import Activation
from faltung.runtime.borders import Border
from faltung.runtime.plan import Buffer
from faltung.runtime.sizes import ceil_div

TILE, PATCH, ELEMENTS = 4, 6, 36
# The transforms evaluate polynomials at 0, ±INNER, ±OUTER and infinity. These have half the error
# of the usual 1 and 2, at the same cost.
INNER, OUTER = 5 / 8, 3 / 2


class Filters(NamedTuple):
    """Strides count elements from the first tap, and are negative along flipped axes."""

    outputs: int
    inputs: int
    output_stride: int
    input_stride: int
    row_stride: int
    col_stride: int

    @property
    def first_tap(self) -> int:
        """How far it lies from the weight's address."""
        return -2 * min(self.row_stride + self.col_stride, 0)


class Planes(NamedTuple):
    """Those of a volume's filter."""

    taps: int = 1
    tap_stride: int = 0
    front: int = 0  # the padding before the source


class Tiles(NamedTuple):
    """They are numbered along columns, then rows, planes and samples."""

    total: int
    rows: int
    cols: int
    top: int  # the padding before the source, which may be negative
    left: int


class Buffers(NamedTuple):
    source: Buffer
    weight: Buffer  # at the first tap
    bias: Buffer | None
    residual: Buffer | None
    target: Buffer


class Correlation(NamedTuple):
    buffers: Buffers
    source: FeatureMap
    target: FeatureMap
    residual: FeatureMap | None
    filters: Filters
    planes: Planes
    tiles: Tiles
    channels_last: bool  # of the target
    border: Border
    activation: Activation

    @classmethod
    def of(cls, problem: Problem, first: int, outputs: int) -> "Correlation":
        """For a slice of the target's channels, which starts at a multiple of 16 bytes."""
        geometry, (source, weight, target) = problem.geometry, problem.buffers
        (bias, residual), channels_last = problem.addends, target.layout.is_channels_last
        target, bias = target.narrow(1, first, outputs), bias and bias.narrow(0, first, outputs)
        residual = residual and residual.narrow(1, first, outputs)
        outer, inner, *across, rows, cols = weight.layout.strides
        strides, (*front, top, left) = (outer, inner, rows, cols), geometry.before
        planes = Planes(*geometry.filter_size[:-2], *across, *front)
        last_plane = 0
        if problem.pass_ == Pass.DGRAD:
            strides, top, left = (inner, outer, -rows, -cols), 2 - top, 2 - left
            last_plane = (planes.taps - 1) * planes.tap_stride
            planes = Planes(planes.taps, -planes.tap_stride, planes.taps - 1 - planes.front)
        filters = Filters(outputs, source.layout.shape[1], *strides)
        weight = weight.at(first * filters.output_stride + filters.first_tap + last_plane)
        samples, _, *size = target.layout.shape
        images = samples * math.prod(size[:-2])
        tile_rows, tile_cols = (ceil_div(length, TILE) for length in size[-2:])
        return cls(
            Buffers(source, weight, bias, residual, target),
            FeatureMap.of(source.layout, geometry, source.layout.is_channels_last),
            FeatureMap.of(target.layout, geometry, channels_last),
            FeatureMap.of(residual.layout, geometry, channels_last) if residual else None,
            filters,
            planes,
            Tiles(images * tile_rows * tile_cols, tile_rows, tile_cols, top, left),
            channels_last,
            geometry.border,
            problem.epilogue.activation,
        )

    @property
    def views(self) -> tuple[View, View, View]:
        return self.source.view, self.target.view, self.residual.view if self.residual else View()

    @property
    def depth(self) -> int:
        """The inputs, in all planes of the filter."""
        return self.planes.taps * self.filters.inputs

    @property
    def bias_stride(self) -> int:
        return self.buffers.bias.layout.strides[0] if self.buffers.bias else 0

    @property
    def failing_share(self) -> float:
        """Roughly, of the tiles: those that fail their checks on ordinary data.

        A filter on few inputs is seldom trusted, and nor is a tile with a core in the padding.
        """
        tiles, source, target = self.tiles, self.source.view, self.target.view
        axes = (
            (tiles.rows, tiles.top, source.rows, target.rows),
            (tiles.cols, tiles.left, source.cols, target.cols),
        )
        edges = sum(
            ((before > 2) + ((length - 1) // 2 * 2 + 1 - before >= size)) / count
            for count, before, size, length in axes
        )
        return min(edges * (self.border == Border.CONSTANT) + (4 / self.filters.inputs) ** 3, 1)

    def scratch(self, name: str, floats: int) -> Buffer:
        return Buffer.flat(name, floats, torch.float32, self.buffers.source.layout.device)
