"""A norm, described in the tests' terms, and checking both of its directions against float64."""

import dataclasses
import functools
import math

import torch
from helpers import lay_out

from faltung.conv.reference import error
from faltung.fusion.activations import Activation
from faltung.norm import Norm, dispatch, reference, stages


@dataclasses.dataclass
class Case:
    kind: str
    shape: tuple
    layout: str = "last"
    dtype: torch.dtype = torch.float32
    activation: str | None = None
    residual: bool = False
    groups: int = 1
    affine: bool = True
    running: bool = False
    training: bool = True
    vector_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = None
    mean: float = 0.5

    def __str__(self):
        fields = dataclasses.fields(self)
        given = [(f.name, v) for f in fields if (v := getattr(self, f.name)) != f.default]
        return " ".join(f"{k}={v}" if isinstance(v, int) else str(v) for k, v in given)

    @property
    def norm(self):
        activation = Activation.of(self.activation)
        return Norm(
            self.kind, self.groups, self.training, 0.25, 1e-3, activation, self.output_dtype
        )

    def tensors(self, device):
        """The output's gradient, then the arguments of `norm.fused`."""

        def feature_map(dtype, mean=0.0):
            values = torch.randn(self.shape, device=device)
            # Each sample and channel has a mean of its own.
            values += (
                torch.randn(self.shape[:2] + (1,) * (len(self.shape) - 2), device=device) + mean
            )
            return lay_out(values.to(dtype), self.layout)

        def vector(is_there):
            values = (torch.rand(self.shape[1], device=device) + 0.5).to(self.vector_dtype)
            return lay_out(values, self.layout.replace("last", "first")) if is_there else None

        output_dtype, running = self.output_dtype or self.dtype, self.running or not self.training
        return (
            feature_map(output_dtype),
            feature_map(self.dtype, self.mean),
            *map(vector, (self.affine, self.affine, running, running)),
            feature_map(output_dtype) if self.residual else None,
        )


def eagerly(norm, *tensors):
    """On our kernels, as the public functions run it."""
    return dispatch.route(norm, *tensors)(*tensors)


def in_stages(norm, x, weight, bias, running_mean, running_var, residual):
    vectors = (weight, bias, running_mean, running_var)
    if norm.uses_input_stats:
        table = stages.coefficients(norm, *stages.moments(x), math.prod(x.shape[2:]), *vectors)
    else:
        table = stages.running_coefficients(norm, x.dim(), *vectors)
    return stages.normalize(x, *table, residual, norm.activation, norm.dtype)


def check(case, device, function=eagerly):
    given = case.tensors(device)
    expected = reference.compute(case.norm, *given)
    results = reference.outcome(functools.partial(function, case.norm), *given)
    assert results["output"].dtype == (case.output_dtype or case.dtype)
    for name, result in results.items():
        limit = max(reference.ERROR_LIMITS[dtype] for dtype in (result.dtype, case.dtype))
        assert result.shape == expected[name].shape
        assert error(result, expected[name]) <= limit, name
    return results
