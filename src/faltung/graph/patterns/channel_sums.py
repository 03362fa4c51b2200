"""The sums of an RMS or layer norm over channels, as the statistics of the convolution before."""

from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.stages import Statistics
from faltung.graph import nodes
from faltung.graph.patterns import editing, producers, steps
from faltung.graph.patterns.layer import Layer

FromMoments = Callable[[Tensor, Tensor, int], Tensor]  # takes the mean, the squares and their count
_BETWEEN = ("sub", "pow", "square")


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.users and isinstance(nodes.traced(node), Tensor) and Layer.of(node):
            _gather(node)


def _gather(x: Node) -> None:
    near = _near(x)
    sums = {user: found for user in near if (found := _from_moments(user, x))}
    # A pass that applies the norm would have made its sums at no cost.
    is_applied = any(nodes.operation(user) in ("mul", "div") for user in near)
    if sums and not is_applied and producers.gain_of_statistics(x, Statistics.PIXELS) > 0:
        channels = nodes.traced(x).shape[1]
        _, *moments = producers.with_statistics(x, Statistics.PIXELS)
        for node, formula in sums.items():
            value = editing.emit(node, lambda *given, f=formula: f(*given, channels), *moments)
            editing.replace(node, steps.pooled(node, value))


def _near(node: Node) -> list[Node]:
    """Its users, and theirs where they only cast, centre or square it."""
    between = (u for u in node.users if editing.is_cast(u) or nodes.operation(u) in _BETWEEN)
    return [*node.users, *(each for user in between for each in _near(user))]


def _is_over_channels(node: Node, name: str) -> bool:
    if nodes.operation(node) != name:
        return False
    axes, dims = nodes.arguments(node).get("dim"), nodes.traced(node.all_input_nodes[0]).dim()
    return axes is not None and [axis % dims for axis in axes] == [1]


def _from_moments(node: Node, x: Node) -> FromMoments | None:
    """How the node's value follows from the moments of `x` for each pixel, if it does."""
    if _is_over_channels(node, "linalg_vector_norm") and nodes.arguments(node)["ord"] == 2:
        is_of_x = editing.uncast(node.all_input_nodes[0]) is x
        return (lambda mean, squares, n: _root(squares + n * mean * mean)) if is_of_x else None
    if not _is_over_channels(node, "mean"):
        return None
    if (source := editing.uncast(node.all_input_nodes[0])) is x:
        return lambda mean, squares, n: mean
    name = nodes.operation(source)
    if name != "square" and not (name == "pow" and source.args[1] == 2):
        return None
    base, centre = steps.centring(editing.uncast(source.all_input_nodes[0]))
    if base is x and centre is None:
        return lambda mean, squares, n: squares / n + mean * mean
    is_mean = centre and _is_over_channels(centre, "mean")
    if base is x and centre and is_mean and editing.uncast(centre.all_input_nodes[0]) is x:
        return lambda mean, squares, n: squares / n
    return None


def _root(squares: Tensor) -> Tensor:
    """With the gradient that a vector norm has at 0, which is 0."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
