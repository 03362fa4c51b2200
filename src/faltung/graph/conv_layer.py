"""A frozen convolution, with one pass of ours for each stage that its kernel does not fuse.

On a GPU the planner would take one of torch's kernels for each term, and those that broadcast run
at about half the speed of memory. A norm's pointwise kernel does a whole stage at once.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from faltung import norm
from faltung.conv import PreparedConv, Problem, fused
from faltung.fusion import stages
from faltung.fusion.stages import Epilogue, Prologue
from faltung.graph import norm_layers
from faltung.graph.hooks import Unhooked
from faltung.norm import Norm
from faltung.runtime import machines

_CAUTION = 0.9  # Passes of their own must promise this share of the time of the whole layer.
Run = Callable[..., Any]


class ConvLayer(PreparedConv, Unhooked):
    def _inner(self, problem: Problem) -> Problem:
        if not (machines.has_gpu_kernels(problem.device) and norm.has_kernels(self.weight)):
            return problem
        parts = [*_parts(problem)]
        if len(parts) == 1 or 0 in problem.result.shape:
            return problem

        def microseconds(inner: Problem) -> float:
            time = self._microseconds(inner) + _time_of_the_rest(problem, inner)
            return time if inner == problem else time / _CAUTION

        return min(parts, key=microseconds)

    def _route(self, problem: Problem) -> Run:
        inner = self._inner(problem)
        run = super()._route(inner)
        if inner.prologue != problem.prologue:
            run = functools.partial(_after_prologue, _text(problem.prologue, problem), run)
        if not inner.epilogue.parts and problem.epilogue._replace(statistics=None).parts:
            table = _table(self.bias, problem)
            run = functools.partial(_with_epilogue, _text(problem.epilogue, problem), table, run)
        if inner.epilogue.statistics != problem.epilogue.statistics:
            run = functools.partial(_with_moments, run)
        return run


def _parts(problem: Problem) -> Iterator[Problem]:
    """What may be left to the convolution, if our passes do the rest."""
    epilogues = [problem.epilogue, problem.epilogue._replace(statistics=None)]
    residual = problem.epilogue.residual
    epilogues += [Epilogue()] * (residual is None or residual.shape == problem.result.shape)
    table = stages.operands(problem.prologue)
    is_norm = [*table] == ["mean", "scale", "shift"] and len({t.shape for t in table.values()}) == 1
    for epilogue in dict.fromkeys(epilogues):
        yield (inner := problem._replace(epilogue=epilogue))
        if is_norm:
            source = problem.source._replace(dtype=problem.dtype)
            source = source.dense(source.is_channels_last)
            yield inner._replace(prologue=Prologue()).with_layouts(source, problem.result)


def _time_of_the_rest(problem: Problem, inner: Problem) -> float:
    moved = [problem.source.bytes + inner.source.bytes] * (inner.prologue != problem.prologue)
    rest = problem.epilogue.parts.keys() - inner.epilogue.parts.keys()
    moved += [(2 + ("residual" in rest)) * problem.result.bytes] * bool(rest - {"statistics"})
    moved += [problem.result.bytes] * ("statistics" in rest)
    return sum(fused.pointwise_microseconds(each, problem.device) for each in moved)


def _text(stage: Prologue | Epilogue, problem: Problem) -> str:
    return Norm(activation=stage.activation, dtype=problem.dtype).text


def _table(bias: Tensor | None, problem: Problem) -> tuple[Tensor, ...]:
    """The mean, scale and shift that only add the bias."""
    shape = (1, problem.result.shape[1], *[1] * problem.geometry.dims)
    zeros = torch.zeros(shape, dtype=torch.float32, device=problem.device)
    return zeros, zeros + 1, zeros if bias is None else bias.float().reshape(shape)


def _after_prologue(text: str, run: Run, input: Tensor, *others: Any) -> Any:
    return run(norm.launch("apply", input, *others[3:], None, text, ()), *others[:3])


def _with_epilogue(text: str, table: tuple[Tensor, ...], run: Run, *given: Any) -> Tensor:
    input, weight, _, residual, *others = given
    return norm.launch("apply", run(input, weight, None, None, *others), *table, residual, text, ())


def _with_moments(run: Run, *given: Any) -> tuple[Tensor, ...]:
    return (result := run(*given)), *norm_layers.moments(result)
