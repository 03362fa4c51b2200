"""Kernel arguments as C structs in which every field is a 64-bit word."""

from collections.abc import Iterator
from typing import Any


def flatten(fields: tuple[Any, ...]) -> Iterator[int]:
    """The integers of nested tuples, in the order in which a struct holds them."""
    for field in fields:
        if isinstance(field, tuple):
            yield from flatten(field)
        else:
            yield field
