"""A layer, described in the tests' terms, and checking its passes against the reference."""

import dataclasses
from typing import NamedTuple

import torch

import faltung
from faltung.conv import reference, select
from faltung.conv.problem import Geometry, Pass, Problem
from faltung.fusion import stages
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Epilogue, Prologue, Slope
from faltung.runtime import cache
from faltung.runtime.borders import PADDING_MODES
from faltung.runtime.layout import Operand


class Backend(NamedTuple):
    name: str
    device: str
    dtypes: tuple

    @property
    def gemm_dtypes(self):
        """Triton's interpreter computes bfloat16 wrongly."""
        return self.dtypes[:2] if self.name == "emulated" else self.dtypes


GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BACKENDS = {
    "cpu": Backend("cpu", "cpu", (torch.float32,)),
    "emulated": Backend("emulated", "cpu", GPU_DTYPES),
    "cuda": Backend("cuda", "cuda", GPU_DTYPES),
}
NO_PROLOGUE, NO_EPILOGUE = Prologue(), Epilogue()
LAYOUTS = ("first", "last", "batch last", "sliced", "offset first", "offset last")


def lay_out(tensor, layout):
    """The same values, lying in memory in another way, with NaN in any gaps."""
    if layout == "sliced":
        larger = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
        return larger[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
    innermost = {"last": 1, "offset last": 1, "batch last": 0}.get(layout, -1)
    offset = layout.startswith("offset")
    storage = tensor.new_full((tensor.numel() + 2 * offset,), torch.nan)
    moved = storage[offset : offset + tensor.numel()].view(tensor.movedim(innermost, -1).shape)
    return moved.movedim(-1, innermost).copy_(tensor)


@dataclasses.dataclass
class Layer:
    """A number stands for every axis. `padding` is a number, or a (before, after) for each axis."""

    size: tuple
    taps: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    batch: int = 2
    groups: int = 6
    inputs: int = 1  # in each group
    outputs: int = 1
    border: str = "zeros"
    layout: str = "first"
    dtype: torch.dtype = torch.float32
    bias: bool = False
    residual: str | None = None  # a layout, or "position" for one that broadcasts
    activation: str | None = None
    local: bool = False

    @property
    def geometry(self):
        def per_axis(value):
            return value if isinstance(value, tuple) else (value,) * len(self.size)

        pairs = [p if isinstance(p, tuple) else (p, p) for p in per_axis(self.padding)]
        return Geometry(
            (self.batch, self.groups * self.inputs, *self.size),
            (self.groups * self.outputs, self.inputs, *per_axis(self.taps)),
            per_axis(self.stride),
            per_axis(self.dilation),
            *zip(*pairs, strict=True),
            self.groups,
            {mode: border for border, mode in PADDING_MODES.items()}[self.border],
            self.local,
        )

    @property
    def options(self):
        geometry = self.geometry
        return {
            "stride": geometry.stride,
            "padding": tuple(zip(geometry.before, geometry.after, strict=True)),
            "dilation": geometry.dilation,
            "groups": self.groups,
            "padding_mode": self.border,
        }

    def function(self, pattern="conv{}d"):
        return getattr(faltung, "local_" * self.local + pattern.format(len(self.size)))

    def random(self, shape, device, layout=None):
        values = torch.randn(shape).to(device, self.dtype)
        return values if layout is None else lay_out(values, layout)

    def weight(self, device):
        shape = self.geometry.full_weight_shape
        if not (self.local and self.layout in ("last", "offset last")):
            return self.random(shape, device, self.layout)
        inputs = len(self.size) + 1
        moved = self.random(shape, device).movedim(inputs, -1)
        return lay_out(moved, self.layout.replace("last", "first")).movedim(-1, inputs)

    def tensors(self, device):
        """input, weight, bias and residual."""
        geometry = self.geometry
        output_shape = geometry.output_shape
        bias_layout = "sliced" if self.layout == "sliced" else None
        residual = None
        if self.residual == "position":
            residual = self.random(output_shape[2:], device)
        elif self.residual:
            residual = self.random(output_shape, device, self.residual)
        return (
            self.random(geometry.input_shape, device, self.layout),
            self.weight(device),
            self.random(output_shape[1:2], device, bias_layout) if self.bias else None,
            residual,
        )


def assert_close(result, expected, pass_=Pass.FPROP, algorithm="auto"):
    assert result.shape == expected.shape
    # The limits are for a typical sum. Among a few, each may happen to nearly cancel.
    typical = 4 if expected.numel() < 32 else 0
    limit = reference.error_limit(pass_, result.dtype, cache.allows_tf32(result.dtype), algorithm)
    assert reference.error(result, expected, typical) <= limit, pass_


def check_passes(layer, device, algorithm="depthwise"):
    """The fused forward pass, then both gradients of the plain one, as autograd gets them."""
    geometry = layer.geometry
    input, weight, bias, residual = layer.tensors(device)
    options = {**layer.options, "algorithm": algorithm}
    output = layer.function()(
        input, weight, bias, residual=residual, activation=layer.activation, **options
    )
    activation = Activation.of(layer.activation)
    assert (output.dtype, output.device) == (input.dtype, input.device)
    expected = reference.compute(Pass.FPROP, geometry, input, weight, bias, residual, activation)
    assert_close(output, expected, algorithm=algorithm)

    gradient = layer.random(output.shape, device, layer.layout)
    output = layer.function()(input.requires_grad_(), weight.requires_grad_(), bias, **options)
    results = torch.autograd.grad(output, (input, weight), gradient)
    operands = {Pass.DGRAD: (gradient, weight), Pass.WGRAD: (input, gradient)}
    for result, (pass_, pair) in zip(results, operands.items(), strict=True):
        assert_close(result, reference.compute(pass_, geometry, *pair), pass_, algorithm)


def run_fused(
    algorithm, pass_, layer, source, other, prologue=NO_PROLOGUE, epilogue=NO_EPILOGUE, dtype=None
):
    """The stages hold tensors."""
    tensors = []

    def described(stage):
        if torch.is_tensor(stage):
            tensors.append(stage)
            return Operand.at(stage)
        is_stage = isinstance(stage, Prologue | Slope | Epilogue)
        return stage._make(map(described, stage)) if is_stage else stage

    problem = Problem.of(pass_, layer.geometry, Operand.at(source), Operand.at(other))
    problem = problem._replace(epilogue=described(epilogue), prologue=described(prologue))
    problem = problem.with_layouts(
        problem.source, problem.result._replace(dtype=dtype or other.dtype)
    )
    names = [*stages.operands(problem.epilogue), *stages.operands(problem.prologue, "prologue_")]
    named = dict(zip(names, tensors, strict=True))
    select.select(problem, algorithm)
    return select.build(algorithm, problem)(
        source, other, *map(named.get, list(problem.arguments)[2:])
    )
