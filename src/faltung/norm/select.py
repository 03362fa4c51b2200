"""Whether our kernels can run a norm, and whether they should take it from torch's module."""

import torch
from torch import Tensor

from faltung.norm.problem import Kind
from faltung.runtime import cache, machines, modes, torch_compat

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_ENTRIES = 2**28  # samples times channels: kernels count partial sums in 32 bits
# From these sizes the GPU saves about the 60 µs by which a training step may keep the host longer,
# so a model that waits for the host hardly loses. Measured on an H200.
_LEAST_ELEMENTS = 2**22
_LEAST_OF_BATCH = 2**24
_LEAST_OF_FLOAT32_BATCH = 2**25  # cuDNN is faster at 2**22, and 5% to 37% slower at 2**25.6.
_LEAST_BYTES_ON_CPU = 2**20  # There the small steps are some thirty calls of torch.


def has_kernels(input: Tensor, *others: Tensor | None) -> bool:
    """Its sizes may be symbols. A size of 0 never is."""
    tensors = [input, *(tensor for tensor in others if tensor is not None)]
    entries = _example(input.shape[0]) * _example(input.shape[1])
    return (
        not (cache.is_disabled() or modes.is_transformed() or torch_compat.is_exporting())
        and not isinstance(machines.describe(input.device), machines.Unserved)
        and all(t.dtype in _DTYPES and t.device == input.device for t in tensors)
        and all(map(_example, input.shape))
        and entries <= _MOST_ENTRIES
    )


def pays(kind: str, input: Tensor, is_training: bool, keeps_format: bool) -> bool:
    """With `keeps_format`, a norm of torch's that turns its input channels first will not do."""
    if keeps_format:
        return kind == Kind.INSTANCE or not input.is_cpu or input.nbytes >= _LEAST_BYTES_ON_CPU
    elements = input.nbytes // input.itemsize
    if kind != Kind.BATCH:
        is_large = elements >= _LEAST_ELEMENTS
    elif input.dtype == torch.float32:
        is_large = is_training and elements >= _LEAST_OF_FLOAT32_BATCH
    else:
        is_large = elements >= _LEAST_OF_BATCH
    return is_large and machines.has_gpu_kernels(input.device)


def _example(size: int | torch.SymInt) -> int:
    return torch_compat.size_hint(size) if isinstance(size, torch.SymInt) else size
