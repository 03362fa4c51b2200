"""The models, with random weights. Each takes one tensor and returns one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from faltung.bench import nets


class _Called(nn.Module):
    """A model whose own `forward` is not what is measured, or has other arguments."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, input: Tensor) -> Tensor:
        return self.call(self.model, input)


class _DenseBlock(nn.Module):
    """Of Wang et al., ESRGAN: each layer reads the outputs of all before it."""

    def __init__(self, channels: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(channels + n * growth, growth, 3, padding=1) for n in range(4)
        )
        self.last = nn.Conv2d(channels + 4 * growth, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        features = [input]
        for layer in self.layers:
            features.append(functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return input + 0.2 * self.last(torch.cat(features, 1))


def esrgan() -> nn.Module:
    """ESRGAN's generator, with 6 of its 69 dense blocks."""

    def layer() -> list[nn.Module]:
        return [nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]

    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), *(_DenseBlock() for _ in range(6))),
        *(nn.Upsample(scale_factor=2), *layer(), nn.Upsample(scale_factor=2), *layer()),
        *(*layer(), nn.Conv2d(64, 3, 3, padding=1)),
    )


def nnunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 4, [3] * 6, [1, 2, 2, 2, 2, 2], [2] * 5)


def segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(3, 32, 4, 3)


def mednext() -> nn.Module:
    from monai.networks.nets import MedNeXt

    blocks = {"blocks_down": (2, 2, 2, 2), "blocks_up": (2, 2, 2, 2)}
    return MedNeXt(3, 32, 1, 4, kernel_size=3, use_residual_connection=True, **blocks)


def unet2d() -> nn.Module:
    from monai.networks.nets import BasicUNet

    return BasicUNet(2, 3, 2)


def unet3d() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


def sd_vae() -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    ).decoder


def wan_vae() -> nn.Module:
    from diffusers import AutoencoderKLWan

    return _Called(AutoencoderKLWan(), lambda vae, z: vae.decode(z, return_dict=False)[0])


def taesd() -> nn.Module:
    from diffusers import AutoencoderTiny

    return AutoencoderTiny().decoder


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    upsampling = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03, **upsampling))


def dac() -> nn.Module:
    from transformers import DacConfig
    from transformers.models.dac.modeling_dac import DacDecoder

    return DacDecoder(DacConfig())


def resnet50() -> nn.Module:
    return nets.build("resnet50")


def efficientnet_b0() -> nn.Module:
    return nets.build("efficientnet_b0")


def convnext_tiny() -> nn.Module:
    return nets.build("convnext_tiny")
