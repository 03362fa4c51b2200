"""The backward pass of a fused layer.

    dy, and the gradients of y's moments ──► pointwise ──► wgrad, with the forward prologue
                                                 └───────► dgrad, with a Slope ──► dz, Σdz, Σdz·x

The input's gradient is then dz times the prologue's scale, which Inductor fuses with the first step
of the layer before. So the prologue's result is never stored, and a norm takes one pass in all.

Only backward steps call `widened`. Forward ones leave that to promotion, so Inductor finds no step
that both directions share, and stores none in float32.
"""

import math
from typing import Any

import torch
from torch import Tensor

from faltung.conv.fused import forms, passes
from faltung.conv.fused.passes import FusedPass
from faltung.conv.problem import Geometry, Pass, Problem, Request
from faltung.fusion.activations import IDENTITY
from faltung.fusion.stages import Epilogue, Prologue, Slope, Statistics, widened
from faltung.runtime.layout import Operand, Shape, in_format

_REVERSE = {Pass.FPROP: Pass.DGRAD, Pass.DGRAD: Pass.FPROP}
_COEFFICIENTS = ("mean", "scale", "pixel_scale", "shift", "gate")


def is_differentiable(epilogue: Epilogue) -> bool:
    """Whether its gradient follows from its output."""
    return epilogue.scale is None and not epilogue.activation.needs_input


def of_sums(epilogue: Epilogue, results: list[Tensor], gradients: tuple[Tensor, ...]) -> Tensor:
    """`results` are empty unless the epilogue has an activation or statistics."""
    gradient, *of_moments = gradients
    if epilogue.statistics is not None:
        (y, mean, _), (of_mean, of_squares) = results, of_moments
        count = math.prod(y.shape[axis] for axis in epilogue.statistics.axes(y.dim()))
        gradient = (gradient + (widened(y) - mean) * (2 * of_squares) + of_mean / count).to(y.dtype)
    if epilogue.activation != IDENTITY:
        gradient = epilogue.activation.gradient_before(gradient, results[0])
    return gradient


def of_weight(forward: FusedPass, gradient: Tensor) -> Tensor:
    request, input, weight, prologue, _ = forward
    wgrad = request._replace(pass_=Pass.WGRAD)
    if request.geometry.is_depthwise:
        wgrad = wgrad._replace(channels_last=False)
    if request.pass_ == Pass.FPROP:
        (result,) = FusedPass(wgrad, input, gradient, prologue).run()
    else:  # A prologue is of the source, which is here the gradient.
        (result,) = FusedPass(wgrad, gradient, passes.applied(prologue, input, weight.dtype)).run()
    return in_format(result, Operand.of(weight).is_channels_last)


def of_input(forward: FusedPass, gradient: Tensor, gate_needs_one: bool) -> tuple[Tensor, Prologue]:
    """That of the input, and those of the prologue's tensors. The compiler drops the unused."""
    if forward.prologue.beside is None:
        return _of_one_input(forward, gradient, gate_needs_one)
    # Two dense results suit the kernels that read them better than two halves of one.
    halves = [_of_one_input(half, gradient, gate_needs_one) for half in _halves(forward)]
    (first, first_fields), (second, second_fields) = halves

    def joined(name: str) -> Tensor | None:
        a, b, whole = (getattr(p, name) for p in (first_fields, second_fields, forward.prologue))
        return None if a is None else a + b if whole.shape[1] == 1 else torch.cat([a, b], 1)

    fields: dict[str, Any] = {name: joined(name) for name in _COEFFICIENTS}
    return first, Prologue(**fields, beside=second)


def divisions(problem: Problem, input_needs_one: bool) -> list[passes.Division]:
    """For estimates: the backward passes of a layer, which is given as its forward problem."""
    geometry, prologue, gradient = problem.geometry, problem.prologue, problem.result
    applied = problem.source._replace(dtype=problem.dtype)
    applied = applied.dense(applied.is_channels_last, problem.source_shape)
    if problem.pass_ == Pass.FPROP:
        wgrad = Problem.of(Pass.WGRAD, geometry, problem.source, gradient)
        problems, moved = [wgrad._replace(prologue=prologue)], 0
    else:
        problems = [Problem.of(Pass.WGRAD, geometry, gradient, applied)]
        moved = 2 * applied.bytes * (prologue != Prologue())
    moved += 3 * gradient.bytes * (problem.epilogue.activation != IDENTITY)
    for x in filter(None, (problem.source, prologue.beside)) if input_needs_one else ():
        epilogue = slope(x, prologue._replace(beside=None))
        if prologue.gate is not None:  # Its own gradient needs dgrad's plain result.
            epilogue, moved = Epilogue(), moved + 2 * x.bytes
        part = geometry if prologue.beside is None else _with_input(geometry, x.shape)
        weight = problem.weight._replace(shape=part.weight_shape)
        dgrad = Problem.of(_REVERSE[problem.pass_], part, gradient, weight, x.is_channels_last)
        problems.append(dgrad._replace(epilogue=epilogue))
    pointwise = passes.Division(passes.pointwise_microseconds(moved, problem.device), "torch")
    return [*map(passes.divide, problems), pointwise]


