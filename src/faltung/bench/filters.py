"""The filter family: images and volumes, beside CuPy on a GPU and OpenCV or SciPy on a CPU."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import float32, float64, uint8, uint16

from faltung import ndimage
from faltung.bench import timing
from faltung.bench.results import Row, Settings, Task, dtype_name
from faltung.bench.timing import Call
from faltung.conv import reference
from faltung.errors import ArgumentError, needing_extra
from faltung.ndimage import precision
from faltung.runtime import arrays

BYTES_PER_ELEMENT = 48  # that a measurement needs: the arrays of both sides, and their difference
_ERROR_LIMITS = {float32: 4e-6, float64: 1e-12}  # both sides' errors together
_FEWEST_TAPS_FOR_FFT = 200  # From there, `fftconvolve` is the faster of CuPy's functions.
_QUICK_SHARE = 8  # of the first axis


class Case(NamedTuple):
    """A dense filter of `taps` along each axis, or else a Gaussian or a box."""

    name: str
    shape: tuple[int, ...]
    taps: int = 0
    sigma: float = 0
    dtype: torch.dtype = float32
    is_colour: bool = False
    mode: str = "nearest"
    box: int = 0

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape) - self.is_colour))

    def __str__(self) -> str:
        sizes = {"filter": self.taps, "box": self.box, "sigma": self.sigma}
        filter = next(f"{kind} {size}" for kind, size in sizes.items() if size)
        return f"{'x'.join(map(str, self.shape))}, {filter}"

    def image(self, device: torch.device) -> torch.Tensor:
        return (256 * torch.rand(self.shape, device=device)).to(self.dtype)

    def weights(self) -> np.ndarray[Any, Any]:
        weights = np.random.default_rng(0).random([self.taps for _ in self.axes], np.float32)
        return weights / weights.sum()


def _in_both_modes(case: Case) -> tuple[Case, Case]:
    """CuPy's Gaussians take two to three times as long in the default mode as in "nearest"."""
    return case._replace(mode="reflect"), case._replace(name=f"{case.name}-nearest")


_SQUARE, _CUBE, _4K, _1080P = (8192, 8192), (400, 400, 400), (2160, 3840, 3), (1080, 1920)
_SIZES = (3, 5, 7, 9, 11, 15, 21, 31, 45, 63, 127)
_GPU_CASES = (
    *(Case(f"{taps}x{taps}", _SQUARE, taps) for taps in (2, 3, 4, 5, 7, 9, 15, 31)),
    *(case for s in (1, 2, 4) for case in _in_both_modes(Case(f"gaussian-{s}", _SQUARE, sigma=s))),
    *_in_both_modes(Case("volume-3x3x3", _CUBE, 3)),
    *_in_both_modes(Case("volume-5x5x5", _CUBE, 5)),
    *_in_both_modes(Case("volume-gaussian-2", _CUBE, sigma=2)),
    *(Case(f"odd-{taps}x{taps}", (8191, 8193), taps) for taps in (3, 7, 15)),
    Case("odd-gaussian-1", (8191, 8193), sigma=1),
    Case("odd-volume-3x3x3", (399, 401, 403), 3),
    *_in_both_modes(Case("colour-gaussian-2", _4K, sigma=2, dtype=uint8, is_colour=True)),
    Case("colour-3x3", _4K, 3, dtype=uint8, is_colour=True),
    Case("uint16-5x5", _SQUARE, 5, dtype=uint16),
    Case("float64-5x5", _SQUARE, 5, dtype=float64),
    *(Case(f"4096-{n}x{n}", (4096, 4096), n, mode="constant") for n in _SIZES),
    *(Case(f"stack-{n}x{n}x{n}", (128, 512, 512), n, mode="constant") for n in (15, 31)),
    *(Case(f"box-{size}", _SQUARE, box=size) for size in (31, 101, 501)),
    Case("gaussian-50", _SQUARE, sigma=50),
)
_CPU_CASES = (
    *(
        case
        for name, shape in (("1080p", _1080P), ("4096", (4096, 4096)))
        for case in (
            *(Case(f"{name}-{taps}x{taps}", shape, taps) for taps in (3, 5, 7, 9, 11, 15)),
            *(Case(f"{name}-gaussian-{sigma}", shape, sigma=sigma) for sigma in (1, 4)),
        )
    ),
    *(Case(f"4096-{taps}x{taps}", (4096, 4096), taps) for taps in _SIZES[6:]),
    *(Case(f"4096-box-{size}", (4096, 4096), box=size) for size in (3, 7, 15, 31, 101, 501)),
    Case("colour-gaussian-2", _4K, sigma=2, dtype=uint8, is_colour=True),
    Case("colour-3x3", _4K, 3, dtype=uint8, is_colour=True),
    Case("volume-3x3x3", (200, 200, 200), 3),
    Case("volume-gaussian-2", (200, 200, 200), sigma=2),
)
_PATCHES, _PATCHES_OF_A_ROUND = {"patches-64x64": (64, 64), "patches-32x32x32": (32, 32, 32)}, 200


def usual_shape(settings: Settings) -> tuple[int, ...]:
    rows, cols = _SQUARE if settings.device.type == "cuda" else _1080P
    return rows // _QUICK_SHARE if settings.quick else rows, cols


