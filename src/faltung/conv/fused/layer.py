"""The operator `faltung::fused_layer`."""

import ast
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.conv import operator
from faltung.conv.arguments import Arguments
from faltung.conv.fused import forms, gradients, passes
from faltung.conv.fused.passes import FusedPass
from faltung.conv.prepared import ConvOptions
from faltung.conv.problem import Pass, Problem
from faltung.errors import ArgumentError
from faltung.fusion.activations import IDENTITY
from faltung.fusion.stages import Epilogue, Prologue
from faltung.runtime import modes, torch_compat
from faltung.runtime.layout import Operand, in_format
from faltung.runtime.symbols import with_example_sizes

operator.LIBRARY.define(
    "fused_layer(Tensor[] tensors, str form) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
operator.LIBRARY.define(
    "fused_layer.statistics(Tensor[] tensors, str form) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)


class Layer(NamedTuple):
    """`epilogue(convolution(prologue(input), weight))`, in the weight's type.

    The prologue's tensors have as many axes as the input. It has no `other`, and an input `beside`
    only in a layer of one group that is not transposed. The epilogue has no `slope`.
    """

    input: Any
    weight: Any
    options: ConvOptions  # without an activation, which is the epilogue's
    prologue: Prologue = Prologue()
    epilogue: Epilogue = Epilogue()
    channels_last: bool | None = None  # of the result, unless it follows the input

    def flat(self) -> tuple[list[Any], str]:
        """The operator's arguments."""
        tensors = [self.input, self.weight]
        both = (forms.form_of(self.prologue, tensors), forms.form_of(self.epilogue, tensors))
        return tensors, repr((tuple(self.options), *both, self.channels_last))

    @classmethod
    def parse(cls, tensors: Any, text: str) -> "Layer":
        options, before, after, channels_last = _literal(text)
        input, weight, rest = tensors[0], tensors[1], iter(tensors[2:])
        both = forms.stage_from("prologue", before, rest), forms.stage_from("epilogue", after, rest)
        return cls(input, weight, ConvOptions(*options), *both, channels_last)

    def run(self) -> Any:
        """The result, or a tuple of that and its statistics."""
        overloads = torch.ops.faltung.fused_layer
        has_one = self.epilogue.statistics is None
        return (overloads.default if has_one else overloads.statistics)(*self.flat())

    def forward_pass(self) -> FusedPass:
        input, weight = Operand.of(self.input), Operand.of(self.weight)
        beside = self.prologue.beside
        pass_ = Pass.FPROP if self.options.output_padding is None else Pass.DGRAD
        if beside is not None and (pass_, self.options.groups) != (Pass.FPROP, 1):
            raise ArgumentError("a layer with two inputs must have one group and not be transposed")
        channels = input.shape[1] + (0 if beside is None else beside.shape[1])
        whole = weight._replace(shape=(input.shape[0], channels, *input.shape[2:]))
        options = self.options._asdict()
        arguments = Arguments(pass_, len(weight.shape) - 2, algorithm="auto", **options)
        request = arguments.request(whole, weight, None, None)
        channels_last = input.is_channels_last if self.channels_last is None else self.channels_last
        request = request._replace(channels_last=channels_last)
        return FusedPass(request, self.input, self.weight, self.prologue, self.epilogue)

    def problem(self) -> Problem:
        """That of the forward pass, at the sizes that were traced."""
        return with_example_sizes(self.forward_pass().problem())

    @property
    def needs_gradient(self) -> bool:
        return modes.needs_gradient(*self.flat()[0])

    @property
    def microseconds(self) -> float:
        """The estimate, with the backward pass if there will be one."""
        return sum(division.microseconds for division in self._divisions())

    @property
    def runs_our_kernels(self) -> bool:
        return any(division.needs_our_operator for division in self._divisions())

    @property
    def forward_division(self) -> passes.Division:
        return passes.divide(self.problem())

    def _divisions(self) -> list[passes.Division]:
        forward = passes.divide(problem := self.problem())
        if not self.needs_gradient:
            return [forward]
        forms.form_of(self.prologue, inputs := [self.input])
        return [forward, *gradients.divisions(problem, modes.needs_gradient(*inputs))]


_literal = functools.lru_cache(ast.literal_eval)


def _decompose(tensors: list[Tensor], text: str) -> Any:
    with torch_compat.without_autocast():  # The graph has settled the types.
        results = _run(Layer.parse(tensors, text))
    return results[0] if len(results) == 1 else tuple(results)


def _run(layer: Layer) -> list[Tensor]:
    epilogue = layer.epilogue
    if not layer.needs_gradient:
        return layer.forward_pass().run()
    if not layer.runs_our_kernels and forms.is_empty(layer.prologue):
        return layer.forward_pass().in_torch()
    if gradients.is_differentiable(epilogue):
        tensors, text = layer.flat()
        return list(_Differentiable.apply(text, *tensors))
    first = Epilogue(bias=epilogue.bias if epilogue.scale is None else None)
    rest = epilogue._replace(bias=None) if epilogue.scale is None else epilogue
    results = rest.apply(_run(layer._replace(epilogue=first))[0])
    return [results] if epilogue.statistics is None else list(results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        layer = Layer.parse(tensors, text)
        results = (forward := layer.forward_pass()).run()
        is_read = layer.epilogue.activation != IDENTITY or layer.epilogue.statistics is not None
        ctx.save_for_backward(*tensors, *results * is_read)
        ctx.text, ctx.count, ctx.request = text, len(tensors), forward.request
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layer = Layer.parse(saved[: ctx.count], ctx.text)
        needs = Layer.parse(ctx.needs_input_grad[1:], ctx.text)
        forward = FusedPass(ctx.request, layer.input, layer.weight, layer.prologue)
        found: dict[str, Any] = {}
        with torch_compat.without_autocast():
            gradient = gradients.of_sums(layer.epilogue, list(saved[ctx.count :]), of_results)
            gradient = in_format(gradient, ctx.request.channels_last)
            if needs.weight:
                found["weight"] = gradients.of_weight(forward, gradient)
            if needs.input or True in needs.prologue:
                found["input"], inner = gradients.of_input(forward, gradient, needs.prologue.gate)
                found |= inner._asdict()
            if needs.epilogue.bias:
                found["bias"] = gradient.sum((0, *range(2, gradient.dim())))
            if needs.epilogue.residual:
                found["residual"] = gradient.sum_to_size(layer.epilogue.residual.shape)
        fields = (*layer.prologue._asdict().items(), *layer.epilogue._asdict().items())
        names = ["input", "weight", *(name for name, each in fields if isinstance(each, Tensor))]
        return None, *map(found.get, names)


operator.LIBRARY.impl("fused_layer", _decompose, "CompositeImplicitAutograd")
operator.LIBRARY.impl("fused_layer.statistics", _decompose, "CompositeImplicitAutograd")
