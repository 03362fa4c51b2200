"""An activation ahead of convolutions, as their prologue. Backward, its slope is dgrad's epilogue.

It may take along the bias of the convolution before it, whose gradient dgrad then sums too.
"""

import torch
from torch.fx import Graph, Node

from faltung.fusion.stages import Prologue
from faltung.graph import nodes
from faltung.graph.patterns import editing, producers, steps
from faltung.graph.patterns.takers import Takers


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (activation := steps.activation(node)):
            continue
        x, end = editing.uncast(node.all_input_nodes[0]), steps.after_casts(node)
        if not (takers := Takers.of(end)) or takers.gates or not _is_stored(x):
            continue
        plain, value = Prologue(activation=activation), nodes.traced(x)
        shift = value.new_empty(1, value.shape[1], *[1] * (value.dim() - 2), dtype=torch.float32)
        own = steps.microseconds(end, 2 + 3 * editing.needs_gradient(end))
        of_bias = producers.cost_of_bias(x) if steps.after_casts(x).users.keys() == {node} else 0
        gain = own + takers.gain(x, plain)
        if of_bias and own + of_bias + takers.gain(x, plain._replace(shift=shift)) > max(gain, 0):
            x, bias = producers.without_bias(x)
            bias = editing.emit(node, lambda bias, shape=shift.shape: bias.reshape(shape), bias)
            takers.take(x, plain._replace(shift=bias))
        elif gain > 0:
            takers.take(x, plain)


def _is_stored(x: Node) -> bool:
    """If not, the activation costs nothing: it ends a pass that is made anyway."""
    is_pointwise = torch.Tag.pointwise in getattr(x.target, "tags", ())
    is_computed = is_pointwise or nodes.operation(x).endswith("norm")
    return nodes.traced(x).is_floating_point() and (len(x.users) > 1 or not is_computed)
