"""The way into a frozen method, which keeps compilers and tracers out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from faltung.errors import ArgumentError
from faltung.graph.refusals import misuse
from faltung.runtime import torch_compat
from faltung.runtime.modes import is_traced

_16_BITS = (torch.float16, torch.bfloat16)
_AUTOCAST = (
    "A frozen model ignores its caller's autocast. Cast its inputs to the type of its weights, or "
    "cast the original to the type of its inputs and freeze that."
)


class Untraced:
    """Runs `call(args, kwargs)`. Under `torch.compile`, that happens between two graphs."""

    __slots__ = ("_call",)  # `functools.wraps` would copy it from a `__dict__` to the wrapper.

    def __init__(self, call: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or torch_compat.frame_hook():
            return self._run_between_graphs(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_traced():
            raise misuse("traced, exported or transformed", "use the original for that")
        try:
            return self._call(args, kwargs)
        except (ArgumentError, RuntimeError) as error:
            mention_autocast(error, torch_compat.tree_leaves((args, kwargs)))
            raise

    _run_between_graphs = torch_compat.never_compiled(_run)  # Its first call imports the compiler.


def mention_autocast(error: Exception, inputs: list[Any]) -> None:
    """Under autocast the model itself would take them, which makes its failure a riddle."""
    has_16_bits = any(isinstance(x, torch.Tensor) and x.dtype in _16_BITS for x in inputs)
    if has_16_bits and torch_compat.any_autocast() and "type" in str(error):
        error.add_note(_AUTOCAST)
