"""The layers that train, what `freeze` makes of them, and their files."""

import copy
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import faltung
from faltung import binary
from faltung.bench.nets import settle_batch_norms
from faltung.binary import arguments
from faltung.binary.nn import BinaryConv2d, BinaryLinear, ShiftedPReLU, Sign, clip_weights
from faltung.graph.bits import chains
from faltung.runtime import machines


def swish_sign(x):
    s = torch.sigmoid(5 * x)
    return 2 * s * (1 + 5 * x * (1 - s)) - 1


SMOOTH = {
    "clipped": lambda x: x.clamp(-1, 1),
    "approx_sign": lambda x: (c := x.clamp(-1, 1)) * (2 - c.abs()),
    "swish_sign": swish_sign,
}


@pytest.mark.parametrize("surrogate", SMOOTH)
def test_a_sign_has_the_slope_of_its_surrogate(device, surrogate):
    x = torch.linspace(-2.05, 2.05, 40, device=device, requires_grad=True)
    y = Sign(surrogate)(x)
    assert torch.equal(y, x.sign())
    slopes = [torch.autograd.grad(each.sum(), x)[0] for each in (y, SMOOTH[surrogate](x))]
    torch.testing.assert_close(*slopes)
    torch.library.opcheck(torch.ops.faltung.sign.default, (x, surrogate))


@pytest.mark.parametrize("pad_value", [-1, 0, 1])
def test_a_layer_that_trains_equals_the_packed_one(pad_value):
    layer = BinaryConv2d(40, 7, (3, 2), 2, (1, 2), scaled=True, pad_value=pad_value)
    x, scale = torch.randn(2, 40, 7, 8), layer.weight.abs().mean((1, 2, 3))
    options = {"pad_value": pad_value, "scale": scale, "bias": layer.bias}
    packed = binary.conv2d(binary.pack(x), binary.pack(layer.weight), 2, (1, 2), **options)
    torch.testing.assert_close(layer(x), packed)


def test_weights_get_gradients_only_within_their_clip():
    layer = BinaryLinear(3, 1, bias=False)
    layer.weight.data = torch.tensor([[0.5, -3.0, 1.0]])
    layer(torch.tensor([[2.0, -2.0, -0.1]])).backward()
    assert layer.weight.grad.tolist() == [[1, 0, -1]]
    with pytest.raises(faltung.ArgumentError, match="Module, not generator"):
        clip_weights(layer.parameters())
    clip_weights(nn.Sequential(layer))
    assert layer.weight.tolist() == [[0.5, -1, 1]]


def test_bad_options():
    with pytest.raises(faltung.ArgumentError, match="surrogate must be one of"):
        BinaryLinear(2, 2, surrogate="tanh")
    with pytest.raises(faltung.ArgumentError, match="pad_value needs padding_mode='zeros'"):
        BinaryConv2d(2, 2, 3, padding_mode="reflect", pad_value=1)


