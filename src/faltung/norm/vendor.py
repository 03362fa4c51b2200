"""A norm by torch's own functions, for whatever our kernels cannot take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.norm.problem import Kind, Norm
from faltung.runtime.layout import Operand, in_format


def run(norm: Norm, input: Tensor, *others: Any) -> Tensor:
    """With the format and the type that our kernels would give."""
    *vectors, residual = others
    # Torch's functions accept only some mixtures of types, and not the same on every device.
    types = {tensor.dtype for tensor in (input, *vectors) if tensor is not None}
    real = torch.float64 if torch.float64 in types else torch.float32
    x, weight, bias, *running = (
        t if t is None or len(types) == 1 else t.to(real) for t in (input, *vectors)
    )
    # On a CPU, torch's group norm loses digits if its input is channels last.
    z = function(norm, x.contiguous() if norm.kind == Kind.GROUP else x, weight, bias, *running)
    # On a CPU, torch's instance norm of one sample is wrong if its gradient is channels last.
    # The derivative of this round trip makes that contiguous.
    z = z.reshape(-1).view(z.shape) if norm.kind == Kind.INSTANCE else z
    for given, updated in zip(vectors[2:], running, strict=True):
        if updated is not given and norm.uses_input_stats:
            given.copy_(updated)
    y = norm.activation.apply(z if residual is None else z + residual)
    return in_format(y.to(norm.dtype or input.dtype), Operand.of(input).is_channels_last)


def function(norm: Norm, input: Tensor, weight: Any, bias: Any, *running: Any) -> Tensor:
    if weight is None and bias is not None:  # Torch 2.11 on a GPU cannot differentiate that.
        weight = torch.ones_like(bias)
    if norm.kind == Kind.GROUP:
        return torch.group_norm(input, norm.groups, weight, bias, norm.eps)
    torchs: Any = F.batch_norm if norm.kind == Kind.BATCH else F.instance_norm
    return torchs(input, *running, weight, bias, norm.uses_input_stats, norm.momentum, norm.eps)
