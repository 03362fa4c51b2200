"""Networks to freeze, and comparing them with what they were frozen from."""

import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import faltung
from faltung.bench.nets import settle_batch_norms
from faltung.conv import PreparedConv, reference
from faltung.graph.plans.joined import Joined


class Network(nn.Module):
    """`forward(self, *inputs)` as a module, with the given layers as its attributes."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(inputs=4, outputs=4, taps=3, **options):
    return nn.Conv2d(inputs, outputs, taps, **{"padding": taps // 2, **options})


class Autoencoder(nn.Module):
    """With what pipelines use: several methods, a configuration, and a setting."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = conv(), nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU())
        self.config, self.gain = {"shift": 0.5, "sizes": (8, 8)}, 1

    @property
    def dtype(self):
        return self.encoder.weight.dtype

    def set_gain(self, gain):
        self.gain = gain

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z, as_tuple=False):
        image = self.decoder(z) * self.gain + self.config["shift"]
        return (image,) if as_tuple else image

    def forward(self, x):
        return self.decode(self.encode(x))


def u_net(width=24):
    def block(inputs, outputs):
        first = (conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
        return nn.Sequential(*first, conv(outputs, outputs), nn.BatchNorm2d(outputs), nn.SiLU())

    def forward(self, x):
        top = self.down1(x)
        middle = self.down2(F.max_pool2d(top, 2))
        bottom = self.bottom(F.max_pool2d(middle, 2))
        middle = self.up2(torch.cat([middle, self.widen(bottom)], 1))
        wide = F.interpolate(middle, size=top.shape[2:], mode="bilinear")
        return self.head(self.up1(torch.cat([top, wide], 1)) + top)

    return Network(
        forward,
        down1=block(3, width),
        down2=block(width, 2 * width),
        bottom=block(2 * width, 2 * width),
        widen=nn.Sequential(nn.ConvTranspose2d(2 * width, width, 2, 2), nn.BatchNorm2d(width)),
        up2=block(3 * width, width),
        up1=block(2 * width, width),
        head=conv(width, 2, 1),
    )


def counting(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def fused_calls(function, *inputs):
    """How many fused layers run in a second call, which has no checks."""
    function(*inputs)
    with watching(PreparedConv) as alone, watching(Joined) as plans:
        function(*inputs)
    joined = (layer for call in plans.call_args_list for layer in call.args[0].modules())
    return alone.call_count + sum(isinstance(layer, PreparedConv) for layer in joined)


def watching(kind):
    return mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward)


def assert_same(frozen, model, *inputs, limit=1e-5, **named):
    results = frozen(*inputs, **named)
    with torch.no_grad():
        expected = model(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs), **named)
    assert pytree.tree_structure(results) == pytree.tree_structure(expected)
    for result, wanted in zip(*map(pytree.tree_leaves, (results, expected)), strict=True):
        if isinstance(wanted, torch.Tensor):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            assert reference.error(result, wanted.double()) <= limit
        else:
            assert result == wanted


def checked_freeze(model, *shapes, device="cpu", limit=1e-5, **options):
    """Freezes on one set of inputs, and compares on another."""
    model = model.to(device)
    examples, inputs = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(2))
    settle_batch_norms(model, *(example.clone() for example in examples))
    frozen = faltung.freeze(model, *examples, **options)
    assert_same(frozen, model, *inputs, limit=limit)
    return frozen


def steps(frozen):
    """The middle column of the printed table."""
    lines = repr(frozen).splitlines()[1:]
    rows = [line.split("  ") for line in lines if not re.match("  (unchanged|on our .*):", line)]
    return [[cell.strip() for cell in row if cell.strip()][1] for row in rows]
