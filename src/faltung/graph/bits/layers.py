"""Binary layers in a frozen graph, and the thresholds that keep bits between them."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from faltung import binary
from faltung.graph import affine, nodes
from faltung.graph.affine import Affine
from faltung.graph.bits.chains import BinaryChain, chain_from, has_kernels
from faltung.graph.hooks import Unhooked

# A threshold this near to a whole number is meant to be that number, and sums can tie with it.
_TIE = 1e-9


class BinaryLayer(Unhooked):
    """Gives the value of its chain, until `become_threshold` changes that."""

    algorithms = ("binary",)

    def __init__(self, chain: BinaryChain) -> None:
        super().__init__()
        self.weight, self.steps, self._affine = binary.pack(chain.weight), chain.steps, chain.affine
        self._gives_rows = nodes.traced(chain.nodes[0]).dim() == 2
        self._is_linear = not chain.residual and "slope" not in chain.options
        self.options = chain.options | {"dtype": nodes.traced(chain.nodes[-1]).dtype}
        self._set(scale=chain.affine.scale.float(), bias=chain.affine.shift.float())
        if "slope" in self.options:
            self._set(slope=torch.as_tensor(self.options["slope"], dtype=torch.float32))

    def _set(self, **per_channel: Tensor) -> None:
        """In the form that a call takes without converting it."""
        device, channels = self.weight.device, self.weight.shape[0]
        for name, values in per_channel.items():
            self.options[name] = values.to(device).expand(channels).contiguous()

    def forward(self, input: Any, residual: Tensor | None) -> Any:
        if len(self.weight.shape) == 2:
            return binary.linear(input, self.weight, residual=residual, **self.options)
        if not self._gives_rows:
            return binary.conv2d(input, self.weight, residual=residual, **self.options)
        residual = None if residual is None else residual[..., None, None]
        result: Any = binary.conv2d(input, self.weight, residual=residual, **self.options)
        if self.options.get("keep_value"):
            return tuple(each.flatten(1) for each in result)
        return result.flatten(1)

    def become_threshold(self, after: Affine, keeps_value: bool) -> None:
        """Gives the bits of `after(value) >= 0` instead, or as well."""
        if self._is_linear and not keeps_value:
            # The sums can stay whole. Only the sign of a gain decides which one a pool picks.
            scale, shift = self._affine
            del self.options["bias"], self.options["scale"]
            if "pool" in self.options and (scale <= 0).any():
                self._set(scale=scale.sign().int())
                scale = scale.abs()
            after = Affine(scale, shift).then(after)
        self._set(threshold=_zero_of(after))
        if (after.scale < 0).any():
            self._set(direction=torch.where(after.scale < 0, -1, 1))
        self.options["keep_value"] = keeps_value
        self.steps.append("threshold")


def _zero_of(line: Affine) -> Tensor:
    """Where there is none, a threshold that always holds, or never."""
    zero = -line.shift / line.scale
    zero = zero.round().where((zero - zero.round()).abs() <= _TIE * zero.abs(), zero)
    return zero.where(line.scale != 0, torch.where(line.shift >= 0, -torch.inf, torch.inf))


def pool_before_signs(graph: fx.Graph) -> None:
    """The largest sign is the sign of the largest, and in that order a layer can take both in."""
    for sign in graph.find_nodes(op="call_function", target=torch.ops.faltung.sign.default):
        pool = nodes.only_user(sign)
        is_pooled = pool and nodes.operation(pool) == "max_pool2d"
        if pool and is_pooled and has_kernels(nodes.traced(pool)) and _is_sums_of_bits(sign):
            pool.replace_input_with(sign, sign.all_input_nodes[0])
            pool.replace_all_uses_with(sign)
            sign.update_arg(0, pool)
            sign.meta["val"] = nodes.traced(pool)
            pool.append(sign)


def _is_sums_of_bits(sign: fx.Node) -> bool:
    """Whether it is the sign of those. Other values may be NaN, which would win a pool."""
    node = _look_back(sign.all_input_nodes[0])[0]
    while nodes.operation(node) in ("relu", "leaky_relu", "prelu"):
        node = _look_back(node.all_input_nodes[0])[0]
    return (chain := chain_from(node)) is not None and chain.has_bits


def packed(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """The one node that packs the signs of another."""
    for user in node.users:
        if user.target is binary.pack:
            return user
    with graph.inserting_after(node):
        return graph.call_function(binary.pack, (node,))


def keep_bits(module: fx.GraphModule) -> None:
    """Where the signs of a binary layer's value are packed, has the layer make them itself."""
    graph = module.graph
    for pack in graph.find_nodes(op="call_function", target=binary.pack):
        source, after, between = _look_back(pack.all_input_nodes[0])
        layer = module.get_submodule(str(source.target)) if source.op == "call_module" else None
        if not isinstance(layer, BinaryLayer) or "threshold" in layer.options:
            continue
        pack.args = (source,)
        for node in between:
            if not node.users:
                graph.erase_node(node)
        others = [user for user in source.users if user is not pack]
        layer.become_threshold(after, keeps_value=bool(others))
        bits = source
        if others:
            with graph.inserting_after(source):
                bits, value = (graph.call_function(operator.getitem, (source, i)) for i in (0, 1))
            value.meta["val"] = nodes.traced(source)
            for user in others:
                user.replace_input_with(source, value)
        source.meta["val"] = None  # It is no tensor now.
        pack.replace_all_uses_with(bits)
        graph.erase_node(pack)


def _look_back(node: fx.Node) -> tuple[fx.Node, Affine, list[fx.Node]]:
    """The earliest node of which an affine function has the same signs, and those in between."""
    after, between = Affine.of(), []
    while nodes.operation(node) == "hardtanh":
        if not nodes.arguments(node)["min_val"] < 0 <= nodes.arguments(node)["max_val"]:
            break
        between.append(node)
        node = node.all_input_nodes[0]
    while step := affine.step_into(node):
        node, after = step.input, step.affine.then(after)
        between += reversed(step.nodes)
    return node, after, between
