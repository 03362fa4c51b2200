"""The depthwise algorithm: which problems it takes, and getting their tensors to its kernels."""

import math
from typing import Protocol

import torch
from torch import Tensor

from faltung.conv import kernel_types
from faltung.conv.problem import Pass, Problem, Run
from faltung.conv.stencil import Apply, Stencil, Weights, axes_of, map_of
from faltung.runtime import cuda
from faltung.runtime.layout import Operand
from faltung.runtime.memory import Allocator

# A channel's filters are staged in fast memory, and one float32 sum takes all of their taps.
_MOST_TAPS = 4096
# Tiles are unrolled over the phases of a stride, and over the gaps of a strided dilation.
_MOST_STRIDE = 8
# A CPU thread copies all that lies under a dilated filter, for at least 64x64 targets.
_MOST_REACH = 2**17
_LEAST_WINDOW = 64
# Past this multiplier a convolution is a matrix product more than a stencil.
_MOST_USEFUL_MULTIPLIER = 4
# On two Zen 3 cores, against oneDNN: 5x5 channels last is 0.9x and 3x3x3 is 1.5x. Channels first,
# 7x7 on rows of 14 is 0.8x, and 3x3 on rows of 56 is 1.2x.
_LEAST_CPU_USES = 27  # of each input
_LEAST_CPU_MAP_WORK = 10_000  # taps times the square of a row's length


class Backend(Protocol):
    """A device's `depthwise` module."""

    def prefers_channels_first(self, transposed: Stencil) -> bool: ...
    def technique(self, stencil: Stencil) -> str: ...
    def prepare_apply(self, stencil: Stencil, new_target: Allocator) -> Apply: ...
    def prepare_weights(self, stencil: Stencil, new_gradient: Allocator) -> Weights: ...


def declines(problem: Problem) -> str | None:
    """Why this algorithm cannot run `problem` on any machine, or None if it can."""
    geometry = problem.geometry
    inputs, outputs = geometry.inputs_per_group, geometry.outputs_per_group
    if geometry.is_local:
        return "needs weights that all positions share"
    if not geometry.is_depthwise:
        return f"needs one input or one output channel per group, not {inputs} and {outputs}"
    if reason := kernel_types.declines(problem):
        return reason
    taps = inputs * outputs * math.prod(geometry.filter_size)
    if taps > _MOST_TAPS:
        return f"takes at most {_MOST_TAPS} taps in a group, not {taps}"
    for stride, dilation in zip(geometry.stride, geometry.dilation, strict=True):
        if stride > _MOST_STRIDE:
            return f"takes strides up to {_MOST_STRIDE}, not {stride}"
        if stride > 1 and dilation > _MOST_STRIDE:
            return f"takes dilations up to {_MOST_STRIDE} along a strided axis, not {dilation}"
    window = math.prod([reach + _LEAST_WINDOW for reach in geometry.reach[-2:]])
    if max(geometry.reach) > _MOST_REACH or (problem.device.type == "cpu" and window > _MOST_REACH):
        return f"takes no filter that spans as much as {geometry.reach} with its dilation"
    return None


def unavailable(device: torch.device) -> str | None:
    """What this machine lacks for running the kernels on `device`, or None if nothing."""
    return cuda.unavailable(device) if device.type == "cuda" else None


def loses(problem: Problem, sizes_are_known: bool) -> str | None:
    """Why torch is expected to be faster on a problem that this algorithm can run."""
    multiplier = problem.geometry.inputs_per_group * problem.geometry.outputs_per_group
    if multiplier > _MOST_USEFUL_MULTIPLIER:
        return f"is slower than a matrix product at {multiplier} filters in a group"
    return _loses_to_onednn(problem, sizes_are_known) if problem.device.type == "cpu" else None


