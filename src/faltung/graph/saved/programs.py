"""A captured graph as a list of steps in JSON.

Its values are numbered: first the inputs, then one for each step. A step is a weight, or a call of
an operator, or arithmetic on sizes and numbers. What follows from weights alone is computed before
it is stored.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.graph import guards, layouts, nodes
from faltung.graph.saved import operators, values, weights
from faltung.graph.saved.values import Decoder, Json, Unsupported

_FUNCTIONS: dict[str, Callable[..., Any]] = {**guards.FUNCTIONS, "getitem": operator.getitem}
_LITERALS = (type(None), bool, int, float, complex, fx.Node)
_LITERALS_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format, torch.device)
# In the `meta` of a node that gives a size or a number which follows from a tensor's values.
# Lowering then takes no traced size for certain, and CUDA graphs are refused.
_UNBACKED = "unbacked_bindings"
# Torch writes a graph out as Python, so an argument's text must be unable to leave its quotes.
_UNSAFE_IN_TEXT = re.compile(r"[^\w ,.:()<>=+*/-]", re.ASCII)


def encode(graph: fx.Graph, results: Sequence[fx.Node], tensors: dict[str, Tensor]) -> Json:
    """Of what gives the `results`. It puts the weights into `tensors`."""
    inputs, needed, steps = graph.find_nodes(op="placeholder"), _needed(graph, results), []
    slots = {id(node): index for index, node in enumerate(inputs)}
    for node in graph.nodes:
        if node in needed and node.op != "placeholder":
            slots[id(node)] = len(slots)
            is_stored = _is_stored(node)
            steps.append(
                weights.store(nodes.evaluate(node), tensors, node.target is _sign())
                if is_stored
                else _encode_call(node, slots)
            )
    return {"inputs": len(inputs), "steps": steps, "results": values.encode(list(results), slots)}


def decode(
    program: Json, tensors: Mapping[str, Tensor], place: Callable[[torch.device], torch.device]
) -> fx.GraphModule:
    """Its nodes have no traced values yet."""
    root, graph = nn.Module(), fx.Graph()
    slots = [graph.placeholder(f"input_{index}") for index in range(program["inputs"])]
    decoded = Decoder(place, slots.__getitem__)
    for step in program["steps"]:
        if "kind" in step:
            weight = weights.load(step, tensors, decoded)
            root.register_buffer(name := f"weight_{len(slots)}", weight)
            nodes.mark_weight(node := graph.get_attr(name), weight)
            if "signs" in step:  # By this operator, binary layers are known.
                nodes.mark_if_constant(node := graph.call_function(_sign(), (node, "clipped")))
        else:
            nodes.mark_if_constant(node := _decode_call(step, graph, decoded))
        slots.append(node)
    graph.output(_literal(decoded(program["results"])))
    layouts.reshape_for_views(graph)
    return fx.GraphModule(root, graph)


def _sign() -> Any:
    return torch.ops.faltung.sign.default


def _is_stored(node: fx.Node) -> bool:
    """Views and the results of factories cost nothing to compute, and may be large to store."""
    if node.op == "get_attr" and not nodes.is_constant(node):
        raise Unsupported("control flow, such as torch.cond")
    if not (nodes.is_constant(node) and isinstance(nodes.traced(node), Tensor)):
        return False
    is_written = any(nodes.overwrites(user) and user.args[0] is node for user in node.users)
    is_computed = bool(node.all_input_nodes) and not nodes.viewed(node) and not is_written
    return node.op == "get_attr" or is_computed


def _needed(graph: fx.Graph, results: Sequence[fx.Node]) -> set[fx.Node]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    needed = {*results, *filter(nodes.must_stay, calls)}
    for node in reversed(graph.nodes):
        if node in needed and not _is_stored(node):
            needed.update(node.all_input_nodes)
    return needed


def _encode_call(node: fx.Node, slots: Mapping[int, int]) -> Json:
    if nodes.schema(node):
        key, name = "operator", str(node.target)
        is_allowed = operators.allowed(name) is node.target
    else:
        key, name = "function", guards.function_name(getattr(node.target, "__name__", ""))
        is_allowed = name in _FUNCTIONS
    if not is_allowed:
        raise Unsupported(f"the operator {name}")

    def plain(value: Any) -> Any:
        """Only the messages of assertions lose anything."""
        return _UNSAFE_IN_TEXT.sub(" ", value) if isinstance(value, str) else value

    args, kwargs = (
        fx.node.map_aggregate(node.args, plain),
        fx.node.map_aggregate(node.kwargs, plain),
    )
    assert isinstance(kwargs, dict)
    named = {name: values.encode(value, slots) for name, value in kwargs.items()}
    step = {key: name, "args": values.encode(args, slots), "kwargs": named}
    if node.meta.get(_UNBACKED):
        step["depends_on_data"] = True
    return step | {"path": nodes.module_path(node)}


def _decode_call(step: Json, graph: fx.Graph, decoded: Decoder) -> fx.Node:
    name = step["operator" if "operator" in step else "function"]
    if not (target := operators.allowed(name) if "operator" in step else _FUNCTIONS.get(name)):
        raise Unsupported(f"the operator {name}")
    node = graph.call_function(target, tuple(_literal(decoded(step["args"]))))
    names = {each.name for each in nodes.schema(node).arguments} if nodes.schema(node) else set()
    if not names >= step["kwargs"].keys():
        raise ValueError(step["kwargs"])
    if step.get("depends_on_data"):
        node.meta[_UNBACKED] = True
    node.kwargs = {name: _literal(decoded(value)) for name, value in step["kwargs"].items()}
    nodes.set_module_path(node, str(step["path"]))
    return node


def _literal(value: Any) -> Any:
    """The value, if its `repr` is sure to be no code."""
    if type(value) in (list, tuple, torch.Size):
        return type(value)(map(_literal, value))
    is_safe_text = type(value) is str and not _UNSAFE_IN_TEXT.search(value)
    if not (is_safe_text or type(value) in (*_LITERALS, *_LITERALS_OF_TORCH)):
        raise ValueError(value)
    return value
