"""Finding how far each graph may be trusted where there is no model to check it against.

Each call that the frozen model has had is captured with as many symbols as can be. The graph is
then compared with the model on other sizes and numbers. What none of these trials has confirmed
stays fixed. Further trials look for what leaves no guard at all: the model may notice strides, one
tensor in two places, or the order of keywords.
"""

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import Tensor

from faltung.errors import ArgumentError
from faltung.graph import comparison, eager, guards, refusals, strides
from faltung.graph.copying import copy_of
from faltung.graph.eager import Eager
from faltung.graph.exporting import TooIntricate
from faltung.graph.graphs import CHECKED_VALUES, CapturedGraph, Graphs
from faltung.graph.inputs import Inputs

_Axis = tuple[int, int]  # the index of a tensor, and one of its axes


class Variant(NamedTuple):
    graph: CapturedGraph
    example: Inputs
    varying: set[int]  # among the example's `variables`
    takes_any_strides: bool
    takes_a_tensor_twice: bool
    keywords: list[str]  # in the order in which they must come; empty if any will do
    fixed_layouts: set[int]  # the leaves whose strides do not follow the inputs' as the graph's do

    @property
    def guards(self) -> list[guards.Formula]:
        variables = enumerate(self.example.variables)
        fixed = [guards.equal(i, value) for i, value in variables if i not in self.varying]
        return fixed + [each for each in self.graph.capture.guards if each not in fixed]

    def serves(self, inputs: Inputs) -> bool:
        return inputs.kind == self.example.kind and guards.hold(self.guards, inputs.variables)


def variants(graphs: Graphs, calls: list[Inputs]) -> list[Variant]:
    """Together they serve the `calls` that the model takes, and the same with other batches."""
    # Torch takes a size of 1 for no symbol, so single samples need a graph of their own.
    calls = calls + [
        _resized(each, axes, 1 + (size == 1)) for each in calls for axes, size in _batch(each)
    ]
    trials, found = _Trials(graphs), list[Variant]()
    for call in calls:
        if not any(each.serves(call) for each in found) and trials.expected(call):
            found.append(trials.most_general(call, [x for x in calls if x.kind == call.kind]))
    if not found:
        raise refusals.misuse("saved, since it no longer takes its examples", "freeze it again")
    return found


class _Trials:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs, self._results = graphs, dict[object, Eager | None]()

    def expected(self, inputs: Inputs) -> Eager | None:
        """None if the model does not take them."""
        if inputs.signature not in self._results:
            self._results[inputs.signature] = None
            with contextlib.suppress(ArgumentError):
                self._results[inputs.signature] = self._graphs.expect(inputs)
        return self._results[inputs.signature]

    def most_general(self, example: Inputs, calls: list[Inputs]) -> Variant:
        groups = [group for axes in _groups(example) for group in self._variable(example, axes)]
        batches = [group for group in groups if group[0][1] == 0]
        numbers = tuple(range(len(example.numbers)))
        changing = tuple(i for i in numbers if len({call.numbers[i] for call in calls}) > 1)
        choices = itertools.product((numbers, changing, ()), map(tuple, (groups, batches, [])))
        for free, chosen in dict.fromkeys(choices):
            with contextlib.suppress(ArgumentError, TooIntricate):
                if variant := self._tried(example, calls, chosen, free):
                    return variant
        raise refusals.misuse(
            f"saved, since no graph gives the model's result for {example.describe()}",
            "freeze the original wherever it is needed",
        )

    def _variable(self, example: Inputs, axes: tuple[_Axis, ...]) -> list[tuple[_Axis, ...]]:
        """The axes together, if the model takes another size there. Or those that vary alone."""
        if any(map(self.expected, _other_sizes(example, axes))):
            return [axes]
        singles = axes if len(axes) > 1 else ()
        return [group for axis in singles for group in self._variable(example, (axis,))]

    def _tried(
        self,
        example: Inputs,
        calls: list[Inputs],
        groups: Collection[tuple[_Axis, ...]],
        free: tuple[int, ...],
    ) -> Variant | None:
        """None if the capture with those symbols fails a trial."""
        axes = sorted(itertools.chain(*groups))
        varying = [tuple(a for t, a in axes if t == i) for i in range(len(example.tensors))]
        graph = self._graphs.capture(example, (tuple(varying), free))
        trials = [*calls, *(each for group in groups for each in _other_sizes(example, group))]
        trials += [each for index in free for each in _other_numbers(example, index)]
        trials = [example, *filter(graph.holds_for, trials)]
        if not all(self._agrees(graph, each) for each in trials):
            return None
        confirmed = _varying(example, [each for each in trials if self.expected(each)])
        takes_any_strides = self._takes(graph, restrided := _other_strides(example))
        return Variant(
            graph,
            example,
            confirmed,
            takes_any_strides,
            self._takes(graph, [_with_shared_tensors(example)]),
            self._ordered_keywords(example),
            self._fixed_layouts(graph, example, restrided) if takes_any_strides else set(),
        )

    def _takes(self, graph: CapturedGraph, trials: list[Inputs]) -> bool:
        """Whether it agrees on those that the model takes. Other strides may round otherwise."""
        try:
            return all(
                graph.is_rounding(comparison.errors(graph.call(run.probe), run.result), run.probe)
                for run in filter(None, map(self.expected, trials))
            )
        except ArgumentError:
            return False

    def _ordered_keywords(self, example: Inputs) -> list[str]:
        if not (expected := self.expected(example)):
            return []
        args, kwargs = expected.probe.rebuild(expected.probe.tensors)
        turned = Inputs.of(args, dict(reversed(kwargs.items())), example.method)
        with contextlib.suppress(ArgumentError):
            if len(kwargs) < 2 or expected.agrees_with(eager.call(copy_of(expected.model), turned)):
                return []
        return list(kwargs)

    def _fixed_layouts(
        self, graph: CapturedGraph, example: Inputs, restrided: list[Inputs]
    ) -> set[int]:
        """A capture drops `contiguous()` where that does nothing for the example."""
        runs = list(filter(None, map(self.expected, [example, *restrided])))
        of_model = zip(*(strides.layouts_of(run.result.leaves) for run in runs), strict=True)
        of_graph = zip(
            *(strides.layouts_of(graph.call(run.probe).leaves) for run in runs), strict=True
        )
        pairs = zip(of_model, of_graph, strict=True)
        return {wanted[0][0] for wanted, got in pairs if len(set(wanted)) == 1 < len(set(got))}

    def _agrees(self, graph: CapturedGraph, inputs: Inputs) -> bool:
        """Where the model fails, so must the graph."""
        expected = self.expected(inputs)
        try:
            result = graph.call(expected.probe if expected else inputs)
        except ArgumentError:
            return not expected
        if not expected:
            return False
        self._graphs.check_extremes(graph, expected)
        errors = comparison.errors(result, expected.result)
        if any(errors) and not comparison.is_within(errors, graph.rounding):
            graph.rounding = self._graphs.rounding(expected)  # This may take a capture.
        return not any(errors) or comparison.is_within(errors, graph.rounding)


