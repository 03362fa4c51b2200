"""A norm without its tensors.

Batch, instance and group norm differ only in which (sample, channel) pairs share their statistics.
Such pairs are a set. Each norm is then `(x - mean) · scale + shift`, with coefficients from a table
that has an entry for each channel, and for each sample too unless all samples are alike.
"""

import ast
import math
from typing import Any, NamedTuple

import torch

from faltung.fusion.activations import IDENTITY, Activation
from faltung.runtime.layout import Operand, Shape

_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")


class Kind:
    """Plain strings, since they are arguments of operators."""

    BATCH = "batch"
    INSTANCE = "instance"
    GROUP = "group"


class Norm(NamedTuple):
    kind: str = Kind.BATCH
    groups: int = 1  # of a group norm
    uses_input_stats: bool = True  # and otherwise the running statistics
    momentum: float = 0.1
    eps: float = 1e-5
    activation: Activation = IDENTITY
    dtype: torch.dtype | None = None  # of the result, if it is not the input's

    @property
    def is_per_sample(self) -> bool:
        return self.uses_input_stats and self.kind != Kind.BATCH

    @property
    def keeps_output(self) -> bool:
        """Whether backward, given a residual, reads the output. It otherwise reads the residual."""
        return self.activation.name in _PIECEWISE_LINEAR and not self.activation.needs_input

    def set_channels(self, channels: int) -> int:
        return channels // self.groups if self.kind == Kind.GROUP else 1

    def set_elements(self, shape: Shape) -> int:
        samples = 1 if self.is_per_sample else shape[0]
        return samples * self.set_channels(shape[1]) * math.prod(shape[2:])

    def output(self, input: Operand) -> Operand:
        return like(input, self.dtype)

    def table(self, input: Operand) -> Operand:
        """The four coefficients, stacked."""
        one = statistic(input, self.is_per_sample)
        return one.dense(False, (len(Table._fields), *one.shape))

    @property
    def text(self) -> str:
        """For an operator's argument. Compiled code passes one string faster than seven values."""
        dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        return repr((*self[:5], self.activation.text, dtype))

    @classmethod
    def parse(cls, text: str) -> "Norm":
        *options, activation, dtype = ast.literal_eval(text)
        return cls._make((*options, Activation.parse(activation), dtype and getattr(torch, dtype)))


class Table(NamedTuple):
    """The coefficients: tensors, or buffers of a plan. A whole norm stacks them in one tensor."""

    mean: Any
    scale: Any
    shift: Any
    variance: Any = None

    @property
    def is_per_sample(self) -> bool:
        """Of a table of buffers."""
        return self.mean.layout.shape[0] > 1


def like(given: Operand, dtype: torch.dtype | None = None) -> Operand:
    """A dense vector, or a dense feature map in the same format."""
    is_channels_last = len(given.shape) > 1 and given.is_channels_last
    return given._replace(dtype=dtype or given.dtype).dense(is_channels_last)


def statistic(input: Operand, is_per_sample: bool = True) -> Operand:
    """A float for each channel, and perhaps for each sample, which broadcasts to the input."""
    samples, channels, *size = input.shape
    shape = (samples if is_per_sample else 1, channels, *[1] * len(size))
    return input._replace(dtype=torch.float32).dense(False, shape)
