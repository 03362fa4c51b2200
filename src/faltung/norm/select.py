"""Whether our kernels can run a norm, and whether they should take it from torch's module."""

import torch
from torch import Tensor

from faltung.norm.problem import Kind
from faltung.runtime import cache, machines, modes, torch_compat

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_ENTRIES = 2**28  # samples times channels: kernels count partial sums in 32 bits
_LEAST_BYTES = 2**23
_LEAST_BYTES_ON_CPU = 2**20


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
    if input.nbytes < _LEAST_BYTES or not (is_training or kind != Kind.BATCH):
        return False
    return machines.has_gpu_kernels(input.device)


def _example(size: int | torch.SymInt) -> int:
    return torch_compat.size_hint(size) if isinstance(size, torch.SymInt) else size
