"""What the model's real forward gives for a call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from faltung.errors import ArgumentError
from faltung.graph import comparison, noise, outputs, refusals, state
from faltung.graph.comparison import Nudge
from faltung.graph.copying import copy_of
from faltung.graph.exporting import CaptureMode
from faltung.graph.inputs import PLAIN_TYPES, Inputs
from faltung.graph.outputs import Result
from faltung.graph.randomness import OwnRandomNumbers, Seeded
from faltung.runtime.torch_compat import MODULE_TABLES, has_storage, version


class Eager:
    """One call of a fresh copy of `model`.

    Its `probe` is the inputs with noise on their floats, since on zeros or NaN a wrong graph can
    give the right result.
    """

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model = model
        try:
            self._run(noise.with_noise(inputs, seed=0))
        except ArgumentError:  # The noise may be outside the model's domain.
            self._run(inputs.copy())

    def _run(self, probe: Inputs) -> None:
        snapshot, mode = state.Snapshot(copy := copy_of(self.model)), CaptureMode()
        given = probe.copy()
        versions = list(map(version, given.tensors))
        self.probe, self.result = probe, _call_on(given, copy, mode.active())
        changes = snapshot.changes()
        self.writes_state, self.reads = bool(changes), mode.reads
        self.written = {place.key for place in changes if _is_data_in(copy, place)}
        writes_inputs = versions != list(map(version, given.tensors))
        returns_inputs = bool(_storages(given.tensors) & _storages(self.result.leaves))
        self.has_side_effects = self.writes_state or writes_inputs or returns_inputs
        self.users_result = self.result  # with attention on its fast path, if it has any
        if any(isinstance(each, nn.MultiheadAttention) for each in self.model.modules()):
            self.users_result = call(copy_of(self.model), probe, contextlib.nullcontext())

    def agrees_with(self, result: Result) -> bool:
        """Another of the model's own. Some of torch's operators sum in no fixed order."""
        errors = comparison.errors(result, self.result)
        return comparison.is_rounding(errors, self.result, self._nudged)

    def _nudged(self, nudge: Nudge) -> Result:
        for parameter in (model := copy_of(self.model)).parameters():
            parameter.copy_(nudge(parameter))
        return call(model, self.probe.copy(nudge))


def call(model: nn.Module, inputs: Inputs, mode: Any = None) -> Result:
    """On copies of the inputs. Each call gets the same random numbers.

    `mode` is by default that of a capture.
    """
    return _call_on(inputs.copy(), model, mode)


def _call_on(inputs: Inputs, model: nn.Module, mode: Any) -> Result:
    args, kwargs = inputs.rebuild(inputs.tensors)
    arguments = state.Snapshot({"args": args, **kwargs}, is_model=False)
    reporting = failing_as("the model itself fails on these inputs")
    try:
        with reporting, OwnRandomNumbers().active(), mode or CaptureMode().active():
            output = getattr(model, inputs.method)(*args, **kwargs)
    except Seeded:
        reason = "chooses the seed or the generator of its random numbers"
        raise refusals.refusal(model, reason) from None
    if written := arguments.changes():
        raise refusals.refusal(model, f"writes to its argument {written[-1].path}")
    result = outputs.flatten(output)
    for leaf in result.leaves:
        if not isinstance(leaf, (Tensor, torch.Size, *PLAIN_TYPES)):
            values = [place.value for place in state.places(result.leaves)]
            return Result([x for x in values if isinstance(x, Tensor)], result.spec, type(leaf))
    return result


def _is_data_in(model: nn.Module, place: state.Place) -> bool:
    """Whether it is an attribute, other than torch's table of weights or of submodules."""
    return place.holder is vars(model) and place.key not in MODULE_TABLES


def _storages(values: Sequence[Any]) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in values if isinstance(x, Tensor) and has_storage(x)}


@contextlib.contextmanager
def failing_as(message: str) -> Iterator[None]:
    """A lack of memory is no fault of the model's."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(message + refusals.cause(error)) from error
