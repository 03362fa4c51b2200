"""Tensors of signs, at one bit each."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from faltung.binary.algorithms import pack as packing
from faltung.errors import ArgumentError
from faltung.runtime import machines
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.modes import are_plain, is_distributed, is_traced
from faltung.runtime.sizes import ceil_div
from faltung.runtime.torch_compat import never_compiled

WORD_BITS = 32
UNTRACEABLE = "bits cannot be traced, exported or transformed; the layers of binary.nn can"


class BitTensor:
    """Values of +1 and -1, as `pack` and the binary layers give them. It never changes.

    Attributes:
        shape: that of the unpacked tensor, with channels on axis 1.
        device: where the bits are.

    >>> bits = pack(torch.randn(2, 64, 3, 3))
    >>> bits.nbytes, bits.flatten(1).shape
    (144, torch.Size([2, 576]))
    """

    def __init__(self, words: Tensor, shape: torch.Size) -> None:
        # Contiguous int32, with axis 1 last. Channel c is bit c % 32 of word c // 32, and is set
        # for +1. Bits past the last channel are clear.
        self._words = words
        self.shape = shape
        self.device = words.device
        self._derived = DerivedWeights()  # for a weight: its copies in the kernels' orders

    @property
    def nbytes(self) -> int:
        """The memory that the bits take. Channels are padded to a multiple of 32."""
        return self._words.nbytes

    def to(self, device: torch.device | str | int) -> "BitTensor":
        """The same bits on `device`. For another type, use `unpack`.

        Raises:
            ArgumentError: if `device` is a dtype.

        >>> pack(torch.ones(1, 8)).to("meta")
        BitTensor(shape=(1, 8), device='meta')
        """
        if isinstance(device, torch.dtype):
            raise ArgumentError(f"device must be a device, not {device}; unpack({device}) casts")
        words = self._words.to(device=device)
        return self if words is self._words else BitTensor(words, self.shape)

    def flatten(self, start_dim: int = 1) -> "BitTensor":
        """A row for each sample, in the order of `torch.flatten(x, 1)`.

        Raises:
            ArgumentError: if `start_dim` is not 1.

        >>> pack(torch.ones(2, 4, 3, 3)).flatten(1).shape
        torch.Size([2, 36])
        """
        if start_dim != 1:
            raise ArgumentError(f"start_dim must be 1, since bits stay on axis 1, not {start_dim}")
        if self.shape[2:].numel() == 1:
            return BitTensor(self._words.flatten(1), self.shape[:2])
        return pack(self.unpack(torch.int8).flatten(1))

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor of +1 and -1 in `dtype`, of the same shape. It is channels last.

        Raises:
            ArgumentError: if `dtype` cannot hold -1.

        >>> pack(torch.tensor([[3.0, -0.5]])).unpack(torch.int8)
        tensor([[ 1, -1]], dtype=torch.int8)
        """
        if not dtype.is_signed:
            raise ArgumentError(f"dtype must be able to hold -1, which {dtype} cannot")
        places = torch.arange(8, dtype=torch.int8, device=self.device)
        bits = (self._words.view(torch.int8)[..., None] >> places & 1).flatten(-2)
        return (2 * bits[..., : self.shape[1]] - 1).to(dtype).movedim(-1, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return BitTensor, (self._words, self.shape)

    def __repr__(self) -> str:
        return f"BitTensor(shape={tuple(self.shape)}, device='{self.device}')"


def pack(x: Tensor) -> BitTensor:
    """The signs of `x`, packed along axis 1: +1 where `x >= 0`, and otherwise, NaN too, -1.

    Args:
        x: (N, C, ...) or a weight (C_out, C_in, ...), with any number of channels.

    Raises:
        ArgumentError: if `x` is not a dense tensor of a real, signed type with two or more axes,
            or the call is exported or under `torch.func`.

    >>> pack(torch.tensor([[0.5, -2.0, 0.0]])).unpack()
    tensor([[ 1., -1.,  1.]])
    """
    if is_dynamo_compiling():
        return _pack_between_graphs(x)
    if is_traced():
        raise ArgumentError(UNTRACEABLE)
    if not isinstance(x, Tensor):
        raise ArgumentError(f"x must be a torch.Tensor, not {type(x).__name__}")
    if x.dim() < 2 or x.layout != torch.strided:
        raise ArgumentError(f"x must be dense, with channels on axis 1, not {x.layout} {x.shape}")
    if is_distributed(x):
        raise ArgumentError("x must not be a DTensor; its full_tensor() would do")
    if x.is_complex() or not x.dtype.is_signed:
        raise ArgumentError(f"x must have a real dtype with a sign, not {x.dtype}")
    has_kernel = machines.has_gpu_kernels(x.device) and x.dtype in packing.DTYPES
    if has_kernel and are_plain(x) and x.numel():
        return BitTensor(packing.words_of(x), x.shape)
    return from_truths(x >= 0)


_pack_between_graphs = never_compiled(pack)


def from_truths(truths: Tensor) -> BitTensor:
    """+1 where a tensor of bools is true."""
    channels, rows = truths.shape[1], truths.movedim(1, -1)
    shape = (*rows.shape[:-1], ceil_div(channels, WORD_BITS))
    whole = F.pad(rows, (0, -channels % WORD_BITS)) if channels % WORD_BITS else rows
    if whole.is_cpu and whole.numel():
        packed_bytes = torch.from_numpy(np.packbits(whole.flatten().numpy(), bitorder="little"))
    else:
        places = torch.arange(8, dtype=torch.uint8, device=whole.device)
        packed_bytes = (whole.reshape(-1, 8).byte() << places).sum(1, dtype=torch.uint8)
    return BitTensor(packed_bytes.view(torch.int32).view(shape), truths.shape)
