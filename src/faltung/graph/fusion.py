"""Finding each convolution together with what can be folded or fused into it.

    convolution -> batch norms, scales and shifts -> + residual -> activation

Every part but the convolution is optional.
"""

import dataclasses

import torch
from torch import Tensor
from torch.fx import Node

from faltung.conv import ConvOptions
from faltung.graph import nodes
from faltung.graph.affine import Step
from faltung.graph.chains import Chain
from faltung.graph.patterns import steps
from faltung.graph.patterns.layer import Layer, is_fused


@dataclasses.dataclass(kw_only=True)
class ConvChain(Chain):
    options: ConvOptions

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """A weight and a bias that include the scale."""
        weight, shift = self.weight, self._per_channel(self.affine.shift)
        if (self.affine.scale != 1).any():
            weight = self._scaled(self.affine.scale).to(weight.dtype).flatten(0, 1)
        return weight, shift.to(weight.dtype).contiguous() if shift.any() else None

    def can_fold(self, step: Step) -> bool:
        """Whether rounding a weight and a bias of 16 bits again costs no digits."""
        if self.weight.dtype.itemsize > 2:
            return True
        scale, shift = map(self._per_channel, self.affine.then(step.affine))
        weight = self._scaled(scale)
        lost, lost_shift = (each.to(self.weight.dtype) - each for each in (weight, shift))
        if _may_be_exact(self.input):
            # The original's sums then keep all their digits, however much they cancel.
            return not (lost.any() or lost_shift.any())
        # Later inputs have been rounded, which costs as much as rounding the weight. What remains
        # is the narrow range of float16.
        limits = torch.finfo(self.weight.dtype).eps * self._norms(weight)
        if step.statistics:  # Trained networks have dead channels, whose sums vanish in the shift.
            mean, variance = step.statistics
            sums = step.affine.scale.abs() * (variance + (mean - self.affine.shift) ** 2).sqrt()
            limits *= (1 + shift.abs().cpu() / sums).nan_to_num(1)
        return bool((self._norms(lost) <= limits).all() and lost_shift.isfinite().all())

    def _per_channel(self, values: Tensor) -> Tensor:
        inner = self.weight.shape[1] * self.options.groups
        channels = len(self.weight) if self.options.output_padding is None else inner
        return values.to(self.weight.device).expand(channels)

    def _scaled(self, scale: Tensor) -> Tensor:
        """The weight in float64, with its groups on an axis of their own."""
        weight = self.weight.unflatten(0, (self.options.groups, -1))
        outputs = (-1, 1) if self.options.output_padding is None else (1, -1)
        shape = (len(weight), *outputs, *[1] * (weight.dim() - 3))
        return weight * self._per_channel(scale).view(shape)

    def _norms(self, weight: Tensor) -> Tensor:
        """Of each output channel's filter."""
        filters = weight if self.options.output_padding is None else weight.transpose(1, 2)
        return filters.flatten(2).norm(dim=2).flatten().cpu()


def _may_be_exact(node: Node) -> bool:
    """Whether values of the model's inputs can reach it without a sum or a norm on the way."""
    sources = nodes.sources([node], stop=_rounds)
    return any(source.op == "placeholder" for source in sources)


def _rounds(node: Node) -> bool:
    if node.op == "call_module" or is_fused(node):
        return True
    return nodes.operation(node).startswith(("conv", "linear")) or "norm" in nodes.operation(node)


def chain_from(node: Node) -> ConvChain | None:
    """None unless the node is a convolution of a batch, with constant weights."""
    if not ((layer := Layer.of(node)) and (given := nodes.constant_arguments(node))):
        return None
    name = "conv" if layer.options.output_padding is None else "transposed conv"
    name += " " + "x".join(map(str, given["weight"].shape[2:]))
    chain = ConvChain.of(node, name, given["weight"], given["bias"], options=layer.options)
    chain.take_affine_steps()
    chain.take_residual()
    take_activation(chain)
    return chain


def take_activation(chain: ConvChain) -> None:
    if (node := nodes.only_user(chain.nodes[-1])) and (activation := steps.activation(node)):
        chain.options = chain.options._replace(activation=activation)
        chain.take(node, activation.name)
