"""Correlation by Fourier transforms, in tiles: by `torch.fft`, or in `cuda` by our own kernels."""

from faltung.spectral.cost import FEWEST_TAPS, direct_nanoseconds, guarded_nanoseconds
from faltung.spectral.guarded import Guarded, can_guard, correlate
from faltung.spectral.overlap_save import Tiling, Transform

__all__ = [
    "FEWEST_TAPS",
    "Guarded",
    "Tiling",
    "Transform",
    "can_guard",
    "correlate",
    "direct_nanoseconds",
    "guarded_nanoseconds",
]
