"""Inputs of a subclass that only adds Python, such as MONAI's `MetaTensor`.

Dynamo has already traced what the subclass does, but hands the graph the tensor itself. At the
first call, torch checks its operators under a dispatch mode that refuses such a tensor.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from faltung.runtime import torch_compat


def unwrapping(run: Callable[..., Any], examples: list[Any]) -> Callable[..., Any]:
    """The same function, which gives `run` a plain view of each such input."""
    if not (places := [place for place, each in enumerate(examples) if _only_adds_python(each)]):
        return run

    def call(*inputs: Any) -> Any:
        plain = list(inputs)
        with torch_compat.without_torch_functions():
            for place in places:
                plain[place] = Tensor.as_subclass(plain[place], Tensor)
        return run(*plain)

    return call


def _only_adds_python(value: Any) -> bool:
    is_subclass = isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter)
    return is_subclass and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
