"""Running a real filter from one array into another, with bounded memory in between.

Images between passes are float32 or float64, whatever the ends are, so nothing is rounded twice.
To keep them small, the target is made a slab at a time:

    source ──first factor──▶ slab ──other factors──▶ slab of the target

A first factor reads as far outside its slab as it needs. No other may filter the slabs' axis.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.ndimage import precision, schedule, sweep
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import IDENTITY, Filter, Term
from faltung.ndimage.stencil import SHORTEST_LINE
from faltung.ndimage.sweep import Run
from faltung.runtime import cuda, memory
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import even_patch

DEVICE_TYPES = ("cpu", "cuda", "meta")
_MOST_PLANS = 512
_LEAST_SLAB_BYTES = 2**22  # Smaller ones would cost more in launches than they save.
_SLAB_MULTIPLE = 16  # keeps every slab as well aligned as the first


def has_kernels(device: torch.device) -> bool:
    return (
        cuda.unavailable(device) is None if device.type == "cuda" else device.type in DEVICE_TYPES
    )


def run(filter: Filter, source: Tensor, target: Tensor) -> None:
    """The arrays must not overlap, and autograd must have no interest in them."""
    if target.numel() == 0:
        return
    if not source.data_ptr() or not target.data_ptr():
        raise ArgumentError("input and output must have their data, but a storage has been freed")
    plan = _prepare if filter.tensors else _prepare_once
    plan(filter, Operand.at(source), Operand.at(target))(source, target)
    if target.dtype == torch.bool:
        target.view(torch.uint8).clamp_(max=1)


class _Slab(NamedTuple):
    axis: int
    start: int
    length: int


class _Way(NamedTuple):
    """What all the passes of a call have in common."""

    filter: Filter
    arithmetic: Arithmetic
    order: tuple[int, ...]  # of the target's axes in memory, outermost first

    @property
    def is_sum(self) -> bool:
        return len(self.filter.terms) > 1 or self.filter.is_magnitude

    def between(self, slab: Operand) -> Operand:
        return slab.in_order(self.order)._replace(dtype=self.arithmetic.real)


def _prepare(filter: Filter, source: Operand, target: Operand) -> Run:
    order = memory.axis_order(target.shape, target.strides)
    if not _has_lines(source, order):
        copy = source.in_order(order)
        run, new_copy = _prepare(filter, copy, target), copy.allocator()
        return lambda source, target: run(new_copy().copy_(source), target)

    arithmetic = precision.choose(filter, source.dtype, target.dtype)
    way = _Way(filter._replace(terms=schedule.terms(filter, target, order)), arithmetic, order)
    cut = _cut(way, target)
    if cut is None:
        return _prepare_sum(way, source, target, None)
    slabs = [(slab, _prepare_sum(way, source, target.narrow(*slab), slab)) for slab in cut]

    def run_slabs(source: Tensor, target: Tensor) -> None:
        for slab, run in slabs:
            run(source, target.narrow(*slab))

    return run_slabs


_prepare_once = functools.lru_cache(_MOST_PLANS)(_prepare)


def _has_lines(source: Operand, order: tuple[int, ...]) -> bool:
    """Whether the innermost axes lie in stretches that are worth reading as they are."""
    line = 1
    for axis in reversed(order):
        if line < SHORTEST_LINE and source.shape[axis] > 1 and source.strides[axis] != line:
            return False
        line *= source.shape[axis]
    return True


def _cut(way: _Way, target: Operand) -> list[_Slab] | None:
    """As few slabs as keep the images between passes within the target's size; twice, for a sum."""
    terms, elements = way.filter.terms, math.prod(target.shape)
    # A chain takes turns between two images. A sum also keeps a total and a term.
    images = min(max(map(len, terms)) - 1, 2) + 2 * way.is_sum
    needed = images * elements * way.arithmetic.real.itemsize
    allowed = (1 + way.is_sum) * elements * target.dtype.itemsize
    allowed = max(min(allowed, sweep.backend(target.device).MOST_SLAB_BYTES), _LEAST_SLAB_BYTES)
    taken = {axis for term in terms for factor in term[1:] for axis in factor.axes}
    fitting = {a: target.shape[a] * allowed // max(needed, 1) for a in way.order if a not in taken}
    if needed <= allowed or not fitting:
        return None
    axis = max(fitting, key=lambda axis: min(fitting[axis], _SLAB_MULTIPLE))
    size, most = target.shape[axis], max(fitting[axis], 1)
    multiple = _SLAB_MULTIPLE if most >= _SLAB_MULTIPLE else 1
    step = even_patch(size, most - most % multiple, multiple)
    return [_Slab(axis, start, min(step, size - start)) for start in range(0, size, step)]


def _prepare_sum(way: _Way, source: Operand, target: Operand, slab: _Slab | None) -> Run:
    first, *others = way.filter.terms
    if not way.is_sum:
        return _prepare_term(way, first, source, target, slab)
    between = way.between(target)
    new_image, is_in_place = between.allocator(), target.dtype == between.dtype
    run_first = _prepare_term(way, first, source, target if is_in_place else between, slab)
    run_others = [_prepare_term(way, term, source, between, slab) for term in others]
    convert = None if is_in_place else sweep.prepare(IDENTITY, between, target, 0.0, way.arithmetic)
    add = Tensor.hypot_ if way.filter.is_magnitude else Tensor.add_

    def run(source: Tensor, target: Tensor) -> None:
        total, term = target if is_in_place else new_image(), new_image()
        run_first(source, total)
        for run_other in run_others:
            run_other(source, term)
            add(total, term)
        if not others:
            total.abs_()
        if convert is not None:
            convert(total, target)

    return run


def _prepare_term(
    way: _Way, term: Term, source: Operand, target: Operand, slab: _Slab | None
) -> Run:
    """`source` is the whole of it, and `target` is the slab."""
    first, *others = term
    if slab is not None and slab.axis not in first.axes:
        run_narrowed = _prepare_term(way, term, source.narrow(*slab), target, None)
        return lambda source, target: run_narrowed(source.narrow(*slab), target)
    if slab is not None:
        moved = [
            s._replace(anchor=s.anchor - slab.start * (s.axis == slab.axis)) for s in first.spans
        ]
        first = first._replace(spans=tuple(moved))

    between = way.between(target)
    images = [source, *[between for _ in others], target]
    *earlier, last = (
        sweep.prepare(factor, *ends, way.filter.cval.real, way.arithmetic)
        for factor, ends in zip((first, *others), itertools.pairwise(images), strict=True)
    )
    new_image = between.allocator()

    def run(image: Tensor, target: Tensor) -> None:
        for step in earlier:
            following = new_image()
            step(image, following)
            image = following
        last(image, target)

    return run if earlier else last
