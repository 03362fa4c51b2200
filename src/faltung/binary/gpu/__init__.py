"""Binary layers on tensor cores."""

import torch

from faltung.runtime import cuda


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and cuda.unavailable(device) is None
