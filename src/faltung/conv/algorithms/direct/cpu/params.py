"""The kernels' parameters: at compile time, and at run time. Strides count elements.

A pixel's window is a row of a matrix product. It is made of lines: one for each row of the filter,
with the channels of its taps side by side. A panel is a few vectors of a group's outputs.

    filters    [group][panel][line][tap in the line][input][output in the panel]
    windows    [pixel in the block][line in the slab][tap in the line][input]
    sums       [panel][pixel in the block][output in the panel]

The last two are in a thread's scratch.
"""

from typing import Any, NamedTuple

from faltung.conv.algorithms.direct.correlation import Line
from faltung.fusion.activations import Activation
from faltung.runtime.borders import Border

TERMS = ("mean", "scale", "shift", "gate")  # of a prologue, that the kernel fuses


class Form(NamedTuple):
    """All that the kernel is specialised on."""

    border: Border
    terms: tuple[str, ...]  # those that it has, and "beside"
    before: Activation
    has_residual: bool
    after: Activation


class FeatureMap(NamedTuple):
    """One whose channels are adjacent, and whose pixels are evenly spaced."""

    address: Any = None
    sample_stride: int = 0
    pixel_stride: int = 0


class Terms(NamedTuple):
    mean: FeatureMap
    scale: FeatureMap
    shift: FeatureMap
    gate: FeatureMap


class Channels(NamedTuple):
    groups: int
    inputs: int  # in a group
    outputs: int
    panels: int

    def first_vector(self, panel: Any, lanes: int) -> Any:
        """Panels differ by at most one vector."""
        return (self.outputs + lanes - 1) // lanes * panel // self.panels


class Sharing(NamedTuple):
    """A task is one block of pixels, for one group and one run of its panels."""

    block: int
    runs: int
    slab: int  # lines that are gathered at once, or 0 if the source is read where it lies
    window_pitch: int
    sum_pitch: int  # between panels, or 0 if one is finished before the next begins
    scratch_per_thread: int


class Params(NamedTuple):
    source: FeatureMap
    beside: FeatureMap
    target: FeatureMap
    residual: FeatureMap
    terms: Terms
    bias: Any
    filters: Any
    scratch: Any
    multiply: Any
    planes: Line
    rows: Line
    cols: Line
    channels: Channels
    own_channels: int  # of the source, which come before those beside it
    pixels: int
    sharing: Sharing


class Weight(NamedTuple):
    data: Any  # at the first tap
    group_stride: int
    output_stride: int
    input_stride: int


class FiltersParams(NamedTuple):
    weight: Weight
    filters: Any
    planes: Line
    rows: Line
    cols: Line
    channels: Channels
