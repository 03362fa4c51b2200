"""Finding that a dense blur is a product of blurs along its axes, as a Gaussian or a box is."""

import functools
import math

import numpy as np
import torch

from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor, Term

_FEWEST_TAPS = 81  # Below, one dense pass is as fast.
_TOLERANCE = 2**-22  # of the weights' sum: what their own rounding to float32 may have changed


def separated(factor: Factor, arithmetic: Arithmetic) -> Term:
    """Only for float32 results, which lose nothing by it, and weights that the host can read."""
    is_readable = isinstance(factor.weights, tuple) or factor.weights.is_cpu
    is_float32 = arithmetic.real == torch.float32 and arithmetic.has_pivots and not arithmetic.nudge
    is_large = len(factor.spans) > 1 and math.prod(factor.shape) >= _FEWEST_TAPS
    if not (is_readable and is_float32 and is_large):
        return (factor,)
    weights = factor.tensor().detach().double().numpy()
    # A zero must read nothing, and other signs or sizes would lose digits between the passes.
    if not (weights.min() > 0 and weights.max() < 2**20 and weights.sum() > 2**-20):
        return (factor,)
    if not (weights % 1).any():  # Their sums of whole numbers must stay whole.
        return (factor,)
    shares, axes = weights / weights.sum(), range(weights.ndim)
    margins = [shares.sum(tuple(other for other in axes if other != axis)) for axis in axes]
    if abs(functools.reduce(np.multiply.outer, margins) - shares).sum() > _TOLERANCE:
        return (factor,)
    margins[-1] *= pivots.gain(weights)  # The passes before it must keep a margin of `cval`.
    return tuple(map(Factor.of, factor.spans, (margin.tolist() for margin in margins)))
