"""A convolution for inference, whose weight is packed or transformed once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.conv import planner, select
from faltung.conv.algorithms import ALGORITHMS
from faltung.conv.arguments import Arguments
from faltung.conv.problem import Mode, Pass, Problem
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Prologue, Statistics
from faltung.runtime import executor, machines
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.layout import Operand, in_format
from faltung.runtime.plan import Derive, Plan, Scratch
from faltung.runtime.routes import Routes

_NO_PROLOGUE = Prologue()
# In a plan, a kernel of torch's counts as this many times its estimate. It needs fresh pages for
# its result, cuts the parallel region in two, and keeps its neighbours from running in tiles.
_OUTSIDE_A_PLAN = 2.0


class ConvOptions(NamedTuple):
    """As the public functions take them. With an `output_padding`, the layer is transposed."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int
    output_padding: Any = None
    padding_mode: str = "zeros"
    activation: Activation | None = None


class PreparedConv(torch.nn.Module):
    """`activation(convolution(prologue(input)) + bias + residual)`, without gradients.

    It takes over `weight` and `bias`, which must not change afterwards. The prologue has `...` for
    each tensor, and a call gives those in order. With `statistics`, a call has three results.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        options: ConvOptions,
        prologue: Prologue = _NO_PROLOGUE,
        statistics: Statistics | None = None,
    ) -> None:
        super().__init__()
        channels_last = self.gives_channels_last(Operand.of(weight), options.groups)
        self.weight, self.bias = in_format(weight, channels_last), bias
        self.options, self._prologue, self._statistics = options, prologue, statistics
        self.algorithms: dict[str, None] = {}  # Its keys are those that have run.
        self._derived, self._routes = DerivedWeights(), Routes()

    def forward(self, input: Tensor, residual: Tensor | None = None, *others: Tensor) -> Any:
        given = (input, *others) if residual is None else (input, residual, *others)
        if (run := self._routes.find(None, given)) is None:
            run = self._route(self.problem(*map(Operand.at, (input, residual, *others))))
            self._routes.add(None, given, run, is_ours=True)
        return run(input, self.weight, self.bias, residual, *others)

    def load_kernels(self, input: Operand, residual: Operand | None, *others: Operand) -> None:
        """Those that a first call would need. It launches none, so many threads may do this."""
        choice = select.select(problem := self._inner(self.problem(input, residual, *others)))
        for name in choice.rivals or [choice.algorithm]:
            select.build(name, problem, self._derived)

    def algorithm(self, problem: Problem, in_a_plan: bool = False) -> str:
        """That which is to run it, by itself or in the plan of a network."""
        name, _, estimates, _ = select.select(problem, may_time=True)
        if name == "torch" and in_a_plan and estimates:
            estimates = estimates | {name: estimates[name] * _OUTSIDE_A_PLAN}
            name = min(estimates, key=estimates.__getitem__)
        self.algorithms[name] = None
        return name

    def plan(self, problem: Problem, algorithm: str) -> tuple[Plan, dict[str | Scratch, Tensor]]:
        """For a larger plan: the steps of a call, and the tensors for their weights."""
        steps = Plan()
        weights: dict[str | Scratch, Any] = {"weight": self.weight, "bias": self.bias}
        for step in planner.plan(ALGORITHMS[algorithm], problem, machines.describe(problem.device)):
            if isinstance(step, Derive):
                derive = functools.partial(_derive, step)
                weights[step.result.memory] = self._derived.get(step.form, derive, self.weight)
            else:
                steps.append(step)
        return steps, weights

    def _inner(self, problem: Problem) -> Problem:
        """What an algorithm is given. A subclass may do some stages itself."""
        return problem

    def _route(self, problem: Problem) -> Callable[..., Any]:
        return select.build(self.algorithm(problem), problem, self._derived)

    def _microseconds(self, problem: Problem) -> float:
        algorithm = ALGORITHMS[select.select(problem).algorithm]
        costs = planner.costs(algorithm, problem, machines.describe(problem.device))
        return sum(cost.microseconds for cost in costs)

    def problem(self, input: Operand, residual: Operand | None, *others: Operand) -> Problem:
        names = (name for name, field in self._prologue._asdict().items() if field is ...)
        prologue = self._prologue._replace(**dict(zip(names, others, strict=True)))  # type: ignore[arg-type]
        channels = input.shape[1] + (prologue.beside.shape[1] if prologue.beside else 0)
        whole = input._replace(shape=(input.shape[0], channels, *input.shape[2:]))
        dims, options = self.weight.dim() - 2, self.options._asdict()
        pass_ = Pass.FPROP if self.options.output_padding is None else Pass.DGRAD
        rest = (Operand.at(self.weight), Operand.at(self.bias), residual)
        arguments = Arguments(pass_, dims, algorithm="auto", **options)
        request = arguments.request(whole._replace(dtype=self.weight.dtype), *rest)
        channels_last = self.gives_channels_last(rest[0], self.options.groups)
        problem = request._replace(channels_last=channels_last).problem(input, *rest)
        epilogue = problem.epilogue._replace(statistics=self._statistics)
        return problem._replace(prologue=prologue, epilogue=epilogue, mode=Mode.FROZEN)

    @staticmethod
    def gives_channels_last(weight: Operand, groups: int) -> bool:
        """Images and volumes come out so however they came in, and so do dense sequences."""
        has_kernels = not isinstance(machines.describe(weight.device), machines.Unserved)
        return len(weight.shape) > 3 or (has_kernels and groups == 1)


def _derive(step: Derive, weight: Tensor) -> Tensor:
    given = {"weight": Operand.at(weight)}
    return executor.build(step.plan, given, [step.result], weight.device)(weight)
