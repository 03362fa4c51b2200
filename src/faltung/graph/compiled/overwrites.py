"""Replacing operators that work in place by those that do not, where nothing can tell."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph import nodes
from faltung.graph.patterns import editing
from faltung.runtime import torch_compat
from faltung.runtime.memory import axis_order

Memory = torch.UntypedStorage


def memories(node: Node) -> set[Memory]:
    tensors = nodes.traced_tensors(node)
    return {t.untyped_storage() for t in tensors if torch_compat.is_fake(t) and not t.is_sparse}


def holders(graph: Graph) -> dict[Memory, list[Node]]:
    """The nodes whose values lie in each piece of memory. The first allocates it."""
    found = collections.defaultdict(list)
    for node in graph.nodes:
        for memory in memories(node):
            found[memory].append(node)
    return found


def written(node: Node) -> list[Node]:
    """The arguments that an operator overwrites."""
    if running := updated_statistics(node):
        return [each for each in running if not _only_norms_see(each)]
    declared = nodes.schema(node).arguments if nodes.overwrites(node) else []
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    given = torch_compat.tree_leaves([nodes.arguments(node)[name] for name in names])
    return [each for each in given if isinstance(each, Node)]


def updated_statistics(node: Node) -> list[Node]:
    given = nodes.arguments(node) if nodes.takes_statistics(node) else {}
    return [*filter(None, map(given.get, ("running_mean", "running_var")))]


def _only_norms_see(statistic: Node) -> bool:
    """Torch's norms do not declare their updates, and patterns keep only the order among those."""
    is_buffer = statistic.op in ("placeholder", "get_attr")
    return is_buffer and all(map(nodes.takes_statistics, statistic.users))


def remove(graph: Graph) -> None:
    sharing, is_changed = holders(graph), False
    switches = [node for node in graph.nodes if node.target in torch_compat.MODE_SWITCHES]
    for node in list(graph.nodes):
        if not (twin := _twin(node)):
            continue
        (memory,), target = memories(node), node.all_input_nodes[0]
        earlier = sharing[memory][: (index := sharing[memory].index(node))]
        if _is_unobserved(node, earlier) and not any(earlier[0] < each < node for each in switches):
            new = editing.emit(node, _call, twin, node.args, node.kwargs)
            new.meta["example_value"] = node.meta.get("example_value", nodes.traced(node))
            for user in [*node.users, *(user for user in target.users if user > node)]:
                user.replace_input_with(target, new)
                user.replace_input_with(node, new)
            graph.erase_node(node)
            sharing[memory], is_changed = [new, *sharing[memory][index + 1 :]], True
    if is_changed:
        editing.refresh(graph)


def _twin(node: Node) -> Any:
    """The operator that computes the same into new memory."""
    if written(node) != list(node.args[:1]) or not isinstance(nodes.traced(node), Tensor):
        return None
    schema, name = nodes.schema(node), nodes.operation(node)
    if not name or name == "copy" or not schema.name.endswith("_"):
        return None
    twin = getattr(getattr(torch.ops.aten, name, None), schema.overload_name or "default", None)
    is_alike = twin and len(torch_compat.schema(twin).arguments) == len(schema.arguments)
    return twin if is_alike else None


def _call(twin: Any, args: Any, kwargs: Any) -> Tensor:
    """With the type and the order in memory of what was overwritten, which later views rely on."""
    result, order = twin(*args, **kwargs).to(args[0].dtype), _order(args[0])
    if _order(result) == order:
        return result
    axes = [*range(len(order))]
    return result.movedim(order, axes).contiguous().movedim(axes, order)


def _order(tensor: Tensor) -> list[int]:
    """The axes that are longer than 1, outermost first."""
    shape, strides = map(nodes.example_sizes, (tensor.shape, tensor.stride()))
    return [axis for axis in axis_order(shape, strides) if shape[axis] > 1]


def _is_unobserved(node: Node, earlier: list[Node]) -> bool:
    """Whether the memory is the graph's own, and is read afterwards only as the node has it."""
    users = [(each, user) for each in earlier for user in each.users]
    return (
        all(map(editing.is_known, earlier))
        and all(editing.is_known(user) for _, user in users if user < node)
        and all(each is node.args[0] for each, user in users if user > node)
    )
