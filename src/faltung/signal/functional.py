"""The public functions, with the arguments of `scipy.signal`'s."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import options
from faltung.errors import ArgumentError, one_of
from faltung.runtime import borders
from faltung.runtime.borders import Border
from faltung.signal import operator
from faltung.signal.operands import apply, promoted
from faltung.signal.problem import Box

Array = Any
_REAL_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_BOUNDARIES = {
    **dict.fromkeys(("fill", "pad"), Border.CONSTANT),
    **dict.fromkeys(("wrap", "circular"), Border.WRAP),
    **dict.fromkeys(("symm", "symmetric"), Border.REFLECT),
}


def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """The convolution of two arrays, as `scipy.signal.convolve`.

    Args:
        in1, in2: NumPy or CuPy arrays or torch tensors, with equally many axes.
        mode: "full" gives every overlap, "same" the middle of that in the shape of `in1`, and
            "valid" only the places where one array lies wholly within the other.
        method: "auto", "direct" or "fft". All three run the same code, which takes transforms
            where they are faster, and guards them so that each sum depends on its window alone.

    Returns:
        A tensor if either array is one, on a GPU if either is. Along an axis with n and k elements,
            it has `n + k - 1` for "full", `n` for "same", and `abs(n - k) + 1` for "valid".

    Raises:
        ArgumentError: if an array is empty, the two have different numbers of axes, or for "valid"
            neither fits within the other.

    >>> convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    one_of("method", method, ("auto", "direct", "fft"))
    return apply(functools.partial(_convolve, mode, False), in1, in2)


def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """`convolve` with `in2` reversed and conjugated, as `scipy.signal.correlate`.

    >>> correlate([1, 2, 3], [1, 10], "valid")
    array([21, 32])
    """
    one_of("method", method, ("auto", "direct", "fft"))
    return apply(functools.partial(_convolve, mode, True), in1, in2)


def convolve2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """`convolve` of two images, with a choice of border, as `scipy.signal.convolve2d`.

    Args:
        boundary: what lies outside `in1`: "fill" is `fillvalue`, "wrap" the other side, and
            "symm" the mirror image, in which the edge repeats.

    Raises:
        ArgumentError: as `convolve` does; if the arrays are not 2D; or if the result's type cannot
            hold `fillvalue`.

    >>> convolve2d([[1, 2, 3]], [[1, 10]], "same", "wrap")
    array([[31, 12, 23]])
    """
    return apply(functools.partial(_in_2d, mode, boundary, fillvalue, False), in1, in2)


def correlate2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """`convolve2d` with `in2` reversed and conjugated, as `scipy.signal.correlate2d`.

    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same", "symm")
    array([[21, 32, 33]])
    """
    return apply(functools.partial(_in_2d, mode, boundary, fillvalue, True), in1, in2)


def fftconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """`convolve` by plain transforms, as `scipy.signal.fftconvolve`. Sums of integers are floats.

    Nothing is guarded: a large value's rounding error reaches small sums, and a NaN spreads far.

    Args:
        axes: those to convolve along; all, by default. Along the others, arrays are broadcast.

    Raises:
        ArgumentError: if the shapes do not fit `mode`, or do not broadcast along the other axes.

    >>> fftconvolve([1, 2, 3], [1, 10]).round()
    array([ 1., 12., 23., 30.])
    """
    return apply(functools.partial(_by_transforms, mode, axes), in1, in2)


def oaconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """As `scipy.signal.oaconvolve`. It equals `fftconvolve`, which works in tiles too.

    >>> oaconvolve([[1, 2], [3, 4]], [[1, 10]], axes=1).round()
    array([[ 1., 12., 20.],
           [ 3., 34., 40.]])
    """
    return fftconvolve(in1, in2, mode, axes)


def _convolve(mode: str, is_reversed: bool, first: Tensor, second: Tensor) -> Tensor:
    return _in_box(_box(mode, first, second), first, second, is_reversed)


def _box(mode: str, first: Tensor, second: Tensor) -> Box:
    shapes = tuple(first.shape), tuple(second.shape)
    if not (first.numel() and second.numel()):
        raise ArgumentError(
            f"in1 and in2 must not be empty, but their shapes are {shapes[0]} and {shapes[1]}"
        )
    return Box.of(mode, *shapes, range(first.dim()))


def _in_box(box: Box, first: Tensor, second: Tensor, is_reversed: bool) -> Tensor:
    dtype = promoted(first.dtype, second.dtype)
    first, second = (_in_type(each, dtype) for each in (first, second))
    if is_reversed:
        second = second.flip(list(range(second.dim()))).conj().resolve_conj()
    if not first.dim():
        return (first * second).to(dtype)
    if not dtype.is_complex:
        return operator.convolve(first, second, box).to(dtype)
    # Each power of i has a sum of its own, since a product with 1j would make NaN of an infinity.
    totals: list[Any] = [0, 0, 0]
    for power, one in enumerate(_parts(first)):
        for other_power, other in enumerate(_parts(second)):
            both = power + other_power
            totals[both] = totals[both] + operator.convolve(one, other, box)
    return torch.complex(totals[0] - totals[2], totals[1]).to(dtype)


