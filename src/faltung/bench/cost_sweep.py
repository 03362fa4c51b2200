"""Every algorithm on many layers: the times to which `benchmarks/costs.py` fits the estimates."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from faltung.bench import dense, layers, machine, timing
from faltung.bench.layer import LAYOUTS, Layer
from faltung.bench.results import Row, Settings, Task
from faltung.conv import select
from faltung.conv.problem import Mode, Pass, Problem
from faltung.errors import needing_extra
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.layout import in_format

FROZEN = "frozen"  # in place of a pass
# Against torch's result, which is rounded too. A wrong kernel is off by about 1.
_ERROR_LIMIT = 2e-2
_MODELS = (
    "resnet50",
    "resnext50_32x4d",
    "regnety_016",
    "efficientnet_b0",
    "convnext_tiny",
    "vgg11",
    "inception_v3",
)
_BATCH = 64
# What image classifiers lack: one and three axes, dilation, odd sizes, few outputs, one sample.
_OTHERS = (
    Layer("mnist-1", (512, 1, 28, 28), 5, outputs=32),
    Layer("mnist-2", (512, 32, 14, 14), 5, outputs=64),
    Layer("cifar-in", (512, 3, 32, 32), 3, outputs=16),
    Layer("cifar-16", (512, 16, 32, 32), 3, outputs=16),
    Layer("atari-1", (512, 4, 84, 84), 8, 4, outputs=32, padding=0),
    Layer("vit-patches", (64, 3, 224, 224), 16, 16, outputs=768, padding=0),
    Layer("dcgan-out", (128, 3, 64, 64), 4, 2, outputs=64, padding=1),
    Layer("dcgan-128", (128, 128, 16, 16), 4, 2, outputs=256, padding=1),
    Layer("srcnn-in", (1, 3, 720, 1280), 9, outputs=64),
    Layer("to-rgb", (4, 64, 256, 256), 3, outputs=3),
    Layer("flow-8", (8, 8, 256, 256), 3, outputs=8),
    Layer("hyperspectral", (16, 13, 121, 127), 5, outputs=50),
    Layer("odd-wide", (33, 100, 45, 39), 3, outputs=70),
    Layer("hrnet-18", (64, 18, 56, 56), 3, outputs=18),
    Layer("aspp", (8, 256, 65, 65), 3, dilation=12, outputs=256),
    Layer("densenet-growth", (64, 128, 28, 28), 3, outputs=32),
    Layer("shufflenet-1x1", (128, 240, 28, 28), 1, outputs=240, groups=3),
    Layer("pairs", (64, 128, 56, 56), 3, outputs=128, groups=64),
    Layer("regnet-112", (64, 448, 28, 28), 3, outputs=448, groups=4),
    Layer("one-image-64", (1, 64, 256, 256), 3, outputs=64),
    Layer("one-image-512", (1, 512, 14, 14), 3, outputs=512),
    Layer("wav2vec-in", (16, 1, 160000), 10, 5, outputs=512, padding=0),
    Layer("wav2vec-position", (16, 768, 500), 128, outputs=768, groups=16),
    Layer("whisper-in", (16, 80, 3000), 3, outputs=512),
    Layer("hifigan-32", (16, 32, 32768), 7, dilation=3, outputs=32),
    Layer("ecg", (256, 12, 5000), 15, 2, outputs=64),
    Layer("i3d-stem", (8, 3, 16, 112, 112), 7, 2, outputs=64),
    Layer("r3d-64", (8, 64, 8, 56, 56), 3, outputs=64),
    Layer("r2plus1d-time", (8, 144, 8, 56, 56), (3, 1, 1), outputs=64),
    Layer("brats-in", (2, 4, 96, 96, 96), 3, outputs=32),
    Layer("vnet-16", (2, 16, 64, 64, 64), 5, outputs=16),
    Layer("unet3d-down", (2, 32, 64, 64, 64), 3, 2, outputs=64),
    Layer("unet3d-up", (2, 32, 64, 64, 64), 2, 2, outputs=64, padding=0),
    Layer("unet3d-320", (2, 320, 8, 8, 8), 3, outputs=320),
)
# Torch runs most of these without oneDNN on a CPU, and Winograd's filters outweigh some inputs.
_LONE_VOLUMES = [
    Layer(f"volume-{inputs}-{outputs}", (1, inputs, *size), 3, outputs=outputs)
    for inputs, outputs, size in (
        *((4, 16, (40, 40, 40)), (12, 12, (32, 32, 64)), (24, 48, (20, 20, 20))),
        *((64, 64, (12, 12, 12)), (160, 160, (4, 14, 14)), (256, 320, (4, 4, 4))),
        *((320, 320, (2, 8, 8)), (512, 256, (1, 12, 12))),
    )
]
# Depthwise layers on both sides of where transforms begin to pay. A CPU gets an eighth of each.
_LONG_FILTERS = (
    Layer("line-63", (32, 256, 1000), 63),
    Layer("line-255", (8, 256, 4096), 255),
    Layer("line-511", (64, 64, 2000), 511),
    Layer("line-1023", (1, 512, 16000), 1023),
    Layer("line-2047", (8, 96, 2048), 2047),
    Layer("line-6001", (2, 64, 6000), 6001),
    Layer("few-lines", (1, 8, 3000), 401),
    Layer("image-17", (16, 64, 56, 56), 17),
    Layer("image-31", (2, 32, 256, 256), 31),
    Layer("image-51", (16, 96, 56, 56), 51),
    Layer("image-75", (1, 8, 500, 500), 75),
    Layer("volume-9", (2, 16, 48, 48, 48), 9),
    Layer("volume-15", (1, 8, 64, 64, 64), 15),
)


def tasks(family: str, settings: Settings) -> list[Task]:
    is_gpu = settings.device.type == "cuda"
    if family == "winograd":
        chosen = _three_by_threes(16) if is_gpu else [*_three_by_threes(1), *_LONE_VOLUMES]
    elif family == "fft":
        halves = [layer._replace(dtype=torch.bfloat16) for layer in _LONG_FILTERS]
        chosen = [*_LONG_FILTERS, *halves] if is_gpu else [*map(Layer.shrunk, _LONG_FILTERS)]
    else:
        found = itertools.chain(
            _OTHERS, *(layers_of(name, _BATCH if is_gpu else 2) for name in _MODELS)
        )
        distinct = {layer._replace(name=""): layer for layer in reversed(list(found))}.values()
        chosen = [each for each in distinct if (each.outputs is None) == (family == "depthwise")]
        chosen = [variant for each in chosen for variant in variants(each)] if is_gpu else chosen
    return layers.tasks(measure, chosen, settings)


def variants(layer: Layer) -> list[Layer]:
    """In each precision, and in bfloat16 with a bias, which torch adds separately."""
    biased = layer._replace(name=f"{layer.name}-bias", dtype=torch.bfloat16, has_bias=True)
    return [*dense.in_each_precision(layer), biased]


def measure(layer: Layer, settings: Settings, only: Any = None) -> list[Row]:
    """A row for each layout, pass and algorithm of ours, or `only` for some (layout, pass)."""
    tensors, rows = layer.tensors(settings.device), []
    bias = tensors[1].new_empty(len(tensors[1])).normal_() if layer.has_bias else None
    for layout, problem in layer.problems(settings.device):
        names = [name for name in select.select(problem).estimates if name != "torch"]
        if not names or (only is not None and (layout, problem.pass_) not in only):
            continue
        given = [in_format(tensor, LAYOUTS[layout]) for tensor in tensors]
        named = (layer._replace(algorithm=name) for name in names)
        contests = [layers.contest(problem.pass_, each, bias, *given) for each in named]
        ours, (peer, *_) = zip(*contests, strict=True)
        with machine.peer_at_its_best(layer.allows_tf32):
            expected = peer()
            if problem.pass_ != Pass.FPROP:
                expected = expected[problem.pass_ == Pass.WGRAD]
            size = expected.float().norm()
            errors = [float((call() - expected).float().norm() / size) for call in ours]
            peer_time, *times = timing.device_times([peer, *ours], settings._replace(quick=True))
        labels = (layer.name, str(layer), layer.type_name, layout, problem.pass_)
        for name, time, error in zip(names, times, errors, strict=True):
            rows.append(Row(*labels, name, time if error <= _ERROR_LIMIT else None, peer_time))
        if settings.device.type == "cpu" and problem.pass_ == Pass.FPROP and LAYOUTS[layout]:
            rows += _frozen(labels[:-1], problem, names, [*given[:2], bias, None], settings)
    return rows


def _frozen(
    labels: tuple[str, str, str, str],
    problem: Problem,
    names: list[str],
    tensors: list[Any],
    settings: Settings,
) -> list[Row]:
    """With weights that are packed ahead, by torch too. The eager rows have checked the kernels."""
    problem = problem._replace(mode=Mode.FROZEN)
    runs = (select.build(name, problem, DerivedWeights()) for name in ("torch", *names))
    calls = [functools.partial(run, *tensors) for run in runs]
    peer_time, *times = timing.device_times(calls, settings._replace(quick=True))
    return [
        Row(*labels, FROZEN, name, time, peer_time) for name, time in zip(names, times, strict=True)
    ]


def _three_by_threes(scale: int) -> list[Layer]:
    channels = ((16, 16), (32, 32), (32, 128), (128, 32), (72, 72), (256, 256))
    sizes = [(1, 14), (1, 56), (16, 7), (16, 14), (32, 5), (4, 56)]
    sizes = [(batch * scale, side) for batch, side in sizes]
    return [
        Layer(f"{n}x{side}-{inputs}-{outputs}", (n, inputs, side, side), 3, outputs=outputs)
        for (inputs, outputs), (n, side) in itertools.product(channels, sizes)
    ]


def layers_of(name: str, batch: int) -> list[Layer]:
    """A timm model's convolutions."""
    with needing_extra("bench"):
        import timm

    found = []

    def record(path: str, conv: Any, inputs: tuple[Tensor, ...]) -> None:
        sizes = (conv.kernel_size, conv.stride, conv.dilation, conv.padding)
        taps, stride, dilation, padding = (
            size[0] if len(set(size)) == 1 else size for size in sizes
        )
        layer = Layer(f"{name}.{path}", tuple(inputs[0].shape), taps, stride, dilation)
        if not conv.groups == conv.in_channels == conv.out_channels:
            layer = layer._replace(outputs=conv.out_channels, groups=conv.groups)
        is_half = layer.geometry.before == conv.padding
        found.append(layer if is_half else layer._replace(padding=padding))

    model: Any = timm.create_model(name).eval().to("meta")  # RegNet's constructor needs data.
    with torch.device("meta"):
        for path, module in model.named_modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_pre_hook(functools.partial(record, path))
        model(torch.empty(batch, *model.default_cfg["input_size"]))
    return found
