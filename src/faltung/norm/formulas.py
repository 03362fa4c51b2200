"""The steps of a norm in torch's operators, which define what the kernels compute."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from faltung.fusion.stages import Prologue, widened
from faltung.norm.problem import Kind, Norm, Table


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    values = widened(x)
    mean = _over_positions(values) / math.prod(x.shape[2:])
    return mean, _over_positions((values - mean).square())


def _over_positions(x: Tensor) -> Tensor:
    return x.sum(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


def set_mean(norm: Norm, values: Tensor) -> Tensor:
    """From a value for each sample and channel, the mean of its set for each entry of the table."""
    if norm.kind == Kind.GROUP:
        grouped = values.unflatten(1, (norm.groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
    return values.mean(0, keepdim=True) if norm.kind == Kind.BATCH else values


def statistics(norm: Norm, mean: Tensor, squares: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each set, from moments."""
    centre = set_mean(norm, mean)
    return centre, set_mean(norm, squares / positions + (mean - centre).square())


def table(
    norm: Norm, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Table:
    scale, shift = torch.rsqrt(variance + norm.eps), torch.zeros_like(mean)
    if weight is not None:
        scale = scale * along_channels(weight, mean.dim())
    if bias is not None:
        shift = shift + along_channels(bias, mean.dim())
    return Table(mean, scale, shift, variance)


def along_channels(values: Tensor, dims: int) -> Tensor:
    return widened(values).reshape(1, -1, *[1] * (dims - 2))


def update_running(
    norm: Norm, count: int, mean: Tensor, variance: Tensor, *running: Tensor | None
) -> None:
    """`count` is the size of a set. An instance norm tracks the average over its samples."""
    for tracked, latest in zip(running, (mean, variance * count / (count - 1)), strict=True):
        if tracked is not None:
            average = latest.detach().mean(0).flatten()
            tracked.copy_(widened(tracked) * (1 - norm.momentum) + average * norm.momentum)


def before_activation(x: Tensor, table: Table, residual: Tensor | None) -> Tensor:
    z = Prologue(table.mean, table.scale, shift=table.shift).before_activation(widened(x))
    return z if residual is None else z + residual


def gradient_terms(
    norm: Norm, elements: int, sums: Sequence[Tensor], weight: Tensor | None, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The input's gradient is `dz · scale + (x - mean) · factor + offset`. These are the last two,
    from Σdz and Σdz·(x - mean) for each entry of the table. A set has so many `elements`."""
    weights = 1.0 if weight is None else along_channels(weight, variance.dim())
    share = norm.set_channels(variance.shape[1]) / elements * torch.rsqrt(variance + norm.eps)
    total, centred = (set_mean(norm, each * weights) * share for each in sums)
    return -centred / (variance + norm.eps), -total


def parameter_gradients(
    norm: Norm, grad_scale: Tensor, grad_shift: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the weight and the bias."""
    grad_weight = grad_scale * torch.rsqrt(variance + norm.eps)
    shape = (1, *grad_shift.shape[1:])  # Unlike `sum`, this copies nothing for a batch norm.
    return grad_weight.sum_to_size(shape).flatten(), grad_shift.sum_to_size(shape).flatten()


def normalized(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, *given: Tensor
) -> Tensor:
    """Without the residual and the activation. Only a norm in `eval` reads the `given` mean and
    variance."""
    if norm.uses_input_stats:
        given = statistics(norm, *moments(x), math.prod(x.shape[2:]))
    return before_activation(x, table(norm, given[0], given[1], weight, bias), None)
