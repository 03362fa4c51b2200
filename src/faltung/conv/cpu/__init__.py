"""Convolution kernels for CPUs: explicit SIMD, and the Python that chooses their tiles."""
