"""A large filter by our own Fourier transforms, for results up to float32.

They take ordinary data several times as fast as `fft` does, and leave the rest to its guards.
"""

from types import ModuleType

import torch

from faltung.ndimage.algorithms.fused_fft import cpu, cuda
from faltung.runtime import machines


def backend(device: torch.device) -> ModuleType:
    """It has `supports`, `nanoseconds` and `plan`."""
    return cpu if isinstance(machines.describe(device), machines.Cpu) else cuda
