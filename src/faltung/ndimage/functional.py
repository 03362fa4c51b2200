"""The public filters. `correlate` explains the arguments that they share."""

from collections.abc import Sequence
from typing import Any

from faltung.ndimage import arguments, patches, terms
from faltung.ndimage.call import Call
from faltung.ndimage.dispatch import apply
from faltung.ndimage.problem import MOST_TAPS

Array = Any  # of NumPy, torch, CuPy or Dask; or whatever `numpy.asarray` takes
Output = Any  # an array, a dtype or None
Axes = int | Sequence[int] | None
Modes = str | Sequence[str]
Integers = int | Sequence[int]
Sigmas = float | Sequence[float]
Radii = int | Sequence[int | None] | None


def correlate(
    input: Array,
    weights: Array,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
    rounding: str = "truncate",
) -> Array:
    """The weighted sum of each element's neighbours, as `scipy.ndimage.correlate`.

    Args:
        input: a NumPy, CuPy or Dask array, or a torch tensor. The result is of the same kind and
            shape, on the same device.
        weights: has an axis for each of `axes`, in rising order. Complex weights are conjugated.
        output: the array to fill, which may be `input`; or the result's dtype, by default input's.
        mode: what lies past the edges: "reflect", "mirror", "nearest", "wrap" or "constant".
        cval: the value past the edges, for "constant".
        origin: moves the filter left, from its centre at `taps // 2`.
        axes: the axes to filter; all, by default.
        rounding: for integer results. "truncate" cuts off fractions and wraps around, as SciPy
            does; "nearest" rounds half to even and saturates, as OpenCV does.

    Raises:
        ArgumentError: before anything runs, if an argument cannot be used, or the filter has more
            than 2²⁰ taps.

    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 10]], mode="constant")
    array([[10, 21, 32],
           [40, 54, 65]])
    """
    options, is_flipped = (weights, mode, origin, axes), False
    return apply(Call(terms.dense, (*options, is_flipped), cval, rounding).filter, input, output)


def convolve(
    input: Array,
    weights: Array,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
    rounding: str = "truncate",
) -> Array:
    """`correlate` with the weights flipped, and not conjugated, as `scipy.ndimage.convolve`.

    >>> convolve([[0, 0, 1, 0, 0]], [[1, 2, 3]])
    array([[0, 1, 2, 3, 0]])
    """
    options, is_flipped = (weights, mode, origin, axes), True
    return apply(Call(terms.dense, (*options, is_flipped), cval, rounding).filter, input, output)


def correlate1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    rounding: str = "truncate",
) -> Array:
    """`correlate` along one axis, as `scipy.ndimage.correlate1d`.

    >>> correlate1d([1, 4, 9, 16], [-1, 1])
    array([0, 3, 5, 7])
    """
    return correlate(input, weights, output, mode, cval, origin, axes=[axis], rounding=rounding)


def convolve1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    rounding: str = "truncate",
) -> Array:
    """`convolve` along one axis, as `scipy.ndimage.convolve1d`.

    >>> convolve1d([1, 4, 9, 16], [1, -1])
    array([3, 5, 7, 0])
    """
    return convolve(input, weights, output, mode, cval, origin, axes=[axis], rounding=rounding)


def gaussian_filter(
    input: Array,
    sigma: Sigmas,
    order: Integers = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Radii = None,
    axes: Axes = None,
    rounding: str = "truncate",
) -> Array:
    """A Gaussian blur or a derivative of one, as `scipy.ndimage.gaussian_filter`.

    Args:
        sigma: the standard deviation, in elements. An axis with 0 is left alone.
        order: which derivative to take.
        truncate: where the filter ends, in standard deviations.
        radius: where it ends in elements, in place of `truncate`.

    `sigma`, `order`, `mode` and `radius` are one value, or one for each of `axes`. The other
    arguments, the result and the errors are those of `correlate`.

    >>> photograph = torch.full((480, 640, 3), 255, dtype=torch.uint8)
    >>> gaussian_filter(photograph, 2, axes=(0, 1)).unique()
    tensor([255], dtype=torch.uint8)
    """
    if type(order) is int and order == 0 and output is None and radius is None:
        result = patches.gaussian(input, sigma, truncate, mode, cval, axes, rounding)
        if result is not None:
            return result
    options = (sigma, order, mode, truncate, radius, axes)
    return apply(Call(terms.gaussian, options, cval, rounding).filter, input, output)


