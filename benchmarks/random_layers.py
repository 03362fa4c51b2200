"""Record a sweep of random layers, to fit the estimates to or to judge them by.

    python benchmarks/random_layers.py DEVICE SEED COUNT RESULTS.json [depthwise | narrow]

Half of the layers are those of published networks, at any batch size. The others are drawn from
the sizes that such networks use. An even seed takes other networks than an odd one. With
`depthwise`, all are drawn, and have one input channel in each group. With `narrow`, they have few
channels, mostly on large feature maps.
"""

import functools
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from faltung.bench import cost_sweep, machine, results
from faltung.bench.layer import Layer
from faltung.conv import select
from faltung.conv.problem import Pass

_NETWORKS = (
    "resnet50 resnext50_32x4d regnety_016 efficientnet_b0 convnext_tiny vgg11 inception_v3 "
    "mobilenetv3_large_100",
    "densenet121 resnet26d regnetx_032 mixnet_m hrnet_w18_small repvgg_a2 legacy_xception "
    "ghostnet_100",
)
_CHANNELS = (1, 2, 3, 4, 8, 12, 16, 20, 24, 32, 32, 40, 48, 64, 64, 80, 96, 128, 128, 192, 256)
_CHANNELS += (384, 512)
_BATCHES = {"cuda": (1, 2, 4, 8, 16, 32, 64, 128), "cpu": (1, 1, 1, 2, 4, 8, 16, 32)}
# Multiply-adds, and elements of input and output. Smaller layers take as long as any launch.
_LIMITS = {"cuda": (2e6, 2e11, 4e8), "cpu": (2e5, 2e9, 1e7)}


def draws(device: str, seed: int, kind: str = "") -> Iterator[tuple[Layer, str, Pass]]:
    """Endlessly: a pass in a layout, for which there is a choice."""
    draw = random.Random(seed)
    published = functools.cache(
        lambda name: list(
            {each._replace(name=""): each for each in cost_sweep.layers_of(name, 1)}.values()
        )
    )
    least, most, elements = _LIMITS[device]
    while True:
        if kind:
            layer = {"depthwise": _depthwise, "narrow": _narrow}[kind](draw)
        elif draw.random() < 0.5:
            layer = draw.choice(published(draw.choice(_NETWORKS[seed % 2].split())))
        else:
            layer = _made_up(draw)
        layer = layer._replace(input_shape=(draw.choice(_BATCHES[device]), *layer.input_shape[1:]))
        layer = draw.choice(cost_sweep.variants(layer)) if device == "cuda" else layer
        geometry = layer.geometry
        size = math.prod(geometry.input_shape) + math.prod(geometry.output_shape)
        if (
            min(geometry.output_shape) > 0
            and least <= geometry.multiply_adds <= most
            and size <= elements
        ):
            problems = list(layer.problems("meta" if device == "cuda" else device))
            if device == "cpu":  # Channels-last fprop is what frozen networks run.
                problems += [each for each in problems[3:] if each[1].pass_ == Pass.FPROP] * 3
            layout, problem = draw.choice(problems)
            if select.select(problem).estimates:
                yield layer, layout, problem.pass_


def _depthwise(draw: random.Random) -> Layer:
    layer = _made_up(draw)._replace(outputs=None, groups=1)
    _, channels, *size = layer.input_shape
    taps = draw.choice(
        {1: (3, 4, 7, 15, 31), 2: (3, 3, 3, 5, 5, 7, 7, 11, 21), 3: (3, 3, 5, 7)}[len(size)]
    )
    if channels == 1:
        return layer._replace(taps=min(taps, 7), outputs=draw.choice((1, 8, 32, 64)))
    if layer.dilation > 1 and taps <= 5:
        layer = layer._replace(dilation=draw.choice((2, 2, 4, 6, 12)))
    channels *= draw.choice((1, 3)) * (4 if len(size) == 1 else 1)
    return layer._replace(
        input_shape=(1, channels, *size), taps=taps, multiplier=draw.choice((1,) * 8 + (2, 4))
    )


def _narrow(draw: random.Random) -> Layer:
    dims = draw.choice((1, 2, 2, 3, 3))
    side = round(2 ** draw.uniform(*{1: (10, 17), 2: (4.5, 10), 3: (4, 7.2)}[dims]))
    side = side if draw.random() < 0.25 else side // 8 * 8
    taps = draw.choice({1: (3, 7, 11), 2: (1, 3, 3, 3, 3, 5), 3: (1, 3, 3, 3, 3)}[dims])
    stride = 2 if taps > 1 and draw.random() < 0.15 else 1
    dilation = draw.choice((1, 3, 5)) if dims == stride == 1 else 1
    inputs = draw.choice((1, 3, 8, 16, 16, 24, 32, 32, 32, 48, 64, 64, 64, 96, 128, 128, 192, 256))
    outputs = draw.choice((inputs,) * 4 + (4, 16, 32, 32, 64, 64, 128, 256)) if inputs > 3 else 32
    return Layer("random", (1, inputs, *[side] * dims), taps, stride, dilation, outputs=outputs)


def _made_up(draw: random.Random) -> Layer:
    dims = draw.choice((1, 2, 2, 2, 2, 3))
    side = round(2 ** draw.uniform(*{1: (6, 14), 2: (2.5, 8.5), 3: (2.5, 6.5)}[dims]))
    taps = draw.choice(
        {1: (1, 3, 4, 7, 11, 31), 2: (1, 2, 3, 3, 3, 3, 4, 5, 7), 3: (1, 2, 3, 3, 3, 5)}[dims]
    )
    stride, dilation = draw.choice(((1, 1),) * 6 + ((2, 1), (2, 1), (1, 2))) if taps > 1 else (1, 1)
    inputs, groups = draw.choice(_CHANNELS), draw.choice((1,) * 7 + (4, 16, 0))
    outputs = inputs if draw.random() < 0.5 else draw.choice(_CHANNELS[2:])
    if groups > 1:
        inputs, outputs = (groups * min(channels, 64) for channels in (inputs, outputs))
    layer = Layer("random", (1, inputs, *[side] * dims), taps, stride, dilation)
    return layer._replace(outputs=outputs, groups=groups) if groups else layer


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    device, seed, count, path, *kind = sys.argv[1:]
    settings, rows = results.Settings(torch.device(device)), []
    for _, (layer, *only) in zip(range(int(count)), draws(device, int(seed), *kind), strict=False):
        rows += cost_sweep.measure(layer, settings, [tuple(only)])
    described = {"device": machine.device_name(settings.device), **machine.versions()}
    results.save(Path(path), described, settings, rows)
