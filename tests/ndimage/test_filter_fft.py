"""Large filters run by Fourier transforms, and keep every promise of direct sums."""

import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from faltung import ndimage, spectral
from faltung.ndimage.algorithms import fused_fft
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.spectral import guarded, overlap_save

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
random = np.random.default_rng(0)


@pytest.fixture
def transforms(monkeypatch):
    """Transforms for every filter, in small tiles. It lists the shape of each tile transformed."""
    shapes, call = [], spectral.Transform.__call__
    monkeypatch.setattr(spectral, "FEWEST_TAPS", 2)
    monkeypatch.setattr(spectral, "guarded_nanoseconds", lambda *_: -1)
    monkeypatch.setattr(fused_fft.cpu, "supports", lambda *_: False)
    monkeypatch.setattr(overlap_save, "_CPU_TILE", 2**10)
    monkeypatch.setattr(overlap_save, "_SHORT_LINE", 16)
    monkeypatch.setattr(
        spectral.Transform, "__call__", lambda s, t: shapes.append(t.shape) or call(s, t)
    )
    return shapes


def by_windows(image, weights, mode="reflect"):
    """The sums in long doubles, in which a zero weight reads nothing; and each window's bound."""
    margins = [(taps // 2, (taps - 1) // 2) for taps in weights.shape]
    padded = np.pad(image.astype(np.longdouble), margins, {"reflect": "symmetric"}.get(mode, mode))
    read = np.lib.stride_tricks.sliding_window_view(padded, weights.shape)[..., weights != 0]
    with np.errstate(invalid="ignore"):
        sums = (read * weights[weights != 0]).sum(-1)
    return sums, abs(read).max(-1) * abs(weights).sum()


@settings(max_examples=60)
@given(st.data())
def test_any_shape_border_and_origin(transforms, data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 17, 70]), min_size=1, max_size=3))
    axes = sorted(data.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    taps = [data.draw(st.integers(2, 6)) for _ in axes]
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in taps]
    options = {"mode": data.draw(st.sampled_from(MODES)), "cval": 2.5, "axes": axes}
    order = data.draw(st.sampled_from("CF"))
    image, weights = random.normal(size=shape).copy(order), random.normal(size=taps)
    transforms.clear()
    result = ndimage.correlate(image, weights, origin=origin, **options)
    assert transforms
    expected = scipy.ndimage.correlate(image, weights, origin=origin, **options)
    np.testing.assert_allclose(result, expected, atol=1e-12)


def test_a_long_line(transforms):
    line, weights = random.normal(size=3001), random.normal(size=9)
    np.testing.assert_allclose(
        ndimage.correlate1d(line, weights), scipy.ndimage.correlate1d(line, weights), atol=1e-13
    )
    assert len(transforms) > 2


@pytest.mark.parametrize("size", [(3 * 2**16,), (480, 576), (80, 96, 120)], ids=str)
@pytest.mark.parametrize("kind", ["offset", "waves", "noise"])
def test_the_error_of_a_transform_is_within_its_bound(size, kind):
    """Whole numbers, whose exact sums are known."""
    taps, noise = [31 // len(size)] * len(size), torch.randint(-999, 1000, size).double()
    waves = 999 * (-1.0) ** torch.arange(size[-1]).expand(size)
    tile = {"offset": noise + 10**6, "waves": waves.double(), "noise": noise}[kind]
    weights = torch.randint(100, 200, taps).double()
    weights[..., 1::2] *= -1 if kind == "waves" else 1
    sums = spectral.Transform(weights, size)(tile)
    bound = guarded.ERROR * weights.abs().sum() * tile.abs().max()
    assert (sums - sums.round()).abs().max() < bound / 2 < 0.1


def hard_images(dtype):
    shape, top = (20, 90), np.finfo(dtype).maxexp - 8
    noise = random.random(shape) + 0.5
    outliers, ramp = noise.copy(), 2.0 ** np.linspace(-top, top, shape[1])
    outliers[[3, 14], [5, 70]] = -(2.0**top), 1e9
    return {
        "outliers": outliers,
        "every magnitude": noise * ramp,
        "sparse": noise * (random.random(shape) < 0.005),
        "zeros": 0 * noise,
    }


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 2e-7), (np.float64, 2e-11)])
@pytest.mark.parametrize("name", hard_images(np.float32))
def test_a_sum_depends_on_its_own_window_alone(transforms, name, dtype, limit):
    image = hard_images(dtype)[name].astype(dtype)
    weights = random.random((7, 8)) ** 20 * (random.random((7, 8)) < 0.7)
    expected, bound = by_windows(image, weights)
    result = ndimage.correlate(image, weights)
    assert (abs(result - expected) <= limit * bound).all()
    assert image.min() < 0 or result.min() >= 0
    assert transforms


