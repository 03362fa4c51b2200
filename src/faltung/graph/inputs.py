"""The arguments of a call to a model, as tensors and all the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.graph import monai_tensors, state, strides
from faltung.graph.randomness import unused_generator
from faltung.runtime import memory
from faltung.runtime.modes import are_plain
from faltung.runtime.torch_compat import tree_flatten, tree_unflatten

PLAIN_TYPES = (bool, int, float, np.bool_, np.number, str, type(None), torch.dtype, torch.device)
_NUMBER_TYPES = {int: int, float: float, np.int64: int, np.float64: float}  # which may be symbols


class Outline(NamedTuple):
    """Inputs without their data."""

    kind: object
    shapes: tuple[torch.Size, ...]
    orders: tuple[tuple[int, ...], ...]  # of each tensor's axes in memory
    numbers: tuple[float, ...]


class Inputs(NamedTuple):
    tensors: list[Tensor]
    spec: Any  # of a pytree, or None for tensors by position alone, which is quicker to see
    others: tuple[tuple[int, type, Any], ...]  # the other leaves, with their places and types
    method: str
    of_monai: tuple[Tensor, ...] = ()  # those that were given as MetaTensors; `tensors` are plain

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "forward") -> "Inputs":
        if not kwargs and all(isinstance(value, Tensor) for value in args):
            return cls(list(args), None, (), method)._checked()
        leaves, spec = tree_flatten((args, kwargs))
        leaves = [unused_generator(x.device) if type(x) is torch.Generator else x for x in leaves]
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        others = [(i, type(x), x) for i, x in enumerate(leaves) if not isinstance(x, Tensor)]
        return cls(tensors, spec, tuple(others), method)._checked()

    @property
    def given_numbers(self) -> list[Any]:
        return [value for _, kind, value in self.others if kind in _NUMBER_TYPES]

    @property
    def numbers(self) -> tuple[float, ...]:
        """As Python's own."""
        return tuple([_NUMBER_TYPES[type(value)](value) for value in self.given_numbers])

    @property
    def operands(self) -> Sequence[Any]:
        """What a graph takes."""
        return [*self.tensors, *self.numbers] if self.others else self.tensors

    @property
    def variables(self) -> list[float]:
        """What a graph's guards are about."""
        return [*(size for tensor in self.tensors for size in tensor.shape), *self.numbers]

    @property
    def kind(self) -> object:
        """What a graph depends on, apart from sizes and numbers."""
        others = [each[:2] if each[1] in _NUMBER_TYPES else each for each in self.others]
        return self.spec, *others, *[(t.dim(), t.dtype, t.device) for t in self.tensors]

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple([tensor.shape for tensor in self.tensors])

    @property
    def outline(self) -> Outline:
        orders = tuple(memory.axis_order(tensor.shape, tensor.stride()) for tensor in self.tensors)
        return Outline(self.kind, self.shapes, orders, self.numbers)

    @property
    def signature(self) -> object:
        """All that the model's Python can see without reading data."""
        layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in self.tensors]
        if len(layouts) == 1:
            return self.spec, self.others, layouts[0]
        ids = list(map(id, self.tensors))
        return self.spec, self.others, *layouts, *map(ids.index, ids)

    @property
    def signature_for_any_numbers(self) -> object:
        """It still tells whole numbers from fractions, and signs, as code that casts them might."""
        sorts = [(n > 0, n < 0, n % 1 == 0, n - n == 0) for n in self.numbers]
        return self.kind, self._replace(others=()).signature, *sorts

    def describe(self) -> str:
        return ", ".join("x".join(map(str, shape)) or "a scalar" for shape in self.shapes)

    def name_of(self, index: int) -> str:
        """That of a tensor, such as "args[1].cache"."""
        marks = [torch.empty(0) for _ in self.tensors]
        args, kwargs = self.rebuild(marks)
        places = state.places({"args": args, **kwargs})
        return next((place.path for place in places if place.value is marks[index]), "tensors")

    def copy(self, change: Callable[[Tensor], Tensor] = Tensor.detach) -> "Inputs":
        """With `change(tensor)` as each new tensor's values. Only wide gaps in strides shrink."""
        tensors = {id(tensor): tensor for tensor in self.tensors}
        copies = {
            key: strides.copy_with(change(t).to(t.dtype), strides.narrowed(t))
            for key, t in tensors.items()
        }
        return self._replace(tensors=[copies[id(each)] for each in self.tensors], of_monai=())

    def resized(self, shapes: Sequence[Sequence[int]]) -> "Inputs":
        """Each tensor is cut off or repeated, so that indices and masks stay what they were."""
        pairs = zip(self.tensors, shapes, strict=True)
        return self._replace(tensors=[_resized(tensor, shape) for tensor, shape in pairs])

    def rebuild(
        self, tensors: Sequence[Any], numbers: Mapping[int, Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, by position and by name, with other tensors and some other numbers."""
        leaves = list(tensors)
        for place, _, value in self.with_numbers(numbers or {}).others:
            leaves.insert(place, value)
        return (tuple(leaves), {}) if self.spec is None else tree_unflatten(leaves, self.spec)

    def with_numbers(self, numbers: Mapping[int, Any]) -> "Inputs":
        """In place of its own at those indices."""
        others = list(self.others)
        slots = [slot for slot, (_, kind, _) in enumerate(others) if kind in _NUMBER_TYPES]
        for index, new in numbers.items():
            place, kind, _ = others[slots[index]]
            others[slots[index]] = place, kind, kind(new) if type(new) in _NUMBER_TYPES else new
        return self._replace(others=tuple(others))

    def _checked(self) -> "Inputs":
        for _, kind, value in self.others:
            if not isinstance(value, (*PLAIN_TYPES, torch.Generator)):
                raise ArgumentError(
                    "inputs must be tensors, numbers, strings or None, or lists, tuples or "
                    f"dictionaries of those, not {kind.__name__}"
                )
        if not self.tensors:
            raise ArgumentError("a model needs at least one tensor among its inputs, and got none")
        if are_plain(*self.tensors):
            return self
        if not are_plain(*(tensors := monai_tensors.plain(self.tensors))):
            raise ArgumentError(
                "input tensors must be dense and have data, and be of no subclass but MONAI's "
                "MetaTensor; tensor.as_subclass(torch.Tensor) undoes one"
            )
        of_monai = tuple(filter(monai_tensors.is_one, self.tensors))
        return self._replace(tensors=tensors, of_monai=of_monai)


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    order = memory.axis_order(tensor.shape, tensor.stride())
    result = tensor if tensor.numel() else tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        result = result.index_select(axis, torch.arange(size).to(tensor.device) % result.size(axis))
    is_ordinary = tensor.is_contiguous()
    return result.contiguous() if is_ordinary else strides.in_order(result, order)
