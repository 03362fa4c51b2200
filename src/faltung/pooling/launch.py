"""Which pools have a kernel, and the host side of pool.cu."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.runtime import cuda, nvrtc
from faltung.runtime.layout import WIDEST_ACCESS, Operand
from faltung.runtime.sizes import ceil_div, window_count

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int16)
_THREADS = 256
_MOST_TAPS = 25  # which are unrolled
_MOST_PLANS = 512


class Axis(NamedTuple):
    taps: int
    stride: int
    padding: int


class Pool(NamedTuple):
    rows: Axis
    cols: Axis
    is_mean: bool = False  # and otherwise the largest
    added: int = 0  # channels of zeros, after the source's

    def has_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        is_small = self.rows.taps * self.cols.taps <= _MOST_TAPS
        is_padded_mean = self.is_mean and self.rows.padding + self.cols.padding > 0
        return cuda.serves(device) and dtype in _DTYPES and is_small and not is_padded_mean


@functools.lru_cache(_MOST_PLANS)
def kernel_for(pool: Pool, source: Operand) -> Callable[[Tensor], Tensor] | None:
    """None also for maps that are not dense and channels last, or are huge."""
    samples, channels, *size = source.shape
    axes = zip(size, (pool.rows, pool.cols), strict=True)
    lengths = [window_count(n + 2 * axis.padding, axis.taps, axis.stride) for n, axis in axes]
    target = source.dense(True, (samples, channels + pool.added, *lengths))
    counts = (math.prod(source.shape), math.prod(target.shape))
    is_usable = source.is_dense(channels_last=True) and not source.misalignment
    is_usable &= 0 < min(counts) <= max(counts) < 2**31
    if not (is_usable and pool.has_kernel(source.device, source.dtype)):
        return None
    pack = math.gcd(channels, pool.added, WIDEST_ACCESS // source.dtype.itemsize)
    program = nvrtc.Program.of(
        Path(__file__).with_name("pool.cu"),
        Scalar=source.dtype,
        Rows=pool.rows,
        Cols=pool.cols,
        kIsMean=pool.is_mean,
        kPack=pack,
        kThreads=_THREADS,
    )
    threads, new_target = counts[1] // pack, target.allocator()
    job = (threads, channels // pack, target.shape[1] // pack, *size, *lengths)
    launch = cuda.Launch(program, source.device, ceil_div(threads, _THREADS), _THREADS, job)

    def run(input: Tensor) -> Tensor:
        result = new_target()
        launch(input.data_ptr(), result.data_ptr())
        return result

    return run
