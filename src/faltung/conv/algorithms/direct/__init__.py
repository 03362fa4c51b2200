"""Direct convolution for dense layers, with the whole fused layer in one kernel.

On Hopper, a patch with its halo is read into shared memory once, and a tap is only another start
address for wgmma. On a CPU, windows are gathered in L2, and multiplied in register tiles. Every
value passes through registers on its way in and out, so the stages need no pass of their own.
"""

import math
from collections.abc import Collection
from typing import Any

from faltung.conv.algorithms.direct import cpu, cuda
from faltung.conv.algorithms.direct.correlation import correlations
from faltung.conv.cost import Cost
from faltung.conv.problem import Geometry, Pass, Problem
from faltung.conv.verdict import Verdict, has_kernels
from faltung.runtime.machines import Cpu, Machine
from faltung.runtime.plan import Plan

_MOST_PHASES = 16


def supports(problem: Problem, machine: Machine) -> Verdict:
    if problem.geometry.is_local:
        return Verdict("needs weights that all positions share")
    verdict = has_kernels(problem, machine) and _takes_phases(problem.geometry, problem.pass_)
    return verdict and _backend(machine).supports(problem, machine)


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


def fuses(problem: Problem, machine: Machine) -> Collection[str]:
    return _backend(machine).fuses(problem, machine)


def cost(problem: Problem, machine: Machine) -> Cost:
    return _backend(machine).cost(problem, machine)


def technique(problem: Problem, machine: Machine) -> str:
    phases = len(correlations(problem))
    return _backend(machine).technique(problem, machine) + f", in {phases} phases" * (phases > 1)


def plan(problem: Problem, machine: Machine) -> Plan:
    return _backend(machine).plan(problem, machine)


def _backend(machine: Machine) -> Any:
    return cpu if isinstance(machine, Cpu) else cuda
