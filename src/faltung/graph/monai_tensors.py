"""MONAI's `MetaTensor`, which carries a scan's metadata and changes no operator's values.

A frozen or compiled model runs on its plain data. To MONAI, the whole call is one of torch's
functions, so the results get their class and their metadata as those of a convolution would.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function

from faltung.runtime import torch_compat

_IGNORE_METADATA = ("torch.nn.", "faltung.", "monai.networks.")  # whose modules do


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


def on_plain_data(call: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """Dynamo would break the graph at each layer. A module of the user's may read the metadata."""

    @functools.wraps(call)
    def unwrapping(*args: Any, **kwargs: Any) -> Any:
        scans = [each for each in (*args, *kwargs.values()) if is_one(each)]
        if not scans or not all(map(_ignores_metadata, model.modules())):
            return call(*args, **kwargs)
        given = plain([*args, *kwargs.values()])
        result = call(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        leaves, structure = torch_compat.tree_flatten(result)
        return torch_compat.tree_unflatten(with_metadata(scans, leaves), structure)

    return unwrapping


def _ignores_metadata(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(_IGNORE_METADATA) and "forward" not in vars(
        module
    )
    return is_known and not torch_compat.has_forward_hooks(module)
