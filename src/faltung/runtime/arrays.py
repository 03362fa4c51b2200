"""NumPy and CuPy arrays as torch tensors, through DLPack."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.runtime.modes import is_distributed

_NAMES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(n): getattr(torch, n) for n in _NAMES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
_DTYPES = {*_NUMPY_DTYPES, torch.bfloat16}
_MANAGED = 13  # DLPack's kDLCUDAManaged
_KINDS = "bool, an integer, a float of 16 to 64 bits, complex64 or complex128"


def is_array(value: Any) -> bool:
    """Of any library. NumPy would take one of Zarr's, say, for its dtype."""
    if isinstance(value, Tensor):
        return True
    if isinstance(value, torch.dtype | type | str | None):  # Dynamo 2.11 cannot ask these.
        return False
    return hasattr(value, "__array__")


def is_lazy(value: Any) -> bool:
    dask = sys.modules.get("dask.array")
    return dask is not None and isinstance(value, dask.Array)


def as_array(name: str, value: Any) -> Any:
    """A CuPy array as it is, and anything else as a NumPy array."""
    if _library(value) is not np:
        return value
    if isinstance(value, str | os.PathLike):
        raise ArgumentError(f"{name} must be an array of numbers, not a string or a path")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array of numbers: {error}") from error


def as_tensor(name: str, value: Any) -> Tensor:
    """The same memory, unless torch cannot describe it."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise ArgumentError(f"{name} must be dense, not sparse, nested or in oneDNN's layout")
        if is_distributed(value):
            raise ArgumentError(f"{name} must not be a DTensor; its full_tensor() would do")
        as_dtype(name, value.dtype)
        return value
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(np.asarray(value))
    array = as_array(name, value)
    as_dtype(name, array.dtype)
    if not _can_be_shared(array):
        array = array.astype(array.dtype.newbyteorder("="))
    if not isinstance(array, np.ndarray) and array.__dlpack_device__()[0] == _MANAGED:
        # Torch takes this only by the CUDA array interface, for which it waits on no stream.
        device = torch.device("cuda", array.device.id)
        torch.cuda.current_stream(device).wait_stream(_current_stream(array))
        return torch.as_tensor(array, device=device)
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def as_dtype(name: str, value: Any) -> torch.dtype:
    """Torch's dtype for one of its own, or for anything that NumPy takes for one."""
    dtype = value
    if not isinstance(value, torch.dtype):
        try:
            dtype = _TORCH_DTYPES.get(np.dtype(value).newbyteorder("="))
        except (TypeError, ValueError):
            raise ArgumentError(
                f"the dtype of {name} must be one of torch's, or one that NumPy knows, "
                f"not {value!r}"
            ) from None
    if dtype not in _DTYPES:
        raise ArgumentError(f"the dtype of {name} must be {_KINDS}, not {value}")
    return dtype


def empty_like(array: Any, dtype: torch.dtype) -> Any:
    """A fresh array from the same library, with its axes in the same order in memory."""
    library = _library(array)
    if dtype not in _NUMPY_DTYPES:
        raise ArgumentError(f"{library.__name__} has no {dtype}; a torch tensor as input would do")
    return library.empty_like(array, _NUMPY_DTYPES[dtype])


def from_tensor(tensor: Tensor, like: Any) -> Any:
    """The same memory, as an array of the library that `like` is from, or as NumPy's scalar."""
    library = _library(like)
    return tensor.numpy()[()] if library is np else library.from_dlpack(tensor)


@contextlib.contextmanager
def writing(name: str, array: Any, like: Any) -> Iterator[Tensor]:
    """A tensor whose values are in `array` after the block. `like` says whose array it must be."""
    library = _library(like)
    if not isinstance(array, library.ndarray):
        raise ArgumentError(
            f"{name} must be a {library.__name__} array, as input is, not {type(array).__name__}"
        )
    if library is np and not array.flags.writeable:
        raise ArgumentError(f"{name} must be writeable, but it is a read-only array")
    dtype = as_dtype(name, array.dtype)
    if _can_be_shared(array):
        yield as_tensor(name, array)
    else:
        draft = empty_like(array, dtype)
        yield as_tensor(name, draft)
        array[...] = draft


@contextlib.contextmanager
def on_its_stream(array: Any) -> Iterator[None]:
    """Has torch work on CuPy's current stream, so that neither needs to wait for the other."""
    if _library(array) is np:
        yield
        return
    with array.device, torch.cuda.stream(_current_stream(array)):
        yield


def _current_stream(array: Any) -> torch.cuda.Stream:
    """CuPy's, on the array's GPU."""
    index = array.device.id
    handle = _library(array).cuda.get_current_stream(index).ptr
    return torch.cuda.ExternalStream(handle, index) if handle else torch.cuda.default_stream(index)


def _library(value: Any) -> Any:
    cupy = sys.modules.get("cupy")  # Whoever holds one of its arrays has imported it.
    return cupy if cupy and isinstance(value, cupy.ndarray) else np


def _can_be_shared(array: Any) -> bool:
    return (
        array.dtype.isnative
        and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        and (not isinstance(array, np.ndarray) or array.flags.aligned)
    )
