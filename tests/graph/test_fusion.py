"""What `freeze` fuses, and that it leaves alone what it must."""

import pytest
import torch
import torch.nn.functional as F
from networks import Network, assert_same, checked_freeze, conv, steps, u_net
from torch import nn
from torch.nn.utils import parametrizations

import faltung
from faltung.bench import nets

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")
SHAPE = (2, 4, 8, 8)


@pytest.mark.parametrize("name", nets.NETWORKS)
@pytest.mark.slow
def test_published_networks(device, name):
    frozen = checked_freeze(nets.build(name), (4, 3, 64, 64), device=device, limit=1e-4)
    unchanged = repr(frozen).partition("unchanged:")[2]
    assert "conv" not in unchanged
    assert "batch_norm" not in unchanged


def test_a_u_net_at_several_sizes(device):
    model = u_net()
    frozen = checked_freeze(model, (2, 3, 32, 48), device=device, limit=1e-4)
    assert "transposed conv 2x2, batch norm" in steps(frozen)
    for shape in ((3, 3, 64, 40), (2, 3, 16, 20)):
        assert_same(frozen, model, torch.randn(shape, device=device), limit=1e-4)


ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "relu6": nn.ReLU6(),
    "leaky_relu": nn.LeakyReLU(),
    "sigmoid": nn.Sigmoid(),
    "silu": nn.SiLU(inplace=True),
    "gelu": nn.GELU(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_whole_block_becomes_one_layer(device, memory_format, name):
    layers = {"conv": conv(), "norm": nn.BatchNorm2d(4), "act": ACTIVATIONS[name]}

    def forward(m, x):
        return m.act(x.contiguous(memory_format=memory_format) + m.norm(m.conv(x)))

    frozen = checked_freeze(Network(forward, **layers), SHAPE, device=device)
    assert steps(frozen) == [f"conv 3x3, batch norm, residual, {name}"]


@pytest.mark.parametrize(("outputs", "side"), [(1, 8), (4, 1)])
def test_sums_of_maps_that_have_both_formats(device, outputs, side):
    layers = {"a": conv(4, outputs), "b": conv(4, outputs, 1)}
    checked_freeze(
        Network(lambda m, x: m.a(x) + m.b(x), **layers), (2, 4, side, side), device=device
    )


def overwrites_through_einsum(m, x):
    y = x + 1
    return m.conv(y) + torch.einsum("nchw->ncwh", y).relu_()


def shifted(m, x):
    scale = m.gain.exp().reshape(1, -1, 1, 1)
    return m.conv(x) * scale + m.gain[:, None, None]


def second_overwrites_first(m, x):
    y = m.conv(x)
    z = m.norm(y)
    y.view(-1)[::2] = 0
    return y + z.relu_()


def overwrites_after_dropout(m, x):
    y = m.conv(x)
    return F.dropout(y, 0.5, training=False).relu_() + y


def under_autocast(m, x):
    y = m.conv(x)
    with torch.autocast(x.device.type, enabled=False):
        return y.view(len(x), -1).relu_()


# For each: the forward function, and what is fused with its convolution.
CHAINS = {
    "two users": (lambda m, x: (y := m.conv(x)).relu() * y, ""),
    "two users after the norm": (lambda m, x: (y := m.norm(m.conv(x))).relu() + y, ", batch norm"),
    "also an output": (lambda m, x: (y := m.conv(x), m.norm(y)), ""),
    "added to itself": (lambda m, x: (y := m.conv(x)) + y, ""),
    "scaled sum": (lambda m, x: torch.add(m.conv(x), x, alpha=2), ""),
    "sum that widens": (lambda m, x: m.conv(x[:, :, :1]) + x, ""),
    "sum in float64": (lambda m, x: m.conv(x) + x.double(), ""),
    "residual that broadcasts": (lambda m, x: m.conv(x) + x.mean((2, 3), True), ", residual"),
    "into the residual": (lambda m, x: (2 * x).add_(m.conv(x)).relu_(), ", residual, relu"),
    "norm after the sum": (lambda m, x: m.norm(m.conv(x) + x), ", residual"),
    "norm after relu": (lambda m, x: m.norm(m.conv(x).relu()), ", relu"),
    "hand-written norm": (shifted, ", scale, shift"),
    "numbers": (lambda m, x: (m.conv(x) * 0.2 + 1).relu(), ", scale, shift, relu"),
    "scale along columns": (lambda m, x: m.conv(x[..., :4]) * m.gain, ""),
    "batch statistics": (lambda m, x: F.batch_norm(m.conv(x), None, None, training=True), ""),
    "other slope": (lambda m, x: F.leaky_relu(m.conv(x), 0.2), ", leaky_relu"),
    "scaled elu": (lambda m, x: torch.ops.aten.elu(m.conv(x), 1, 2), ""),
    "other gelu": (lambda m, x: F.gelu(m.conv(x), approximate="tanh"), ", gelu_tanh"),
    "other clamp": (lambda m, x: F.hardtanh(m.conv(x)), ""),
    "view": (lambda m, x: m.conv(x).view(len(x), -1), ""),
    "strides": (lambda m, x: m.conv(x).as_strided((5, 7), (3, 2)), ""),
    "bits": (lambda m, x: m.conv(x).view(torch.float64).view(torch.float32), ""),
    "written through a view": (second_overwrites_first, ""),
    "written through einsum": (overwrites_through_einsum, ", residual"),
    "written after dropout": (overwrites_after_dropout, ", relu"),
    "shape changed in place": (lambda m, x: m.conv(x).unsqueeze_(0), ""),
    "nested graph": (under_autocast, ""),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    forward, fused = CHAINS[name]
    layers = {"conv": conv(), "norm": nn.BatchNorm2d(4), "gain": nn.Parameter(torch.randn(4))}
    assert steps(checked_freeze(Network(forward, **layers), SHAPE)) == [f"conv 3x3{fused}"]


LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 5, 2, 3), (2, 4, 30)),
    "3d": (lambda: nn.Conv3d(4, 6, 3, groups=2), (2, 4, 5, 6, 7)),
    "one channel": (lambda: conv(1, 6), (2, 1, 8, 8)),
    "depthwise": (lambda: conv(6, 6, 7, groups=6), (2, 6, 8, 8)),
    "same": (lambda: conv(4, 6, padding="same", dilation=2, bias=False), SHAPE),
    "reflected": (lambda: conv(4, 6, padding=(1, 2), padding_mode="reflect"), SHAPE),
    "circular": (lambda: conv(4, 6, padding_mode="circular"), SHAPE),
    "padded": (lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 3)), conv(4, 6, padding=0)), SHAPE),
    "cropped": (lambda: nn.Sequential(nn.ZeroPad2d(-1), conv(4, 6, padding=0)), SHAPE),
    "padded with ones": (lambda: nn.Sequential(nn.ConstantPad2d(1, 1), conv(4, 6, 1)), SHAPE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), SHAPE),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 4, 2), (2, 4, 9)),
    "converted": (lambda: faltung.convert(conv(6, 6, 7, groups=6)), (2, 6, 48, 48)),
    "weight norm": (lambda: parametrizations.weight_norm(conv(4, 6)), SHAPE),
    "spectral norm": (lambda: parametrizations.spectral_norm(conv(4, 6)), SHAPE),
    "old weight norm": (lambda: nn.utils.weight_norm(conv(4, 6)), SHAPE),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_convolution(device, name):
    build, shape = LAYERS[name]
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(shape) - 3](6, affine=name != "3d")
    frozen = checked_freeze(nn.Sequential(build(), norm, nn.ReLU()), shape, device=device)
    (fused,) = steps(frozen)
    assert fused.endswith("batch norm, relu")
    assert fused.startswith("pad") == (name in ("reflected", "circular", "padded"))


