"""The definition of each pass, in float64 and with no convolution routine: the tests' oracle."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from faltung.conv import epilogue, padding
from faltung.conv.epilogue import Activation
from faltung.conv.problem import Geometry, Pass


def compute(
    pass_: Pass,
    geometry: Geometry,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = Activation.IDENTITY,
) -> Tensor:
    definition = _DEFINITIONS[pass_]
    sums = definition(geometry, first.detach().double(), second.detach().double())
    if bias is not None:
        sums = sums + epilogue.per_channel(bias.detach().double(), geometry.dims)
    return epilogue.finish(sums, None if residual is None else residual.detach(), activation)


def error(result: Tensor, expected: Tensor) -> float:
    """‖result - expected‖ / ‖expected‖. A NaN in `result` gives NaN, which is under no limit."""
    difference = (result.detach().double() - expected).norm()
    return float(difference / expected.norm()) if difference else 0.0


def worst(errors: Iterable[float]) -> float:
    """The largest, or NaN if any is. Python's `max` would skip a NaN."""
    return float(torch.tensor(list(errors), dtype=torch.float64).max())


def error_limit(pass_: Pass, dtype: torch.dtype) -> float:
    """The most `error` that faltung's kernels may have."""
    if dtype == torch.float32:
        return 1e-5 if pass_ == Pass.WEIGHT_GRADIENT else 2e-6
    return {torch.float64: 1e-13, torch.float16: 1e-3, torch.bfloat16: 5e-3}[dtype]


def _forward(geometry: Geometry, input: Tensor, weight: Tensor) -> Tensor:
    output = input.new_zeros(geometry.output_shape)
    for tap, window in _windows(geometry, _padded(geometry, input)):
        filters = _grouped_filters(geometry, weight, tap)
        _grouped(geometry, output).add_((window.unsqueeze(2) * filters).sum(3))
    return output


def _input_gradient(geometry: Geometry, output: Tensor, weight: Tensor) -> Tensor:
    with torch.enable_grad():
        input = output.new_zeros(geometry.input_shape, requires_grad=True)
        padded = _padded(geometry, input)
    gradient = torch.zeros_like(padded)
    for tap, window in _windows(geometry, gradient):
        filters = _grouped_filters(geometry, weight, tap)
        window.add_((_grouped(geometry, output).unsqueeze(3) * filters).sum(2))
    return torch.autograd.grad(padded, input, gradient)[0]


def _weight_gradient(geometry: Geometry, input: Tensor, output: Tensor) -> Tensor:
    weight = input.new_zeros(geometry.weight_shape)
    for tap, window in _windows(geometry, _padded(geometry, input)):
        products = _grouped(geometry, output).unsqueeze(3) * window.unsqueeze(2)
        weight.movedim((0, 1), (-2, -1))[tap] = products.sum(
            (0, *range(4, products.dim()))
        ).flatten(0, 1)
    return weight


_DEFINITIONS = {
    Pass.FORWARD: _forward,
    Pass.INPUT_GRADIENT: _input_gradient,
    Pass.WEIGHT_GRADIENT: _weight_gradient,
}


def _padded(geometry: Geometry, input: Tensor) -> Tensor:
    return padding.pad(input, geometry.before, geometry.after, geometry.border)


def _grouped(geometry: Geometry, maps: Tensor) -> Tensor:
    """(sample, group, channel in the group, *position)"""
    return maps.unflatten(1, (geometry.groups, -1))


def _grouped_filters(geometry: Geometry, weight: Tensor, tap: tuple[int, ...]) -> Tensor:
    """(group, output in the group, input in the group, *ones)"""
    filters = weight.movedim((0, 1), (-2, -1))[tap]
    return filters.reshape(geometry.groups, -1, geometry.inputs_per_group, *[1] * geometry.dims)


def _windows(geometry: Geometry, padded: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Each tap, with a view of the inputs that it multiplies, one for each output position."""
    for tap in itertools.product(*map(range, geometry.filter_size)):
        axes = zip(tap, geometry.dilation, geometry.stride, geometry.output_shape[2:], strict=True)
        slices = [slice(None)] * 2 + [
            slice(index * dilation, index * dilation + (size - 1) * stride + 1, stride)
            for index, dilation, stride, size in axes
        ]
        yield tap, _grouped(geometry, padded[tuple(slices)])
