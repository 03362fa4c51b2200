"""What a call of a module runs around its `forward`: hooks, and a `__call__` of its class's own.

Those that a model has when it is frozen are captured with it: its frozen method is `__call__`.
Those that a `Frozen` is given later run in Python. Global hooks are never captured.
"""

from collections.abc import Callable
from typing import Any, Self

from torch import fx, nn

from faltung.graph import state
from faltung.runtime import torch_compat

_CHANNELS_LAST = "faltung.nn.channels_last"  # which this package may not import


class Added(state.Opaque):
    """A hook that a `Frozen` was given. What it records is no state of the model's."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Unhooked(nn.Module):
    """A layer of a graph. It is none of the model's modules, so no global hook may see it."""

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)


def has_added(module: nn.Module) -> bool:
    return any(isinstance(hook, Added) for hook in _hooks(module))


def has_own(module: nn.Module) -> bool:
    return any(not isinstance(hook, Added) for hook in _hooks(module))


def call_is_forward(module: nn.Module) -> bool:
    """The `__call__` of torch.fx only improves error messages."""
    is_torchs = type(module).__call__ is nn.Module.__call__ or isinstance(module, fx.GraphModule)
    return is_torchs and not (_hooks(module) or torch_compat.any_global_forward_hooks())


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Without that of `convert(channels_last=True)`, which only improves error messages."""
    found = torch_compat.forward_hooks(module)
    return [hook for hook in found if getattr(hook, "__module__", None) != _CHANNELS_LAST]
