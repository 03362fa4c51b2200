"""Recognizing the pointwise steps that lie between convolutions."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from faltung.conv import fused
from faltung.fusion.activations import DEFINITIONS, Activation
from faltung.graph import affine, nodes
from faltung.graph.patterns import editing

_USUAL_OPTIONS = {"min_val": 0, "max_val": 6, "scale": 1, "input_scale": 1}  # of hardtanh and elu


def activation(node: Node | None) -> Activation | None:
    """That which the node applies, if kernels can fuse it."""
    name = nodes.operation(node).replace("hardtanh", "relu6") if node else ""
    if node is None or name not in DEFINITIONS:
        return None
    given = nodes.arguments(node)
    name = "gelu_tanh" if given.get("approximate") == "tanh" else name
    parameter = given.get(DEFINITIONS[name].parameter[0], 0.0)
    is_usual = all(given.get(key, usual) == usual for key, usual in _USUAL_OPTIONS.items())
    is_usual = is_usual and isinstance(parameter, int | float)
    return Activation(name, float(parameter)) if is_usual else None


def residual(node: Node) -> Node | None:
    """What the node's only user adds to it, if that has its shape and leaves its type."""
    user = nodes.only_user(node)
    if user is None or nodes.operation(user) != "add" or len(user.all_input_nodes) != 2:
        return None
    (other,) = (each for each in user.all_input_nodes if each is not node)
    return other if are_alike(other, node) and affine.keeps_its_kind(node, user) else None


def after_casts(node: Node) -> Node:
    """The last of the casts that follow it, each the only user of the one before."""
    while (user := nodes.only_user(node)) and editing.is_cast(user) and user.args[0] is node:
        node = user
    return node


def is_per_pixel(value: Any, x: Node) -> bool:
    if not (isinstance(value, Node) and isinstance(tensor := nodes.traced(value), Tensor)):
        return False
    shape = nodes.traced(x).shape
    is_map = len(shape) > 2 and nodes.traced(x).is_floating_point() and tensor.is_floating_point()
    return is_map and str(tuple(tensor.shape)) == str((shape[0], 1, *shape[2:]))


def centring(node: Node) -> tuple[Node, Node | None]:
    """The feature map, and the value for each pixel that the node subtracts from it, if any."""
    if nodes.operation(node) == "sub" and (given := nodes.arguments(node))["alpha"] == 1:
        x, mean = given["self"], given["other"]
        if isinstance(x, Node) and is_per_pixel(mean, x):
            return editing.uncast(x), mean
    return editing.uncast(node), None


def are_alike(first: Node, second: Node) -> bool:
    """Whether both are tensors of one shape. Symbols are compared as text, which adds no guard."""
    one, other = nodes.traced(first), nodes.traced(second)
    return (
        isinstance(one, Tensor) and isinstance(other, Tensor) and str(one.shape) == str(other.shape)
    )


def is_pool(node: Node) -> bool:
    """Whether it takes the mean of each sample's channels."""
    name = nodes.operation(node)
    if name != "mean" and not name.startswith("adaptive_avg_pool"):
        return False
    given, dims = nodes.arguments(node), nodes.traced(node.all_input_nodes[0]).dim()
    if dims < 3:
        return False
    if name == "mean":
        return sorted(axis % dims for axis in given.get("dim") or ()) == [*range(2, dims)]
    return name.endswith(f"{dims - 2}d") and all(size == 1 for size in given["output_size"])


def pooled(pool: Node, mean: Node) -> Node:
    """The value of a pool, from a mean that has kept its axes. It goes ahead of the pool."""
    wanted = nodes.traced(pool)
    return editing.emit(pool, lambda mean: mean.reshape(wanted.shape).to(wanted.dtype), mean)


def scale_factors(upsampling: Node) -> Any:
    """One overload takes them as a list, and another one by one. Each may be None."""
    given = nodes.arguments(upsampling)
    return given.get("scale_factors") or [v for k, v in given.items() if k.startswith("scales")]


def microseconds(node: Node, times: float) -> float:
    """The estimate for compiled passes that read or write the node's value so many times in all."""
    value = nodes.traced(node)
    (count,) = nodes.example_sizes([value.numel()])
    return fused.pointwise_microseconds(int(times * count * value.itemsize), value.device)
