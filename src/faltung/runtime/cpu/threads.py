"""Torch's threads: how many a kernel takes, and what becomes of them in a fork."""

import contextlib
import contextvars
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from faltung.runtime import torch_compat

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps every setting
_callers = contextvars.ContextVar("callers", default=1)
callers = _callers.get
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, _Body, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_Query = ctypes.CFUNCTYPE(ctypes.c_int)
_member = threading.local()


def available() -> int:
    return torch.get_num_threads() // callers() or 1


@contextlib.contextmanager
def shared_by(callers: int) -> Iterator[None]:
    token = _callers.set(callers)
    try:
        yield
    finally:
        _callers.reset(token)


class Team(NamedTuple):
    """The addresses of C functions, as OpenMP has them."""

    parallel: int
    barrier: int | None
    thread_number: int
    size: int


@functools.cache
def team() -> Team:
    """Without OpenMP, there is no barrier.

    Kernels run on torch's own threads. A second pool would fight them, since they spin between
    operations.
    """
    names = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
    found: Any = [*map(openmp, names)]
    found = found if all(found) else _WITHOUT_OPENMP
    return Team._make(ctypes.cast(function, ctypes.c_void_p).value for function in found)


def _on_new_threads(body: Any, argument: int, threads: int, flags: int) -> None:
    def run(number: int) -> None:
        _member.number, _member.threads = number, threads
        body(argument)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(threads)))


_WITHOUT_OPENMP = (
    _Parallel(_on_new_threads),
    None,
    _Query(lambda: _member.number),
    _Query(lambda: _member.threads),
)


def openmp(name: str) -> Any:
    """A function of the OpenMP library that torch has loaded, or None."""
    return getattr(ctypes.CDLL(torch_compat.extension_file), name, None)


def _end_idle_threads() -> None:
    """A forked child has none of libgomp's threads, yet would wait for them for ever.

    Once they have ended, parent and child each start new ones for their next parallel region,
    whether that is ours or one of torch's operators.
    """
    if pause := openmp("omp_pause_resource_all"):
        pause(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads)
