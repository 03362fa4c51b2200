"""The errors that users see."""

import contextlib
from collections.abc import Iterator


class ArgumentError(ValueError, RuntimeError):
    """An argument cannot be used. The message names it, what it was and what would do.

    It is both a `ValueError` and a `RuntimeError`, so handlers written for torch or SciPy catch it.
    """


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional package: says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; pip install 'faltung[{extra}]' brings it"
        raise ModuleNotFoundError(message, name=error.name) from error
