"""Large filters of images run by our own transforms, which leave hard tiles to the guards."""

import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from faltung import ndimage, spectral
from faltung.ndimage import planner
from faltung.ndimage.algorithms.fused_fft import cpu as fused_fft

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
random = np.random.default_rng(0)


@pytest.fixture
def tiles(monkeypatch):
    """Our transforms for every filter, in small tiles. It lists plans and guarded tiles."""
    found, plan, guard = [], fused_fft.plan, spectral.Guarded.__call__
    monkeypatch.setattr(spectral, "FEWEST_TAPS", 2)
    monkeypatch.setattr(fused_fft, "nanoseconds", lambda *_: -1)
    monkeypatch.setattr(fused_fft, "_RATES", {16: 1, 32: 1})
    monkeypatch.setattr(planner, "_build_for_numbers", planner._build_for_numbers.__wrapped__)
    monkeypatch.setattr(fused_fft, "plan", lambda *a: found.append("fused") or plan(*a))
    monkeypatch.setattr(spectral.Guarded, "__call__", lambda *a: found.append("guard") or guard(*a))
    return found


def check(image, weights, **options):
    result = ndimage.correlate(image, weights, **options)
    expected = scipy.ndimage.correlate(image.astype(float), weights, **options)
    np.testing.assert_allclose(result, expected, rtol=2e-7)
    return result


@settings(max_examples=60)
@given(st.data())
def test_any_shape_border_and_origin(tiles, data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))
    shape = [data.draw(st.sampled_from([3, 17, 70])) for _ in range(2)]
    taps = [data.draw(st.integers(2, 8)) for _ in range(2)]
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in taps]
    image = random.normal(size=(*batch, *(n + 2 for n in shape))).astype(np.float32)
    image = image[..., 1:-1, 2:] if data.draw(st.booleans()) and len(batch) < 3 else image
    image = image.swapaxes(-1, -2) if data.draw(st.booleans()) else image
    tiles.clear()
    options = {"mode": data.draw(st.sampled_from(MODES)), "cval": 2.5, "origin": origin}
    check(image, random.normal(size=taps), axes=(len(batch), len(batch) + 1), **options)
    assert tiles[0] == "fused"


@pytest.mark.parametrize("shape", [(40, 1), (1, 40), (1, 1)], ids=str)
def test_an_axis_of_one_element(shape, tiles):
    check(random.random(shape, np.float32), random.random((3, 6)), mode="wrap")
    assert tiles == ["fused"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -3.4e38, 1e12])
def test_an_outlier_reaches_only_its_own_windows(value, tiles):
    image = random.random((2, 90, 100), np.float32)
    image[0, 40, 50] = image[1, -1, -1] = value
    check(image, random.random((5, 7)) / 35, axes=(1, 2))
    assert tiles[0] == "fused"
    assert 2 <= tiles.count("guard") <= 24


def test_an_empty_background_stays_empty(tiles):
    image = np.zeros((100, 100), np.float32)
    image[10:20, 10:30] = random.random((10, 20))
    check(image, random.random((6, 6)))
    assert 1 <= tiles.count("guard") <= 8


def test_flat_ground_has_no_slope_and_needs_no_guards(tiles):
    image, weights = np.full((50, 60), 3000.1, np.float32), random.random((6, 7))
    assert np.array_equal(ndimage.correlate(image, weights / weights.sum()), image)
    assert not ndimage.correlate(image, weights - weights[::-1]).any()
    assert tiles == ["fused"] * 2


@pytest.mark.parametrize(("source", "target"), [(torch.uint8, torch.float32), (torch.half,) * 2])
def test_other_types(source, target, tiles):
    image, weights = (200 * torch.rand(40, 45)).to(source), random.random((4, 5))
    expected = torch.from_numpy(scipy.ndimage.correlate(image.double().numpy(), weights))
    torch.testing.assert_close(ndimage.correlate(image, weights, target), expected.to(target))
    assert tiles == ["fused"]


def test_it_is_chosen_for_a_large_filter_and_threads_change_no_bit(monkeypatch):
    image, weights = random.random((300, 700), np.float32), random.random((44, 50))
    plans, plan, threads = [], fused_fft.plan, torch.get_num_threads()
    monkeypatch.setattr(fused_fft, "plan", lambda *a: plans.append(a) or plan(*a))
    result = check(image, weights)
    torch.set_num_threads(1)
    try:
        assert np.array_equal(ndimage.correlate(image, weights), result)
    finally:
        torch.set_num_threads(threads)
    assert len(plans) == 2
