"""The error that bad input raises."""


class ArgumentError(ValueError, RuntimeError):
    """An argument cannot be used. The message names it, what it was and what would do.

    It is both a `ValueError` and a `RuntimeError`, so handlers written for torch or SciPy catch it.
    """
