"""`faltung.enable` and `faltung.disable`: every convolution in the process."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from faltung.conv import aten_kernels
from faltung.runtime import interception, torch_compat


def enable() -> "_Switch":
    """Run every convolution in the process, and its gradients, on faltung wherever that is faster.

    No model is changed. It reaches all threads and all callers: torch's modules and their
    subclasses, `F.conv2d`, TorchScript and compiled code. Results keep their types and strides.

    It lasts until `disable()`, or in a `with` statement until the block ends. It may also decorate
    a function. Blocks may nest, and overlap in threads: the latest call that has not ended holds.

    >>> with faltung.enable():
    ...     torch.nn.Conv2d(8, 8, 7, groups=8)(torch.randn(1, 8, 56, 56)).shape
    torch.Size([1, 8, 50, 50])
    """
    return _Switch(True)


def disable() -> "_Switch":
    """Undo `enable`: from now on, or in a `with` statement until the block ends.

    Converted and frozen models, and faltung's own functions, stay on faltung.

    >>> with faltung.enable(), faltung.disable():
    ...     y = torch.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 3))  # torch's own kernel
    """
    return _Switch(False)


_lock = threading.RLock()
# The calls that have not ended, oldest first. One whose switch has been dropped never will.
_calls: dict["weakref.ref[_Switch]", bool] = {}
_libraries: list[torch.library.Library] = []  # Dropping one removes its kernels.


class _Switch(AbstractContextManager[None]):
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._begin()

    def __enter__(self) -> None:
        if weakref.ref(self) not in _calls:  # It has served an earlier block.
            self._begin()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, it holds during each call of the function, and not before."""
        self.__exit__()

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with _Switch(self._is_on):
                return function(*args, **kwargs)

        return switched

    def _begin(self) -> None:
        with _lock:
            lasting = [index for index, switch in enumerate(_calls) if switch() is None]
            for outdated in list(_calls)[: max(lasting, default=0)]:
                del _calls[outdated]
            _calls[weakref.ref(self)] = self._is_on
            _apply()

    def __exit__(self, *_: object) -> None:
        with _lock:
            _calls.pop(weakref.ref(self), None)
            _apply()


def _apply() -> None:
    interception.is_on = next(reversed(_calls.values()), False) and not torch_compat.missing
    if interception.is_on and not _libraries:
        _libraries.append(_install())
    # Torch cannot safely remove a kernel that another thread may be about to call. While there
    # are other threads, ours stay, and pass each call on.
    if not interception.is_on and threading.active_count() == 1:
        _libraries.clear()


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    forward, backward = (
        torch.ops.aten.convolution.default,
        torch.ops.aten.convolution_backward.default,
    )
    hidden = torch_compat.hidden_from_compiler
    for device in ("CPU", "CUDA"):
        ours = aten_kernels.convolution_backward(
            torch.library.get_kernel(backward, device).call_boxed
        )
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            library.impl(forward, hidden(aten_kernels.convolution), device, allow_override=True)
            library.impl(backward, hidden(ours), device, with_keyset=True, allow_override=True)
    return library
