"""Batch, instance and group norm, with a residual and an activation."""

from faltung.norm import like_torch, reference
from faltung.norm.operator import launch
from faltung.norm.planner import plan
from faltung.norm.problem import Kind, Norm
from faltung.norm.select import has_kernels, pays
from faltung.norm.stages import coefficients, fused, moments, normalize, running_coefficients

__all__ = [
    "Kind",
    "Norm",
    "coefficients",
    "fused",
    "has_kernels",
    "launch",
    "like_torch",
    "moments",
    "normalize",
    "pays",
    "plan",
    "reference",
    "running_coefficients",
]
