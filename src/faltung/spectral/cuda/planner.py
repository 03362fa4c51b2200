"""The launches of a correlation, for as many channels and pairs at a time as scratch holds."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.runtime.borders import Border
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Call, Launch, Plan
from faltung.runtime.sizes import ceil_div, even_patch
from faltung.spectral.cuda import kernels, tiles
from faltung.spectral.cuda.problem import Array, Arrays, Correlation
from faltung.spectral.cuda.tiles import Scratch

# No sum is further off than this share of ‖w‖₁·max|x| over its pair, as a test shows. Rounding to
# the grid may triple it. A window with a value within `RANGE` of the largest is then right to 6e-6.
ERROR, RANGE = 2**-47, 2**-28
_RANGE_IN_16_BITS = 2**-34  # right to 4e-4
FLAT_RANGE = 2**-21  # Within this of the largest, a float32 lies on the grid.
_MOST_PAIRS_OF_A_BLOCK = 8  # which share one transform of the weights
_BLOCKS_TO_FILL = 16  # a multiprocessor evenly


def rejections(device: torch.device) -> Buffer:
    """Where `plan` counts the sums that fail its check, and `repair` looks."""
    return Buffer.flat("rejections", 1, torch.int64, device)


def plan(correlation: Correlation, rejections: Buffer, gpu: Gpu) -> Plan:
    return _Planner(correlation, gpu).plan(rejections)


class _Part(NamedTuple):
    """What scratch holds at one time."""

    first_channel: int
    channels: int
    first_pair: int
    pairs: int


class _Planner:
    def __init__(self, correlation: Correlation, gpu: Gpu) -> None:
        tiling = correlation.tiling
        assert tiling
        self._correlation, self._tiling, self._gpu = correlation, tiling, gpu
        self._arrays, self._fold = Arrays.of(correlation), tiling.cuts[0].fold
        source, weights, target = (tiling.scratch(each.rows, each.cols) for each in self._arrays)
        self._source_scratch, self._weight_scratch = source, weights
        self._target_scratch = target._replace(cols=source.cols)  # It replaces the source.
        self._ranges_apart = {"channel": tiling.pairs, "pair": 1}
        if correlation.sums_samples:
            self._ranges_apart = {"channel": 1, "pair": 0}

    def plan(self, rejections: Buffer) -> Plan:
        correlation, pairs, device = self._correlation, self._tiling.pairs, rejections.layout.device
        weights, channels = correlation.weights, correlation.channels
        count = channels * self._ranges_apart["channel"]
        ranges = Buffer.flat("ranges", count, torch.int64, device)
        real = torch.promote_types(weights.layout.dtype, torch.float32)
        magnitudes = Buffer.flat("magnitudes", channels, real, device)
        steps = Plan([Call(Tensor.zero_, (each,)) for each in (ranges, rejections)])
        steps.append(Call(functools.partial(_magnitudes, real), (weights,), (magnitudes,)))
        to_finish = {
            "ranges": ranges,
            "magnitudes": magnitudes,
            "target": correlation.target,
            "rejections": rejections,
        }
        room = tiles.MOST_POINTS // self._tiling.points
        some_pairs = even_patch(pairs, room)
        some_channels = even_patch(channels, room // some_pairs if some_pairs == pairs else 1)
        for channel in range(0, channels, some_channels):
            whole = _Part(channel, min(some_channels, channels - channel), 0, pairs)
            of_weights = whole if correlation.sums_samples else whole._replace(pairs=1)
            filters = self._forward(steps, of_weights, None)
            for pair in range(0, pairs, some_pairs):
                part = whole._replace(first_pair=pair, pairs=min(some_pairs, pairs - pair))
                scratch = self._forward(steps, part, ranges)
                steps.append(self._multiply(part, scratch, filters))
                self._backward(steps, part, {"scratch": scratch} | to_finish)
        return steps

    def _forward(self, steps: Plan, part: _Part, ranges: Buffer | None) -> Buffer:
        """Of the source, or without `ranges` of the weights, along all axes but the last."""
        correlation = self._correlation
        given, array, shape = correlation.first_tap, self._arrays.weights, self._weight_scratch
        if ranges:
            given, array, shape = correlation.source, self._arrays.source, self._source_scratch
        points = part.channels * part.pairs * self._tiling.lengths[0] * shape.rows * shape.cols
        scratch = Buffer.flat("spectra", points, torch.complex128, given.layout.device)
        kinds = {"Scalar": given.layout.dtype, "kBorder": array.planes.border}
        pointers = {"array": given, "scratch": scratch, "ranges": ranges}
        values = _doubles(correlation.cval if ranges else 0)
        steps.append(self._along_planes("read", kinds, part, array, shape, pointers, values))
        steps += self._along_rows(scratch, shape, part.channels * part.pairs, is_forward=True)
        return scratch

    def _backward(self, steps: Plan, part: _Part, pointers: dict[str, Buffer]) -> None:
        correlation, shape, apart = self._correlation, self._target_scratch, 1
        if correlation.sums_samples:  # The sum is in the place of each channel's first pair.
            part, apart = part._replace(pairs=1), part.pairs
        pairs = part.channels * part.pairs
        steps += self._along_rows(pointers["scratch"], shape, pairs, is_forward=False, apart=apart)
        rounds_to_nearest, *levels = correlation.levels
        kinds = {
            "Target": correlation.target.layout.dtype,
            "Magnitude": pointers["magnitudes"].layout.dtype,
            "Border": Border,
            "kRoundsToNearest": rounds_to_nearest,
        }
        is_short = correlation.target.layout.dtype in (torch.float16, torch.bfloat16)
        usual = _RANGE_IN_16_BITS if is_short else RANGE
        ranges = usual, FLAT_RANGE if correlation.keeps_flat else usual
        values = _doubles(1 / self._tiling.points, ERROR, *ranges, *levels)
        operands = (part, self._arrays.target, shape, pointers, values)
        steps.append(self._along_planes("write", kinds, *operands, apart))

    def _along_planes(
        self,
        name: str,
        kinds: dict[str, Any],
        part: _Part,
        array: Array,
        scratch: Scratch,
        pointers: dict[str, Any],
        values: bytes,
        apart: int = 1,
    ) -> Launch:
        planes = self._tiling.lengths[0]
        kernel = kernels.Transform.of(name, planes, kernels.STRIDED, kFold=self._fold, **kinds)
        blocks = ceil_div(scratch.used_rows * scratch.used_cols, kernel.lines)
        params = {
            "array": array,
            "part": {k: v for k, v in part._asdict().items() if k != "channels"},
            "scratch": scratch,
            "ranges": self._ranges_apart,
            "blocks_of_pair": blocks,
            "pairs_apart": apart,
        }
        count = part.channels * part.pairs * blocks
        return kernel.launch(count, pointers=pointers, params=params, values=values)

    def _along_rows(
        self, scratch: Buffer, shape: Scratch, pairs: int, is_forward: bool, apart: int = 1
    ) -> list[Launch]:
        planes, rows, _ = self._tiling.lengths
        if rows == 1:
            return []
        kinds = {"Border": Border, "kIsForward": is_forward}
        kernel = kernels.Transform.of("rows", rows, kernels.STRIDED, **kinds)
        blocks = ceil_div(planes * shape.used_cols, kernel.lines)
        params = {
            "scratch": shape,
            "planes": planes,
            "blocks_of_pair": blocks,
            "pairs_apart": apart,
        }
        return [kernel.launch(pairs * blocks, pointers={"scratch": scratch}, params=params)]

    def _multiply(self, part: _Part, source: Buffer, weights: Buffer) -> Launch:
        (planes, rows, cols), sums_pairs = self._tiling.lengths, self._correlation.sums_samples
        kinds = {"kSumsPairs": sums_pairs, "kFoldedPlanes": planes if self._fold else 0}
        threads = kernels.SUMMING if sums_pairs else kernels.CONTIGUOUS
        kernel = kernels.Transform.of("multiply", cols, threads, Border=Border, **kinds)
        blocks = ceil_div(planes * rows, kernel.lines)
        spare = part.channels * part.pairs * blocks // (_BLOCKS_TO_FILL * self._gpu.multiprocessors)
        most = part.pairs if sums_pairs else min(max(spare, 1), _MOST_PAIRS_OF_A_BLOCK)
        groups = ceil_div(part.pairs, each := even_patch(part.pairs, most))
        params = {
            "lines": planes * rows,
            "source_cols": self._source_scratch.cols,
            "weight_cols": self._weight_scratch.cols,
            "target_cols": self._target_scratch.used_cols,
            "pairs": part.pairs,
            "pairs_of_block": each,
            "blocks_of_line": groups,
            "blocks_of_pair": blocks,
        }
        pointers = {"source": source, "weights": weights}
        return kernel.launch(part.channels * groups * blocks, pointers=pointers, params=params)


def _magnitudes(real: torch.dtype, weights: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weights, 1, (0, *range(2, weights.dim())), dtype=real)


def _doubles(*numbers: float) -> bytes:
    return struct.pack(f"{len(numbers)}d", *numbers)
