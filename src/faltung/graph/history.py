"""Refusing a model whose result depends on its earlier calls.

Many models write to their attributes and are none the worse for it: they keep a cache, or a record
of their last call. So a copy of the model is called several times, and must pass three tests.

1. No data of an earlier call reaches the result.
2. The result is that of a first call.
3. What changes with every call, such as a counter, is never read.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.graph import eager, noise, refusals, state, write_only
from faltung.graph.copying import copy_of
from faltung.graph.eager import Eager
from faltung.graph.inputs import Inputs
from faltung.graph.randomness import Mode
from faltung.runtime.torch_compat import has_storage, schema, tree_leaves, version

_MOST_NAMES = 3
_OVERWRITES = ("copy_", "fill_", "zero_")


def check(latest: Eager, earlier: Sequence[Eager]) -> None:
    """The `earlier` calls must not change the result of the `latest`, nor it theirs."""
    for each in earlier:
        _Sequence([latest.probe], each).check_result()
    similar = noise.with_noise(latest.probe, seed=1)
    sequence = _Sequence([*(each.probe for each in earlier), similar], latest)
    sequence.check_unread(sequence.check_result())


class _Sequence:
    """A copy of the model that has been called on `before`, and should now give `expected`."""

    def __init__(self, before: list[Inputs], expected: Eager) -> None:
        self._expected, self._model = expected, copy_of(expected.model)
        self._start, self._taint = state.Snapshot(self._model), _Taint()
        for inputs in before:
            self._taint.add(inputs.tensors)
            with self._taint, contextlib.suppress(ArgumentError):  # It may reject the noise.
                eager.call(self._model, inputs)

    def check_result(self) -> list[state.Place]:
        """Gives the places that the call has changed."""
        snapshot = state.Snapshot(self._model)
        if not self._gives_expected():
            self._refuse(self._own(snapshot.changes() + self._start.changes()))
        return self._own(snapshot.changes())

    def check_unread(self, changing: list[state.Place]) -> None:
        changing = self._without_workspaces(changing)
        if changing and not write_only.are_unread(changing, self._gives_expected):
            self._refuse(changing)

    def _without_workspaces(self, changing: list[state.Place]) -> list[state.Place]:
        """Those are tensors that the same call fills with the same values again."""
        values = [p.value for p in changing if _is_dense(p.value) and not p.value.is_inference()]
        tensors = [(value, version(value), value.clone()) for value in values]
        if not tensors or not self._gives_expected():
            return changing
        same = {id(t) for t, before, old in tensors if version(t) > before and t.equal(old)}
        return [place for place in changing if id(place.value) not in same]

    def _gives_expected(self) -> bool:
        try:
            with self._taint:
                result = eager.call(self._model, self._expected.probe)
        except (ArgumentError, write_only.WasRead):
            return False
        is_tainted = self._taint.reaches(result.leaves)
        return not is_tainted and self._expected.agrees_with(result)

    def _own(self, places: list[state.Place]) -> list[state.Place]:
        """Without those in objects that could not be copied, which belong to the user."""
        originals = state.places(self._expected.model) if places else []
        shared = {id(place.holder) for place in originals}
        return [place for place in places if id(place.holder) not in shared]

    def _refuse(self, places: list[state.Place]) -> NoReturn:
        # An iterator counts as changed even if it is not.
        places = [place for place in places if not isinstance(place.value, Iterator)] or places
        paths = [*dict.fromkeys(place.path for place in reversed(places) if place.path)]
        where = (
            f"in {', '.join(paths[:_MOST_NAMES]) or 'its attributes'}"
            if places
            else "outside its attributes"
        )
        raise refusals.refusal(self._model, f"keeps state from one call to the next, {where}")


class _Taint(Mode):
    """Follows the values of some tensors into all that is computed from them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Those of each storage that hold such values, until something else overwrites them.
        self._regions = weakref.WeakKeyDictionary[torch.UntypedStorage, set[object]]()

    def add(self, values: Any) -> None:
        for tensor in _tensors(values):
            self._regions.setdefault(tensor.untyped_storage(), set()).add(_region(tensor))

    def reaches(self, values: Any) -> bool:
        return any(self._regions.get(tensor.untyped_storage()) for tensor in _tensors(values))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs := kwargs or {})), op.__name__.partition(".")[0]
        if name.startswith("new_") or name.endswith("_like"):
            return result
        if getattr(op, "is_view", False) and self.reaches(result):
            return result  # It has written no region.
        sources = [args[name in _OVERWRITES :], [kwargs[key] for key in kwargs if key != "out"]]
        is_tainted = self.reaches(sources)
        for tensor in _tensors(result) if name in _OVERWRITES or "out" in kwargs else ():
            regions = self._regions.get(storage := tensor.untyped_storage(), set())
            regions -= set(regions) if tensor.nbytes == storage.nbytes() else {_region(tensor)}
        if is_tainted:
            self.add(_written(op, args, result))
        return result


def _written(op: Any, args: Any, result: Any) -> list[Tensor]:
    """A result may be an argument as it was. cuDNN's recurrent layers so return their weights."""
    if getattr(schema(op), "is_mutable", True):
        return _tensors(result)
    given = {tensor.untyped_storage() for tensor in _tensors(args)}
    return [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in given]


def _region(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and has_storage(value)


def _tensors(values: Any) -> list[Tensor]:
    return list(filter(_is_dense, tree_leaves(values)))
