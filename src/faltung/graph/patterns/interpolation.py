"""The gradient of linear upsampling, gathered along one axis after another.

Torch scatters it with atomic additions, eight for each value of a volume. In SegResNet that took
half of a training step. An input is read by only a few neighbouring outputs, so it can fetch them.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.stages import widened
from faltung.graph import nodes
from faltung.graph.patterns import editing
from faltung.graph.patterns.steps import scale_factors
from faltung.runtime.layout import Operand

_LINEAR = re.compile(r"upsample_(bi|tri)?linear\dd")
_MOST_TAPS = 9  # along an axis, as for a factor of 4


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        is_linear = _LINEAR.fullmatch(nodes.operation(node)) and editing.needs_gradient(node)
        if is_linear and (steps := _steps(node)):
            x, aligns = node.all_input_nodes[0], nodes.arguments(node)["align_corners"]
            node.replace_input_with(x, editing.emit(node, Tensor.detach, x))
            editing.replace(node, editing.emit(node.next, gathering, x, node, steps, aligns))


def _steps(node: Node) -> list[float] | None:
    """For each axis, how far apart the outputs lie in the input."""
    given = nodes.arguments(node)
    old, new = nodes.traced(given["input"]).shape[2:], nodes.traced(node).shape[2:]
    factors = scale_factors(node)
    if len(node.all_input_nodes) > 1 or not all(isinstance(n, int) for n in (*old, *new)):
        return None
    steps = []
    for before, after, factor in zip(old, new, factors or [None] * len(old), strict=True):
        if before == after:  # Torch then copies, whatever the factor.
            steps.append(1.0)
        elif given["align_corners"]:
            steps.append((before - 1) / max(after - 1, 1) * (after > 1))
        else:
            steps.append(1 / factor if factor else before / after)
    return steps if all(2 / _MOST_TAPS <= step <= 1 for step in steps) else None


def _gathered(gradient: Tensor, axis: int, length: int, step: float, aligns: bool) -> Tensor:
    """Output j lies at `(j + half) · step - half`, and reads the inputs within 1 of that."""
    half, outputs = 0.0 if aligns else 0.5, gradient.shape[axis]
    places = torch.arange(length, dtype=gradient.dtype, device=gradient.device)
    firsts = (((places - 1 + half) / step - half).floor().long() + 1).clamp(min=0)
    shape, terms = (length, *[1] * (gradient.dim() - 1 - axis)), []
    for tap in range(math.ceil(2 / step)):
        read = ((firsts + tap + half).to(places.dtype) * step - half).clamp(0, length - 1)
        weights = ((1 - (read - places).abs()) * (firsts + tap < outputs)).view(shape)
        values = gradient.index_select(axis, (firsts + tap).clamp(max=outputs - 1))
        terms.append(torch.where(weights > 0, weights * values, 0))
    return sum(terms[1:], terms[0])


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, upsampled: Tensor, *options: Any) -> Tensor:
        ctx.input, ctx.options = Operand.of(x), options
        return upsampled.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (steps, aligns) = gradients, ctx.options
        gradient = widened(gradient)
        # Inductor lays out a gather's result by the order of its axes.
        channels, first = (-1, 1) if ctx.input.is_channels_last else (1, 2)
        gradient = gradient.movedim(1, channels)
        for axis, (length, step) in enumerate(zip(ctx.input.shape[2:], steps, strict=True), first):
            if length != gradient.shape[axis]:
                gradient = _gathered(gradient, axis, length, step, aligns)
        return gradient.movedim(channels, 1), None, None, None


@editing.graph_operator("(Tensor x, Tensor upsampled, float[] steps, bool aligns) -> Tensor")
def gathering(*arguments: Any) -> Tensor:
    return _Gathering.apply(*arguments)
