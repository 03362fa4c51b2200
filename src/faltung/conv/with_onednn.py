"""The algorithm "torch" for a weight that never changes, on a CPU.

oneDNN then packs the weight once, and applies the epilogue itself. These are the operators that
torch's own compiler uses to that end.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from faltung.conv import epilogue
from faltung.conv.epilogue import LEAKY_SLOPE, Activation
from faltung.conv.problem import Pass, Problem, Run
from faltung.runtime.borders import Border

# A name, numbers and a variant.
_ACTIVATIONS: dict[Activation, tuple[str, list[float], str]] = {
    Activation.IDENTITY: ("none", [], ""),
    Activation.RELU: ("relu", [], ""),
    Activation.RELU6: ("hardtanh", [0.0, 6.0], ""),
    Activation.LEAKY_RELU: ("leaky_relu", [LEAKY_SLOPE], ""),
    Activation.SIGMOID: ("sigmoid", [], ""),
    Activation.SILU: ("swish", [], ""),
    Activation.GELU: ("gelu", [], "none"),
}


def applies(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
        problem.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and problem.dtype == torch.float32
        and problem.pass_ == Pass.FORWARD
        and geometry.dims > 1
        and (geometry.border, geometry.before) == (Border.CONSTANT, geometry.after)
        and math.prod(geometry.input_shape) > 0
    )


def prepare(problem: Problem) -> Run:
    geometry, operators = problem.geometry, torch.ops.mkldnn
    options: tuple[Any, ...] = (
        geometry.before,
        geometry.stride,
        geometry.dilation,
        geometry.groups,
    )
    activation, convolve = _ACTIVATIONS[problem.activation], operators._convolution_pointwise

    # With a sum it takes no other activations, and in torch 2.11 no map that has both formats.
    after_sum = {Activation.IDENTITY: None, Activation.RELU: "relu"}
    result = problem.result
    fuses_sum = (
        problem.activation in after_sum and problem.residual == result and not result.is_contiguous
    )

    @functools.cache
    def packed(weight: Tensor) -> Tensor:
        """oneDNN's layout depends on the input's size, and in another it would pack with each call.

        Sizes that get the same layout share one copy.
        """
        fresh = operators._reorder_convolution_weight(weight, *options, geometry.input_shape)
        layout = bytes(operators._get_mkldnn_serialized_md(fresh).tolist())
        return problem.deriving(layout, lambda _: fresh)(weight)

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        operands = (packed(weight), bias, *options)
        if residual is None:
            return convolve.default(input, *operands, *activation)
        if fuses_sum:
            then = ("add", None, after_sum[problem.activation], (), None)
            return convolve.binary(input, residual, *operands, *then)
        sums = convolve.default(input, *operands, *_ACTIVATIONS[Activation.IDENTITY])
        return epilogue.finish(sums, residual, problem.activation, inplace=True)

    return run
