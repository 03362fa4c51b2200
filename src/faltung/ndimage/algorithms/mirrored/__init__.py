"""Gaussians and their like on small arrays, on a CPU.

Augmentation blurs many small patches, each with its own sigma. Planning direct sums would take ten
times as long as the sums, and each length would compile a kernel. Here the plan depends on neither
the weights nor their number, which the kernel reads from a table.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from faltung.ndimage import precision
from faltung.ndimage.algorithms.direct import pivots
from faltung.ndimage.algorithms.direct.stencil import Scalars
from faltung.ndimage.algorithms.mirrored import kernel
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor, Filter
from faltung.runtime import executor, machines, memory
from faltung.runtime.borders import Border
from faltung.runtime.cache import cached
from faltung.runtime.cpu import compiler
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Launch, Plan, in_layout

MOST_ELEMENTS = 2**15  # Past this, direct sums in float32 repay their planning within a few calls.
MOST_TAPS = 257
_MOST_GAIN = 2.0**20  # of the weights' magnitudes. More could overflow where the result does not.
_WIDEST_PANEL = 64
_arenas = memory.Arenas()  # Fresh scratch would take longer to fault in than to fill.


def supports(filter: Filter, source: Operand, target: Operand) -> bool:
    """A chain of centred filters along single axes, each of them even or odd."""
    is_cpu = isinstance(machines.describe(target.device), machines.Cpu)
    if not is_cpu or math.prod(target.shape) > MOST_ELEMENTS:
        return False
    if filter.is_sum or source.dtype in (torch.int64, torch.uint64):
        return False
    return _is_dense(target) and all(map(_is_mirrored, filter.factors))


def _is_mirrored(factor: Factor) -> bool:
    weights: Any = factor.weights
    taps, half = len(weights), len(weights) // 2
    if len(factor.spans) != 1 or factor.divisor != 1 or factor.spans[0].anchor != half:
        return False
    if taps % 2 == 0 or taps > MOST_TAPS or 0 in weights[:half]:  # A zero must read nothing.
        return False
    is_mirrored = weights == weights[::-1] or weights == tuple([-w for w in reversed(weights)])
    return is_mirrored and 0 < sum(map(abs, weights)) < _MOST_GAIN


def _is_dense(layout: Operand) -> bool:
    """In any order of its axes."""
    steps = zip(layout.shape, layout.strides, strict=True)
    return sum([(size - 1) * step for size, step in steps]) + 1 == math.prod(layout.shape)


def build(filter: Filter, source: Operand, target: Operand) -> Callable[..., Any]:
    """A function of the source and the target."""
    weights: list[Any] = [factor.weights for factor in filter.factors]
    return functools.partial(for_any_weights(filter, source, target), table(weights))


def for_any_weights(filter: Filter, source: Operand, target: Operand) -> Callable[..., Any]:
    """A function of a `table` for its factors, the source and the target."""
    passes = tuple((span.axis, span.border) for f in filter.factors for span in f.spans)
    arithmetic = precision.choose(filter, source.dtype, target.dtype)
    return _build(passes, filter.cval.real, arithmetic, source, target)


def table(factors: list[tuple[float, ...]]) -> torch.Tensor:
    """The byte offset of each factor's entry, and then the entries, as `kernel.Entry` has them."""
    entries = [*map(_entry, factors)]
    starts = itertools.accumulate(map(len, entries[:-1]), initial=8 * len(entries))
    whole = bytearray(struct.pack(f"{len(entries)}q", *starts) + b"".join(entries))
    return torch.frombuffer(whole, dtype=torch.uint8)


@functools.lru_cache(maxsize=4)  # The axes mostly share their weights.
def _entry(weights: tuple[float, ...]) -> bytes:
    half = weights[: len(weights) // 2 + 1]
    pivot, parity = half.index(max(half, key=abs)), 1 if weights[0] == weights[-1] else -1
    gain = pivots.whole_if_meant(math.fsum(weights), sum(map(abs, weights)))
    return struct.pack(f"2q{len(half) + 2}d", len(half) - 1, pivot, parity, gain, *half)


@cached
def _build(
    passes: tuple[tuple[int, Border], ...],
    cval: float,
    arithmetic: Arithmetic,
    source: Operand,
    target: Operand,
) -> Callable[..., Any]:
    order = memory.axis_order(target.shape, target.strides)
    table = Buffer("table", Operand((1,), (1,), torch.uint8, target.device))
    steps, first = Plan(), Buffer("source", source)
    if source.strides != target.strides:
        first = in_layout(steps, first, source.in_order(order))
    between = target.in_order(order)._replace(dtype=torch.float64)
    images = [first, *(Buffer.new("image", between) for _ in passes[1:]), Buffer("target", target)]
    lowest, highest = (
        precision.limits(target.dtype) if precision.is_integer(target.dtype) else (0, 0)
    )
    scalars = np.array(Scalars(cval, arithmetic.nudge, lowest, highest, 1), np.float64).tobytes()
    sizes = [target.shape[each] for each in order]
    for number, (axis, border) in enumerate(passes):
        at = order.index(axis)
        shape = (math.prod(sizes[:at]), sizes[at], math.prod(sizes[at + 1 :]))
        work = (table, number, scalars, border, *shape)
        steps.append(_launch(images[number], images[number + 1], work, arithmetic))
    arguments = {"table": table.layout, "source": source, "target": target}
    return executor.build(steps, arguments, [], target.device, arenas=_arenas)


def _launch(
    source: Buffer, target: Buffer, work: tuple[Any, ...], arithmetic: Arithmetic
) -> Launch:
    *_, size, inner = work
    width = min(inner, _WIDEST_PANEL)
    slack = kernel.VECTORS * compiler.processor().lanes  # which the last vectors overhang
    panel, sums = (
        Buffer.flat(name, rows * width + slack, torch.float64, source.layout.device)
        for name, rows in (("panel", size + MOST_TAPS - 1), ("sums", size))
    )
    form = kernel.Form(source.layout.dtype, target.layout.dtype, arithmetic.rounding)
    program = compiler.Program(kernel.filter_lines, kernel.Params, form, torch.float64)
    return program.launch(1, kernel.Params(source, target, panel, sums, width, *work))
