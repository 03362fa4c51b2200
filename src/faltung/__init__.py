"""Fast convolutions for PyTorch, NumPy and CuPy."""

import importlib
from typing import TYPE_CHECKING, Any

from faltung import binary, distributed, ndimage, nn, signal
from faltung.conv.explain import Choice, Explanation
from faltung.conv.functional import (
    conv1d,
    conv1d_weight,
    conv2d,
    conv2d_weight,
    conv3d,
    conv3d_weight,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from faltung.conv.local import local_conv1d, local_conv2d, local_conv3d
from faltung.errors import ArgumentError
from faltung.graph import Frozen, compile, freeze
from faltung.nn.convert import convert, revert
from faltung.nn.enable import disable, enable
from faltung.norm.functional import batch_norm, group_norm, instance_norm
from faltung.profiling import LayerProfile, Profile, explain, profile

if TYPE_CHECKING:
    from faltung import compat, rbm, shapes

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "Choice",
    "Explanation",
    "Frozen",
    "LayerProfile",
    "Profile",
    "batch_norm",
    "binary",
    "compat",
    "compile",
    "conv1d",
    "conv1d_weight",
    "conv2d",
    "conv2d_weight",
    "conv3d",
    "conv3d_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "distributed",
    "enable",
    "explain",
    "freeze",
    "group_norm",
    "instance_norm",
    "local_conv1d",
    "local_conv2d",
    "local_conv3d",
    "ndimage",
    "nn",
    "profile",
    "rbm",
    "revert",
    "shapes",
    "signal",
]


def __getattr__(name: str) -> Any:
    """The applications are imported on first use."""
    if name not in ("compat", "rbm", "shapes"):
        raise AttributeError(f"module 'faltung' has no attribute {name!r}")
    return importlib.import_module(f"faltung.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
