"""The host side of epilogue.cuh, and of the kernels that merge its statistics."""

import math
from typing import NamedTuple

import torch

from faltung.conv.algorithms.direct.correlation import Correlation, Span
from faltung.conv.algorithms.direct.cuda import model, operands
from faltung.conv.algorithms.direct.cuda.operands import FOLDER, Stage, Tensor
from faltung.conv.algorithms.direct.cuda.walk import Walk
from faltung.fusion.stages import Epilogue, Prologue, Statistics
from faltung.runtime.cuda.driver import WARP_SIZE
from faltung.runtime.cuda.nvrtc import Program
from faltung.runtime.cuda.wgmma import CHUNK_BYTES
from faltung.runtime.layout import Shape
from faltung.runtime.plan import Buffer, Launch
from faltung.runtime.sizes import ceil_div

_WARPS, _MOMENT_FLOATS = 4, 4  # of a warpgroup, and as in moments.cuh
# A sector that two tiles write at different times costs as much as moving so many bytes.
_SPLIT_SECTOR_BYTES = 280
_NAMES = {"other": "residual", "shift": "bias"}  # that a plan has for the terms of `as_prologue`
_CHANNEL_THREADS, _PIXEL_THREADS = 128, 256  # as in the two kernels


def as_prologue(epilogue: Epilogue, dims: int) -> Prologue:
    """Up to its slope, an epilogue is a case of the same formula."""
    bias = epilogue.bias
    if bias and len(bias.shape) == 1:
        bias = bias._replace(shape=(*bias.shape, *[1] * dims), strides=(*bias.strides, *[1] * dims))
    terms = {"scale": epilogue.scale, "other": epilogue.residual, "shift": bias}
    return Prologue(**terms, activation=epilogue.activation)


