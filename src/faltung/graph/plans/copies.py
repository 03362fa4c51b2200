"""The rules for operators that only move data, as in operators.py: views, and copies into views."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from faltung.graph import nodes
from faltung.graph.plans.builder import Builder, Empty
from faltung.runtime import torch_compat
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Plan

_VIEWS = {"permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "mT", "numpy_T"}
_VIEWS |= {"select", "slice", "narrow", "chunk", "split", "split_with_sizes", "unbind"}
_VIEWS |= {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
# They change no value, given that the input and the result are both float32.
_IDLE = {"contiguous", "clone", "alias", "detach", "to", "type_as", torch_compat.TO_COPY}


def rule(node: Node) -> Callable[..., Any] | None:
    name, given = nodes.operation(node), nodes.arguments(node)
    if name in _VIEWS and not nodes.overwrites(node):
        return functools.partial(_view, node.target)
    if name in ("expand_as", "reshape_as"):
        return functools.partial(_view_as, name.removesuffix("_as"))
    if name in _IDLE or (name in nodes.DROPOUTS and not given["train"]):
        return _same
    if name in ("cat", "concat", "concatenate"):
        return _concatenate if len({nodes.traced(t).dim() for t in given["tensors"]}) == 1 else None
    if "upsample_nearest" in name and "scale_factors" in given:
        factors = given["scale_factors"] or ()
        are_whole = all(isinstance(each, float) and each.is_integer() for each in factors)
        return functools.partial(_upsample, node.target) if are_whole else None
    if name == "pad":
        return _pad if given["mode"] in ("constant", "replicate") else None
    if name == "pixel_shuffle":
        return _pixel_shuffle if nodes.traced(node).dim() == 4 else None
    if name in ("slice_scatter", "select_scatter"):
        return functools.partial(_scatter, getattr(torch.ops.aten, name.removesuffix("_scatter")))
    others: dict[str, Any] = {"stack": _stack, "constant_pad_nd": _fill_pad, "copy": _copy}
    return others.get(name)


def view(builder: Builder, input: Any, name: str, *arguments: Any) -> Any:
    """As the method of `Tensor` that has this name."""
    return _view(getattr(Tensor, name), builder, input, *arguments)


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
        offsets = (int(each.storage_offset()) for each in tensors)
        views = [builder.checked(view) for view in map(buffer.view, layouts, offsets)]
        return views[0] if isinstance(results, Tensor) else views

    return views_of(builder.stored(input))


def _view_as(name: str, builder: Builder, input: Any, other: Any) -> Buffer:
    return view(builder, input, name, other.layout.shape)


def _same(builder: Builder, input: Any, *_: Any, **more: Any) -> Any:
    """A broadcast is copied, since an operator after the plan may write to the result."""
    if 0 not in input.layout.strides:
        return input
    return builder.pending(builder.formula(input), input.layout.without_gaps())


def _copy(builder: Builder, old: Any, new: Any, *_: Any) -> Any:
    if new.layout.shape == old.layout.shape:
        return _same(builder, new)
    return builder.pending(builder.stored(new), old.layout.without_gaps())


def _resized(layout: Operand, shape: list[int]) -> Operand:
    return layout.dense(len(shape) > 2 and layout.is_channels_last, tuple(shape))


def _concatenate(builder: Builder, parts: list[Any], dim: int = 0) -> Buffer:
    layouts, start = [part.layout for part in parts], 0
    shape = [*layouts[0].shape]
    axis = dim % len(shape)
    shape[axis] = sum(layout.shape[axis] for layout in layouts)
    is_last = len(shape) > 2 and any(layout.is_channels_last for layout in layouts)
    whole = Buffer.new("concatenation", layouts[0].dense(is_last, tuple(shape)))
    for part, layout in zip(parts, layouts, strict=True):
        builder.write(builder.formula(part), whole.narrow(axis, start, layout.shape[axis]))
        start += layout.shape[axis]
    return whole


def _stack(builder: Builder, parts: list[Any], dim: int = 0) -> Buffer:
    return _concatenate(builder, [view(builder, part, "unsqueeze", dim) for part in parts], dim)


def _scatter(operator: Any, builder: Builder, input: Any, part: Any, *where: Any) -> Any:
    """What a write through the view that `operator` gives has become."""
    if part.layout.shape == input.layout.shape:
        return _same(builder, part)
    whole = Buffer.new("updated", input.layout.without_gaps())
    builder.write(builder.formula(input), whole)
    builder.write(builder.formula(part), _view(operator, builder, whole, *where))
    return whole


def _fill_pad(builder: Builder, input: Any, amounts: list[int], value: float = 0) -> Any:
    return _pad(builder, input, amounts, "constant", value)


def _pad(
    builder: Builder,
    input: Any,
    amounts: list[int],
    mode: str = "constant",
    value: float | None = None,
) -> Any:
    """The inside, and then the borders of one axis after another. A negative amount crops."""
    if not any(amounts):
        return _same(builder, input)
    shape = [*input.layout.shape]
    sides = [*zip(reversed(range(len(shape))), amounts[::2], amounts[1::2], strict=False)]
    for axis, before, after in sides:
        shape[axis] += before + after
    whole = builder.checked(Buffer.new("padded", _resized(input.layout, shape)))
    inside, borders = whole, list[tuple[Any, Buffer]]()
    for axis, before, after in sides:
        start, end = max(before, 0), shape[axis] - max(after, 0)
        if start >= end:
            raise Empty
        if min(before, after) < 0:
            input = view(builder, input, "narrow", axis, start - before, end - start)
        for edge, first, length in ((start, 0, before), (end - 1, end, after)):
            if length > 0:
                source = inside.narrow(axis, edge, 1) if mode == "replicate" else value or 0.0
                borders.append((source, inside.narrow(axis, first, length)))
        inside = inside.narrow(axis, start, end - start)
    for source, target in [(input, inside), *reversed(borders)]:
        builder.write(builder.formula(source), target)
    return whole


def _upsample(
    operator: Any, builder: Builder, input: Any, size: list[int] | None, factors: list[float] | None
) -> Buffer:
    """A copy, in which each axis of the source is followed by one that it broadcasts along."""
    source = builder.stored(input)
    samples, channels, *old = source.layout.shape
    new = size or [n * int(factor) for n, factor in zip(old, factors or (), strict=True)]
    shape = [samples, channels, *new]
    target = builder.checked(Buffer.new("upsampled", _resized(source.layout, shape)))
    if any(n % length for n, length in zip(new, old, strict=True)):
        builder.add(Plan([Call(operator, (source, tuple(new), None), (target,))]), {})
        return target
    spread = (each for length in old for each in (length, 1))
    split = (each for n, length in zip(new, old, strict=True) for each in (length, n // length))
    builder.write(
        view(builder, source, "view", (samples, channels, *spread)),
        view(builder, target, "view", (samples, channels, *split)),
    )
    return target


def _pixel_shuffle(builder: Builder, input: Any, factor: int) -> Buffer:
    samples, channels, rows, cols = input.layout.shape
    channels //= factor**2
    shape = [samples, channels, rows * factor, cols * factor]
    target = Buffer.new("shuffled", _resized(input.layout, shape))
    source = view(builder, input, "view", (samples, channels, factor, factor, rows, cols))
    builder.write(
        view(builder, source, "permute", (0, 1, 4, 2, 5, 3)),
        view(builder, target, "view", (samples, channels, rows, factor, cols, factor)),
    )
    return target
