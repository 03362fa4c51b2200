"""The operators of torch's that a plan can hold. A rule takes a `Builder` and their arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from faltung.fusion import elementwise
from faltung.fusion.activations import Activation
from faltung.fusion.elementwise import Formula
from faltung.graph import affine, nodes
from faltung.graph.patterns import steps
from faltung.graph.plans import pools
from faltung.graph.plans.builder import Builder
from faltung.runtime import torch_compat
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer

Rule = Callable[..., Any]
_VIEWS = ("permute", "transpose", "movedim", "t", "squeeze", "unsqueeze", "select", "slice")
_VIEWS += ("narrow", "expand", "reshape", "flatten", "unflatten", "chunk", "split")  # type: ignore[assignment]
_MOST_BUFFERS = 6  # in a formula that is still added to, which bounds the number of kernels


def rule(node: Node) -> Rule | None:
    """For a node whose tensors are float32, and on a CPU."""
    if not (name := nodes.operation(node)):
        return None
    given = nodes.arguments(node)
    if activation := steps.activation(node):
        return functools.partial(_activate, activation)
    if name in elementwise.OPERATIONS and given.keys() <= {"self", "other", "alpha"}:
        is_real = isinstance(given["other"], Node | int | float)
        return functools.partial(_combine, name) if is_real and given.get("alpha", 1) == 1 else None
    if name in _VIEWS and not nodes.overwrites(node):
        return functools.partial(_view, node.target)
    if name in ("contiguous", "alias", "detach") or (name == "dropout" and not given["train"]):
        return lambda builder, input, *options, **more: input
    if name == "batch_norm" and (step := affine.step_into(node)):
        return functools.partial(_scale_and_shift, *(each.float() for each in step.affine))
    if name in ("cat", "concat", "concatenate"):
        return _concatenate if len({nodes.traced(t).dim() for t in given["tensors"]}) == 1 else None
    if name.startswith("upsample_nearest") and (factors := given.get("scale_factors")):
        are_whole = all(isinstance(each, float) and each.is_integer() for each in factors)
        return functools.partial(_upsample, [*map(int, factors)]) if are_whole else None
    return pools.rule(node)


def number_or_item(node: Node, first: Any, *others: Any) -> Any:
    """The value of a node that needs no rule: a size, or one of several results."""
    if nodes.operation(node) == "sym_size":
        return first.layout.shape[others[0]]
    return node.target(first, *others)  # type: ignore[operator]


def _activate(activation: Activation, builder: Builder, input: Any, *_: Any, **more: Any) -> Any:
    return builder.pending(
        Formula.of(activation, _term(builder, input)), input.layout.without_gaps()
    )


def _combine(name: str, builder: Builder, *given: Any, **more: Any) -> Any:
    layouts = [each.layout for each in given[:2] if not isinstance(each, int | float)]
    shape = np.broadcast_shapes(*(layout.shape for layout in layouts))
    largest = max(layouts, key=lambda layout: math.prod(layout.shape))
    terms = (_term(builder, each, shape) for each in given[:2])
    return builder.pending(Formula.of(name, *terms), largest.broadcast(shape).without_gaps())


def _term(builder: Builder, value: Any, shape: tuple[int, ...] | None = None) -> Any:
    """A formula that would be computed again for each element of a broadcast is stored first."""
    formula = builder.formula(value)
    if isinstance(formula, Formula) and (
        len(elementwise.buffers(formula)) > _MOST_BUFFERS or shape not in (None, value.layout.shape)
    ):
        return builder.stored(value)
    return formula


def _scale_and_shift(scale: Tensor, shift: Tensor, builder: Builder, input: Any, *_: Any) -> Any:
    shape = (-1, *[1] * (len(input.layout.shape) - 2))
    scaled = _combine("mul", builder, input, builder.constant(scale.view(shape)))
    return _combine("add", builder, scaled, builder.constant(shift.view(shape)))


def _view(operator: Any, builder: Builder, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch finds its layout, from a tensor without data. A reshape may need a copy first."""

    def views_of(buffer: Buffer) -> Any:
        with torch_compat.without_dispatch_modes():
            base = buffer.layout._replace(device=torch.device("meta")).empty()
            results = operator(base, *args, **kwargs)
        tensors = [results] if isinstance(results, Tensor) else results
        if any(each.untyped_storage() is not base.untyped_storage() for each in tensors):
            return views_of(builder.dense(buffer, channels_last=False))
        layouts = (Operand.of(each)._replace(device=buffer.layout.device) for each in tensors)
        offsets = (each.storage_offset() for each in tensors)
        views = [builder.checked(view) for view in map(buffer.view, layouts, offsets)]
        return views[0] if isinstance(results, Tensor) else views

    return views_of(builder.stored(input))


def view(builder: Builder, input: Any, name: str, *arguments: Any) -> Buffer:
    """As the method of `Tensor` that has this name."""
    return _view(getattr(Tensor, name), builder, input, *arguments)


def _concatenate(builder: Builder, parts: list[Any], dim: int = 0) -> Buffer:
    first, lengths = parts[0].layout, [part.layout.shape[dim] for part in parts]
    axis, start = dim % len(first.shape), 0
    shape = (*first.shape[:axis], sum(lengths), *first.shape[axis + 1 :])
    is_last = len(shape) > 2 and any(part.layout.is_channels_last for part in parts)
    order = (0, *range(2, len(shape)), 1) if is_last else tuple(range(len(shape)))
    whole = Buffer.new("concatenation", first._replace(shape=shape).in_order(order))
    for part, length in zip(parts, lengths, strict=True):
        builder.write(builder.formula(part), whole.narrow(axis, start, length))
        start += length
    return whole


def _upsample(factors: list[int], builder: Builder, input: Any, *_: Any, **more: Any) -> Buffer:
    """A copy, in which each axis of the source is followed by one that it broadcasts along."""
    source = builder.stored(input)
    samples, channels, *size = source.layout.shape
    shape = (samples, channels, *(n * factor for n, factor in zip(size, factors, strict=True)))
    target = Buffer.new("upsampled", source.layout.dense(source.layout.is_channels_last, shape))
    split = [n for pair in zip(size, factors, strict=True) for n in pair]
    spread = (n for length in size for n in (length, 1))
    builder.write(
        view(builder, source, "view", (samples, channels, *spread)),
        view(builder, target, "view", (samples, channels, *split)),
    )
    return target
