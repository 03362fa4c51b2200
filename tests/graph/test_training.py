"""Compiled models train as the originals do: in one step against float64, and over hundreds."""

import contextlib
import copy
from unittest import mock

import emulator
import pytest
import torch
import torch.nn.functional as F
from rewriting import errors, fused_layers, fusing_everything, passes_are_dear, rewriting, step
from torch import nn

import faltung
from faltung.conv import select
from faltung.conv.fused import passes

pytestmark = pytest.mark.slow


def monai(name, *arguments, **options):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(*arguments, **options)


def vae():
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2}
    kinds["up_block_types"] = ["UpDecoderBlock2D"] * 2
    diffusers = pytest.importorskip("diffusers")
    return diffusers.AutoencoderKL(**kinds, block_out_channels=(16, 32), norm_num_groups=4).decoder


def hifigan():
    transformers = pytest.importorskip("transformers")
    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=8,
        upsample_initial_channel=32,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1, 3]] * 2,
        initializer_range=0.1,
    )
    return transformers.SpeechT5HifiGan(config)


def timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


_BLOCKS = {"blocks_down": (1, 1), "blocks_up": (1, 1), "blocks_bottleneck": 1, "kernel_size": 3}
MODELS = {
    "nnunet": (
        lambda: monai("DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[16, 16, 32]),
        (2, 1, 8, 12, 12),
    ),
    "segresnet": (
        lambda: monai("SegResNet", 3, 16, 2, 2, None, blocks_down=(1, 1), blocks_up=(1,)),
        (1, 2, 8, 8, 8),
    ),
    "mednext": (
        lambda: monai("MedNeXt", 3, 8, 1, 2, use_residual_connection=True, **_BLOCKS),
        (1, 1, 16, 12, 12),
    ),
    "sd-vae": (vae, (2, 4, 6, 6)),
    "hifigan": (hifigan, (2, 12, 8)),
    "resnet": (
        lambda: timm(
            "resnet26", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16), zero_init_last=False
        ),
        (4, 3, 96, 96),
    ),
    "efficientnet": (lambda: timm("test_efficientnet"), (4, 3, 96, 96)),
    "convnext": (
        lambda: timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32), ls_init_value=0.5),
        (2, 3, 64, 64),
    ),
}


def worst_and_mean(found, exact):
    values = list(errors(found, exact).values())
    return torch.tensor([max(values), sum(values) / len(values)])


def assert_as_close_as_eager(name, device, compile, dtype=torch.float32, floor=3e-6):
    """A kink of an activation may fall on either side, so errors are held to eager's in bulk."""
    build, shape = MODELS[name]
    model, x = build().to(device), torch.randn(shape, device=device)
    exact = step(copy.deepcopy(model).double(), x.double())
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        eager = worst_and_mean(step(copy.deepcopy(model), x), exact)
        ours = worst_and_mean(step(model, x, run=compile(model)), exact)
    assert (ours <= 2 * eager + floor).all(), (ours, eager)


@pytest.mark.parametrize("is_fused", [False, True], ids=["by cost", "fused"])
@pytest.mark.parametrize("name", MODELS)
def test_one_step(name, is_fused):
    with fusing_everything() if is_fused else contextlib.nullcontext():
        assert_as_close_as_eager(name, "cpu", lambda model: rewriting(model, fullgraph=True)[0])


@contextlib.contextmanager
def preferring_direct():
    """By their cost, layers as small as these would go to torch."""
    with (
        mock.patch.dict(select._CAUTION, direct=1e6),
        mock.patch.object(passes, "_CAUTION", 1e6),
        torch.compiler.config.patch(cache_key_tag="preferring direct"),
        passes_are_dear(),
    ):
        yield


@pytest.mark.parametrize("name", ["nnunet", "segresnet", "hifigan"])
def test_one_step_on_emulated_kernels(name):
    def compile(model):
        run, found = rewriting(model, fullgraph=True)
        graphs.append(found)
        return run

    graphs = []
    with emulator.emulating(), preferring_direct():
        assert_as_close_as_eager(name, "cpu", compile, torch.bfloat16)
    assert any(layer.prologue.shift is not None for layer in fused_layers(graphs[0][0]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_one_step_on_a_gpu(name):
    torch.compiler.reset()
    with preferring_direct():
        assert_as_close_as_eager(name, "cuda", faltung.compile, torch.bfloat16)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, stride=1):
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1)
            return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU())

        self.first = nn.Sequential(block(1, 8), block(8, 8))
        self.down = nn.Sequential(block(8, 16, 2), nn.ConvTranspose2d(16, 8, 2, 2))
        self.last = nn.Sequential(block(16, 8), nn.Conv2d(8, 2, 1))

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([self.down(skip), skip], 1))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()

        def layer(inputs):
            return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

        self.stem, self.head = nn.Sequential(*layer(1), nn.ReLU()), nn.Linear(8, 2)
        self.blocks = nn.ModuleList(nn.Sequential(*layer(8), nn.ReLU(), *layer(8)) for _ in "ab")

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = F.relu(block(x) + x)
        return self.head(x.mean((2, 3)))


def losses(model, run, device, steps=300):
    """The U-Net finds where blurred noise is positive, and the ResNet whether its mean is."""
    seeded, found = torch.Generator().manual_seed(2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    for _ in range(steps):
        x = torch.randn(16, 1, 12, 12, generator=seeded).to(device)
        field = F.avg_pool2d(x, 3, 1, 1)[:, 0] if isinstance(model, UNet) else x.mean((1, 2, 3))
        loss = F.cross_entropy(run(x), (field > 0).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.parametrize("kind", [UNet, ResNet])
def test_the_loss_follows_eagers(kind, device):
    model = kind().to(device)
    twin = copy.deepcopy(model)
    expected = losses(twin, twin, device)
    torch.compiler.reset()
    with fusing_everything(), torch.compiler.config.patch(cache_key_tag="fusing everything"):
        found = losses(model, faltung.compile(model, fullgraph=True), device)
    assert expected[-50:].mean() < expected[:10].mean() / 2
    torch.testing.assert_close(found[:10], expected[:10], rtol=1e-3, atol=0)
    # Rounding errors grow from step to step, so later losses agree only on average.
    averages = (each.view(-1, 50).mean(1) for each in (found, expected))
    torch.testing.assert_close(*averages, rtol=0.1, atol=0)
