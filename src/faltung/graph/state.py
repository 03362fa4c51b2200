"""The Python objects that a model or its arguments hold, and which of them a call has changed."""

import array
import collections
import contextlib
import dis
import functools
import inspect
import io
import logging
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from faltung.runtime.torch_compat import MODULE_TABLES, version

_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (dict, set, *_SEQUENCES)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_LIBRARIES = {"torch", "numpy", "faltung", *sys.stdlib_module_names} - {"__main__"}
_GLOBALS = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger)


class Opaque:
    """An object of ours inside a model. What it holds is no state of the model's."""


class Place(NamedTuple):
    """An attribute, an item or a captured variable."""

    parent: "Place | None"
    holder: Any  # a container, a cell, a class, or an object with slots
    key: Any
    value: Any

    def put(self, value: Any) -> bool:
        """False if the holder is immutable."""
        try:
            if isinstance(self.holder, (dict, *_SEQUENCES)):
                self.holder[self.key] = value  # type: ignore[index]
            elif isinstance(self.holder, types.CellType):
                self.holder.cell_contents = value
            elif isinstance(self.holder, type):
                setattr(self.holder, self.key, value)
            else:
                object.__setattr__(self.holder, self.key, value)
        except (TypeError, AttributeError):
            return False
        return True

    @property
    def path(self) -> str:
        """Such as "decoder.cache[0]"."""
        start = self.parent.path if self.parent else ""
        if isinstance(self.key, str):
            return start if self.key in MODULE_TABLES else f"{start}.{self.key}".lstrip(".")
        return f"{start}[{'...' if isinstance(self.key, nn.Module | Tensor) else repr(self.key)}]"


def places(root: Any, inside: Callable[..., list[Place]] | None = None) -> Iterator[Place]:
    """All that can be reached from `root`, but for classes, Python modules and their functions."""
    inside = inside or places_in
    seen, waiting = {id(root)}, collections.deque(inside(root))
    while waiting:
        yield (place := waiting.popleft())
        if not isinstance(place.value, _SCALARS) and id(place.value) not in seen:
            seen.add(id(place.value))
            waiting.extend(inside(place.value, place))


def _outside(own: list[Place]) -> Iterator[Place]:
    """What a model shares with its copies: classes, globals, and the global random generators."""
    values = [place.value for place in own]
    kinds = {kind for each in set(map(type, values)) for kind in each.__mro__ if _is_users(kind)}
    functions = [value for value in values if isinstance(value, types.FunctionType)]

    def inside(value: Any, parent: Place | None = None) -> list[Place]:
        if isinstance(value, type) and value in kinds:
            name = Place(None, None, value.__name__, None)
            return [Place(name, value, *item) for item in list(vars(value).items())]
        if isinstance(value, types.FunctionType | staticmethod | classmethod):
            return _globals_of(inspect.unwrap(value))  # type: ignore[arg-type]
        # Other objects, such as a queue or a progress bar, are left to their owners.
        is_data = isinstance(value, (*_CONTAINERS, types.SimpleNamespace))
        return places_in(value, parent) if is_data else []

    yield from places([*kinds, *functions], inside)
    for module in (random, np.random):
        name = Place(None, None, module.__name__, None)
        yield from (each for each in places_in(vars(module), name) if _generator(each.value))


def _globals_of(function: Any) -> list[Place]:
    if not (isinstance(function, types.FunctionType) and _is_users(function)):
        return []
    scope, names = function.__globals__, _global_names(function.__code__)
    return [Place(None, scope, name, scope[name]) for name in names if name in scope]


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    nested = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names + [name for each in nested for name in _global_names(each)]


def places_in(value: Any, parent: Place | None = None) -> list[Place]:
    """Those that it holds itself."""
    if isinstance(value, (*_GLOBALS, Opaque)):
        return []
    if isinstance(value, types.FunctionType):
        return _captured(value, parent) if is_closure(value) else []
    found = []
    if isinstance(value, dict):
        found += [Place(parent, value, *item) for item in list(dict.items(value))]
    elif isinstance(value, _SEQUENCES):
        found += [Place(parent, value, *item) for item in enumerate(list(value))]
    if _has_dict(type(value)):  # type: ignore[arg-type]
        found += [Place(parent, vars(value), *item) for item in list(vars(value).items())]
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # It has no value yet.
            found.append(Place(parent, value, slot.__name__, slot.__get__(value)))
    return found


