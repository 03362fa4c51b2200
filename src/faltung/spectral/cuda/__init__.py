"""Overlap-save on a GPU, by our own transforms in float64, for results up to float32.

    fourier_read ─▶ fourier_rows ─▶ fourier_multiply ─▶ fourier_rows ─▶ fourier_write
     (planes)       (volumes only)     (columns)        (volumes only)     (planes)

A transform spreads the error of a pair's largest value over all its sums. So the last pass rounds
them to a grid just above that error, which makes sums of zeros, of integers and of flat regions
exact. That is enough unless the pair holds a value that is not finite, or one that is not zero and
yet far below its largest. Sums that may then be wrong are counted as doubts, and left as NaN.
"""

import functools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.cuda import nvrtc
from faltung.runtime.cuda.driver import WARP_SIZE
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Call, Launch, Plan
from faltung.runtime.sizes import ceil_div, even_patch, power_of_two
from faltung.spectral.cuda import tiles
from faltung.spectral.cuda.tiles import Cut, Scratch, Side, Tiling

# No sum is further off than this share of ‖w‖₁·max|x| over its pair, as a test shows. Rounding to
# the grid may triple it. A window with a value within `RANGE` of the largest is then right to 6e-6.
ERROR, RANGE = 2**-47, 2**-28
_FOLDER = Path(__file__).parent
# Threads of a block at most, and of a multiprocessor, which sets the registers of each. Of five
# settings, these were the fastest on an H200 for images, and within 5% for volumes and signals.
_STRIDED_THREADS, _CONTIGUOUS_THREADS, _SUMMING_THREADS = (512, 1024), (128, 512), (128, 384)
_MOST_PAIRS_OF_A_BLOCK = 8  # which share one transform of the weights
_BLOCKS_TO_FILL = 16  # a multiprocessor evenly
_REPAIRING_THREADS = 256


class Levels(NamedTuple):
    """How a sum becomes an integer: see `as_level` in scalar.cuh."""

    rounds_to_nearest: bool = False
    divisor: float = 1
    nudge: float = 0
    lowest: float = 0
    highest: float = 0


class Correlation(NamedTuple):
    """Each channel with its own weights. All three arrays are (samples, channels, *axes).

    The weights have one sample. With `sums_samples` they have all, and the target has one.
    """

    axes: tuple[Axis, ...]
    source: Buffer
    weights: Buffer
    target: Buffer
    is_flipped: bool = False
    sums_samples: bool = False
    cval: float = 0.0
    levels: Levels = Levels()

    @property
    def channels(self) -> int:
        return self.source.layout.shape[1]

    @property
    def tiling(self) -> Tiling | None:
        samples = self.source.layout.shape[0]
        return tiles.choose(self.axes, samples, self.sums_samples, self.cval == 0)


class _Array(NamedTuple):
    planes: Side
    rows: Side
    cols: Side
    sample_stride: int
    channel_stride: int
    tiles: int

    @classmethod
    def of(cls, layout: Operand, sides: list[Side]) -> "_Array":
        planes, *others = sides
        rows, cols = [Side()] * (2 - len(others)) + others
        samples, channel_stride = layout.shape[0], layout.strides[1]
        count = samples * math.prod(side.tiles for side in sides)
        return cls(planes, rows, cols, layout.strides[0] * (samples > 1), channel_stride, count)


class _Part(NamedTuple):
    """What scratch holds at one time."""

    first_channel: int
    channels: int
    first_pair: int
    pairs: int


def doubts(device: torch.device) -> Buffer:
    """Where `plan` counts them, and `repair` looks."""
    return Buffer.flat("doubts", 1, torch.int64, device)


def plan(correlation: Correlation, doubts: Buffer, gpu: Gpu) -> Plan:
    return _Planner(correlation, gpu).plan(doubts)


def repair(correlation: Correlation, doubts: Buffer, gpu: Gpu, skips_zeros: bool) -> Launch:
    """Sums the doubted results directly. With `skips_zeros`, a zero weight reads nothing."""
    planner, blocks = _Planner(correlation, gpu), gpu.multiprocessors * 4
    _, source, _, target, *_ = correlation
    program = nvrtc.Program.of(
        _FOLDER / "fourier_repair.cu",
        Source=source.layout.dtype,
        Weight=planner.first_tap.layout.dtype,
        Target=target.layout.dtype,
        Border=Border,
        kThreads=_REPAIRING_THREADS,
        kSumsSamples=correlation.sums_samples,
        kSkipsZeros=skips_zeros,
    )
    params = {"source": planner.source, "weights": planner.weights, "target": planner.target}
    params |= dict(zip(("samples", "channels"), source.layout.shape, strict=False))  # type: ignore[arg-type]
    counts = {"results": math.prod(target.layout.shape), "threads": blocks * _REPAIRING_THREADS}
    pointers = {"source": source, "weights": planner.first_tap, "target": target, "doubts": doubts}
    values = _doubles(correlation.cval)
    return program.launch(
        blocks, _REPAIRING_THREADS, pointers=pointers, params=params | counts, values=values
    )


