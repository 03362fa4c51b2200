"""One pass of a fused layer, divided between a kernel and torch's compiler.

The planner's plain passes take a kernel for each operator, where Inductor needs one for all. So a
stage goes to our operator only if the chosen kernel fuses it, and otherwise stays in the graph.
"""

import operator as items
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.conv import operator, planner, select
from faltung.conv.algorithms import ALGORITHMS, vendor
from faltung.conv.cost import of_passes
from faltung.conv.fused import forms
from faltung.conv.problem import Mode, Pass, Problem, Request
from faltung.fusion import stages
from faltung.fusion.stages import Epilogue, Prologue
from faltung.runtime import ahead, cache, flops, inductor, machines
from faltung.runtime.layout import Operand, in_format
from faltung.runtime.routes import Routes
from faltung.runtime.symbols import with_example_sizes

# On a GPU, the rate of plain passes is for each byte of the result, and for kernels that broadcast,
# at about half the speed of memory. A compiled pass moves this many bytes in the time of one.
_COMPILED_BYTES = 4
_CAUTION = 0.9  # Ours must promise this share of torch's time, as in `select`.
# Microseconds. In a shorter pass, timing would gain about what our operator costs the host.
_LEAST_TIMED = 300.0
_routes = Routes()
_build = cache.cached(select.build)


class Division(NamedTuple):
    microseconds: float  # with what is left to the compiler
    algorithm: str
    fuses_prologue: bool = False
    fused_parts: tuple[str, ...] = ()  # of the epilogue
    is_timed: bool = False  # at its first call, against close rivals

    @property
    def is_torchs(self) -> bool:
        return self.algorithm == "torch" and set(self.fused_parts) <= {"bias"}

    @property
    def needs_our_operator(self) -> bool:
        return self.is_timed or not self.is_torchs


class FusedPass(NamedTuple):
    """Its stages hold tensors."""

    request: Request
    source: Tensor
    other: Tensor
    prologue: Prologue = Prologue()
    epilogue: Epilogue = Epilogue()

    def problem(self, describe: Callable[[Tensor], Operand] = Operand.of) -> Problem:
        plain = self.request.problem(describe(self.source), describe(self.other), None, None)
        prologue, epilogue = (forms.mapped(describe, s) for s in (self.prologue, self.epilogue))
        return plain._replace(prologue=prologue, epilogue=epilogue)

    def run(self) -> list[Tensor]:
        """The result, and its statistics if there are any."""
        division = divide(with_example_sizes(self.problem()))
        if not division.needs_our_operator:
            return self.in_torch()
        inner = self if division.fuses_prologue else self._with_prologue_applied()
        if division.algorithm == "torch":
            inner = inner._in_the_results_format()
        parts = self.epilogue.parts
        fused = Epilogue(**{name: parts.pop(name) for name in division.fused_parts})
        results = torch.ops.faltung.fused_pass.default(*inner._replace(epilogue=fused)._flat())
        return as_list(Epilogue(**parts).apply(results[0])) if parts else results

    def launch(self) -> list[Tensor]:
        """As `run`, but outside a graph, by the request's algorithm and the planner's passes."""
        return _route(self.problem(Operand.at), self.request.algorithm)(*self._flat()[0])

    def in_torch(self) -> list[Tensor]:
        """In operators that torch can differentiate."""
        (pass_, geometry, *_), channels_last = self.request, bool(self.request.channels_last)
        plain, rest = self._with_prologue_applied()._in_the_results_format(), self.epilogue
        bias, rest = (rest.bias, rest._replace(bias=None)) if rest.scale is None else (None, rest)
        convolve = vendor.aten.function(pass_, geometry, channels_last)
        sums = convolve(plain.source, plain.other, bias, None)
        return as_list(rest.apply(sums if pass_ == Pass.WGRAD else in_format(sums, channels_last)))

    def _with_prologue_applied(self) -> "FusedPass":
        source = applied(self.prologue, self.source, self.other.dtype)
        return self._replace(source=source, prologue=Prologue())

    def _in_the_results_format(self) -> "FusedPass":
        """Torch would make these copies itself, where the compiler cannot fuse or fold them."""
        if not self.request.channels_last or self.request.geometry.dims == 1:
            return self
        return self._replace(source=_channels_last(self.source), other=_channels_last(self.other))

    def _flat(self) -> tuple[list[Tensor], str, list[torch.SymInt]]:
        tensors = [self.source, self.other]
        both = (forms.form_of(self.epilogue, tensors), forms.form_of(self.prologue, tensors))
        request = (*operator.flatten(self.request), self.request.channels_last)
        return tensors, *operator.to_text((request, *both))

    @classmethod
    def parse(cls, tensors: list[Any], text: str, symbols: list[Any]) -> "FusedPass":
        request, after, before = operator.from_text(text, symbols)
        rest = iter(tensors[2:])
        epilogue = forms.stage_from("epilogue", after, rest)
        prologue = forms.stage_from("prologue", before, rest)
        return cls(operator.unflatten(*request), tensors[0], tensors[1], prologue, epilogue)


