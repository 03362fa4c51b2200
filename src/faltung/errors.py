"""The errors that users see."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


class ArgumentError(ValueError, RuntimeError):
    """An argument cannot be used. The message names it, what it was and what would do.

    It is both a `ValueError` and a `RuntimeError`, so handlers written for torch or SciPy catch it.

    >>> faltung.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 3), stride=0)
    Traceback (most recent call last):
    faltung.errors.ArgumentError: stride must be at least 1, not 0
    """


class ArgumentTypeError(ArgumentError, TypeError):
    """Also a `TypeError`, where SciPy raises that."""


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def not_installed(module: str | None, requirement: str) -> ModuleNotFoundError:
    message = f"{module} is not installed; pip install {requirement} brings it"
    return ModuleNotFoundError(message, name=module)


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional package: says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise not_installed(error.name, f"'faltung[{extra}]'") from error
