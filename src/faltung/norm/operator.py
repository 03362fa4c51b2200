"""The planner's passes as torch operators, for torch's compiler and for dispatch modes.

`run` is the one way to a pass. It skips the dispatcher unless something needs to see an operator.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.norm import planner
from faltung.norm.problem import Norm, like, statistic
from faltung.runtime import ahead, inductor, modes, torch_compat
from faltung.runtime.layout import Operand
from faltung.runtime.routes import Routes

LIBRARY = torch.library.Library("faltung", "FRAGMENT")
_routes = Routes()
_VECTORS = "Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var"
_TABLE = "Tensor mean, Tensor scale, Tensor shift"
LIBRARY.define(
    f"norm(Tensor input, {_VECTORS}, Tensor? residual, str kind, int groups, "
    "bool uses_input_stats, float momentum, float eps, str activation) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
NORM = torch.ops.faltung.norm.default  # a whole call, which dispatch.py defines by the passes


def run(name: str, text: str, detail: Any, *tensors: Tensor | None) -> Any:
    """The results of `Planner(machine, Norm.parse(text), detail).name(*tensors)`."""
    if torch_compat.dispatch_modes() or not modes.are_plain(*tensors):
        return getattr(torch.ops.faltung, f"norm_{name}").default(*tensors, text, list(detail))
    return launch(name, *tensors, text, detail)


def launch(name: str, *arguments: Any) -> Any:
    """The operator on real tensors."""
    *tensors, text, detail = arguments
    given = tuple([tensor for tensor in tensors if tensor is not None])
    key = (name, text, *detail, *[tensor is None for tensor in tensors])
    if (function := _routes.find(key, given)) is None:
        function = build(name, Norm.parse(text), tuple(detail), *tensors)
        _routes.add(key, given, function, is_ours=True)
    results = function(*tensors)
    return (results,) if name == "backward" and isinstance(results, Tensor) else results


def build(name: str, norm: Norm, detail: Any, *tensors: Tensor | None) -> Callable[..., Any]:
    if any(tensor is not None and modes.is_freed(tensor) for tensor in tensors):
        raise ArgumentError(
            "every tensor must have its data, but the storage of one has been freed"
        )
    return planner.build(name, (norm, detail), *map(Operand.at, tensors))


def _operator(tensors: str, returns: str) -> Callable[[Callable[..., list[Operand]]], None]:
    """Defines the pass whose results' layouts the decorated function gives."""

    def define(results: Callable[..., list[Operand]]) -> None:
        def fake(*arguments: Any) -> Any:
            *given, text, detail = arguments
            norm, operands = Norm.parse(text), tuple(map(Operand.of, given))
            ahead.start(planner.build, results.__name__[1:], (norm, tuple(detail)), *operands)
            layouts = results(norm, detail, *operands)
            return layouts[0].empty() if returns == "Tensor" else [each.empty() for each in layouts]

        schema = f"norm{results.__name__}({tensors}, str norm, SymInt[] detail) -> {returns}"
        inductor.define(schema, functools.partial(launch, results.__name__[1:]), fake)

    return define


@_operator("Tensor input", "(Tensor, Tensor)")
def _moments(norm: Norm, _: Any, input: Operand) -> list[Operand]:
    return [statistic(input)] * 2


@_operator(f"Tensor mean, Tensor squares, {_VECTORS}", "(Tensor, Tensor, Tensor, Tensor)")
def _coefficients(norm: Norm, _: Any, mean: Operand, *others: Any) -> list[Operand]:
    return [statistic(mean, norm.is_per_sample)] * 4


@_operator(f"Tensor input, {_TABLE}, Tensor? residual", "Tensor")
def _apply(norm: Norm, _: Any, input: Operand, *others: Any) -> list[Operand]:
    return [norm.output(input)]


@_operator(f"Tensor input, {_VECTORS}, Tensor? residual", "(Tensor, Tensor)")
def _forward(norm: Norm, _: Any, input: Operand, *others: Any) -> list[Operand]:
    return [norm.output(input), norm.table(input)]


@_operator(f"Tensor grad_output, Tensor input, {_TABLE}, Tensor? kept", "Tensor[]")
def _sums(norm: Norm, _: Any, *operands: Any) -> list[Operand]:
    _, input, mean, *_, kept = operands
    return [statistic(mean)] * 2 + [norm.output(input)] * (kept is not None)


@_operator(
    "Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, Tensor table, Tensor? kept",
    "Tensor[]",
)
def _backward(norm: Norm, wanted: list[int], *operands: Any) -> list[Operand]:
    _, *differentiable, _, kept = operands
    pairs = zip(differentiable, wanted, strict=True)
    gradients = [like(operand) for operand, is_wanted in pairs if is_wanted]
    return gradients + [norm.output(differentiable[0])] * (kept is not None)
