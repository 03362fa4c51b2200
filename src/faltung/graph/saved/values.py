"""Python values as JSON: the arguments of operators, and a model's inputs, outputs and attributes.

What JSON lacks is an object with one key, such as `{"tuple": [1, 2]}`. `{"slot": 3}` stands for a
value that is kept elsewhere. Decoding imports nothing, and builds only the classes of this file.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from faltung.graph import state
from faltung.graph.randomness import unused_generator

Json = Any
_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(each): each for each in vars(torch).values() if type(each) in _KINDS}


class Unsupported(Exception):
    """Names what no file can hold."""


class Record:
    """Stands for an object whose class is the model's. It has that name, and the attributes."""

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class _DictRecord(dict[Any, Any]):
    def __missing__(self, key: Any) -> Any:
        """The outputs of Hugging Face's models take indices too."""
        if type(key) is not int or not vars(self):
            raise KeyError(key)
        return list(self.values())[key]


_BASES: dict[type, Any] = {type(None): Record, tuple: tuple, dict: _DictRecord}  # by their items


def encode(value: Any, slots: Mapping[int, int]) -> Json:
    """`slots` has an index for the `id` of each value that is kept elsewhere."""

    def each(values: Any) -> list[Json]:
        return [encode(value, slots) for value in values]

    def record(items: Any, attributes: Mapping[str, Any]) -> Json:
        fields = getattr(value, "__dataclass_fields__", ())
        kept = {name: x for name, x in attributes.items() if name in fields or name[:1] != "_"}
        return {"record": [type(value).__name__, *each([items, kept])]}

    match value:
        case _ if id(value) in slots:
            return {"slot": slots[id(value)]}
        case np.generic():
            return encode(value.item(), slots)
        case _ if type(value) in (type(None), bool, int, float, str):
            return value
        case complex():
            return {"complex": [value.real, value.imag]}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.Generator():
            return {"generator": str(value.device)}
        case torch.Size():
            return {"size": each(value)}
        case list():
            return each(value)
        case tuple() if names := getattr(value, "_fields", getattr(value, "__match_args__", ())):
            return record(tuple(value), dict(zip(names, value, strict=True)))
        case tuple():
            return {"tuple": each(value)}
        case dict() if type(value) is dict:
            return {"dict": [each(item) for item in value.items()]}
        case dict():
            return record(dict(value), getattr(value, "__dict__", {}))
        # A configuration of transformers. No method may run on what only stands for a slot.
        case _ if hasattr(type(value), "to_dict") and not _holds_any(value, slots):
            return record(None, value.to_dict())
        case _ if dataclasses.is_dataclass(type(value)):
            return record(None, {place.key: place.value for place in state.places_in(value)})
    raise Unsupported(f"a {type(value).__name__}")


def _holds_any(value: Any, slots: Mapping[int, int]) -> bool:
    return any(id(place.value) in slots for place in state.places(value))


@dataclasses.dataclass(frozen=True)
class Decoder:
    place: Callable[[torch.device], torch.device]  # gives this machine's device for the file's
    slot: Callable[[int], Any]

    def __call__(self, data: Json) -> Any:
        match data:
            case list():
                return list(map(self, data))
            case {"slot": int(index)}:
                return self.slot(index)
            case {"complex": [real, imaginary]}:
                return complex(real, imaginary)
            case {"torch": name}:
                if name not in _CONSTANTS:  # It may be of a newer torch.
                    raise Unsupported(name)
                return _CONSTANTS[name]
            case {"device": str(name)}:
                return self.place(torch.device(name))
            case {"generator": name}:
                return unused_generator(self({"device": name}))
            case {"size": sizes}:
                return torch.Size(self(sizes))
            case {"tuple": items}:
                return tuple(self(items))
            case {"dict": items}:
                return dict(self(items))
            case {"record": [str(name), items, attributes]}:
                items = self(items)
                kind = _record_class(name, _BASES[type(items)])
                record = kind() if items is None else kind(items)
                vars(record).update(self(attributes))
                return record
            case dict():
                raise ValueError(data)
        return data


@functools.lru_cache(256)
def _record_class(name: str, base: Any) -> type:
    return type(name, (base,), {})
