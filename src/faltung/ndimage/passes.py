"""Running a real filter from one array into another, with bounded memory in between.

Images between passes are float32 or float64, whatever the ends are, so nothing is rounded twice.
To keep them small, the target is made a slab at a time:

    source ──first factor──▶ slab ──other factors──▶ slab of the target

A first factor reads as far outside its slab as it needs. No other may filter the slabs' axis.
"""

import torch
from torch import Tensor

from faltung.ndimage import precision, schedule, sweep
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import IDENTITY, Filter, Term
from faltung.ndimage.stencil import SHORTEST_LINE
from faltung.runtime import cuda, memory
from faltung.runtime.sizes import even_patch

_LEAST_SLAB_BYTES = 2**22  # Smaller ones would cost more in launches than they save.
_SLAB_MULTIPLE = 16  # keeps every slab as well aligned as the first


def has_kernels(device: torch.device) -> bool:
    return device.type in ("cpu", "meta") or (device.type == "cuda" and _is_supported(device))


@torch.compiler.assume_constant_result
def _is_supported(device: torch.device) -> bool:
    return cuda.unavailable(device) is None


def run(filter: Filter, source: Tensor, target: Tensor) -> None:
    """The arrays may overlap. Autograd must have no interest in any tensor."""
    if target.numel() == 0:
        return
    arithmetic = precision.choose(filter, source.dtype, target.dtype)
    order = memory.axis_order(target.shape, target.stride())
    if memory.may_overlap(source, target) or not _has_lines(source, order):
        source = memory.empty_like(source, source.dtype, order).copy_(source)
    terms = schedule.terms(filter, target, order)
    if len(terms) == len(terms[0]) == 1 and not filter.is_magnitude:
        sweep.run(terms[0][0], source, target, filter.cval.real, arithmetic)
    else:
        _run_in_slabs(filter._replace(terms=tuple(terms)), source, target, order, arithmetic)
    if target.dtype == torch.bool:
        target.view(torch.uint8).clamp_(max=1)


def _has_lines(source: Tensor, order: tuple[int, ...]) -> bool:
    """Whether the innermost axes lie in stretches that are worth reading as they are."""
    line = 1
    for axis in reversed(order):
        if line >= SHORTEST_LINE:
            break
        if source.shape[axis] > 1 and source.stride(axis) != line:
            return False
        line *= source.shape[axis]
    return True


def _run_in_slabs(
    filter: Filter, source: Tensor, target: Tensor, order: tuple[int, ...], arithmetic: Arithmetic
) -> None:
    is_sum = len(filter.terms) > 1 or filter.is_magnitude
    # A sum keeps a total and a term. A chain takes turns between two images.
    images = min(max(map(len, filter.terms)) - 1, 2) + 2 * is_sum
    most_bytes = min(target.nbytes * (1 + is_sum), sweep.backend(target.device).MOST_SLAB_BYTES)
    share = max(most_bytes, _LEAST_SLAB_BYTES) / (
        images * target.numel() * arithmetic.real.itemsize
    )
    taken = {axis for term in filter.terms for factor in term[1:] for axis in factor.axes}
    free = [axis for axis in order if axis not in taken]
    if share >= 1 or not free:
        _run_slab(filter, source, target, order, arithmetic)
        return
    axis = max(free, key=lambda axis: min(target.shape[axis] * share, _SLAB_MULTIPLE))
    size = target.shape[axis]
    most = max(int(size * share), 1)
    multiple = _SLAB_MULTIPLE if most >= _SLAB_MULTIPLE else 1
    thickness = even_patch(size, most - most % multiple, multiple)
    for start in range(0, size, thickness):
        slab = target.narrow(axis, start, min(thickness, size - start))
        _run_slab(filter, source, slab, order, arithmetic, axis, start)


def _run_slab(
    filter: Filter,
    source: Tensor,
    slab: Tensor,
    order: tuple[int, ...],
    arithmetic: Arithmetic,
    axis: int | None = None,
    start: int = 0,
) -> None:
    def fresh() -> Tensor:
        return memory.empty_like(slab, arithmetic.real, order)

    def run_term(term: Term, result: Tensor) -> Tensor:
        first, image = term[0], source
        if axis in first.axes:
            spans = [s._replace(anchor=s.anchor - start * (s.axis == axis)) for s in first.spans]
            term = (first._replace(spans=tuple(spans)), *term[1:])
        elif axis is not None:
            image = source.narrow(axis, start, slab.shape[axis])
        for number, factor in enumerate(term, start=1):
            following = result if number == len(term) else fresh()
            sweep.run(factor, image, following, filter.cval.real, arithmetic)
            image = following
        return result

    first, *others = filter.terms
    if not others and not filter.is_magnitude:
        run_term(first, slab)
        return
    total = run_term(first, slab if slab.dtype == arithmetic.real else fresh())
    for term in others:
        (total.hypot_ if filter.is_magnitude else total.add_)(run_term(term, fresh()))
    if not others:
        total.abs_()
    if total is not slab:
        sweep.run(IDENTITY, total, slab, 0.0, arithmetic)
