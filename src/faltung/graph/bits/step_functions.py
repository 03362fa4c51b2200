"""Proving that pointwise operators make a step function, however they spell it.

A sign is some comparison, with arithmetic around it that picks the two levels and gives it a
gradient. So the operators are evaluated three times on symbols: for values below the comparison's
threshold, at it, and above it. Each value is a linear combination of nodes, in which a
straight-through term `a - a.detach()` cancels exactly. What remains must be a number.

No example is looked at, so a narrow third level cannot slip through.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from faltung.graph import nodes
from faltung.graph.bits.chains import is_sign
from faltung.graph.patterns.steps import are_alike

Levels = tuple[float, float, float]  # below a threshold, at it, and above it
_Combination = dict[Node | None, float]  # The coefficient of None is the constant term.

_COMPARISONS: dict[str, Levels] = {
    **dict.fromkeys(("sign", "sgn"), (-1, 0, 1)),
    **dict.fromkeys(("ge", "greater_equal"), (0, 1, 1)),
    **dict.fromkeys(("gt", "greater"), (0, 0, 1)),
    **dict.fromkeys(("le", "less_equal"), (1, 1, 0)),
    **dict.fromkeys(("lt", "less", "signbit"), (1, 0, 0)),
    "eq": (0, 1, 0),
    "ne": (1, 0, 1),
}
_COPIES = ("detach", "clone", "contiguous", "expand", "expand_as")
_FILLS = {"zeros_like": 0, "new_zeros": 0, "zeros": 0, "ones_like": 1, "new_ones": 1, "ones": 1}
CHOICES = ("where", "masked_fill", "index_put")
_UNTAGGED = (  # functions of each element that torch does not tag as pointwise
    *_COMPARISONS,
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "leaky_relu", "rsub"),
    *("threshold", "floor_divide", "fake_quantize_per_tensor_affine"),
)


class StepFunction(NamedTuple):
    """Has one of `levels`, by how `source` compares with `threshold`. That at a tie may be NaN."""

    source: Node
    threshold: Node | float
    levels: Levels


def step_function(node: Node) -> StepFunction | None:
    """That which gives the node's value, if any does."""
    region = sorted(nodes.sources([node], stop=lambda each: not _may_spell_a_step(each)))
    twins = _twins(region)
    comparisons = {each: step for each in region if (step := _comparison(each, twins))}
    for step in comparisons.values():
        alike = {each: other.levels for each, other in comparisons.items() if other[:2] == step[:2]}
        levels = []
        for side in range(3):
            known = {each: outcomes[side] for each, outcomes in alike.items()}
            if side == 1 and not isinstance(step.threshold, Node):
                known[step.source] = step.threshold
            levels.append(_constant_term(_evaluate(region, twins, known)[node]))
        below, at, above = levels
        if below is not None and above is not None and are_alike(step.source, node):
            return step._replace(levels=(below, math.nan if at is None else at, above))
    return None


def number(value: Any) -> float | None:
    """What an argument holds everywhere, if that is known."""
    if not isinstance(value, Node):
        return value if isinstance(value, int | float) else None
    if (name := nodes.operation(value)) in _FILLS:
        return _FILLS[name]
    if name in ("full_like", "new_full", "full"):
        return number(nodes.arguments(value)["fill_value"])
    if not (nodes.is_constant(value) and is_real_tensor(value)):
        return None
    values = nodes.evaluate(value).flatten()
    return float(values[0]) if len(values) and (values == values[0]).all() else None


def bounds(node: Node) -> tuple[float | None, float | None]:
    """The numbers to which it clamps its argument, if it does."""
    name = nodes.operation(node)
    if name in ("relu", "relu6"):
        return 0, (6 if name == "relu6" else None)
    if name not in ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh"):
        return None, None
    given = nodes.arguments(node)
    low, high = (number(given.get(end, given.get(f"{end}_val"))) for end in ("min", "max"))
    return low, high


def is_copy(node: Node) -> bool:
    """Whether it has the values, the type and the shape of its first argument."""
    if not (nodes.operation(node) in _COPIES or _is_cast(node)):
        return False
    first = node.all_input_nodes[0]
    before, after = ((t.dtype, t.device) for t in map(nodes.traced, (first, node)))
    return before == after and are_alike(first, node)


def call_on(node: Node, tensors: dict[Node, Tensor]) -> Any:
    """What an elementwise operator gives with those tensors for its arguments."""
    args, kwargs = map_arg((node.args, node.kwargs), tensors.__getitem__)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _tensor(value: float, like: Node) -> Tensor:
    return torch.tensor([value], dtype=torch.float64, device="cpu").to(nodes.traced(like).dtype)


def is_real_tensor(node: Any) -> bool:
    value = nodes.traced(node) if isinstance(node, Node) else None
    return isinstance(value, Tensor) and not value.is_complex()


def _is_cast(node: Node) -> bool:
    """`to` has another name in a graph that was made functional, but the same arguments."""
    name = nodes.operation(node)
    given = nodes.arguments(node) if name else {}
    return name in ("to", "type_as") or ("dtype" in given and "non_blocking" in given)


def is_elementwise(node: Node) -> bool:
    """Whether it is a real function of single elements, which `call_on` can try on any shape."""
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_known = is_tagged or nodes.operation(node) in _UNTAGGED or is_sign(node)
    return is_known and is_real_tensor(node) and not nodes.is_random(node)


def _may_spell_a_step(node: Node) -> bool:
    only_moves = nodes.operation(node) in (*_COPIES, *CHOICES, "copy") or _is_cast(node)
    return is_elementwise(node) or (only_moves and is_real_tensor(node))