def applied(prologue: Prologue, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The prologue in torch's operators."""
    if forms.is_empty(prologue):
        return x.to(dtype)
    return in_format(prologue.apply(x).to(dtype), Operand.of(x).is_channels_last)


def pointwise_microseconds(moved_bytes: int, device: torch.device) -> float:
    """The estimate for a kernel of torch's compiler that reads and writes so many bytes."""
    rated = moved_bytes // (1 if device.type == "cpu" else _COMPILED_BYTES)
    return of_passes(moved_bytes > 0, rated, device).microseconds


@cache.cached
def divide(problem: Problem) -> Division:
    """The least estimate, among the parts that each algorithm would fuse."""
    machine, divisions = machines.describe(problem.device), []
    for inner in dict.fromkeys(_fusible(problem, machine)):
        name, _, _, rivals = select.select(inner)
        if planner.divide(ALGORITHMS[name], inner, machine).fused == inner:
            own = sum(cost.microseconds for cost in planner.costs(ALGORITHMS[name], inner, machine))
            time = own / (1 if name == "torch" else _CAUTION)
            time += _time_of_the_rest(problem, inner, name)
            fuses_prologue = inner.prologue != Prologue()
            is_timed = bool(rivals) and own >= _LEAST_TIMED
            parts = tuple(inner.epilogue.parts)
            divisions.append(Division(time, name, fuses_prologue, parts, is_timed))
    best = min(divisions, key=lambda each: (each.microseconds, -len(each.fused_parts)))
    # Inside our operator, torch would add the bias in a pass that the compiler cannot fuse.
    return best._replace(fused_parts=()) if best.is_torchs and best.is_timed else best


def _fusible(problem: Problem, machine: machines.Machine) -> Iterator[Problem]:
    plain = planner.divide(vendor, problem, machine).fused
    yield plain._replace(epilogue=Epilogue(), mode=Mode.COMPILED)
    for variant in dict.fromkeys((problem, plain._replace(epilogue=problem.epilogue))):
        for algorithm in ALGORITHMS.values():
            if not algorithm.supports(variant, machine).reason:
                yield planner.divide(algorithm, variant, machine).fused


def _time_of_the_rest(problem: Problem, inner: Problem, algorithm: str) -> float:
    """Torch's bias counts as free, since the compiler may add it in whatever reads the result."""
    before = after = 0
    if inner.prologue != problem.prologue or inner.source.dtype != problem.source.dtype:
        before = problem.source.bytes + _bytes(problem.prologue) + inner.source.bytes
    rest = {k: v for k, v in problem.epilogue.parts.items() if k not in inner.epilogue.parts}
    if rest.keys() - {"statistics", *["bias"] * (algorithm == "torch")}:
        after = 2 * problem.result.bytes + _bytes(Epilogue(**rest))
    if "statistics" in rest:
        after += problem.result.bytes * (1 if problem.epilogue.slope is None else 2)
    return sum(pointwise_microseconds(moved, problem.device) for moved in (before, after))


def _bytes(stage: Prologue | Epilogue) -> int:
    return sum(operand.bytes for operand in stages.operands(stage).values())


def as_list(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _channels_last(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this gives a single channel the strides by which torch tells."""
    return tensor.to(memory_format=(torch.channels_last, torch.channels_last_3d)[tensor.dim() - 4])


def _kernel(tensors: list[Tensor], text: str, symbols: list[int]) -> Any:
    """`faltung::fused_pass`, on real tensors."""
    if (run := _routes.find(key := (text, *symbols), given := tuple(tensors))) is None:
        run = _route(FusedPass.parse(tensors, text, symbols).problem(Operand.at))
        _routes.add(key, given, run, is_ours=True)
    return run(*tensors)


def _route(problem: Problem, algorithm: str = "auto") -> Callable[..., Any]:
    """It selects again, since the sizes may not be those that were traced."""
    kernels = _build(select.select(problem, algorithm, may_time=True).algorithm, problem)
    fused = stages.operands(problem.epilogue) | stages.operands(problem.prologue, "prologue_")
    given = [*list(problem.arguments)[:2], *fused]
    pick = items.itemgetter(*(given.index(n) if n in given else -1 for n in problem.arguments))
    layouts = [result.layout for result in problem.results]

    # Compiled code relies on the strides that the fake operator promised.
    def run(*tensors: Tensor) -> list[Tensor]:
        return list(map(Operand.holding, layouts, as_list(kernels(*pick((*tensors, None))))))

    return run


def _fake(*arguments: Any) -> list[Tensor]:
    problem = FusedPass.parse(*arguments).problem()
    ahead.start(_load_kernels, problem)
    return [result.layout.empty() for result in problem.results]


def _load_kernels(problem: Problem) -> None:
    choice = select.select(problem)
    for name in choice.rivals or [choice.algorithm]:
        select.build(name, problem)


def _multiply_adds(*arguments: Any) -> int:
    return FusedPass.parse(*arguments).request.geometry.multiply_adds


# Compiled code calls it, and each argument costs time. So all that is constant is one string.
inductor.define(
    "fused_pass(Tensor[] tensors, str form, SymInt[] symbols) -> Tensor[]", _kernel, _fake
)
flops.register(torch.ops.faltung.fused_pass, _multiply_adds)
