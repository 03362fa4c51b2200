"""Rewriting a filter's terms, so that each factor is one pass and there are few of them."""

import itertools
import math
from typing import NamedTuple

import torch

from faltung.ndimage import precision, separation
from faltung.ndimage.algorithms import box, direct
from faltung.ndimage.algorithms.direct.stencil import MOST_CHANNELS, MOST_SPANS, SHORTEST_LINE
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor, Filter, Term
from faltung.runtime import memory
from faltung.runtime.layout import Operand

_MOST_DENSE_TAPS = 25  # up to which a product of two factors is as fast as a separable pass


class Schedule(NamedTuple):
    """What all the passes of a call have in common."""

    filter: Filter
    arithmetic: Arithmetic
    order: tuple[int, ...]  # of the target's axes in memory, outermost first


def make(filter: Filter, source: Operand, target: Operand) -> Schedule:
    order = memory.axis_order(target.shape, target.strides)
    arithmetic = precision.choose(filter, source.dtype, target.dtype)
    chains = []
    for term in filter.terms:
        if arithmetic.has_pivots:
            term = tuple(factor.divided() for factor in term)
        if len(term) == 1:
            term = separation.separated(term[0], arithmetic)
        if len(term) == 1 and len(term[0].spans) > MOST_SPANS:
            chains += _split(term[0])
            if arithmetic.has_pivots:  # The slices' sums may cancel, even from beyond float32.
                arithmetic = arithmetic._replace(real=torch.float64)
        elif len(term) > 1 and all(_commutes(factor, filter.cval) for factor in term):
            fused = _fused(term, arithmetic, target, order)
            # Derivatives go first, because an image between passes is rounded at its offset.
            chains.append(tuple(sorted(fused, key=lambda factor: not _is_derivative(factor))))
        else:
            chains.append(term)
    return Schedule(filter._replace(terms=tuple(chains)), arithmetic, order)


def _split(factor: Factor) -> list[Term]:
    """A term for each tap of the axes that are too many: shift the image, then apply a slice."""
    outer, inner = factor.spans[:-MOST_SPANS], factor.spans[-MOST_SPANS:]
    weights, chains = factor.tensor(), []
    for taps in itertools.product(*(range(span.taps) for span in outer)):
        shifts = [
            Factor.of(span._replace(taps=1, anchor=span.anchor - tap), [1.0])
            for span, tap in zip(outer, taps, strict=True)
        ]
        chains.append((*shifts, Factor(inner, weights[taps]).on_host()))
    return chains


def _commutes(factor: Factor, cval: complex) -> bool:
    """Whether the factor turns a margin of `cval` into the same, as a later one will assume."""
    if cval == 0:
        return True
    weights = factor.weights
    return isinstance(weights, tuple) and math.isclose(sum(weights), factor.divisor, rel_tol=1e-12)


def _is_derivative(factor: Factor) -> bool:
    """Whether it leaves little of an offset. The factors of a chain are all on the host."""
    if factor.is_separable:
        return False
    weights = factor.tensor()
    return bool(2 * weights.sum().abs() < weights.abs().sum())


def _fused(term: Term, arithmetic: Arithmetic, target: Operand, order: tuple[int, ...]) -> Term:
    """The factors from the outermost axis inward, with those of rows and columns made one."""

    def stride(factor: Factor) -> int:
        return math.prod(target.shape[axis] for axis in order[order.index(*factor.axes) + 1 :])

    long: list[Factor] = []
    short: list[Factor] = []
    for factor in sorted(term, key=lambda factor: order.index(*factor.axes)):
        is_long = stride(factor) * target.shape[factor.axes[0]] >= SHORTEST_LINE
        (long if is_long else short).append(factor)
    if len(long) < 2:
        return (*long, *short)
    *outer, rows, cols = long
    channels = stride(cols)
    product = _product(rows, cols, channels, arithmetic, target.device)
    return (*long, *short) if product is None else (*outer, product, *short)


def _product(
    rows: Factor, cols: Factor, channels: int, arithmetic: Arithmetic, device: torch.device
) -> Factor | None:
    """One pass for both, if that is faster and keeps as many digits."""
    if not (isinstance(rows.weights, tuple) and isinstance(cols.weights, tuple)):
        return None
    taps = (len(rows.weights), len(cols.weights))
    if min(taps) == 1 or channels > MOST_CHANNELS:
        return None
    if box.is_long(rows, device) and box.is_long(cols, device):
        return None
    spans, divisor = rows.spans + cols.spans, rows.divisor * cols.divisor
    if not arithmetic.has_pivots or not (_is_derivative(rows) or _is_derivative(cols)):
        fuses = direct.backend(device).fuses(*taps, channels)
        return Factor(spans, rows.weights + cols.weights, divisor, True) if fuses else None
    # Smoothing with the derivative needs wider sums than the image: see `precision.for_pass`.
    if math.prod(taps) > _MOST_DENSE_TAPS or arithmetic.real == torch.float64:
        return None
    return Factor(spans, tuple(a * b for a in rows.weights for b in cols.weights))
