"""A captured graph in the forms that can run, and the one that has passed a check."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from faltung.graph import comparison, eager, lowering, monai_tensors, strides
from faltung.graph.comparison import Nudge
from faltung.graph.inputs import Inputs
from faltung.graph.outputs import Result, Spec
from faltung.graph.randomness import OwnRandomNumbers


class Checked(NamedTuple):
    """A graph that is right for inputs of one signature."""

    source: object  # the graph, of which it is one form
    lowered: fx.GraphModule
    forward: Callable[[Inputs], Sequence[Any]]  # gives the leaves, with the strides of `layouts`
    layouts: list[strides.Layout]
    assemble: Callable[[Sequence[Any]], Any]  # from the leaves to the model's output
    serves: Callable[[Inputs], bool]  # whether it is right for inputs with other numbers, too
    has_side_effects: bool = False  # whether the model's call has any, which the graph lacks

    def call(self, inputs: Inputs) -> Any:
        leaves, scans = self.forward(inputs), inputs.of_monai
        return self.assemble(monai_tensors.with_metadata(scans, leaves) if scans else leaves)


@dataclasses.dataclass(eq=False)
class Graph:
    module: fx.GraphModule  # as captured
    output_spec: Spec
    layers: lowering.Layers
    # For each leaf of the output, an error against the model that was shown to be rounding.
    rounding: list[float] = dataclasses.field(default_factory=list, kw_only=True)
    may_draw: bool = dataclasses.field(default=True, kw_only=True)  # random numbers

    def randomness(self) -> contextlib.AbstractContextManager[Any]:
        """That of a check. The first use of any dispatch mode imports torch's compiler."""
        return OwnRandomNumbers() if self.may_draw else contextlib.nullcontext()

    @functools.cached_property
    def lowered(self) -> fx.GraphModule:
        return lowering.lower(self.module, self.layers)

    @functools.cached_property
    def plain(self) -> fx.GraphModule:
        return lowering.plain(self.module)

    def call(self, inputs: Inputs, nudge: Nudge | None = None) -> Result:
        """Before it is lowered, and on the random numbers that the model gets in a check."""
        module = self.plain
        if nudge:
            module, inputs = lowering.plain(self.module), inputs.copy(nudge)
            for named in (module.named_parameters, module.named_buffers):
                for name, weight in list(named(remove_duplicate=False)):
                    vars(module)[name] = nudge(weight)
        with eager.failing_as("the model's capture fails"), self.randomness():
            return Result(module.forward(*inputs.operands), self.output_spec)

    def is_rounding(self, errors: list[float], inputs: Inputs) -> bool:
        """The graph is nudged and not the model, whose result may move for other reasons."""
        run = functools.partial(self.call, inputs)
        return not any(errors) or comparison.is_rounding(errors, run(), run)

    def fastest(self, inputs: Inputs, expected: Result) -> fx.GraphModule:
        """With our layers, unless they give another result."""
        with self.randomness():
            leaves = self.lowered.forward(*inputs.operands)
        errors = comparison.beyond_a_nudge(Result(leaves, self.output_spec), expected)
        if comparison.is_within(errors, self.rounding) or self.is_rounding(errors, inputs):
            return self.lowered
        message = f"faltung's layers miss the model's result for {inputs.describe()}"
        warnings.warn(f"{message}, so torch's run instead", RuntimeWarning, stacklevel=2)
        return self.plain
