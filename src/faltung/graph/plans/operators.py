"""The operators of torch's that a plan can hold. A rule takes a `Builder` and their arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.fx import Node

from faltung.fusion import elementwise
from faltung.fusion.activations import Activation
from faltung.fusion.elementwise import Formula
from faltung.graph import affine, nodes
from faltung.graph.patterns import norm_calls, steps
from faltung.graph.plans import copies, pools
from faltung.graph.plans.builder import Builder
from faltung.norm import Norm
from faltung.runtime.torch_compat import FUNCTIONAL_BATCH_NORM

Rule = Callable[..., Any]
# In a formula that is still added to, which bounds the number of kernels, and the length of each.
_MOST_BUFFERS, _MOST_OPERATIONS = 6, 16


def rule(node: Node) -> Rule | None:
    """For a node whose tensors are float32, and on a CPU."""
    if node.target is norm_calls.pooled:
        return _pooled_norm
    if not (name := nodes.operation(node)):
        return None
    given = nodes.arguments(node)
    if activation := steps.activation(node):
        return functools.partial(_activate, activation)
    if name in (*elementwise.OPERATIONS, "rsub") and given.keys() <= {"self", "other", "alpha"}:
        is_plain = isinstance(given["other"], Node | int | float) and given.get("alpha", 1) == 1
        combine = _subtract_from if name == "rsub" else functools.partial(_combine, name)
        return combine if is_plain else None
    if name == "square" or (name == "pow" and given.get("exponent") == 2):
        return _square
    if name == "batch_norm" and (step := affine.step_into(node)):
        return functools.partial(_scale_and_shift, step.affine)
    last = nodes.only_user(node) if name == FUNCTIONAL_BATCH_NORM else None
    if last and (step := affine.step_into(last)):  # It gives statistics too, which nothing reads.
        norm = functools.partial(_scale_and_shift, step.affine)
        return lambda *given: [norm(*given)]
    others: dict[str, Rule] = {"neg": _negate, "prelu": _prelu, "glu": _glu}
    return others.get(name) or copies.rule(node) or pools.rule(node)


def number_or_item(node: Node, first: Any, *others: Any) -> Any:
    """The value of a node that needs no rule: a size, or one of several results."""
    if nodes.operation(node) == "sym_size":
        return first.layout.shape[others[0]]
    return node.target(first, *others)  # type: ignore[operator]


def _activate(activation: Activation, builder: Builder, input: Any, *_: Any, **more: Any) -> Any:
    formula = Formula.of(activation, _term(builder, input))
    return builder.pending(formula, input.layout.without_gaps())


def _combine(name: str, builder: Builder, *given: Any, **more: Any) -> Any:
    layouts = [each.layout for each in given[:2] if not isinstance(each, int | float)]
    shape = np.broadcast_shapes(*(layout.shape for layout in layouts))
    largest = max(layouts, key=lambda layout: math.prod(layout.shape))
    terms = (_term(builder, each, shape) for each in given[:2])
    return builder.pending(Formula.of(name, *terms), largest.broadcast(shape).without_gaps())


def _term(builder: Builder, value: Any, shape: tuple[int, ...] | None = None) -> Any:
    """A formula that would be computed again for each element of a broadcast is stored first."""
    if not isinstance(formula := builder.formula(value), Formula):
        return formula
    is_long = len(elementwise.buffers(formula)) > _MOST_BUFFERS
    is_long |= _operations(formula) > _MOST_OPERATIONS
    return builder.stored(value) if is_long or shape not in (None, value.layout.shape) else formula


def _operations(formula: Any) -> int:
    """A term counts each time that it is used, so squaring doubles them."""
    return 1 + sum(map(_operations, formula.terms)) if isinstance(formula, Formula) else 0


def _subtract_from(builder: Builder, input: Any, other: Any, *_: Any, **more: Any) -> Any:
    return _combine("sub", builder, other, input)


def _square(builder: Builder, input: Any, *_: Any) -> Any:
    return _combine("mul", builder, input, input)


def _negate(builder: Builder, input: Any) -> Any:
    return _combine("mul", builder, input, -1)


def _prelu(builder: Builder, input: Any, slopes: Any) -> Any:
    """One of the two sides is zero, so their difference is exact."""
    dims, relu = len(input.layout.shape), Activation("relu")
    slopes = copies.view(builder, slopes, "reshape", (-1, *[1] * (dims - 2)) if dims else ())
    below = _combine("mul", builder, _activate(relu, builder, _negate(builder, input)), slopes)
    return _combine("sub", builder, _activate(relu, builder, input), below)


def _glu(builder: Builder, input: Any, dim: int = -1) -> Any:
    values, gates = copies.view(builder, input, "chunk", 2, dim)
    return _combine("mul", builder, values, _activate(Activation("sigmoid"), builder, gates))


def _pooled_norm(builder: Builder, input: Any, mean: Any, scale: Any, shift: Any, norm: str) -> Any:
    for name, term in (("sub", mean), ("mul", scale), ("add", shift)):
        input = _combine(name, builder, input, term)
    return pools.mean(True, builder, _activate(Norm.parse(norm).activation, builder, input))


def _scale_and_shift(step: affine.Affine, builder: Builder, input: Any, *_: Any) -> Any:
    shape = (-1, *[1] * (len(input.layout.shape) - 2))
    scale, shift = (builder.constant(each.float().view(shape)) for each in step)
    return _combine("add", builder, _combine("mul", builder, input, scale), shift)
