"""How tensors lie in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.runtime import memory

Shape = tuple[int, ...]
WIDEST_ACCESS = 16  # bytes


class Operand(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # its address, modulo WIDEST_ACCESS

    @staticmethod
    def of(tensor: Tensor | None) -> Any:
        """Describes a tensor that may have no address, as those of torch's compiler have none."""
        if tensor is None:
            return None
        return Operand(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @staticmethod
    def at(tensor: Tensor | None) -> Any:
        """Describes a tensor together with the alignment of its address."""
        if tensor is None:
            return None
        return Operand.of(tensor)._replace(misalignment=tensor.data_ptr() % WIDEST_ACCESS)

    @property
    def is_channels_last(self) -> bool:
        """Whether channels lie closer together than positions. Axes of length 1 tell nothing."""
        if self.shape[1] == 1 or self.strides[1] == 0:
            return False
        axes = zip(self.shape[2:], self.strides[2:], strict=True)
        spatial = [stride for size, stride in axes if size > 1] or self.strides[2:]
        return all(self.strides[1] < stride for stride in spatial)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense(channels_last=False)

    @property
    def contiguous(self) -> "Operand":
        return self if self.is_contiguous else self.dense(channels_last=False)

    def is_dense(self, channels_last: bool) -> bool:
        axes = zip(self.shape, self.strides, self.dense(channels_last).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def dense(self, channels_last: bool, shape: Shape | None = None) -> "Operand":
        """A fresh tensor of this kind, without gaps, in the given format."""
        shape = self.shape if shape is None else shape
        order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
        return Operand(tuple(shape), (), self.dtype, self.device).in_order(order)

    def in_order(self, order: tuple[int, ...]) -> "Operand":
        """A fresh tensor of this kind, without gaps, whose axes lie in `order`, outermost first."""
        strides = memory.strides_in_order(self.shape, order)
        return Operand(self.shape, strides, self.dtype, self.device)

    def without_gaps(self) -> "Operand":
        """A fresh tensor of this kind, whose axes lie in the same order."""
        strides = memory.dense_strides(self.shape, self.strides)
        return Operand(self.shape, strides, self.dtype, self.device)

    def pack(self, *steps: int) -> int:
        """The most elements that one aligned access can move, if accesses start `steps` apart."""
        return math.gcd(math.gcd(WIDEST_ACCESS, self.misalignment) // self.dtype.itemsize, *steps)

    def narrow(self, axis: int, start: int, length: int) -> "Operand":
        address = self.misalignment + start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self._replace(shape=shape, misalignment=address % WIDEST_ACCESS)

    def broadcast(self, shape: Shape) -> "Operand":
        missing = len(shape) - len(self.shape)
        axes = zip(self.shape, self.strides, strict=True)
        strides = (0,) * missing + tuple(0 if size == 1 else stride for size, stride in axes)
        return self._replace(shape=shape, strides=strides)

    def allocator(self) -> memory.Allocator:
        return memory.allocator(self.shape, self.strides, self.dtype, self.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def random(self, generator: torch.Generator) -> Tensor:
        """A tensor to time a kernel on, with this alignment and these strides."""
        offset = self.misalignment // self.dtype.itemsize
        axes = zip(self.shape, self.strides, strict=True)
        length = offset + 1 + sum(max(size - 1, 0) * step for size, step in axes)
        line = self._replace(shape=(length,), strides=(1,)).empty()
        fill = line.normal_ if line.is_floating_point() or line.is_complex() else line.random_
        return fill(generator=generator).as_strided(self.shape, self.strides, offset)

    def holding(self, tensor: Tensor) -> Tensor:
        """The tensor if it has these strides, or else a copy that has."""
        return tensor if tensor.stride() == self.strides else self.empty().copy_(tensor)


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor if it is dense in that format, or else a copy. This works for sequences too."""
    if channels_last:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()
