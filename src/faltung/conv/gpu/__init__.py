"""Convolution kernels for NVIDIA GPUs: CUDA C++, and the Python that chooses their tiles."""
