"""Which of the two GPU techniques runs a depthwise stencil, and in which memory format."""

from types import ModuleType

from faltung.conv.gpu import banded, tiles
from faltung.conv.stencil import Apply, Stencil, Weights
from faltung.runtime.memory import Allocator

# From this many taps, what a channels-first kernel gains pays for transposing there and back.
_TRANSPOSING_PAYS_BANDED = 160
_TRANSPOSING_PAYS_TILES = 512


def prefers_channels_first(transposed: Stencil) -> bool:
    """Whether a channels-last problem is better run as `transposed`, on copies."""
    if banded.suits(transposed):
        return transposed.taps >= _TRANSPOSING_PAYS_BANDED
    return transposed.taps >= _TRANSPOSING_PAYS_TILES


def technique(stencil: Stencil) -> str:
    return str(_kernels(stencil).NAME)


def prepare_apply(stencil: Stencil, new_target: Allocator) -> Apply:
    return _kernels(stencil).prepare_apply(stencil, new_target)


def prepare_weights(stencil: Stencil, new_gradient: Allocator) -> Weights:
    return _kernels(stencil).prepare_weights(stencil, new_gradient)


def _kernels(stencil: Stencil) -> ModuleType:
    return banded if banded.suits(stencil) else tiles
