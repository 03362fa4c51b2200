"""Choosing the algorithm for a problem: the least estimated cost wins.

Where the user has set `torch.backends.cudnn.benchmark`, close rivals on a GPU are timed instead.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from faltung.conv import autotune, planner
from faltung.conv.algorithms import ALGORITHMS
from faltung.conv.problem import ROLES, Mode, Problem
from faltung.errors import ArgumentError
from faltung.runtime import cache, executor, machines
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.machines import Gpu, Machine

MEASURED_CARDS = ("sm_90",)
_TRUSTED = ("depthwise", "torch")  # on other cards, without timing
# Estimates err, and a loss to torch is worse than a missed gain, so ours must promise this share of
# its time. Where torch's depthwise kernels are misjudged, they are mostly slower than estimated.
_USUAL_CAUTION, _CAUTION = 0.9, {"depthwise": 1.0, "torch": 1.0}
# Times the least estimate, up to which a candidate is worth timing. Ours must first be compiled. In
# the recorded sweeps, choices are then within 1.4% of the best on average.
_USUALLY_PLAUSIBLE, _PLAUSIBLE = 1.3, {"torch": 1.7}
# Microseconds that the host spends on a layer that we differentiate, and not on one of torch's.
_TRAINING_OVERHEAD = 40.0
# In eager training, the host needs this long for a layer with its norm and activation, as in
# ResNet-50 at batch 16. A GPU that is done sooner only waits.
_HOST_TIME_OF_A_LAYER = 300.0


class Choice(NamedTuple):
    algorithm: str
    passed_over: dict[str, str]  # for each of our algorithms that is not chosen, why
    estimates: dict[str, float]  # microseconds, for each that could run; measured, if it was timed
    rivals: tuple[str, ...] = ()  # those that are still to be timed


def select(problem: Problem, algorithm: str = "auto", may_time: bool = False) -> Choice:
    """Only with `may_time` is anything compiled or launched."""
    machine = machines.describe(problem.device)
    verdicts = {name: each.supports(problem, machine) for name, each in ALGORITHMS.items()}
    reasons = {name: verdict.reason for name, verdict in verdicts.items() if verdict.reason}
    if algorithm in reasons:
        raise ArgumentError(
            f"algorithm={algorithm!r} {reasons[algorithm]}; algorithm='auto' would run"
        )
    able = [name for name in ALGORITHMS if name not in reasons]
    is_contested = len(able) > 1 and not problem.geometry.is_local  # Torch would store each window.
    estimates = {name: _estimate(name, problem, machine) for name in able if is_contested}
    rivals: tuple[str, ...] = ()
    if algorithm != "auto":
        chosen, why = algorithm, "was not asked for"
    elif cache.is_disabled():
        chosen, why = "torch", f"is turned off by {cache.DISABLING_VARIABLE}"
    elif not is_contested:
        chosen, why = able[0], ""
    elif (rivals := _worth_timing(machine, estimates)) and (
        times := autotune.times(problem, rivals, build, may_time)
    ):
        chosen, why = min(times, key=times.__getitem__), "was slower when timed, or was not timed"
        estimates, rivals = estimates | times, ()
    else:
        chosen, why = _least(machine, estimates)
    others = {name: why for name in able if name not in (chosen, "torch")}
    return Choice(chosen, reasons | others, estimates, rivals)


def _estimate(name: str, problem: Problem, machine: Machine) -> float:
    return sum(cost.microseconds for cost in planner.costs(ALGORITHMS[name], problem, machine))


def _scores(estimates: dict[str, float]) -> dict[str, float]:
    return {name: time / _CAUTION.get(name, _USUAL_CAUTION) for name, time in estimates.items()}


def _is_unmeasured(machine: Machine) -> bool:
    return isinstance(machine, Gpu) and machine.architecture not in MEASURED_CARDS


def _worth_timing(machine: Machine, estimates: dict[str, float]) -> tuple[str, ...]:
    if not (isinstance(machine, Gpu) and torch.backends.cudnn.benchmark):
        return ()
    scores = _scores(estimates)
    least, limits = min(scores.values()), _PLAUSIBLE
    if _is_unmeasured(machine):
        limits = dict.fromkeys(scores, _PLAUSIBLE["torch"]) | {"torch": math.inf}
    names = tuple(n for n in scores if scores[n] <= least * limits.get(n, _USUALLY_PLAUSIBLE))
    return names if len(names) > 1 else ()


def _least(machine: Machine, estimates: dict[str, float]) -> tuple[str, str]:
    """Its name, and what is to be said of the others."""
    scores = _scores(estimates)
    best = min(scores, key=scores.__getitem__)
    if _is_unmeasured(machine) and not torch.backends.cudnn.benchmark and best not in _TRUSTED:
        best = min((name for name in scores if name in _TRUSTED), key=scores.__getitem__)
        return best, "is slower, or is tried on this card only with torch.backends.cudnn.benchmark"
    return best, "is estimated to be slower, or to gain too little"


def build(name: str, problem: Problem, derived: DerivedWeights | None = None) -> Callable[..., Any]:
    """The function that runs the problem. It takes `problem.arguments`, and gives its `results`."""
    plan = planner.plan(ALGORITHMS[name], problem, machines.describe(problem.device))
    return executor.build(plan, problem.arguments, problem.results, problem.device, derived)


def derivatives(problem: Problem, algorithm: str) -> dict[str, tuple[Problem, str]]:
    """For each tensor that the pass reads: the pass that gives its gradient, and its algorithm."""
    found, machine = {}, machines.describe(problem.device)
    for pass_, (source, other, result) in ROLES.items():
        if pass_ != problem.pass_:
            operands = (getattr(problem, source), getattr(problem, other))
            derivative = Problem.of(pass_, problem.geometry, *operands)._replace(mode=problem.mode)
            named = ALGORITHMS.get(algorithm)
            has_none = named and named.supports(derivative, machine).reason
            found[result] = (derivative, "auto" if has_none else algorithm)
    return found


def is_worth_differentiating(problem: Problem, algorithm: str, may_time: bool = False) -> bool:
    """Whether our kernels gain more in a training step than our autograd node costs."""
    if algorithm != "auto" or problem.geometry.is_local:
        return select(problem, algorithm).algorithm != "torch"
    passes = [problem, *(each for each, _ in derivatives(problem, algorithm).values())]
    choices = [select(each, may_time=may_time) for each in passes]
    torchs = sum(choice.estimates.get("torch", 0) for choice in choices)
    ours = sum(choice.estimates.get(choice.algorithm, 0) for choice in choices)
    if problem.mode == Mode.EAGER and isinstance(machines.describe(problem.device), Gpu):
        ours = max(ours, _HOST_TIME_OF_A_LAYER)
    return torchs - ours > _TRAINING_OVERHEAD
