"""Binary layers that train, in floats. `faltung.freeze` turns them into bits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faltung.binary.arguments import check_pad_value
from faltung.binary.signs import SURROGATES, sign
from faltung.errors import ArgumentError, check_model, one_of
from faltung.fusion.stages import per_channel
from faltung.runtime import interception, torch_compat
from faltung.runtime.devices import for_float64

__all__ = ["BinaryConv2d", "BinaryLinear", "ShiftedPReLU", "Sign", "clip_weights"]


class Sign(nn.Module):
    """+1 where `x + shift >= 0`, and otherwise -1.

    Args:
        surrogate: the slope that backpropagation takes. "clipped" is 1 on |x| <= 1, "approx_sign"
            is 2 - 2|x| there, and "swish_sign" is that of SwishSign with β = 5.
        channels: if given, each of so many on axis 1 learns a `shift`, as in ReActNet.

    Raises:
        ArgumentError: if `surrogate` is none of those.

    >>> Sign()(torch.tensor([-0.5, 0.0, 3.0]))
    tensor([-1.,  1.,  1.])
    """

    def __init__(self, surrogate: str = "clipped", channels: int | None = None) -> None:
        super().__init__()
        self.surrogate = one_of("surrogate", surrogate, SURROGATES)
        self.shift = None if channels is None else nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        shifted = x if self.shift is None else x + per_channel(self.shift, x.dim() - 2)
        return sign(shifted, self.surrogate)

    def extra_repr(self) -> str:
        return repr(self.surrogate) + ("" if self.shift is None else f", {len(self.shift)}")


class ShiftedPReLU(nn.Module):
    """ReActNet's activation, `prelu(x + before, slope) + after`, all three learned per channel.

    It takes (N, `channels`, ...), and keeps that shape.

    >>> ShiftedPReLU(2)(torch.tensor([[-4.0, 4.0]])).tolist()
    [[-1.0, 4.0]]
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.before, self.after = (nn.Parameter(torch.zeros(channels)) for _ in range(2))
        self.slope = nn.Parameter(torch.full((channels,), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        shifted = x + per_channel(self.before, x.dim() - 2)
        return F.prelu(shifted, self.slope) + per_channel(self.after, x.dim() - 2)

    def extra_repr(self) -> str:
        return str(len(self.slope))


class _Binary(nn.Module):
    """`sums * magnitudes + bias`, where the sums are of the weight's signs."""

    weight: Tensor
    bias: Any

    def __init__(
        self,
        *args: Any,
        binarize_input: bool = True,
        scaled: bool = False,
        surrogate: str = "clipped",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.binarize_input, self.scaled = binarize_input, scaled
        self.surrogate = one_of("surrogate", surrogate, SURROGATES)

    def _magnitudes(self) -> Tensor:
        """mean|W| of each filter. In float64 the mean of equal numbers is that number exactly."""
        sizes = self.weight.abs().flatten(1).to(for_float64(self.weight.device))
        return sizes.mean(1, dtype=torch.float64).to(self.weight.dtype).to(self.weight.device)

    def _operands(self, input: Tensor) -> tuple[Tensor, Tensor]:
        signs = sign(input, self.surrogate) if self.binarize_input else input
        return signs, sign(self.weight, "clipped")

    def _finish(self, sums: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self.scaled:
            sums = sums * self._magnitudes().view(shape)
        return sums if self.bias is None else sums + self.bias.view(shape)

    def extra_repr(self) -> str:
        options = ("binarize_input", "scaled", "surrogate")
        return ", ".join([super().extra_repr(), *(f"{o}={getattr(self, o)!r}" for o in options)])


class BinaryConv2d(_Binary, nn.Conv2d):
    """`torch.nn.Conv2d` on the signs of its input and of its float `weight`.

    Its shapes are torch's. It takes torch's arguments, and these by name:

    Args:
        binarize_input: False for a first layer, or after a `Sign`.
        scaled: whether each filter's sums are multiplied by its mean|W|, as in XNOR-Net.
        surrogate: for the input's sign, as for `Sign`. The weight's is "clipped".
        pad_value: what lies outside the image: 0, 1 as in Larq, or -1.

    Raises:
        ArgumentError: for another `surrogate` or `pad_value`, or if a `pad_value` other than 0
            comes with a `padding_mode` other than "zeros".

    >>> BinaryConv2d(1, 1, 2, bias=False)(torch.randn(1, 1, 2, 2)).item() in (-4, -2, 0, 2, 4)
    True
    """

    def __init__(self, *args: Any, pad_value: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pad_value = check_pad_value(pad_value)
        if pad_value and self.padding_mode != "zeros":
            raise ArgumentError(f"pad_value needs padding_mode='zeros', not {self.padding_mode!r}")

    def forward(self, input: Tensor) -> Tensor:
        input, weight = self._operands(input)
        padding: Any = self.padding
        if self.pad_value or self.padding_mode != "zeros":
            mode = "constant" if self.pad_value else self.padding_mode
            input, padding = F.pad(input, torch_compat.pad_amounts(self), mode, self.pad_value), 0
        # Under `enable`, Winograd could run it, whose sums are no longer whole numbers.
        steps = (self.stride, padding, self.dilation, self.groups)
        sums = interception.past(F.conv2d, input, weight, None, *steps)
        return self._finish(sums, (-1, 1, 1))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pad_value={self.pad_value}"


class BinaryLinear(_Binary, nn.Linear):
    """`torch.nn.Linear` on the signs of its input and of its float `weight`.

    It takes (..., in_features) and gives (..., out_features). Beside torch's arguments it takes
    `binarize_input`, `scaled` and `surrogate`, as `BinaryConv2d` does.

    Raises:
        ArgumentError: for an unknown `surrogate`.

    >>> BinaryLinear(64, 10, scaled=True)(torch.randn(2, 64)).shape
    torch.Size([2, 10])
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(F.linear(*self._operands(input)), (-1,))


@torch.no_grad()
def clip_weights(model: nn.Module) -> None:
    """Clamps the weights of `model`'s binary layers to ±1, past which they get no gradient.

    Call it after each step of the optimizer. A parametrized weight is left as it is.

    Raises:
        ArgumentError: if `model` is not a `torch.nn.Module`.

    >>> layer = BinaryLinear(2, 1)
    >>> layer.weight.data = torch.tensor([[-3.0, 0.5]])
    >>> clip_weights(layer)
    >>> layer.weight.tolist()
    [[-1.0, 0.5]]
    """
    check_model(model)
    for layer in model.modules():
        if isinstance(layer, _Binary):
            layer.weight.clamp_(-1, 1)