def _twins(region: list[Node]) -> dict[Node, Node]:
    """For each node, the first that has the same value."""
    twins, firsts = dict[Node, Node](), dict[str, Node]()
    for node in region:
        given = map_arg(nodes.arguments(node), lambda each: twins.get(each, each))
        if is_copy(node):
            twins[node] = given["self"]
        else:
            twins[node] = firsts.setdefault(f"{nodes.operation(node)}{given}", node)
    return twins


def _comparison(node: Node, twins: dict[Node, Node]) -> StepFunction | None:
    """The step function that one operator is by itself."""
    name, levels = nodes.operation(node), _COMPARISONS.get(nodes.operation(node))
    args: Any = map_arg(node.args, lambda each: twins.get(each, each))
    source, other = args[0], args[1] if len(args) > 1 else 0
    if not is_real_tensor(source):
        return None
    if is_sign(node):
        other, levels = 0, (-1, 1, 1)
    elif name == "round" and not node.kwargs and _is_a_fraction(source):
        other, levels = 0.5, (0, 0, 1)
    elif name == "div" and not node.kwargs and _is_magnitude(other, source, twins):
        other, levels = 0, (-1, math.nan, 1)
    if levels is None or nodes.is_constant(node):
        return None
    if nodes.is_constant(source):
        source, other, levels = other, source, levels[::-1]
    if (threshold := number(other)) is None:
        return StepFunction(source, other, levels) if is_real_tensor(other) else None
    return StepFunction(source, threshold, levels)


def _is_a_fraction(node: Node) -> bool:
    return nodes.operation(node) in ("sigmoid", "hardsigmoid") or bounds(node) == (0, 1)


def _is_magnitude(value: Any, of: Node, twins: dict[Node, Node]) -> bool:
    is_abs = isinstance(value, Node) and nodes.operation(value) == "abs"
    return is_abs and twins.get(value.args[0], value.args[0]) is of


def _evaluate(
    region: list[Node], twins: dict[Node, Node], known: dict[Node, float]
) -> dict[Node, _Combination]:
    values: dict[Node, _Combination] = {node: {None: value} for node, value in known.items()}

    def value_of(argument: Any) -> _Combination:
        if argument not in values:
            values[argument] = {argument: 1} if (n := number(argument)) is None else {None: n}
        return values[argument]

    for node in region:
        if twins[node] is not node:
            values[node] = value_of(twins[node])
        elif node not in known and (value := _combine(node, value_of)) is not None:
            values[node] = value
        value_of(node)
    return values


def _combine(node: Node, value_of: Any) -> _Combination | None:
    """None if nothing is known of the result."""
    name, given, dtype = nodes.operation(node), nodes.arguments(node), nodes.traced(node).dtype
    if name in CHOICES:
        mask, *branches = _choice(node)
        truth = None if mask is None else _constant_term(value_of(mask))
        return None if truth is None else value_of(branches[not truth])
    if name in (*_COPIES, "copy") or _is_cast(node):
        value = _constant_term(value_of(given.get("src", given["self"])))
        if value is None and name == "copy" and nodes.traced(given["src"]).dtype == dtype:
            return value_of(given["src"])
        return None if value is None else {None: _tensor(value, node).item()}
    numbers: dict[Node, Any] = {n: _constant_term(value_of(n)) for n in node.all_input_nodes}
    if None not in numbers.values():
        return {None: call_on(node, {n: _tensor(x, n) for n, x in numbers.items()}).item()}
    return _linear(name, given, value_of) if dtype.is_floating_point else None


def _choice(node: Node) -> tuple[Node | None, Any, Any]:
    """The mask, what is taken where it is true, and what elsewhere."""
    given = nodes.arguments(node)
    if nodes.operation(node) == "where":
        return node.all_input_nodes[0], given.get("self"), given.get("other")
    if nodes.operation(node) == "masked_fill":
        return given["mask"], given["value"], given["self"]
    mask, *others = given["indices"]
    is_mask = not others and nodes.traced(mask).dtype == torch.bool
    is_fill = not given["accumulate"] and number(given["values"]) is not None
    is_choice = is_mask and is_fill and are_alike(mask, node)
    return mask if is_choice else None, given["values"], given["self"]


def _linear(name: str, given: dict[str, Any], value_of: Any) -> _Combination | None:
    if name == "neg":
        return _sum((-1, value_of(given["self"])))
    if name not in ("add", "sub", "rsub", "mul", "div") or given.get("rounding_mode"):
        return None
    first, second, alpha = value_of(given["self"]), value_of(given["other"]), given.get("alpha", 1)
    if name in ("add", "sub", "rsub") and not isinstance(alpha, Node):
        first, second = (second, first) if name == "rsub" else (first, second)
        return _sum((1, first), (alpha if name == "add" else -alpha, second))
    if name == "mul" and _constant_term(first) is not None:
        first, second = second, first
    factor = _constant_term(second)
    if name == "mul" and factor is not None:
        return _sum((factor, first))
    return _sum((1 / factor, first)) if name == "div" and factor else None


def _sum(*terms: tuple[float, _Combination]) -> _Combination:
    total: _Combination = {}
    for factor, combination in terms:
        for node, coefficient in combination.items():
            total[node] = total.get(node, 0) + factor * coefficient
    return {node: coefficient for node, coefficient in total.items() if coefficient}


def _constant_term(combination: _Combination) -> float | None:
    """None if there is any other."""
    return None if combination.keys() - {None} else combination.get(None, 0)
