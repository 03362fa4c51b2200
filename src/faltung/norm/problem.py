"""A norm without its tensors.

Batch, instance and group norm differ only in which (sample, channel) pairs share their statistics.
Such pairs are a set. Each norm is then `(x - mean) · scale + shift`, with coefficients from a table
that has an entry for each channel, and for each sample too unless all samples are alike.
"""

import ast
import enum
from typing import Any, NamedTuple

import torch

from faltung.fusion.activations import IDENTITY, Activation
from faltung.runtime.layout import Shape

_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")


class Kind(enum.StrEnum):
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

    def table_shape(self, shape: Shape) -> Shape:
        """Of one coefficient, for an input of this shape."""
        return (shape[0] if self.is_per_sample else 1, shape[1], *[1] * (len(shape) - 2))

    @property
    def text(self) -> str:
        """For an operator's argument. Compiled code passes one string faster than seven values."""
        dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        return repr((str(self.kind), *self[1:5], self.activation.text, dtype))

    @classmethod
    def parse(cls, text: str) -> "Norm":
        *options, activation, dtype = ast.literal_eval(text)
        return cls._make((*options, Activation.parse(activation), dtype and getattr(torch, dtype)))


class Table(NamedTuple):
    """The coefficients: tensors, or buffers of a plan. Kernels keep them as rows of one tensor."""

    mean: Any
    scale: Any
    shift: Any
    variance: Any = None
