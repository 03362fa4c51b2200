"""Torch's convolution modules on faltung's functions: same arguments, same `state_dict`."""

from typing import TypeVar

import torch
import torch.fx
from torch import Tensor
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.utils import parametrize

from faltung.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from faltung.errors import ArgumentError

Model = TypeVar("Model", bound=torch.nn.Module)

# torch.fx records these as single calls, as it does torch's own layers.
torch.fx.wrap("conv1d")
torch.fx.wrap("conv2d")
torch.fx.wrap("conv3d")
torch.fx.wrap("conv_transpose1d")
torch.fx.wrap("conv_transpose2d")
torch.fx.wrap("conv_transpose3d")


def _as_torch_takes(input: Tensor, module: _ConvNd) -> Tensor:
    """Torch's 1D layers always return contiguous tensors, and models call `view` on them."""
    return input.contiguous() if len(module.kernel_size) == 1 else input


class _Conv(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = (conv1d, conv2d, conv3d)[len(self.kernel_size) - 1]
        options = (self.stride, self.padding, self.dilation, self.groups)
        return convolve(
            _as_torch_takes(input, self), weight, bias, *options, padding_mode=self.padding_mode
        )

    def _get_name(self) -> str:
        return f"faltung.{type(self).__name__}"


class _ConvTranspose(_ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        dims = len(self.kernel_size)
        convolve = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[dims - 1]
        sizes = (self.stride, self.padding, self.kernel_size)
        output_padding = self._output_padding(input, output_size, *sizes, dims, self.dilation)  # type: ignore[arg-type]
        options = (self.stride, self.padding, tuple(output_padding), self.groups, self.dilation)
        return convolve(_as_torch_takes(input, self), self.weight, self.bias, *options)

    _get_name = _Conv._get_name


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `faltung.conv1d`."""


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `faltung.conv2d`.

    >>> Conv2d(8, 8, 7, padding=3, groups=8)(torch.randn(1, 8, 14, 14)).shape
    torch.Size([1, 8, 14, 14])
    """


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on `faltung.conv3d`."""


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `faltung.conv_transpose1d`."""


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `faltung.conv_transpose2d`."""


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `faltung.conv_transpose3d`."""


_REPLACEMENTS: dict[type, type[torch.nn.Module]] = {
    getattr(torch.nn, ours.__name__): ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


def convert(model: Model) -> Model:
    """Make the convolution modules of `model` faltung's, in place, and return it.

    Each module stays the same object with the same Parameters, hooks and parametrizations, so
    optimizers and checkpoints carry on. Subclasses of torch's modules are left as they are.

    >>> convert(torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, groups=8)))[0]
    faltung.Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1), groups=8)
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
        if replacement is None:
            continue
        if parametrize.is_parametrized(module):
            # Its parametrized tensors are properties of a class that its deep copies share.
            injected = type(module)
            replacement = type(injected.__name__, (replacement,), dict(vars(injected)))
        module.__class__ = replacement
    return model
