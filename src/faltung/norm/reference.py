"""What a norm should give, by torch's own functions in float64, for tests and benchmarks."""

from typing import Any

import torch
from torch import Tensor

from faltung.norm import arguments, vendor
from faltung.norm.problem import Norm

# Of ‖result - reference‖ / ‖reference‖.
ERROR_LIMITS = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def compute(norm: Norm, grad_output: Tensor, *tensors: Tensor | None) -> dict[str, Tensor]:
    """As `outcome`. The tensors are left as they are."""
    wide = [t if t is None else t.detach().to(torch.float64, copy=True) for t in tensors]
    exact = norm._replace(dtype=None)
    return outcome(lambda *given: vendor.run(exact, *given), grad_output.double(), *wide)


def outcome(function: Any, grad_output: Tensor, *tensors: Tensor | None) -> dict[str, Tensor]:
    """The output, each gradient and the running statistics, by name, of `function(*tensors)`."""
    names = [name if "running" in name else f"grad_{name}" for name in arguments.NAMES]
    given = {
        name: tensor if tensor is None or "running" in name else tensor.detach().requires_grad_()
        for name, tensor in zip(names, tensors, strict=True)
    }
    present = {name: tensor for name, tensor in given.items() if tensor is not None}
    leaves = {name: tensor for name, tensor in present.items() if tensor.requires_grad}
    output = function(*given.values())
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output)
    return {"output": output.detach(), **present, **dict(zip(leaves, gradients, strict=True))}
