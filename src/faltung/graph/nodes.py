"""Questions about the nodes of a captured graph."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from faltung.runtime import torch_compat

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_WEIGHT, _IS_CONSTANT = "faltung_weight", "faltung_is_constant"  # keys of a node's `meta`


def schema(node: Node) -> Any:
    """That of the operator which the node calls, if it calls one."""
    return torch_compat.schema(node.target)


def operation(node: Node) -> str:
    """The name of one of torch's operators, such as "relu" for `relu_` too, or else ""."""
    namespace, _, name = schema(node).name.partition("::") if schema(node) else ("", "", "")
    return name.removesuffix("_") if namespace == "aten" else ""


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    declared = schema(node).arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    return {argument.name: argument.default_value for argument in declared} | given | node.kwargs


def traced(node: Node) -> Any:
    """What it gave during the capture: a tensor without data, a number, or several of them."""
    return node.meta.get("val")


def traced_tensors(node: Node) -> list[Tensor]:
    return [each for each in torch_compat.tree_leaves(traced(node)) if isinstance(each, Tensor)]


def has_sizes_from_data(node: Node) -> bool:
    """Whether it gives or takes a tensor such as `x[mask]`, for which no layer can be planned."""
    tensors = (tensor for each in (node, *node.all_input_nodes) for tensor in traced_tensors(each))
    sizes: list[Any] = [size for each in tensors for size in each.shape]
    return any(isinstance(n, torch.SymInt) and not torch_compat.size_hint(n, 0) for n in sizes)


def copy(module: GraphModule) -> tuple[GraphModule, dict[Node, Node]]:
    """One that shares the weights, and its node for each of the original's."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), copies


def overwrites(node: Node) -> bool:
    return schema(node) is not None and schema(node).is_mutable


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def sources(ends: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """`ends` and all nodes whose values, not only sizes, go into them, short of any `stop`."""
    found, waiting = set[Node](), list(ends)
    while waiting:
        node = waiting.pop()
        if node not in found and operation(node) != "sym_size" and not stop(node):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def viewed(node: Node) -> list[Node]:
    """The arguments with which its value may share memory."""
    if node.target is operator.getitem:
        return node.all_input_nodes[:1] if viewed(node.all_input_nodes[0]) else []
    if schema(node) is None:
        return []
    # A schema covers other layouts than the traced one, but some, like `einsum`'s, do not tell.
    declared = node.all_input_nodes[: any(value.alias_info for value in schema(node).returns)]
    return declared or [each for each in node.all_input_nodes if _storages(each) & _storages(node)]


def working_operators(given: Iterable[Node]) -> list[str]:
    """The names of the operators that they call, but for views and sizes."""
    calls = [node for node in given if schema(node) and (overwrites(node) or not viewed(node))]
    names = [operation(node) or schema(node).name for node in calls]
    return [name for name in names if not name.startswith("sym_")]


def _storages(node: Node) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in traced_tensors(node) if each.layout == torch.strided}


def takes_statistics(node: Node) -> bool:
    """Whether it is a batch or instance norm that takes them from its input."""
    given = arguments(node) if "norm" in operation(node) else {}
    return bool(given.get("training") or given.get("use_input_stats"))


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def mark_weight(node: Node, value: Tensor) -> None:
    node.meta |= {_WEIGHT: value, _IS_CONSTANT: True}


def mark_if_constant(node: Node) -> None:
    """Its arguments must have been marked."""
    is_known = node.target in (operator.getitem, torch.ops.faltung.sign.default)
    is_pure = is_known or (bool(operation(node)) and not is_random(node))
    node.meta[_IS_CONSTANT] = is_pure and is_constant(node.all_input_nodes)


def is_constant(value: Any) -> bool:
    """Whether an argument follows from the model's weights alone."""
    if isinstance(value, list | tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Node) or value.meta.get(_IS_CONSTANT, False)


def must_stay(node: Node) -> bool:
    """What overwrites a value is that value's only user, so it can go if nothing reads it."""
    return not is_constant(node) and node.is_impure()


def evaluate(value: Any) -> Any:
    """A constant argument, with tensors for its nodes."""

    def compute(node: Node) -> Any:
        if _WEIGHT in node.meta:
            return node.meta[_WEIGHT]
        assert callable(node.target)
        return node.target(*evaluate(node.args), **evaluate(node.kwargs))

    return map_arg(value, compute)


def constant_arguments(node: Node) -> dict[str, Any]:
    """A layer's arguments other than its input, evaluated. Empty unless all are constant."""
    given = {name: value for name, value in arguments(node).items() if name != "input"}
    return dict(evaluate(given)) if is_constant(list(given.values())) else {}


def padding(node: Node, dims: int) -> tuple[tuple[int, int], ...] | None:
    """Before and after each of the last `dims` axes, if the node pads no others and crops none."""
    if operation(node) != "pad":
        return None
    amounts = [*arguments(node)["pad"]]
    if len(amounts) > 2 * dims or not all(isinstance(a, int) and a >= 0 for a in amounts):
        return None
    amounts += [0] * (2 * dims - len(amounts))
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def module_path(node: Node) -> str:
    """Where in the model the node was called, such as "layer1.0.conv1"."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1].partition(".")[2] if paths else "") or node.name


def set_module_path(node: Node, path: str) -> None:
    node.meta["nn_module_stack"] = {path: (f"model.{path}", None)}


def example_sizes(sizes: Sequence[Any]) -> tuple[int, ...]:
    """What sizes or strides were for the captured inputs. One that depends on data counts as 2."""
    return tuple(n if isinstance(n, int) else torch_compat.size_hint(n, unknown=2) for n in sizes)
