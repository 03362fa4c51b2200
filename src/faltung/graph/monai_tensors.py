"""MONAI's `MetaTensor`, which carries a scan's metadata and changes no operator's values.

A frozen model runs on its plain data. To MONAI, the whole call is one of torch's functions, so the
results get their class and their metadata as those of a convolution would.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function


def is_one(tensor: Tensor) -> bool:
    kind = type(tensor)
    return (kind.__module__, kind.__name__) == ("monai.data.meta_tensor", "MetaTensor")


def plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A tensor that comes twice stays one."""
    views = {id(each): each.as_subclass(Tensor) for each in tensors if is_one(each)}
    return [views.get(id(each), each) for each in tensors]


def with_metadata(inputs: Sequence[Tensor], results: Sequence[Any]) -> Sequence[Any]:
    def frozen_model(*_: Tensor) -> tuple[Any, ...]:
        return tuple(results)

    return handle_torch_function(frozen_model, inputs, *inputs)
