"""The mean of a prologue's result over positions, which is squeeze-and-excite's pool.

Torch's own derivative would reuse the forward steps, and Inductor would store those in float32.
This one starts from the input again, and its sums do not depend on the gradient.
"""

import math
from typing import Any

import torch
from torch import Tensor

from faltung.conv.fused import gradients
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Prologue, Statistics, widened


def pooled(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, activation: Activation) -> Tensor:
    """`activation((x - mean) · scale + shift)`, averaged for each sample and channel."""
    return _Pooled.apply(activation, x, mean, scale, shift)


def _prologue(activation: Activation, mean: Tensor, scale: Tensor, shift: Tensor) -> Prologue:
    return Prologue(mean, scale, shift=shift, activation=activation)


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, x: Tensor, *table: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x, *table)
        axes = Statistics.CHANNELS.axes(x.dim())
        return _prologue(activation, *table).apply(x).mean(axes, keepdim=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        x, *table = ctx.saved_tensors
        prologue, wide = _prologue(ctx.activation, *table), widened(x)
        slope, *sums = gradients.slope(x, prologue).apply(torch.ones_like(wide))
        share = of_results[0] / math.prod(x.shape[2:])
        dx, of = gradients.of_prologue(prologue, x, *(share * each for each in (slope, *sums)))
        return None, dx, of.mean, of.scale, of.shift