class Shortcut(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def conv(inputs=40, outputs=40, **options):
    return BinaryConv2d(inputs, outputs, 3, **{"padding": 1, "bias": False, **options})


def norm(channels=40):
    return nn.BatchNorm2d(channels)


def bi_real():
    return [Shortcut(conv(scaled=True, surrogate="approx_sign"), norm())]


def react():
    return [Shortcut(Sign(channels=40), conv(binarize_input=False), norm()), ShiftedPReLU(40)]


CONV = "binary conv 3x3"
# For each: its layers, the first line that the frozen model prints, and what it leaves to torch.
NETWORKS = {
    "plain": (lambda: [conv(), norm(), nn.Hardtanh(inplace=True), conv()], "batch norm", ""),
    "pool, norm": (lambda: [conv(), nn.MaxPool2d(2), norm(), conv()], "max pool", ""),
    "norm, pool": (lambda: [conv(), norm(), nn.MaxPool2d(2), conv()], "batch norm, max pool", ""),
    "sign, pool": (
        lambda: [conv(), norm(), Sign(), nn.MaxPool2d(2), conv(binarize_input=False)],
        "batch norm, max pool",
        "",
    ),
    "relu, norm": (lambda: [conv(bias=True), nn.ReLU(), norm(), conv()], "shift, relu", ""),
    "ones outside": (lambda: [conv(pad_value=1), norm(), conv(pad_value=-1)], "batch norm", ""),
    "same": (lambda: [conv(padding="same"), norm(), conv(stride=2)], "batch norm", ""),
    "dense": (
        lambda: [conv(), norm(), nn.Flatten(), BinaryLinear(2560, 9), BinaryLinear(9, 5)],
        "batch norm",
        "",
    ),
    "Bi-Real": (lambda: bi_real() + bi_real(), "scale, batch norm, residual", ""),
    "ReActNet": (lambda: react() + react(), "batch norm, residual, shift, prelu", "add (2)"),
    "shortcut, pool": (
        lambda: [*bi_real(), nn.MaxPool2d(3, ceil_mode=True), norm(), conv()],
        "scale, batch norm, residual, max pool",
        "",
    ),
}


def settled(*layers):
    """With gains of both signs and of zero, and a threshold that sums can tie with."""
    model = nn.Sequential(*layers)
    for name, parameter in model.named_parameters():
        if name.endswith(("shift", "before", "after")):
            parameter.data.normal_(0, 0.3)
    settle_batch_norms(model, torch.randn(8, 40, 8, 8))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data[:4] = torch.tensor([0, 0, 1, -1])
            layer.bias.data[:4] = torch.tensor([1, -1, 0, 0])
            layer.running_mean[2:4], layer.running_var[2:4], layer.eps = 2, 3, 1
    return model


def assert_frozen_alike(model, device="cpu"):
    """And once warm, no layer has its arguments checked again."""
    exact = copy.deepcopy(model).double()
    frozen = faltung.freeze(model.to(device), torch.randn(2, 40, 8, 8, device=device))
    for batch in (2, 3):
        x = torch.randn(batch, 40, 8, 8, device=device)
        expected = exact(x.cpu().double()).float()
        torch.testing.assert_close(frozen(x).cpu(), expected, rtol=1e-5, atol=1e-5)
    with mock.patch.object(arguments, "check", side_effect=AssertionError):
        frozen(x)
    return repr(frozen)


@pytest.mark.parametrize("name", NETWORKS)
def test_frozen_networks_keep_bits_between_layers(device, name):
    build, steps, unchanged = NETWORKS[name]
    printed = assert_frozen_alike(settled(*build()), device)
    assert re.split(" {2,}", printed.splitlines()[1])[2:] == [
        f"{CONV}, {steps}, threshold",
        "binary",
    ]
    assert printed.partition("unchanged: ")[2] == unchanged


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: [conv(binarize_input=False), norm(), conv()], f"{CONV} on floats, batch norm, th"),
        (lambda: [conv(padding_mode="reflect")], f"{CONV}  binary"),
        (lambda: [conv(), nn.MaxPool2d(3), conv()], "unchanged: max_pool2d"),
        (lambda: [conv(), nn.Hardtanh(0, 1), conv()], "unchanged: hardtanh"),
        (lambda: [Sign(), nn.ConstantPad2d(1, 2), conv(binarize_input=False)], "on floats"),
        (lambda: [conv(groups=2)], "unchanged: faltung::sign"),
        (lambda: [BinaryLinear(8, 3)], "linear"),
    ],
)
def test_what_fuses_only_in_part_stays_right(build, expected):
    assert expected in assert_frozen_alike(settled(*build()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_shortcuts_keep_16_bits(device, dtype):
    model = nn.Sequential(Shortcut(conv()), Shortcut(conv())).to(device, dtype)
    x = torch.randint(-9, 9, (2, 40, 8, 8)).to(device, dtype)
    frozen = faltung.freeze(model, x, cuda_graph=device == "cuda")
    assert f"{CONV}, residual, threshold" in repr(frozen)
    torch.testing.assert_close(frozen(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"groups": 2}, {"dtype": torch.float64}])
def test_a_layer_without_a_kernel_keeps_its_ties(options):
    model = nn.Sequential(conv(scaled=True, **options), Sign())
    x = torch.randn(4, 40, 8, 8, dtype=model[0].weight.dtype)
    assert (model[0](x) == 0).any()
    assert torch.equal(faltung.freeze(model, x)(x), model(x))


def test_a_gpu_without_kernels_keeps_torchs_layers(monkeypatch):
    monkeypatch.setattr(machines, "describe", lambda device: machines.Unserved("needs NVRTC"))
    with FakeTensorMode():
        assert not chains.has_kernels(torch.empty(2, device="cuda"))


@pytest.mark.parametrize("kind", [nn.Conv2d, BinaryConv2d])
def test_layers_on_a_parameter_freeze(kind):
    class Learned(nn.Sequential):
        def forward(self, x):
            return super().forward(self[0].weight) * x

    model, x = Learned(kind(2, 2, 3, padding=1), kind(2, 2, 1)), torch.randn(2, 2, 3, 3)
    torch.testing.assert_close(faltung.freeze(model, x)(x), model(x))


def saved_model():
    shared = conv(scaled=True)
    return [
        conv(bias=True),
        norm(),
        shared,
        shared,
        nn.Flatten(),
        BinaryLinear(2560, 3, scaled=True),
    ]


def test_a_loaded_model_predicts_exactly_the_same(device, tmp_path):
    model, other = (settled(*saved_model()).to(device) for _ in range(2))
    model[2].weight.data[0] = 0
    binary.save_weights(model.to(memory_format=torch.channels_last), tmp_path / "w")
    binary.load_weights(other.to(memory_format=torch.channels_last), str(tmp_path / "w"))
    x = torch.randn(4, 40, 8, 8, device=device)
    assert torch.equal(other(x), model(x))


@pytest.mark.parametrize("scaled", [False, True])
def test_binary_weights_take_a_thirtieth(tmp_path, scaled):
    layer = conv(256, 256, scaled=scaled)
    binary.save_weights(layer, tmp_path / "w")
    assert 30 * (tmp_path / "w").stat().st_size < layer.weight.nbytes


def test_a_file_of_version_1_opens():
    model = nn.Sequential(BinaryLinear(5, 2, scaled=True), BinaryLinear(2, 1, bias=False))
    binary.load_weights(model, Path(__file__).with_name("version-1.safetensors"))
    assert model[0].weight.tolist() == [[2, -2, 2, 2, -2], [-0.5, -0.5, 0.5, -0.5, 0.5]]
    assert (model[0].bias.tolist(), model[1].weight.tolist()) == ([0.25, -4], [[-1, 1]])


LINEARS = {
    "float": lambda: nn.Linear(8, 8),
    "signs": lambda: BinaryLinear(8, 8),
    "scaled": lambda: BinaryLinear(8, 8, scaled=True),
}


@pytest.mark.parametrize("tie", [lambda w: w, lambda w: nn.Parameter(w.T)], ids=["same", "turned"])
@pytest.mark.parametrize("second", LINEARS)
@pytest.mark.parametrize("first", LINEARS)
def test_tied_weights_are_restored(tmp_path, first, second, tie):
    models = [nn.ModuleList([LINEARS[first](), LINEARS[second]()]) for _ in range(2)]
    for model in models:
        model[1].weight = tie(model[0].weight)
    binary.save_weights(models[0], tmp_path / "w")
    binary.load_weights(models[1], tmp_path / "w")
    x = torch.randn(4, 8)
    assert all(torch.equal(saved(x), loaded(x)) for saved, loaded in zip(*models, strict=True))


def test_a_file_loads_into_a_model_of_another_float_type(tmp_path):
    saved, loaded = BinaryLinear(8, 8, scaled=True), BinaryLinear(8, 8, scaled=True).double()
    binary.save_weights(saved, tmp_path / "w")
    binary.load_weights(loaded, tmp_path / "w")
    x = torch.randn(4, 8)
    torch.testing.assert_close(loaded(x.double()).float(), saved(x))


def rewritten(path, **changes):
    """Changes the metadata. An entry of None is left out."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = {key: value for key, value in (file.metadata() | changes).items() if value}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


def retyped(path, old, new, **changes):
    rewritten(path, **changes)
    path.write_bytes(path.read_bytes().replace(b'"%b"' % old, b'"%b"' % new, 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "is cut short"),
        (lambda p: p.write_bytes(p.read_bytes()[:-50] + bytes(50)), "match their checksum"),
        (lambda p: p.write_bytes(b""), "is cut short"),
        (lambda p: torch.save({}, p), "no safetensors file"),
        (lambda p: safetensors.torch.save_file({"a": torch.ones(1)}, p), "did not write it"),
        (lambda p: rewritten(p, version="2"), "has format version 2"),
        (lambda p: rewritten(p, shapes=json.dumps([1]), header_crc32=None), "is damaged"),
        (lambda p: retyped(p, b"F32", b"I32"), "header does not match"),
        (lambda p: retyped(p, b"F32", b"I32", header_crc32=None), "torch.int32, not torch.float32"),
        (lambda p: retyped(p, b"I64", b"F64", header_crc32=None), "torch.float64, not torch.int64"),
        (lambda p: retyped(p, b"U8", b"I8", header_crc32=None), "torch.int8, not torch.uint8"),
        (lambda p: binary.save_weights(nn.Sequential(*saved_model()[:-1]), p), "5.weight it has n"),
        (lambda p: binary.save_weights(nn.Sequential(conv(20, 80)), p), r"shape \(80, 20, 3, 3\)"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, spoil, message):
    model, path = nn.Sequential(*saved_model()), tmp_path / "weights"
    binary.save_weights(nn.Sequential(*saved_model()), path)
    spoil(path)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(faltung.ArgumentError, match=f"weights .*{message}"):
        binary.load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_frozen_model_is_not_saved_at_full_size(tmp_path):
    frozen = faltung.freeze(BinaryLinear(4, 4), torch.randn(2, 4))
    for model in (frozen, nn.Sequential(frozen, nn.Linear(4, 4))):
        with pytest.raises(faltung.ArgumentError, match="must be the original"):
            binary.save_weights(model, tmp_path / "w")
