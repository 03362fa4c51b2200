"""Running a user's model without a trace: on copies, and on random numbers that are put back."""

import contextlib
import copy
import itertools
import random
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from faltung.errors import ArgumentError, check_model
from faltung.graph import Frozen, state
from faltung.graph.copying import copy_of
from faltung.graph.eager import failing_as
from faltung.runtime import modes, torch_compat


class Rehearsal(NamedTuple):
    """A copy of a model, with its arguments. Each run gets copies of those, too."""

    model: nn.Module
    function: Any  # the model, or a method of it
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    original: nn.Module

    @classmethod
    def of(cls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Rehearsal":
        """`model` is a module, or a bound method of one."""
        check_model(module := module_of(model))
        if any(isinstance(m, Frozen) or torch_compat.uncompiled(m) for m in module.modules()):
            raise ArgumentError(
                "model must not be frozen or compiled, which hides its layers; the original "
                "would do, and printing a frozen model shows what runs in it"
            )
        with torch.inference_mode(False), _copying("model"):
            copied = copy_of(module)
        # A decorator may have changed the method's name.
        function = copied if model is module else types.MethodType(model.__func__, copied)
        return cls(copied, function, (args, kwargs), module)

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.model.parameters(), tensors_in(self.arguments))
        return next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))

    def copied_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # `deepcopy` takes no tensor with a history, and few subclasses.
        copies = {id(tensor): _copy(tensor) for tensor in tensors_in(self.arguments)}
        with _copying("inputs"):
            return copy.deepcopy(self.arguments, copies)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        pythons, numpys, device = random.getstate(), np.random.get_state(), self.device
        devices, kind = ([], "cpu") if device.type in ("cpu", "meta") else ([device], device.type)
        try:
            with torch.random.fork_rng(devices, device_type=kind):
                yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def module_of(function: Any) -> Any:
    """The owner of a bound method, or else the argument."""
    owner = getattr(function, "__self__", None)
    return (
        owner if isinstance(function, types.MethodType) or isinstance(owner, Frozen) else function
    )


def tensors_in(value: Any) -> list[Tensor]:
    """In containers and in objects, such as a dataclass. Those of modules are left out."""

    def inside(holder: Any, parent: state.Place | None = None) -> list[state.Place]:
        return [] if isinstance(holder, Tensor | nn.Module) else state.places_in(holder, parent)

    values = {id(place.value): place.value for place in state.places([value], inside)}
    return [each for each in values.values() if isinstance(each, Tensor)]


def _copying(name: str) -> contextlib.AbstractContextManager[None]:
    """It may hold a lock, an open file, or a lazy module that has not run."""
    return failing_as(f"{name} must allow copy.deepcopy")


def _copy(tensor: Tensor) -> Tensor:
    """With the gaps of a slice, on which the choice of a kernel depends."""
    source = tensor.detach().requires_grad_(not tensor.is_leaf)
    is_strided = modes.are_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    if is_strided and not tensor.is_quantized and all(tensor.stride()):
        copied = source.new_empty_strided(tensor.shape, tensor.stride()).copy_(source)
    else:
        copied = source.clone()
    # A leaf stays one. Any other tensor has a history again, and so may be changed in place.
    return copied.requires_grad_(tensor.requires_grad) if tensor.is_leaf else copied
