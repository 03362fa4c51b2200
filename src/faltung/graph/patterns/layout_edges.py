"""What keeps a region channels last, once the other patterns have absorbed what they can.

Forward, that is a copy after each operator that turns the format back. Backward, a gradient takes
its format from the gradients after it, so one in channels first would spread through every
residual connection. Inductor drops the copies that change nothing, and fuses most others.
"""

from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph.patterns import editing, regions
from faltung.graph.patterns.layer import Layer, is_fused


def rewrite(graph: Graph) -> None:
    layers = [node for node in filter(is_fused, graph.nodes) if _is_nhwc_layer(node)]
    if not layers:
        return
    region = regions.ahead_of(layers)
    for node in list(graph.nodes):
        editing.refresh_node(node)
        if (readers := regions.readers(node, region)) and not regions.is_channels_last(node):
            _put(regions.to_channels_last, node, readers)
    for node in [*filter(regions.takes_either_format, graph.nodes)]:
        if editing.needs_gradient(node) and _is_nhwc_tensor(node):
            _put(_to_channels_last_both_ways, node, [*filter(_may_turn_gradients, node.users)])


def _is_nhwc_layer(node: Node) -> bool:
    return bool((layer := Layer.of(node)) and layer.channels_last)


def _is_nhwc_tensor(node: Node) -> bool:
    return regions.has_two_formats(node) and regions.is_channels_last(node)


def _may_turn_gradients(node: Node) -> bool:
    is_safe = regions.is_ours(node) or (regions.is_pointwise(node) and _is_nhwc_tensor(node))
    return editing.needs_gradient(node) and not is_safe


def _put(function: Callable[[Tensor], Tensor], node: Node, users: list[Node]) -> None:
    """Between the node and these of its users, the first of which may run without gradients."""
    if users:
        node.replace_all_uses_with(editing.emit(node.next, function, node), users.__contains__)


def _to_channels_last_both_ways(tensor: Tensor) -> Tensor:
    """Backward, these are the same steps: whatever is not dense in this order is copied."""
    pixels = tensor.movedim(1, -1)
    return pixels.flatten().reshape_as(pixels).movedim(-1, 1)
