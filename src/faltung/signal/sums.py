"""Real convolution whose sums depend on their own windows alone: by filters, or by transforms."""

import math

import torch
from torch import Tensor

from faltung import ndimage, spectral
from faltung.runtime import devices
from faltung.runtime.axis import Axis
from faltung.signal import fourier
from faltung.signal.problem import Box

# That a filter of `ndimage` may have, and up to which its sums are float32.
_MOST_DIRECT_TAPS, _MOST_FLOAT32_TAPS = 2**20, 2048
_LONGEST_SIDES = {("cpu", 2): 512, ("cuda", 1): 2**18, ("cuda", 2): 512, ("cuda", 3): 100}


def convolve(first: Tensor, second: Tensor, box: Box) -> Tensor:
    """Both have the result's type, which is real and not bool."""
    weights, source = sorted((second, first), key=Tensor.numel)
    if weights.numel() < spectral.FEWEST_TAPS or not _may_look_at_values(source.device):
        return by_filter(first, second, box)
    if _has_own_transforms(source, weights) and weights.isfinite().all():
        return by_filter(first, second, box)
    is_too_long = weights.numel() > _MOST_DIRECT_TAPS
    if not (is_too_long or _transforms_pay(source, weights, box)):
        return by_filter(first, second, box)
    if spectral.can_guard(weights, source.dtype):
        return _by_transforms(source, weights, box)
    # The guards protect only the source's small values, so finite floats must keep their roles.
    may_swap = not (weights.is_floating_point() and weights.isfinite().all())
    if may_swap and spectral.can_guard(source, weights.dtype):
        return _by_transforms(weights, source, box)
    if not is_too_long:
        return by_filter(first, second, box)
    sums = fourier.convolve(first.double(), second.double(), box, range(first.dim()))
    return (sums if first.is_floating_point() else sums.round().long()).to(first.dtype)


def _has_own_transforms(source: Tensor, weights: Tensor) -> bool:
    """Whether `ndimage` has faster ones than torch's."""
    longest = _LONGEST_SIDES.get((source.device.type, source.dim()), 0)
    return source.dtype == torch.float32 and max(weights.shape) <= longest


def _may_look_at_values(device: torch.device) -> bool:
    return not devices.is_capturing(device) and devices.for_float64(device) == device


def _transforms_pay(source: Tensor, weights: Tensor, box: Box) -> bool:
    tiles = spectral.Tiling.of((), box.axes(source.shape, weights.shape), source.device)
    lengths = (max(size, axis.length) for size, axis in zip(source.shape, tiles.axes, strict=True))
    is_narrow = source.dtype.is_floating_point and source.dtype.itemsize <= 4
    real = torch.float32 if is_narrow and weights.numel() <= _MOST_FLOAT32_TAPS else torch.float64
    directly = spectral.direct_nanoseconds(
        weights.numel() * math.prod(lengths), real, source.device
    )
    return spectral.guarded_nanoseconds(tiles, source.device) < directly


def _by_transforms(source: Tensor, weights: Tensor, box: Box) -> Tensor:
    tiles = spectral.Tiling.of((), box.axes(source.shape, weights.shape), source.device)
    flipped = weights.double().flip(list(range(weights.dim())))
    return spectral.correlate(source, flipped, tiles, source.new_empty(box.shape))


def by_filter(first: Tensor, second: Tensor, box: Box) -> Tensor:
    """A filter's result has its input's shape, and its origin lies within its taps."""
    weights, source = sorted((second, first), key=Tensor.numel)
    axes = box.axes(source.shape, weights.shape)
    dropped = [max(-axis.padding, 0) for axis in axes]
    source = source[tuple(slice(count, None) for count in dropped)]
    growth = [max(axis.length - size, 0) for axis, size in zip(axes, source.shape, strict=True)]
    if any(growth):
        source = torch.constant_pad_nd(source, [n for more in growth[::-1] for n in (0, more)])
    origins = [_origin(axis) for axis in axes]
    result = ndimage.convolve(source, weights, mode="constant", origin=origins)
    return result[tuple(map(slice, box.shape))].contiguous()


def _origin(axis: Axis) -> int:
    """SciPy's, for a convolution whose flipped weights start `axis.padding` before the target."""
    return (axis.taps - 1) // 2 - max(axis.padding, 0)
