"""Gaussians and their like on small arrays, whose kernel takes weights of any length."""

import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from faltung import ndimage
from faltung.ndimage import patches
from faltung.ndimage.algorithms import direct, mirrored
from faltung.runtime.cpu import compiler

random = np.random.default_rng(0)
MODES = ("reflect", "mirror", "nearest", "wrap", "constant")


@pytest.fixture(autouse=True)
def _no_direct_sums(monkeypatch):
    monkeypatch.setattr(direct, "plan", None)


@settings(max_examples=100)
@given(st.data())
def test_any_shape_order_and_border(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 7, 21]), min_size=1, max_size=3))
    image = random.normal(size=shape).transpose(data.draw(st.permutations(range(len(shape)))))
    image = image[:: data.draw(st.integers(1, 2))]
    choices = {
        "sigma": st.floats(0.4, 9),
        "order": st.integers(0, 1),
        "mode": st.sampled_from(MODES),
    }
    options = {name: [data.draw(each) for _ in shape] for name, each in choices.items()}
    result, expected = (
        m.gaussian_filter(image, cval=2, **options) for m in (ndimage, scipy.ndimage)
    )
    np.testing.assert_allclose(result, expected, atol=1e-14)


@settings(max_examples=60)
@given(st.data())
def test_the_short_way_of_a_blur_gives_the_same_bits(data):
    shape = data.draw(st.lists(st.sampled_from([1, 7, 12]), min_size=1, max_size=3))
    image = (200 * random.random(shape)).astype(data.draw(st.sampled_from("fdBh")))
    image = torch.from_numpy(image) if data.draw(st.booleans()) else image
    axes = tuple(data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, 3))])
    sigmas = [data.draw(st.floats(0.01, 9)) for _ in axes]
    sigma, mode = data.draw(st.sampled_from([sigmas, sigmas[0]])), data.draw(st.sampled_from(MODES))
    result = patches.gaussian(image, sigma, 3, mode, 2.5, axes, "nearest")
    options = {"mode": mode, "cval": 2.5, "truncate": 3, "axes": axes, "rounding": "nearest"}
    expected = ndimage.gaussian_filter(image, sigma, output=image.dtype, **options)
    assert (type(result), result.dtype) == (type(image), image.dtype)
    assert np.array_equal(result, expected)


def test_a_lone_row_may_have_any_stride():
    records = np.ones(1, [("row", "f4", 5), ("flag", "u1")])
    for image in (records["row"], np.ones((1, 5), "f4")[::-1]):
        assert np.array_equal(ndimage.gaussian_filter(image, 1), image)


def test_new_sigmas_plan_and_compile_nothing(monkeypatch):
    patch = random.random((24, 24, 24), np.float32)
    ndimage.gaussian_filter(patch, 1)
    monkeypatch.setattr(compiler.Program, "launch", None)
    for sigma in np.linspace(0.5, 30, 12):
        expected = scipy.ndimage.gaussian_filter(patch, sigma)
        np.testing.assert_allclose(ndimage.gaussian_filter(patch, sigma), expected, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_a_flat_image_stays_flat_and_has_no_slope(dtype):
    largest = (np.iinfo if dtype is np.uint8 else np.finfo)(dtype).max
    for level in (largest, 77.7):
        image = np.full((30, 40), level).astype(dtype)
        assert (ndimage.gaussian_filter(image, 2.3) == image).all()
        assert not ndimage.gaussian_filter(image, 2.3, order=(1, 0)).any()


def test_differences_do_not_overflow():
    image = np.finfo(float).max * np.array([1.0, -1, 1, 1, -1, -1, 1])
    expected = 4 * scipy.ndimage.gaussian_filter(image / 4, 1)
    np.testing.assert_allclose(ndimage.gaussian_filter(image, 1), expected, rtol=1e-14)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_mirrored_image_gives_the_mirrored_result(order):
    image = 1000 + random.normal(size=(40, 33))
    result, of_mirrored = (
        ndimage.gaussian_filter(x, 1.7, order) for x in (image, image[::-1, ::-1])
    )
    assert (of_mirrored[::-1, ::-1] == result).all()


def test_a_nan_reaches_only_what_weighs_it():
    image = random.random((9, 9))
    image[4, 4] = np.nan
    reached = np.argwhere(np.isnan(ndimage.sobel(image, 0))).tolist()
    assert reached == [[row, col] for row in (3, 5) for col in (3, 4, 5)]


def test_integers_are_exact():
    image = random.integers(-(2**20), 2**20, (20, 30), np.int32)
    np.testing.assert_array_equal(ndimage.sobel(image), scipy.ndimage.sobel(image))


@pytest.mark.parametrize("weights", [[1, 2, 3], [1, 1], [0, 1, 0], [np.nan] * 3, [1e30] * 3])
def test_other_weights_are_left_to_direct_sums(monkeypatch, weights):
    monkeypatch.setattr(mirrored, "build", None)
    monkeypatch.setattr(direct, "plan", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ndimage.correlate1d(np.ones(5), weights)
