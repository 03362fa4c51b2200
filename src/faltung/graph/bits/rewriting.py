"""Rewriting the layers of any binary network into what those of `binary.nn` are captured as.

    layer(sign(input), sign(weight)) * scales + bias

Lowering then packs and fuses both alike. Each new layer is built beside the model's own, and takes
its place once it has given the same result there. A comparison of whole networks would prove
little, since one flipped sign changes everything after it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from faltung.graph import nodes
from faltung.graph.bits import chains, editing, spellings
from faltung.graph.bits.inputs import Binarizer, Evidence, Signs
from faltung.graph.bits.weights import Factors, NotBinary, factors
from faltung.graph.inputs import Inputs
from faltung.graph.randomness import OwnRandomNumbers

aten = torch.ops.aten
_MOST_ERROR = 2**-4  # of a layer's result, by its norm. It leaves room for bfloat16.


class Rewriter:
    """For all graphs of one model. What the first inputs show of a sign holds for later ones."""

    def __init__(self) -> None:
        self._evidence: dict[tuple[str, str], Evidence] = {}

    def __call__(self, captured: fx.GraphModule, inputs: Inputs) -> fx.GraphModule:
        with OwnRandomNumbers():
            inputs = inputs.copy(_with_data)
        module, _ = nodes.copy(captured)
        spellings.free_constants(module.graph)
        spellings.make_products_linear(module.graph)
        layers = [_Layer(node) for node in module.graph.nodes if _is_live_layer(node)]
        probes = {each.key: each.binarizer.probe() for each in layers if each.binarizer}
        unseen = {key: probe for key, probe in probes.items() if key not in self._evidence}
        self._evidence |= editing.observe(module, unseen, inputs)
        signs: dict[Node, Signs] = {}
        for layer in layers:
            with module.graph.inserting_before(layer.node):
                layer.build(self._evidence.get(layer.key), signs)
        checks = {layer: layer.probe() for layer in layers if layer.result}
        for layer, is_right in editing.observe(module, checks, inputs).items():
            layer.settle(is_right)
        editing.finish(module)
        spellings.make_quotients_products(module.graph)
        module.recompile()
        module.meta["notes"] = _notes(layers)
        return module


class _Layer:
    """A convolution or a linear layer, and as much as has been found binary in it."""

    factors: Factors | None = None
    binarizer: Binarizer | None = None
    signs: Signs | None = None
    result: Node | None = None  # of the new layer, with its scales and its bias
    reason = ""  # why it does not run in bits
    zeros = ""  # which of them it counts as +1

    def __init__(self, node: Node) -> None:
        self.node, self.input = node, node.all_input_nodes[0]
        self.key = (nodes.module_path(node), node.name)
        with self._noting_the_reason():
            if nodes.operation(node) not in ("conv1d", "conv2d", "conv3d", "linear"):
                raise NotBinary(chains.obstacle(node))
            if not (given := nodes.constant_arguments(node)):
                raise NotBinary("its weights or options depend on the input")
            self.factors = factors(given["weight"])
            self.binarizer = Binarizer.of(self.input)

    @contextlib.contextmanager
    def _noting_the_reason(self) -> Iterator[None]:
        try:
            yield
        except NotBinary as reason:
            self.reason = str(reason)

    def build(self, evidence: Evidence | None, known: dict[Node, Signs]) -> None:
        """`known` has the signs for inputs that earlier layers also take."""
        if self.binarizer and evidence:
            with self._noting_the_reason():
                self.signs = known.get(self.input) or self.binarizer.rebuild(evidence)
                known[self.input] = self.signs
        # On floats, other algorithms serve such as a box filter better.
        if self.factors and (self.signs or self.factors.is_mixed):
            obstacle = chains.obstacle(self.node)
            if self.signs or not obstacle:
                self._build(self.factors.scales, obstacle)

    def _build(self, scales: Tensor, obstacle: str | None) -> None:
        given = nodes.arguments(self.node)
        weight, bias = given["weight"], nodes.evaluate(given["bias"])
        if obstacle:  # It stays in torch, which would compute the weight in each call.
            weight = editing.constant(nodes.evaluate(weight), self.node)
        given["weight"] = editing.call(torch.ops.faltung.sign.default, weight, "clipped")
        if self.signs:
            given["input"], scales = self.signs.node, scales * self.signs.scale
        given["bias"] = None
        sums = editing.call(self.node.target, *given.values(), like=self.node)
        nodes.set_module_path(sums, nodes.module_path(self.node))
        if self.signs and not ((chain := chains.chain_from(sums)) and chain.has_bits):
            self.reason = obstacle or "its padding cannot be packed"
        self.result = sums
        if (scales != 1).any():
            self._append(aten.mul.Tensor, scales)
        if bias is not None:
            self._append(aten.add.Tensor, bias)

    def _append(self, target: Any, per_channel: Tensor) -> None:
        assert self.result
        spatial_axes = [1] * (nodes.traced(nodes.arguments(self.node)["weight"]).dim() - 2)
        operand = editing.constant(
            per_channel.reshape([*per_channel.shape, *spatial_axes]), self.node
        )
        self.result = editing.call(target, self.result, operand)

    def probe(self) -> editing.Probe:
        signs, scale, _ = self.signs or (None, 1, 0)
        given = nodes.arguments(self.node).values()
        return _is_right, (self.result, signs, scale, self.node.target, *given)

    def settle(self, is_right: bool) -> None:
        """Has the new layer replace the model's, if it is right."""
        assert self.result
        assert self.factors
        if not is_right:
            self.reason = "in bits it misses the model's result on the examples"
            return
        self.node.replace_all_uses_with(self.result)
        zeros = [f"{self.factors.zeros} of its weights"] if self.factors.zeros else []
        if self.signs and self.signs.changed:
            zeros.append(f"{100 * self.signs.changed:.3g}% of its inputs on the examples")
        self.zeros = " and ".join(zeros)


def _with_data(example: Tensor) -> Tensor:
    """Noise in the place of one that only stands for a shape, as from `zeros` or `empty`."""
    is_blank = example.is_floating_point() and not (example.any() and example.isfinite().all())
    return torch.randn_like(example) if is_blank else example


def _is_live_layer(node: Node) -> bool:
    return chains.is_layer(node) and not nodes.is_constant(node) and bool(node.users)


def _is_right(
    result: Tensor,
    signs: Tensor | None,
    scale: float,
    layer: Callable[..., Tensor],
    input: Tensor,
    *others: Any,
) -> bool:
    """Whether the model's layer gives `result`, once its zeros count as +1."""
    if signs is not None:
        input = input.where(input.abs() > 0, signs * scale)
    expected = layer(input, *others).float()
    error, size = (
        each.where(expected.isfinite(), 0).norm() for each in (result - expected, expected)
    )
    return bool(error <= _MOST_ERROR * size)


def _notes(layers: list[_Layer]) -> list[str]:
    """Lines for the table of the frozen model."""
    sections = {
        "left in floats": [(each.key[0], each.reason) for each in layers if each.reason],
        "zeros that count as +1": [(each.key[0], each.zeros) for each in layers if each.zeros],
    }
    lines = []
    for title, rows in sections.items():
        if rows:
            width = max(len(path) for path, _ in rows)
            lines += [f"  {title}:", *(f"    {path:{width}}  {text}" for path, text in rows)]
    return lines
