"""Correlation by Fourier transforms, in tiles. The transforms are `torch.fft`'s."""

from faltung.spectral.cost import FEWEST_TAPS, direct_nanoseconds, pays
from faltung.spectral.guarded import Guarded, can_guard
from faltung.spectral.overlap_save import Tiling, Transform

__all__ = [
    "FEWEST_TAPS",
    "Guarded",
    "Tiling",
    "Transform",
    "can_guard",
    "direct_nanoseconds",
    "pays",
]
