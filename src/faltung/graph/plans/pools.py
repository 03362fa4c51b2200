"""The rules for torch's pools, as in operators.py."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from faltung.graph import nodes
from faltung.graph.patterns import steps
from faltung.graph.plans.builder import Builder
from faltung.pooling import cpu
from faltung.runtime.axis import Axis
from faltung.runtime.plan import Buffer


def rule(node: Node) -> Callable[..., Buffer] | None:
    given, (source, *others) = nodes.arguments(node), map(nodes.traced, node.all_input_nodes)
    if others or (dims := source.dim() - 2) not in (1, 2, 3):
        return None
    if steps.is_pool(node):
        return functools.partial(mean, given.get("keepdim", True))
    if not re.fullmatch(f"(max|avg)_pool{dims}d", name := nodes.operation(node)):
        return None
    divisor = given.get("divisor_override")
    if set(given.get("dilation", [1])) != {1} or (divisor is not None and divisor < 1):
        return None
    if name.startswith("avg") and divisor is None:
        divisor = cpu.BY_PADDED_WINDOW if given["count_include_pad"] else cpu.BY_WINDOW
    options = (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    per_axis = zip(*([*each] * (dims // len(each)) for each in options), strict=True)
    axes = [Axis(taps=taps, stride=stride, padding=padding) for taps, stride, padding in per_axis]
    return functools.partial(_pool, axes, given["ceil_mode"], divisor)


def mean(keeps_axes: bool, builder: Builder, input: Any, *_: Any, **more: Any) -> Buffer:
    source = builder.dense(input, channels_last=True)
    samples, channels, *size = source.layout.shape
    shape = (samples, channels, *[1] * len(size) * keeps_axes)
    target = Buffer.new("means", source.layout.dense(True, shape))
    builder.plan += cpu.mean(source, target, builder.cpu)
    return target


def _pool(
    axes: list[Axis],
    rounds_up: bool,
    divisor: int | None,
    builder: Builder,
    input: Any,
    *_: Any,
    **more: Any,
) -> Buffer:
    source = builder.dense(input, channels_last=True)
    samples, channels, *size = source.layout.shape
    axes = [_sized(axis, n, rounds_up) for axis, n in zip(axes, size, strict=True)]
    shape = (samples, channels, *(axis.length for axis in axes))
    target = Buffer.new("pooled", source.layout.dense(True, shape))
    builder.plan.append(cpu.launch(source, target, axes, divisor, builder.cpu))
    return target


def _sized(axis: Axis, size: int, rounds_up: bool) -> Axis:
    """Even with `ceil_mode`, no window starts in the padding after the source."""
    steps = (size + 2 * axis.padding - axis.taps + (axis.stride - 1) * rounds_up) // axis.stride
    return axis._replace(size=size, length=steps + (steps * axis.stride < size + axis.padding))
