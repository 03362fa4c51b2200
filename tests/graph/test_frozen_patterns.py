"""What `freeze` takes from the patterns of `compile`, and its own passes for what is left."""

import math
from unittest import mock

import emulator
import pytest
import torch
import torch.nn.functional as F
from networks import Network, assert_same, checked_freeze, conv, steps
from rewriting import fusing_everything
from torch import nn

import faltung
from faltung.channel_norm import ChannelNorm
from faltung.conv import ConvOptions, reference
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Epilogue, Prologue, Statistics
from faltung.graph import conv_layer, pixel_linears, pointwise
from faltung.graph.channel_norms import ChannelNormLayer
from faltung.graph.conv_layer import ConvLayer
from faltung.runtime.cuda import nvrtc


def decoder():
    def forward(m, x):
        x = m.first(x)
        y = m.third(F.silu(m.second_norm(m.second(F.silu(m.first_norm(x))))))
        y = m.wide(F.interpolate(torch.cat([(x + y) / 1.0, x], 1), scale_factor=2.0))
        return m.last(F.pad(m.last_norm(y).relu_(), (2, 0, 1, 1)))

    norms = {"first_norm": nn.GroupNorm(2, 8), "second_norm": nn.InstanceNorm2d(8, affine=True)}
    layers = {"first": conv(3, 8), "second": conv(8, 8), "third": conv(8, 8), "wide": conv(16, 32)}
    return Network(
        forward, **norms, **layers, last_norm=nn.GroupNorm(4, 32), last=conv(32, 2, padding=0)
    )


def test_a_decoder_at_several_sizes_and_from_a_file(device, tmp_path):
    model = decoder()
    frozen = checked_freeze(model, (2, 3, 24, 20), device=device, limit=1e-4)
    inputs = [torch.randn(shape, device=device) for shape in ((5, 3, 24, 20), (3, 3, 7, 9))]
    for x in inputs:
        assert_same(frozen, model, x, limit=1e-4)
    frozen.save(tmp_path / "model")
    assert_same(loaded := faltung.Frozen.load(tmp_path / "model"), model, inputs[1], limit=1e-4)
    for each in (frozen, loaded):
        assert not any(word in repr(each).partition("unchanged:")[2] for word in ("norm", "pad"))


def test_layers_take_whole_stages(device):
    with fusing_everything():
        frozen = checked_freeze(decoder(), (2, 3, 12, 10), device=device, limit=1e-4)
    assert steps(frozen) == [
        "conv 3x3, statistics",
        "norm, silu, conv 3x3, statistics",
        "norm, silu, conv 3x3, residual",
        "upsampling, conv 3x3, statistics",
        "norm, relu, pad, conv 3x3",
    ]


def test_a_layer_takes_a_norm_with_running_statistics(device):
    model = nn.Sequential(nn.ZeroPad2d(1), conv(), nn.ReLU(), nn.BatchNorm2d(4), nn.SiLU(), conv())
    with fusing_everything():
        assert "norm, silu, conv 3x3" in steps(checked_freeze(model, (2, 4, 8, 8), device=device))


def test_a_feature_map_may_be_viewed_as_a_vector(device):
    def forward(m, x):
        return m.layer(m.norm(x)).relu().view(len(x), -1)

    model = Network(forward, norm=nn.GroupNorm(2, 4), layer=conv())
    checked_freeze(model, (2, 4, 8, 8), device=device)


def test_layers_whose_weights_change_stay_as_they_are():
    def forward(m, x):
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), x[:, :, :3, :3])

    assert "unchanged: pad, conv2d" in repr(checked_freeze(Network(forward), (2, 4, 8, 8)))


def test_a_norm_follows_the_switch_that_turns_faltung_off(monkeypatch):
    model, x = nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.SiLU()), torch.randn(2, 4, 8, 8)
    frozen = faltung.freeze(model, x)
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    monkeypatch.setattr(faltung.norm, "launch", None)
    assert_same(frozen, model, x)


@pytest.mark.parametrize("dims", [1, 3])
def test_passes_of_our_own_around_a_layer(gpu_kernels, monkeypatch, dims):
    def random(*shape):
        return torch.randn(shape, device=gpu_kernels.device)

    monkeypatch.setattr(conv_layer, "_time_of_the_rest", lambda *_: 0)
    monkeypatch.setattr(ConvLayer, "_microseconds", lambda _, p: len(str((p.prologue, p.epilogue))))
    x, weight, bias = random(2, 4, *[5] * dims), random(6, 4, *[3] * dims), random(6)
    table, residual = random(3, 2, 4, *[1] * dims), random(2, 6, *[5] * dims)
    before, after = Activation("silu"), Activation("leaky_relu", 0.2)
    prologue = Prologue(..., ..., shift=..., activation=before)
    options = ConvOptions(1, 1, 1, 1, activation=after)
    layer = ConvLayer(weight, bias, options, prologue, Statistics.CHANNELS)
    with mock.patch.object(faltung.norm, "launch", wraps=faltung.norm.launch) as launch:
        results = layer(x, residual, *table)
    assert [call.args[0] for call in launch.call_args_list] == ["apply", "apply", "moments"]
    source = Prologue(*table[:2], shift=table[2], activation=before).apply(x.double())
    sums = (F.conv1d, F.conv2d, F.conv3d)[dims - 1](source, weight.double(), padding=1)
    expected = Epilogue(None, bias, residual, after, statistics=Statistics.CHANNELS).apply(sums)
    assert max(map(reference.error, results, expected)) < 1e-5


