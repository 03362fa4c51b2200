"""Stopping a copy of a model from changing the original.

A copy still reaches the original through a global variable, as after this in a notebook:
`inner = model.forward; model.forward = lambda x: 2 * inner(x)`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from faltung.errors import ArgumentError
from faltung.runtime import torch_compat


class Protection(torch_compat.TorchDispatchMode):
    """Raises before an operator writes to a weight of `model`, or arranges for its gradient."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, backward: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        weights = (*model.named_parameters(), *model.named_buffers())
        self._names = {x.untyped_storage(): name for name, x in weights if _has_storage(x)}
        self._backward = backward

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = schema.arguments if (schema := torch_compat.schema(op)) else []
        given = dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        for each in declared:
            value: Any = given.get(each.name)
            if _has_storage(value) and (name := self._names.get(value.untyped_storage())):
                # A batch norm's schema does not say that it updates its statistics.
                is_updated = each.name == "running_mean" and given.get("training")
                gets_gradient = self._backward and value.requires_grad and torch.is_grad_enabled()
                if each.is_write or is_updated or gets_gradient:
                    raise ArgumentError(
                        "model must reach its layers through self, not through a global variable: "
                        f"a copy of it would change the original's {name}"
                    )
        return op(*args, **(kwargs or {}))


def _has_storage(value: Any) -> bool:
    is_filled = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_filled and torch_compat.has_storage(value)
