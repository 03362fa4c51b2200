"""Giving tensors the very strides that the model's have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.fusion import elementwise
from faltung.runtime import cache, executor, machines, memory, modes, torch_compat
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan

Forward = Callable[..., Sequence[Any]]  # gives the leaves of the output
Layout = tuple[int, torch.Size, tuple[int, ...]]  # a leaf's index, shape and strides


def copy_with(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The strides may leave gaps. Along an axis whose stride is 0, the first value is kept."""
    result = tensor.new_empty_strided(tensor.shape, strides)
    if 0 not in strides:
        return result.copy_(tensor)
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once].copy_(tensor[once])
    return result


def in_order(tensor: Tensor, order: Any) -> Tensor:
    """Dense, with its axes in `order`, outermost first."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return copy_with(tensor, memory.strides_in_order(tensor.shape, order))


def narrowed(tensor: Tensor) -> Sequence[int]:
    """Its strides, but if it lies in memory that is mostly gaps, with each gap one element wide."""
    shape, strides = tensor.shape, list(tensor.stride())
    axes = sorted(zip(strides, shape, range(len(shape)), strict=True))
    if sum(stride * (size - 1) for stride, size, _ in axes) > 2 * tensor.numel():
        old_end = end = 1
        for stride, size, axis in axes:
            if stride:
                strides[axis] = end + (stride != old_end)
                old_end, end = stride * size, strides[axis] * size
    return strides


def layouts_of(leaves: Sequence[Any]) -> list[Layout]:
    return [
        (index, leaf.shape, leaf.stride())
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided
    ]


def laid_out(forward: Forward, layouts: list[Layout]) -> Forward:
    """`forward`, whose tensors then have those strides."""

    def run(inputs: Any) -> list[Any]:
        results = list(forward(inputs))
        for index, shape, strides in layouts:
            if results[index].stride() != strides:
                results[index] = _restrided(results[index], shape, strides)
        return results

    return run


def _restrided(tensor: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:  # Its size depends on the data, so only the order of axes is known.
        order = memory.axis_order([2] * len(shape), strides)
        strides = memory.strides_in_order(tensor.shape, order)
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or old == new for size, old, new in axes):
        return tensor.as_strided(tensor.shape, strides)
    has_kernel = tensor.is_cpu and modes.are_plain(tensor) and not torch_compat.dispatch_modes()
    return (_copy(Operand.of(tensor), strides) if has_kernel else copy_with)(tensor, strides)


@cache.cached
def _copy(layout: Operand, strides: tuple[int, ...]) -> Callable[[Tensor, Any], Tensor]:
    """On a CPU, our kernel changes the format several times as fast as torch's."""
    source, target = Buffer("source", layout), Buffer("target", layout._replace(strides=strides))
    machine, is_dense = machines.describe(layout.device), target.layout.is_contiguous
    if not (isinstance(machine, machines.Cpu) and elementwise.takes(layout) and is_dense):
        return copy_with
    plan = Plan([elementwise.launch(source, target, machine)])
    return executor.build(plan, {"source": layout, "strides": None}, [target], layout.device)
