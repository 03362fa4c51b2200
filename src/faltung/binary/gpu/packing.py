"""The host side of pack.cu."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from faltung.runtime import cuda, nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import ceil_div

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8)
_THREADS = 256
_MOST_PLANS = 512


def words_of(x: Tensor) -> Tensor:
    """As a `BitTensor` holds them."""
    return _prepare(Operand.at(x))(x)


@functools.lru_cache(_MOST_PLANS)
def _prepare(source: Operand) -> Callable[[Tensor], Tensor]:
    is_last = source.is_dense(channels_last=True)
    if not (is_last or source.is_contiguous):
        new_copy = source.dense(source.is_channels_last).allocator()
        return lambda x: words_of(new_copy().copy_(x.detach()))
    samples, channels, *size = source.shape
    shape = (samples, *size, ceil_div(channels, 32))
    new_words = Operand(shape, (), torch.int32, source.device).dense(False).allocator()
    pack = math.gcd(channels, 8, source.misalignment // source.dtype.itemsize) if is_last else 1
    constants = {"Scalar": source.dtype, "kChannels": channels, "kPack": pack, "kIsLast": is_last}
    program = nvrtc.Program.of(Path(__file__).with_name("pack.cu"), kThreads=_THREADS, **constants)
    threads = math.prod(shape) * (4 if is_last else 1)
    job = (threads, math.prod(size))
    launch = cuda.Launch(program, source.device, ceil_div(threads, _THREADS), _THREADS, job)

    def run(x: Tensor) -> Tensor:
        words = new_words()
        launch(x.data_ptr(), words.data_ptr())
        return words

    return run
