"""What the convolution that gives a feature map can do for the step that reads it."""

from torch.fx import Node

from faltung.fusion.stages import Statistics
from faltung.graph.patterns import editing, steps
from faltung.graph.patterns.layer import Layer


def gain_of_statistics(x: Node, statistics: Statistics) -> float:
    """The microseconds that it saves if it gathers them, against a pass that reads its result."""
    if not (layer := Layer.of(x)):
        return 0.0
    gathering = layer._replace(epilogue=layer.epilogue._replace(statistics=statistics))
    if "statistics" not in gathering.traced.forward_division.fused_parts:
        return 0.0
    return layer.microseconds + steps.microseconds(x, 1) - gathering.microseconds


def with_statistics(x: Node, statistics: Statistics) -> tuple[Node, Node, Node]:
    """The new node for `x`, its mean, and its sum of squared deviations."""
    layer = Layer.at(x)
    return layer._replace(epilogue=layer.epilogue._replace(statistics=statistics)).replace(x)


def cost_of_bias(x: Node) -> float:
    """The time of the passes that add its bias and sum its gradient, if it ends with that."""
    if not (layer := Layer.of(x)) or layer.epilogue.parts.keys() != {"bias"}:
        return 0.0
    forward = 2 * layer.traced.forward_division.is_torchs
    return steps.microseconds(x, forward + editing.needs_gradient(layer.epilogue.bias))


def without_bias(x: Node) -> tuple[Node, Node]:
    """The new node for `x`, whose users must now add the bias, and the bias."""
    layer = Layer.at(x)
    bare = layer._replace(epilogue=layer.epilogue._replace(bias=None))
    return bare.replace(x), editing.before_rounding(layer.epilogue.bias)
