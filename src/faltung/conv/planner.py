"""From an algorithm to the plan of a whole fused layer.

An algorithm is given the part of the problem that it fuses. Plain passes in torch's operators do
the rest, so that every algorithm can run every layer, and they compete on their total cost.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.conv import cost, padding
from faltung.conv.algorithms import Algorithm
from faltung.conv.problem import ROLES, Geometry, Mode, Pass, Problem
from faltung.fusion import elementwise, stages
from faltung.fusion.stages import Epilogue, Prologue
from faltung.runtime.borders import Border
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Cpu, Machine
from faltung.runtime.plan import Buffer, Call, Plan

_PADDED_GRADIENT_BYTES = 32 * 2**20


class Division(NamedTuple):
    fused: Problem
    prologue: Prologue | None  # the plain pass before, if there is one
    epilogue: Epilogue | None
    folds_border: bool


def divide(algorithm: Algorithm, problem: Problem, machine: Machine) -> Division:
    fusible, dtype = algorithm.fuses(problem, machine), problem.dtype
    folds_border = problem.pass_ == Pass.DGRAD and problem.geometry.border != Border.CONSTANT
    folds_border &= "border" not in fusible
    fusible = () if folds_border else fusible
    fused, rest = problem.epilogue.split(fusible, dtype)
    source, result = problem.source, problem.result._replace(dtype=dtype)
    if "types" in fusible and not rest.parts:
        result = problem.result
    before = None
    if "prologue" not in fusible and (problem.prologue != Prologue() or source.dtype != dtype):
        before, problem = problem.prologue, problem._replace(prologue=Prologue())
        source = source._replace(dtype=dtype).dense(source.is_channels_last, problem.source_shape)
    after = rest if rest.parts or result != problem.result else None
    inner = problem._replace(epilogue=fused).with_layouts(source, result)
    return Division(inner, before, after, folds_border)


def costs(algorithm: Algorithm, problem: Problem, machine: Machine) -> list[cost.Cost]:
    """Of the algorithm's kernels, and of the plain passes that torch's compiler does not absorb."""
    if problem.geometry.input_shape[0] == 0:
        return []
    fused, before, after, folds_border = divide(algorithm, problem, machine)
    own = algorithm.cost(fused, machine)
    passes = [problem.result.bytes] * (own.passes + (0 if after is None else len(after.parts) or 1))
    if before is not None:
        kernels = 1 if isinstance(machine, Cpu) else len(stages.operands(before)) + 1
        passes += [problem.source.bytes] * kernels
    passes = [problem.result.bytes] * folds_border + passes * (problem.mode != Mode.COMPILED)
    passes += own.copies
    return [own, cost.of_passes(len(passes), sum(passes), problem.device)]


def plan(algorithm: Algorithm, problem: Problem, machine: Machine) -> Plan:
    fused, before, after, folds_border = divide(algorithm, problem, machine)
    source, (source_name, _, result_name) = problem.buffers[0], ROLES[problem.pass_]
    if problem.geometry.input_shape[0] == 0:
        steps = Plan([Call(Tensor.zero_, (fused.buffers[2],))])
    elif folds_border:
        steps = _folding_border(algorithm, fused, machine)
    else:
        steps = algorithm.plan(fused, machine)

    if before is not None:
        prepared = Buffer.new("prepared source", fused.source)
        first = _prologue_pass(before, source, prepared, machine)
        steps = Plan([*first, *steps.bind(**{source_name: prepared})])
    if after is not None:
        sums = Buffer.new("sums", fused.result)
        run = functools.partial(_apply_epilogue, after, problem.result)
        last = Call(run, (sums, *_buffers(after, "")), tuple(problem.results))
        steps = Plan([*steps.bind(**{result_name: sums}), last])
    return steps


def _prologue_pass(prologue: Prologue, source: Buffer, target: Buffer, machine: Machine) -> Plan:
    terms = _buffers(prologue, "prologue_")
    layouts = [each.layout for each in (source, target, *terms)]
    if isinstance(machine, Cpu) and all(map(elementwise.takes, layouts)):
        return elementwise.prologue_pass(
            stages.filled(prologue, iter(terms)), source, target, machine
        )
    run = functools.partial(_apply_prologue, prologue, target.layout)
    return Plan([Call(run, (source, *terms), (target,))])


def _buffers(stage: Any, prefix: str) -> list[Buffer]:
    return [Buffer(*named) for named in stages.operands(stage, prefix).items()]


def _apply_prologue(prologue: Prologue, layout: Operand, x: Tensor, *tensors: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, layout.dtype))
    return layout.holding(stages.filled(prologue, iter(tensors)).apply(x).to(layout.dtype))


def _apply_epilogue(epilogue: Epilogue, layout: Operand, sums: Tensor, *tensors: Tensor) -> Any:
    return stages.filled(epilogue, iter(tensors)).apply(sums, layout.dtype, inplace=True)


def _folding_border(algorithm: Algorithm, problem: Problem, machine: Machine) -> Plan:
    """Dgrad where borders show the input again, which gives its elements several uses.

    This takes the gradient of the padded input, a few samples at a time, and folds its border in.
    """
    geometry, (output, _, input) = padding.prepadded(problem.geometry), problem.buffers
    samples, *sample = geometry.input_shape
    channels_last, steps = problem.input.is_channels_last, Plan()
    step = max(_PADDED_GRADIENT_BYTES // problem.input.dense(False, (1, *sample)).bytes, 1)
    for first in range(0, samples, step):
        part = (0, first, min(step, samples - first))
        padded = Buffer.new("padded", problem.input.dense(channels_last, (part[2], *sample)))
        some = problem._replace(geometry=geometry._replace(input_shape=padded.layout.shape))
        some = some.with_layouts(output.narrow(*part).layout, padded.layout)
        steps += algorithm.plan(some, machine).bind(output=output.narrow(*part), input=padded)
        steps.append(Call(_fold, (padded, input.narrow(*part), problem.geometry)))
    return steps


def _fold(padded: Tensor, target: Tensor, geometry: Geometry) -> None:
    target.copy_(padding.unpad(padded, geometry))
