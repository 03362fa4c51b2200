"""Two feature maps side by side ahead of convolutions, which then read each where it lies."""

from torch.fx import Graph, Node

from faltung.fusion.stages import Prologue
from faltung.graph import nodes
from faltung.graph.patterns import editing, steps
from faltung.graph.patterns.layer import Layer
from faltung.graph.patterns.takers import Takers

_NAMES = ("cat", "concat", "concatenate")


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not ((pair := _pair(node)) and (takers := Takers.of(end := steps.after_casts(node)))):
            continue
        options = [Layer.at(each).options for each in takers.layers]
        if takers.gates or any(each.groups > 1 or each.output_padding for each in options):
            continue
        # Backward, each half of the gradient would be copied for the kernels that read it.
        copies = steps.microseconds(end, 2 + 2 * editing.needs_gradient(end))
        if takers.gain(pair[0], prologue := Prologue(beside=pair[1])) + copies > 0:
            takers.take(pair[0], prologue)


def _pair(node: Node) -> list[Node] | None:
    """If the node joins two tensors of one type along their channels."""
    if nodes.operation(node) not in _NAMES:
        return None
    given, whole = nodes.arguments(node), nodes.traced(node)
    if len(given["tensors"]) != 2 or given["dim"] not in (1, 1 - whole.dim()):
        return None
    first, second = map(nodes.traced, pair := [*map(editing.uncast, given["tensors"])])
    are_whole = 0 not in nodes.example_sizes((*first.shape, *second.shape))
    return pair if are_whole and first.dtype == second.dtype and first.is_floating_point() else None
