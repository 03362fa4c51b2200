"""Checking the options that all convolutions have. Torch's compiler traces this."""

import math
import numbers
import operator
import sys
from typing import Any

import torch

from faltung.errors import ArgumentError, one_of
from faltung.runtime.layout import Shape

_LARGEST_OPTION = 2**31 - 1
_MOST_ELEMENTS = 2**56


def padding(given: Any, size: Shape, reaches: Shape, stride: Shape) -> tuple[Shape, Shape]:
    """The amounts before and after each axis."""
    dims = len(size)
    if isinstance(given, str):
        if one_of("padding", given, ("valid", "same")) == "valid":
            return (0,) * dims, (0,) * dims
        totals = [
            max(taps - 1 - (length - 1) % step, 0)
            for length, taps, step in zip(size, reaches, stride, strict=True)
        ]
        return tuple(total // 2 for total in totals), tuple((total + 1) // 2 for total in totals)
    pairs = []
    for amount in _spread("padding", given, dims, "an int or a (before, after) pair"):
        sides = amount if isinstance(amount, tuple | list) else (amount, amount)
        if len(sides) != 2:
            raise ArgumentError(f"padding must pair up as (before, after), not {amount!r}")
        pairs.append([integer("padding", side, least=0) for side in sides])
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def per_axis(name: str, value: Any, dims: int, least: int) -> Shape:
    return tuple(integer(name, item, least) for item in _spread(name, value, dims, "an int"))


def _spread(name: str, value: Any, dims: int, item: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, dims):
        raise ArgumentError(
            f"{name} must be one int, or a sequence of length {dims} with {item} for each axis, "
            f"not {value!r}"
        )
    return values if len(values) == dims else values * dims


def integer(name: str, value: Any, least: int, most: int = _LARGEST_OPTION) -> int:
    try:
        number: Any = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} takes integers, not {value!r}") from None
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value}")
    if number > most:
        raise ArgumentError(f"{name} must be at most {most}, not {value}")
    return number


def check_result(shape: Shape) -> None:
    """Padding and strides can ask for one whose offsets would overflow."""
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ArgumentError(f"the result would have shape {shape}, which no memory holds")


def broadcasts(shape: Shape, wanted: Shape) -> bool:
    if len(shape) > len(wanted):
        return False
    sizes = zip(shape, wanted[len(wanted) - len(shape) :], strict=True)
    return all(size == full or size == 1 for size, full in sizes)


def number(name: str, value: Any, least: float, most: float = sys.float_info.max) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        bounds = f"at least {least}" if most == sys.float_info.max else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be a finite number, {bounds}, not {value!r}")
    return float(value)
