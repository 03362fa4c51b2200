"""A TC-BNN network as a module, and its weight file."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faltung import binary
from faltung.binary import BitTensor
from faltung.compat.tcbnn import architectures, numbers
from faltung.compat.tcbnn.architectures import Placed
from faltung.errors import ArgumentError
from faltung.pooling import Pool, kernel_for
from faltung.runtime import files, machines
from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand
from faltung.runtime.torch_compat import Castable

_HALVING = Axis(taps=2, stride=2, padding=0)
_WIDE_LIMIT = 2**30  # of a first layer's sums, which leaves int32 room for all that is added


class _Layer(Castable):
    vectors: Tensor

    def __init__(self, placed: Placed, weight: Tensor, vectors: Tensor) -> None:
        """`weight` is in the file's order."""
        super().__init__()
        self.placed = placed
        self.set_extra_state(weight)
        self.register_buffer("vectors", vectors.view(placed.vectors, -1))

    def forward(
        self, input: BitTensor | Tensor, shortcut: Tensor | None, is_narrow: bool
    ) -> tuple[Any, Any]:
        """Shortcuts are int16 if `is_narrow`, and otherwise int32."""
        layer = self.placed.layer
        operands = (input, self.weight, layer.stride, (self.placed.padding,) * 2)
        if self.placed.is_last:
            return binary.conv2d(*operands, scale=self.vectors[0], bias=self.vectors[1]), None
        result = binary.conv2d(
            *operands,
            residual=self._fitted(shortcut) if layer.adds_shortcut else None,
            pool=layer.pool,
            threshold=self.vectors[0],
            keep_value=layer.saves_shortcut,
            dtype=torch.int16 if is_narrow else None,
        )
        if not layer.saves_shortcut:
            return result, shortcut
        bits, sums = result
        if sums.is_floating_point():
            sums = sums.clamp_(-_WIDE_LIMIT, _WIDE_LIMIT).int()
        return bits, sums

    def _fitted(self, shortcut: Any) -> Tensor:
        """A stage that widens also halves the size. The new channels get no shortcut."""
        if not (added := self.placed.layer.outputs - shortcut.shape[1]):
            return shortcut
        if run := kernel_for(Pool(_HALVING, _HALVING, added=added), Operand.at(shortcut)):
            return run(shortcut)
        nhwc = shortcut.movedim(1, -1)
        rows = torch.maximum(nhwc[:, ::2], nhwc[:, 1::2])
        return F.pad(torch.maximum(rows[:, :, ::2], rows[:, :, 1::2]), (0, added)).movedim(-1, 1)

    def get_extra_state(self) -> Tensor:
        return self.weight.unpack(torch.int8).permute(2, 3, 1, 0)

    def set_extra_state(self, state: Tensor) -> None:
        bits = binary.pack(state.reshape(self.placed.weight_shape).permute(3, 2, 0, 1))
        self.weight = bits.to(getattr(self, "vectors", state).device)

    def _cast(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        """Follows a change of device but not of type, which would round the thresholds."""
        self.vectors = self.vectors.to(fn(self.vectors).device)
        self.weight = self.weight.to(self.vectors.device)
        return self

    def extra_repr(self) -> str:
        layer = self.placed.layer
        return f"{tuple(self.weight.shape)}, stride={layer.stride}, pool={layer.pool}"


class Network(nn.Module):
    """Normalised float images, (N, 3, H, W) or for the MLP (N, 784), to logits.

    `load` and `random` make one, and `random` has an example. A call raises `ArgumentError` for
    images of another size than the network's.
    """

    _may_saturate = False

    def __init__(self, name: str, tensors: list[Tensor]) -> None:
        super().__init__()
        self.name = name
        self.layers = nn.ModuleList(
            map(_Layer, architectures.layers(name), tensors[::2], tensors[1::2])
        )
        _check_thresholds(self)
        self.register_load_state_dict_post_hook(_check_thresholds)  # type: ignore[no-untyped-call]

    def forward(self, input: Tensor) -> Tensor:
        wanted = architectures.sample_shape(self.name)
        if not isinstance(input, Tensor) or input.shape[1:] != wanted:
            given = tuple(input.shape) if isinstance(input, Tensor) else type(input).__name__
            sizes = ", ".join(map(str, wanted))
            raise ArgumentError(f"input of {self.name} must have shape (N, {sizes}), not {given}")
        x: Any = input if input.dim() == 4 else binary.pack(input[..., None, None])
        # On a GPU, the shortcuts' traffic bounds a ResNet's speed.
        shortcut, is_narrow = None, self._may_saturate and machines.has_gpu_kernels(input.device)
        for layer in self.layers:
            x, shortcut = layer(x, shortcut, is_narrow)
        return x.flatten(1)


def _check_thresholds(network: Network, *_: object) -> None:
    """Notes whether shortcuts in int16, which saturates, give the same bits for any pixels.

    A layer moves a shortcut by at most its number of taps. So one that has saturated stays beyond
    every threshold that is far enough from the end of the range, as its true value does.
    """
    layers: list[Any] = [*network.layers]
    adding = [layer for layer in layers if layer.placed.layer.adds_shortcut]
    room = 2**15 - 1 - sum(math.prod(layer.placed.weight_shape[:3]) for layer in adding)
    network._may_saturate = all(layer.vectors.abs().max() < room for layer in adding)


def load(name: str, path: str | os.PathLike[str]) -> Network:
    """The network in a weight file, on the CPU. `save` has an example.

    Args:
        name: one of `NAMES`. A file does not say which network it holds.
        path: a text file of numbers, between white space or commas.

    Raises:
        ArgumentError: if `name` is unknown, or the file holds anything but numbers, or too many or
            too few of them.
    """
    arrays = numbers.read(Path(path), _sections(name), name)
    signs = [array.view(np.int8) - 1 if array.dtype == bool else array for array in arrays]
    return Network(name, list(map(torch.from_numpy, signs)))


def save(network: Network, path: str | os.PathLike[str]) -> None:
    """Writes a weight file, a number to a line.

    Raises:
        ArgumentError: if `network` is not a `Network`, or `path` cannot be written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(random("mnist_mlp"), f"{folder}/weights.csv")
    ...     load("mnist_mlp", f"{folder}/weights.csv").name
    'mnist_mlp'
    """
    if not isinstance(network, Network):
        raise ArgumentError(f"network must be a tcbnn.Network, not {type(network).__name__}")
    files.check_writable("path", Path(path))
    lines, parts = np.array([b"-1\n", b" 1\n"]), []
    for layer in network.layers:
        assert isinstance(layer, _Layer)
        parts.append(lines[(layer.get_extra_state() > 0).byte().cpu().numpy()].tobytes())
        parts.append("".join(f"{x:.9g}\n" for x in layer.vectors.flatten().tolist()).encode())
    files.write_atomically(Path(path), b"".join(parts))


def random(name: str) -> Network:
    """The network of that name with random weights and thresholds, from torch's generator.

    Raises:
        ArgumentError: if `name` is not one of `NAMES`.

    >>> random("mnist_mlp")(torch.randn(5, 784)).shape
    torch.Size([5, 10])
    """
    tensors = []
    for placed in architectures.layers(name):
        spread = 1 if placed.is_last else math.sqrt(math.prod(placed.weight_shape[:3])) / 4
        tensors.append(torch.randint(-1, 1, placed.weight_shape, dtype=torch.int8))
        tensors.append(spread * torch.randn(placed.vectors * placed.layer.outputs))
    return Network(name, tensors)


def _sections(name: str) -> list[tuple[int, bool]]:
    sections = []
    for placed in architectures.layers(name):
        sections.append((math.prod(placed.weight_shape), True))
        sections.append((placed.vectors * placed.layer.outputs, False))
    return sections
