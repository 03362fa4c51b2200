"""Summing differences from a pivot, so that an offset costs no digits and a flat image stays flat.

For any pivot p, and weights that add up to a gain,

    Σ weight·x  =  gain·p + Σ weight·(x - p)

and the rounding errors of the right side are those of the differences. The pivot is the minmod of a
few samples of the window: the one nearest to zero, or zero if their signs differ. So it is near the
offset where there is one. The samples lie far apart, so a bright spot or line seldom becomes it.

A group of neighbouring outputs shares its pivot, and so its subtractions. Every output of the group
must weigh every sample substantially. Then no sample lies outside its window or under a zero, and a
blur never leaves the range of its window.

    taps of output 0     a b c d e           A group of 4 under 5 taps can take
    taps of output 3           a b c d e     its samples from these 2 pixels.
                               ^ ^

Nothing overflows on the way, because differences can be halved and the taps are scaled by a power
of two. Extreme weights cannot be scaled so, and get plain sums in float64.

cuda/prepare_taps.cu does the same as this file, for weights that are on the GPU.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from faltung.ndimage.algorithms.direct.stencil import Size, Stencil

Weights = np.ndarray[Any, Any]  # float64, with axes for planes, rows and columns
Group = Size  # of the outputs that share a pivot

# Of the largest weight. A pivot under less could cost a pixel beside a bright one its digits.
_SUBSTANTIAL = 2**-8
# On noise without an offset, a pivot of one sample has an error of about 1.5e-8 for each tap.
# The minmod of two has 0.4 of that, and that of four an eighth.
MOST_SAMPLES = 4
_MOST_TAPS_FOR_ONE_SAMPLE, _MOST_TAPS_FOR_TWO = 20, 100
# Where each would best lie, in eighths of the filter's planes, rows and columns. No two share a
# row, a column or a diagonal.
IDEAL_PLACES = (Size(7, 1, 2), Size(1, 7, 6), Size(5, 3, 7), Size(3, 5, 1))
_FALLOFF = 8  # of a tap's merit as a sample, with its squared distance from there
_EXTREMES = {torch.float32: 2.0**64, torch.float64: 2.0**960}  # of the largest weight
# Weights that were meant to add up to 0 or 1 miss it by at most this share of their magnitudes.
SUM_TOLERANCE = 2**-49


class Method(NamedTuple):
    """What a kernel is specialised on."""

    group: Group
    samples: int  # 0 for plain sums, without a pivot
    skips_zeros: bool  # of the weights, which would turn an infinity or a NaN into a NaN
    is_mirrored: bool = False  # see `mirrored`


class Taps(NamedTuple):
    """The result is `gain * pivot + scale * Σ value * (x - pivot) / 2`, or plainly Σ value * x."""

    method: Method
    gain: float
    scale: float
    samples: tuple[int, ...]  # each as a tap of the group's first output, in row-major order
    values: Weights


def prepare(stencil: Stencil, weights: Weights, tile: Group) -> Taps:
    """For the largest group that the weights allow, and that lies within a kernel's `tile`."""
    values, gain, scale = weights, 0.0, 1.0
    if stencil.has_pivots:
        values, gain, scale = scaled(weights)
    least = np.finfo(stencil.real_name).smallest_subnormal
    has_zeros = bool((abs(values) < least).any())
    for group in groups(weights.shape, tile):
        if samples := _samples(np.nan_to_num(abs(values)), group):
            break
    return Taps(method(stencil, weights.size, group, has_zeros), gain, scale, samples, values)


def mirrored(taps: Taps) -> Taps:
    """If the taps are even or odd about a centre, as a Gaussian's: with each half summed apart.

    The halves go inward, about a pivot that favours neither. So a mirrored image gives exactly the
    mirrored result, and equal peaks stay equal, as they do in SciPy.
    """
    values, count = taps.values.ravel(), taps.values.size
    is_line = count == max(taps.values.shape) and count % 2 == 1
    if not (taps.method.samples and is_line and (abs(values) == abs(values[::-1])).all()):
        return taps
    tap = count // 2 + int(abs(values[count // 2 :]).argmax())
    method = Method(Group(), 1 if tap == count // 2 else 2, taps.method.skips_zeros, True)
    return taps._replace(method=method, samples=(tap, count - 1 - tap) * (MOST_SAMPLES // 2))


def method(stencil: Stencil, taps: int, group: Group, has_zeros: bool) -> Method:
    has_finite_border = bool(np.isfinite(stencil.reals(stencil.cval)))
    skips_zeros = has_zeros and (stencil.source.dtype.is_floating_point or not has_finite_border)
    if not stencil.has_pivots:
        return Method(Group(), 0, skips_zeros)
    if group == Group() and taps <= _MOST_TAPS_FOR_ONE_SAMPLE:
        return Method(group, 1, skips_zeros)
    return Method(group, 2 if taps <= _MOST_TAPS_FOR_TWO else MOST_SAMPLES, skips_zeros)


def are_extreme(weights: Weights, real: torch.dtype) -> bool:
    """Whether their gain and scale could leave the range of `real`, or are not finite."""
    largest = abs(weights).max()
    return not (largest == 0 or 1 / _EXTREMES[real] <= largest <= _EXTREMES[real])


def gain(weights: Weights) -> float:
    return whole_if_meant(float(weights.sum()), float(abs(weights).sum()))


def whole_if_meant(total: float, magnitude: float) -> float:
    """A sum of weights, or the whole number that it was meant to be."""
    return round(total, 0) if abs(total - round(total, 0)) <= SUM_TOLERANCE * magnitude else total


def scaled(weights: Weights) -> tuple[Weights, float, float]:
    """Weights whose magnitudes add up to less than 1, their gain, and the scale of their sum."""
    _, exponent = math.frexp(float(abs(weights).sum()))
    return np.ldexp(weights, -exponent), gain(weights), float(np.ldexp(2.0, exponent))


def groups(shape: tuple[int, ...], tile: Group) -> list[Group]:
    """From the largest that a bell-shaped filter of this shape allows, down to single outputs."""
    lengths = [8 if taps >= 13 else 4 if taps >= 5 else 2 if taps >= 3 else 1 for taps in shape]
    largest = list(map(min, lengths, tile))
    return [Group(*(min(length, most) for length in largest)) for most in (8, 4, 2, 1)]


def _samples(magnitudes: Weights, group: Group) -> tuple[int, ...]:
    """For each ideal place, a tap near it that all the group's outputs weigh much. Or none."""
    scores = magnitudes
    for axis, length in enumerate(group):
        scores = sliding_window_view(scores, length, axis).min(-1)
    usable = scores >= _SUBSTANTIAL * magnitudes.max()
    if not usable.any():
        return ()
    places = np.argwhere(usable) + group - 1
    offsets = (places + 0.5) / magnitudes.shape - np.divide(IDEAL_PLACES, 8)[:, None]
    merits = scores[usable] / (1 + _FALLOFF * np.square(offsets).sum(-1))
    return tuple(np.ravel_multi_index(places[merits.argmax(-1)].T, magnitudes.shape).tolist())