def slope(x: Any, prologue: Prologue) -> Epilogue:
    """What dgrad can do of the prologue's gradient."""
    coefficients = [t for t in (prologue.mean, prologue.scale, prologue.shift) if t is not None]
    spatial = [size for tensor in coefficients for size in tensor.shape[2:]]
    if coefficients and prologue.pixel_scale is None and all(size == 1 for size in spatial):
        return Epilogue(slope=Slope(x, prologue), statistics=Statistics.CHANNELS)
    is_linear = prologue.activation == IDENTITY and prologue.gate is None
    return Epilogue(slope=None if is_linear else Slope(x, prologue))


def _of_one_input(
    forward: FusedPass, gradient: Tensor, gate_needs_one: bool
) -> tuple[Tensor, Prologue]:
    request, x, weight, prologue, _ = forward
    channels_last = request.channels_last if x.shape[1] == 1 else Operand.of(x).is_channels_last
    reverse = Request(_REVERSE[request.pass_], request.geometry, "auto", IDENTITY)
    dgrad = FusedPass(reverse._replace(channels_last=channels_last), gradient, weight)
    if not gate_needs_one:
        return of_prologue(prologue, x, *dgrad._replace(epilogue=slope(x, prologue)).run())
    (of_gated,) = dgrad.run()
    wide = widened(x)
    ungated = prologue._replace(gate=None)
    of_gate = (of_gated * ungated.apply(wide)).sum_to_size(prologue.gate.shape)
    sloped = slope(x, prologue).apply(of_gated, wide.dtype)
    dx, fields = of_prologue(prologue, x, *passes.as_list(sloped))
    return dx, fields._replace(gate=of_gate)


def of_prologue(
    prologue: Prologue, x: Tensor, dz: Tensor, *sums: Tensor
) -> tuple[Tensor, Prologue]:
    """From the gradient before the activation, and its Σdz and Σdz·(x - mean), if it has those."""
    if forms.is_empty(prologue._replace(activation=IDENTITY, gate=None)):
        return dz, Prologue()
    wide = widened(dz)
    plain, centred = sums or (wide, wide * prologue.centred(x.to(wide.dtype)))
    given = {n: each for n in _COEFFICIENTS[:-1] if (each := getattr(prologue, n)) is not None}
    if prologue.pixel_scale is None:  # Two sums then serve all terms.
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in given.values()))
        plain, centred = (each.sum_to_size(shape) for each in (plain, centred))
    scale, pixel_scale = (1 if t is None else t for t in (prologue.scale, prologue.pixel_scale))
    terms = {
        "mean": lambda: plain * -scale * pixel_scale,
        "scale": lambda: centred * pixel_scale,
        "pixel_scale": lambda: centred * scale,
        "shift": lambda: plain,
    }
    fields: Any = {name: terms[name]().sum_to_size(tensor.shape) for name, tensor in given.items()}
    is_scaled = "scale" in given or "pixel_scale" in given  # A product with 1 would be a copy.
    return wide * scale * pixel_scale if is_scaled else dz, Prologue(**fields)


def _halves(forward: FusedPass) -> list[FusedPass]:
    """Layers of one input each, whose sums add up to those of the layer with two."""
    request, first, weight, prologue, _ = forward
    halves = []
    for start, x in ((0, first), (first.shape[1], prologue.beside)):

        def part(tensor: Tensor, start: int = start, length: int = x.shape[1]) -> Tensor:
            return tensor if tensor.shape[1] == 1 else tensor.narrow(1, start, length)

        narrow = request._replace(geometry=_with_input(request.geometry, tuple(x.shape)))
        own = forms.mapped(part, prologue._replace(beside=None))
        halves.append(FusedPass(narrow, x, part(weight), own))
    return halves


def _with_input(geometry: Geometry, shape: Shape) -> Geometry:
    """For some of the input channels of a layer of one group."""
    outputs, _, *taps = geometry.weight_shape
    return geometry._replace(input_shape=shape, weight_shape=(outputs, shape[1], *taps))
