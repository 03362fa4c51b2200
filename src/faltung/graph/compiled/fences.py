"""Keeping patterns away from whatever can see more of a tensor than its values.

Patterns move work past other nodes, and change strides and which tensors share memory. So while
they run, a node that must stay as it is calls something that they do not know, and fences of that
kind stand around it. Each fence then becomes a copy to the model's own strides, which the compiler
drops where those have not changed.
"""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph import layouts, nodes
from faltung.graph.compiled import operators, overwrites
from faltung.graph.compiled.overwrites import Memory
from faltung.graph.patterns import editing
from faltung.runtime import memory, torch_compat
from faltung.runtime.layout import Operand

_aten = torch.ops.aten
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _unknown(*_: Any, **__: Any) -> None:
    """The target of fences and hidden nodes. It never runs."""


@contextlib.contextmanager
def standing(graph: Graph) -> Iterator[None]:
    sharing = overwrites.holders(graph)
    barriers = {node for node in graph.nodes if _is_barrier(node, sharing)}
    hidden = {node for node in graph.nodes if _exposed_by(node)}
    fences, exposed = list[Node](), list[Node]()
    for piece in _exposed(graph, sharing):
        first, *views = (node for node in sharing[piece] if _is_tensor(node))
        if editing.is_known(first) and _is_dense(first) and first.users:
            fences.append(first := _fence(first, first.next, list(first.users)))
        exposed += [first, *views]
    hidden.update(exposed)
    for node in exposed:
        readers = [user for user in node.users if editing.is_known(user) and user not in hidden]
        fences += [_fence(node, r, [r]) for r in readers if _may_read_otherwise(r, node, barriers)]
    targets = {node: node.target for node in hidden if editing.is_known(node)}
    for node in targets:
        node.target = _unknown
    fences += _cut(graph, barriers | {graph.output_node()})
    yield
    for node, target in targets.items():
        node.target = target
    for fence in fences:
        _restore(fence)


def _is_tensor(node: Node) -> bool:
    return operators.is_plain_tensor(nodes.traced(node))


def _is_opaque(node: Node) -> bool:
    is_harmless = node.target is operator.getitem and not _is_tensor(node.all_input_nodes[0])
    is_harmless |= node.target is torch_compat.log_usage
    is_harmless = is_harmless or editing.is_known(node) or operators.is_query(node)
    return node.op.startswith("call") and not is_harmless


def _exposed_by(node: Node) -> list[Node]:
    """The arguments that it may overwrite, or whose strides matter to it."""
    is_particular = layouts.sees_strides(node) or "attention" in nodes.operation(node)
    tensors = [each for each in node.all_input_nodes if nodes.traced_tensors(each)]
    return tensors if is_particular or _is_opaque(node) else overwrites.written(node)


def _exposed(graph: Graph, sharing: dict[Memory, list[Node]]) -> list[Memory]:
    """That which must be laid out and shared just as in the model."""
    exposed = {each for node in graph.nodes for each in _exposed_by(node)}
    results = set(filter(_is_tensor, graph.output_node().all_input_nodes))
    exposed |= {result for result in results if not _is_dense(result)}
    return [
        piece
        for piece, holders in sharing.items()
        if any(map(_is_tensor, holders))
        and (
            exposed.intersection(holders)
            or len(results.intersection(holders)) + (not editing.is_known(holders[0])) > 1
        )
    ]


def _is_barrier(node: Node, sharing: dict[Memory, list[Node]]) -> bool:
    """Whether work that moved past it might give another result."""
    if _is_opaque(node):
        return bool(_exposed_by(node)) or not nodes.traced_tensors(node)
    pieces = (piece for each in overwrites.written(node) for piece in overwrites.memories(each))
    users = (user for piece in pieces for holder in sharing[piece] for user in holder.users)
    return not all(map(nodes.overwrites, users))  # Nothing reads a batch norm's count of batches.


def _may_read_otherwise(reader: Node, node: Node, barriers: set[Node]) -> bool:
    """Whether patterns might make it read the node before a write, or after one.

    They copy a feature map to channels last where it is computed. And a fused layer may keep its
    inputs for backward, where the model kept something else.
    """
    if node in overwrites.updated_statistics(reader):
        return False  # It would update a copy.
    return editing.needs_gradient(reader) or any(node < each < reader for each in barriers)


def _cut(graph: Graph, barriers: set[Node]) -> Iterator[Node]:
    """Fences each tensor that is computed before a barrier, and used from there on."""
    computed: list[Node] = []
    for node in list(graph.nodes):
        if node in barriers:
            for each in computed:
                if later := [user for user in each.users if user >= node]:
                    yield _fence(each, node, later)
            computed.clear()
        elif editing.is_known(node) and _is_tensor(node):
            computed.append(node)


def _fence(node: Node, before: Node, users: list[Node]) -> Node:
    with node.graph.inserting_before(before):
        fence = node.graph.call_function(_unknown, (node,))
    fence.meta = {key: node.meta[key] for key in ("val", "example_value") if key in node.meta}
    for user in users:
        user.replace_input_with(node, fence)
    return fence


def _as_in_the_model(node: Node) -> Operand:
    value: Tensor = node.meta.get("example_value", nodes.traced(node))
    sizes = map(nodes.example_sizes, (value.shape, value.stride()))
    return Operand(*sizes, value.dtype, value.device)  # type: ignore[arg-type, call-arg]


def _is_dense(node: Node) -> bool:
    layout = _as_in_the_model(node)
    packed = layout.in_order(memory.axis_order(layout.shape, layout.strides))
    axes = zip(layout.shape, layout.strides, packed.strides, strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


def _restore(fence: Node) -> None:
    graph, (result,), layout = fence.graph, fence.all_input_nodes, _as_in_the_model(fence)
    dims = len(layout.shape)

    def clone(node: Node, format: torch.memory_format = torch.contiguous_format) -> Node:
        return graph.call_function(_aten.clone.default, (node,), {"memory_format": format})

    def permute(node: Node, axes: Iterable[int]) -> Node:
        return graph.call_function(_aten.permute.default, (node, [*axes]))

    with graph.inserting_before(fence):
        if layout.is_contiguous:
            result = clone(result)
        elif dims in _FORMATS and layout.is_dense(channels_last=True):
            result = clone(result, _FORMATS[dims])
        elif _is_dense(fence):
            order = memory.axis_order(layout.shape, layout.strides)
            result = permute(clone(permute(result, order)), map(order.index, range(dims)))
    result.meta.setdefault("val", nodes.traced(fence))
    fence.replace_all_uses_with(result)
    graph.erase_node(fence)
