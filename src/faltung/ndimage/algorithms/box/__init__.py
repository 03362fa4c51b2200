"""A factor of equal weights along one axis, in a time that its length hardly changes."""

from types import ModuleType

import torch

from faltung.ndimage.algorithms.box import cpu, cuda
from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.algorithms.direct.stencil import SHORTEST_LINE, Stencil, arrange
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import machines
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan

_EXTREME = 1e100  # of a weight


def is_long(factor: Factor, device: torch.device) -> bool:
    """Whether it is a box that direct sums would take longer for, and the host can see that."""
    if len(factor.spans) != 1 or factor.shape[0] < _backend(device).FEWEST_TAPS:
        return False
    if isinstance(factor.weights, Buffer):
        return False
    weights = factor.tensor().detach()
    return 1 / _EXTREME < abs(float(weights[0])) < _EXTREME and bool((weights == weights[0]).all())


def supports(factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic) -> bool:
    grid = arrange(factor.spans, source, target) if is_long(factor, target.device) else None
    if grid is None or (grid.cols.taps == 1 and grid.line < SHORTEST_LINE):
        return False
    return _backend(target.device) is cpu or (cuda.takes(grid) and not _needs_pivots(arithmetic))


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    ends = (source.layout, target.layout)
    grid = arrange(factor.spans, *ends)
    assert grid is not None
    arithmetic = arithmetic._replace(has_pivots=_needs_pivots(arithmetic))
    stencil = Stencil(grid, *ends, arithmetic, cval, factor.divisor, False)
    weights = factor.tensor().detach().double().numpy()
    gain = pivots.gain(weights)
    weight = weights[0] if weights[0] % 1 == 0 else gain / len(weights)
    return Plan([_backend(target.layout.device).launch(stencil, gain, weight, source, target)])


def _needs_pivots(arithmetic: Arithmetic) -> bool:
    """The sums are float64, which has digits to spare for an offset in float32."""
    return arithmetic.has_pivots and arithmetic.real == torch.float64


def _backend(device: torch.device) -> ModuleType:
    return cpu if isinstance(machines.describe(device), machines.Cpu) else cuda