CHANNEL_NORMS = [
    (96, torch.bfloat16, False, True),
    (1000, torch.float16, True, False),
    (37, torch.float32, True, False),
    (3, torch.float32, False, False),
]


@pytest.mark.parametrize(("channels", "dtype", "is_centred", "is_unit_length"), CHANNEL_NORMS)
def test_the_norm_over_channels(gpu_kernels, channels, dtype, is_centred, is_unit_length):
    x = (torch.randn(3, channels, 5, 7) + 30 * is_centred).to(gpu_kernels.device, dtype)
    x[0, :, 1, 1], x[1, 2, 3, 3] = 0, math.nan
    scale, shift = (torch.randn(channels, device=x.device) for _ in range(2))
    norm = ChannelNorm(is_centred, 1e-5, dtype, is_unit_length, Activation("silu"))
    rows = x.double().movedim(1, -1)
    if is_unit_length:
        rows = F.normalize(rows, dim=-1, eps=1e-5)
    else:
        rows = (F.layer_norm if is_centred else F.rms_norm)(rows, [channels], eps=1e-5)
    expected, limit = F.silu(rows * scale + shift).movedim(-1, 1), max(torch.finfo(dtype).eps, 2e-5)
    result = ChannelNormLayer(norm, 1, scale, shift)(x).double()
    torch.testing.assert_close(result, expected, rtol=limit, atol=limit, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_norm_over_channels_compiles(architecture):
    with emulator.recording() as programs:
        for channels, dtype, is_centred, is_unit_length in CHANNEL_NORMS:
            norm = ChannelNorm(is_centred, 1e-5, dtype, is_unit_length, Activation("gelu"))
            layer = ChannelNormLayer(norm, -1, torch.ones(channels), torch.ones(channels))
            layer(torch.ones(2, channels, dtype=dtype))
    assert len(programs) == len(CHANNEL_NORMS)
    assert all(nvrtc.machine_code(program, architecture) for program in programs)


def test_norms_over_channels_are_found(gpu_kernels, monkeypatch):
    def forward(m, x):
        x = F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * 3.0 * m.gain + 0.5)
        return F.normalize(F.gelu(m.norm(x.movedim(1, -1))), p=1)

    layers = {"gain": nn.Parameter(torch.randn(8, 1, 1)), "norm": nn.LayerNorm(8)}
    model, device = Network(forward, **layers), gpu_kernels.device
    frozen = checked_freeze(model, (2, 8, 5, 6), device=device)
    assert steps(frozen) == ["normalize, silu", "layer norm, gelu"]
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    monkeypatch.setattr(ChannelNorm, "build", None)
    assert_same(frozen, model, torch.randn(3, 8, 5, 6, device=device))


def test_pointwise_steps_take_one_pass(gpu_kernels, monkeypatch):
    def forward(m, x):
        return F.leaky_relu((m.norm(x) * m.gain + x).relu() / 3) - 1

    monkeypatch.setattr(pointwise, "_LEAST_ELEMENTS", 0)
    model = Network(forward, norm=nn.BatchNorm2d(8), gain=nn.Parameter(torch.randn(8, 1, 1)))
    frozen = checked_freeze(model, (2, 8, 5, 6), device=gpu_kernels.device)
    assert steps(frozen) == ["batch norm, scale, residual, relu", "scale, leaky_relu"]


def test_linear_layers_over_pixels_fuse_what_follows(gpu_kernels, monkeypatch):
    def forward(m, x):
        y = m.narrow(F.gelu(m.widen(x.permute(0, 2, 3, 1).tanh()))).permute(0, 3, 1, 2)
        return m.tokens((x + y * m.gain).flatten(2).mT).relu_()

    monkeypatch.setattr(pixel_linears, "_LEAST_ELEMENTS", 0)
    layers = {"widen": nn.Linear(8, 16), "narrow": nn.Linear(16, 8), "tokens": nn.Linear(8, 8)}
    model = Network(forward, **layers, gain=nn.Parameter(torch.randn(8, 1, 1)))
    x = torch.randn(2, 8, 5, 6).to(gpu_kernels.device, torch.float16)
    frozen = faltung.freeze(model.to(x), x)
    assert steps(frozen) == ["conv 1x1, gelu", "conv 1x1, scale, residual", "conv 1, relu"]
    assert_same(frozen, model, x.repeat(2, 1, 1, 1), limit=2e-3)
