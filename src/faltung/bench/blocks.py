"""The residual blocks of two networks that rest on depthwise convolution, in plain torch."""

from torch import Tensor, nn


class ConvNextBlock(nn.Module):
    """Liu et al., A ConvNet for the 2020s."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.mix = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 4 * channels),
            nn.GELU(),
            nn.Linear(4 * channels, channels),
        )

    def forward(self, input: Tensor) -> Tensor:
        mixed = self.mix(self.depthwise(input).movedim(1, -1))
        return input + mixed.movedim(-1, 1)


class RepLKBlock(nn.Module):
    """Ding et al., Scaling Up Your Kernels to 31x31: a large filter beside a small one."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.large = nn.Conv2d(channels, channels, taps, padding=taps // 2, groups=channels)
        self.small = nn.Conv2d(channels, channels, 5, padding=2, groups=channels)
        self.activation = nn.GELU()
        self.project = nn.Conv2d(channels, channels, 1)

    def forward(self, input: Tensor) -> Tensor:
        normed = self.norm(input)
        return input + self.project(self.activation(self.large(normed) + self.small(normed)))
