"""The operator `faltung::casts`, which casts many small tensors in one launch on a GPU.

Under autocast each weight is cast on its way in, and each gradient on its way out. Such a kernel
takes the GPU a few microseconds, and the host several times as long.
"""

import array
import ast
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from faltung.runtime import ahead, cache, executor, inductor, memory
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div

MOST_TENSORS = 64  # A power of 2, whose pointers and shapes fit in a kernel's parameters.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_THREADS, _STEPS = 256, 8


def can_cast(source: Operand, target: Operand) -> bool:
    has_types = source.dtype in _DTYPES and target.dtype in _DTYPES
    fits = 0 < math.prod(source.shape) < 2**31
    return has_types and fits and _transposition(source, target) is not None


def form(pairs: Sequence[tuple[Operand, Operand]]) -> str:
    """The operator's text. The sources have one type, and the targets one."""
    dtypes = [str(each.dtype).removeprefix("torch.") for each in pairs[0]]
    return repr((*dtypes, [(old.shape, old.strides, new.strides) for old, new in pairs]))


def _parse(text: str, device: torch.device) -> list[tuple[Operand, Operand]]:
    *names, layouts = ast.literal_eval(text)
    source, target = (getattr(torch, name) for name in names)
    return [
        (Operand(shape, old, source, device), Operand(shape, new, target, device))
        for shape, old, new in layouts
    ]


def _transposition(source: Operand, target: Operand) -> tuple[int, int] | None:
    """The rows and columns of the target's matrices, if it holds the source's transposes."""
    orders = []
    for shape, strides, *_ in (source, target):
        order = [axis for axis in memory.axis_order(shape, strides) if shape[axis] > 1]
        dense = memory.strides_in_order(shape, order)
        if any(strides[axis] != dense[axis] for axis in order):
            return None
        orders.append(order)
    old, new = orders
    if old == new:
        return 1, 1
    for start, middle in itertools.combinations(range(len(new)), 2):
        rows, columns = new[start:middle], new[middle:]
        if old == new[:start] + columns + rows:
            size = source.shape.__getitem__
            return math.prod(map(size, rows)), math.prod(map(size, columns))
    return None


@cache.cached
def _build(text: str, device: torch.device) -> Callable[..., Any]:
    pairs = _parse(text, device)
    sources = [Buffer(f"source_{n}", source) for n, (source, _) in enumerate(pairs)]
    targets = [Buffer(f"target_{n}", target) for n, (_, target) in enumerate(pairs)]
    shapes, blocks = array.array("I"), 0
    for source, target in pairs:
        blocks += ceil_div(size := math.prod(source.shape), _STEPS * _THREADS)
        shapes.extend((blocks, size, *(_transposition(source, target) or ())))
    unused = (None,) * (MOST_TENSORS - len(pairs))
    shapes.extend((blocks, 0, 1, 1) * len(unused))
    program = nvrtc.Program.of(
        Path(__file__).with_name("casts.cu"),
        Source=pairs[0][0].dtype,
        Target=pairs[0][1].dtype,
        kMostTensors=MOST_TENSORS,
        kThreads=_THREADS,
        kSteps=_STEPS,
    )
    pointers = {"sources": (*sources, *unused), "targets": (*targets, *unused)}
    launch = program.launch(blocks, _THREADS, pointers=pointers, shapes=shapes.tobytes())
    given = {source.name: source.layout for source in sources}
    return executor.build(Plan([launch]), given, targets, device)


def _kernel(sources: list[Tensor], text: str) -> list[Tensor]:
    """There are at least two sources, in the text's layouts."""
    return list(_build(text, sources[0].device)(*sources))


def _fake(sources: list[Tensor], text: str) -> list[Tensor]:
    ahead.start(_build, text, sources[0].device)
    return [target.empty() for _, target in _parse(text, sources[0].device)]


inductor.define("casts(Tensor[] sources, str form) -> Tensor[]", _kernel, _fake)
