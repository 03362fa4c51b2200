"""What devices lack on which only torch's operators run."""

import torch
from torch import Tensor

_WITHOUT_FLOAT64 = ("mps",)


def for_float64(device: torch.device) -> torch.device:
    """Where to compute in float64 for tensors on `device`."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(for_float64(tensor.device)).double()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that the host may not wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
