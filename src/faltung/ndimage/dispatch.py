"""From a call as users write it to a filled output.

Ordinary real arrays go straight to `planner`. Whatever needs to see operators (autograd, the
compiler, dispatch modes) goes through `composed`, and so do complex weights.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.ndimage import chunked, composed, planner, precision
from faltung.ndimage.problem import Filter
from faltung.runtime import arrays, file_maps, memory, modes

_WIDER_THAN_SUMS = (torch.int64, torch.uint64)  # float64 would round them


def apply(filter_for: Callable[[Tensor], Filter], input: Any, output: Any) -> Any:
    if isinstance(input, Tensor):
        image = arrays.as_tensor("input", input)
        filter = filter_for(image)
        if not arrays.is_array(output):
            return _run(filter, image, _result_dtype(filter, image, output), None)
        if not isinstance(output, Tensor):
            raise ArgumentError(f"output must be a tensor, like input, not {type(output).__name__}")
        return _fill(filter, image, arrays.as_tensor("output", output), (input, output))

    if arrays.is_lazy(input):
        if arrays.is_array(output):
            raise ArgumentError("output must be a dtype, since input is lazy; store the result")
        image = arrays.as_tensor("input", input._meta)
        filter = filter_for(image)
        return chunked.run(apply, filter, input, _result_dtype(filter, image, output))

    input = arrays.as_array("input", input)
    with arrays.on_its_stream(input), torch.no_grad():
        image = arrays.as_tensor("input", input)
        filter = filter_for(image)
        if not arrays.is_array(output):
            dtype = _result_dtype(filter, image, output)
            output = arrays.empty_like(input, dtype)
            _run(filter, image, dtype, arrays.as_tensor("output", output))
            return output
        with arrays.writing("output", output, like=input) as target:
            _fill(filter, image, target, (input, output))
    return output


def _fill(filter: Filter, image: Tensor, target: Tensor, given: tuple[Any, Any]) -> Tensor:
    """`given` has the user's arrays behind the two tensors."""
    _check_target(filter, image, target)
    if all(map(file_maps.could_be_mapped, given)) and file_maps.may_overlap(image, target):
        image = image.clone()
    return _run(filter, image, target.dtype, target)


def _result_dtype(filter: Filter, image: Tensor, output: Any) -> torch.dtype:
    dtype = image.dtype if output is None else arrays.as_dtype("output", output)
    if dtype.is_complex or not _is_complex(filter, image):
        return dtype
    if output is not None:
        warnings.warn(f"output is promoted from {dtype}, since the result is complex", stacklevel=4)
    is_wide = dtype.itemsize > (4 if dtype.is_floating_point else 2)
    return torch.complex128 if is_wide else torch.complex64


def _check_target(filter: Filter, image: Tensor, target: Tensor) -> None:
    if target.device != image.device:
        raise ArgumentError(f"output must be on input's device {image.device}, not {target.device}")
    if target.shape != image.shape:
        raise ArgumentError(
            f"output must have input's shape {tuple(image.shape)}, not {tuple(target.shape)}"
        )
    if not target.is_complex() and _is_complex(filter, image):
        raise ArgumentError(f"output must be complex, as the result is, not {target.dtype}")
    axes = zip(target.shape, target.stride(), strict=True)
    if target.numel() and any(size > 1 and stride == 0 for size, stride in axes):
        raise ArgumentError("output must have memory for each element, but it is a broadcast view")


def _is_complex(filter: Filter, image: Tensor) -> bool:
    return image.is_complex() or any(weights.is_complex() for weights in filter.tensors)


def _run(filter: Filter, image: Tensor, dtype: torch.dtype, target: Tensor | None) -> Tensor:
    if dtype in _WIDER_THAN_SUMS and dtype == image.dtype and filter.is_identity:
        return image.clone() if target is None else target.copy_(image.clone())
    if not _can_go_straight(filter, image, dtype, target):
        # Autograd may keep the image, which the result must then not replace.
        result = composed.run(filter, image.clone() if target is image else image, dtype)
        return result if target is None else target.copy_(result)
    source = image.detach() if image.requires_grad else image
    if target is None:
        target = memory.empty_like(source, dtype)
    else:
        if memory.may_overlap(source, target):
            source = source.clone()
        torch.autograd.graph.increment_version(target)
    if dtype.is_complex:
        planner.run(filter, torch.view_as_real(source), torch.view_as_real(target))
    else:
        planner.run(filter, source, target)
    return target


def _can_go_straight(
    filter: Filter, image: Tensor, dtype: torch.dtype, target: Tensor | None
) -> bool:
    weights = filter.tensors
    if modes.needs_dispatcher() or not modes.are_plain(image, target, *weights):
        return False
    if target is not None and any(memory.may_overlap(t, target) for t in weights):
        return False
    if modes.needs_gradient(image, target, *weights) and not precision.is_integer(dtype):
        return False
    if dtype.is_complex:
        # The two parts of a complex image can go as two channels, if they are treated alike.
        is_alike = filter.cval.real == filter.cval.imag and not filter.is_magnitude
        if not (is_alike and image.is_complex()) or any(t.is_complex() for t in weights):
            return False
    return planner.has_kernels(image.device)