def _loses_to_onednn(problem: Problem, sizes_are_known: bool) -> str | None:
    """Where oneDNN has a tuned kernel, ours wins only if arithmetic outweighs copying windows."""
    geometry = problem.geometry
    taps = math.prod(geometry.filter_size)
    is_plain_2d = geometry.dilation == (1, 1)
    if problem.pass_ == Pass.FORWARD:
        is_tuned = geometry.dims > 1
    else:
        is_tuned = is_plain_2d and (problem.pass_ == Pass.INPUT_GRADIENT or taps <= 9)
    if not is_tuned:
        return None
    if problem.first.is_channels_last:
        if taps < _LEAST_CPU_USES * math.prod(geometry.stride):
            return "is slower than oneDNN for small filters on channels-last maps"
    elif sizes_are_known and geometry.input_shape[-1] ** 2 * taps < _LEAST_CPU_MAP_WORK:
        return "is slower than oneDNN for small filters on narrow maps"
    return None


def technique(problem: Problem) -> str:
    """A few words on the kernel that would run."""
    return _backend(problem.device).technique(_arrange(problem)[0])


def prepare(problem: Problem) -> Run:
    """Compile or load the kernels for `problem`."""
    if problem.pass_ == Pass.WEIGHT_GRADIENT:
        return _prepare_weights(problem)
    return _prepare_apply(problem)


def _backend(device: torch.device) -> Backend:
    if device.type == "cuda":
        from faltung.conv.gpu import depthwise as gpu

        return gpu
    from faltung.conv.cpu import depthwise as cpu

    return cpu


def _arrange(problem: Problem) -> tuple[Stencil, Operand, Operand]:
    """The stencil, and the source and target as its kernel needs them to lie in memory."""
    geometry = problem.geometry
    source = problem.first
    target = problem.second if problem.pass_ == Pass.WEIGHT_GRADIENT else problem.result
    fans = (geometry.inputs_per_group, geometry.outputs_per_group)
    flipped = problem.pass_ == Pass.INPUT_GRADIENT
    fan_in, fan_out = fans[::-1] if flipped else fans
    residual = problem.residual and problem.residual.broadcast(target.shape)

    def arranged_as(channels_last: bool) -> tuple[Stencil, Operand, Operand]:
        def usable(operand: Operand) -> Operand:
            view = map_of(operand, geometry, channels_last).view
            innermost_stride = view.channel_stride if channels_last else view.col_stride
            return operand if innermost_stride == 1 else operand.dense(channels_last)

        stencil = Stencil(
            *axes_of(geometry, problem.pass_),
            border=geometry.border,
            flipped=flipped,
            fan_in=fan_in,
            fan_out=fan_out,
            source=map_of(usable(source), geometry, channels_last),
            target=map_of(usable(target), geometry, channels_last),
            channels_last=channels_last,
            dtype=problem.dtype,
            device=problem.device,
            has_bias=problem.bias is not None,
            residual=residual and map_of(residual, geometry, channels_last),
            activation=problem.activation,
        )
        return stencil, usable(source), usable(target)

    arranged = arranged_as(channels_last=False)
    if source.is_channels_last and not _backend(problem.device).prefers_channels_first(arranged[0]):
        return arranged_as(channels_last=True)
    return arranged


def _prepare_apply(problem: Problem) -> Run:
    stencil, source_layout, target_layout = _arrange(problem)
    apply = _backend(problem.device).prepare_apply(stencil, target_layout.allocator())
    copy_source = source_layout != problem.first
    copy_target = target_layout != problem.result
    new_source, new_result = map(Operand.allocator, (source_layout, problem.result))

    def run(source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if copy_source:
            source = new_source().copy_(source)
        if bias is not None:
            bias = bias.contiguous()
        target = apply(source, weight.contiguous(), bias, residual)
        return new_result().copy_(target) if copy_target else target

    is_ready = problem.second.is_contiguous and (
        problem.bias is None or problem.bias.strides == (1,)
    )
    return apply if is_ready and not (copy_source or copy_target) else run


def _prepare_weights(problem: Problem) -> Run:
    stencil, source_layout, target_layout = _arrange(problem)
    weights = _backend(problem.device).prepare_weights(stencil, problem.result.allocator())
    copy_source = source_layout != problem.first
    copy_target = target_layout != problem.second
    new_source, new_target = map(Operand.allocator, (source_layout, target_layout))

    def run(source: Tensor, target: Tensor, *_: Tensor | None) -> Tensor:
        if copy_source:
            source = new_source().copy_(source)
        if copy_target:
            target = new_target().copy_(target)
        return weights(source, target)

    return run
