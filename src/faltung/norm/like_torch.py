"""A norm in the place of torch's own, with the type and the strides that torch would give.

Those depend on the device, on autocast and on torch's version. So the first call of each kind asks
torch, by running its function on a few zeros that are laid out as the input is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.norm import dispatch, select, vendor
from faltung.norm.problem import Norm, like
from faltung.runtime import modes
from faltung.runtime.layout import Operand
from faltung.runtime.routes import Routes

_Run = Callable[..., Tensor | None]
_routes = Routes()


def call(fields: tuple[Any, ...], keeps_format: bool, *tensors: Any) -> Tensor | None:
    """None if torch must run it. With `keeps_format`, the result is as the input, not as torch's.

    The arguments are those of `dispatch.call`, without an activation and a residual.
    """
    try:
        return _in_its_format(fields, *tensors, None) if keeps_format else _call(fields, tensors)
    except ArgumentError:  # Torch has errors of its own, and takes a few calls more.
        return None


def _in_its_format(fields: tuple[Any, ...], *tensors: Any) -> Tensor:
    """Even a small one must not reach torch channels last, where its group norm loses digits."""
    kind, _, uses_input_stats, *_ = fields
    if select.pays(kind, tensors[0], uses_input_stats, keeps_format=True):
        return dispatch.call(fields, None, *tensors)
    return vendor.run(dispatch.checked(fields, None, *tensors), *tensors)


def _call(fields: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor | None:
    key = (fields, *[tensor is None for tensor in tensors])
    given = tuple([tensor for tensor in tensors if tensor is not None])
    if (run := _routes.find(key, given)) is None:
        if modes.needs_dispatcher() or not modes.are_plain(*tensors):
            return None
        run = _route(dispatch.checked(fields, None, *tensors, None), *tensors, None)
        _routes.add(key, given, run, is_ours=True)
    return run(*tensors, None)


def _route(norm: Norm, input: Tensor, *others: Any) -> _Run:
    if not select.has_kernels(input, *others):
        return _declined
    given = Operand.of(input)
    small = like(given).dense(given.is_channels_last, _shrunk(given.shape))
    if given != like(given) or (torchs := _torchs_result(norm, small, *others)) is None:
        return _declined
    norm = norm._replace(dtype=torchs.dtype)
    if torchs.strides == small.strides:
        return dispatch.route(norm, input, *others)
    if torchs.strides == small.dense(False).strides and not given.is_contiguous:
        return functools.partial(_on_copy, dispatch.route(norm, input.contiguous(), *others))
    return _declined


def _shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Axes of length 1 stay so, since they decide how torch reads the format."""
    return tuple(size if axis == 1 else min(size, 2) for axis, size in enumerate(shape))


@torch.no_grad()
def _torchs_result(norm: Norm, input: Operand, *others: Any) -> Operand | None:
    vectors = [tensor if tensor is None else tensor.clone() for tensor in others[:4]]
    try:
        return Operand.of(vendor.function(norm, input.empty().zero_(), *vectors))
    except (RuntimeError, ValueError):  # It refuses this mixture of types.
        return None


def _on_copy(run: _Run, input: Tensor, *others: Any) -> Tensor | None:
    return run(input.contiguous(), *others)


def _declined(*_: Any) -> None:
    return None
