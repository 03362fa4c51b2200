"""Overlap-save: a long correlation as many circular ones, each of which fits in a cache.

source    ─────────────────────────────────────
tile 0    ████████████▒▒▒▒                          Each tile is read with a halo of taps - 1.
tile 1                ████████████▒▒▒▒              The sums that wrap around, which lie over
tile 2                            ████████████▒▒▒▒  the halo, are dropped.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.runtime import borders, modes
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Shape
from faltung.runtime.sizes import ceil_div

Place = tuple[slice, ...]
# Elements of a tile, unless the filter needs more. A CPU's stay near its L2; a GPU's fill the card.
_CPU_TILE, _GPU_TILE = 2**18, 2**24
# A tile is several filters long, so that little of it is halo: as many as keep it under a limit.
_FILTERS_IN_A_TILE, _LARGE_TILE = (8, 4), 2**21
_SHORT_LINE = 2048  # Torch transforms many lines of this length several times faster than one long.


class Tiling(NamedTuple):
    """The filtered axes are the last ones. Any before them are a batch."""

    axes: tuple[Axis, ...]
    steps: Shape  # the targets of a tile, along each axis
    size: Shape  # of its transform, along each filtered axis

    @classmethod
    def of(cls, batch: Shape, axes: Sequence[Axis], device: torch.device) -> "Tiling":
        room = _CPU_TILE if device.type == "cpu" else _GPU_TILE
        fits = _LARGE_TILE / math.prod(axis.taps for axis in axes)
        filters = next((count for count in _FILTERS_IN_A_TILE if count ** len(axes) <= fits), 2)
        steps, size = [0] * len(axes), [0] * len(axes)
        # Short axes first, since they leave their room to the others.
        order = sorted(range(len(axes)), key=lambda index: axes[index].length)
        for done, index in enumerate(order):
            length, taps = axes[index].length, axes[index].taps
            share = round(room ** (1 / (len(axes) - done)))
            wanted = max(share, filters * taps)
            size[index] = _transform_length(length, taps, wanted)
            steps[index], room = size[index] - taps + 1, max(room // size[index], 1)
        for length in reversed(batch):
            steps.insert(0, min(length, room))
            room //= steps[0]
        return cls((*(Axis(length, length) for length in batch), *axes), tuple(steps), tuple(size))

    @property
    def elements(self) -> int:
        """Of all transforms together."""
        dims, pairs = len(self.size), list(zip(self.axes, self.steps, strict=True))
        tiles = math.prod(-(-axis.length // step) for axis, step in pairs[-dims:])
        return tiles * math.prod((*self.size, *(axis.length for axis in self.axes[:-dims])))

    def places(self) -> Iterator[Place]:
        """The targets of each tile."""
        cuts = [
            [slice(start, min(start + step, axis.length)) for start in range(0, axis.length, step)]
            for axis, step in zip(self.axes, self.steps, strict=True)
        ]
        return itertools.product(*cuts)

    def read(self, source: Tensor, place: Place, cval: float, dtype: torch.dtype) -> Tensor:
        """All that these targets read. It may be a view of the source."""
        tile, margins, folded = source, list[int](), dict[int, Tensor]()
        for dim, (axis, part) in enumerate(zip(self.axes, place, strict=True)):
            start, stop = part.start - axis.padding, part.stop - axis.padding + axis.taps - 1
            first, last = max(start, 0), min(stop, axis.size)
            if axis.border == Border.CONSTANT or (first, last) == (start, stop):
                inside, before = max(last - first, 0), min(first, stop) - start
                tile = tile.narrow(dim, min(first, axis.size), inside)
                margins = [before, stop - start - before - inside, *margins]
            else:
                positions = torch.arange(start, stop, device=source.device)
                folded[dim] = borders.resolve(positions, axis.size, axis.border)
                margins = [0, 0, *margins]
        if folded:  # All axes at once: the first of several gathers would copy the others whole.
            dims, front = tuple(folded), tuple(range(len(folded)))
            grid = torch.meshgrid(*folded.values(), indexing="ij")
            tile = tile.movedim(dims, front)[grid].movedim(front, dims)
        tile = tile.to(dtype)
        return torch.constant_pad_nd(tile, margins, cval) if any(margins) else tile


class Transform:
    """Correlation of tiles with some weights, whose spectrum it keeps."""

    def __init__(self, weights: Tensor, size: Shape) -> None:
        self._taps = weights.shape[-len(size) :]
        line = max(fast_length(_FILTERS_IN_A_TILE[0] * self._taps[0]), _SHORT_LINE)
        self._cuts_line = len(size) == 1 and size[0] > 2 * line
        self._size = (line,) if self._cuts_line else size
        self._forward, self._inverse = _COMPLEX if weights.is_complex() else _REAL
        # The inverse transform's factor is in here, which saves a pass over each tile.
        spectrum = self._forward(weights.conj(), self._size, norm="forward")
        self._spectrum = spectrum.conj().resolve_conj()

    def __call__(self, tile: Tensor, batch: Place = ()) -> Tensor:
        """The sums of the windows within the tile. `batch` picks from a batch of weights."""
        spectrum, lengths = self._spectrum[batch], tile.shape[-len(self._size) :]
        counts = [length - taps + 1 for length, taps in zip(lengths, self._taps, strict=True)]
        if self._cuts_line:  # Overlap-save again, with the pieces as a batch.
            step = self._size[0] - self._taps[0] + 1
            pieces = F.pad(tile, (0, -counts[0] % step)).unfold(-1, self._size[0], step)
            sums = self._circular(pieces, spectrum.unsqueeze(-2))[..., :step].flatten(-2)
        else:
            sums = self._circular(tile, spectrum)
        for axis, count in enumerate(counts, -len(counts)):
            sums = sums.narrow(axis, 0, count)
        return sums

    def _circular(self, tile: Tensor, spectrum: Tensor) -> Tensor:
        multiply = Tensor.mul if modes.is_transformed() else Tensor.mul_  # `vmap` may widen it.
        product = multiply(self._forward(tile, self._size), spectrum)
        return self._inverse(product, self._size, norm="forward")


_REAL, _COMPLEX = (torch.fft.rfftn, torch.fft.irfftn), (torch.fft.fftn, torch.fft.ifftn)


def _transform_length(length: int, taps: int, wanted: int) -> int:
    """Of even tiles about so long. One tile fewer is worth a third more length, if that is less."""
    count = ceil_div(length, wanted - taps + 1)
    sizes = {n: fast_length(ceil_div(length, n) + taps - 1) for n in (count, count - 1) if n}
    fitting = (n for n, size in sizes.items() if n == count or 3 * size <= 4 * wanted)
    return sizes[min(fitting, key=lambda n: n * sizes[n])]


def fast_length(least: int) -> int:
    """The next length whose factors are twos, threes and fives, with enough twos for vectors."""
    twos = min(16, 1 << max(least.bit_length() - 3, 0))
    odd = (3**threes * 5**fives for threes in range(4) for fives in range(3))
    return min(part * max(twos, 1 << (-(-least // part) - 1).bit_length()) for part in odd)
