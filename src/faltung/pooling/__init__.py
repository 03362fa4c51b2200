"""Pooling for inference on a GPU, where torch's kernels take several times as long as a copy.

cpu.py has the pools that the plans of frozen networks hold.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.runtime import executor, machines
from faltung.runtime.axis import Axis
from faltung.runtime.cache import cached
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div, window_count

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int16)
_THREADS = 256
_MOST_TAPS = 25  # which are unrolled


class Pool(NamedTuple):
    rows: Axis
    cols: Axis
    is_mean: bool = False  # and otherwise the largest
    added: int = 0  # channels of zeros, after the source's

    def has_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        is_small = self.rows.taps * self.cols.taps <= _MOST_TAPS
        is_padded_mean = self.is_mean and self.rows.padding + self.cols.padding > 0
        has_type = machines.has_gpu_kernels(device) and dtype in _DTYPES
        return has_type and is_small and not is_padded_mean


@cached
def kernel_for(pool: Pool, source: Operand) -> Callable[[Tensor], Tensor] | None:
    """None also for feature maps that are not dense and channels last, or are huge."""
    samples, channels, *size = source.shape
    axes = zip(size, (pool.rows, pool.cols), strict=True)
    lengths = [window_count(n + 2 * axis.padding, axis.taps, axis.stride) for n, axis in axes]
    target = source.dense(True, (samples, channels + pool.added, *lengths))
    counts = (math.prod(source.shape), math.prod(target.shape))
    is_usable = source.is_dense(channels_last=True) and not source.misalignment
    is_usable &= 0 < min(counts) <= max(counts) < 2**31
    if not (is_usable and pool.has_kernel(source.device, source.dtype)):
        return None
    pack = source.pack(channels, pool.added)
    program = nvrtc.Program.of(
        Path(__file__).with_name("pool.cu"),
        Scalar=source.dtype,
        Rows=pool.rows,
        Cols=pool.cols,
        kIsMean=pool.is_mean,
        kPack=pack,
        kThreads=_THREADS,
    )
    threads, result = counts[1] // pack, Buffer("target", target)
    packs = target.shape[1] // pack
    params = {"threads": threads, "source_packs": channels // pack, "packs": packs}
    params |= dict(zip(("source_rows", "source_cols", "rows", "cols"), size + lengths, strict=True))
    pointers = {"source": Buffer("source", source), "target": result}
    launch = program.launch(ceil_div(threads, _THREADS), _THREADS, pointers=pointers, params=params)
    return executor.build(Plan([launch]), {"source": source}, [result], source.device)
