"""Checking SciPy's arguments. Torch's compiler traces this."""

import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from faltung.errors import ArgumentError, ArgumentTypeError, one_of
from faltung.ndimage.problem import MOST_TAPS, Rounding, Span
from faltung.runtime.borders import Border

_BORDERS = {border.name.lower(): border for border in Border} | {
    "grid-mirror": Border.REFLECT,
    "grid-wrap": Border.WRAP,
    "grid-constant": Border.CONSTANT,
}
_ROUNDINGS = {rounding.value: rounding for rounding in Rounding}


def axis(value: Any, dims: int) -> int:
    if dims == 0:
        raise ArgumentError(f"axis is {value!r}, but input has no axes")
    return integer("an axis", value, -dims, dims - 1) % dims


def axes(value: Any, dims: int) -> tuple[int, ...]:
    if value is None:
        return tuple(range(dims))
    value = _plain(value)
    chosen = [axis(one, dims) for one in (value if _is_many(value) else [value])]
    if len(set(chosen)) < len(chosen):
        raise ArgumentError(f"axes must name each axis once, not {value!r}")
    return tuple(chosen)


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    """One value stands for every axis."""
    value = _plain(value)
    values = list(value) if _is_many(value) else [value] * count
    if len(values) != count:
        raise ArgumentError(
            f"{name} must be one value, or one for each of the {count} filtered axes, not {value!r}"
        )
    return values


def span(axis: int, taps: int, origin: Any, mode: Any, is_flipped: bool = False) -> Span:
    if taps > MOST_TAPS:
        raise ArgumentError(f"a filter may have at most {MOST_TAPS:,} taps, not {taps:,}")
    anchor = taps // 2 + integer(f"origin for {taps} taps", origin, -(taps // 2), (taps - 1) // 2)
    return Span(axis, taps, taps - 1 - anchor if is_flipped else anchor, border(mode))


def border(mode: Any) -> Border:
    return _BORDERS[one_of("mode", _plain(mode), tuple(_BORDERS))]


def rounding(value: Any) -> Rounding:
    return _ROUNDINGS[one_of("rounding", value, tuple(_ROUNDINGS))]


def cval(value: Any) -> complex:
    value = _plain(value)
    if not isinstance(value, numbers.Complex):
        raise ArgumentError(f"cval must be a number, not {value!r}")
    return float(value) if isinstance(value, numbers.Real) else complex(value)


def integer(name: str, value: Any, least: int, most: int) -> int:
    value = _plain(value)
    if not isinstance(value, int) or not least <= value <= most:
        kind = ArgumentError if isinstance(value, int) else ArgumentTypeError
        raise kind(f"{name} must be an integer from {least:,} to {most:,}, not {value!r}")
    return int(value)


def length(name: str, value: Any) -> float:
    value = _plain(value)
    if not isinstance(value, numbers.Real) or value < 0 or not value < sys.float_info.max:
        raise ArgumentError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _plain(value: Any) -> Any:
    """Python's numbers and lists, in place of those of an array library."""
    if isinstance(value, int | float | list | tuple | None):
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise ArgumentError(
            "only input and weights are differentiable, but another argument requires a gradient; "
            "detach it, or build weights from it and pass them to correlate1d"
        )
    is_array = isinstance(value, np.generic) or hasattr(value, "__dlpack__")
    return value.tolist() if is_array else value
