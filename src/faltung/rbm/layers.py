"""Restricted Boltzmann machines of sigmoid units: dense, convolutional and labelled."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from faltung import conv, options
from faltung.errors import ArgumentError
from faltung.rbm.sampling import sample_bernoulli, sample_multinomial
from faltung.runtime.layout import Shape


class Parameters(NamedTuple):
    """A layer's parameters, or anything of their shapes."""

    weight: Tensor
    hidden_bias: Tensor
    visible_bias: Tensor


class Layer(nn.Module, abc.ABC):
    """What all machines share. Private methods take the parameters, which fast PCD replaces."""

    def __init__(
        self, visible: Shape, hidden: Shape, weight: Shape, generator: Generator | None
    ) -> None:
        super().__init__()
        self.visible_shape, self.hidden_shape = visible, hidden
        drawn = torch.empty(weight, device=None if generator is None else generator.device)
        nn.init.xavier_uniform_(drawn, generator=generator)
        self.weight = nn.Parameter(drawn.to(torch.get_default_device()))
        self.hidden_bias = nn.Parameter(torch.zeros(hidden[0]))
        self.visible_bias = nn.Parameter(torch.zeros(visible))

    def up(self, visible: Tensor) -> Tensor:
        """The probability of each hidden unit, (N, *hidden_shape).

        Args:
            visible: (N, *visible_shape). A dense layer flattens any shape with as many units.

        Raises:
            ArgumentError: if it is not such a tensor, on the layer's device.

        >>> RBM(4, 3).up(torch.ones(2, 4)).shape
        torch.Size([2, 3])
        """
        return self._up(self._checked("visible", visible, self.visible_shape), self._slow)

    def down(self, hidden: Tensor) -> Tensor:
        """The probability of each visible unit, (N, *visible_shape).

        `hidden` is (N, *hidden_shape). The errors are those of `up`.

        >>> RBM(4, 3).down(torch.ones(2, 3)).shape
        torch.Size([2, 4])
        """
        return self._down(self._checked("hidden", hidden, self.hidden_shape), self._slow)

    def free_energy(self, visible: Tensor) -> Tensor:
        """-log Σ_h exp(-E(v, h)) for each sample, (N,).

        `visible` and the errors are as for `up`.

        >>> RBM(4, 3).free_energy(torch.ones(2, 4)).shape
        torch.Size([2])
        """
        visible = self._checked("visible", visible, self.visible_shape)
        logits = self._hidden_logits(visible, self._slow)
        hidden_term = F.softplus(logits, threshold=40).flatten(1).sum(1)
        return -self._visible_term(visible) - hidden_term

    def forward(self, visible: Tensor) -> Tensor:
        return self.up(visible)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._arguments().items())

    @property
    def _slow(self) -> Parameters:
        return Parameters(self.weight, self.hidden_bias, self.visible_bias)

    def _checked(self, name: str, units: Any, shape: Shape) -> Tensor:
        """A dense layer takes any feature maps of the right size."""
        if not isinstance(units, Tensor):
            raise ArgumentError(f"{name} must be a torch.Tensor, not {type(units).__name__}")
        given = tuple(units.shape)
        if len(given) < 2 or shape not in (given[1:], (math.prod(given[1:]),)):
            raise ArgumentError(f"{name} must be a batch of shape {shape} each, not {given}")
        if units.device != self.weight.device:
            raise ArgumentError(f"{name} is on {units.device}, the layer on {self.weight.device}")
        return units.reshape(len(units), *shape).to(self.weight.dtype)

    def _up(self, visible: Tensor, parameters: Parameters) -> Tensor:
        return self._hidden_logits(visible, parameters).sigmoid_()

    def _visible_term(self, visible: Tensor) -> Tensor:
        return (visible * self.visible_bias).flatten(1).sum(1)

    def _sample_visible(self, probabilities: Tensor, generator: Generator | None) -> Tensor:
        return sample_bernoulli(probabilities, generator)

    @abc.abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """What the constructor needs to make this layer again."""

    @abc.abstractmethod
    def _hidden_logits(self, visible: Tensor, parameters: Parameters) -> Tensor: ...

    @abc.abstractmethod
    def _down(self, hidden: Tensor, parameters: Parameters) -> Tensor: ...

    @abc.abstractmethod
    def _correlate(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """For each weight, the sum of the products of the units that it joins."""


class RBM(Layer):
    """Every visible unit joined to every hidden one. `weight` is (hidden, visible).

    Args:
        visible, hidden: the numbers of units.
        generator: draws the first weights. By default that is torch's global one.

    Raises:
        ArgumentError: if a number is not a positive integer.

    >>> RBM(784, 100).up(torch.rand(8, 1, 28, 28)).shape
    torch.Size([8, 100])
    """

    def __init__(self, visible: int, hidden: int, *, generator: Generator | None = None) -> None:
        visible = options.integer("visible", visible, least=1)
        hidden = options.integer("hidden", hidden, least=1)
        super().__init__((visible,), (hidden,), (hidden, visible), generator)

    def _arguments(self) -> dict[str, Any]:
        return {"visible": self.visible_shape[0], "hidden": self.hidden_shape[0]}

    def _hidden_logits(self, visible: Tensor, parameters: Parameters) -> Tensor:
        return F.linear(visible, parameters.weight, parameters.hidden_bias)

    def _down(self, hidden: Tensor, parameters: Parameters) -> Tensor:
        return torch.addmm(parameters.visible_bias, hidden, parameters.weight).sigmoid_()

    def _correlate(self, visible: Tensor, hidden: Tensor) -> Tensor:
        return hidden.T @ visible


class LabelledRBM(RBM):
    """The top of a belief network. Its visible units are a one-hot label, and then the features.

    Args:
        classes, features, hidden: the numbers of units. `weight` is (hidden, classes + features).
        label_gain: multiplies the label's input to the hidden units, so that it is not drowned by
            the features.
        generator: draws the first weights. By default that is torch's global one.

    Raises:
        ArgumentError: if a number of units is not a positive integer, or the gain is negative.

    >>> top = LabelledRBM(10, 200, 500)
    >>> top.scores(torch.rand(8, 200)).shape
    torch.Size([8, 10])
    """

    def __init__(
        self,
        classes: int,
        features: int,
        hidden: int,
        label_gain: float = 10,
        *,
        generator: Generator | None = None,
    ) -> None:
        classes = options.integer("classes", classes, least=1)
        features = options.integer("features", features, least=1)
        super().__init__(classes + features, hidden, generator=generator)
        self.classes, self.features = classes, features
        self.label_gain = options.number("label_gain", label_gain, least=0)

    def join(self, labels: Tensor, features: Tensor) -> Tensor:
        """The visible units, (N, classes + features).

        `labels` are the indices of classes, (N,). `features` and the errors are as for `scores`.

        >>> LabelledRBM(2, 3, 8).join(torch.tensor([1]), torch.zeros(1, 3))
        tensor([[0., 1., 0., 0., 0.]])
        """
        features = self._checked("features", features, (self.features,))
        return torch.cat([F.one_hot(labels.long(), self.classes).to(features.dtype), features], 1)

    def scores(self, features: Tensor) -> Tensor:
        """The log-probability of each class up to a constant, (N, classes).

        Args:
            features: (N, features), or any shape with as many units in a sample.

        Raises:
            ArgumentError: if it is not such a tensor, on the layer's device.

        >>> LabelledRBM(2, 3, 8).scores(torch.zeros(5, 3)).shape
        torch.Size([5, 2])
        """
        features = self._checked("features", features, (self.features,))
        by_label, by_feature = self._split(self.weight)
        logits = F.linear(features, by_feature, self.hidden_bias)[:, None]
        hidden_term = F.softplus(logits + self.label_gain * by_label.T, threshold=40).sum(2)
        return self.label_gain * self.visible_bias[: self.classes] + hidden_term

    def _split(self, visible: Tensor) -> tuple[Tensor, Tensor]:
        return visible[..., : self.classes], visible[..., self.classes :]

    def _arguments(self) -> dict[str, Any]:
        sizes = {"classes": self.classes, "features": self.features}
        return {**sizes, "hidden": self.hidden_shape[0], "label_gain": self.label_gain}

    def _hidden_logits(self, visible: Tensor, parameters: Parameters) -> Tensor:
        # The gain is on the slow weights alone.
        label, by_label = self._split(visible)[0], self._split(self.weight)[0]
        once = super()._hidden_logits(visible, parameters)
        return torch.addmm(once, label, by_label.T, alpha=self.label_gain - 1)

    def _visible_term(self, visible: Tensor) -> Tensor:
        label_term, feature_term = self._split(visible * self.visible_bias)
        return self.label_gain * label_term.sum(1) + feature_term.sum(1)

    def _down(self, hidden: Tensor, parameters: Parameters) -> Tensor:
        logits = torch.addmm(parameters.visible_bias, hidden, parameters.weight)
        label, features = self._split(logits)
        return torch.cat([label.softmax(1), features.sigmoid()], 1)

    def _sample_visible(self, probabilities: Tensor, generator: Generator | None) -> Tensor:
        label, features = self._split(probabilities)
        label = sample_multinomial(label, generator=generator)
        return torch.cat([label, sample_bernoulli(features, generator)], 1)


_PASSES: dict[int, tuple[Any, Any, Any]] = {
    1: (conv.conv1d, conv.conv_transpose1d, conv.conv1d_weight),
    2: (conv.conv2d, conv.conv_transpose2d, conv.conv2d_weight),
    3: (conv.conv3d, conv.conv_transpose3d, conv.conv3d_weight),
}


class ConvRBM(Layer):
    """Hidden feature maps that are a convolution, unpadded, of visible ones of `input_size`.

    `weight` is (out_channels, in_channels, *kernel_size). `hidden_bias` has a value for each
    filter, and `visible_bias` for each channel and position.

    Args:
        in_channels, out_channels: the numbers of visible and of hidden feature maps.
        input_size: one to three lengths. It decides whether the layer is 1D, 2D or 3D.
        kernel_size, stride: one integer, or one for each axis.
        generator: draws the first weights. By default that is torch's global one.

    Raises:
        ArgumentError: if a size is not a positive integer, or the filter exceeds the input.

    >>> layer = ConvRBM(1, 48, (30, 30, 30), kernel_size=6, stride=2)
    >>> layer.down(layer.up(torch.rand(2, 1, 30, 30, 30))).shape, layer.hidden_shape
    (torch.Size([2, 1, 30, 30, 30]), (48, 13, 13, 13))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Sequence[int],
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        *,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(input_size, tuple | list) or len(input_size) not in _PASSES:
            raise ArgumentError(
                f"input_size must be one to three sizes, such as (28, 28), not {input_size!r}"
            )
        dims = len(input_size)
        inputs = options.integer("in_channels", in_channels, least=1)
        outputs = options.integer("out_channels", out_channels, least=1)
        size = options.per_axis("input_size", input_size, dims, least=1)
        taps = options.per_axis("kernel_size", kernel_size, dims, least=1)
        steps = options.per_axis("stride", stride, dims, least=1)
        room = [length - reach for length, reach in zip(size, taps, strict=True)]
        if min(room) < 0:
            raise ArgumentError(f"kernel_size {taps} must fit into input_size {size}")
        moves, unread = zip(*map(divmod, room, steps), strict=True)
        hidden = (outputs, *(count + 1 for count in moves))
        super().__init__((inputs, *size), hidden, (outputs, inputs, *taps), generator)
        self.kernel_size, self.stride, self._unread = taps, steps, unread
        self._fprop, self._dgrad, self._wgrad = _PASSES[dims]

    def _arguments(self) -> dict[str, Any]:
        channels = {"in_channels": self.visible_shape[0], "out_channels": self.hidden_shape[0]}
        sizes = {"input_size": self.visible_shape[1:], "kernel_size": self.kernel_size}
        return {**channels, **sizes, "stride": self.stride}

    def _hidden_logits(self, visible: Tensor, parameters: Parameters) -> Tensor:
        return self._fprop(visible, parameters.weight, parameters.hidden_bias, self.stride)

    def _up(self, visible: Tensor, parameters: Parameters) -> Tensor:
        weight, bias, _ = parameters
        return self._fprop(visible, weight, bias, self.stride, activation="sigmoid")

    def _down(self, hidden: Tensor, parameters: Parameters) -> Tensor:
        epilogue = {"residual": parameters.visible_bias, "activation": "sigmoid"}
        return self._dgrad(
            hidden, parameters.weight, stride=self.stride, output_padding=self._unread, **epilogue
        )

    def _correlate(self, visible: Tensor, hidden: Tensor) -> Tensor:
        return self._wgrad(visible, self.weight.shape, hidden, self.stride)

    def _sees_data(self, visible: Tensor) -> Tensor:
        """Whether the window of each hidden position holds anything, (N, 1, *positions)."""
        ones = visible.new_ones(1, 1, *self.kernel_size)
        largest = visible.amax(1, keepdim=True) if visible.shape[1] > 1 else visible
        return self._fprop(largest, ones, None, self.stride) > 0
