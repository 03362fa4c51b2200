"""The kernels' parameters: at compile time, and at run time. Strides count elements.

A panel is a few vectors of outputs, and a block is a run of tiles:

    filters    [panel][slab][input][output in the panel]
    patches    [element][tile in the block][input]                    in a thread's scratch
    sums       [element][tile in the block][output in the panel]      likewise

The slabs of a panel are the 36 elements, then the 9 taps as they were, for direct sums. The last
has a `Summary` of the filters for each stretch of the inputs.
"""

from typing import Any, NamedTuple

from faltung.conv.algorithms.winograd.correlation import ELEMENTS, Filters, Planes, Tiles
from faltung.conv.feature_maps import View
from faltung.fusion.activations import Activation
from faltung.runtime.borders import Border

FIRST_TAP_SLAB = ELEMENTS
SUMMARY_SLAB = FIRST_TAP_SLAB + 9
SLABS = SUMMARY_SLAB + 1
SUMMARY_INPUTS = 64  # in a stretch, which is also a task of the filters' transform


class Form(NamedTuple):
    """All that the kernel is specialised on. Channels that lie apart are moved one by one."""

    vectors: int  # in a panel
    border: Border
    activation: Activation
    has_bias: bool
    has_residual: bool
    source_lies_apart: bool
    target_lies_apart: bool
    residual_lies_apart: bool


class Addresses(NamedTuple):
    source: Any
    filters: Any
    bias: Any
    residual: Any
    target: Any
    scratch: Any
    multiply: Any


class Sharing(NamedTuple):
    """A task is one block for one run of the panels."""

    block: int  # tiles in one
    runs: int
    tile_pitch: int  # in the patches
    patch_pitch: int  # between elements
    sum_pitch: int
    scratch_per_thread: int


class Params(NamedTuple):
    addresses: Addresses
    sharing: Sharing
    source: View
    target: View
    residual: View
    planes: Planes
    tiles: Tiles
    bias_stride: int
    filter_pitch: int  # between slabs


class FiltersParams(NamedTuple):
    weight: Any
    transformed: Any
    filters: Filters
    planes: Planes
    pitch: int  # between slabs
