"""SciPy's filters as terms. Each function takes the input's number of axes first."""

import math
from typing import Any

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.ndimage import arguments
from faltung.ndimage.algorithms.direct.stencil import MOST_SPANS
from faltung.ndimage.arguments import per_axis
from faltung.ndimage.problem import MOST_TAPS, Factor, Span, Term
from faltung.runtime import arrays

_LEAST_SIGMA = 1e-15  # SciPy leaves an axis alone below this
_HIGHEST_ORDER = 100
_DIFFERENCE, _SECOND_DIFFERENCE = (-1.0, 0.0, 1.0), (1.0, -2.0, 1.0)
Terms = tuple[Term, ...]


def dense(dims: int, weights: Any, mode: Any, origin: Any, axes: Any, is_flipped: bool) -> Terms:
    chosen = arguments.axes(axes, dims)
    weights = _weights(weights, len(chosen), is_flipped)
    # SciPy gives the weights' axes to `axes` in rising order. The origins go in the order given,
    # unless `axes` has them all.
    order = chosen if len(chosen) < dims else range(dims)
    origins = dict(zip(order, per_axis("origin", origin, len(chosen)), strict=True))
    arguments.border(mode)
    spans = [
        arguments.span(axis, taps, origins[axis], mode, is_flipped)
        for axis, taps in zip(sorted(chosen), weights.shape, strict=True)
    ]
    return ((Factor(tuple([span for span in spans if span.taps > 1]), weights.squeeze()),),)


def _weights(given: Any, dims: int, is_flipped: bool) -> Tensor:
    weights = arrays.as_tensor("weights", given)
    if weights.dim() != dims or not 0 < weights.numel() <= MOST_TAPS:
        raise ArgumentError(
            f"weights must have one axis for each filtered axis, which makes {dims}, and from 1 to "
            f"{MOST_TAPS:,} values, but has shape {tuple(weights.shape)}"
        )
    if not weights.is_floating_point() and not weights.is_complex():
        weights = weights.to(torch.float64)
    return weights.flip(tuple(range(dims))) if is_flipped else weights.conj()


def gaussian(
    dims: int, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axes: Any
) -> Terms:
    chosen = arguments.axes(axes, dims)
    options = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [per_axis(name, value, len(chosen)) for name, value in options.items()]
    truncate = arguments.length("truncate", truncate)
    factors = [_gaussian(truncate, *row) for row in zip(chosen, *columns, strict=True)]
    return (tuple([factor for factor in factors if factor is not None]),)


def _gaussian(
    truncate: float, axis: int, sigma: Any, order: Any, mode: Any, radius: Any
) -> Factor | None:
    sigma = arguments.length("sigma", sigma)
    order = arguments.integer("order", order, 0, _HIGHEST_ORDER)
    if radius is None:
        if truncate * sigma >= MOST_TAPS // 2 - 0.5:
            raise ArgumentError(
                f"sigma {sigma:g} with truncate {truncate:g} needs more than the {MOST_TAPS:,} "
                "taps that a filter may have"
            )
        radius = int(truncate * sigma + 0.5)
    radius = arguments.integer("radius", radius, 0, MOST_TAPS // 2 - 1)
    span = arguments.span(axis, 2 * radius + 1, 0, mode)
    if sigma <= _LEAST_SIGMA:
        return None
    places = [offset / sigma for offset in range(-radius, radius + 1)]
    # Each derivative is the bell times a Hermite polynomial, which has a two-term recurrence.
    earlier = weights = bell(sigma, radius)
    for degree in range(order):
        rows = zip(places, weights, earlier, strict=True)
        later = [(place * last - degree * before / sigma) / sigma for place, last, before in rows]
        earlier, weights = weights, later
    return Factor.of(span, weights)


def bell(sigma: float, radius: int) -> list[float]:
    half = [math.exp(-0.5 * (offset / sigma) * (offset / sigma)) for offset in range(radius + 1)]
    total = math.fsum(half + half[1:])
    half = [value / total for value in half]
    return half[:0:-1] + half


def gaussian_derivatives(
    dims: int, sigma: Any, order: int, mode: Any, axes: Any, truncate: Any, radius: Any
) -> Terms:
    """A derivative along each of `axes`, with SciPy's uneven rules.

    An axis's mode holds for the whole of its term. First derivatives blur along every axis of the
    input, and second derivatives only along `axes`.
    """
    chosen = arguments.axes(axes, dims)
    if order == 2 and len(chosen) < dims:
        sigmas = dict(zip(chosen, per_axis("sigma", sigma, len(chosen)), strict=True))
        sigma = [sigmas.get(axis, 0) for axis in range(dims)]
    terms: Terms = ()
    for axis, own_mode in zip(chosen, per_axis("mode", mode, len(chosen)), strict=True):
        orders = [order if other == axis else 0 for other in range(dims)]
        terms += gaussian(dims, sigma, orders, own_mode, truncate, radius, None)
    return terms


def uniform(dims: int, size: Any, mode: Any, origin: Any, axes: Any) -> Terms:
    chosen = arguments.axes(axes, dims)
    options = {"size": size, "origin": origin, "mode": mode}
    columns = [per_axis(name, value, len(chosen)) for name, value in options.items()]
    factors = []
    for axis, own_size, own_origin, own_mode in zip(chosen, *columns, strict=True):
        is_whole = isinstance(own_size, float) and own_size % 1 == 0  # SciPy takes 3.0 here.
        taps = arguments.integer("size", int(own_size) if is_whole else own_size, 0, MOST_TAPS)
        arguments.border(own_mode)
        if taps > 1:
            span = arguments.span(axis, taps, own_origin, own_mode)
            factors.append(Factor.of(span, [1.0] * taps, divisor=taps))
    return (tuple(factors),)


def edges(dims: int, axis: Any, mode: Any, smoothing: tuple[float, ...]) -> Terms:
    """A difference along `axis`, then `smoothing` along each other axis."""
    axis = arguments.axis(axis, dims)
    spans = _three_taps(tuple(range(dims)), mode)
    others = [Factor.of(span, smoothing) for span in spans if span.axis != axis]
    return ((Factor.of(spans[axis], _DIFFERENCE), *others),)


def laplace(dims: int, mode: Any, axes: Any) -> Terms:
    spans = _three_taps(arguments.axes(axes, dims), mode)
    if not 0 < len(spans) <= MOST_SPANS:
        return tuple([(Factor.of(span, _SECOND_DIFFERENCE),) for span in spans])
    # One star-shaped factor reads the image once, where a sum of terms would read it many times.
    weights = [0.0] * 3 ** len(spans)
    centre = len(weights) // 2
    for place in range(len(spans)):
        for offset, weight in enumerate(_SECOND_DIFFERENCE, start=-1):
            weights[centre + offset * 3**place] += weight
    return ((Factor(tuple(spans), tuple(weights)),),)


def _three_taps(axes: tuple[int, ...], mode: Any) -> list[Span]:
    modes = per_axis("mode", mode, len(axes))
    return [arguments.span(axis, 3, 0, own) for axis, own in zip(axes, modes, strict=True)]