def tasks(settings: Settings) -> list[Task]:
    share = _QUICK_SHARE if settings.quick else 1
    cases = _GPU_CASES if settings.device.type == "cuda" else _CPU_CASES
    found = [task(c._replace(shape=(c.shape[0] // share, *c.shape[1:])), settings) for c in cases]
    for name, shape in _PATCHES.items() if settings.device.type == "cpu" else ():
        found.append(Task(name, functools.partial(_measure_patches, name, shape, settings)))
    return found


def task(case: Case, settings: Settings) -> Task:
    return Task(case.name, functools.partial(_measure, case, settings))


def _measure(case: Case, settings: Settings) -> list[Row]:
    """Each call allocates its output. The floor is a copy of the image into one that exists."""
    tensor, weights = case.image(settings.device), case.weights() if case.taps else None
    copy = functools.partial(torch.empty_like(tensor).copy_, tensor)
    if settings.device.type == "cuda":
        cupy = _cupy()
        image, steps = cupy.from_dlpack(tensor), {"host weights": weights}
        if case.taps:
            steps["device weights"] = weights = cupy.asarray(weights)
        peer, peer_call = _gpu_peer(case, image, weights)
    else:
        image, steps = tensor.numpy(), {"host weights": weights}
        peer, peer_call = _cpu_peer(case, image, weights)

    calls = [_call(ndimage, case, image, given) for given in steps.values()]
    expected = peer_call()
    checks = [_compare(case, call(), expected) for call in calls]
    *times, peer_time, floor = timing.queued_times([*calls, peer_call, copy], settings)
    labels = (case.name, str(case), dtype_name(case.dtype), case.mode)
    return [
        Row(*labels, step, "filter", time if is_right else None, peer_time, floor, error, peer=peer)
        for step, time, (error, is_right) in zip(steps, times, checks, strict=True)
    ]


def _measure_patches(name: str, shape: tuple[int, ...], settings: Settings) -> list[Row]:
    """As in augmentation: no sigma comes twice."""
    with needing_extra("bench"):
        import scipy.ndimage
    random, sides = np.random.default_rng(0), (ndimage, scipy.ndimage)
    patches = random.random((_PATCHES_OF_A_ROUND, *shape), np.float32)

    def blur_all(filters: Any) -> None:
        for patch, sigma in zip(patches, random.uniform(0.5, 3, len(patches)), strict=True):
            filters.gaussian_filter(patch, sigma)

    case = Case(name, shape, sigma=2)
    error, is_right = _compare(case, *(each.gaussian_filter(patches[0], 2) for each in sides))
    time, peer_time = timing.wall_times([functools.partial(blur_all, s) for s in sides], settings)
    size = f"{len(patches)} of {'x'.join(map(str, shape))}, sigma 0.5 to 3"
    labels = (name, size, "float32", "reflect", "host weights", "filter")
    return [Row(*labels, time if is_right else None, peer_time, None, error, peer="SciPy")]


def _call(filters: Any, case: Case, image: Any, weights: Any) -> Call:
    if case.taps:
        weights = weights[..., None] if case.is_colour else weights
        return functools.partial(filters.correlate, image, weights, mode=case.mode)
    if case.box:
        return functools.partial(filters.uniform_filter, image, case.box, mode=case.mode)
    sigmas = [case.sigma for _ in case.axes] + [0] * case.is_colour
    return functools.partial(filters.gaussian_filter, image, sigmas, mode=case.mode)


def _cupy() -> Any:
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ArgumentError("GPU filters are timed beside CuPy, which is not installed") from error
    return cupy


def _gpu_peer(case: Case, image: Any, weights: Any) -> tuple[str, Call]:
    import cupyx.scipy.ndimage
    import cupyx.scipy.signal

    if case.mode != "constant" or case.taps ** len(case.axes) < _FEWEST_TAPS_FOR_FFT:
        return "CuPy", _call(cupyx.scipy.ndimage, case, image, weights)
    flipped = _cupy().flip(weights).copy()
    return "CuPy's FFT", functools.partial(cupyx.scipy.signal.fftconvolve, image, flipped, "same")


def _cpu_peer(case: Case, image: Any, weights: Any) -> tuple[str, Call]:
    with needing_extra("bench"):
        import cv2
        import scipy.ndimage
    if len(case.axes) > 2:
        return "SciPy", _call(scipy.ndimage, case, image, weights)
    cv2.setNumThreads(torch.get_num_threads())
    border = {"borderType": cv2.BORDER_REPLICATE}
    if case.taps:
        return "OpenCV", functools.partial(cv2.filter2D, image, -1, weights, **border)
    if case.box:
        return "OpenCV", functools.partial(cv2.blur, image, (case.box, case.box), **border)
    size = 2 * int(4 * case.sigma + 0.5) + 1
    return "OpenCV", functools.partial(cv2.GaussianBlur, image, (size, size), case.sigma, **border)


def _compare(case: Case, result: Any, expected: Any) -> tuple[float, bool]:
    """The relative difference from the peer, and whether it is no more than rounding explains."""
    ours, theirs = (arrays.as_tensor("result", array).double() for array in (result, expected))
    error = reference.error(ours, theirs)
    if precision.is_integer(case.dtype):
        return error, float((ours - theirs).abs().max()) <= len(case.axes)
    return error, error <= _ERROR_LIMITS[case.dtype]
