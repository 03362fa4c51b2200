"""Pooling for inference on a GPU. Torch's kernels take several times as long as a copy."""

from faltung.pooling.launch import Axis, Pool, kernel_for

__all__ = ["Axis", "Pool", "kernel_for"]
