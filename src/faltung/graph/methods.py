"""One method of a module, frozen, while the module stays in use and may be changed."""

import collections
import copy
from typing import NamedTuple

from torch import nn

from faltung.graph.checked import Checked
from faltung.graph.graphs import Graphs, Rewrite
from faltung.graph.inputs import Inputs, Outline
from faltung.graph.runs import Runs, checking
from faltung.graph.watch import Watch

_MOST_CALLS = 64  # that are remembered for saving


class Options(NamedTuple):
    cuda_graph: bool
    rewrite: Rewrite | None  # It may learn from a model's graphs, so each model gets a copy.


class FrozenMethod:
    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module, self._options = module, options
        self.restarts = 0  # how often a change to the module has made its graphs useless
        self._watch: Watch | None = None
        self._firsts: dict[object, Inputs] = {}  # a copy of the first call of each kind
        self._latest: collections.deque[Outline] = collections.deque(maxlen=_MOST_CALLS)
        self._start()

    @property
    def runs(self) -> Runs:
        self.follow_changes()
        return self._runs

    @property
    def calls(self) -> list[Inputs]:
        """Like the first of each kind, and like the latest that were checked."""
        resized = [
            first.resized(call.shapes).with_numbers(dict(enumerate(call.numbers)))
            for call in list(self._latest)
            if (first := self._firsts.get(call.kind))
        ]
        return list({each.signature: each for each in (*self._firsts.values(), *resized)}.values())

    def for_copy(self, module: nn.Module) -> "FrozenMethod":
        """For a copy of the module. It knows the calls so far, and captures at its own first."""
        result = FrozenMethod(module, self._options)
        result._firsts, result._latest = self._firsts.copy(), self._latest.copy()
        result.graphs.records |= self.graphs.records
        return result

    def watch(self) -> None:
        """Before anything can change the module. From then on, each call looks for changes."""
        self._watch = self._watch or Watch(self._module)

    def follow_changes(self) -> None:
        if self._watch and self._watch.renewed() is not self._watch:
            with checking():
                if not (watch := self._watch.renewed()):
                    self._start()
                    self.restarts += 1
                self._watch = watch or Watch(self._module)

    def _start(self) -> None:
        self.graphs = Graphs(self._module, copy.deepcopy(self._options.rewrite))
        self._runs = Runs(self._check, self._options.cuda_graph)

    def _check(self, inputs: Inputs) -> Checked:
        run = self.graphs.get(inputs)
        self._latest.append(inputs.outline)
        if inputs.kind not in self._firsts and len(self._firsts) < _MOST_CALLS:
            self._firsts[inputs.kind] = inputs.copy()
        return run
