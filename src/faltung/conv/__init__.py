"""Floating-point convolution in 1, 2 and 3 dimensions. docs/architecture.md maps this folder."""

from faltung.conv.functional import conv1d_weight, conv2d_weight, conv3d_weight

__all__ = ["conv1d_weight", "conv2d_weight", "conv3d_weight"]  # what other families may use
