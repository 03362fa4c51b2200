"""Timing the candidates for a problem on a GPU, once, and keeping the answer on disk."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from faltung.conv.problem import Mode, Problem
from faltung.runtime import disk_cache, torch_compat
from faltung.runtime.cuda import triton
from faltung.runtime.derived import DerivedWeights

_ROUNDS = 5
_SOURCES = ("conv/**/*.py", "**/*.cu", "**/*.cuh")
# The card clears these while the host enqueues what is timed. That also empties its L2.
_HEAD_START_BYTES = 2**28
_UNTIMED = {"torch": 0.0}  # which then wins
_timing = threading.Lock()  # Two threads would time each other's kernels.
Build = Callable[[str, Problem, DerivedWeights | None], Callable[..., Any]]


def times(
    problem: Problem, names: Sequence[str], build: Build, may_time: bool
) -> dict[str, float] | None:
    """The microseconds on disk. If there are none, they are measured, or else this gives None."""
    if problem.device.type != "cuda" or not torch.cuda.is_available():  # It is only traced.
        return None
    cudnn = torch.backends.cudnn
    peer = (torch.__version__, cudnn.version(), cudnn.enabled, cudnn.deterministic)
    ours = (disk_cache.fingerprint(*_SOURCES), triton.version())
    key = (problem, names, torch.cuda.get_device_name(problem.device), peer, ours)
    if stored := disk_cache.stored("times", key):
        return json.loads(stored)
    if not may_time:
        return None
    with _timing, torch.cuda.device(problem.device), torch.no_grad():
        if torch.cuda.is_current_stream_capturing():
            return _UNTIMED
        try:
            measured = _measure(problem, names, build)
        except torch.OutOfMemoryError:  # The user's own tensors may have left no room for ours.
            return _UNTIMED
    return json.loads(disk_cache.fetch("times", key, json.dumps(measured).encode))


def _measure(problem: Problem, names: Sequence[str], build: Build) -> dict[str, float]:
    """Hidden from dispatch modes, which would slow it, count it, or take it for the model's."""
    with torch_compat.without_dispatch_modes():
        return _least_times(problem, names, build)


def _least_times(problem: Problem, names: Sequence[str], build: Build) -> dict[str, float]:
    """Not medians, since a busy host or another process on the GPU can only add time."""
    generator = torch.Generator(problem.device)  # The user's must not move.
    tensors = [layout and layout.random(generator) for layout in problem.arguments.values()]
    derived = DerivedWeights() if problem.mode == Mode.FROZEN else None
    runs = {name: build(name, problem, derived) for name in names}
    ballast = torch.empty(_HEAD_START_BYTES, dtype=torch.uint8, device=problem.device)

    def time(run: Callable[..., Any]) -> float:
        start, end = (torch.Event(problem.device, enable_timing=True) for _ in range(2))
        ballast.zero_()
        start.record()
        run(*tensors)
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    rounds = [{name: time(run) for name, run in runs.items()} for _ in range(1 + _ROUNDS)]
    return {name: min(each[name] for each in rounds[1:]) for name in names}
