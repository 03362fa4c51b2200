"""The Winograd algorithm, F(4x4, 3x3). correlation.py has the method."""

import math
from collections.abc import Collection
from typing import Any

import torch

from faltung.conv.algorithms.winograd import cpu, cuda
from faltung.conv.algorithms.winograd.correlation import ELEMENTS, Correlation
from faltung.conv.cost import Cost
from faltung.conv.problem import Mode, Pass, Problem
from faltung.conv.verdict import Verdict, has_kernels
from faltung.runtime.machines import Cpu, Machine
from faltung.runtime.plan import Derive, Plan
from faltung.runtime.sizes import round_up

# Of transformed filters at one time. A back end takes up to 200 MiB more.
_SLICE_BYTES = 288 * 2**20
_SLICE_MULTIPLE = 64  # channels, which no back end pads further
_MOST_CHANNELS = 32_768  # for which the narrowest slice still fits
_OF_VOLUMES = ((3, 3, 3), (1, 3, 3))


def supports(problem: Problem, machine: Machine) -> Verdict:
    geometry = problem.geometry
    if geometry.is_local:
        return Verdict("needs weights that all positions share")
    filters = [(3, 3), *_OF_VOLUMES * isinstance(machine, Cpu)]
    if geometry.filter_size not in filters:
        wanted = " or ".join("x".join(map(str, each)) for each in filters)
        return Verdict(f"needs a {wanted} filter, not {geometry.filter_size}")
    if max(*geometry.stride, *geometry.dilation) > 1:
        return Verdict(
            f"needs stride and dilation 1, not {geometry.stride} and {geometry.dilation}"
        )
    if geometry.groups > 1:
        return Verdict(f"needs one group, not {geometry.groups}")
    if problem.pass_ == Pass.WGRAD:
        return Verdict("computes no weight gradient")
    if problem.dtype != torch.float32:
        return Verdict(f"needs torch.float32, not {problem.dtype}")
    most = _MOST_CHANNELS // math.prod(geometry.filter_size[:-2])
    if geometry.inputs_per_group == 0 or max(geometry.weight_shape[:2]) > most:
        return Verdict(f"takes 1 to {most:,} channels, not {geometry.weight_shape[:2]}")
    return has_kernels(problem, machine)


def fuses(problem: Problem, machine: Machine) -> Collection[str]:
    return ("bias", "residual", "activation")


def cost(problem: Problem, machine: Machine) -> Cost:
    correlation = Correlation.of(problem, 0, problem.result.shape[1])
    name, inputs, outputs = _backend(machine).padded_channels(correlation, machine)
    tiles, weights = correlation.tiles.total, inputs * outputs
    amounts = {"launches": 1, "patches": tiles * inputs, "tiles": tiles * outputs, "inputs": inputs}
    amounts |= {"products": tiles * weights, "weights": weights}
    amounts["transformed weights"] = weights * (problem.mode != Mode.FROZEN)
    amounts["direct sums"] = correlation.failing_share * tiles * weights
    # It is as slow where TF32 is allowed, since it never rounds to that.
    return Cost.of("winograd", problem._replace(allows_tf32=False), machine, amounts, name)


def technique(problem: Problem, machine: Machine) -> str:
    correlation = Correlation.of(problem, 0, problem.result.shape[1])
    return f"F(4x4, 3x3) {_backend(machine).technique(correlation, machine)}"


def plan(problem: Problem, machine: Machine) -> Plan:
    depth = problem.source.shape[1] * math.prod(problem.geometry.filter_size[:-2])
    inputs, outputs = round_up(depth, _SLICE_MULTIPLE), problem.result.shape[1]
    step = _SLICE_BYTES // (ELEMENTS * inputs * torch.float32.itemsize * _SLICE_MULTIPLE)
    steps, backend = Plan(), _backend(machine)
    for first in range(0, outputs, step * _SLICE_MULTIPLE):
        correlation = Correlation.of(problem, first, min(step * _SLICE_MULTIPLE, outputs - first))
        transform, filters = backend.transform_filters(correlation, machine)
        steps.append(Derive(("winograd", first), Plan([transform]), filters))
        steps += backend.correlate(correlation, machine, filters)
    return steps


def _backend(machine: Machine) -> Any:
    return cpu if isinstance(machine, Cpu) else cuda
