"""A convolution for inference, whose weight is packed or transformed once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.conv import plans, select, with_onednn, with_torch
from faltung.conv.arguments import Arguments
from faltung.conv.problem import Pass, Problem, Run
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.kept import Kept
from faltung.runtime.layout import Operand, in_format

_MOST_PLANS = 256


class ConvOptions(NamedTuple):
    """As the public functions take them. With an `output_padding`, the layer is transposed."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int
    output_padding: Any = None
    padding_mode: str = "zeros"
    activation: str | None = None


class Prepared(NamedTuple):
    algorithm: str
    run: Run


class PreparedConv(torch.nn.Module):
    """`activation(convolution(input) + bias + residual)`, without gradients.

    It takes over `weight` and `bias`, which must not change afterwards. Images and volumes come out
    channels last, however they came in.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> None:
        super().__init__()
        self.weight, self.bias = in_format(weight, channels_last=weight.dim() > 3), bias
        self.options = options
        self._derived = DerivedWeights()
        self._plans = Kept[Prepared](_MOST_PLANS)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        key = plans.key(None, input, self.weight, None, residual)
        if (plan := self._plans.get(key)) is None:
            plan = self.prepare(
                Operand.at(input), None if residual is None else Operand.at(residual)
            )
            self._plans.keep(key, plan)
        return plan.run(input, self.weight, self.bias, residual)

    @property
    def algorithms(self) -> list[str]:
        """Those that have run, each once."""
        return list(dict.fromkeys(plan.algorithm for plan in self._plans.values()))

    def prepare(self, input: Operand, residual: Operand | None) -> Prepared:
        """Choose an algorithm, and compile or load its kernels."""
        problem = self._problem(input, residual)
        name, _ = select.choose(problem, "auto")
        if name != "torch":
            return Prepared(name, select.prepare(name, problem))
        channels_last = problem.geometry.dims > 1
        is_usable = input.is_dense(channels_last)
        problem = problem if is_usable else problem._replace(first=input.dense(channels_last))
        prepare = with_onednn.prepare if with_onednn.applies(problem) else with_torch.prepare_fused
        run = prepare(problem)
        if is_usable:
            return Prepared(name, run)
        new_input = problem.first.allocator()
        return Prepared(name, lambda input, *others: run(new_input().copy_(input), *others))

    def _problem(self, input: Operand, residual: Operand | None) -> Problem:
        options = self.options._asdict()
        pass_ = Pass.FORWARD if self.options.output_padding is None else Pass.INPUT_GRADIENT
        arguments = Arguments(pass_, self.weight.dim() - 2, algorithm="auto", **options)
        bias = None if self.bias is None else Operand.at(self.bias)
        problem = arguments.problem(input, Operand.at(self.weight), bias, residual)
        return problem._replace(allows_tf32=plans.allows_tf32(input.dtype), kept=self._derived)
