"""The definition, in plain torch. It runs where our kernels cannot, such as under `torch.vmap`."""

import itertools

import torch
from torch import Tensor

from faltung.ndimage import padding, precision
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Rounding, Span


def correlate(image: Tensor, weights: Tensor, spans: tuple[Span, ...], cval: float) -> Tensor:
    padded, weights = image, weights.to(image.device)
    for span in spans:
        padded = padding.pad(padded, span, cval)
    total = torch.zeros_like(image)
    for tap in itertools.product(*[range(span.taps) for span in spans]):
        window = padded
        for span, offset in zip(spans, tap, strict=True):
            window = window.narrow(span.axis, offset, image.shape[span.axis])
        total = total + weights[tap] * window
    return total


def convert(sums: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    if not precision.is_integer(dtype):
        return sums.to(dtype)
    if arithmetic.rounding == Rounding.NEAREST:
        lowest, highest = precision.limits(dtype)
        return sums.round().nan_to_num(lowest).clamp(lowest, highest).to(dtype)
    most = precision.LARGEST_NUDGE
    nudged = sums + (sums * arithmetic.nudge).clamp(-most, most)
    return nudged.to(torch.int64).to(torch.uint8 if dtype == torch.bool else dtype).to(dtype)
