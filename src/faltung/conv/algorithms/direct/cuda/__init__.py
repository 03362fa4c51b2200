"""Direct convolution on Hopper: what its kernels fuse, and the best tiling of each phase."""

import functools
import math
from collections.abc import Collection, Iterator

import torch

from faltung.conv.algorithms.direct.correlation import Correlation, correlations
from faltung.conv.algorithms.direct.cuda import fprop, operands, target, wgrad
from faltung.conv.cost import Cost
from faltung.conv.problem import Geometry, Pass, Problem
from faltung.conv.verdict import Verdict
from faltung.fusion import stages
from faltung.fusion.stages import Prologue
from faltung.runtime.cuda.wgmma import CHUNK_BYTES
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.machines import HOPPER, Gpu
from faltung.runtime.plan import Buffer, Plan, in_layout

Tiling = fprop.Tiling | wgrad.Tiling
_MOST_CHANNELS, _MOST_TAPS = 512, 128
_MOST_PIXELS = 2**30  # Positions in a sample and the numbers of tiles have 32 bits.


def supports(problem: Problem, gpu: Gpu) -> Verdict:
    if gpu.architecture != HOPPER.architecture:
        return Verdict(f"needs a Hopper GPU (sm_90), not {gpu.architecture}")
    if problem.dtype == torch.float32 and not problem.allows_tf32:
        return Verdict("takes float32 only where torch allows TF32 for convolutions")
    if not (verdict := _takes(problem.geometry)):
        return verdict
    if not has_room(_with_only((), problem), gpu):
        geometry = problem.geometry
        return Verdict(
            f"has no room on the chip for {geometry.weight_shape[:2]} channels with a filter that "
            f"spans {geometry.reach} and a stride of {geometry.stride}"
        )
    return Verdict()


def _takes(geometry: Geometry) -> Verdict:
    channels, pixels = geometry.weight_shape[:2], math.prod(geometry.padded_size)
    if geometry.groups > 1:
        return Verdict(f"needs one group, not {geometry.groups}")
    if not 0 < min(channels) <= max(channels) <= _MOST_CHANNELS:
        return Verdict(f"takes 1 to {_MOST_CHANNELS} channels, not {channels}")
    if math.prod(geometry.filter_size) > _MOST_TAPS:
        return Verdict(f"takes filters of up to {_MOST_TAPS} taps, not {geometry.filter_size}")
    pixels = max(pixels, math.prod(geometry.input_shape[2:])) * geometry.input_shape[0]
    if 0 in geometry.input_shape[2:] or pixels > _MOST_PIXELS:
        return Verdict(f"takes 1 to {_MOST_PIXELS:,} pixels in a batch")
    return Verdict()


def _with_only(fused: Collection[str], problem: Problem) -> Problem:
    """What is left for the kernels, if plain passes do all else."""
    source, result = problem.source, problem.result
    if "prologue" not in fused and (
        problem.prologue != Prologue() or source.dtype != problem.dtype
    ):
        source = source._replace(dtype=problem.dtype).dense(
            source.is_channels_last, problem.source_shape
        )
        problem = problem._replace(prologue=Prologue())
    epilogue, _ = problem.epilogue.split(fused, problem.dtype)
    return problem._replace(epilogue=epilogue).with_layouts(
        source, result._replace(dtype=problem.dtype)
    )


def fuses(problem: Problem, gpu: Gpu) -> Collection[str]:
    """Nothing, in the rare case that it would not fit."""
    fused = ["prologue"] * _takes_prologue(problem)
    if problem.pass_ != Pass.WGRAD:
        fused += _of_epilogue(problem)
    return fused if has_room(_with_only(fused, problem), gpu) else ()


def _takes_prologue(problem: Problem) -> bool:
    source, beside = problem.source, problem.prologue.beside
    if beside:  # A thread loads its chunks from either, with the same instructions.
        if not all(operands.is_addressable(each, each.shape) for each in (source, beside)):
            return False
        accesses = (operands.Tensor.of(Buffer("", x), x.shape, 1).access for x in (source, beside))
        are_alike = len({access._replace(pack=1) for access in accesses}) == 1
        if not are_alike or source.shape[1] * problem.dtype.itemsize % CHUNK_BYTES:
            return False
    return source.dtype in operands.DTYPES and _has_terms(problem.prologue, problem.source_shape)


def _of_epilogue(problem: Problem) -> list[str]:
    shape, slope = problem.result.shape, problem.epilogue.slope
    terms = target.as_prologue(problem.epilogue, problem.geometry.dims)
    named = {"scale": terms.scale, "bias": terms.shift, "residual": terms.other}
    fused = [name for name, term in named.items() if term and operands.is_term(term, shape)]
    if slope and not slope.prologue.beside and operands.is_addressable(slope.input, shape):
        fused += ["slope"] * _has_terms(slope.prologue, shape)
    has_phases = problem.pass_ == Pass.DGRAD and max(problem.geometry.stride) > 1
    fused += ["statistics"] * (not has_phases)
    fused += ["types"] * (problem.result.dtype in operands.DTYPES)
    return [*fused, "activation"]


def _has_terms(prologue: Prologue, shape: Shape) -> bool:
    terms = stages.operands(prologue._replace(beside=None)).values()
    return all(operands.is_term(term, shape) for term in terms)


@functools.lru_cache(256)
def has_room(problem: Problem, gpu: Gpu) -> bool:
    return all(any(candidates(correlation, gpu)) for correlation in correlations(problem))


def candidates(correlation: Correlation, gpu: Gpu) -> Iterator[Tiling]:
    given = _feature_maps(correlation.problem)
    sources = [Buffer(each.name, _addressable(each.layout)) for each in given]
    if correlation.problem.pass_ == Pass.WGRAD:
        return wgrad.tilings(correlation, sources[0], sources[1], gpu)
    return fprop.tilings(correlation, sources[0], gpu)


@functools.lru_cache(256)
def tilings(problem: Problem, gpu: Gpu) -> list[Tiling]:
    return [
        min(candidates(correlation, gpu), key=lambda tiling: tiling.work.cycles)
        for correlation in correlations(problem)
    ]


def copies(problem: Problem) -> list[Buffer]:
    """The feature maps that kernels cannot read as they lie."""
    return [given for given in _feature_maps(problem) if _addressable(given.layout) != given.layout]


def cost(problem: Problem, gpu: Gpu) -> Cost:
    chosen = tilings(problem, gpu)
    amounts = {"launches": len(chosen), "cycles": sum(tiling.work.cycles for tiling in chosen)}
    amounts["weights"] = math.prod(problem.geometry.weight_shape)
    copied = tuple(buffer.layout.bytes for buffer in copies(problem))
    return Cost.of("direct", problem, gpu, amounts)._replace(copies=copied)


def technique(problem: Problem, gpu: Gpu) -> str:
    return "patches in shared memory, with wgmma"


def plan(problem: Problem, gpu: Gpu) -> Plan:
    steps = Plan()
    copied = {old.name: in_layout(steps, old, _addressable(old.layout)) for old in copies(problem)}
    for tiling in tilings(problem, gpu):
        steps += tiling.plan().bind(**copied)
    return steps


def _feature_maps(problem: Problem) -> tuple[Buffer, ...]:
    """Those that are read in patches."""
    return problem.buffers[: 2 if problem.pass_ == Pass.WGRAD else 1]


def _addressable(layout: Operand) -> Operand:
    return layout if operands.is_addressable(layout, layout.shape) else layout.dense(True)
