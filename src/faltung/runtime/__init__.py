"""Compiling, caching and launching kernels. Nothing here knows what a convolution is."""
