"""Bi-Real ResNet-18 (Liu et al., 2018), with parameters under which both sides round alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from faltung.binary.nn import BinaryConv2d


class _Simulated(nn.Conv2d):
    """For a weight that is ±1 already. Torch's compiler can fuse this sign, and not faltung's."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(torch.where(input >= 0, 1, -1).to(input.dtype))


class _Block(nn.Module):
    def __init__(self, kind: Callable[..., nn.Conv2d], inputs: int, outputs: int) -> None:
        super().__init__()
        layer = kind(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.body, self.shortcut = nn.Sequential(layer, _norm(outputs)), nn.Sequential()
        if outputs > inputs:
            widen = nn.Conv2d(inputs, outputs, 1, bias=False)
            self.shortcut.extend([nn.AvgPool2d(2), widen, _norm(outputs)])

    def forward(self, input: Tensor) -> Any:
        return self.body(input) + self.shortcut(input)


def _norm(channels: int) -> nn.BatchNorm2d:
    """Its variance and epsilon add up to 1."""
    norm = nn.BatchNorm2d(channels, eps=0.25)
    norm.running_var = torch.full((channels,), 0.75)
    norm.weight.data.normal_().sign_()
    norm.bias.data.random_(-8, 9)
    return norm


def _build(kind: Callable[..., nn.Conv2d]) -> nn.Module:
    widths = [64] + [width for width in (64, 128, 256, 512) for _ in range(4)]
    stem = (nn.Conv2d(3, 64, 7, 2, 3, bias=False), _norm(64), nn.MaxPool2d(3, 2, 1))
    blocks = map(_Block, [kind] * 16, widths, widths[1:])
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return nn.Sequential(*stem, *blocks, *head).eval()


@torch.no_grad()
def model_and_simulation() -> tuple[nn.Module, nn.Module]:
    model, simulation = _build(BinaryConv2d), _build(_Simulated)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            picked = torch.randint(layer.in_channels, (layer.out_channels, 1, 1, 1))
            layer.weight.zero_().scatter_(1, picked, 1)
        elif isinstance(layer, nn.Conv2d):
            layer.weight.random_(2).mul_(2).sub_(1)
    simulation.load_state_dict(model.state_dict())
    return model, simulation
