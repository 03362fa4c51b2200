"""Fresh tensors."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

Allocator = Callable[[], Tensor]

# malloc often maps fresh pages for a request this large, and touching them takes longer than a
# convolution: about 30 ms for 64 MiB, against 5 ms in huge pages.
_LARGE_BYTES = 4 * 2**20


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Allocator:
    """A function that returns a new, uninitialised tensor. `strides` must leave no gaps."""
    allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type == "cuda":
        # What torch's compiler calls: it saves a tenth of a call, but knows only the current GPU.
        quickly, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice  # type: ignore[attr-defined]
        index = device.index
        return lambda: quickly(shape, strides, dtype) if current() == index else allocate()
    is_large = math.prod(shape) * dtype.itemsize >= _LARGE_BYTES
    if is_large and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
        return lambda: _in_huge_pages(allocate())
    return allocate


def _in_huge_pages(tensor: Tensor) -> Tensor:
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, size = (
        ctypes.c_void_p(tensor.data_ptr() + skipped),
        ctypes.c_size_t(tensor.nbytes - skipped),
    )
    _libc().madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal is no error.
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
