"""The derivative of a whole norm: on our kernels, unless it is to be differentiated again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.fusion.activations import IDENTITY
from faltung.norm import formulas, operator
from faltung.norm.problem import Norm, Table
from faltung.runtime import modes, torch_compat


class Node(NamedTuple):
    norm: Norm
    text: str
    forward: Callable[..., Any]  # gives the output and the table

    @classmethod
    def of(cls, norm: Norm, forward: Callable[..., Any] | None = None) -> "Node":
        return cls(
            norm, norm.text, forward or functools.partial(operator.run, "forward", norm.text, ())
        )


def kept(norm: Norm, output: Tensor, residual: Tensor | None) -> Tensor | None:
    """What backward needs to find the activation's slope, besides the input."""
    if residual is None or norm.activation == IDENTITY:
        return None
    return output if norm.keeps_output else residual


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, *tensors: Any) -> Tensor:
        input, weight, bias, _, _, residual = tensors
        ctx.node = node
        output, table = node.forward(*tensors)
        ctx.save_for_backward(input, weight, bias, table, kept(node.norm, output, residual))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), saved, (norm, text, _) = gradients, ctx.saved_tensors, ctx.node
        _, *wanted, _, _, wants_residual = ctx.needs_input_grad
        if (
            torch.is_grad_enabled()
            or modes.is_transformed()
            or not torch_compat.has_storage(gradient)
        ):
            found = _in_torch(norm, wanted, gradient, *saved)
        elif any(wanted) or saved[-1] is not None:
            found = operator.run("backward", text, tuple(map(int, wanted)), gradient, *saved)
        else:
            found = []
        remaining = iter(found)
        results = [next(remaining) if is_wanted else None for is_wanted in wanted]
        return None, *results, None, None, next(remaining, gradient) if wants_residual else None


def _in_torch(norm: Norm, wanted: list[bool], gradient: Tensor, *saved: Any) -> list[Tensor]:
    """As the pass `backward`, in operators that have derivatives and batching rules."""
    *given, table, kept = saved
    is_derived_again, rows = torch.is_grad_enabled(), Table(*table)
    with torch.enable_grad():
        # Views stand for the tensors, since one of those may have been computed from another.
        views: list[Any] = [t if t is None else t.view_as(t) for t in (*given, kept)]
        input, weight, bias, extra = views
        z = formulas.normalized(norm, input, weight, bias, rows.mean, rows.variance)
        if kept is not None and norm.keeps_output:
            gradient = norm.activation.gradient_before(gradient, kept)
            y, last = z, [gradient]
        else:
            z = z if kept is None else z + extra
            y, last = norm.activation.apply(z), []
        sources = [
            t for t, is_wanted in zip((input, weight, bias), wanted, strict=True) if is_wanted
        ]
        sources += [z] * (kept is not None and not last)
        y = y.to(gradient.dtype)
    found = (
        torch.autograd.grad(y, sources, gradient, create_graph=is_derived_again) if sources else ()
    )
    return [*found, *last]


apply = torch_compat.quick_apply(_Norm)