def test_an_empty_background_costs_one_more_transform(transforms):
    image = np.zeros((20, 20), np.float32)
    image[3, 4] = 0.3
    assert np.count_nonzero(ndimage.correlate(image, random.random((3, 3)) + 1)) == 9
    assert len(transforms) == 2


def test_infinities_and_nans_reach_only_what_weighs_them(transforms):
    image, weights = random.normal(size=(40, 50)), random.integers(-1, 2, (5, 6)) * 0.3
    image[[2, 4, 20, 22, 39], [3, 5, 20, 21, 49]] = np.inf, -np.inf, np.inf, np.inf, np.nan
    expected = by_windows(image, weights)[0].astype(float)
    assert all(test(expected).any() for test in (np.isnan, np.isposinf, np.isneginf))
    np.testing.assert_allclose(ndimage.correlate(image, weights), expected, atol=1e-13)
    assert transforms


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.uint16])
def test_flat_regions_stay_flat(transforms, dtype):
    image = np.full((60, 60), 254.9).astype(dtype)
    image[:, :10] = 100 * random.random((60, 10))
    blur, slope = random.random((9, 9)), random.normal(size=(9, 9))
    blurred = ndimage.correlate(image, blur / blur.sum())
    assert (blurred[:, 14:] == image[0, -1]).all()
    assert blurred.max() == image.max()
    assert not ndimage.correlate(image, slope - slope.mean(), np.float32)[:, 14:].any()
    assert transforms


def test_an_offset_costs_no_digits(transforms):
    image, weights = (3000 + random.random((50, 50))).astype(np.float32), random.normal(size=(9, 9))
    weights -= weights.mean()
    expected = by_windows(image, weights)[0]
    error = np.linalg.norm(ndimage.correlate(image, weights) - expected)
    assert error < 1e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(np.uint8, 255), (np.int32, 10**6), (np.int64, 2**43), (float, 2**43)]
)
def test_integers_are_exact(transforms, dtype, largest):
    image, weights = random.integers(0, largest, (40, 40)), random.integers(-20, 20, (6, 7))
    expected = by_windows(image, weights)[0].astype(np.int64).astype(dtype)
    np.testing.assert_array_equal(ndimage.correlate(image.astype(dtype), weights), expected)
    assert transforms


def test_integers_are_exact_where_large_products_cancel(transforms):
    line, weights = random.integers(2**40, 2**40 + 999, 200), random.integers(-(2**20), 2**20, 9)
    weights[0] -= weights.sum()
    expected = np.correlate(line, weights)
    np.testing.assert_array_equal(ndimage.correlate1d(line, weights)[4:-4], expected)
    assert transforms


def test_integers_are_exact_beside_a_fractional_border(transforms):
    image, weights = random.integers(10**6, 10**6 + 9, (20, 20)), random.integers(-3, 4, (5, 5))
    weights[0, 0] -= weights.sum()
    options = {"mode": "constant", "cval": 0.5}
    expected = scipy.ndimage.correlate(image, weights, **options)
    np.testing.assert_array_equal(ndimage.correlate(image, weights, **options), expected)
    assert transforms


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_halves_round_to_even(transforms, dtype):
    image, weights = random.integers(0, 256, (30, 30)), np.full((2, 2), 0.25)
    result = ndimage.correlate(image.astype(dtype), weights, np.uint8, rounding="nearest")
    np.testing.assert_array_equal(result, by_windows(image, weights)[0].round())
    assert transforms


