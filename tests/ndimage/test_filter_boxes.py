"""Long boxes run by sums within blocks, and dense blurs that are products run axis by axis."""

import functools

import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from faltung import ndimage
from faltung.ndimage import planner, select
from faltung.ndimage.algorithms import box

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
random = np.random.default_rng(0)


@pytest.fixture
def passes(monkeypatch):
    """The kind of each factor that is planned."""
    found, plan = [], select.plan

    def noted(factor, source, target, *others):
        kind = "dense" if len(factor.spans) > 1 and not factor.is_separable else "lines"
        is_box = box.supports(factor, source.layout, target.layout, others[-1])
        found.append("blocks" if is_box else kind)
        return plan(factor, source, target, *others)

    monkeypatch.setattr(select, "plan", noted)
    monkeypatch.setattr(planner, "_build_for_numbers", planner._build_for_numbers.__wrapped__)
    return found


def windows(image, size, mode="symmetric"):
    padded = np.pad(image, (size // 2, (size - 1) // 2), mode)
    return np.lib.stride_tricks.sliding_window_view(padded, [size] * image.ndim)


def means(image, size):
    with np.errstate(invalid="ignore"):
        return windows(image.astype(np.longdouble), size).mean((-2, -1))


@settings(max_examples=150)
@given(st.data())
def test_any_shape_border_and_origin(data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 8, 17, 41]), min_size=1, max_size=4))
    axis = data.draw(st.integers(0, len(shape) - 1))
    size = data.draw(st.sampled_from([20, 21, 33, 100]))
    origin = data.draw(st.integers(-(size // 2), (size - 1) // 2))
    options = {"mode": data.draw(st.sampled_from(MODES)), "cval": 2.5, "origin": origin}
    image = random.normal(size=shape).copy(data.draw(st.sampled_from("CF")))
    expected = scipy.ndimage.uniform_filter1d(image, size, axis, **options)
    result = ndimage.uniform_filter1d(image, size, axis, **options)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((2300, 37), 31), ((19, 2300), 50), ((50, 1100, 3), 25), ((9001,), 3000), ((2100, 2100), 21)],
)
def test_many_tasks_and_slabs(shape, size, passes):
    image, axes = random.random(shape, np.float32), range(min(len(shape), 2))
    expected = scipy.ndimage.uniform_filter(image.astype(float), size, axes=axes)
    np.testing.assert_allclose(ndimage.uniform_filter(image, size, axes=axes), expected, rtol=2e-7)
    assert set(passes) == {"blocks"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_mean_depends_on_its_own_window(dtype):
    image, largest = random.random((120, 130)).astype(dtype), np.finfo(dtype).max
    image[:45, :45], image[75:, :45] = 0, 0.1
    image[0, 100], image[20, 125], image[30, 110], image[60, 70] = np.nan, np.inf, -np.inf, 1e30
    image[90:, 90:], image[100, 100] = largest, -largest
    result = ndimage.uniform_filter(image, 21)
    np.testing.assert_allclose(result, means(image, 21), rtol=8 * np.finfo(dtype).eps)
    assert not result[:35, :35].any()
    assert (result[85:, :35] == dtype(0.1)).all()


def test_a_pivot_may_be_any_value():
    for value in (np.nan, np.inf, 5e307):
        for place in range(60):
            line = np.where(np.arange(60) == place, value, 0.3)
            result, expected = ndimage.correlate1d(line, [1] * 20), windows(line, 20).sum(-1)
            np.testing.assert_allclose(result, expected, rtol=1e-15)
            assert (result[expected < 7] == 20 * 0.3).all()


def test_a_sum_does_not_overflow_before_its_result():
    line = np.zeros(100)
    line[28:31] = 5e307
    expected = windows(line, 20).sum(-1)
    np.testing.assert_allclose(ndimage.correlate1d(line, np.ones(20)), expected, rtol=1e-14)


def test_whole_weights_give_whole_sums():
    mask = (random.random((40, 40)) > 0.5).astype(np.float32)
    assert np.array_equal(ndimage.correlate(mask, np.ones((15, 15))), windows(mask, 15).sum((2, 3)))
    for dtype in (np.float32, np.float64):
        line = mask.ravel().astype(dtype)
        assert np.array_equal(ndimage.correlate1d(line, [3] * 21), 3 * windows(line, 21).sum(-1))
    assert ndimage.correlate1d(np.eye(100, dtype=int)[39], [10**15 + 1] * 22).max() == 10**15 + 1


def test_integers_are_exact(passes):
    line = random.integers(-(2**31), 2**31, 500).astype(np.int32)
    sums = windows(line.astype(np.int64), 40).sum(-1)
    assert np.array_equal(ndimage.correlate1d(line, [3] * 40, output=np.int64), 3 * sums)
    assert np.array_equal(ndimage.uniform_filter1d(line, 40), np.trunc(sums / 40))
    assert np.array_equal(
        ndimage.uniform_filter1d(line, 40, rounding="nearest"), np.rint(sums / 40)
    )
    assert passes == ["blocks"] * 3


def test_flat_levels_stay_what_they_are():
    levels = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 17, 19)).copy()
    assert np.array_equal(ndimage.uniform_filter(levels, 49, axes=(1, 2)), levels)


def test_the_gradient_of_a_box():
    image = torch.rand(30, 18, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ndimage.uniform_filter(x, 20), image, fast_mode=True)


def bell(*shape):
    lines = [np.exp(-(np.linspace(-3, 2, taps) ** 2)) for taps in shape]
    weights = functools.reduce(np.multiply.outer, lines)
    return (weights / weights.sum()).astype(np.float32)


@pytest.mark.parametrize(
    "weights",
    [bell(9, 12), 3 * bell(11, 9), bell(50, 45), bell(5, 4, 6), np.ones((21, 24)) / 504],
    ids=lambda weights: str(weights.shape),
)
@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_a_product_runs_axis_by_axis(weights, mode, passes):
    image = random.random([40] * weights.ndim, np.float32)
    options = {"mode": mode, "cval": 2.5, "origin": 1}
    expected = scipy.ndimage.convolve(image.astype(float), weights.astype(float), **options)
    np.testing.assert_allclose(ndimage.convolve(image, weights, **options), expected, rtol=2e-6)
    assert set(passes) == {"blocks" if weights.min() == weights.max() else "lines"}
    flat = np.full_like(image, 3000.1)
    assert np.array_equal(ndimage.convolve(flat, weights / weights.sum(dtype=float)), flat)


@pytest.mark.parametrize("change", [0, -1, 1.001])
def test_what_is_nearly_a_product_is_summed_as_it_is(change, passes):
    weights, impulse = bell(9, 9), np.zeros((9, 9), np.float32)
    weights[5, 5] *= change
    impulse[4, 4] = 1
    np.testing.assert_allclose(ndimage.convolve(impulse, weights), weights, rtol=0, atol=1e-7)
    assert passes == ["dense"]
