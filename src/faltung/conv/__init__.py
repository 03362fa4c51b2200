"""Floating-point convolution in 1, 2 and 3 dimensions. docs/architecture.md maps this folder."""
