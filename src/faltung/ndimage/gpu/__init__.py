"""Filter kernels for NVIDIA GPUs."""
