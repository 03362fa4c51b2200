"""Running torch code on the values of nodes, and adding its ATen operators to their graph."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from faltung.graph import nodes
from faltung.runtime import torch_compat

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FORMULAS: dict[str, Callable[..., Any]] = {  # by the names of sympy's classes
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "ToFloat": torch.sym_float,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}
_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")


class Unrecordable(Exception):
    """The code used a value that no node of the graph gives."""


class Step(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    result: Any


class _Recorder(torch_compat.TorchDispatchMode):
    def __init__(self, as_usual: Callable[[], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps, self._as_usual = list[Step](), as_usual

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._as_usual():
            result = op(*args, **(kwargs or {}))
        is_query = op.namespace == "prim" or op.__name__.startswith(("sym_", "is_"))
        does_nothing = args and result is args[0] and not torch_compat.schema(op).is_mutable
        if not (is_query or does_nothing):
            self.steps.append(Step(op, args, kwargs or {}, result))
        return result


def fake_mode(graph: Graph) -> Any:
    """That of its values."""
    values = (each for node in graph.nodes for each in nodes.traced_tensors(node))
    return next(each.fake_mode for each in values if torch_compat.is_fake(each))  # type: ignore[attr-defined]


def can_compute(size: int | torch.SymInt) -> bool:
    """Whether `insert` can add nodes that compute it from the sizes of the graph's inputs."""
    return isinstance(size, int) or _is_computable(torch_compat.formula(size))


def _is_computable(formula: Any) -> bool:
    if formula.is_Atom:
        return bool(formula.is_integer or formula.is_Float)
    return type(formula).__name__ in _FORMULAS and all(map(_is_computable, formula.args))


def record(graph: Graph, function: Callable[..., Any], *args: Any) -> tuple[list[Step], Any]:
    """The operators that `function` calls on the values of the nodes in `args`, and its result."""
    values = map_arg(args, nodes.traced)
    with (
        fake_mode(graph),
        torch_compat.symbolic_kernels(),
        torch_compat.whole_operators() as as_usual,
        _Recorder(as_usual) as recorder,
    ):
        return recorder.steps, function(*values)


def insert(before: Node, steps: list[Step], result: Any, given: list[Node]) -> Any:
    """Adds the steps, which read the nodes `given`. Gives `result` with nodes for its tensors."""
    graph, added = before.graph, list[Node]()
    known = {id(nodes.traced(node)): node for node in given}

    def add(target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        added.append(node := graph.call_function(target, tuple(args), dict(kwargs)))
        node.meta = {key: before.meta[key] for key in _PROVENANCE if key in before.meta}
        node.meta["val"], known[id(value)] = value, node
        return node

    def node_for(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in known:
            raise Unrecordable
        if isinstance(value, _SYMBOLS):
            return from_formula(torch_compat.formula(value))
        return known[id(value)] if isinstance(value, Tensor) else value

    def from_formula(formula: Any) -> Any:
        if formula.is_number:
            return int(formula) if formula.is_Integer else float(formula)
        for node in (*given, *graph.find_nodes(op="placeholder")):
            value = nodes.traced(node)
            if isinstance(value, _SYMBOLS) and torch_compat.formula(value) == formula:
                return node
        for node in (*given, *graph.find_nodes(op="placeholder")) if formula.is_Symbol else ():
            for axis, size in enumerate(getattr(nodes.traced(node), "shape", ())):
                if isinstance(size, torch.SymInt) and torch_compat.formula(size) == formula:
                    return add(torch.ops.aten.sym_size.int, (node, axis), {}, size)
        if not (combine := _FORMULAS.get(type(formula).__name__)):
            raise Unrecordable

        def combined(*terms: Any) -> Node:
            return add(combine, terms, {}, combine(*map_arg(terms, nodes.traced)))

        first, *others = map(from_formula, formula.args)
        return functools.reduce(combined, others, first) if others else combined(first)

    try:
        with graph.inserting_before(before):
            for target, args, kwargs, value in steps:
                node = add(target, *map_aggregate((args, kwargs), node_for), value)
                for index, each in enumerate(value if isinstance(value, tuple | list) else ()):
                    add(operator.getitem, (node, index), {}, each)
            return map_aggregate(result, node_for)
    except Unrecordable:
        for node in reversed(added):
            graph.erase_node(node)
        raise
