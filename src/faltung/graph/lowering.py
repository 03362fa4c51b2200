"""Turning a captured graph into the one that runs.

fold each convolution's chain ──► the patterns of `compile` ──► a module for each layer of ours
──► on a CPU, one plan for each run of those
"""

import collections
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.conv import ConvOptions, PreparedConv
from faltung.fusion.activations import IDENTITY
from faltung.fusion.stages import Epilogue, Prologue, Statistics
from faltung.graph import (
    channel_norms,
    fusion,
    layouts,
    linear,
    nodes,
    norm_layers,
    plans,
    pointwise,
    pooling,
    shared_patterns,
)
from faltung.graph.bits import chains
from faltung.graph.bits.layers import BinaryLayer, keep_bits, packed, pool_before_signs
from faltung.graph.conv_layer import ConvLayer
from faltung.graph.patterns import feature_maps
from faltung.graph.patterns.layer import Layer, is_fused
from faltung.runtime.layout import Operand
from faltung.runtime.memory import Arenas

_FOLDED = "folded"
_ROW = "faltung_row"  # the key of a node's `meta` that has its line of the table


class Layers:
    """All graphs of one model share their equal convolutions, prepared weights, and scratch."""

    def __init__(self) -> None:
        self.arenas = Arenas()
        self._by_kind: dict[object, list[ConvLayer]] = collections.defaultdict(list)

    def get(self, weight: Tensor, bias: Tensor | None, *form: Any) -> ConvLayer:
        """`form` is the rest of a `PreparedConv`'s arguments."""
        alike = self._by_kind[weight.shape, weight.dtype, weight.device, bias is None, str(form)]
        for layer in alike:
            pairs = ((layer.weight, weight), (layer.bias, bias))
            if all(torch.equal(a, b) for a, b in pairs if a is not None and b is not None):
                return layer
        alike.append(ConvLayer(weight, bias, *form))
        return alike[-1]


def plain(captured: fx.GraphModule) -> fx.GraphModule:
    """A copy that calls the same operators, and takes inputs of any strides."""
    module = _copy(captured)
    # An operator that raised is in the graph too.
    module.graph.eliminate_dead_code(nodes.must_stay)
    layouts.free_from_strides(module.graph)
    layouts.copy_shared_outputs(module.graph)
    module.recompile()
    return module


def lower(captured: fx.GraphModule, layers: Layers) -> fx.GraphModule:
    """A copy with our layers, and with the kernels compiled that its captured inputs need.

    Its `meta["fused"]` has the path in the model, the steps and the module of each such layer.
    """
    module = _copy(captured)
    graph, own = module.graph, set(module.graph.nodes)
    if has_patterns := shared_patterns.suit(graph):
        shared_patterns.apply(graph, shared_patterns.BEFORE_FOLDING)
    _fold(module)
    if has_patterns:
        shared_patterns.apply(graph, shared_patterns.AFTER_FOLDING)
    _make_modules(module, layers)
    if has_patterns:
        _join_pointwise_steps(module)
    graph.eliminate_dead_code(nodes.must_stay)
    _store_constants(module, own)
    rows = (node.meta.get(_ROW) for node in graph.nodes)
    module.meta["fused"] = [row for row in rows if row and row[1]]
    keep_bits(module)
    layouts.free_from_strides(graph)
    layouts.restore_where_it_matters(graph)
    layouts.copy_shared_outputs(graph)
    plans.join(module, layers.arenas)
    module.recompile()
    _compile_in_parallel(module)
    return module


def _may_begin_a_layer(node: fx.Node) -> bool:
    """One that was replaced has no users."""
    return bool(node.users) and not (nodes.is_constant(node) or nodes.has_sizes_from_data(node))


def _fold(module: fx.GraphModule) -> None:
    """A binary layer becomes a module at once, and any other a node that the patterns know."""
    graph = module.graph
    module.register_buffer(_FOLDED, torch.empty(0))
    pool_before_signs(graph)
    for node in list(graph.nodes):
        if not _may_begin_a_layer(node):
            continue
        if bits := chains.chain_from(node):
            input = packed(graph, bits.input) if bits.has_bits else bits.input
            _call(module, node, bits.nodes, bits.steps, BinaryLayer(bits), input, bits.residual)
        elif chains.is_binary(node):
            continue  # Folding or Winograd would round its sums, and so break ties at random.
        elif chain := fusion.chain_from(node):
            _put_layer(chain)


def _put_layer(chain: fusion.ConvChain) -> None:
    (first, *_), last, options = chain.nodes, chain.nodes[-1], chain.options
    with last.graph.inserting_before(last):
        weight, bias = (None if t is None else _constant(last.graph, t) for t in chain.folded())
        epilogue = Epilogue(None, bias, chain.residual, options.activation or IDENTITY)
        channels_last = PreparedConv.gives_channels_last(Operand.of(chain.weight), options.groups)
        options = options._replace(activation=None)
        layer = Layer(chain.input, weight, options, Prologue(), epilogue, channels_last)
        node = last.graph.call_function(torch.ops.faltung.fused_layer.default, layer.flat())
    # The patterns hand "custom" and the path on to whatever takes the node's place.
    node.meta["custom"] = {"steps": chain.steps, "options": options}
    nodes.set_module_path(node, nodes.module_path(first))
    _replace(chain.nodes, node)


