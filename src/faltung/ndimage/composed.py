"""A filter as torch operators, a factor at a time. This is differentiable, and may be complex."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from faltung.ndimage import operator, planner, precision, reference
from faltung.ndimage.problem import Factor, Filter, Span
from faltung.runtime import devices, modes

_Correlate = Callable[[Tensor, Tensor, tuple[Span, ...], float], Tensor]


def run(filter: Filter, image: Tensor, dtype: torch.dtype) -> Tensor:
    if devices.for_float64(image.device) != image.device:
        filter = filter.with_tensors([weights.cpu() for weights in filter.tensors])
        return run(filter, image.cpu(), dtype).to(image.device)
    arithmetic = precision.choose(filter, image.dtype, dtype)
    is_ordinary = all(type(t) in modes.ORDINARY_TYPES for t in (image, *filter.tensors))
    is_ours = (
        is_ordinary and not modes.is_transformed() and image.device.type in planner.DEVICE_TYPES
    )
    correlate = operator.correlate if is_ours else reference.correlate
    image = _in_precision(image, arithmetic.real)
    if image.numel() == 0:
        return image.to(dtype, copy=True)
    results = []
    for term in filter.terms:
        result = image
        for factor in term:
            factor = factor.divided() if arithmetic.has_pivots else factor
            result = _apply(correlate, factor, result, filter.cval)
        results.append(result)
    total = _magnitude(results) if filter.is_magnitude else functools.reduce(_add, results)
    return reference.convert(total, dtype, arithmetic)


def _apply(correlate: _Correlate, factor: Factor, image: Tensor, cval: complex) -> Tensor:
    weights = factor.tensor()  # Rounded to float32, those of a blur would not add up to 1.

    def by_real(weights: Tensor) -> Tensor:
        real = correlate(image.real, weights, factor.spans, cval.real)
        if not image.is_complex():
            return real
        return torch.complex(real, correlate(image.imag, weights, factor.spans, cval.imag))

    if weights.is_complex():  # A product with 1j would make NaN of an infinity.
        real, imaginary = by_real(weights.real), by_real(weights.imag)
        if not image.is_complex():
            return torch.complex(real, imaginary)
        return torch.complex(real.real - imaginary.imag, real.imag + imaginary.real)
    return by_real(weights) if factor.divisor == 1 else by_real(weights) / factor.divisor


def _add(one: Tensor, other: Tensor) -> Tensor:
    """Torch's complex sum multiplies `other` by 1 + 0j, which makes NaN of an infinity."""
    if not one.is_complex():
        return one + other
    return torch.complex(one.real + other.real, one.imag + other.imag)


def _magnitude(results: list[Tensor]) -> Tensor:
    stacked = torch.stack(results)
    if stacked.is_complex():
        return stacked.square().sum(0).sqrt()
    return torch.linalg.vector_norm(stacked, dim=0)  # Its gradient is 0 on flat ground, not NaN.


def _in_precision(tensor: Tensor, real: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(real, torch.complex64) if tensor.is_complex() else real)
