"""Copies of a model that share nothing with it that a call could change."""

import contextlib
import copy
import itertools
import types
from typing import Any

from torch import Tensor, nn

from faltung.graph import state
from faltung.runtime import torch_compat


class Shared:
    """A module that copies of its owner share, since a copy of it would have to capture again."""


def copy_of(
    model: nn.Module, shares_weights: bool = False, known: dict[int, Any] | None = None
) -> nn.Module:
    """As `copy.deepcopy`, but hooks and lambdas get copies of what they have captured.

    `known` has copies that exist already, by the ids of their originals.
    """
    weights = [*model.parameters(), *model.buffers()] if shares_weights else []
    copies: dict[int, Any] = {id(weight): weight for weight in weights}
    for place in state.places(model):
        # A bare object is a sentinel, which `is` must still recognize.
        if type(value := place.value) is object or isinstance(value, Shared):
            copies[id(value)] = value
        elif isinstance(value, Tensor) and value.grad_fn:
            # Torch does not copy a tensor with a history, such as the old `weight_norm` leaves.
            copies[id(value)] = value.detach().clone()
    copies |= known or {}
    result, done = copy.deepcopy(model, copies), 0
    _complete(result, model, copies)
    while fresh := list(itertools.islice(copies.items(), done, None)):
        done += len(fresh)
        for key, value in fresh:
            # `deepcopy` lists the originals under the id of its memo.
            if key not in (id(copies), id(value)) and not state.is_closure(value):
                for place in state.places_in(value):
                    if state.is_closure(place.value):
                        place.put(_copied(place.value, copies))
    for module in result.modules():
        _drop_bound_methods(module)
        if isinstance(module, nn.RNNBase) and not shares_weights:
            module.flatten_parameters()  # cuDNN wants them in one block, which a copy has lost.
        if (original := torch_compat.uncompiled(module)) is not None:  # A check compiles nothing.
            vars(module)["forward"] = original
    return result


def _drop_bound_methods(module: nn.Module) -> None:
    """The copy of a frozen method is the class's own, and would hide any later one of the class."""
    for name, value in list(vars(module).items()):
        is_bound = isinstance(value, types.MethodType) and value.__self__ is module
        if is_bound and value.__func__ is getattr(type(module), name, None):
            del vars(module)[name]


def _complete(copied: nn.Module, model: nn.Module, copies: dict[int, Any]) -> None:
    """Gives back the modes and hooks of a class that copies itself by its constructor.

    Torch.fx's modules lose their hooks that way, and torchvision's feature extractors start
    training. `train` may do more than set a flag, and reaches submodules, so parents come first.
    """
    originals = dict(model.named_modules())
    for path, module in copied.named_modules():
        original = originals.get(path, module)
        if module.training != original.training:
            module.train(original.training)
        if torch_compat.has_forward_hooks(original) and not torch_compat.has_forward_hooks(module):
            for name in vars(nn.Module()):
                if "hook" in name:
                    vars(module)[name] = copy.deepcopy(vars(original)[name], copies)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """What cannot be copied, such as a file or a lock, is shared."""
    if id(value) in copies:
        return copies[id(value)]
    if state.is_closure(value):
        return _copied_closure(value, copies)
    count = len(copies)
    with contextlib.suppress(Exception):
        return copy.deepcopy(value, copies)
    while len(copies) > count:  # These copies are unfinished.
        copies.popitem()
    return value


def _copied_closure(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    closure = function.__closure__ or ()
    cells = tuple(copies.setdefault(id(cell), types.CellType()) for cell in closure)
    result = types.FunctionType(function.__code__, function.__globals__, None, None, cells)
    result.__kwdefaults__, copies[id(function)] = function.__kwdefaults__, result
    result.__defaults__ = tuple(_copied(each, copies) for each in function.__defaults__ or ())
    vars(result).update(vars(function))
    for old, new in zip(closure, cells, strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            new.cell_contents = _copied(old.cell_contents, copies)
    return result