def _constant(graph: fx.Graph, value: Tensor) -> fx.Node:
    """Its attribute is a stand-in, which `_store_constants` replaces if the graph reads it."""
    node = graph.get_attr(_FOLDED)
    node.meta["val"] = value
    nodes.mark_weight(node, value)
    return node


def _make_modules(module: fx.GraphModule, layers: Layers) -> None:
    for node in list(module.graph.nodes):
        if not _may_begin_a_layer(node):
            continue
        if is_fused(node):
            _call(module, node, [node], *_convolution(node, layers))
        elif not chains.is_binary(node) and (chain := linear.chain_from(node)):
            layer = linear.Linear(layers.get(*chain.folded(), chain.options))
            _call(module, node, chain.nodes, chain.steps, layer, chain.input)
        elif norm := norm_layers.layer_for(node):
            _call(module, node, [node], norm.steps, norm, *node.args)
        elif found := channel_norms.chain_from(node):
            _call(module, node, found.nodes, found.steps, found.layer, found.input)
        elif pool := pooling.layer_for(node):
            _call(module, node, [node], pool.steps, pool, node.all_input_nodes[0])


def _join_pointwise_steps(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if _may_begin_a_layer(node) and (chain := pointwise.chain_from(node)):
            _call(
                module, node, chain.nodes, chain.steps, chain.layer(), chain.input, chain.residual
            )


def _convolution(node: fx.Node, layers: Layers) -> tuple[Any, ...]:
    """Its steps, its module, and the arguments of that."""
    input, weight, options, prologue, epilogue, _ = layer = Layer.at(node)
    fields = prologue._asdict().items()
    given = {name: each for name, each in fields if isinstance(each, fx.Node)}
    form = (
        options._replace(activation=epilogue.activation),
        Prologue._make(... if name in given else each for name, each in fields),
    )
    prepared = layers.get(*nodes.evaluate((weight, epilogue.bias)), *form, epilogue.statistics)
    return _steps(layer, **node.meta["custom"]), prepared, input, epilogue.residual, *given.values()


def _steps(layer: Layer, steps: list[str], options: ConvOptions) -> list[str]:
    """From the steps and the options that it had before the patterns."""
    prologue, is_upsampled = layer.prologue, layer.options.stride != options.stride
    is_padded = layer.options.padding != options.padding and not is_upsampled
    before = {
        "concatenation": prologue.beside,
        "norm" if prologue.scale else "shift": prologue.shift,
        prologue.activation.name: prologue.activation != IDENTITY,
        "gate": prologue.gate,
        "upsampling": is_upsampled,
        "pad": is_padded,
    }
    after = ["statistics"] * (layer.epilogue.statistics == Statistics.CHANNELS)
    return [*filter(before.get, before), *steps, *after]


def _call(
    module: fx.GraphModule,
    first: fx.Node,
    old: list[fx.Node],
    steps: list[str],
    layer: nn.Module,
    *inputs: Any,
) -> None:
    """Puts a call of the layer in the place of the `old` nodes."""
    module.add_module(name := f"fused_{old[-1].name}", layer)
    with module.graph.inserting_after(old[-1]):
        call = module.graph.call_module(name, inputs)
    call.meta[_ROW] = (nodes.module_path(first), steps, layer)
    _replace(old, call)


def _replace(old: list[fx.Node], new: fx.Node) -> None:
    new.meta["val"] = nodes.traced(old[-1])
    old[-1].replace_all_uses_with(new)
    for each in reversed(old):
        new.graph.erase_node(each)


def _store_constants(module: fx.GraphModule, own: set[fx.Node]) -> None:
    """Computes once what the patterns have made of weights. `own` are the captured nodes."""
    for node in list(module.graph.nodes):
        is_new = (
            node not in own and nodes.is_constant(node) and isinstance(nodes.traced(node), Tensor)
        )
        if is_new and not nodes.is_constant(list(node.users)):
            module.register_buffer(name := f"constant_{node.name}", value := nodes.evaluate(node))
            with module.graph.inserting_before(node):
                stored = module.graph.get_attr(name)
            stored.meta = node.meta
            nodes.mark_weight(stored, value)  # A later constant may be computed from it.
            node.replace_all_uses_with(stored)
    module.graph.eliminate_dead_code(nodes.must_stay)


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    """It shares the weights."""
    copy, _ = nodes.copy(module)
    copy.meta["notes"] = module.meta.get("notes", ())  # further lines for its table
    return copy


def _compile_in_parallel(module: fx.GraphModule) -> None:
    """Strides are a guess. Where it is wrong, the first call compiles what is missing."""

    def operand(node: fx.Node, layer: PreparedConv) -> Operand:
        traced = feature_maps.operand(node)
        is_last = layer.gives_channels_last(Operand.of(layer.weight), layer.options.groups)
        is_spatial = len(traced.shape) > 2 and max(traced.shape[2:]) > 1
        return traced.dense(True) if node.op != "placeholder" and is_last and is_spatial else traced

    jobs = [
        (layer, *(input and operand(input, layer) for input in node.args))
        for node in module.graph.find_nodes(op="call_module")
        if isinstance(layer := module.get_submodule(node.target), PreparedConv)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: job[0].load_kernels(*job[1:]), jobs))
