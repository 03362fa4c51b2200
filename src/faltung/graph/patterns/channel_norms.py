"""An RMS or layer norm over channels ahead of convolutions: a prologue with a scale for each pixel.

Models spell these norms in many ways. So the sums stay in the graph, for channel_sums.py to find.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.activations import IDENTITY
from faltung.fusion.stages import Prologue, Statistics, widened
from faltung.graph import nodes
from faltung.graph.patterns import editing, producers, steps
from faltung.graph.patterns.takers import Takers


class _Norm(NamedTuple):
    """`(x - mean) · pixel_scale`, and then each of `affine` in turn."""

    x: Node
    end: Node
    is_centred: bool
    statistics: Callable[[], tuple[Any, Node]]  # adds the mean and the pixel_scale to the graph
    affine: list[tuple[str, Any]]  # "mul" or "add", with a number or a vector


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.users and (norm := _spelt_out(node) or _between_permutes(node)):
            _give(_with_affine_steps(norm))


def _spelt_out(node: Node) -> _Norm | None:
    """A feature map multiplied or divided by a value for each pixel, as in `F.normalize`."""
    name = nodes.operation(node)
    if name not in ("mul", "div") or len(node.all_input_nodes) != 2 or node.kwargs:
        return None
    first, second = node.all_input_nodes
    if name == "mul" and steps.is_per_pixel(first, node):
        first, second = second, first
    if not (steps.are_alike(first, node) and steps.is_per_pixel(second, first)):
        return None
    x, mean = steps.centring(editing.uncast(first))

    def statistics() -> tuple[Any, Node]:
        return mean, second if name == "mul" else editing.emit(node, _reciprocal, second)

    return _Norm(x, node, mean is not None, statistics, [])


def _between_permutes(node: Node) -> _Norm | None:
    """Torch's own norms, which want the channels last."""
    name, back = nodes.operation(node), nodes.only_user(steps.after_casts(node))
    if name not in ("layer_norm", "rms_norm") or back is None:
        return None
    given, dims = nodes.arguments(node), nodes.traced(node).dim()
    moved, eps = editing.uncast(given["input"]), given["eps"]
    last = [0, *range(2, dims), 1]
    if (_order(moved), _order(back)) != (last, [*map(last.index, range(dims))]):
        return None
    if len(given["normalized_shape"]) != 1 or not isinstance(eps, float) or dims < 3:
        return None
    x, is_centred = editing.uncast(moved.all_input_nodes[0]), name == "layer_norm"

    def of(x: Tensor) -> tuple[Any, Tensor]:
        x = widened(x)
        mean = x.mean(1, keepdim=True) if is_centred else None
        return mean, ((x if mean is None else x - mean).pow(2).mean(1, keepdim=True) + eps).rsqrt()

    pairs = (("mul", given["weight"]), ("add", given.get("bias")))
    affine = [(step, vector) for step, vector in pairs if vector is not None]
    return _Norm(x, back, is_centred, lambda: editing.emit(node, of, x), affine)


def _order(node: Node) -> list[int] | None:
    """The axes of its input in the order of its result's, if it only moves them."""
    name = nodes.operation(node)
    if name not in ("permute", "transpose"):
        return None
    given, order = nodes.arguments(node), [*range(nodes.traced(node).dim())]
    if name == "permute":
        return [order[axis] for axis in given["dims"]]
    order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
    return order


def _with_affine_steps(norm: _Norm) -> _Norm:
    end = steps.after_casts(norm.end)
    user = nodes.only_user(end)
    if user is None or (name := nodes.operation(user)) not in ("mul", "add") or user.kwargs:
        return norm._replace(end=end)
    others = [each for each in user.args if each is not end]
    if len(others) != 1 or not _is_per_channel(others[0], end):
        return norm._replace(end=end)
    return _with_affine_steps(norm._replace(end=user, affine=[*norm.affine, (name, others[0])]))


def _is_per_channel(value: Any, x: Node) -> bool:
    if not (isinstance(value, Node) and isinstance(tensor := nodes.traced(value), Tensor)):
        return isinstance(value, int | float)
    shape, wanted = nodes.example_sizes(tensor.shape), nodes.example_sizes(nodes.traced(x).shape)
    shape = (1,) * (len(wanted) - len(shape)) + shape
    return tensor.is_floating_point() and shape == (1, wanted[1], *[1] * (len(wanted) - 2))


def _give(norm: _Norm) -> None:
    end, user, x = norm.end, nodes.only_user(norm.end), nodes.traced(norm.x)
    if user and (activation := steps.activation(user)):
        end = steps.after_casts(user)
    else:
        activation = IDENTITY
    if not (takers := Takers.of(end)) or takers.gates:
        return
    pixels = x.new_empty(x.shape[0], 1, *x.shape[2:], dtype=torch.float32)
    channels = pixels.new_empty(1, x.shape[1], *[1] * (x.dim() - 2))
    has_shift = any(name == "add" for name, _ in norm.affine)
    trial = Prologue(pixels if norm.is_centred else None, channels, pixels, activation=activation)
    # One compiled kernel would sum and apply, so the only read of x is saved if it needs no sums.
    is_gathered = producers.gain_of_statistics(norm.x, Statistics.PIXELS) > 0
    saved = steps.microseconds(end, 1 + is_gathered + editing.needs_gradient(end))
    if takers.gain(norm.x, trial._replace(shift=channels if has_shift else None)) + saved > 0:
        mean, pixel_scale = norm.statistics()
        scale, shift = editing.emit(end, _coefficients, norm.x, norm.affine)
        takers.take(norm.x, Prologue(mean, scale, pixel_scale, shift=shift, activation=activation))


def _reciprocal(value: Tensor) -> Tensor:
    return widened(value).reciprocal()


def _coefficients(x: Tensor, affine: list[tuple[str, Any]]) -> tuple[Tensor, Tensor | None]:
    shape = (1, x.shape[1], *[1] * (x.dim() - 2))
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale, shift = torch.ones(shape, dtype=dtype, device=x.device), None
    for name, value in affine:
        value = value.reshape(shape) if isinstance(value, Tensor) else value
        if name == "mul":
            scale, shift = scale * value, None if shift is None else shift * value
        else:
            shift = (torch.zeros_like(scale) if shift is None else shift) + value
    return scale, shift
