"""Rewriting a filter's terms, so that each factor is one pass and there are few of them."""

import itertools
import math

from faltung.ndimage import sweep
from faltung.ndimage.problem import Factor, Filter, Term
from faltung.ndimage.stencil import MOST_CHANNELS, MOST_SPANS, SHORTEST_LINE
from faltung.runtime.layout import Operand


def terms(filter: Filter, target: Operand, order: tuple[int, ...]) -> tuple[Term, ...]:
    """`order` is that of the target's axes in memory, outermost first."""
    chains = []
    for term in filter.terms:
        if len(term) == 1 and len(term[0].spans) > MOST_SPANS:
            chains += _split(term[0])
        elif len(term) > 1 and all(_commutes(factor, filter.cval) for factor in term):
            chains.append(_fused(term, target, order))
        else:
            chains.append(term)
    return tuple(chains)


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


def _fused(term: Term, target: Operand, order: tuple[int, ...]) -> Term:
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
    if (
        isinstance(rows.weights, tuple)
        and isinstance(cols.weights, tuple)
        and min(*rows.shape, *cols.shape) > 1
        and stride(cols) <= MOST_CHANNELS
        and sweep.backend(target.device).fuses(len(rows.weights), len(cols.weights), stride(cols))
    ):
        spans, weights = rows.spans + cols.spans, rows.weights + cols.weights
        return (*outer, Factor(spans, weights, rows.divisor * cols.divisor, True), *short)
    return (*long, *short)
