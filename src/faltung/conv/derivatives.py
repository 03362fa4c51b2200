"""The derivatives of the three passes, which are the three passes again, to any order."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from faltung.conv import epilogue
from faltung.conv.epilogue import Activation
from faltung.conv.layout import Operand, in_format
from faltung.conv.problem import Pass, Step

RunStep = Callable[[Step, Tensor, Tensor, None, None], Tensor]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]

FIRST, SECOND, GRADIENT = range(3)
# For each pass: the pass, and its operands, that give the gradient of `first`, then of `second`.
RULES = {
    Pass.FORWARD: (
        (Pass.INPUT_GRADIENT, GRADIENT, SECOND),
        (Pass.WEIGHT_GRADIENT, FIRST, GRADIENT),
    ),
    Pass.INPUT_GRADIENT: (
        (Pass.FORWARD, GRADIENT, SECOND),
        (Pass.WEIGHT_GRADIENT, GRADIENT, FIRST),
    ),
    Pass.WEIGHT_GRADIENT: (
        (Pass.INPUT_GRADIENT, SECOND, GRADIENT),
        (Pass.FORWARD, FIRST, GRADIENT),
    ),
}


def save(
    ctx: Any, step: Step, first: Tensor, second: Tensor, residual: Tensor | None, result: Tensor
) -> None:
    """Keep on an autograd context what `backward` will need, and no tensor that it will not."""
    ctx.step = step
    ctx.residual_shape = None if residual is None else residual.shape
    ctx.result_strides = result.stride()
    ctx.save_for_backward(
        first if second.requires_grad else None,
        second if first.requires_grad else None,
        None if step.activation == Activation.IDENTITY else result,
    )


def backward(ctx: Any, gradient: Tensor, run: RunStep) -> Gradients:
    """The gradients of (first, second, bias, residual), which are the context's first inputs."""
    step: Step = ctx.step
    first, second, result = ctx.saved_tensors
    if result is not None:
        gradient = epilogue.gradient_before(step.activation, gradient, result)
    if gradient.stride() != ctx.result_strides:
        # One copy here saves one in each pass, and gives the input's gradient the input's format.
        layout = Operand.of(gradient)._replace(strides=ctx.result_strides)
        gradient = in_format(gradient, layout.is_channels_last)
    operands = (first, second, gradient)
    first_gradient, second_gradient = (
        run(Step(pass_, step.geometry, step.algorithm), operands[left], operands[right], None, None)
        if needed
        else None
        for needed, (pass_, left, right) in zip(
            ctx.needs_input_grad, RULES[step.pass_], strict=False
        )
    )
    needs_bias, needs_residual = ctx.needs_input_grad[2:4]
    return (
        first_gradient,
        second_gradient,
        gradient.sum((0, *range(2, gradient.dim()))) if needs_bias else None,
        gradient.sum_to_size(ctx.residual_shape) if needs_residual else None,
    )
