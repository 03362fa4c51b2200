"""One factor by Fourier transforms, whose cost hardly grows with the number of taps."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from faltung import spectral
from faltung.ndimage import precision, reference
from faltung.ndimage.algorithms import waiting
from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import machines
from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Plan


def supports(factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic) -> bool:
    """Weights that are an argument of the plan are looked at when it runs."""
    if factor.is_separable or not factor.spans:
        return False
    if isinstance(factor.weights, Buffer):
        return True
    return _suits(factor.tensor().detach(), source.dtype, target.dtype, arithmetic)


def _suits(
    weights: Tensor, source: torch.dtype, target: torch.dtype, arithmetic: Arithmetic
) -> bool:
    # Direct sums give a mirrored image exactly the mirrored result, if they stay float64.
    if weights.dim() == 1 and target == torch.float64 and arithmetic.has_pivots:
        is_box = bool((weights == weights[0]).all())  # Nothing is promised of those.
        if not is_box and torch.equal(weights.abs(), weights.flip(0).abs()):
            return False
    return spectral.can_guard(weights, source)


def nanoseconds(factor: Factor, source: Operand, target: Operand) -> float:
    return spectral.guarded_nanoseconds(_tiling(factor, source, target), target.device)


def direct_nanoseconds(
    factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic
) -> float:
    """Of the direct sums that transforms compete with."""
    real = precision.for_pass(arithmetic, factor, source.dtype).real
    products = math.prod(factor.shape) * math.prod(target.shape)
    return spectral.direct_nanoseconds(products, real, target.device)


def _tiling(factor: Factor, source: Operand, target: Operand) -> spectral.Tiling:
    batch = tuple(size for axis, size in enumerate(target.shape) if axis not in factor.axes)
    axes = [
        Axis(source.shape[s.axis], target.shape[s.axis], s.taps, padding=s.anchor, border=s.border)
        for s in factor.spans
    ]
    return spectral.Tiling.of(batch, axes, target.device)


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    correlation = Correlation(factor, cval, arithmetic)
    if machines.has_gpu_kernels(target.layout.device):
        return waiting.plan(correlation.attempt, factor, source, target, cval, arithmetic)
    run = functools.partial(correlation.run, factor.tensor().detach().double())
    return Plan([Call(run, (source, target))])


class Correlation(NamedTuple):
    """By torch's transforms, tile by tile."""

    factor: Factor
    cval: float
    arithmetic: Arithmetic

    def attempt(self, weights: Tensor, source: Tensor, target: Tensor) -> bool:
        """False, with nothing written, if these weights need direct sums."""
        if suits := _suits(weights, source.dtype, target.dtype, self.arithmetic):
            self.run(weights, source, target)
        return suits

    @torch.inference_mode()  # Like the kernels, it may fill an output that was made in this mode.
    def run(self, weights: Tensor, source: Tensor, target: Tensor) -> None:
        factor, cval, arithmetic = self
        tiles = _tiling(factor, Operand.of(source), Operand.of(target))
        last = tuple(range(-len(factor.axes), 0))
        source, target = source.movedim(factor.axes, last), target.movedim(factor.axes, last)
        is_integer, gain = precision.is_integer(target.dtype), pivots.gain(weights.cpu().numpy())
        # Every digit of a float counts toward an integer: 255.99999999999997 must not become 256.
        makes_levels = is_integer and arithmetic.has_pivots
        keeps_float64 = makes_levels or not precision.is_narrow(target.dtype)
        correlate = spectral.Guarded(weights, tiles.size, keeps_float64, is_integer, gain)
        for place in tiles.places():
            sums = correlate(tiles.read(source, place, cval, torch.float64))
            sums = sums if factor.divisor == 1 else sums / factor.divisor
            sums = reference.convert(sums, target.dtype, arithmetic) if is_integer else sums
            target[place] = sums