def _varying(example: Inputs, passed: list[Inputs]) -> set[int]:
    """The variables that have had enough values, in trials that were passed."""
    fewest = [2] * sum(map(len, example.shapes)) + [CHECKED_VALUES] * len(example.numbers)
    columns = zip(*(each.variables for each in passed), strict=True)
    return {index for index, column in enumerate(columns) if len(set(column)) >= fewest[index]}


def _groups(inputs: Inputs) -> list[tuple[_Axis, ...]]:
    """Axes in the same position and of the same size, which are likely to vary together."""
    groups = collections.defaultdict(list)
    for index, shape in enumerate(inputs.shapes):
        for axis, size in enumerate(shape):
            groups[axis, size].append((index, axis))
    return [tuple(axes) for (_, size), axes in groups.items() if size > 1]


def _batch(inputs: Inputs) -> list[tuple[tuple[_Axis, ...], int]]:
    """Its axes and its size, if there is one."""
    sizes = {index: shape[0] for index, shape in enumerate(inputs.shapes) if shape}
    first = list(sizes.values())[:1]
    return [(tuple((i, 0) for i in sizes if sizes[i] == size), size) for size in first]


def _other_sizes(inputs: Inputs, axes: tuple[_Axis, ...]) -> Iterator[Inputs]:
    index, axis = axes[0]
    size = inputs.shapes[index][axis]
    sizes = [size // 2, size + 1, 2 * size]
    if size % 2:  # With a stride and a crop, a graph may hold only for odd sizes.
        sizes.append(size + 2)
    return (_resized(inputs, axes, n) for n in sizes if n > 1)


def _resized(inputs: Inputs, axes: tuple[_Axis, ...], size: int) -> Inputs:
    shapes = list(map(list, inputs.shapes))
    for index, axis in axes:
        shapes[index][axis] = size
    return inputs.resized(shapes)


def _other_numbers(inputs: Inputs, index: int) -> Iterator[Inputs]:
    """Near and far, with other signs, and with and without a fraction."""
    n = inputs.numbers[index]
    others = [n - 1, n + 1, n // 2, 2 * n + 3, 0 * n, -n - 1]
    others += [n * 0.97, n * 1.03, n + 0.3] * isinstance(n, float)
    return (inputs.with_numbers({index: other}) for other in others)


def _other_strides(inputs: Inputs) -> list[Inputs]:
    changes = (Tensor.contiguous, _channels_last, _with_gaps)
    return [inputs._replace(tensors=list(map(change, inputs.tensors))) for change in changes]


def _channels_last(tensor: Tensor) -> Tensor:
    dims = tensor.dim()
    return strides.in_order(tensor, (0, *range(2, dims), 1) if dims > 2 else (1, 0)[2 - dims :])


def _with_gaps(tensor: Tensor) -> Tensor:
    """A sequence, or an image of one channel, has no other order of axes to try."""
    return strides.copy_with(tensor, [2 * stride for stride in tensor.contiguous().stride()])


def _with_shared_tensors(inputs: Inputs) -> Inputs:
    """One tensor stands for all that are like it. Integers stay: a wrong index stops a GPU."""
    firsts: dict[object, Tensor] = {}
    tensors = [
        firsts.setdefault((t.shape, t.dtype, t.device), t) if t.is_floating_point() else t
        for t in inputs.tensors
    ]
    return inputs._replace(tensors=tensors)
