"""Fresh tensors."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Allocator = Callable[[], Tensor]

# malloc maps fresh pages for every request this large. NumPy asks the system for huge ones, and
# torch does not: touching a new 64 MiB tensor takes about 5 ms from the one and 30 ms from the other.
_LARGE_BYTES = 32 * 2**20
_CACHE_LINE = 64


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Allocator:
    """A function that returns a new, uninitialised tensor. `strides` must leave no gaps."""
    large = math.prod(shape) * dtype.itemsize >= _LARGE_BYTES
    if large and device.type == "cpu" and dtype == torch.float32:
        return functools.partial(_from_numpy, shape, strides)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def _from_numpy(shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    itemsize = np.dtype(np.float32).itemsize
    block = np.empty(math.prod(shape) * itemsize + _CACHE_LINE, np.uint8)
    offset = -block.ctypes.data % _CACHE_LINE
    byte_strides = [stride * itemsize for stride in strides]
    return torch.from_numpy(np.ndarray(shape, np.float32, block, offset, byte_strides))
