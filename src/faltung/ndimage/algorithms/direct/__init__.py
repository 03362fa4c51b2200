"""Direct sums of one factor over an array: one launch, if the layout allows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct import cpu, cuda, pivots
from faltung.ndimage.algorithms.direct.stencil import (
    MOST_SPANS,
    SHORTEST_LINE,
    Grid,
    Stencil,
    arrange,
)
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import machines, memory
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.plan import Buffer, Call, Launch, Plan, copy, in_layout


def backend(device: torch.device) -> Any:
    return cpu if isinstance(machines.describe(device), machines.Cpu) else cuda


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    """Along a filtered axis, the lengths of source and target may differ."""
    steps, result, (shape, strides, *_) = Plan(), target, target.layout
    order = memory.axis_order(shape, strides)
    grid = arrange(factor.spans, source.layout, target.layout, order)
    if grid is None or not _suits(grid, factor, shape, order):
        order = _better_order(factor, shape)
        source = in_layout(steps, source, source.layout.in_order(order))
        target = Buffer.new("reordered target", target.layout.in_order(order))
        grid = arrange(factor.spans, source.layout, target.layout, order)
        assert grid is not None
    tap_order = tuple(sorted(range(len(factor.spans)), key=lambda i: order.index(factor.axes[i])))
    arithmetic = precision.for_pass(arithmetic, factor, source.layout.dtype)
    options = (arithmetic, cval, factor.divisor, factor.is_separable)
    stencil, device = Stencil(grid, source.layout, target.layout, *options), source.layout.device

    if isinstance(weights := factor.weights, Buffer):
        # Doubles keep their digits for the gain, which must be exactly 1 in a blur.
        dtype = torch.float64 if weights.layout.dtype == torch.float64 else torch.float32
        ordered = Buffer.flat("ordered weights", grid.taps, dtype, device)
        steps.append(Call(_ordered, (weights, tap_order, ordered.layout), (ordered,)))
        steps += cuda.plan_for_tensor(stencil, ordered, source, target)
    else:
        steps.append(_launch(stencil, factor, tap_order, source, target))
    return Plan(steps + [copy(target, result)] * (target is not result))


def _ordered(weights: Tensor, order: tuple[int, ...], layout: Operand) -> Tensor:
    return weights.detach().permute(order).to(layout.device, layout.dtype).contiguous()


def _suits(grid: Grid, factor: Factor, shape: Shape, order: tuple[int, ...]) -> bool:
    if factor.is_separable:
        return grid.cols.taps > 1
    is_tiny = max(shape, default=1) < SHORTEST_LINE
    return grid.line >= SHORTEST_LINE or is_tiny or order == _better_order(factor, shape)


def _better_order(factor: Factor, shape: Shape) -> tuple[int, ...]:
    """An order that always makes a grid, and has long lines if it can."""
    filtered = sorted(factor.axes, key=lambda axis: shape[axis])
    others = [axis for axis in range(len(shape)) if axis not in filtered]
    is_short = all(shape[axis] < SHORTEST_LINE for axis in filtered)
    has_batch = math.prod(shape[axis] for axis in others) >= SHORTEST_LINE
    if is_short and has_batch and len(filtered) < MOST_SPANS and not factor.is_separable:
        return (*filtered, *others)
    return (*others, *filtered)


def _launch(stencil: Stencil, factor: Factor, order: tuple[int, ...], *ends: Buffer) -> Launch:
    """For weights that the host can read. The kernel takes them flat, with the spans in `order`."""
    given: Any = factor.weights
    weights = np.array(given if isinstance(given, tuple) else given.flatten().tolist(), np.float64)
    if factor.is_separable:
        parts = np.split(weights, factor.shape[:1])
        weights = np.concatenate([parts[span] for span in order])
    else:
        weights = weights.reshape(factor.shape).transpose(order).ravel()
        if pivots.are_extreme(weights, stencil.arithmetic.real):
            plain = stencil.arithmetic._replace(real=torch.float64, has_pivots=False)
            stencil = stencil._replace(arithmetic=plain)
    return backend(stencil.source.device).launch(stencil, weights, *ends)
