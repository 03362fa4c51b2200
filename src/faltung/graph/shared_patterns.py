"""Taking a frozen graph through the patterns that it shares with `compile`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from faltung.graph import layouts, nodes, patterns, pixel_linears
from faltung.graph.bits import chains
from faltung.graph.compiled import overwrites
from faltung.graph.patterns import editing
from faltung.graph.patterns.layer import Layer, is_fused
from faltung.runtime import machines, torch_compat

# Folding stands between the two, in the place of the patterns for epilogues. Frozen layers are
# channels last anyway, and without Inductor the copy of a matrix of patches would be a pass more.
BEFORE_FOLDING = (patterns.identities, patterns.swish, pixel_linears)
AFTER_FOLDING = (
    *(patterns.padding, patterns.upsampling, patterns.concatenation),
    *(patterns.norms, patterns.excitation, patterns.activations),
)
# Torch's fake tensors import its compiler, which takes longer than all the rest of loading a file.
# On a CPU, only these operators are worth that.
_GAINS_ON_A_CPU = re.compile("pad|cat|.*sigmoid|group_norm|instance_norm|.*upsample_nearest.*")


def suit(graph: Graph) -> bool:
    """Whether they may gain anything, and nothing depends on strides or on the rounding of sums."""
    values = [each for node in graph.nodes for each in nodes.traced_tensors(node)]
    names = map(nodes.operation, graph.nodes)
    may_gain = any(map(machines.has_gpu_kernels, {each.device for each in values})) or (
        all(each.is_cpu for each in values) and any(map(_GAINS_ON_A_CPU.fullmatch, names))
    )
    is_dense = all(each.layout == torch.strided for each in values)
    return may_gain and is_dense and not any(map(_is_particular, graph.nodes))


def apply(graph: Graph, chosen: Sequence[patterns.Pattern]) -> None:
    with torch_compat.without_dispatch_modes(), torch.no_grad(), _with_fake_values(graph):
        overwrites.remove(graph)
        if any(map(is_fused, graph.nodes)):
            layouts.reshape_for_views(graph)
            editing.refresh(graph)  # From those on, feature maps are channels last.
        if not any(map(nodes.overwrites, graph.nodes)):
            with _hiding_other_convolutions(graph):
                patterns.rewrite(graph, chosen)
    for node in graph.nodes:
        if node.op == "call_function":
            nodes.mark_if_constant(node)


def _unknown(*_: Any) -> None:
    """The target of a hidden node. It never runs."""


def _is_particular(node: Node) -> bool:
    is_unbacked = "unbacked_bindings" in node.meta
    return (
        layouts.sees_strides(node)
        or layouts.is_noise(node)
        or chains.is_binary(node)
        or is_unbacked
    )


@contextlib.contextmanager
def _with_fake_values(graph: Graph) -> Iterator[None]:
    """Afterwards the nodes that remain have their own again, with the strides of the model."""
    own = {node: nodes.traced(node) for node in graph.nodes}
    fakes = (t for node in own for t in nodes.traced_tensors(node) if torch_compat.is_fake(t))
    mode = next((each.fake_mode for each in fakes), None) or torch_compat.new_fake_mode()  # type: ignore[attr-defined]

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor) or torch_compat.is_fake(value):
            return value
        with mode:
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )

    for node, value in own.items():
        node.meta["val"] = map_aggregate(value, fake)
    yield
    for node, value in own.items():
        node.meta["val"] = value


@contextlib.contextmanager
def _hiding_other_convolutions(graph: Graph) -> Iterator[None]:
    """Those whose weights change, for which no frozen layer could stand."""
    hidden = {node: node.target for node in graph.nodes if not is_fused(node) and Layer.of(node)}
    for node in hidden:
        node.target = _unknown
    yield
    for node, target in hidden.items():
        node.target = target
