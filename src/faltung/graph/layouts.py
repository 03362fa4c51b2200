"""Making a captured graph safe for tensors whose strides differ from those that were traced."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.graph import nodes, strides
from faltung.runtime import memory, torch_compat

# These see strides, or refuse some.
_SEE_STRIDES = ("as_strided", "as_strided_scatter", "sym_stride", "view_as_complex", "resize")
_GROUP_NORMS = ("group_norm", "native_group_norm")
_VECTOR_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_VIEWS = {"view": "reshape", torch_compat.UNSAFE_VIEW: "reshape", "view_as": "reshape_as"}


def free_from_strides(graph: Graph) -> None:
    """Nothing writes through a view any more, so a view may as well be a copy where it must."""
    if any(map(sees_strides, graph.nodes)):
        for node in list(graph.nodes):
            if _is_laid_out_by_others(node) and node.users:
                users = list(node.users)
                with graph.inserting_before(min(users)):
                    restored = _ordered(graph, node, _traced_order(nodes.traced(node)))
                for user in users:
                    user.replace_input_with(node, restored)
    reshape_for_views(graph)


def reshape_for_views(graph: Graph) -> None:
    for node in graph.nodes:
        if nodes.operation(node) in _VIEWS and not sees_strides(node):
            node.target = getattr(torch.ops.aten, _VIEWS[nodes.operation(node)]).default


def restore_where_it_matters(graph: Graph) -> None:
    """Some operators give other values for another order of their input in memory.

    On a CPU, torch's norms sum a channels-last tensor pixel by pixel in float32, which loses up to
    five digits. And random numbers are drawn in the order of memory.
    """
    for node in list(graph.nodes):
        input = node.args[0] if nodes.operation(node) and node.args else None
        if isinstance(input, Node) and isinstance(value := nodes.traced(input), Tensor):
            is_norm = nodes.operation(node) in _GROUP_NORMS or nodes.takes_statistics(node)
            with graph.inserting_before(node):
                if is_norm and value.is_cpu:
                    node.update_arg(0, _ordered(graph, input, tuple(range(value.dim()))))
                elif is_noise(node) or (value.is_cpu and _is_norm_of_rows(node, value)):
                    node.update_arg(0, _ordered(graph, input, _traced_order(value)))


def copy_shared_outputs(graph: Graph) -> None:
    """Those that would be an input, a weight or a view of one."""
    output = graph.output_node()
    with graph.inserting_before(output):
        for node in output.all_input_nodes:
            if isinstance(nodes.traced(node), Tensor) and _outlives_the_call(node):
                output.replace_input_with(node, graph.call_function(torch.clone, (node,)))


def _is_norm_of_rows(node: Node, input: Tensor) -> bool:
    """Whether it is a vector norm that sums along the axis that the model has innermost."""
    axes = nodes.arguments(node).get("dim") if nodes.operation(node) in _VECTOR_NORMS else None
    return input.dim() > 2 and any(a % input.dim() == _traced_order(input)[-1] for a in axes or ())


def is_noise(node: Node) -> bool:
    """Attention and recurrent layers count as random for their dropout alone."""
    name = nodes.operation(node)
    return nodes.is_random(node) and "attention" not in name and name not in _RECURRENT


def _is_laid_out_by_others(node: Node) -> bool:
    """Whether it is a tensor from the caller or from a layer of ours."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return source.op in ("placeholder", "call_module") and isinstance(nodes.traced(node), Tensor)


def sees_strides(node: Node) -> bool:
    """Of other libraries' operators, and of those that hold graphs, nothing is known."""
    if nodes.schema(node) is None:
        return isinstance(node.target, torch_compat.HigherOrderOperator)
    if not nodes.operation(node):
        return not nodes.schema(node).name.startswith("faltung::")
    return nodes.operation(node) in _SEE_STRIDES or node.target is torch.ops.aten.view.dtype


def _outlives_the_call(node: Node) -> bool:
    bases = node.all_input_nodes if node.target is strides.in_order else nodes.viewed(node)
    return node.op in ("placeholder", "get_attr") or any(map(_outlives_the_call, bases))


def _traced_order(value: Tensor) -> tuple[int, ...]:
    return memory.axis_order(nodes.example_sizes(value.shape), nodes.example_sizes(value.stride()))


def _ordered(graph: Graph, node: Node, order: tuple[int, ...]) -> Node:
    result = graph.call_function(strides.in_order, (node, order))
    result.meta["val"] = nodes.traced(node)
    return result
