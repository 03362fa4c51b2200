"""What the kernel is told: at compile time, and with each call. Strides count elements."""

from typing import NamedTuple

from faltung.conv.problem import Pass
from faltung.runtime.borders import Border


class Tile(NamedTuple):
    """Of sums in registers."""

    rows: int
    cols: int


class Form(NamedTuple):
    """All that the kernel is specialised on."""

    pass_: Pass
    border: Border
    inputs: int  # in a group
    depth: int  # the weights of one output at one position: taps times inputs
    pitch: int  # between the windows in a thread's scratch
    tile: Tile


class Addresses(NamedTuple):
    input: int = 0
    weight: int = 0
    output: int = 0
    scratch: int = 0


class Axis(NamedTuple):
    size: int = 1  # of the input
    length: int = 1  # of the output
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    input_stride: int = 0
    weight_stride: int = 0  # between positions
    output_stride: int = 0


class Job(NamedTuple):
    """A task is a stripe of neighbouring positions, for a share of the samples."""

    addresses: Addresses
    first_stripe: int
    stripe_step: int
    stripe: int  # positions in one
    shares: int
    planes: Axis
    rows: Axis
    cols: Axis
    samples: int
    chunk: int  # samples whose windows the scratch holds
    groups: int
    outputs: int  # in a group
    input_sample_stride: int
    output_sample_stride: int
    output_channel_stride: int
    filter_stride: int
    scratch_per_thread: int
