"""The FFT family: long convolutions beside `torch.fft`, and on a CPU `signal` beside SciPy."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, bfloat16

import faltung
from faltung import signal
from faltung.bench import timing
from faltung.bench.layer import Layer
from faltung.bench.layers import ALL_PASSES
from faltung.bench.layers import tasks as layer_tasks
from faltung.bench.results import Row, Settings, Task
from faltung.conv import reference
from faltung.conv.problem import Pass
from faltung.errors import needing_extra
from faltung.runtime.layout import Shape
from faltung.spectral.overlap_save import fast_length

_GPU_LAYERS = (
    Layer("hyena-8192", (2, 768, 8192), 8192, dtype=bfloat16),
    Layer("hyena-8192-fp32", (2, 768, 8192), 8192),
    Layer("hyena-2048", (16, 768, 2048), 2048, dtype=bfloat16),
    Layer("odd-long", (3, 250, 30011), 5003, dtype=bfloat16),
)
_CPU_LAYERS = (Layer("hyena-2048", (8, 128, 2048), 2048),)
_ARRAYS = {
    "fftconvolve-63x63": ((4096, 4096), 63),
    "fftconvolve-volume-15": ((64, 256, 256), 15),
    "fftconvolve-volume-31": ((128, 256, 256), 31),
}
_ERROR_LIMIT = 4e-6  # both sides' errors together
_QUICK_SHARE = 2  # of each axis


def tasks(settings: Settings) -> list[Task]:
    if settings.device.type == "cuda":
        return layer_tasks(_measure_layer, _GPU_LAYERS, settings)
    arrays = (
        Task(name, functools.partial(_measure_arrays, name, *sizes, settings))
        for name, sizes in _ARRAYS.items()
    )
    return [*layer_tasks(_measure_layer, _CPU_LAYERS, settings), *arrays]


def _causal(input: Tensor, weight: Tensor) -> Tensor:
    padding = [(weight.shape[-1] - 1, 0)]
    return faltung.conv1d(input, weight, padding=padding, groups=len(weight))


def _causal_by_torch(input: Tensor, weight: Tensor) -> Tensor:
    """As long-convolution models write it."""
    length, real = input.shape[-1], torch.promote_types(input.dtype, torch.float32)
    size = fast_length(length + weight.shape[-1] - 1)
    spectra = [torch.fft.rfft(each.to(real), size) for each in (input, weight[:, 0])]
    return torch.fft.irfft(spectra[0] * spectra[1], size)[..., :length].to(input.dtype)


def _measure_layer(layer: Layer, settings: Settings) -> list[Row]:
    """The peer's filter is reversed ahead, since it convolves where `conv1d` correlates."""
    input, weight, _ = layer.tensors(settings.device)
    gradient = torch.randn_like(input)

    def step(function: Any, input: Tensor, weight: Tensor) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in (input, weight)]
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient.to(output.dtype))]

    sides = ((_causal, input, weight), (_causal_by_torch, input, weight.flip(-1)))
    *expected, of_weight = step(_causal_by_torch, input.double(), weight.flip(-1).double())
    errors = map(reference.error, step(*sides[0]), (*expected, of_weight.flip(-1)))
    error, rows = reference.worst(errors), []
    is_right = error <= reference.error_limit(Pass.FPROP, layer.dtype)
    options = {"padding": [(weight.shape[-1] - 1, 0)], "groups": len(weight)}
    algorithm = faltung.explain(faltung.conv1d, input, weight, **options)["forward"].algorithm
    for name, calls in (
        (Pass.FPROP, [functools.partial(side[0], *side[1:]) for side in sides]),
        (ALL_PASSES, [functools.partial(step, *side) for side in sides]),
    ):
        time, peer_time = timing.queued_times(calls, settings)
        labels = (
            layer.name,
            f"{layer}, causal",
            layer.type_name,
            "channels first",
            name,
            algorithm,
        )
        rows.append(
            Row(*labels, time if is_right else None, peer_time, None, error, peer="torch.fft")
        )
    return rows


def _measure_arrays(name: str, shape: Shape, taps: int, settings: Settings) -> list[Row]:
    with needing_extra("bench"):
        import scipy.fft
        import scipy.signal

    shape, random = (
        tuple(n // _QUICK_SHARE**settings.quick for n in shape),
        np.random.default_rng(0),
    )
    given = random.random(shape, np.float32), random.random([taps] * len(shape), np.float32), "same"
    calls = [functools.partial(each.fftconvolve, *given) for each in (signal, scipy.signal)]
    with scipy.fft.set_workers(torch.get_num_threads()):
        error = reference.error(torch.from_numpy(calls[0]()), torch.from_numpy(calls[1]()).double())
        time, peer_time = timing.wall_times(calls, settings)
    labels = (name, f"{'x'.join(map(str, shape))}, filter {taps}", "float32", "same", "call", "fft")
    return [
        Row(*labels, time if error <= _ERROR_LIMIT else None, peer_time, None, error, peer="SciPy")
    ]
