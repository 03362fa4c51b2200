"""The host side of operands.cuh and stages.cuh: how kernels address their tensors."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faltung.conv.algorithms.direct.correlation import Span, is_evenly_spaced, pixel_stride
from faltung.fusion import stages
from faltung.fusion.activations import Activation
from faltung.fusion.languages import QUICK_CUDA
from faltung.fusion.stages import Prologue
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.plan import Buffer

FOLDER = Path(__file__).parent
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TERMS = ("mean", "scale", "pixel_scale", "other", "other_mean", "other_scale", "shift", "gate")


class Access(NamedTuple):
    """What a kernel knows of a tensor at compile time."""

    Scalar: torch.dtype = torch.float32
    is_given: bool = False
    by_channel: bool = False
    by_pixel: bool = False
    is_last: bool = False
    pack: int = 1

    def registers(self, pixels: int, channels: int) -> int:
        """Of a fragment."""
        channels = channels if self.by_channel else 1
        pack = min(self.pack, channels if self.is_last else pixels)
        return self.by_pixel * pixels * channels // pack * max(pack * self.Scalar.itemsize // 4, 1)


class Map(NamedTuple):
    """And what it is told at launch. Strides count bytes."""

    data: Buffer | None = None
    sample_stride: int = 0
    channel_stride: int = 0
    pixel_stride: int = 0


class Tensor(NamedTuple):
    access: Access = Access()
    map: Map = Map()

    @classmethod
    def of(cls, buffer: Buffer | None, shape: Shape, run: int, is_term: bool = False) -> "Tensor":
        """`buffer` broadcasts to `shape`, and fragments begin at multiples of `run` pixels."""
        if buffer is None:
            return cls()
        operand = buffer.layout.broadcast(shape)
        sample, channel, pixel = *operand.strides[:2], pixel_stride(operand)
        by_channel, by_pixel = (not is_term or stride != 0 for stride in (channel, pixel))
        is_last = by_channel and (channel == 1 or (shape[1] == 1 and pixel != 1))
        pack = operand.pack(sample, *((pixel, shape[1]) if is_last else (channel, run)))
        access = Access(operand.dtype, True, by_channel, by_pixel, is_last, pack)
        if not by_pixel:
            access = Access(operand.dtype, True)
        size = operand.dtype.itemsize
        return cls(access, Map(buffer, sample * size, channel * size, pixel * size))


def _is_evenly_spaced(operand: Operand) -> bool:
    is_near = pixel_stride(operand) * operand.dtype.itemsize < 2**31
    return operand.dtype in DTYPES and is_near and is_evenly_spaced(operand)


def is_addressable(operand: Operand, shape: Shape) -> bool:
    """Whether its pixels are evenly spaced, and either they or its channels are adjacent."""
    operand = operand.broadcast(shape)
    lone = (shape[1], math.prod(shape[2:]))
    return _is_evenly_spaced(operand) and 1 in (operand.strides[1], pixel_stride(operand), *lone)


def is_term(operand: Operand, shape: Shape) -> bool:
    """Whether a stage can read it: as a feature map, or for each channel or pixel alone."""
    operand = operand.broadcast(shape)
    channel, pixel = operand.strides[1], pixel_stride(operand)
    return _is_evenly_spaced(operand) and (pixel in (0, 1) or channel == 1)


def run_along(cols: Span, most: int) -> int:
    """How many neighbours in a row, up to `most`, are all inside the row or all outside."""
    return math.gcd(cols.size, most) if cols.step == 1 else 1


class Accesses(NamedTuple):
    """A `Stage` of stages.cuh."""

    mean: Access
    scale: Access
    pixel_scale: Access
    other: Access
    other_mean: Access
    other_scale: Access
    shift: Access
    gate: Access
    activation: str


class Stage(NamedTuple):
    accesses: Accesses
    maps: dict[str, Map]
    given: tuple[Access, ...]

    @classmethod
    def of(cls, buffers: Prologue, shape: Shape, run: int, is_slope: bool = False) -> "Stage":
        terms = {name: Tensor.of(getattr(buffers, name), shape, run, True) for name in TERMS}
        accesses = [term.access for term in terms.values()]
        return cls(
            Accesses._make((*accesses, _formula(buffers.activation, is_slope))),
            {name: term.map for name, term in terms.items()},
            tuple(access for access in accesses if access.is_given),
        )

    @property
    def is_plain(self) -> bool:
        return self.accesses.activation == "x" and not self.given

    @property
    def tabled(self) -> int:
        """How many terms are read once for each sample."""
        return sum(not access.by_pixel for access in self.given)

    @property
    def instructions(self) -> int:
        """For each value, roughly."""
        formula = self.accesses.activation
        slow = min(formula.count("exp") + formula.count("erf"), 3)
        return 2 * len(self.given) - self.tabled + (0 if formula == "x" else 2 + 4 * slow)

    def registers(self, pixels: int, channels: int) -> int:
        return sum(access.registers(pixels, channels) for access in self.given)


@functools.lru_cache(64)
def _formula(activation: Activation, is_slope: bool) -> str:
    return QUICK_CUDA.of_x(activation.slope if is_slope else activation.value)


def as_buffers(prologue: Prologue, prefix: str, **names: str) -> Prologue:
    """With a buffer for each of its operands, by the name that it has in a plan."""
    given = stages.operands(prologue).items()
    buffers: dict[str, Any] = {k: Buffer(prefix + names.get(k, k), v) for k, v in given}
    return prologue._replace(**buffers)


def grid(spans: Sequence[Span]) -> dict[str, Span]:
    return dict(zip(("planes", "rows", "cols"), spans, strict=True))
