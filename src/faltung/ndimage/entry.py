"""From a call as users write it to a filled output."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.ndimage import arguments, composed, passes, precision
from faltung.ndimage.problem import IDENTITY, Border, Filter, Term
from faltung.runtime import arrays, memory, watchers


def apply(
    terms_for: Callable[[int], tuple[Term, ...]],
    input: Any,
    output: Any,
    cval: Any,
    rounding: Any,
    is_magnitude: bool = False,
) -> Any:
    """`terms_for` takes the input's number of axes."""
    if isinstance(input, Tensor):
        image = arrays.as_tensor("input", input)
        filter = _filter(terms_for, image, cval, rounding, is_magnitude)
        return _apply_to_tensor(filter, image, output)
    input = arrays.as_array("input", input)
    with arrays.on_its_stream(input), torch.no_grad():
        image = arrays.as_tensor("input", input)
        filter = _filter(terms_for, image, cval, rounding, is_magnitude)
        if not arrays.is_array(output):
            output = arrays.empty_like(input, _result_dtype(filter, image, output))
        with arrays.writing("output", output, like=input) as target:
            _apply_to_tensor(filter, image, target)
    return output


def _filter(
    terms_for: Callable[[int], tuple[Term, ...]],
    image: Tensor,
    cval: Any,
    rounding: Any,
    is_magnitude: bool,
) -> Filter:
    terms, cval = terms_for(image.dim()), arguments.cval(cval)
    chains = tuple([term or (IDENTITY,) for term in terms or ((),)])
    filter = Filter(chains, cval, arguments.rounding(rounding), is_magnitude and len(terms) > 0)
    if isinstance(cval, complex) and not image.is_complex():
        raise ArgumentError(f"cval must be real unless input is complex, not {cval}")
    for weights in filter.tensors:
        if weights.device != image.device and not weights.is_cpu:
            raise ArgumentError(
                f"weights must be on the CPU or on input's device {image.device}, "
                f"not {weights.device}"
            )
    borders = [span.border for factor in filter.factors for span in factor.spans]
    return filter if Border.CONSTANT in borders else filter._replace(cval=0.0)


def _result_dtype(filter: Filter, image: Tensor, output: Any) -> torch.dtype:
    dtype = image.dtype if output is None else arrays.as_dtype("output", output)
    if dtype.is_complex or not _is_complex(filter, image):
        return dtype
    if output is not None:
        warnings.warn(
            f"output {dtype} cannot hold a complex result, so it is promoted", stacklevel=5
        )
    is_wide = dtype.itemsize > (4 if dtype.is_floating_point else 2)
    return torch.complex128 if is_wide else torch.complex64


def _is_complex(filter: Filter, image: Tensor) -> bool:
    return any(tensor.is_complex() for tensor in (image, *filter.tensors))


def _apply_to_tensor(filter: Filter, image: Tensor, output: Any) -> Tensor:
    target = _checked_target(filter, image, output) if arrays.is_array(output) else None
    dtype = _result_dtype(filter, image, output) if target is None else target.dtype
    tensors = [image, *filter.tensors, *([] if target is None else [target])]
    needs_gradient = (
        torch.is_grad_enabled()
        and not precision.is_integer(dtype)
        and any(tensor.requires_grad for tensor in tensors)
    )
    if watchers.is_watched() or not watchers.are_plain(*tensors):
        return _composed(filter, image, dtype, target)
    if not any(tensor.is_complex() for tensor in filter.tensors):
        terms = [tuple([factor.on_host() for factor in term]) for term in filter.terms]
        on_host = filter._replace(terms=tuple(terms))
        if not needs_gradient and _has_direct_route(on_host, image, dtype):
            target = memory.empty_like(image, dtype) if target is None else target
            with torch.no_grad():
                passes.run(on_host, _as_real(image), _as_real(target))
            torch.autograd.graph.increment_version(target)
            return target
    return _composed(filter, image, dtype, target)


def _checked_target(filter: Filter, image: Tensor, output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.device != image.device:
        found = f"on {output.device}" if isinstance(output, Tensor) else type(output).__name__
        raise ArgumentError(f"output must be a tensor on {image.device}, like input, not {found}")
    target = arrays.as_tensor("output", output)
    if target.shape != image.shape:
        raise ArgumentError(
            f"output must have input's shape {tuple(image.shape)}, not {tuple(target.shape)}"
        )
    if _is_complex(filter, image) and not target.is_complex():
        raise ArgumentError(f"output must be complex, as the result is, not {target.dtype}")
    axes = zip(target.shape, target.stride(), strict=True)
    if target.numel() and any(size > 1 and stride == 0 for size, stride in axes):
        raise ArgumentError("output must have memory for each element, but it is a broadcast view")
    return target


def _has_direct_route(filter: Filter, image: Tensor, dtype: torch.dtype) -> bool:
    """The two parts of a complex image can go as two channels, if they are treated alike."""
    if image.is_complex() or dtype.is_complex:
        is_alike = filter.cval.real == filter.cval.imag and not filter.is_magnitude
        if not (is_alike and image.is_complex()):
            return False
    return passes.has_kernels(image.device)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _composed(filter: Filter, image: Tensor, dtype: torch.dtype, target: Tensor | None) -> Tensor:
    result = composed.run(filter, image, dtype)
    return result if target is None else target.copy_(result)