def is_closure(value: Any) -> bool:
    """Whether it is a function that holds values, and that no Python module exports."""
    if not isinstance(value, types.FunctionType):
        return False
    is_exported = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    return bool(value.__closure__ or value.__defaults__) and not is_exported


def _captured(function: types.FunctionType, parent: Place | None) -> list[Place]:
    found = [Place(parent, function, "__defaults__", function.__defaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found.append(Place(parent, cell, name, cell.cell_contents))
    return found


@functools.lru_cache(1024)
def _has_dict(kind: type) -> bool:
    """From Python 3.12, a `TypeVar` has room for one, but does not show it."""
    return bool(kind.__dictoffset__) and any("__dict__" in vars(base) for base in kind.__mro__)


@functools.lru_cache(1024)
def _slots(kind: type) -> list[Any]:
    """These include the object of a bound method, and the arguments of a `functools.partial`."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    slots = [member for member in members if isinstance(member, types.MemberDescriptorType)]
    return [slot for slot in slots if slot.__name__ != "__dict__"]


class Snapshot:
    """What `root` holds now. For arguments, writes to tensors are left to writes.py."""

    def __init__(self, root: Any, is_model: bool = True, sees_globals: bool = True) -> None:
        self._sees_globals = is_model and sees_globals
        self._root, self._is_model = {"": root}, is_model  # So it has a place itself.
        self._before = {
            (id(place.holder), place.key): (place, self._contents(place.value))
            for place in self._places()
        }

    def changes(self) -> list[Place]:
        """The places whose value has been replaced, or has changed within, outermost first."""
        now = {(id(place.holder), place.key): place for place in self._places()}
        return [p for key, p in now.items() if key in self._before and not self._had(key, p.value)]

    def _places(self) -> list[Place]:
        own = list(places(self._root))
        return [*own, *_outside(own)] if self._sees_globals else own

    def _had(self, key: tuple[int, Any], new: Any) -> bool:
        """A container may have been replaced by an equal one."""
        place, contents = self._before.get(key, (None, None))
        if (
            not place
            or type(old := place.value) is not type(new)
            or contents != self._contents(new)
        ):
            return False
        if old is not new and isinstance(new, _CONTAINERS):
            return all(self._had((id(old), each.key), each.value) for each in places_in(new))
        return old is new or (isinstance(new, _SCALARS) and old == new)

    def _contents(self, value: Any) -> object:
        """What changes when `value` does, apart from the values in its places."""
        if isinstance(value, (*_SCALARS, Opaque)):
            return None
        if isinstance(value, Tensor):
            return version(value) if self._is_model and not value.is_inference() else None
        if isinstance(value, _CONTAINERS):
            return len(value) if isinstance(value, _SEQUENCES) else frozenset(value)
        if isinstance(value, np.ndarray | array.array | bytearray):
            return hash(value.tobytes() if isinstance(value, np.ndarray) else bytes(value))
        if generator := _generator(value):
            is_pythons = isinstance(generator, random.Random)  # A subclass may not be picklable.
            return hash(
                random.Random.getstate(generator) if is_pythons else pickle.dumps(generator)
            )
        if isinstance(value, Iterator | random.SystemRandom) and not isinstance(value, io.IOBase):
            return object()  # It does not show its state, so it counts as changed.
        return frozenset(vars(value)) if _has_dict(type(value)) else None  # type: ignore[arg-type]


def _generator(value: Any) -> Any:
    """The generator of random numbers that `value` is, or is a method of, if it has a state."""
    owner = (
        value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else value
    )
    return isinstance(owner, _GENERATORS) and not isinstance(owner, random.SystemRandom) and owner
