"""Batch, instance and group norm, with a residual and an activation."""

from faltung.norm import like_torch, reference
from faltung.norm.problem import Kind, Norm
from faltung.norm.select import pays
from faltung.norm.stages import coefficients, fused, moments, normalize, running_coefficients

__all__ = [
    "Kind",
    "Norm",
    "coefficients",
    "fused",
    "like_torch",
    "moments",
    "normalize",
    "pays",
    "reference",
    "running_coefficients",
]
