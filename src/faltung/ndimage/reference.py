"""The definition, in plain torch. It runs where our kernels cannot, such as under `torch.vmap`."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Rounding, Span
from faltung.runtime import borders


def pad(image: Tensor, span: Span, cval: float) -> Tensor:
    """All that the span's taps read: `span.taps - 1` more positions."""
    after = span.taps - 1 - span.anchor
    return borders.pad(image, span.axis, span.anchor, after, span.border, cval)


def windows(image: Tensor, spans: Sequence[Span], cval: float) -> Iterator[Tensor]:
    """For each tap in row-major order, what all outputs read under it."""
    padded = image
    for span in spans:
        padded = pad(padded, span, cval)
    for tap in itertools.product(*[range(span.taps) for span in spans]):
        window = padded
        for span, offset in zip(spans, tap, strict=True):
            window = window.narrow(span.axis, offset, image.shape[span.axis])
        yield window


def correlate(image: Tensor, weights: Tensor, spans: tuple[Span, ...], cval: float) -> Tensor:
    """In float64. The pivot, of pivots.py, is the value under the largest weight."""
    views = list(windows(image.double(), spans, cval))
    weights = weights.to(image.device, torch.float64).flatten()
    largest, pivot = weights.abs().argmax(), torch.zeros_like(views[0])
    for number, window in enumerate(views):
        pivot = torch.where((largest == number) & window.isfinite(), window.detach(), pivot)
    gain, magnitude = weights.sum(), weights.detach().abs().sum()
    miss = (gain - gain.round()).detach()
    gain = gain - torch.where(miss.abs() <= pivots.SUM_TOLERANCE * magnitude, miss, 0)
    # A pivot would make NaN of an infinite weight.
    gain, pivot = (torch.where(magnitude.isfinite(), each, 0) for each in (gain, pivot))
    halves = torch.zeros_like(pivot)
    for weight, window in zip(weights, views, strict=True):
        is_read = (weight != 0) | window.isfinite()
        halves = halves + weight * torch.where(is_read, window / 2 - pivot / 2, 0)
    return (2 * (gain * pivot / 2 + halves)).to(image.dtype)


def convert(sums: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    if not precision.is_integer(dtype):
        return sums.to(dtype)
    lowest, highest = precision.limits(dtype)
    if arithmetic.rounding == Rounding.NEAREST:
        return sums.round().nan_to_num(lowest).clamp(lowest, highest).to(dtype)
    nudge = (sums * arithmetic.nudge).clamp(-precision.LARGEST_NUDGE, precision.LARGEST_NUDGE)
    nudged = torch.where((lowest <= sums) & (sums <= highest), sums + nudge, sums)
    return nudged.to(torch.int64).to(torch.uint8 if dtype == torch.bool else dtype).to(dtype)