class Target(NamedTuple):
    result: Tensor
    epilogue: Stage
    slope_input: Tensor
    slope: Stage
    spans: tuple[Span, ...]
    shape: Shape
    statistics: Statistics | None
    moments: tuple[Buffer, ...]

    @classmethod
    def of(cls, correlation: Correlation, longest_run: int) -> "Target":
        problem, spans = correlation.problem, tuple(line.target for line in correlation.lines)
        (result, *moments), shape = problem.results, problem.result.shape
        run, epilogue = operands.run_along(spans[2], longest_run), problem.epilogue
        first = operands.as_buffers(as_prologue(epilogue, problem.geometry.dims), "", **_NAMES)
        input, slope = None, Prologue()
        if epilogue.slope:
            input = Buffer("slope_input", epilogue.slope.input)
            slope = operands.as_buffers(epilogue.slope.prologue, "slope_prologue_")
        return cls(
            Tensor.of(result, shape, run),
            Stage.of(first, shape, run),
            Tensor.of(input, shape, run),
            Stage.of(slope, shape, run, is_slope=input is not None),
            spans,
            shape,
            epilogue.statistics,
            tuple(moments),
        )

    @property
    def adjacent(self) -> int:
        """The pixels that are stored together."""
        return 1 if self.result.access.is_last else self.result.access.pack

    @property
    def has_slope(self) -> bool:
        return self.slope_input.access.is_given

    @property
    def tabled(self) -> int:
        return self.epilogue.tabled + self.slope.tabled

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    def run(self, outputs: int) -> int:
        """The adjacent channels that a thread has of a slice of `outputs`."""
        return math.gcd(outputs // 4, CHUNK_BYTES // self.result.access.Scalar.itemsize)

    def registers(self, outputs: int, products: int) -> int:
        """Of what each thread loads and gathers."""
        size = (self.adjacent, self.run(outputs))
        each = sum(
            part.registers(*size) for part in (self.epilogue, self.slope_input.access, self.slope)
        )
        sums = (self.statistics is Statistics.CHANNELS) * outputs // 4 * (3 - self.has_slope)
        addresses = 0 if self.result.access.is_last else outputs // 2
        return each * products * outputs // 2 // math.prod(size) + sums + addresses

    @property
    def instructions(self) -> float:
        """For each value."""
        stages = self.epilogue.instructions + self.slope.instructions + 2 * self.has_slope
        return 0.5 + 8 / self.result.access.pack + stages + 4 * (self.statistics is not None)

    @property
    def bytes(self) -> int:
        """That are read and written for each value."""
        accesses = (self.result.access, self.slope_input.access, *self.epilogue.given)
        return sum(each.Scalar.itemsize for each in accesses if each.by_pixel and each.by_channel)

    @property
    def waste(self) -> float:
        """Of L1's cycles, by narrow accesses."""
        return max(8 / (self.result.access.pack * self.result.access.Scalar.itemsize), 1)

    def moved_bytes(self, cols: int) -> float:
        """To and from memory for each value, in tiles of so many columns."""
        access, row = self.result.access, self.spans[2].size
        splits_sectors = math.gcd(cols, row) * access.Scalar.itemsize % model.SECTOR_BYTES != 0
        return self.bytes + _SPLIT_SECTOR_BYTES / cols * (splits_sectors and not access.is_last)

    def constants(self, outputs: int) -> dict[str, object]:
        return {
            "TargetAccess": self.result.access,
            "EpilogueStage": self.epilogue.accesses,
            "SlopeInput": self.slope_input.access,
            "SlopeStage": self.slope.accesses,
            "kTargetChannels": self.shape[1],
            "kOutputs": outputs,
            "kRun": self.run(outputs),
            "kAdjacent": self.adjacent,
            "kHasSlope": self.has_slope,
            "kGathersChannels": self.statistics is Statistics.CHANNELS,
            "kGathersPixels": self.statistics is Statistics.PIXELS,
        }

    def launched(self, outputs: int, walk: Walk) -> tuple[dict[str, object], list[Launch]]:
        """The kernel's argument, and the launches that must follow it."""
        places, after = _WARPS * (walk.shares + self.shape[0]), []
        of_channels: Buffer | None = None
        of_pixels: tuple[Buffer | None, ...] = (None, None)
        if self.statistics is Statistics.CHANNELS:
            of_channels = self._scratch(self.shape[1] * places * _MOMENT_FLOATS)
            after.append(self._merge_channels(of_channels, places, walk))
        elif self.statistics and outputs >= self.shape[1]:
            of_pixels = self.moments
        elif self.statistics:
            size = ceil_div(self.shape[1], outputs) * self.shape[0] * self.pixels
            of_pixels = parts = (self._scratch(size), self._scratch(size))
            after.append(self._merge_pixels(parts, outputs))
        argument: dict[str, object] = {
            "map": self.result.map,
            "epilogue": self.epilogue.maps,
            "slope_input": self.slope_input.map,
            "slope": self.slope.maps,
            "grid": operands.grid(self.spans),
            "of_channels": of_channels,
            "places": places,
            "first_of_pixels": of_pixels[0],
            "second_of_pixels": of_pixels[1],
            "samples": self.shape[0],
            "pixels": self.pixels,
        }
        return argument, after

    def _scratch(self, floats: int) -> Buffer:
        return Buffer.flat(
            "partial statistics", floats, torch.float32, self.moments[0].layout.device
        )

    def _merge_channels(self, parts: Buffer, places: int, walk: Walk) -> Launch:
        samples, channels = self.shape[:2]
        constants = {"kHasSlope": self.has_slope, "kMarch": 0, "kRows": 1, "kCols": 1}
        return Program.of(FOLDER / "direct_channel_statistics.cu", **constants).launch(
            ceil_div(samples * channels * WARP_SIZE, _CHANNEL_THREADS),
            _CHANNEL_THREADS,
            operands={"parts": parts, "first": self.moments[0], "second": self.moments[1]},
            params={"walk": walk, "samples": samples, "channels": channels, "places": places},
        )

    def _merge_pixels(self, parts: tuple[Buffer, Buffer], outputs: int) -> Launch:
        pixels = self.shape[0] * self.pixels
        names = ("first_parts", "second_parts", "first", "second")
        constants = {
            "kHasSlope": self.has_slope,
            "kTargetChannels": self.shape[1],
            "kOutputs": outputs,
        }
        return Program.of(FOLDER / "direct_pixel_statistics.cu", **constants).launch(
            ceil_div(pixels, _PIXEL_THREADS),
            _PIXEL_THREADS,
            operands=dict(zip(names, (*parts, *self.moments), strict=True)),
            params={"pixels": pixels},
        )
