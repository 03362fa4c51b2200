"""The norms family: a norm with its activation, beside torch's eager functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32

import faltung
from faltung.bench import layers, machine, timing
from faltung.bench.layer import LAYOUTS
from faltung.bench.local import FORWARD, TRAINING
from faltung.bench.results import Row, Settings, Task, dtype_name
from faltung.conv.reference import error, worst
from faltung.fusion.activations import Activation
from faltung.norm import Kind, Norm, reference
from faltung.runtime.layout import Shape, in_format


class Case(NamedTuple):
    name: str
    kind: str
    shape: Shape
    activation: str | None
    groups: int = 1
    has_residual: bool = False
    dtype: torch.dtype = bfloat16

    @property
    def norm(self) -> Norm:
        return Norm(self.kind, self.groups, activation=Activation.of(self.activation))

    def __str__(self) -> str:
        parts = [f"{self.kind} norm", "residual" * self.has_residual, self.activation]
        return f"{'x'.join(map(str, self.shape))}, {', '.join(filter(None, parts))}"


GPU_CASES = (
    Case("nnunet", Kind.INSTANCE, (2, 32, 128, 128, 128), "leaky_relu"),
    Case("nnunet-deep", Kind.INSTANCE, (2, 256, 16, 16, 16), "leaky_relu"),
    Case("segresnet", Kind.GROUP, (1, 32, 128, 128, 128), "relu", groups=8),
    Case("sd-vae", Kind.GROUP, (1, 128, 1024, 1024), "silu", groups=32),
    Case("resnet-wide", Kind.BATCH, (128, 256, 56, 56), "relu", has_residual=True),
    Case("resnet-deep", Kind.BATCH, (128, 2048, 7, 7), "relu", has_residual=True),
    Case("efficientnet", Kind.BATCH, (256, 240, 28, 28), "silu"),
    Case("batch-alone", Kind.BATCH, (128, 128, 28, 28), None),
    Case("batch-alone-fp32", Kind.BATCH, (128, 64, 56, 56), None, dtype=float32),
    Case("sequence", Kind.GROUP, (16, 96, 32000), "gelu", groups=4),
    Case("odd", Kind.INSTANCE, (7, 21, 301, 257), "silu"),
)
_CPU_CASES = (
    Case("nnunet", Kind.INSTANCE, (1, 32, 64, 64, 64), "silu", dtype=float32),
    Case("sd-vae", Kind.GROUP, (1, 128, 256, 256), "silu", groups=32, dtype=float32),
    Case("resnet-wide", Kind.BATCH, (16, 256, 56, 56), "silu", has_residual=True, dtype=float32),
    Case("batch-alone", Kind.BATCH, (64, 2048, 7, 7), None, dtype=float32),
)


def tasks(settings: Settings) -> list[Task]:
    cases = list(GPU_CASES if settings.device.type == "cuda" else _CPU_CASES)
    if settings.quick:
        cases = [
            c._replace(shape=(*c.shape[:2], *(n // 4 + 1 for n in c.shape[2:]))) for c in cases
        ]
    return [Task(case.name, functools.partial(measure, case, settings)) for case in cases]


def measure(case: Case, settings: Settings) -> list[Row]:
    grad_output, *tensors = draw(case, settings.device)
    expected = reference.compute(case.norm, grad_output, *tensors)
    # Statistics come before the first result, so a map that no cache holds is read twice.
    passes = {FORWARD: 3 + case.has_residual, TRAINING: 8 + 3 * case.has_residual}
    rows = []
    for layout, channels_last in LAYOUTS.items():
        given = [t if t is None or t.dim() == 1 else in_format(t, channels_last) for t in tensors]
        gradient = in_format(grad_output, channels_last)
        ours, peer = (steps(case, library, gradient, *given) for library in (faltung, F))
        for step, count in passes.items():
            errors = [error(result, expected[name]) for name, result in ours[step]().items()]
            is_right = worst(errors) <= reference.ERROR_LIMITS[case.dtype]
            time, peer_time = timing.queued_times([ours[step], peer[step]], settings)
            floor = machine.floor_time(count * gradient.nbytes, 0, case.dtype, settings)
            labels = (case.name, str(case), dtype_name(case.dtype), layout, step, "norm")
            rows.append(Row(*labels, time if is_right else None, peer_time, floor, worst(errors)))
    return rows + layers.best_of_both(rows)


def draw(case: Case, device: torch.device) -> list[Any]:
    """The output's gradient, and then the tensors of `norm.fused`."""
    maps = [torch.randn(case.shape, dtype=case.dtype, device=device) for _ in range(3)]
    # Torch's batch norm is fastest with float32 parameters, which its group norm refuses.
    dtype = case.dtype if case.kind == Kind.GROUP else float32
    weight, bias = (torch.rand(case.shape[1], dtype=dtype, device=device) + 0.5 for _ in range(2))
    return [*maps[:2], weight, bias, None, None, maps[2] if case.has_residual else None]


def steps(
    case: Case, library: Any, grad_output: Tensor, *tensors: Any
) -> dict[str, Callable[[], dict[str, Tensor]]]:
    """With the public functions of `library`, which is faltung or torch.nn.functional."""
    function, activation = getattr(library, f"{case.kind}_norm"), case.norm.activation

    def run(input: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> Tensor:
        *running, residual = others
        is_group = case.kind == Kind.GROUP
        given = (case.groups, weight, bias) if is_group else (*running, weight, bias, True)
        if library is faltung:
            return function(input, *given, residual=residual, activation=case.activation)
        z = function(input, *given)
        return activation.apply(z if residual is None else z.add_(residual), inplace=True)

    return {
        FORWARD: lambda: {"output": run(*tensors)},
        TRAINING: lambda: reference.outcome(run, grad_output, *tensors),
    }
