"""Where the time of a step goes, by kernel and by kind of kernel."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

# The first whose pattern is found in a kernel's name. Inductor names its own after what they fuse.
KINDS = {
    "Inductor": r"^triton_(poi|red|per|for)|^graph_\d+_cpp|^cpp_fused",
    "attention": r"flash|fmha|sdpa|attention",
    "copies": r"nchwToNhwc|nhwcToNchw|copy|memcpy|transpos(e(?!d)|ing)|reorder|pad(?!d)|AddPadding",
    "convolutions": r"fprop|dgrad|wgrad|conv(?!ert)|winograd|implicit_gemm|reduce_splits",
    "norms": r"norm|moments|statistics|bn_[fb]w|GammaBeta|FusedParams|InternalGradients",
    "products": r"gemm|gemv|nvjet|splitK|aten::(add|b)?mm|linear(?!\dd)",
    "other": "",
}
_MOST_LETTERS = 240  # Templates make names of thousands.


class Kernel(NamedTuple):
    name: str
    time: float  # seconds in one step, over all its launches
    launches: int


def of_second_step(events: Iterable[Any], on_gpu: bool) -> list[Kernel]:
    """From the profiler's events of two like steps, the costliest first. On a CPU, operators."""
    wanted = [event for event in events if (event.device_type.name == "CUDA") == on_gpu]
    wanted = [event for event in wanted if not event.is_user_annotation]
    wanted.sort(key=lambda event: event.time_range.start)
    times: dict[str, list[float]] = {}
    for event in wanted[len(wanted) // 2 :]:
        microseconds = event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
        times.setdefault(event.name[:_MOST_LETTERS], []).append(microseconds / 1e6)
    kernels = (Kernel(name, sum(each), len(each)) for name, each in times.items())
    return sorted(kernels, key=lambda kernel: -kernel.time)


def kind(name: str) -> str:
    return next(kind for kind, words in KINDS.items() if re.search(words, name, re.IGNORECASE))


def shares(kernels: Iterable[Kernel], step_time: float) -> dict[str, float]:
    """Fractions of the step. In "idle", no kernel runs."""
    times = dict.fromkeys(KINDS, 0.0)
    for kernel in kernels:
        times[kind(kernel.name)] += kernel.time
    whole = max(step_time, sum(times.values()))
    times["idle"] = whole - sum(times.values())
    return {name: time / whole for name, time in times.items()}
