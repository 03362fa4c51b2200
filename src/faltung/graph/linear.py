"""Linear layers on a CPU, as 1x1 convolutions: those get a packed weight and a fused activation."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from faltung.conv import ConvOptions, PreparedConv
from faltung.graph import fusion, nodes
from faltung.graph.hooks import Unhooked


class Linear(Unhooked):
    def __init__(self, convolution: PreparedConv) -> None:
        super().__init__()
        self.convolution, self.algorithms = convolution, convolution.algorithms

    def forward(self, input: Tensor) -> Tensor:
        *outer, inputs = input.shape
        rows = math.prod(outer)
        image = input.reshape(min(rows, 1), max(rows, 1), 1, inputs).movedim(-1, 1)
        result = self.convolution(image)
        return result.movedim(1, -1).reshape(*outer, result.shape[1])


def chain_from(node: Node) -> fusion.ConvChain | None:
    """None unless the node is a linear layer that gains by this."""
    if nodes.operation(node) != "linear" or not (given := nodes.constant_arguments(node)):
        return None
    weight, bias = given["weight"], given["bias"]
    is_plain = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (is_plain and weight.is_cpu and weight.dtype == torch.float32 and weight.numel()):
        return None
    options = ConvOptions(1, 0, 1, 1)
    chain = fusion.ConvChain.of(node, "linear", weight[..., None, None], bias, options=options)
    fusion.take_activation(chain)
    return chain