def test_convolutions_that_stay_as_they_are():
    def forward(m, x):
        unbatched, made_from_data = m.conv(x[0]), F.conv2d(x, x[:, :, :3, :3])
        return unbatched, made_from_data, m.local(x)

    model = Network(forward, conv=conv(), local=faltung.nn.LocallyConnected2d(4, 5, 8, 3))
    assert "unchanged: conv2d (2), faltung::convolution" in repr(checked_freeze(model, SHAPE))


def test_linear_layers_on_a_cpu():
    layers = (nn.Linear(128, 300), nn.GELU(), nn.Linear(300, 128, bias=False), nn.Linear(128, 3))
    model = nn.Sequential(*layers)
    frozen = checked_freeze(model, (2, 5, 128))
    assert steps(frozen) == ["linear, gelu", "linear", "linear"]
    for shape in ((128,), (0, 128), (1, 128), (3, 4, 5, 128)):
        assert_same(frozen, model, torch.randn(shape))
    assert_same(frozen, model, torch.randn(2, 128, 5).mT)


def test_a_layer_that_is_used_twice_gets_each_norm():
    norms = {"first": nn.BatchNorm2d(4), "second": nn.BatchNorm2d(4)}
    model = Network(lambda m, x: m.second(m.conv(m.first(m.conv(x)))), conv=conv(), **norms)
    assert steps(checked_freeze(model, SHAPE)) == ["conv 3x3, batch norm"] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(device, dtype):
    model = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv()).to(device, dtype)
    input = torch.randn(SHAPE, dtype=dtype, device=device)
    nets.settle_batch_norms(model, input)
    limit = 2e-2 if dtype == torch.bfloat16 else 1e-13
    assert_same(faltung.freeze(model, input), model, input, limit=limit)
