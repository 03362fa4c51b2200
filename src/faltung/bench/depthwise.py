"""The depthwise family: layers of published networks, and the cost of the call itself."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import bfloat16, float16, float32

import faltung
from faltung.bench import layers, timing
from faltung.bench.layer import Layer
from faltung.bench.results import Row, Settings, Task
from faltung.runtime import stopwatch

_GPU_LAYERS = (
    Layer("mobilenet-dw3", (128, 144, 56, 56), 3, dtype=bfloat16),
    Layer("effnet-dw5s2", (128, 144, 56, 56), 5, stride=2, dtype=bfloat16),
    Layer("convnext-dw7", (128, 96, 56, 56), 7, dtype=bfloat16),
    Layer("convnext-dw7-14", (128, 384, 14, 14), 7, dtype=bfloat16),
    Layer("unireplk-dw13", (64, 256, 28, 28), 13, dtype=bfloat16),
    Layer("replk-dw31", (64, 128, 56, 56), 31, dtype=bfloat16),
    Layer("x3d-dw3", (16, 108, 16, 28, 28), 3, dtype=bfloat16),
    Layer("mednext-dw3", (2, 32, 128, 128, 128), 3, dtype=bfloat16),
    Layer("mednext-dw5", (2, 32, 128, 128, 128), 5, dtype=bfloat16),
    Layer("uxnet-dw7", (2, 48, 48, 48, 48), 7, dtype=bfloat16),
    Layer("convnext-dw7-fp32", (128, 96, 56, 56), 7, dtype=float32),
    Layer("replk-dw31-fp32", (64, 128, 56, 56), 31, dtype=float32),
    # Their neighbours: other batches, odd sizes and odd channel counts.
    Layer("odd-dw3", (100, 150, 57, 55), 3, dtype=bfloat16),
    Layer("odd-dw5s2", (100, 136, 59, 61), 5, stride=2, dtype=bfloat16),
    Layer("odd-dw7", (96, 99, 61, 53), 7, dtype=bfloat16),
    Layer("odd-dw13", (48, 200, 33, 27), 13, dtype=bfloat16),
    Layer("odd-dw27", (40, 100, 63, 49), 27, dtype=bfloat16),
    Layer("odd-dw3-3d", (3, 27, 75, 90, 101), 3, dtype=bfloat16),
    Layer("odd-dw5-3d", (1, 40, 81, 96, 90), 5, dtype=bfloat16),
    Layer("small-map-dw3", (128, 960, 7, 7), 3, dtype=bfloat16),
    Layer("small-map-dw7", (128, 768, 7, 7), 7, dtype=bfloat16),
    Layer("one-image-dw7", (1, 96, 56, 56), 7, dtype=bfloat16),
    Layer("wide-map-dw31", (2, 64, 512, 512), 31, dtype=bfloat16),
    Layer("mobilenet-dw3s2", (128, 96, 112, 112), 3, stride=2, dtype=float16),
    Layer("deeplab-dw3", (16, 2048, 33, 33), 3, dilation=12, dtype=bfloat16),
    Layer("multiplier-dw3", (64, 64, 56, 56), 3, multiplier=2, dtype=bfloat16),
    Layer("mamba-dw4", (8, 4096, 2048), 4, dtype=bfloat16),
    Layer("conformer-dw31", (64, 512, 500), 31, dtype=bfloat16),
)
_CPU_LAYERS = (
    Layer("convnext-dw7", (8, 96, 56, 56), 7),
    Layer("replk-dw31", (8, 96, 56, 56), 31),
    Layer("mednext-dw5", (1, 32, 64, 64, 64), 5),
    Layer("mobilenet-dw3", (8, 144, 56, 56), 3),
    Layer("effnet-dw5s2", (8, 144, 56, 56), 5, stride=2),
    Layer("convnext-dw7-14", (8, 384, 14, 14), 7),
    Layer("odd-dw13", (3, 75, 33, 27), 13),
    Layer("conformer-dw31", (8, 256, 500), 31),
)
HOST_TIME = "host-time"


def tasks(settings: Settings) -> list[Task]:
    if settings.device.type != "cuda":
        host = Task(HOST_TIME, functools.partial(_measure_passing_on, settings))
        return [*layers.tasks(layers.measure, _CPU_LAYERS, settings), host]
    host = Task(HOST_TIME, functools.partial(_measure_host, settings))
    return [*layers.tasks(layers.measure, _GPU_LAYERS, settings), host]


def _measure_host(settings: Settings) -> list[Row]:
    """A layer so small that the GPU waits for Python."""
    layer = Layer(HOST_TIME, (1, 32, 8, 8), 7, dtype=bfloat16)
    rows = []
    for step, training in (("call, inference", False), ("call, training", True)):
        input, weight, _ = (t.requires_grad_(training) for t in layer.tensors(settings.device))
        arguments = (input, weight, None, 1, 3, 1, 32)
        ours = functools.partial(faltung.conv2d, algorithm=(algorithm := "depthwise"))
        calls = [functools.partial(conv, *arguments) for conv in (ours, F.conv2d)]
        time, peer_time = timing.host_times(calls, settings)
        labels = (HOST_TIME, str(layer), "bfloat16", "channels first", step, algorithm)
        rows.append(Row(*labels, time, peer_time))
    return rows


def _measure_passing_on(settings: Settings) -> list[Row]:
    """A layer so small that `enable` leaves it to torch."""
    layer = Layer(HOST_TIME, (1, 4, 3, 3), 1, outputs=4)
    call = functools.partial(F.conv2d, *layer.tensors(settings.device)[:2])

    def under(switch: Any) -> float:
        with switch():
            return timing.host_times([call], settings._replace(quick=True))[0]

    sides = [functools.partial(under, switch) for switch in (faltung.enable, faltung.disable)]
    labels = (HOST_TIME, str(layer), "float32", "channels first", "call under enable", "torch")
    time, peer_time = stopwatch.medians(sides, 0 if settings.quick else 3)
    return [Row(*labels, time, peer_time)]
