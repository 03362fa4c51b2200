"""Torch's convolution modules on faltung's functions: same arguments, same `state_dict`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from faltung.conv import Pass, call, left_to_torch
from faltung.nn.channels_last import turned
from faltung.nn.rerouting import Rerouting
from faltung.nn.stand_in import StandIn, export_as_torchs, record, trace_again
from faltung.runtime import interception
from faltung.runtime.cache import switches
from faltung.runtime.modes import ORDINARY_TYPES, is_distributed, is_python_subclass
from faltung.runtime.torch_compat import ConvNd, missing, output_padding

_FPROP, _DGRAD, _ = Pass


class _Conv(StandIn, ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor and self._steps_aside_for(input):
            return trace_again(self, input)
        try:  # Attributes are found only after a failed search, which would double our overhead.
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # It is parametrized, pruned or replicated.
            weight, bias = self.weight, self.bias  # type: ignore[assignment]
        if not self._channels_last:
            return self._conv_forward(input, weight, bias)  # type: ignore[arg-type]
        dims = len(self.kernel_size)
        return turned(self._conv_forward(turned(input, dims), weight, bias), dims)  # type: ignore[arg-type]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        fields = (
            _FPROP, len(self.kernel_size), self.stride, self.padding, self.dilation, self.groups,
            "auto", self.padding_mode, None, 0, None, False, True,
            self._channels_last or None,
        )  # fmt: skip
        if type(input) is Tensor and not (is_dynamo_compiling() or interception.is_on):
            try:
                guards = left_to_torch[
                    fields, bias is None, input.numel(), is_grad_enabled(), switches()
                ]
            except (KeyError, TypeError, RuntimeError):
                guards = []
            for matches in guards:
                if matches(input, weight):
                    return super()._conv_forward(input, weight, bias)
        if type(input) is Tensor and type(weight) in ORDINARY_TYPES and not input.is_mkldnn:
            return call(fields, input, weight, bias, None)
        if _are_torchs(input, weight):
            with _rerouting(input, weight):
                return super()._conv_forward(input, weight, bias)
        return convolution(input, weight, bias, False, *fields[1:])


class _ConvTranspose(StandIn, ConvNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self._steps_aside_for(input):
            return trace_again(self, input, *([] if output_size is None else [output_size]))
        if not self._channels_last:
            return self._transposed(input, output_size)
        dims = len(self.kernel_size)
        return turned(self._transposed(turned(input, dims), output_size), dims)

    def _transposed(self, input: Tensor, output_size: list[int] | None) -> Tensor:
        if _are_torchs(input, weight := self.weight):
            with _rerouting(input, weight):
                return super().forward(input, output_size)
        dims, sizes = len(self.kernel_size), (self.stride, self.padding, self.kernel_size)
        extra = output_padding(self, input, output_size, *sizes, dims, self.dilation)
        options = (self.stride, self.padding, self.dilation, self.groups, "auto", "zeros", None)
        rest = (tuple(extra), None, False, True, self._channels_last or None)
        return convolution(input, weight, self.bias, True, dims, *options, *rest)


if missing:  # Torch's own methods then run.
    del _Conv.forward, _Conv._conv_forward, _ConvTranspose.forward


def _are_torchs(input: Any, weight: Any) -> bool:
    """Whether they are tensors of a kind that only torch's own code knows, as in an export."""
    if isinstance(input, Proxy) or isinstance(weight, Proxy) or is_distributed(input, weight):
        return False
    if type(input) in ORDINARY_TYPES and type(weight) in ORDINARY_TYPES:
        return input.is_mkldnn
    export_as_torchs()
    return True


def _rerouting(*tensors: Any) -> AbstractContextManager[Any]:
    """A subclass such as MONAI's MetaTensor gets to see torch's call, and we then run that."""
    is_reached = not is_dynamo_compiling() and any(is_python_subclass(type(t)) for t in tensors)
    return Rerouting() if is_reached else nullcontext()


def convolution(input: Any, weight: Any, bias: Any, is_transposed: bool, *fields: Any) -> Tensor:
    """With the fields of `conv.Arguments` after the first. torch.fx records it as one call."""
    if isinstance(input, Proxy) or isinstance(weight, Proxy):
        return record(convolution, input, weight, bias, is_transposed, *fields)
    return call((_DGRAD if is_transposed else _FPROP, *fields), input, weight, bias, None)


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `faltung.conv1d`.

    It takes torch's arguments, and input (N, C_in, L). See `Conv2d`.

    >>> Conv1d(4, 8, 3)(torch.randn(1, 4, 10)).shape
    torch.Size([1, 8, 8])
    """


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `faltung.conv2d`.

    It is a subclass of torch's, with the same arguments and `state_dict`. It maps (N, C_in, H, W)
    to (N, C_out, H_out, W_out), with the strides that torch's module would give.

    Raises:
        ArgumentError: from a call, if the input does not fit the layer.

    >>> Conv2d(8, 8, 7, padding=3, groups=8)(torch.randn(1, 8, 14, 14)).shape
    torch.Size([1, 8, 14, 14])
    """


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on `faltung.conv3d`.

    It takes torch's arguments, and input (N, C_in, D, H, W). See `Conv2d`.

    >>> Conv3d(4, 8, 3)(torch.randn(1, 4, 5, 6, 7)).shape
    torch.Size([1, 8, 3, 4, 5])
    """


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `faltung.conv_transpose1d`.

    It takes torch's arguments, and input (N, C_in, L). See `Conv2d`.

    >>> ConvTranspose1d(4, 8, 2, stride=2)(torch.randn(1, 4, 10)).shape
    torch.Size([1, 8, 20])
    """


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `faltung.conv_transpose2d`.

    It takes torch's arguments, and input (N, C_in, H, W). See `Conv2d`.

    >>> ConvTranspose2d(4, 8, 2, stride=2)(torch.randn(1, 4, 5, 6)).shape
    torch.Size([1, 8, 10, 12])
    """


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `faltung.conv_transpose3d`.

    It takes torch's arguments, and input (N, C_in, D, H, W). See `Conv2d`.

    >>> ConvTranspose3d(4, 8, 2, stride=2)(torch.randn(1, 4, 3, 4, 5)).shape
    torch.Size([1, 8, 6, 8, 10])
    """
