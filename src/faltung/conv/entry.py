"""From a call as users write it to one that `dispatch` can run."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.conv import dispatch
from faltung.conv.arguments import Arguments
from faltung.conv.problem import Pass
from faltung.errors import ArgumentError


def call(
    fields: tuple[Any, ...],
    input: Tensor,
    second: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """`fields` are those of `Arguments`. A plain tuple finds the same plan, and is made faster."""
    if not torch._C._is_any_autocast_enabled():
        result = dispatch.run_planned(fields, input, second, bias, residual)
        if result is not None:
            return result
    arguments = Arguments(*fields)
    result = dispatch.run(*standardise(arguments, input, second, bias, residual))
    is_unbatched = input.dim() == arguments.dims + 1
    return result.squeeze(0) if is_unbatched and arguments.pass_ != Pass.WEIGHT_GRADIENT else result


def standardise(
    arguments: Arguments,
    input: Tensor,
    second: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> tuple[Arguments, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The same call with a batch axis, in autocast's dtype, and with hashable arguments."""
    if not (
        isinstance(input, Tensor)
        and isinstance(second, Tensor)
        and (bias is None or isinstance(bias, Tensor))
        and (residual is None or isinstance(residual, Tensor))
    ):
        required = {"input": input, arguments.second_name: second}
        optional = {"bias": bias, "residual": residual}
        given = required | {name: value for name, value in optional.items() if value is not None}
        name = next(name for name, value in given.items() if not isinstance(value, Tensor))
        raise ArgumentError(f"{name} must be a torch.Tensor, not {type(given[name]).__name__}")
    if input.dim() == arguments.dims + 1:
        input = input.unsqueeze(0)
        if arguments.pass_ == Pass.WEIGHT_GRADIENT:
            second = second.unsqueeze(0)
    if torch._C._is_any_autocast_enabled():
        input, second, bias, residual = map(_autocast, (input, second, bias, residual))
    if not torch.compiler.is_compiling():
        try:
            hash(arguments)
        except TypeError:
            arguments = Arguments._make(map(_frozen, arguments))
    return arguments, input, second, bias, residual


def _autocast(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device_type = tensor.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device_type))


def _frozen(value: Any) -> Any:
    """Lists and arrays as tuples. Anything else that has no hash fails the checks as a string."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else repr(value)
