"""Checking a call's arguments, and turning them into a Request. Torch's compiler traces this."""

import sys
from typing import Any, NamedTuple

import torch

from faltung import options
from faltung.conv.algorithms import NAMES
from faltung.conv.problem import ROLES, Geometry, Pass, Request
from faltung.errors import ArgumentError, one_of
from faltung.fusion.activations import Activation
from faltung.runtime.borders import PADDING_MODES, Border
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.sizes import reach

_BORDERS = {mode: border for border, mode in PADDING_MODES.items()}


class Arguments(NamedTuple):
    """Everything but the tensors, just as the user gave it."""

    pass_: Pass
    dims: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    algorithm: Any
    padding_mode: Any = "zeros"
    activation: Any = None
    output_padding: Any = 0
    weight_size: Any = None
    is_local: bool = False
    like_torch: bool = False  # as in `Request`
    channels_last: bool | None = None  # likewise

    @property
    def other_name(self) -> str:
        return "grad_output" if self.pass_ == Pass.WGRAD else "weight"

    def request(
        self, input: Operand, other: Operand, bias: Operand | None, residual: Operand | None
    ) -> Request:
        _check_kinds(input, ((self.other_name, other), ("bias", bias), ("residual", residual)))
        geometry = _geometry(self, input.shape, other.shape)
        _check_addends(geometry.result_shape(self.pass_), bias, residual, self.is_local)
        algorithm, activation = one_of("algorithm", self.algorithm, NAMES), self.activation
        formats = (self.like_torch, self.channels_last)
        return Request(self.pass_, geometry, algorithm, Activation.of(activation), *formats)


def check_recorded(request: Request, source: Operand, other: Operand, *addends: Any) -> None:
    """A traced graph holds a request, and may be given other tensors than it was traced with."""
    geometry, names = request.geometry, ROLES[request.pass_]
    shapes = {ROLES[pass_][2]: geometry.result_shape(pass_) for pass_ in Pass}
    _check_kinds(source, tuple(zip((names[1], "bias", "residual"), (other, *addends), strict=True)))
    for name, operand in zip(names, (source, other), strict=False):
        if operand.shape != shapes[name]:
            raise ArgumentError(
                f"{name} must have shape {shapes[name]}, as when it was traced, not {operand.shape}"
            )
    _check_addends(shapes[names[2]], addends[0], addends[1], geometry.is_local)


