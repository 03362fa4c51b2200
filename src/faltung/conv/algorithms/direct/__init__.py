"""Direct convolution from patches in shared memory, for dense layers of few channels.

An implicit GEMM gathers each input once for every tap. Here a patch with its halo is read once, and
a tap is only another start address for Hopper's wgmma. Every value passes through registers on its
way in and out, so the whole fused layer needs no pass of its own.
"""

import math
from collections.abc import Collection

import torch

from faltung.conv.algorithms.direct import cuda
from faltung.conv.algorithms.direct.correlation import correlations
from faltung.conv.cost import Cost
from faltung.conv.problem import Geometry, Pass, Problem
from faltung.conv.verdict import Verdict, has_kernels
from faltung.fusion.stages import Prologue
from faltung.runtime.machines import Cpu, Gpu, Machine
from faltung.runtime.plan import Plan

_MOST_CHANNELS, _MOST_TAPS, _MOST_PHASES = 512, 128, 16
_MOST_PIXELS = 2**30  # Positions in a sample and the numbers of tiles have 32 bits.


def supports(problem: Problem, machine: Machine) -> Verdict:
    if isinstance(machine, Cpu):
        return Verdict("needs a Hopper GPU (sm_90), not a CPU")
    if not (isinstance(machine, Gpu) and has_kernels(problem, machine)):
        return has_kernels(problem, machine)
    if machine.architecture != "sm_90":
        return Verdict(f"needs a Hopper GPU (sm_90), not {machine.architecture}")
    if problem.dtype == torch.float32 and not problem.allows_tf32:
        return Verdict("takes float32 only where torch allows TF32 for convolutions")
    geometry = problem.geometry
    if not (verdict := _takes(geometry) and _takes_phases(geometry, problem.pass_)):
        return verdict
    if not cuda.has_room(_with_only((), problem), machine):
        return Verdict(
            f"has no room on the chip for {geometry.weight_shape[:2]} channels with a filter that "
            f"spans {geometry.reach} and a stride of {geometry.stride}"
        )
    return Verdict()


def _takes(geometry: Geometry) -> Verdict:
    channels, pixels = geometry.weight_shape[:2], math.prod(geometry.padded_size)
    if geometry.is_local:
        return Verdict("needs weights that all positions share")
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


def _takes_phases(geometry: Geometry, pass_: Pass) -> Verdict:
    if pass_ != Pass.FPROP and math.prod(geometry.stride) > _MOST_PHASES:
        return Verdict(
            f"takes a transposed layer, or a gradient, only if the product of the strides is at "
            f"most {_MOST_PHASES}, unlike that of {geometry.stride}"
        )
    has_gaps = (a.taps < a.stride or math.gcd(a.stride, a.dilation) > 1 for a in geometry.axes)
    if pass_ == Pass.DGRAD and any(has_gaps):
        return Verdict(
            f"takes a transposed layer, or dgrad, only if the stride {geometry.stride} is at most "
            f"the filter's size and has no factor in common with the dilation"
        )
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


def fuses(problem: Problem, machine: Machine) -> Collection[str]:
    """Nothing, in the rare case that it would not fit."""
    fused = cuda.fuses(problem)
    return fused if cuda.has_room(_with_only(fused, problem), machine) else ()


def cost(problem: Problem, machine: Machine) -> Cost:
    tilings = cuda.tilings(problem, machine)
    amounts = {"launches": len(tilings), "cycles": sum(tiling.work.cycles for tiling in tilings)}
    amounts["weights"] = math.prod(problem.geometry.weight_shape)
    copies = tuple(buffer.layout.bytes for buffer in cuda.copies(problem))
    return Cost.of("direct", problem, machine, amounts)._replace(copies=copies)


def technique(problem: Problem, machine: Machine) -> str:
    phases = len(correlations(problem))
    return "patches in shared memory, with wgmma" + f", in {phases} phases" * (phases > 1)


def plan(problem: Problem, machine: Machine) -> Plan:
    assert isinstance(machine, Gpu)
    return cuda.plan(problem, machine)
