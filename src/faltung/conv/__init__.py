"""Floating-point convolution in 1, 2 and 3 dimensions. docs/architecture.md maps this folder."""

from faltung.conv import aten_kernels, fused, torch_format
from faltung.conv.arguments import layer_geometry
from faltung.conv.dispatch import call, in_torch_operators, left_to_torch, showing_local_layers
from faltung.conv.explain import Choice, Explanation, Route, explain_call, explain_request
from faltung.conv.functional import (
    Padding,
    Size,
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
from faltung.conv.operator import unflatten
from faltung.conv.prepared import ConvOptions, PreparedConv
from faltung.conv.problem import Pass, Problem, Request, local_order

# What other families may use.
__all__ = [
    "Choice",
    "ConvOptions",
    "Explanation",
    "Padding",
    "Pass",
    "PreparedConv",
    "Problem",
    "Request",
    "Route",
    "Size",
    "aten_kernels",
    "call",
    "conv1d",
    "conv1d_weight",
    "conv2d",
    "conv2d_weight",
    "conv3d",
    "conv3d_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain_call",
    "explain_request",
    "fused",
    "in_torch_operators",
    "layer_geometry",
    "left_to_torch",
    "local_conv1d",
    "local_conv2d",
    "local_conv3d",
    "local_order",
    "showing_local_layers",
    "torch_format",
    "unflatten",
]
