"""Packed and transformed copies of a weight that will never change."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

Source = TypeVar("Source")


class DerivedWeights:
    """Belongs to one weight. Plans that need it in the same form share one copy."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, Tensor] = {}

    def get(self, form: Hashable, derive: Callable[[Source], Tensor], source: Source) -> Tensor:
        if (copy := self._copies.get(form)) is None:
            copy = self._copies.setdefault(form, _finished(derive(source)))
        return copy

    def keeping(
        self, form: Hashable, derive: Callable[[Source], Tensor]
    ) -> Callable[[Source], Tensor]:
        """`get`, without the lookup after its first call."""
        copy = self._copies.get(form)

        def derive_once(source: Source) -> Tensor:
            nonlocal copy
            if copy is None:
                copy = self.get(form, derive, source)
            return copy

        return derive_once


def _finished(tensor: Tensor) -> Tensor:
    """Later calls may come on other streams."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
