"""Correlation by FFT in which each sum depends on its own window alone.

A transform spreads the rounding error of a tile's largest value over all its sums, and a NaN too.
So tiles are transformed in float64, and are taken apart where that is not enough:

- Infinities and NaNs are left out. Transforms of masks then count those that each window holds.
- Integers under integer weights are rounded to their exact sums, in digits if they are large.
- Windows that hold only values far below the largest are summed again without the large ones, which
  they do not read. That repeats until only zeros are left, so an empty background costs one mask.
"""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.runtime.layout import Shape
from faltung.spectral.overlap_save import Tiling, Transform

# No sum is further off than this share of ‖w‖₁·max|x| over its tile, as a test shows.
ERROR = 2**-48
# A window is summed with its tile if it holds a value within this factor of the tile's largest.
# Its error is then under half a digit of float32, or under 2e-11, of its own ‖w‖₁·max|x|.
RANGE, _RANGE_IN_FLOAT64 = 2**-23, 2**-10
_LARGEST_INTEGER = 2.0**64
_LARGEST_EXACT_MAGNITUDE = 2.0**40  # of ‖w‖₁, which leaves a digit of the values 6 bits
_EXTREME = 2.0**400  # Products of values and weights within this factor of 1 are safe in float64.


def can_guard(weights: Tensor, source: torch.dtype) -> bool:
    """Whether `Guarded` keeps its promises for these weights, on values of the type `source`."""
    weights = weights.double()
    magnitude = float(weights.abs().sum())
    if not source.is_floating_point and _are_integers(weights):
        return magnitude < _LARGEST_EXACT_MAGNITUDE
    return magnitude == 0 or 1 / _EXTREME < magnitude < _EXTREME


def correlate(source: Tensor, weights: Tensor, tiles: Tiling, target: Tensor) -> Tensor:
    """Fills the target. The weights are float64, `cval` is 0, and integers wrap around."""
    guarded = Guarded(weights, tiles.size, source.dtype == torch.float64)
    for place in tiles.places():
        sums = guarded(tiles.read(source, place, 0, torch.float64))
        target[place] = sums if target.is_floating_point() else sums.long()
    return target


class Guarded:
    """As `Transform`, for real float64 tiles, and weights that pass `can_guard`.

    Args:
        keeps_float64: whether the sums stay float64, or are going to be rounded to fewer digits.
        becomes_integers: whether they are going to be truncated or rounded to integers, for which
            a sum that is whole, or a whole and a half, must be exactly that.
        gain: what the weights add up to, if that is known better than their sum tells.
    """

    def __init__(
        self,
        weights: Tensor,
        size: Shape,
        keeps_float64: bool,
        becomes_integers: bool = False,
        gain: float | None = None,
    ) -> None:
        self._weights, self._size, self._keeps_float64 = weights, size, keeps_float64
        self._sums, self._becomes_integers = Transform(weights, size), becomes_integers
        self._gain = float(weights.sum()) if gain is None else gain
        self._magnitude, self._taps = float(weights.abs().sum()), int(weights.count_nonzero())
        self._is_exact = 0 < self._magnitude < _LARGEST_EXACT_MAGNITUDE and _are_integers(weights)
        # Torch's `unravel_index` would import SymPy.
        self._pivot = list(map(int, np.unravel_index(int(weights.abs().argmax()), weights.shape)))

    def __call__(self, tile: Tensor) -> Tensor:
        largest = _largest(tile)
        if not math.isfinite(largest):
            return self._with_infinities(tile)
        sums, is_small = self._sum(tile, largest)
        is_open: Tensor | bool = True  # whether a window has held only small values so far
        while is_small is not None:
            is_open = ~self._reaches(~is_small) & is_open
            if not is_open.any():
                break
            if not (largest := _largest(tile := tile * is_small)):
                return sums.masked_fill(is_open, 0)
            smaller, is_small = self._sum(tile, largest)
            sums = torch.where(is_open, smaller, sums)
        return sums

    def _sum(self, tile: Tensor, largest: float) -> tuple[Tensor, Tensor | None]:
        """The sums. If a window may hold only values too small for them, a mask of such values."""
        if largest and not 1 / _EXTREME < largest < _EXTREME:
            scale = _EXTREME ** (1.5 if largest < 1 else -1.5)
            sums, is_small = self._sum_of_floats(tile * scale, largest * scale)
            return sums / scale, is_small
        if self._is_exact and largest <= _LARGEST_INTEGER and _are_integers(tile):
            return self._sum_of_integers(tile, largest), None
        return self._sum_of_floats(tile, largest)

    def _sum_of_integers(self, tile: Tensor, largest: float) -> Tensor:
        base = 2.0 ** math.floor(-math.log2(4 * ERROR * self._magnitude))
        if largest <= base:
            return self._sums(tile).round().add_(0)  # A zero has no sign.
        high = (tile / base).trunc()
        low = self._sum_of_integers(tile - base * high, base)
        return low.add_(self._sum_of_integers(high, largest / base), alpha=base)

    def _sum_of_floats(self, tile: Tensor, largest: float) -> tuple[Tensor, Tensor | None]:
        sums, error = self._sums(tile), ERROR * self._magnitude * largest
        least = largest * (_RANGE_IN_FLOAT64 if self._keeps_float64 else RANGE)
        has_small_sums = float(sums.abs().amin()) < least * self._magnitude
        if has_small_sums:
            sums = F.hardshrink(sums, error)  # Their signs would be those of the error.
        if self._becomes_integers and error < 0.25:
            grid = 2.0 ** math.frexp(2 * error)[1]  # A sum that is a multiple of it becomes exact.
            sums, error = (sums / grid).round_().mul_(grid), error + grid / 2
        if self._keeps_float64:  # Otherwise the rounding leaves a flat region flat.
            flat = self._gain * self._under_largest_weight(tile, sums.shape)
            sums = torch.where((sums - flat).abs_() <= error, flat, sums)
        if has_small_sums and (is_small := tile.abs() < least).count_nonzero() >= self._taps:
            return sums, is_small
        return sums, None

    def _with_infinities(self, tile: Tensor) -> Tensor:
        sums, is_nan = self(tile.nan_to_num(0, 0, 0)), tile.isnan()
        if (is_infinite := tile.isinf()).any():
            count = self._counts(is_infinite.double())
            balance = self._signs(tile.sign().masked_fill_(~is_infinite, 0))
            for sign in (1, -1):  # Infinities of both signs add up to NaN.
                sums = torch.where(count + sign * balance > 1, sums + sign * math.inf, sums)
        return sums.masked_fill(self._reaches(is_nan), math.nan) if is_nan.any() else sums

    def _reaches(self, mask: Tensor) -> Tensor:
        """Whether each window has an element of the mask under a weight other than zero."""
        return self._counts(mask.double()) > 0.5

    def _under_largest_weight(self, tile: Tensor, shape: Shape) -> Tensor:
        for axis, tap in enumerate(self._pivot, -len(self._pivot)):
            tile = tile.narrow(axis, tap, shape[axis])
        return tile

    @functools.cached_property
    def _counts(self) -> Transform:
        return Transform(self._weights.sign().abs(), self._size)

    @functools.cached_property
    def _signs(self) -> Transform:
        return Transform(self._weights.sign(), self._size)


def _largest(tile: Tensor) -> float:
    """NaN, if there is one."""
    least, greatest = torch.aminmax(tile)
    return float(torch.maximum(-least, greatest))


def _are_integers(values: Tensor) -> bool:
    return not values.frac().any()
