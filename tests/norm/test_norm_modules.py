"""The modules, and `convert` with and without `channels_last`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import lay_out
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.conv.reference import error
from faltung.nn import norm
from faltung.norm import select

LAYERS = {
    "batch 1D": (lambda: nn.BatchNorm1d(8), (4, 8)),
    "batch 2D": (lambda: nn.BatchNorm2d(8, momentum=0.3), (3, 8, 5, 6)),
    "batch, untracked": (lambda: nn.BatchNorm2d(8, track_running_stats=False), (1, 8, 1, 6)),
    "instance 1D": (lambda: nn.InstanceNorm1d(8, affine=True), (3, 8, 11)),
    "instance 3D": (lambda: nn.InstanceNorm3d(8, track_running_stats=True), (2, 8, 3, 4, 5)),
    "instance, unbatched": (lambda: nn.InstanceNorm2d(8), (8, 5, 6)),
    "group": (lambda: nn.GroupNorm(2, 8), (3, 8, 5, 6)),
}


@pytest.fixture
def at_any_size(monkeypatch):
    for module in (norm, select):
        monkeypatch.setattr(module, "pays", lambda *_, **__: True)


class Tagged(torch.Tensor):
    pass


class NormAct(nn.GroupNorm):
    def forward(self, x):
        return F.silu(super().forward(x))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.ELU())
        down = nn.Conv2d(8, 8, 3, 2, 1, padding_mode="circular")
        self.deep = nn.Sequential(down, NormAct(2, 8), nn.ConvTranspose2d(8, 8, 2, 2))
        self.last = nn.Sequential(nn.GroupNorm(4, 16), nn.Conv2d(16, 2, 1), nn.BatchNorm2d(2))

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.deep(skip)], 1))


def step(model, x):
    """The output, all gradients as one vector, and the buffers."""
    output = model(x := x.detach().requires_grad_())
    weights = torch.arange(output.numel(), device=x.device).sin().view(output.shape)
    gradients = torch.autograd.grad(output, [x, *model.parameters()], weights.to(output.dtype))
    return [output, torch.cat([each.flatten() for each in gradients]), *model.buffers()]


def assert_alike(results, expected, limit=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert error(result, wanted.detach().double()) <= limit


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_converted_norm_gives_what_torchs_gives(device, name, layout, at_any_size, norm_passes):
    make, shape = LAYERS[name]
    theirs, x = make().to(device), torch.randn(shape, device=device)
    ours = faltung.convert(copy.deepcopy(theirs))
    assert type(ours) is getattr(faltung.nn, type(theirs).__name__)
    x = x if "unbatched" in name else lay_out(x, layout)
    for is_training in (True, True, False):
        results, expected = (step(layer.train(is_training), x) for layer in (ours, theirs))
        assert_alike(results, expected)
        assert results[0].stride() == expected[0].stride()
    assert norm_passes == ["forward", "backward"] * 3
    assert type(faltung.revert(ours)) is type(theirs)
    assert vars(ours).keys() == vars(theirs).keys()


@pytest.mark.parametrize("name", ["batch 2D", "instance 1D", "group"])
def test_under_autocast_the_type_is_torchs(device, name, at_any_size, norm_passes):
    make, shape = LAYERS[name]
    theirs, x = make().to(device), torch.randn(shape, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert_alike(step(faltung.convert(copy.deepcopy(theirs)), x), step(theirs, x), 1e-2)
    assert norm_passes == ["forward", "backward"]


def test_what_stays_torchs(at_any_size, norm_passes):
    x = torch.randn(3, 8, 5, 6)
    for theirs, given in [
        (nn.BatchNorm2d(8, momentum=None), x),
        (nn.SyncBatchNorm(8).eval(), x),
        (nn.GroupNorm(2, 8), x[..., ::2]),
        (nn.GroupNorm(2, 8).double(), x.double()),
    ]:
        assert_alike(step(faltung.convert(copy.deepcopy(theirs)), given), step(theirs, given), 0)
    with pytest.raises(ValueError, match="Expected more than 1 value"):
        faltung.nn.BatchNorm2d(8)(x[:1, :, :1, :1])
    with pytest.raises(RuntimeError, match="type"):
        faltung.nn.GroupNorm(2, 8).bfloat16()(x)
    assert norm_passes == []
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(faltung.nn.BatchNorm2d(8))
    assert type(faltung.convert(synchronized)) is nn.SyncBatchNorm


def test_small_layers_are_left_to_torch(device, norm_passes):
    faltung.convert(UNet().to(device))(torch.randn(2, 1, 8, 8, device=device))
    assert norm_passes == []


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_large_layers_run_on_our_kernels(channels_last, norm_passes):
    theirs, x = UNet().cuda(), torch.randn(8, 1, 1024, 1024, device="cuda")
    ours = faltung.convert(copy.deepcopy(theirs), channels_last)
    assert_alike(step(ours, x), step(theirs, x), 1e-3)
    assert norm_passes.count("backward") >= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_feature_maps_stay_channels_last(device, kind, dtype, at_any_size, norm_passes):
    theirs = UNet().to(device, dtype)
    x = torch.randn(2, 1, 8, 10, device=device, dtype=dtype).as_subclass(kind)
    ours, seen = faltung.convert(copy.deepcopy(theirs), channels_last=True), []
    for layer in ours.modules():
        layer.register_forward_hook(lambda _, __, y: seen.append((type(y), y.stride(1))))
    assert_alike(step(ours, x), step(theirs, x))
    assert set(seen) == {(kind, 1)}
    assert norm_passes == (["forward"] * 4 + ["backward"] * 4) * (dtype == torch.float32)


class AdaIn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + F.instance_norm(x)) + F.instance_norm(x.sin())


@pytest.mark.parametrize("samples", [1, 2])
def test_channels_last_leaves_the_gradient_of_torchs_instance_norm_right(device, samples):
    theirs, x = AdaIn().to(device), torch.randn(samples, 3, 8, 10, device=device)
    assert_alike(step(faltung.convert(copy.deepcopy(theirs), True), x), step(theirs, x), 1e-3)


def test_a_small_group_norm_keeps_its_digits_channels_last(device):
    theirs, x = nn.GroupNorm(2, 8).to(device), torch.randn(2, 8, 40, 40, device=device) + 200
    y = faltung.convert(copy.deepcopy(theirs), True)(lay_out(x, "last"))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert error(y, theirs.double()(x.double()).detach()) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_our_kernels(reentrant, at_any_size, norm_passes):
    theirs, x = UNet(), torch.randn(2, 1, 8, 10, requires_grad=True)
    (expected,) = torch.autograd.grad(theirs(x).sin().sum(), x)
    ours = faltung.convert(theirs, channels_last=True)
    checkpoint(ours, x, use_reentrant=reentrant).sin().sum().backward()
    assert error(x.grad, expected) < 1e-5
    assert norm_passes == ["forward"] * 8 + ["backward"] * 4


class Flattening(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


def test_a_view_that_fails_says_why_until_the_option_is_withdrawn():
    model, x = faltung.convert(nn.Sequential(Flattening(3, 4, 3)), True), torch.randn(2, 3, 5, 5)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(RuntimeError, match=r"channels_last=True.* Call reshape there"):
            each(x)
    assert faltung.convert(copy.deepcopy(model))(x).shape == (2, 36)
    assert b"faltung" not in pickle.dumps(faltung.revert(model))
    with pytest.raises(faltung.ArgumentError, match="channels_last must be True or False"):
        faltung.convert(model, "yes")


def test_a_graph_of_torch_fx_follows_eval_and_runs_hooks_once():
    model, x = faltung.convert(UNet(), channels_last=True), torch.randn(2, 1, 8, 10)
    model.last[0].register_forward_hook(lambda _, __, y: y + 1)
    traced = torch.fx.symbolic_trace(model)
    assert_close(traced.eval()(x), model.eval()(x))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["export", "torch.compile", "compile", "freeze"])
def test_graphs_of_such_a_model_give_its_results(device, route, at_any_size):
    model = faltung.convert(UNet().to(device).eval(), channels_last=True)
    x = torch.randn(2, 1, 8, 10, device=device)
    graph = {
        "export": lambda: torch.export.export(model, (x,)).module(),
        "torch.compile": lambda: torch.compile(model, fullgraph=True),
        "compile": lambda: faltung.compile(model, fullgraph=True),
        "freeze": lambda: faltung.freeze(model, x),
    }[route]()
    with torch.no_grad():
        assert_close(graph(x), model(x))
