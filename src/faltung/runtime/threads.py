"""How many of torch's threads a kernel takes, also when its caller has threads of its own."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch

_LEAST_SHARED_WORK = 200_000  # multiply-adds; less takes about as long as waking the threads
_callers = contextvars.ContextVar("callers", default=1)


def threads_for(multiply_adds: int) -> int:
    if multiply_adds < _LEAST_SHARED_WORK:
        return 1
    return max(torch.get_num_threads() // _callers.get(), 1)


@contextlib.contextmanager
def shared_by(callers: int) -> Iterator[None]:
    token = _callers.set(callers)
    try:
        yield
    finally:
        _callers.reset(token)
