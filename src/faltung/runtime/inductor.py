"""Operators that Inductor's code calls, and what Inductor must be told of them.

Its code calls them past torch's dispatcher, which converts each argument of an operator in Python
twice. That takes 8 to 20 µs, as long as all the rest of a call.
"""

from collections.abc import Callable
from typing import Any

import torch

from faltung.runtime import torch_compat

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_LIBRARY = torch.library.Library("faltung", "FRAGMENT")
_untold: list[Any] = []


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`kernel` is for real tensors, and `fake` for those that are only traced."""

    def trace(*arguments: Any) -> Any:
        introduce()
        return fake(*arguments)

    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"faltung::{name}", trace, lib=_LIBRARY)
    operator, is_profiled = getattr(torch.ops.faltung, name).default, torch_compat.is_profiled
    operator.shortcut = lambda *arguments: (operator if is_profiled() else kernel)(*arguments)
    _untold.append(operator)


def introduce() -> None:
    """If Inductor is in use. In torch 2.11 it prints the arguments of an operator that it does not
    know, with all that they come from, which in a residual network never ends."""
    while _untold and torch_compat.inductor_is_loaded():
        torch_compat.tell_inductor(_untold.pop(), "shortcut")
