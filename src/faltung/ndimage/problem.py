"""A filter, described without its image.

Every function of this family is a sum of terms. A term is a chain of factors, and a factor is one
correlation over some axes:

    gaussian_filter     one term, with a factor for each axis
    correlate           one term, with one factor that spans several axes
    gaussian_laplace    a term for each axis
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.runtime import modes
from faltung.runtime.borders import Border

MOST_TAPS = 2**20  # in one factor
MOST_HOST_TAPS = 2048  # as float64, half of what a GPU kernel's arguments can hold


class Rounding(enum.Enum):
    """How a sum becomes an integer."""

    TRUNCATE = "truncate"  # toward zero, and wrapping around
    NEAREST = "nearest"  # half to even, and saturating


class Span(NamedTuple):
    """A factor's extent along one axis. Tap t of output i reads position `i + t - anchor`."""

    axis: int
    taps: int
    anchor: int
    border: Border


class Factor(NamedTuple):
    """Its weights are numbers in row-major order, or a tensor with an axis for each span."""

    spans: tuple[Span, ...]
    weights: tuple[float, ...] | Tensor
    divisor: int = 1  # applied last, so that a mean of integers is exact
    is_separable: bool = False  # if so, the weights are those of each span in turn

    @classmethod
    def of(cls, span: Span, weights: Sequence[float], divisor: int = 1) -> "Factor":
        if len(weights) > MOST_HOST_TAPS:
            return cls((span,), torch.tensor(weights, dtype=torch.float64, device="cpu"), divisor)
        return cls((span,), tuple(weights), divisor)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([span.taps for span in self.spans])

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple([span.axis for span in self.spans])

    def tensor(self) -> Tensor:
        if isinstance(self.weights, Tensor):
            return self.weights
        return torch.tensor(self.weights, dtype=torch.float64, device="cpu").reshape(self.shape)

    def divided(self) -> "Factor":
        """With the divisor in the weights, where no sum can overflow before it."""
        weights, divisor = self.weights, self.divisor
        if divisor == 1:
            return self
        if isinstance(weights, Tensor):
            return Factor(self.spans, weights / divisor)
        return Factor(self.spans, tuple([weight / divisor for weight in weights]))

    def on_host(self) -> "Factor":
        """With numbers in place of a tensor, if nothing is lost by that and nothing waits."""
        weights = self.weights
        if (
            isinstance(weights, Tensor)
            and weights.is_cpu
            and weights.numel() <= MOST_HOST_TAPS
            and not (weights.requires_grad or weights.is_complex())
            and modes.are_plain(weights)
        ):
            return self._replace(weights=tuple(weights.flatten().tolist()))
        return self


Term = tuple[Factor, ...]
IDENTITY = Factor((), (1.0,))


class Filter(NamedTuple):
    terms: tuple[Term, ...]
    cval: complex = 0.0  # each factor pads its own input with this, as in SciPy
    rounding: Rounding = Rounding.TRUNCATE
    is_magnitude: bool = False  # if so, the result is the root of the terms' summed squares

    @property
    def factors(self) -> list[Factor]:
        return [factor for term in self.terms for factor in term]

    @property
    def is_identity(self) -> bool:
        return self.terms[0][0] is IDENTITY and not self.is_sum

    @property
    def is_sum(self) -> bool:
        return len(self.terms) > 1 or self.is_magnitude

    @property
    def tensors(self) -> list[Tensor]:
        return [f.weights for term in self.terms for f in term if not isinstance(f.weights, tuple)]

    def with_tensors(self, others: Iterable[Any]) -> "Filter":
        """With these in the place of `tensors`."""
        rest = iter(others)

        def swapped(f: Factor) -> Factor:
            return f if isinstance(f.weights, tuple) else f._replace(weights=next(rest))

        return self._replace(terms=tuple([tuple(map(swapped, term)) for term in self.terms]))

    def on_host(self) -> "Filter":
        terms = [tuple([factor.on_host() for factor in term]) for term in self.terms]
        return self._replace(terms=tuple(terms))
