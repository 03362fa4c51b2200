"""The dense family: layers with many channels in a group, from published networks."""

import functools

import torch
from torch import bfloat16, float32

from faltung.bench import fused, layers
from faltung.bench.layer import Layer
from faltung.bench.results import Settings, Task
from faltung.fusion.activations import Activation
from faltung.runtime import machines

_FEW_CHANNELS = (
    Layer("resnet-stem", (128, 3, 224, 224), 7, 2, outputs=64),
    Layer("alexnet-1", (128, 3, 227, 227), 11, 4, outputs=96, padding=0),
    Layer("unet3d-in", (2, 1, 128, 128, 128), 3, outputs=32),
)
_GROUPED = (
    Layer("alexnet-2", (128, 96, 27, 27), 5, outputs=256, groups=2),
    Layer("resnext-56", (128, 128, 56, 56), 3, outputs=128, groups=32),
    Layer("regnet-28", (128, 120, 28, 28), 3, outputs=120, groups=5),
)
_VOLUMES = (
    Layer("shapenets-1", (32, 1, 30, 30, 30), 6, 2, outputs=48, padding=0),
    Layer("shapenets-2", (32, 48, 13, 13, 13), 5, 2, outputs=160, padding=0),
    Layer("shapenets-3", (32, 160, 5, 5, 5), 4, outputs=512, padding=0),
    Layer("unet3d-32", (2, 32, 128, 128, 128), 3, outputs=32),
    Layer("unet3d-128", (2, 128, 32, 32, 32), 3, outputs=128),
)
WIDE = (
    Layer("resnet-56", (128, 64, 56, 56), 3, outputs=64),
    Layer("resnet-28", (128, 128, 28, 28), 3, outputs=128),
    Layer("resnet-14", (128, 256, 14, 14), 3, outputs=256),
    Layer("resnet-7", (128, 512, 7, 7), 3, outputs=512),
    Layer("vae-128", (4, 512, 128, 128), 3, outputs=512),
)
# Few channels on large feature maps. A sequence is one row, as which cuDNN takes it channels last.
NARROW = (
    Layer("unet3d-16", (2, 16, 128, 128, 128), 3, outputs=16),
    Layer("unet3d-64-32", (2, 64, 128, 128, 128), 3, outputs=32),
    Layer("unet3d-64", (2, 64, 64, 64, 64), 3, outputs=64),
    Layer("unet3d-48", (2, 48, 96, 128, 160), 3, outputs=48),
    Layer("unet3d-48-ragged", (2, 48, 93, 141, 150), 3, outputs=48),
    Layer("unet3d-down", (2, 32, 128, 128, 128), 3, 2, outputs=64),
    Layer("wan-96", (1, 96, 4, 480, 832), 3, outputs=96),
    Layer("unet2d-32", (16, 32, 512, 512), 3, outputs=32),
    Layer("esrgan-96-32", (16, 96, 256, 256), 3, outputs=32),
    Layer("unet2d-64", (16, 64, 256, 256), 3, outputs=64),
    Layer("vocoder-32", (8, 32, 1, 204_800), (1, 11), dilation=(1, 5), outputs=32),
    Layer("vocoder-64", (8, 64, 1, 102_400), (1, 7), dilation=(1, 3), outputs=64),
    Layer("vae-128-wide", (1, 128, 1024, 1024), 3, outputs=128),
)
# Those that are also measured as fused layers, each with the activation of its network.
_FUSED = {"unet3d-32": "leaky_relu", "unet2d-32": "leaky_relu", "vae-128-wide": "silu"}
LAYERS = (*_FEW_CHANNELS, *_GROUPED, *_VOLUMES)


def in_each_precision(layer: Layer) -> list[Layer]:
    precisions: dict[str, torch.dtype] = {"": bfloat16, "-fp32": float32, "-tf32": float32}
    return [
        layer._replace(name=layer.name + suffix, dtype=dtype, allows_tf32=suffix == "-tf32")
        for suffix, dtype in precisions.items()
    ]


def tasks(settings: Settings, algorithm: str = "auto") -> list[Task]:
    """None on a CPU, where torch runs all of these."""
    if settings.device.type != "cuda":
        return []
    chosen = [each for layer in LAYERS for each in in_each_precision(layer)]
    wide = [layer._replace(dtype=bfloat16) for layer in WIDE]
    chosen += [layer._replace(dtype=bfloat16) for layer in NARROW]
    chosen = [layer._replace(algorithm=algorithm) for layer in chosen + wide]
    chosen += [each._replace(name=f"{each.name}-own", algorithm="implicit_gemm") for each in wide]
    found = layers.tasks(layers.measure, chosen, settings)
    is_hopper = machines.describe(settings.device)[0] == machines.HOPPER.architecture
    for layer in chosen:
        if is_hopper and (activation := _FUSED.get(layer.name)):
            layer = layer._replace(name=f"{layer.name}-fused", algorithm="direct")
            measure = functools.partial(fused.measure, Activation.of(activation))
            found += layers.tasks(measure, [layer], settings)
    return found
