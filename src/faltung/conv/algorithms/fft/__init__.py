"""The FFT algorithm: long depthwise filters by overlap-save, in a time that hardly grows with them.

Each pass is a correlation within each channel. Dgrad flips the filter. Wgrad takes the output's
gradient as its filter, and sums over the batch.
"""

import functools
import math
from collections.abc import Collection

import torch
from torch import Tensor

from faltung import spectral
from faltung.conv.algorithms.vendor import aten
from faltung.conv.cost import Cost
from faltung.conv.problem import Pass, Problem
from faltung.conv.verdict import Verdict, has_kernels
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Gpu, Machine
from faltung.runtime.plan import Buffer, Call, Plan, copy, in_layout
from faltung.spectral import cuda

_TRANSPOSING_COST = 2  # in plain passes


def supports(problem: Problem, machine: Machine) -> Verdict:
    geometry = problem.geometry
    channels = geometry.inputs_per_group, geometry.outputs_per_group
    if geometry.is_local:
        return Verdict("needs weights that all positions share")
    if channels != (1, 1):
        return Verdict(
            "needs one input and one output channel per group, not {} and {}".format(*channels)
        )
    if max(*geometry.stride, *geometry.dilation) > 1:
        return Verdict("takes no stride and no dilation")
    if isinstance(machine, Gpu) and geometry.input_shape[0] and not _correlation(problem).tiling:
        return Verdict("has no transform for a filter, a padding or a batch this large")
    return has_kernels(problem, machine)


def fuses(problem: Problem, machine: Machine) -> Collection[str]:
    return ()


def cost(problem: Problem, machine: Machine) -> Cost:
    samples, channels, *_ = problem.geometry.input_shape
    is_wgrad = problem.pass_ == Pass.WGRAD
    traits = ("wgrad",) * is_wgrad  # The type is none of them, since all sums are float64.
    if not isinstance(machine, Gpu):
        filters, elements = channels * (samples if is_wgrad else 1), _cpu_tiling(problem).elements
        return Cost("fft on a CPU", traits, {"filters": filters, "points": filters * elements})
    correlation = _correlation(problem)
    assert correlation.tiling
    amounts = {"launches": 1, "points": channels * correlation.tiling.work}
    layouts = (each.layout for each in problem.buffers)
    copies = tuple(_TRANSPOSING_COST * each.bytes for each in layouts if _lines(each) != each)
    return Cost("fft on a GPU", traits, amounts, copies=copies)


def technique(problem: Problem, machine: Machine) -> str:
    if not isinstance(machine, Gpu):
        return "overlap-save, by torch's transforms in float64"
    tiling = _correlation(problem).tiling
    size = "x".join(str(cut.length) for cut in tiling.cuts) if tiling else "no"
    return f"overlap-save, by transforms of {size} points in float64"


def plan(problem: Problem, machine: Machine) -> Plan:
    source, other, result = problem.buffers
    if not isinstance(machine, Gpu):
        return Plan([Call(functools.partial(_on_cpu, problem), (source, other, result))])
    steps, correlation = Plan(), _correlation(problem)
    source, other = (in_layout(steps, each, _lines(each.layout)) for each in (source, other))
    wanted = _lines(result.layout)
    target = result if wanted == result.layout else Buffer.new("target", wanted)
    rejections = cuda.rejections(problem.device)
    sums = cuda.plan(correlation, rejections, machine)
    sums.append(cuda.repair(correlation, rejections, machine, skips_zeros=False))
    steps += sums.bind(source=source, weights=other, target=target)
    return Plan(steps + [copy(target, result)] * (target is not result))


def _lines(layout: Operand) -> Operand:
    """The transforms read along the last axis."""
    return layout.dense(channels_last=False) if layout.is_channels_last else layout


def _axes(problem: Problem) -> tuple[Axis, ...]:
    axes = problem.geometry.axes
    if problem.pass_ == Pass.DGRAD:  # The planner folds any other border.
        return tuple(axis.transposed()._replace(border=Border.CONSTANT) for axis in axes)
    if problem.pass_ == Pass.WGRAD:
        return tuple(axis._replace(length=axis.taps, taps=axis.length) for axis in axes)
    return tuple(axes)


def _correlation(problem: Problem) -> cuda.Correlation:
    is_dgrad, is_wgrad = problem.pass_ == Pass.DGRAD, problem.pass_ == Pass.WGRAD
    source, other, result = (_lines(each.layout) for each in problem.buffers)
    return cuda.Correlation(
        _axes(problem),
        Buffer("source", source),
        Buffer("weights", other if is_wgrad else _as_one_sample(other)),
        Buffer("target", _as_one_sample(result) if is_wgrad else result),
        is_flipped=is_dgrad,
        sums_samples=is_wgrad,
    )


def _as_one_sample(filters: Operand) -> Operand:
    """From (channels, 1, ...) to (1, channels, ...)."""
    (channels, _, *taps), (stride, _, *tap_strides) = filters.shape, filters.strides
    return filters._replace(shape=(1, channels, *taps), strides=(0, stride, *tap_strides))


def _cpu_tiling(problem: Problem) -> spectral.Tiling:
    batch = () if problem.pass_ == Pass.WGRAD else problem.geometry.input_shape[:1]
    return spectral.Tiling.of(batch, _axes(problem), problem.device)


@torch.inference_mode()  # Like the kernels, it may fill a result that was made in this mode.
def _on_cpu(problem: Problem, source: Tensor, other: Tensor, result: Tensor) -> None:
    if not math.isfinite(source.sum() + other.sum()):  # The guards would let 0 times NaN be 0.
        in_torch = aten.function(problem.pass_, problem.geometry, None)
        result.copy_(in_torch(source, other, None, None))
        return
    tiles = _cpu_tiling(problem)
    if problem.pass_ == Pass.WGRAD:
        sums = result.new_empty(result.shape[2:], dtype=torch.float64)
        for channel, filter in enumerate(result):
            total = torch.zeros_like(sums)
            for image, gradient in zip(source[:, channel], other[:, channel], strict=True):
                total += spectral.correlate(image, gradient.double(), tiles, sums)
            filter.copy_(total)
        return
    flipped = range(2, other.dim()) if problem.pass_ == Pass.DGRAD else ()
    for channel, (filter,) in enumerate(other.flip(list(flipped))):
        spectral.correlate(source[:, channel], filter.double(), tiles, result[:, channel])
