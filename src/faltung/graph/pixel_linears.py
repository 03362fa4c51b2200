"""Linear layers over each pixel or token as 1x1 convolutions, where those would fuse what follows.

That is an activation, or the `permute` to channels first behind which ConvNeXt has its scale and
its residual. cuBLAS leaves each of them a pass of its own.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.activations import IDENTITY, Activation
from faltung.graph import affine, nodes
from faltung.graph.patterns import editing, feature_maps, steps
from faltung.runtime import machines

_DTYPES = (torch.float16, torch.bfloat16)  # In float32, `linear` has its own switch for TF32.
_LEAST_ELEMENTS = 2**20  # A pass over fewer takes less time than its launch.


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (_is_large_linear(node) and (user := nodes.only_user(node))):
            continue
        given = nodes.arguments(node).values()
        if activation := steps.activation(user):
            mapped = editing.emit(node, functools.partial(_convolve, activation), *given)
            editing.replace(user, editing.emit(user, torch.movedim, mapped, 1, -1))
        elif _moves_channels_first(user) and (affine.step_after(user) or steps.residual(user)):
            editing.replace(
                user, editing.emit(node, functools.partial(_convolve, IDENTITY), *given)
            )


def _is_large_linear(node: Node) -> bool:
    if nodes.operation(node) != "linear":
        return False
    (_, weight, bias), result = nodes.arguments(node).values(), nodes.traced(node)
    return (
        nodes.is_constant([weight, bias])
        and not nodes.is_constant(node)
        and nodes.traced(weight).dim() == 2
        and (bias is None or nodes.traced(bias).shape == nodes.traced(weight).shape[:1])
        and 3 <= result.dim() <= 5
        and result.dtype in _DTYPES
        and machines.has_gpu_kernels(result.device)
        and math.prod(feature_maps.operand(node).shape) >= _LEAST_ELEMENTS
    )


def _moves_channels_first(node: Node) -> bool:
    if nodes.operation(node) != "permute":
        return False
    dims = nodes.traced(node).dim()
    order = [axis % dims for axis in nodes.arguments(node)["dims"]]
    return order == [0, dims - 1, *range(1, dims - 1)]


def _convolve(activation: Activation, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[input.dim() - 3]
    weight = weight.reshape(*weight.shape, *[1] * (input.dim() - 2))
    return activation.apply(convolve(input.movedim(-1, 1), weight, bias))
