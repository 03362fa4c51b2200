"""A norm in three differentiable stages, for graphs that give some of them to a convolution."""

import math

import torch
from torch import Tensor

from faltung.fusion.activations import IDENTITY, Activation
from faltung.norm import formulas
from faltung.norm.problem import Kind, Norm, Table

Coefficients = tuple[Tensor, Tensor, Tensor]


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared deviations for each sample and channel, in float32."""
    return formulas.moments(x)


def coefficients(
    norm: Norm,
    mean: Tensor,
    squares: Tensor,
    positions: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> Coefficients:
    """The mean, scale and shift, from moments over `positions`. It updates running statistics."""
    table = formulas.table(norm, *formulas.statistics(norm, mean, squares, positions), weight, bias)
    if running_mean is not None or running_var is not None:
        count = positions * (mean.shape[0] if norm.kind == Kind.BATCH else 1)
        formulas.update_running(norm, count, table.mean, table.variance, running_mean, running_var)
    return table[:3]


def running_coefficients(
    norm: Norm,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
) -> Coefficients:
    """The mean, scale and shift of a norm in `eval`, for an input with `dims` axes in all."""
    mean, variance = (formulas.along_channels(each, dims) for each in (running_mean, running_var))
    return formulas.table(norm, mean, variance, weight, bias)[:3]


def normalize(
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None = None,
    activation: Activation = IDENTITY,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation((x - mean) · scale + shift + residual)`, in the format of x."""
    z = formulas.before_activation(x, Table(mean, scale, shift), residual)
    return activation.apply(z).to(dtype or x.dtype)


def fused(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """All three stages."""
    rest = (weight, bias, running_mean, running_var)
    if norm.uses_input_stats:
        found = coefficients(norm, *moments(x), math.prod(x.shape[2:]), *rest)
    else:
        found = running_coefficients(norm, x.dim(), *rest)  # type: ignore[arg-type]
    return normalize(x, *found, residual, norm.activation, norm.dtype)
