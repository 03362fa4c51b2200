"""The estimated times of guarded transforms, and of direct sums."""

from typing import NamedTuple

import torch

from faltung.spectral.overlap_save import Tiling

FEWEST_TAPS = 256  # Below, no estimate favours transforms.


class _Rates(NamedTuple):
    """In nanoseconds."""

    call: float
    element: float  # of a tile, for both transforms and the checks
    product: float  # of a direct sum in float32. One in float64 takes twice as long.


# From filters of 21x21 to 127x127 and of 9x9x9 to 31x31x31: on one core of an EPYC, and on an H200.
_CPU, _GPU = _Rates(6e5, 17, 0.02), _Rates(6e5, 0.1, 5.5e-5)


def guarded_nanoseconds(tiling: Tiling, device: torch.device) -> float:
    rates = _CPU if device.type == "cpu" else _GPU
    return rates.call + rates.element * tiling.elements


def direct_nanoseconds(products: int, real: torch.dtype, device: torch.device) -> float:
    return (_CPU if device.type == "cpu" else _GPU).product * products * real.itemsize / 4
