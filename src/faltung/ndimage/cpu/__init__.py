"""Filter kernels for CPUs."""
