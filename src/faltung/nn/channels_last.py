"""What `convert(model, channels_last=True)` adds to a model's layers, and to its errors."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from faltung.runtime.modes import is_distributed

_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}
_HOOK = "_faltung_hook"
_VIEW_ERROR = "view size is not compatible"
_NOTE = (
    "faltung.convert(model, channels_last=True) keeps feature maps channels last, where view "
    "cannot merge the channels with another axis. Call reshape there, or convert the model "
    "without channels_last."
)


def turned(feature_map: Any, dims: int) -> Any:
    """Channels last, if it is a batch of images or volumes. Torch has no such format for others.

    Unlike `contiguous`, `to` gives a single channel the strides by which torch tells the format.
    Compilers choose formats themselves, and a copy in the graph would keep them from fusing.
    """
    if is_compiling() or dims not in _FORMATS:
        return feature_map
    if not isinstance(feature_map, Tensor) or is_distributed(feature_map):
        return feature_map
    if feature_map.dim() != dims + 2 or feature_map.layout != torch.strided:
        return feature_map
    # On a CPU, torch's instance norm of one sample is wrong if its gradient is channels last, and
    # the model may call `F.instance_norm` where `convert` does not reach it. This round trip
    # makes both the feature map and its gradient contiguous.
    if feature_map.is_cpu and feature_map.shape[0] == 1 and torch.is_grad_enabled():
        return feature_map.flatten().view(feature_map.shape)
    return feature_map.to(memory_format=_FORMATS[dims])


def watch(model: nn.Module) -> None:
    """Has a failure of `view` in a call of the model say where the format came from."""
    vars(model)[_HOOK] = model.register_forward_hook(explain_failure, always_call=True)


def unwatch(model: nn.Module) -> None:
    if hook := vars(model).pop(_HOOK, None):
        hook.remove()


def explain_failure(*_: Any) -> None:
    """Pickled models name this function."""
    error = None if is_compiling() else sys.exception()
    if error and _VIEW_ERROR in str(error) and _NOTE not in getattr(error, "__notes__", ()):
        error.add_note(_NOTE)
