"""A frozen model keeps NaN, and is as accurate as its original."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from networks import Network, assert_same, checked_freeze, conv, steps
from torch import nn

import faltung
from faltung.bench.nets import settle_batch_norms
from faltung.binary.nn import BinaryConv2d, Sign
from faltung.conv import reference

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")
SHAPE = (2, 4, 8, 8)


@torch.no_grad()
def assert_as_accurate(model, input):
    """In each channel."""
    exact = copy.deepcopy(model).double()(input.double())
    frozen = faltung.freeze(model, input)
    channels = (y.unbind(1) for y in (frozen(input), model(input), exact))
    for ours, theirs, right in zip(*channels, strict=True):
        limit = 3 * reference.error(theirs, right) + 2 * torch.finfo(input.dtype).eps
        assert reference.error(ours, right) <= max(limit, 1e-5)
    return frozen


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.leaky_relu, F.silu, F.gelu, F.sigmoid])
def test_nan_passes_every_fused_activation(device, activation):
    def forward(m, x, residual):
        plain = [activation(layer(x)) for layer in (m.wide, m.strided, m.depthwise, m.pointwise)]
        return *plain, activation(m.pointwise(x) + residual), activation(m.linear(x.movedim(1, 3)))

    layers = {"wide": conv(32, 32), "strided": conv(32, 8, 5, stride=2)}
    layers |= {"depthwise": conv(32, 32, groups=32), "pointwise": conv(32, 32, 1)}
    model = Network(forward, linear=nn.Linear(32, 1024), **layers).to(device)
    x, residual = (
        torch.randn(2, 32, 16, 16).to(device, memory_format=torch.channels_last) for _ in range(2)
    )
    x[0, 1, 9, 9] = residual[1, 2, 3, 4] = math.nan
    results = faltung.freeze(model, x, residual)(x, residual)
    for result, expected in zip(results, model.cpu()(x.cpu(), residual.cpu()), strict=True):
        assert expected.isnan().any()
        assert result.cpu()[expected.isnan()].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_nan_passes_cudnns_fused_relu(monkeypatch, dtype):
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    model = Network(lambda m, x: (m.a(m.a(x).relu()) + x).relu(), a=conv(64, 64, 1))
    input = torch.randn(8, 64, 28, 28).to("cuda", dtype, memory_format=torch.channels_last)
    input[0, 1, 9, 9] = math.nan
    assert faltung.freeze(model.to("cuda", dtype), input)(input).isnan().sum() == 64


def test_a_nan_does_not_win_a_pool_of_signs(device):
    first, second = (BinaryConv2d(4, 4, 1, binarize_input=False) for _ in range(2))
    model = nn.Sequential(first, Sign(), nn.MaxPool2d(2), second).to(device)
    input = torch.randn(SHAPE, device=device)
    input[..., ::2, ::2] = math.nan
    assert_same(faltung.freeze(model, input), model, input)


@pytest.mark.parametrize(
    "norm",
    [
        lambda y: F.group_norm(y, 4),
        F.instance_norm,
        lambda y: F.batch_norm(y, None, None, training=True),
        lambda y: F.normalize(y.flatten(2), dim=2),
    ],
    ids=["group", "instance", "batch", "vector"],
)
@pytest.mark.parametrize("is_functional", [False, True])
def test_norms_of_a_large_flat_image(device, norm, is_functional):
    def forward(m, x):
        return norm(m.conv(x.relu_() if is_functional else x))

    page = 1 - 0.5 * (torch.rand(1, 1, 384, 384, device=device) < 0.01)
    assert_as_accurate(Network(forward, conv=conv(1, 16)).to(device), page)


NORMS = {
    "large eps": (lambda: nn.BatchNorm2d(4, eps=0.5), True),
    "no affine": (lambda: nn.BatchNorm2d(4, affine=False), True),
    "synchronized": (lambda: nn.SyncBatchNorm(4), True),
    "no statistics": (lambda: nn.BatchNorm2d(4, track_running_stats=False), False),
    "neither": (lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False), False),
    "instance": (lambda: nn.InstanceNorm2d(4, affine=True), False),
    "instance, statistics": (lambda: nn.InstanceNorm2d(4, track_running_stats=True), False),
    "group": (lambda: nn.GroupNorm(2, 4, eps=0.1, affine=False), False),
    "layer": (lambda: nn.LayerNorm((4, 8, 8), bias=False), False),
    "over rows": (lambda: nn.Sequential(nn.Flatten(1, 2), nn.BatchNorm1d(32)), False),
}


@pytest.mark.parametrize("name", NORMS)
def test_each_setting_of_a_norm_that_two_layers_share(device, name):
    build, is_folded = NORMS[name]
    model = Network(lambda m, x: m.norm(m.a(x)) * m.norm(m.b(x)), a=conv(), b=conv(), norm=build())
    frozen = checked_freeze(model, SHAPE, device=device)
    assert ["batch norm" in each for each in steps(frozen) if "conv" in each] == [is_folded] * 2
    assert_same(frozen, model, torch.randn(1, 4, 8, 8, device=device))


def test_an_infinite_scale_is_not_folded():
    gains = torch.tensor([1, 2, math.inf, 0]).view(4, 1, 1)
    model, input = Network(lambda m, x: m.conv(x) * gains, conv=conv()), torch.randn(SHAPE)
    torch.testing.assert_close(faltung.freeze(model, input)(input), model(input))


def two_layers(device, first_gain=1.0):
    model = nn.Sequential(conv(), conv(bias=False), nn.BatchNorm2d(4, eps=1e-12)).to(device)
    model[0].weight.data *= first_gain
    model[0].bias.data *= first_gain
    return model


@pytest.mark.parametrize("channels", [slice(None), slice(1)], ids=["all", "one"])
def test_a_fold_that_leaves_the_range_of_float16_is_not_made(device, channels):
    model, input = two_layers(device, 2e4), torch.rand(SHAPE, device=device)
    model[1].weight.data *= 5e-3
    settle_batch_norms(model, input)
    model[2].weight.data[:] = 300
    model[2].weight.data[channels], model[2].bias.data[channels] = 0.02, 0
    assert steps(assert_as_accurate(model.half(), input.half())) == ["conv 3x3"] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ordinary_and_dead_channels_fold_in_16_bits(device, dtype):
    model, input = two_layers(device), torch.randn(SHAPE, device=device)
    settle_batch_norms(model, input)
    model[2].weight.data[0], model[2].bias.data[0] = 1e-6, 0.5
    frozen = assert_as_accurate(model.to(dtype), input.to(dtype))
    assert steps(frozen) == ["conv 3x3", "conv 3x3, batch norm"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_derivative_of_exact_pixels_keeps_its_digits(device, dtype):
    model = nn.Sequential(nn.Conv1d(1, 4, 3, bias=False), nn.BatchNorm1d(4)).to(device)
    model[0].weight.data[:] = torch.tensor([3, 4, -7])
    input = torch.randint(250, 253, (2, 1, 200), device=device).float()
    settle_batch_norms(model, input)
    assert_as_accurate(model.to(dtype), input.to(dtype))
