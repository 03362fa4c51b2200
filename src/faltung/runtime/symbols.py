"""Sizes that torch's compiler traces as symbols."""

from typing import Any

import torch

from faltung.runtime import torch_compat


def with_example_sizes(value: Any) -> Any:
    """Nested tuples, with each symbolic size as it was in the traced call. This adds no guard."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(with_example_sizes, value))
    return torch_compat.size_hint(value) if isinstance(value, torch.SymInt) else value
