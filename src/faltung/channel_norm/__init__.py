"""Layer and RMS norms of short rows, such as a pixel's channels, for inference.

On a GPU torch's kernel gives each row a whole thread block, and a norm that a model spells out
takes up to ten passes over memory. This takes one, with the activation.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.channel_norm import cpu
from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.languages import CUDA
from faltung.fusion.stages import widened
from faltung.runtime import executor, machines
from faltung.runtime.cpu.compiler import Program
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Launch, Plan
from faltung.runtime.sizes import ceil_div, power_of_two

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_THREADS, _WARP = 256, 32
_LOADS = 4  # that a thread has in flight, unless a row is too long for a warp's
_MOST_CHANNELS = 1024  # A warp holds a row in registers.
_MOST_ON_A_CPU = 4096  # where a longer sum in float32 would lose digits
_TASK_ELEMENTS, _WORK_OF_AN_ELEMENT = 2**13, 32  # The work is in multiply-adds that take as long.


class ChannelNorm(NamedTuple):
    """`activation((x - mean) / deviation · scale + shift)`, along the last axis."""

    is_centred: bool  # Otherwise the mean counts as 0.
    eps: float
    dtype: torch.dtype  # of the result
    is_unit_length: bool = False  # If so, the deviation is max(‖x‖, eps), as in `F.normalize`.
    activation: Activation = IDENTITY

    def has_kernel(self, source: Operand) -> bool:
        is_cpu = isinstance(machines.describe(source.device), Cpu)
        dtypes, most = (_DTYPES[:1], _MOST_ON_A_CPU) if is_cpu else (_DTYPES, _MOST_CHANNELS)
        fits = source.shape[-1] <= most and 0 not in source.shape
        has_types = source.dtype in dtypes and self.dtype in dtypes
        return (is_cpu or machines.has_gpu_kernels(source.device)) and has_types and fits

    def in_torch(self, source: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        rows = widened(source)
        if self.is_unit_length:
            rows = F.normalize(rows, dim=-1, eps=self.eps)
        else:
            normalize = F.layer_norm if self.is_centred else F.rms_norm
            rows = normalize(rows, [rows.shape[-1]], eps=self.eps)
        return self.activation.apply(rows * scale + shift).to(self.dtype)

    def build(self, source: Operand) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """For a contiguous source. It also takes the scale and shift: aligned float32 vectors."""
        given = {"source": source, "scale": _vector(source), "shift": _vector(source)}
        target = Buffer("target", source._replace(dtype=self.dtype).dense(False))
        launch = self.launch(*(Buffer(*named) for named in given.items()), target)
        return executor.build(Plan([launch]), given, [target], source.device)

    def launch(self, *buffers: Buffer) -> Launch:
        """For the source, the scale, the shift and the target."""
        source, target = buffers[0].layout, buffers[-1].layout
        rows, channels = math.prod(source.shape[:-1]), source.shape[-1]
        if isinstance(machine := machines.describe(source.device), Cpu):
            params = cpu.Params._make((*buffers, rows, channels, _TASK_ELEMENTS // channels or 1))
            form = cpu.Form(self.is_centred, self.is_unit_length, self.eps, self.activation)
            threads = machine.threads_for(rows * channels * _WORK_OF_AN_ELEMENT)
            return Program(cpu.channel_norm, cpu.Params, form).launch(threads, params)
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
        pointers = dict(zip(("source", "scale", "shift", "target"), buffers, strict=True))
        blocks = ceil_div(rows * lanes, _THREADS)
        return program.launch(blocks, _THREADS, pointers=pointers, params={"rows": rows})


def _vector(source: Operand) -> Operand:
    return Operand(source.shape[-1:], (1,), torch.float32, source.device)
