"""Choosing a factor's algorithm: block sums for a box, or else that of least estimated cost."""

import math
from types import ModuleType

from faltung import spectral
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
    problem = (factor, source, target, arithmetic)
    if box.supports(*problem):
        return box
    if math.prod(factor.shape) < spectral.FEWEST_TAPS or not fft.supports(*problem):
        return direct
    fused = fused_fft.backend(target.device)
    transforms = fused if fused.supports(*problem) else fft
    pays = transforms.nanoseconds(factor, source, target) < fft.direct_nanoseconds(*problem)
    return transforms if pays else direct
