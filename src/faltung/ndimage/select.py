"""Choosing a factor's algorithm: block sums for a box, or else that of least estimated cost."""

import math
from types import ModuleType

from faltung import spectral
from faltung.ndimage import precision
from faltung.ndimage.algorithms import box, direct, fft, fused_fft
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    algorithm = _choose(factor, source.layout, target.layout, arithmetic)
    return algorithm.plan(factor, source, target, cval, arithmetic)


def _choose(factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic) -> ModuleType:
    if box.supports(factor, source, target):
        return box
    taps = math.prod(factor.shape)
    if taps < spectral.FEWEST_TAPS or not fft.supports(factor, source, target, arithmetic):
        return direct
    real = precision.for_pass(arithmetic, factor, source.dtype).real
    products, device = taps * math.prod(target.shape), target.device
    if fused_fft.supports(factor, source, target, arithmetic):
        directly = spectral.direct_nanoseconds(products, real, device)
        if fused_fft.nanoseconds(factor, source, target) < directly:
            return fused_fft
    pays = spectral.pays(fft.tiling(factor, source, target), products, real, device)
    return fft if pays else direct