@pytest.mark.parametrize(
    ("value", "rounding", "level"),
    [(np.float32(2.5), "nearest", 2), (np.nextafter(256, 0), "truncate", 255)],
)
def test_flat_floats_become_one_level(transforms, value, rounding, level):
    image, blur = np.pad(np.full((30, 30), value), (3, 0)), random.random((7, 7))
    result = ndimage.correlate(image, blur / blur.sum(), np.uint8, rounding=rounding)
    assert (result[6:, 6:] == level).all()
    assert transforms


def test_a_box_of_integers_is_exact(transforms):
    line = random.integers(0, 2**16, 500).astype(np.uint16)
    expected = by_windows(line, np.ones(13))[0] // 13
    np.testing.assert_array_equal(ndimage.uniform_filter1d(line, 13), expected)
    assert transforms


@pytest.mark.parametrize("weight", [math.nan, math.inf, 1e200])
def test_odd_weights_are_summed_directly(transforms, weight):
    image, weights = np.full((9, 9), 1e-70), np.full((3, 3), float(weight))
    result = ndimage.correlate(image, weights)
    assert transforms == []
    assert np.isfinite(result).all() == math.isfinite(weight)


@pytest.mark.parametrize("scale", [0, 1e-100, 1e13, 1e100])
def test_weights_of_any_scale(transforms, scale):
    image = random.random((20, 40)) * np.repeat([1e150, 1e-150], 20)
    weights = scale * random.random((3, 4))
    expected = scipy.ndimage.correlate(image, weights / (scale or 1)) * scale
    np.testing.assert_allclose(ndimage.correlate(image, weights), expected, rtol=1e-11)
    assert transforms


def test_integers_under_huge_weights_are_summed_directly(transforms):
    line, weights = random.integers(0, 4, 30), random.integers(2**47, 2**48, 3)
    result = ndimage.correlate1d(line, weights)
    np.testing.assert_array_equal(result[1:-1], np.correlate(line, weights))
    assert transforms == []


@pytest.mark.parametrize("border", [Border.REFLECT, Border.WRAP])
def test_a_corner_copies_no_more_than_its_tile(border):
    sizes = []

    class Gathers(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and 0 not in result.stride():
                sizes.append(result.numel())
            return result

    volume, axis = torch.zeros(()).expand(3 * [2000]), Axis(2000, 2000, 5, padding=2, border=border)
    tiles = spectral.Tiling.of((), 3 * [axis], volume.device)
    with Gathers():
        tile = tiles.read(volume, next(tiles.places()), 0, torch.float64)
    assert max(sizes) == tile.numel()


@pytest.mark.slow
def test_a_first_call_does_not_import_sympy():
    call = "faltung.ndimage.correlate(numpy.ones((400, 400)), numpy.ones((63, 63)))"
    code = f"import sys, numpy, faltung.ndimage; {call}; sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_output_from_inference_mode(transforms):
    image, weights = torch.rand(9, 9), torch.rand(3, 3)
    with torch.inference_mode():
        output = torch.empty(9, 9)
    expected = ndimage.correlate(image, weights)
    assert not expected.is_inference()
    assert torch.equal(ndimage.correlate(image, weights, output), expected)
    assert transforms


def test_a_gaussian_in_float64_stays_symmetric(transforms):
    line = random.random(300)
    assert (ndimage.gaussian_filter(line[::-1], 5)[::-1] == ndimage.gaussian_filter(line, 5)).all()


def test_the_choice_follows_the_cost(monkeypatch):
    made, make = [], spectral.Guarded
    monkeypatch.setattr(spectral, "Guarded", lambda w, *a: made.append(len(w)) or make(w, *a))
    image = torch.rand(400, 400, dtype=torch.float64, requires_grad=True)
    for taps in (7, 63):
        weights = torch.rand(taps, taps, dtype=torch.float64)
        result = ndimage.convolve(image, weights)
    (gradient,) = torch.autograd.grad(result[200, 200], image)
    assert made == [63, 63]
    torch.testing.assert_close(gradient[169:232, 169:232], weights.flip(0, 1))
    assert gradient.count_nonzero() == 63**2
