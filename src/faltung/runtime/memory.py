"""Fresh tensors, and where tensors lie."""

import contextlib
import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.runtime import torch_compat

Allocator = Callable[[], Tensor]

# malloc often maps fresh pages for a request this large, and touching them takes longer than a
# convolution: about 30 ms for 64 MiB, against 5 ms in huge pages.
_LARGE_BYTES = 4 * 2**20


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Allocator:
    """A function that returns a new, uninitialised tensor. `strides` must leave no gaps."""
    allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if torch_compat.missing or device.type not in ("cpu", "cuda"):
        return allocate
    if device.type == "cuda":  # The quick allocator knows only the current GPU.
        quickly, current = torch_compat.empty_on_cuda, torch_compat.current_device
        index = device.index
        return lambda: quickly(shape, strides, dtype) if current() == index else allocate()
    layout = (tuple(map(int, sizes)) for sizes in (shape, strides))
    allocate = functools.partial(torch_compat.empty_on_cpu, *layout, dtype)
    if math.prod(shape) * dtype.itemsize >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        return lambda: _in_huge_pages(allocate())
    return allocate


class Arenas:
    """Scratch on the CPU that outlives a call, so that the next one faults no page in.

    There is one for each thread that has called at the same time, as large as any call has needed.
    """

    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    def take(self, size: int) -> Tensor:
        with contextlib.suppress(IndexError):
            if (arena := self._idle.pop()).nbytes >= size:
                return arena
        return allocator((size,), (1,), torch.uint8, torch.device("cpu"))()

    def give_back(self, arena: Tensor) -> None:
        self._idle.append(arena)


def empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A fresh tensor of the same shape, whose axes lie in the same order."""
    return _allocator_like(tensor.shape, tensor.stride(), dtype, tensor.device)()


@functools.lru_cache
def _allocator_like(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Allocator:
    return allocator(tuple(shape), dense_strides(shape, strides), dtype, device)


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost. Those that take no steps lead."""

    def inwardness(axis: int) -> tuple[bool, int]:
        return (True, -strides[axis]) if shape[axis] > 1 and strides[axis] > 0 else (False, 0)

    return tuple(sorted(range(len(shape)), key=inwardness))


def dense_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The strides without their gaps. Axes that take no steps stay where they are."""
    moving = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] > 0]
    inward = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = [next(inward) if axis in moving else axis for axis in range(len(shape))]
    return strides_in_order(shape, order)


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step: Any = 1  # an int, or the compiler's symbol for one
    for axis in reversed(order):
        strides[axis] = step
        size: Any = shape[axis]
        # `max` would test a symbol, and some of torch's tracers refuse `sym_max` of anything else.
        step = step * (torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1))
    return tuple(strides)


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """By address, since two tensors from other libraries may share memory and not a storage."""
    return first.data_ptr() < end_of(second) and second.data_ptr() < end_of(first)


def end_of(tensor: Tensor) -> int:
    """The address after its last byte."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum([(size - 1) * stride for size, stride in axes])
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _in_huge_pages(tensor: Tensor) -> Tensor:
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start = ctypes.c_void_p(tensor.data_ptr() + skipped)
    size = ctypes.c_size_t(tensor.nbytes - skipped)
    _libc().madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal is no error.
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
