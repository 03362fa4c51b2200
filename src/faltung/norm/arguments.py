"""Checking a norm's arguments. Torch's compiler traces this."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from faltung import options
from faltung.errors import ArgumentError
from faltung.norm.problem import Kind, Norm

VECTORS = ("weight", "bias", "running_mean", "running_var")
NAMES = ("input", *VECTORS, "residual")


def check(norm: Norm, *tensors: Any) -> None:
    input, *vectors, residual = tensors
    for name, tensor in zip(NAMES, tensors, strict=True):
        if tensor is not None or name == "input":
            _check_tensor(name, tensor, input)
    least = 3 if norm.kind == Kind.INSTANCE else 2
    if input.dim() < least:
        raise ArgumentError(
            f"input must have at least {least} axes, (N, C, ...), not shape {tuple(input.shape)}"
        )
    for name, vector in zip(VECTORS, vectors, strict=True):
        if vector is not None and (vector.dim() != 1 or vector.shape[0] != input.shape[1]):
            raise ArgumentError(
                f"{name} must have shape ({input.shape[1]},), a value for each channel, "
                f"not {tuple(vector.shape)}"
            )
    if residual is not None and not options.broadcasts(residual.shape, input.shape):
        raise ArgumentError(
            f"residual must broadcast to the input's shape {tuple(input.shape)}, "
            f"not have shape {tuple(residual.shape)}"
        )
    _check_options(norm, input)
    _check_running(norm, vectors[2], vectors[3])


def _check_tensor(name: str, tensor: Any, input: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name} must be dense, not sparse, nested or in oneDNN's layout")
    if not tensor.is_floating_point():
        raise ArgumentError(f"{name} must hold floats, not {tensor.dtype}")
    if tensor.device != input.device:
        raise ArgumentError(f"{name} must be on {input.device}, as input is, not {tensor.device}")


def _check_options(norm: Norm, input: Tensor) -> None:
    for name, number in (("momentum", norm.momentum), ("eps", norm.eps)):
        if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
            raise ArgumentError(f"{name} must be a finite number of at least 0, not {number!r}")
    groups, channels = norm.groups, input.shape[1]
    if not isinstance(groups, numbers.Integral) or groups < 1 or channels % groups:
        raise ArgumentError(
            f"num_groups must be an integer that divides the {channels} channels, not {groups!r}"
        )
    if norm.uses_input_stats and norm.kind != Kind.GROUP and norm.set_elements(input.shape) == 1:
        raise ArgumentError(
            f"input must have more than one value for each mean, not shape {tuple(input.shape)}"
        )


def _check_running(norm: Norm, mean: Tensor | None, variance: Tensor | None) -> None:
    if (mean is None) != (variance is None):
        raise ArgumentError("running_mean and running_var must both be tensors, or both be None")
    if mean is None or variance is None:
        if not norm.uses_input_stats:
            switch = "training" if norm.kind == Kind.BATCH else "use_input_stats"
            raise ArgumentError(f"running_mean and running_var must be tensors if {switch}=False")
    elif torch.is_grad_enabled() and (mean.requires_grad or variance.requires_grad):
        raise ArgumentError("running_mean and running_var must not require a gradient")
