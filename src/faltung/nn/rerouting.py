"""Reaching convolutions and norms in code that is not ours: a layer's, or a tensor subclass's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from faltung.conv import Pass, call
from faltung.norm import Kind, like_torch
from faltung.runtime.modes import ORDINARY_TYPES, are_ordinary, is_distributed, is_python_subclass
from faltung.runtime.torch_compat import saved_tensors_hooks

_LIKE_TORCH = (None, False, True, None)  # the fields of `conv.Arguments` from `weight_size` on


class Rerouting(TorchFunctionMode):
    """Within it, this thread's calls of `F.conv2d` and its siblings are those of our modules."""

    def __init__(self) -> None:
        self._hooks = _saving_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint that began within the mode is recomputed without it, and so by torch.
        if func not in _FUNCTIONS or _saving_hooks() != self._hooks:
            return func(*args, **(kwargs or {}))
        read, dims = _FUNCTIONS[func]
        fields, tensors = read(dims, *args, **(kwargs or {}))
        if is_distributed(*tensors):
            return call(fields, *tensors)
        if any(map(is_python_subclass, types)) and not torch.compiler.is_dynamo_compiling():
            # The subclass must see torch's function, which it may know. When it has done its part
            # and calls the function again, we are asked again, and `types` is empty.
            return NotImplemented
        if types or not all(_has_plain_data(tensor) for tensor in tensors if tensor is not None):
            return func(*args, **(kwargs or {}))
        return call(fields, *_plain(tensors))


class NormRerouting(TorchFunctionMode):
    """Likewise for `F.batch_norm` and its siblings. See `like_torch.call` for `keeps_format`."""

    def __init__(self, keeps_format: bool) -> None:
        self._keeps_format, self._hooks = keeps_format, _saving_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NORMS and _saving_hooks() == self._hooks:
            subclasses = [kind for kind in types if kind not in ORDINARY_TYPES]
            if any(map(is_python_subclass, subclasses)):
                return NotImplemented
            fields, tensors = _NORMS[func](*args, **(kwargs or {}))
            if not subclasses:
                result = like_torch.call(fields, self._keeps_format, *_plain(tensors))
                if result is not None:
                    return result
        return func(*args, **(kwargs or {}))


def _plain(tensors: tuple[Any, ...]) -> list[Any]:
    return [t.as_subclass(Tensor) if is_python_subclass(type(t)) else t for t in tensors]


def _saving_hooks() -> Any:
    return None if torch.compiler.is_dynamo_compiling() else saved_tensors_hooks()


def _has_plain_data(tensor: Tensor) -> bool:
    is_known = are_ordinary(tensor) or is_python_subclass(type(tensor))
    return is_known and tensor.layout == torch.strided and not tensor.is_quantized


def _convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    """The fields of `conv.Arguments`, and the four tensors."""
    steps = [_per_axis(each) for each in (stride, padding, dilation)]
    fields = (Pass.FPROP, dims, *steps, groups, "auto", "zeros", None, 0, *_LIKE_TORCH)
    return fields, (input, weight, bias, None)


def _transposed(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    *steps, extra = [_per_axis(each) for each in (stride, padding, dilation, output_padding)]
    fields = (Pass.DGRAD, dims, *steps, groups, "auto", "zeros", None, extra, *_LIKE_TORCH)
    return fields, (input, weight, bias, None)


def _per_axis(value: Any) -> Any:
    """Torch takes a list of one number for all axes."""
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else tuple(value)
    return value


_FUNCTIONS: dict[Any, tuple[Callable[..., tuple[Any, ...]], int]] = {
    torch.conv1d: (_convolution, 1),
    torch.conv2d: (_convolution, 2),
    torch.conv3d: (_convolution, 3),
    torch.conv_transpose1d: (_transposed, 1),
    torch.conv_transpose2d: (_transposed, 2),
    torch.conv_transpose3d: (_transposed, 3),
}


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """The fields of a `Norm`, and the tensors. Torch passes every argument on to a mode."""
    return (Kind.BATCH, 1, training, momentum, eps), (
        input,
        weight,
        bias,
        running_mean,
        running_var,
    )


def _instance_norm(input: Tensor, use_input_stats: bool, **others: Any) -> tuple[Any, ...]:
    fields, tensors = _batch_norm(input, training=use_input_stats, **others)
    return (Kind.INSTANCE, *fields[1:]), tensors


def _group_norm(input: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    return (Kind.GROUP, groups, True, 0.0, eps), (input, weight, bias, None, None)


_NORMS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    F.group_norm: _group_norm,
}
