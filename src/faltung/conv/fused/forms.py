"""Prologues and epilogues as an operator takes them: a list of tensors, and constants."""

from collections.abc import Callable, Iterator
from typing import Any

from faltung.fusion.activations import Activation
from faltung.fusion.stages import Epilogue, Prologue, Slope, Statistics

Form = tuple[tuple[str, Any], ...]  # a stage's fields, with None in the place of each tensor
_STAGES = {"prologue": Prologue, "slope": Slope, "epilogue": Epilogue}


def form_of(stage: Any, tensors: list[Any]) -> Form:
    """Appends the stage's tensors to `tensors`."""

    def constant(field: Any) -> Any:
        if isinstance(field, Prologue | Slope):
            return form_of(field, tensors)
        if isinstance(field, Activation | Statistics):
            return field.text if isinstance(field, Activation) else field.name
        return tensors.append(field)

    return tuple((name, constant(v)) for name, v in stage._asdict().items() if v is not None)


def stage_from(kind: str, form: Form, tensors: Iterator[Any]) -> Any:
    """The inverse of `form_of`, for a "prologue" or an "epilogue"."""

    def field(name: str, constant: Any) -> Any:
        if name in _STAGES:
            return stage_from(name, constant, tensors)
        if constant is None:
            return next(tensors)
        return Activation.parse(constant) if name == "activation" else Statistics[constant]

    return _STAGES[kind](**{name: field(name, constant) for name, constant in form})


def mapped(function: Callable[[Any], Any], stage: Any) -> Any:
    """With `function` of each tensor in its place."""
    form = form_of(stage, tensors := list[Any]())
    return stage_from(type(stage).__name__.lower(), form, map(function, tensors))


def is_empty(stage: Prologue | Epilogue) -> bool:
    return all(v is None or (isinstance(v, Activation) and v == Activation()) for v in stage)