def _in_type(array: Tensor, dtype: torch.dtype) -> Tensor:
    """That of its sums. Torch has few operators for bool and for wide unsigned integers."""
    if dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64):
        return array.long()
    return array.to(dtype if array.is_complex() else _REAL_TYPES.get(dtype, dtype))


def _parts(array: Tensor) -> list[Tensor]:
    return [array.real, array.imag] if array.is_complex() else [array]


def _in_2d(
    mode: str, boundary: str, fillvalue: Any, is_reversed: bool, first: Tensor, second: Tensor
) -> Tensor:
    if first.dim() != 2:
        raise ArgumentError(f"in1 and in2 must have 2 axes, but in1 has shape {tuple(first.shape)}")
    border = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
    box, dtype = _box(mode, first, second), promoted(first.dtype, second.dtype)
    if is_reversed and mode == "same":  # An even kernel is centred otherwise than in `correlate`.
        box = box._replace(start=tuple(taps // 2 for taps in second.shape))
    fill = _fill(fillvalue, dtype) if border == Border.CONSTANT else 0
    if mode == "valid" or (border, fill) == (Border.CONSTANT, 0):
        return _in_box(box, first, second, is_reversed)
    first = first.to(dtype) if dtype.is_complex else _in_type(first, dtype)
    for dim, axis in enumerate(box.axes(first.shape, second.shape)):
        first = borders.pad(first, dim, axis.padding, axis.overhang, border, fill)
    inside = box._replace(start=tuple(taps - 1 for taps in second.shape))
    return _in_box(inside, first, _in_type(second, dtype), is_reversed).to(dtype)


def _fill(value: Any, dtype: torch.dtype) -> Any:
    number = _plain(value)
    while isinstance(number, list | tuple) and len(number) == 1:
        number = _plain(number[0])
    is_number = isinstance(number, numbers.Complex if dtype.is_complex else numbers.Real)
    if not (is_number and _can_hold(dtype, number.real) and _can_hold(dtype, number.imag)):
        raise ArgumentError(f"fillvalue must be one number that {dtype} can hold, not {value!r}")
    return bool(number) if dtype == torch.bool else number


def _can_hold(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    # Sums of uint64 are taken in int64.
    return dtype == torch.bool or torch.iinfo(dtype).min <= number <= min(
        torch.iinfo(dtype).max, 2**63 - 1
    )


def _plain(value: Any) -> Any:
    """An array as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _by_transforms(mode: str, axes: Any, first: Tensor, second: Tensor) -> Tensor:
    dtype = torch.promote_types(_for_transforms(first.dtype), _for_transforms(second.dtype))
    if not first.dim():
        return _product(first, second)
    if not (first.numel() and second.numel()):
        return first.new_empty(0, dtype=dtype)
    named = _axes(axes, first.dim())
    lengths = list(enumerate(zip(first.shape, second.shape, strict=True)))
    if any(n != k and min(n, k) > 1 for axis, (n, k) in lengths if axis not in named):
        raise ArgumentError(
            f"in1 and in2 must broadcast along the axes other than {named}, but their shapes are "
            f"{tuple(first.shape)} and {tuple(second.shape)}"
        )
    summed = [axis for axis, (n, k) in lengths if axis in named and min(n, k) > 1]
    box = Box.of(mode, tuple(first.shape), tuple(second.shape), summed)
    for axis, (n, k) in lengths:
        if axis not in summed:
            first = first.narrow(axis, box.start[axis], box.shape[axis]) if n > 1 else first
            second = second.narrow(axis, box.start[axis], box.shape[axis]) if k > 1 else second
    if not summed:
        return _product(first, second)
    return operator.convolve(first.to(dtype), second.to(dtype), box, summed)


def _product(first: Tensor, second: Tensor) -> Tensor:
    dtype = promoted(first.dtype, second.dtype)
    return (_in_type(first, dtype) * _in_type(second, dtype)).to(dtype)


def _for_transforms(dtype: torch.dtype) -> torch.dtype:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, torch.float32) if is_inexact else torch.float64


def _axes(axes: Any, dims: int) -> list[int]:
    if axes is None:
        return list(range(dims))
    given = _plain(axes)
    given = given if isinstance(given, list | tuple | range) else [given]
    chosen = [options.integer("axes", axis, -dims, dims - 1) % dims for axis in given]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ArgumentError(f"axes must name at least one axis, and none twice, not {axes!r}")
    return chosen
