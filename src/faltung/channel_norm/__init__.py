"""Layer and RMS norms of short rows, such as a pixel's channels, for inference on a GPU.

Torch's kernel gives each row a whole thread block, and a norm that a model spells out takes up to
ten passes over memory. This takes one, with the activation.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.languages import CUDA
from faltung.runtime import executor, machines
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div, power_of_two

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_THREADS, _WARP = 256, 32
_LOADS = 4  # that a thread has in flight, unless a row is too long for a warp's
_MOST_CHANNELS = 1024  # A warp holds a row in registers.


class ChannelNorm(NamedTuple):
    """`activation((x - mean) / deviation · scale + shift)`, along the last axis."""

    is_centred: bool  # Otherwise the mean counts as 0.
    eps: float
    dtype: torch.dtype  # of the result
    is_unit_length: bool = False  # If so, the deviation is max(‖x‖, eps), as in `F.normalize`.
    activation: Activation = IDENTITY

    def has_kernel(self, source: Operand) -> bool:
        has_types = source.dtype in _DTYPES and self.dtype in _DTYPES
        fits = source.shape[-1] <= _MOST_CHANNELS and 0 not in source.shape
        return machines.has_gpu_kernels(source.device) and has_types and fits

    def in_torch(self, source: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        rows = source.to(torch.promote_types(source.dtype, torch.float32))
        if self.is_unit_length:
            rows = F.normalize(rows, dim=-1, eps=self.eps)
        else:
            normalize = F.layer_norm if self.is_centred else F.rms_norm
            rows = normalize(rows, [rows.shape[-1]], eps=self.eps)
        return self.activation.apply(rows * scale + shift).to(self.dtype)

    def build(self, source: Operand) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """For a contiguous source. It also takes the scale and shift: aligned float32 vectors."""
        *outer, channels = source.shape
        target, vector = source._replace(dtype=self.dtype).dense(False), _vector(source)
        pack = min(source.pack(channels), target.pack(channels))
        lanes = min(power_of_two(ceil_div(channels // pack, _LOADS)), _WARP)
        program = nvrtc.Program.of(
            Path(__file__).with_name("channel_norm.cu"),
            Source=source.dtype,
            Target=self.dtype,
            kChannels=channels,
            kPack=pack,
            kLanes=lanes,
            kThreads=_THREADS,
            kIsCentred=self.is_centred,
            kIsUnitLength=self.is_unit_length,
            kEps=float(self.eps),
            activation=CUDA.of_x(self.activation.value),
        )
        given, rows = {"source": source, "scale": vector, "shift": vector}, math.prod(outer)
        pointers = {name: Buffer(name, each) for name, each in (given | {"target": target}).items()}
        blocks = ceil_div(rows * lanes, _THREADS)
        launch = program.launch(blocks, _THREADS, pointers=pointers, params={"rows": rows})
        return executor.build(Plan([launch]), given, [pointers["target"]], source.device)


def _vector(source: Operand) -> Operand:
    return Operand(source.shape[-1:], (1,), torch.float32, source.device)