class _Planner:
    def __init__(self, correlation: Correlation, gpu: Gpu) -> None:
        axes, source, weights, target, is_flipped, sums_samples, *_ = correlation
        tiling = correlation.tiling
        assert tiling is not None
        self._correlation, self._tiling, self._gpu = correlation, tiling, gpu
        self._fold, cuts = tiling.cuts[0].fold, tiling.cuts
        strides = weights.layout.strides[2:]
        last_tap = sum((axis.taps - 1) * stride for axis, stride in zip(axes, strides, strict=True))
        self.first_tap = weights.at(last_tap) if is_flipped else weights
        strides = tuple(-stride if is_flipped else stride for stride in strides)
        of_weights, of_target = (Cut.tiled, Cut.whole) if sums_samples else (Cut.whole, Cut.tiled)
        sides = map(Cut.of_source, cuts, axes, source.layout.strides[2:])
        self.source = _Array.of(source.layout, [*sides])
        self.weights = _Array.of(weights.layout, [*map(of_weights, cuts, strides)])
        self.target = _Array.of(target.layout, [*map(of_target, cuts, target.layout.strides[2:])])
        self._source_scratch = tiling.scratch(self.source.rows, self.source.cols)
        self._weight_scratch = tiling.scratch(self.weights.rows, self.weights.cols)
        used = tiling.scratch(self.target.rows, self.target.cols)
        self._target_scratch = used._replace(cols=self._source_scratch.cols)
        self._ranges_apart = {"channel": tiling.pairs, "pair": 1}
        if sums_samples:
            self._ranges_apart = {"channel": 1, "pair": 0}

    def plan(self, doubts: Buffer) -> Plan:
        correlation, pairs = self._correlation, self._tiling.pairs
        weights, channels, device = correlation.weights, correlation.channels, doubts.layout.device
        count = channels * self._ranges_apart["channel"]
        ranges = Buffer.flat("ranges", count, torch.int64, device)
        real = torch.promote_types(weights.layout.dtype, torch.float32)
        magnitudes = Buffer.flat("magnitudes", channels, real, device)
        steps = Plan([Call(Tensor.zero_, (each,)) for each in (ranges, doubts)])
        steps.append(Call(functools.partial(_magnitudes, real), (weights,), (magnitudes,)))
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
                pointers = {"scratch": scratch, "ranges": ranges, "magnitudes": magnitudes}
                self._backward(
                    steps, part, pointers | {"target": correlation.target, "doubts": doubts}
                )
        return steps

    def _forward(self, steps: Plan, part: _Part, ranges: Buffer | None) -> Buffer:
        """Of the source, or without `ranges` of the weights, along all axes but the last."""
        given, array, shape = self.first_tap, self.weights, self._weight_scratch
        if ranges:
            given, array, shape = self._correlation.source, self.source, self._source_scratch
        points = part.channels * part.pairs * self._tiling.lengths[0] * shape.rows * shape.cols
        scratch = Buffer.flat("spectra", points, torch.complex128, given.layout.device)
        kinds = {"Scalar": given.layout.dtype, "kBorder": array.planes.border}
        pointers = {"array": given, "scratch": scratch, "ranges": ranges}
        values = _doubles(self._correlation.cval if ranges else 0)
        steps.append(self._along_planes("read", kinds, part, array, shape, pointers, values))
        steps += self._along_rows(scratch, shape, part.channels * part.pairs, is_forward=True)
        return scratch

    def _backward(self, steps: Plan, part: _Part, pointers: dict[str, Buffer]) -> None:
        correlation, shape, apart = self._correlation, self._target_scratch, 1
        if correlation.sums_samples:  # The sum is in the place of each channel's first pair.
            part, apart = part._replace(pairs=1), part.pairs
        steps += self._along_rows(
            pointers["scratch"], shape, part.channels * part.pairs, False, apart
        )
        rounds_to_nearest, *levels = correlation.levels
        kinds = {
            "Target": correlation.target.layout.dtype,
            "Magnitude": pointers["magnitudes"].layout.dtype,
            "Border": Border,
            "kRoundsToNearest": rounds_to_nearest,
        }
        values = _doubles(1 / self._tiling.points, ERROR, RANGE, *levels)
        operands = (part, self.target, shape, pointers, values)
        steps.append(self._along_planes("write", kinds, *operands, apart))

    def _along_planes(
        self,
        name: str,
        kinds: dict[str, Any],
        part: _Part,
        array: _Array,
        scratch: Scratch,
        pointers: dict[str, Any],
        values: bytes,
        apart: int = 1,
    ) -> Launch:
        kernel = _Kernel.of(
            name, self._tiling.lengths[0], _STRIDED_THREADS, kFold=self._fold, **kinds
        )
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
        kernel = _Kernel.of("rows", rows, _STRIDED_THREADS, Border=Border, kIsForward=is_forward)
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
        threads = _SUMMING_THREADS if sums_pairs else _CONTIGUOUS_THREADS
        kernel = _Kernel.of("multiply", cols, threads, Border=Border, **kinds)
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


class _Kernel(NamedTuple):
    """One that transforms so many `lines` in each block."""

    program: nvrtc.Program
    lines: int
    threads: int

    @classmethod
    def of(cls, name: str, length: int, limits: tuple[int, int], **constants: Any) -> "_Kernel":
        (most, resident), of_line = limits, length // 8
        whole_warps = WARP_SIZE // math.gcd(WARP_SIZE, of_line)
        lines = min(max(power_of_two(most // of_line + 1) // 2, whole_warps), WARP_SIZE)
        sizes = {
            "kLength": length,
            "kLines": lines,
            "kBlocks": min(resident // (lines * of_line), 8),
        }
        program = nvrtc.Program.of(_FOLDER / f"fourier_{name}.cu", **constants, **sizes)
        shared_bytes = lines * (length + of_line) * torch.complex128.itemsize
        return cls(program._replace(shared_bytes=shared_bytes), lines, lines * of_line)

    def launch(self, blocks: int, **parameters: Any) -> Launch:
        return self.program.launch(blocks, self.threads, **parameters)


def _magnitudes(real: torch.dtype, weights: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weights, 1, (0, *range(2, weights.dim())), dtype=real)


def _doubles(*numbers: float) -> bytes:
    return struct.pack(f"{len(numbers)}d", *numbers)
