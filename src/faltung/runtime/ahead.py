"""Compiling kernels in other threads, while torch's compiler is busy with the rest of a graph."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MOST_THREADS = 8  # Triton's front end is Python, so more would only wait for each other.
_work = contextvars.ContextVar[tuple[ThreadPoolExecutor, set[Hashable]] | None]("work", default=None)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The block ends when all that was started in it has."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        token = _work.set((pool, set()))
        try:
            yield
        finally:
            _work.reset(token)


def start(build: Callable[..., object], *arguments: Hashable) -> None:
    """Calls `build` once, if this is within `compiling`. The real call will repeat any error."""
    if (work := _work.get()) and (build, arguments) not in work[1]:
        work[1].add((build, arguments))
        work[0].submit(build, *arguments)
