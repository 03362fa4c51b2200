"""Compiling kernels in other threads, while torch's compiler is busy with the rest of a graph."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from faltung.runtime.symbols import with_example_sizes

_MOST_THREADS = 8  # Triton's front end is Python, so more would only wait for each other.
# In older Pythons, `ast.parse` can fail while another thread is in it, as Inductor's may be.
_CAN_PARSE_IN_THREADS = sys.version_info >= (3, 11, 8)
_Work = tuple[ThreadPoolExecutor, set[Hashable]]  # with the calls that it has been given
_work = contextvars.ContextVar[_Work | None]("work", default=None)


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
    if _CAN_PARSE_IN_THREADS and (work := _work.get()):
        (pool, started), call = work, (build, *with_example_sizes(arguments))
        if call not in started:
            started.add(call)
            pool.submit(*call)