def layer_geometry(
    dims: int,
    in_channels: Any,
    out_channels: Any,
    input_size: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    padding_mode: Any,
) -> Geometry:
    """That of a locally connected module's arguments, for one sample."""
    named = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
    inputs, outputs, groups = (options.integer(*each, least=1) for each in named.items())
    if inputs % groups or outputs % groups:
        raise ArgumentError(
            f"in_channels and out_channels must be multiples of groups={groups}, "
            f"not {inputs} and {outputs}"
        )
    input_shape = (1, inputs, *options.per_axis("input_size", input_size, dims, least=1))
    taps = options.per_axis("kernel_size", kernel_size, dims, least=1)
    weight_shape = (outputs, inputs // groups, *taps)
    shared = Arguments(Pass.FPROP, dims, stride, padding, dilation, groups, "auto", padding_mode)
    return _geometry(shared, input_shape, weight_shape)._replace(is_local=True)


def _check_kinds(input: Operand, others: tuple[tuple[str, Operand | None], ...]) -> None:
    inexact = input.dtype.is_floating_point or input.dtype.is_complex
    if input.dtype == torch.bool or (input.device.type == "cuda" and not inexact):
        raise ArgumentError(f"input must have a floating-point dtype, not {input.dtype}")
    for name, other in others:
        if other is not None and other.dtype != input.dtype:
            raise ArgumentError(f"{name} must have input's dtype {input.dtype}, not {other.dtype}")
        if other is not None and other.device != input.device:
            raise ArgumentError(
                f"{name} must be on input's device {input.device}, not {other.device}"
            )


def _check_addends(
    shape: Shape, bias: Operand | None, residual: Operand | None, is_local: bool
) -> None:
    if bias and bias.shape != shape[1:2] and not (is_local and bias.shape == shape[1:]):
        per_position = f"or {shape[1:]}, one for each position too, " if is_local else ""
        raise ArgumentError(
            f"bias must have shape {shape[1:2]}, one value for each output channel, "
            f"{per_position}not {bias.shape}"
        )
    if residual and not options.broadcasts(residual.shape, shape):
        raise ArgumentError(
            f"residual must broadcast to the output's shape {shape}, but has shape {residual.shape}"
        )


def _geometry(arguments: Arguments, input_shape: Shape, other_shape: Shape) -> Geometry:
    dims = arguments.dims
    if len(input_shape) != dims + 2:
        raise ArgumentError(
            f"input must have {dims + 2} dimensions, or {dims + 1} without a batch, "
            f"but has shape {input_shape}"
        )
    if 0 not in input_shape[:2] and 0 in input_shape[2:]:
        raise ArgumentError(f"input may be empty only in batch or channels, not as {input_shape}")
    stride = options.per_axis("stride", arguments.stride, dims, least=1)
    dilation = options.per_axis("dilation", arguments.dilation, dims, least=1)
    groups = options.integer("groups", arguments.groups, least=1)
    border = _BORDERS[one_of("padding_mode", arguments.padding_mode, tuple(_BORDERS))]
    weight_shape = _weight_shape(arguments, other_shape, groups)
    _check_channels(arguments.pass_, input_shape, weight_shape, groups)
    reaches = tuple(reach(*axis) for axis in zip(weight_shape[2:], dilation, strict=True))

    if arguments.pass_ == Pass.DGRAD:
        size, before, after = _untranspose(arguments, input_shape[2:], reaches, stride, dilation)
        input_shape = (input_shape[0], weight_shape[1] * groups, *size)
    else:
        before, after = options.padding(arguments.padding, input_shape[2:], reaches, stride)
    steps = (stride, dilation, before, after, groups, border, arguments.is_local)
    geometry = Geometry(input_shape, weight_shape, *steps)
    _check_fit(geometry)
    if geometry.is_local and other_shape != geometry.full_weight_shape:
        raise ArgumentError(
            f"weight must have shape {geometry.full_weight_shape}, with a filter for each of the "
            f"{geometry.output_shape[2:]} output positions, not {other_shape}"
        )
    if arguments.pass_ == Pass.WGRAD and other_shape != geometry.output_shape:
        raise ArgumentError(
            f"grad_output must have the output's shape {geometry.output_shape}, not {other_shape}"
        )
    return geometry


def _weight_shape(arguments: Arguments, other_shape: Shape, groups: int) -> Shape:
    name, shape = "weight", other_shape
    if arguments.is_local:
        if len(shape) != 2 * arguments.dims + 2:
            raise ArgumentError(
                f"weight must have {2 * arguments.dims + 2} dimensions, (*output_size, "
                f"out_channels, in_channels / groups, *kernel_size), not shape {shape}"
            )
        name, shape = "each position's weight", shape[arguments.dims :]
    if arguments.pass_ == Pass.WGRAD:
        if not isinstance(arguments.weight_size, tuple | list):
            raise ArgumentError(f"weight_size must be a shape, not {arguments.weight_size!r}")
        name = "weight_size"
        shape = tuple(options.integer(name, size, 0, sys.maxsize) for size in arguments.weight_size)
    if len(shape) != arguments.dims + 2:
        raise ArgumentError(f"{name} must have {arguments.dims + 2} dimensions, not shape {shape}")
    if shape[0] < groups or shape[0] % groups:
        raise ArgumentError(
            f"the first dimension of {name} must be a positive multiple of groups={groups}, "
            f"but its shape is {shape}"
        )
    if 0 in shape[2:]:
        raise ArgumentError(f"{name} must have at least one tap along each axis, not shape {shape}")
    return shape


def _check_channels(pass_: Pass, input_shape: Shape, weight_shape: Shape, groups: int) -> None:
    wanted = weight_shape[0] if pass_ == Pass.DGRAD else weight_shape[1] * groups
    if input_shape[1] != wanted:
        raise ArgumentError(
            f"input must have {wanted} channels for a weight of shape {weight_shape} and "
            f"groups={groups}, but has {input_shape[1]}"
        )


def _check_fit(geometry: Geometry) -> None:
    size = geometry.input_shape[2:]
    axes = zip(geometry.padded_size, geometry.reach, strict=True)
    if any(padded < taps for padded, taps in axes):
        raise ArgumentError(
            f"weight must fit in the padded input, but with its dilation it spans {geometry.reach} "
            f"and the padded input {geometry.padded_size}"
        )
    if geometry.border == Border.CONSTANT:
        return
    for length, before, after in zip(size, geometry.before, geometry.after, strict=True):
        most = length - 1 if geometry.border == Border.MIRROR else length
        if length == 0 or (geometry.border != Border.NEAREST and max(before, after) > most):
            raise ArgumentError(
                f"padding can be at most {max(most, 0)} on an axis of length {length} with "
                f"padding_mode={PADDING_MODES[geometry.border]!r}, not {max(before, after)}"
            )


def _untranspose(
    arguments: Arguments, input_size: Shape, reaches: Shape, stride: Shape, dilation: Shape
) -> tuple[Shape, Shape, Shape]:
    """The input size and padding of the convolution whose transpose the arguments describe."""
    extras = options.per_axis("output_padding", arguments.output_padding, arguments.dims, least=0)
    upsampled = tuple(length * step for length, step in zip(input_size, stride, strict=True))
    before, after = options.padding(arguments.padding, upsampled, reaches, stride)
    size, exact_after = [], []
    for axis, extra in enumerate(extras):
        if extra >= max(stride[axis], dilation[axis]):
            raise ArgumentError(
                f"output_padding must be less than stride {stride} or dilation {dilation}, "
                f"not {extras}"
            )
        full = (input_size[axis] - 1) * stride[axis] + reaches[axis]
        if arguments.padding == "same":
            full = max(full, upsampled[axis])
        length = full - before[axis] - after[axis] + extra
        if length < 1:
            raise ArgumentError(
                f"padding must leave some output, but {arguments.padding!r} removes all "
                f"{full + extra} elements of axis {axis + 2}"
            )
        size.append(length)
        # Room for one more window would imply an input larger than the one given.
        unread = full + extra - reaches[axis] - upsampled[axis] + stride[axis]
        exact_after.append(after[axis] - unread if unread >= stride[axis] else after[axis])
    return tuple(size), before, tuple(exact_after)