def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    rounding: str = "truncate",
) -> Array:
    """`gaussian_filter` along one axis, as `scipy.ndimage.gaussian_filter1d`.

    >>> gaussian_filter1d([0.0, 0.0, 1.0, 0.0, 0.0], 0.5).round(2)
    array([0.  , 0.11, 0.79, 0.11, 0.  ])
    """
    options = (order, output, mode, cval, truncate)
    return gaussian_filter(input, sigma, *options, radius=radius, axes=[axis], rounding=rounding)


def gaussian_laplace(
    input: Array,
    sigma: Sigmas,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Radii = None,
    rounding: str = "truncate",
) -> Array:
    """The sum of a Gaussian's second derivatives, as `scipy.ndimage.gaussian_laplace`.

    It has the arguments and errors of `gaussian_filter`.

    >>> gaussian_laplace(torch.arange(21.0) ** 2, 1.5, truncate=6)[10].round(decimals=3)
    tensor(2.)
    """
    options = (sigma, 2, mode, axes, truncate, radius)
    return apply(Call(terms.gaussian_derivatives, options, cval, rounding).filter, input, output)


def gaussian_gradient_magnitude(
    input: Array,
    sigma: Sigmas,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Radii = None,
    rounding: str = "truncate",
) -> Array:
    """The slope after a Gaussian blur, as `scipy.ndimage.gaussian_gradient_magnitude`.

    It has the arguments and errors of `gaussian_filter`.

    As in SciPy, `axes` chooses the derivatives, but the blur is along every axis whose `sigma` is
    not 0. For a colour image, pass `sigma=(s, s, 0), axes=(0, 1)`.

    >>> ramp = 3 * torch.arange(21.0)[:, None] + 4 * torch.arange(21.0)
    >>> gaussian_gradient_magnitude(ramp, 1)[10, 10].round(decimals=2)
    tensor(5.)
    """
    options = (sigma, 1, mode, axes, truncate, radius)
    call = Call(terms.gaussian_derivatives, options, cval, rounding, is_magnitude=True)
    return apply(call.filter, input, output)


def uniform_filter(
    input: Array,
    size: Integers = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
    rounding: str = "truncate",
) -> Array:
    """The mean over a box, as `scipy.ndimage.uniform_filter`.

    `size` is the box's side, in elements. It, `mode` and `origin` are one value, or one for each
    of `axes`. The other arguments, the result and the errors are those of `correlate`.

    >>> uniform_filter([[0, 0, 0], [0, 90, 0], [0, 0, 0]], (1, 3))[1]
    array([30, 30, 30])
    """
    options = (size, mode, origin, axes)
    return apply(Call(terms.uniform, options, cval, rounding).filter, input, output)


def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    rounding: str = "truncate",
) -> Array:
    """`uniform_filter` along one axis, as `scipy.ndimage.uniform_filter1d`.

    >>> uniform_filter1d([2, 4, 6, 8], 2)
    array([2, 3, 5, 7])
    """
    size = arguments.integer("size", size, 1, MOST_TAPS)
    return uniform_filter(input, size, output, mode, cval, origin, axes=[axis], rounding=rounding)


def sobel(
    input: Array,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    rounding: str = "truncate",
) -> Array:
    """Weights (-1, 0, 1) along `axis` and (1, 2, 1) along all others, as `scipy.ndimage.sobel`.

    The other arguments, the result and the errors are those of `correlate`.

    >>> sobel([[0, 0, 1, 1], [0, 0, 1, 1]])[0]
    array([0, 4, 4, 0])
    """
    options = (axis, mode, (1.0, 2.0, 1.0))
    return apply(Call(terms.edges, options, cval, rounding).filter, input, output)


def prewitt(
    input: Array,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    rounding: str = "truncate",
) -> Array:
    """Weights (-1, 0, 1) along `axis` and (1, 1, 1) along all others, as `scipy.ndimage.prewitt`.

    The other arguments, the result and the errors are those of `correlate`.

    >>> prewitt([[0, 0, 1, 1], [0, 0, 1, 1]])[0]
    array([0, 3, 3, 0])
    """
    options = (axis, mode, (1.0, 1.0, 1.0))
    return apply(Call(terms.edges, options, cval, rounding).filter, input, output)


def laplace(
    input: Array,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    rounding: str = "truncate",
) -> Array:
    """The sum of the second differences (1, -2, 1) along `axes`, as `scipy.ndimage.laplace`.

    The other arguments, the result and the errors are those of `correlate`.

    >>> laplace([[0, 0, 0], [0, 1, 0], [0, 0, 0]])[1]
    array([ 1, -4,  1])
    """
    return apply(Call(terms.laplace, (mode, axes), cval, rounding).filter, input, output)
