"""Scales and shifts that no convolution took, with their residual and activation, as one pass."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.fx import Node

from faltung import norm
from faltung.fusion.activations import IDENTITY, Activation
from faltung.graph import affine, nodes
from faltung.graph.affine import Affine, Step
from faltung.graph.hooks import Unhooked
from faltung.graph.patterns import feature_maps, norm_calls, steps
from faltung.norm import Norm
from faltung.runtime import cache, machines

_LEAST_ELEMENTS = 2**20  # A pass over fewer takes less time than its launch.


class PointwiseLayer(Unhooked):
    """`activation(input · scale + shift + residual)`, with a scale and a shift for each channel."""

    def __init__(self, scale: Tensor, shift: Tensor, activation: Activation) -> None:
        super().__init__()
        self._table = (torch.zeros_like(scale), scale, shift)
        self._text, self.algorithms = Norm(activation=activation).text, {"own kernel": None}

    def forward(self, input: Tensor, residual: Tensor | None) -> Tensor:
        if cache.is_disabled():
            return norm_calls.normalize(input, *self._table, residual, self._text)
        return norm.launch("apply", input, *self._table, residual, self._text, ())


@dataclasses.dataclass
class Chain:
    input: Node
    nodes: list[Node]
    steps: list[str]
    affine: Affine
    residual: Node | None = None
    activation: Activation = IDENTITY

    def layer(self) -> PointwiseLayer:
        value = nodes.traced(self.input)
        shape = (1, value.shape[1], *[1] * (value.dim() - 2))
        scale, shift = (
            each.expand(shape[1]).to(value.device, torch.float32).reshape(shape).contiguous()
            for each in self.affine
        )
        return PointwiseLayer(scale, shift, self.activation)


def chain_from(node: Node) -> Chain | None:
    """None unless the node starts several passes over a large feature map on a GPU."""
    first = (affine.step_into(node) or _division(node)) if _is_large_map(node) else None
    if first is None:
        return None
    chain = Chain(first.input, [*first.nodes], [first.name], first.affine)
    while step := affine.step_after(chain.nodes[-1]):
        chain.nodes += step.nodes
        chain.steps.append(step.name)
        chain.affine = chain.affine.then(step.affine)
    residual = steps.residual(last := chain.nodes[-1])
    if residual and nodes.traced(residual).dtype == nodes.traced(last).dtype:
        chain.residual = residual
        chain.nodes += last.users
        chain.steps.append("residual")
    if (user := nodes.only_user(chain.nodes[-1])) and (activation := steps.activation(user)):
        chain.activation = activation
        chain.nodes.append(user)
        chain.steps.append(activation.name)
    are_finite = all(each.float().isfinite().all() for each in chain.affine)
    return chain if len(chain.steps) > 1 and are_finite else None


def _is_large_map(node: Node) -> bool:
    if not (isinstance(value := nodes.traced(node), Tensor) and value.layout == torch.strided):
        return False
    return (
        value.dim() > 2
        and isinstance(value.shape[1], int)
        and machines.has_gpu_kernels(value.device)
        and math.prod(feature_maps.operand(node).shape) >= _LEAST_ELEMENTS
        and norm.has_kernels(value)
    )


def _division(node: Node) -> Step | None:
    """By a number, as in a mean of branches."""
    if node.target is not torch.ops.aten.div.Tensor:
        return None
    input, divisor = node.args
    if isinstance(input, Node) and isinstance(divisor, int | float) and divisor:
        step = Step(input, [node], Affine.of(scale=1 / divisor), "scale")
        return step if affine.keeps_its_kind(input, node) else None
    return None
