"""Batch, instance and group norm, with a residual and an activation."""

from faltung.norm import reference
from faltung.norm.problem import Kind, Norm
from faltung.norm.stages import coefficients, fused, moments, normalize, running_coefficients

__all__ = [
    "Kind",
    "Norm",
    "coefficients",
    "fused",
    "moments",
    "normalize",
    "reference",
    "running_coefficients",
]
