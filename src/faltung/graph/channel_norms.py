"""The layer and RMS norms of a frozen graph that have a kernel, with the steps that follow them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from faltung.channel_norm import ChannelNorm
from faltung.graph import affine, nodes
from faltung.graph.affine import Affine
from faltung.graph.hooks import Unhooked
from faltung.graph.patterns import editing, feature_maps, steps
from faltung.runtime import cache
from faltung.runtime.layout import Operand
from faltung.runtime.routes import Routes


class ChannelNormLayer(Unhooked):
    """Its result has the axis of the norm innermost."""

    def __init__(self, norm: ChannelNorm, axis: int, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.norm, self.axis, self.scale, self.shift = norm, axis, scale, shift
        self.algorithms, self._routes = {"own kernel": None}, Routes()

    def forward(self, input: Tensor) -> Tensor:
        if cache.is_disabled() or not input.numel():
            rows = self.norm.in_torch(input.movedim(self.axis, -1), self.scale, self.shift)
            return rows.movedim(-1, self.axis)
        rows = (input if self.axis == -1 else input.movedim(self.axis, -1)).contiguous()
        if (run := self._routes.find(None, (rows,))) is None:
            self._routes.add(None, (rows,), run := self.norm.build(Operand.at(rows)), is_ours=True)
        result = run(rows, self.scale, self.shift)
        return result if self.axis == -1 else result.movedim(-1, self.axis)


class Chain(NamedTuple):
    input: Node
    nodes: list[Node]
    steps: list[str]
    layer: ChannelNormLayer


class _Start(NamedTuple):
    input: Node
    name: str
    axis: int
    affine: Affine
    options: dict[str, Any]  # of the `ChannelNorm`


def chain_from(node: Node) -> Chain | None:
    if not (start := _of_torch(node) or _normalize(node)):
        return None
    taken, names, scaling = [node], [start.name], start.affine
    while (user := nodes.only_user(taken[-1])) and _sets_the_type(user):
        taken.append(user)
    while start.axis == 1 and (step := affine.step_after(taken[-1])):
        taken, scaling = taken + step.nodes, scaling.then(step.affine)
    norm = ChannelNorm(dtype=nodes.traced(taken[-1]).dtype, **start.options)
    if (user := nodes.only_user(taken[-1])) and (activation := steps.activation(user)):
        norm = norm._replace(activation=activation)
        taken, names = [*taken, user], [*names, activation.name]

    input = editing.uncast(start.input)
    source, channels = feature_maps.operand(input), nodes.traced(input).shape[start.axis]
    if not (isinstance(channels, int) and norm.has_kernel(source._replace(shape=(channels,)))):
        return None
    vectors = (
        each.expand(channels).to(source.device, torch.float32).contiguous() for each in scaling
    )
    layer = ChannelNormLayer(norm, start.axis, *vectors)
    return None if 0 in source.shape else Chain(input, taken, names, layer)


def _sets_the_type(node: Node) -> bool:
    """Also to the one that the tensor has, as models written for 16 bits do in float32."""
    if nodes.operation(node) != "to":
        return editing.is_cast(node)
    before, after = nodes.traced(node.all_input_nodes[0]), nodes.traced(node)
    return after.is_floating_point() and after.device == before.device


def _of_torch(node: Node) -> _Start | None:
    name = nodes.operation(node)
    if name not in ("layer_norm", "rms_norm") or not (given := nodes.constant_arguments(node)):
        return None
    if len(given["normalized_shape"]) != 1 or given["eps"] is None:
        return None
    vectors = {"scale": given["weight"], "shift": given.get("bias")}
    scaling = Affine.of(**{key: each for key, each in vectors.items() if each is not None})
    options = {"is_centred": name == "layer_norm", "eps": given["eps"]}
    return _Start(node.all_input_nodes[0], name.replace("_", " "), -1, scaling, options)


def _normalize(node: Node) -> _Start | None:
    """`F.normalize` over channels: `x / x.norm(2, 1, True).clamp_min(eps).expand_as(x)`."""
    if node.target is not torch.ops.aten.div.Tensor or len(node.all_input_nodes) != 2:
        return None
    input, length = node.all_input_nodes
    if nodes.operation(length) == "expand_as":
        length = length.all_input_nodes[0]
    if nodes.operation(length) != "clamp_min" or not isinstance(eps := length.args[1], float):
        return None
    if nodes.operation(norm := length.all_input_nodes[0]) != "linalg_vector_norm":
        return None
    given = nodes.arguments(norm)
    found = (given["self"], given["ord"], [*(given["dim"] or ())], given["keepdim"], given["dtype"])
    options = {"is_centred": False, "eps": eps, "is_unit_length": True}
    is_usual = found == (input, 2, [1], True, None)
    return _Start(input, "normalize", 1, Affine.of(), options) if is_usual else None
