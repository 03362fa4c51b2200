"""Frozen methods that the model's own Python calls.

Each stands in for a method in its module's attributes, so the module keeps its class. Where it
cannot do all that the method does, it calls the method, and the parts inside that get their turn.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from faltung.errors import ArgumentError
from faltung.graph import hooks, report, state
from faltung.graph.checked import Checked
from faltung.graph.inputs import Inputs
from faltung.graph.methods import FrozenMethod, Options
from faltung.graph.refusals import misuse
from faltung.graph.runs import checking
from faltung.runtime import torch_compat
from faltung.runtime.modes import is_traced

_MOST_RESTARTS = 4  # A module that changes more often is taken to change with every call.


class Part(state.Opaque):
    """Freezes `module`'s method `name` at its first call."""

    # `functools.wraps` would copy these from the `__dict__` to the wrapper.
    __slots__ = ("frozen", "has_given_up", "options", "replacement", "table")

    def __init__(self, module: nn.Module, name: str, options: Options) -> None:
        self.__self__, self.__name__ = module, name  # as a bound method has
        self.__wrapped__ = getattr(module, name)  # where `inspect.signature` looks
        self.frozen: FrozenMethod | None = None
        self.table: report.Table | None = None  # of its first frozen call
        self.options, self.has_given_up = options, False
        self.replacement: Callable[..., Any] | None = None  # as in `frozen.forward = wrapper`

    @torch_compat.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replacement:
            if self._is_displaced():
                use = f"run with its {self.__name__} replaced both on it and on its inner model"
                raise misuse(use, "replace it in one place")
            return self.replacement(*args, **kwargs)
        if self.has_given_up or self._is_displaced() or self._must_be_eager():
            return self.__wrapped__(*args, **kwargs)
        try:
            inputs = Inputs.of(args, kwargs, self.__name__)
            run = self._find(inputs)
        except ArgumentError:
            run = None
        if run:
            self.table = self.table or report.Table.of(run.lowered)
            return run.call(inputs)
        result = self.__wrapped__(*args, **kwargs)  # If this fails too, the inputs were at fault.
        self.has_given_up, self.frozen, self.table = True, None, None
        return result

    def unfrozen(self) -> Callable[..., Any]:
        """The module's method as it is now, in torch."""
        return getattr(self.__self__, self.__name__) if self._is_displaced() else self.__wrapped__

    def _is_displaced(self) -> bool:
        """By a wrapper, say, which a capture of the module's method would apply a second time."""
        return vars(self.__self__).get(self.__name__) is not self

    def _must_be_eager(self) -> bool:
        """A module's own hooks often write to it before `forward`, as the old `weight_norm` does.

        Another method may call the module, and its graph would then swallow the added hooks.
        """
        has_hooks = hooks.has_own if self.__name__ == "forward" else hooks.has_added
        if has_hooks(self.__self__) or torch_compat.any_global_forward_hooks():
            return True
        return torch.is_grad_enabled() or torch_compat.any_autocast() or is_traced()

    def _find(self, inputs: Inputs) -> Checked | None:
        """None if the caller might miss what the method does besides, or if nothing is fused."""
        if not (frozen := self.frozen):
            with checking():
                frozen = FrozenMethod(self.__self__, self.options)
                frozen.watch()
                self.frozen = frozen
        run = frozen.runs.find(inputs)
        is_useful = run.lowered.meta.get("fused") and frozen.restarts <= _MOST_RESTARTS
        return run if is_useful and not run.has_side_effects else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module has its own method again."""
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        """So has its pickle, which then loads without faltung."""
        return operator.getitem, ([self.__wrapped__], 0)


def install(module: nn.Module, name: str, options: Options) -> Part:
    """In the place of the module's method, unless there is one already."""
    if not isinstance(vars(module).get(name), Part):
        vars(module)[name] = Part(module, name, options)
    return vars(module)[name]


def has_replacement(module: nn.Module) -> bool:
    return any(isinstance(each, Part) and each.replacement for each in vars(module).values())


def carry_over(original: nn.Module, copied: nn.Module) -> None:
    """So that freezing a second method of a frozen model does not undo the first."""
    for path, module in original.named_modules():
        for name, part in vars(module).items():
            if isinstance(part, Part):
                install(copied.get_submodule(path), name, part.options)
