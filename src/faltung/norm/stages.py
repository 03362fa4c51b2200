"""A norm in three differentiable stages, for graphs that give some of them to a convolution.

    x ──► moments ──► coefficients ──► normalize ──► y

Torch's compiler can trace them. Each sum over a feature map is one of our operators. The rest of
their derivatives is written in torch's, so that the compiler makes one pointwise pass of it.
Where we have no kernels, a stage is torch's operators throughout.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from faltung.fusion.activations import IDENTITY, Activation
from faltung.norm import autograd, formulas, operator, select
from faltung.norm.problem import Kind, Norm, Table
from faltung.runtime.layout import Operand, in_format

Coefficients = tuple[Tensor, Tensor, Tensor]


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared deviations for each sample and channel, in float32."""
    return _Moments.apply(x) if select.has_kernels(x) else formulas.moments(x)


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
    running = (running_mean, running_var)
    if select.has_kernels(mean, squares, weight, bias, *running):
        return _Coefficients.apply(norm, positions, mean, squares, weight, bias, *running)
    table = formulas.table(norm, *formulas.statistics(norm, mean, squares, positions), weight, bias)
    count = positions * (mean.shape[0] if norm.kind == Kind.BATCH else 1)
    formulas.update_running(norm, count, table.mean, table.variance, *running)
    return table[:3]


def running_coefficients(
    norm: Norm, dims: int, weight: Tensor | None, bias: Tensor | None, *running: Any
) -> Coefficients:
    """The same from the running mean and variance, for an input with `dims` axes in all."""
    mean, variance = (formulas.along_channels(each, dims) for each in running)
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
    norm = Norm(activation=activation, dtype=dtype)
    if select.has_kernels(x, mean, scale, shift, residual):
        table = torch.broadcast_tensors(mean, scale, shift)
        return _Normalize.apply(norm, x, *table, as_output(norm, x, residual))
    y = activation.apply(formulas.before_activation(x, Table(mean, scale, shift), residual))
    return in_format(y.to(dtype or x.dtype), Operand.of(x).is_channels_last)


def fused(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """All three stages. With the input's statistics, that is one operator in each direction."""
    vectors = (weight, bias, running_mean, running_var)
    if not norm.uses_input_stats:
        table = running_coefficients(norm, x.dim(), *vectors)
    elif select.has_kernels(x, *vectors, residual):
        return autograd.apply(autograd.Node.of(norm), x, *vectors, as_output(norm, x, residual))
    else:
        table = coefficients(norm, *moments(x), math.prod(x.shape[2:]), *vectors)
    return normalize(x, *table, residual, norm.activation, norm.dtype)


def as_output(norm: Norm, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """With the result's shape and type, so that autograd carries its gradient back to its own."""
    return None if residual is None else residual.to(norm.dtype or x.dtype).expand_as(x)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, squares = operator.run("moments", Norm().text, (), x)
        ctx.save_for_backward(x, mean)
        return mean, squares

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (grad_mean, grad_squares), (x, mean) = gradients, ctx.saved_tensors
        return ((x - mean) * (2 * grad_squares) + grad_mean / math.prod(x.shape[2:])).to(x.dtype)


class _Coefficients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, positions: int, *tensors: Any) -> Coefficients:
        table = operator.run("coefficients", norm.text, (positions,), *tensors)
        ctx.norm, ctx.positions = norm, positions
        ctx.save_for_backward(tensors[0], *table[:2], table[3])
        return table[0], table[1], table[2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_centre, grad_scale, grad_shift), norm = gradients, ctx.norm
        mean, centre, scale, variance = ctx.saved_tensors
        samples = mean.shape[0] if norm.kind == Kind.BATCH else 1
        grad_variance = formulas.set_mean(norm, grad_scale * scale) / (variance + norm.eps) * -0.5
        grad_mean = formulas.set_mean(norm, grad_centre) + 2 * grad_variance * (mean - centre)
        grad_squares = (grad_variance / (samples * ctx.positions)).expand_as(mean)
        found = formulas.parameter_gradients(norm, grad_scale, grad_shift, variance)
        pairs = zip(found, ctx.needs_input_grad[4:6], strict=True)
        parameters = [gradient if is_wanted else None for gradient, is_wanted in pairs]
        return None, None, grad_mean / samples, grad_squares, *parameters, None, None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, *tensors: Any) -> Tensor:
        output = operator.run("apply", norm.text, (), *tensors)
        ctx.norm = norm
        ctx.save_for_backward(*tensors[:4], autograd.kept(norm, output, tensors[4]))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (dz,), norm, saved = gradients, ctx.norm, ctx.saved_tensors
        x, mean, scale, shift, kept = saved
        total, centred, *stored = operator.run("sums", norm.text, (), dz, *saved)
        if kept is not None:
            (dz,) = stored
        elif norm.activation != IDENTITY:
            z = formulas.before_activation(x, Table(mean, scale, shift), None)
            dz = dz * norm.activation.slope(torch, z)
        grad_residual = dz if ctx.needs_input_grad[5] else None
        return None, (dz * scale).to(x.dtype), -scale * total, centred, total, grad_residual
