"""Large filters on a GPU: our own transforms, the guards behind them, and boxes."""

import numpy as np
import pytest
import scipy.ndimage
import torch

from faltung import ndimage, spectral
from faltung.ndimage import select
from faltung.ndimage.algorithms import box, fft
from faltung.ndimage.algorithms.fused_fft import cuda as fused
from faltung.runtime import devices
from faltung.spectral import cuda
from faltung.spectral.cuda import tiles

random = np.random.default_rng(0)


@pytest.fixture
def routes(gpu_kernels, monkeypatch):
    """Short transforms for every filter. It lists what each call takes besides."""
    found, repair, guard = [], cuda.repair, fft.Correlation.attempt
    monkeypatch.setattr(spectral, "FEWEST_TAPS", 2)
    monkeypatch.setattr(spectral, "direct_nanoseconds", lambda *_: 1e9)
    monkeypatch.setattr(spectral, "guarded_nanoseconds", lambda *_: 1e8)
    monkeypatch.setattr(fused, "_REPAIRED_PRODUCT", 1e8 / 100 / 30)  # 100 sums of 30 taps
    monkeypatch.setattr(tiles, "LENGTHS", (16,))
    monkeypatch.setattr(tiles, "choose", tiles.choose.__wrapped__)
    monkeypatch.setattr(cuda, "repair", lambda *a, **k: found.append("repair") or repair(*a, **k))
    monkeypatch.setattr(fft.Correlation, "attempt", lambda *a: found.append("guards") or guard(*a))
    plan = select.direct.plan
    monkeypatch.setattr(select.direct, "plan", lambda *a: found.append("direct") or plan(*a))
    return found


@pytest.fixture
def correlate(gpu_kernels):
    def run(image, weights, output=None, function=ndimage.correlate, **options):
        tensor = torch.from_numpy(image).to(gpu_kernels.device)
        return function(tensor, weights, output=output, **options).cpu().numpy()

    return run


def check(correlate, image, weights, **options):
    expected = scipy.ndimage.correlate(image.astype(float), np.asarray(weights), **options)
    np.testing.assert_allclose(correlate(image, weights, **options), expected, 2e-7, 1e-30)


def noise(*shape):
    return random.normal(size=shape).astype(np.float32)


CASES = {
    "image": (noise(33, 41), (5, 6), {"origin": (-2, 1)}),
    "transposed": (noise(41, 20).T, (7, 3), {}),
    "constant": (noise(2, 20, 30), (4, 4), {"axes": (1, 2), "mode": "constant", "cval": 2.5}),
    "colour": (noise(2, 19, 23, 3), (3, 8), {"axes": (1, 2)}),
    "down only": (noise(40, 37), (9,), {"axes": (0,)}),
    "volume": (noise(9, 20, 11), (3, 6, 2), {}),
    "lines": (noise(3, 1500), (200,), {"axes": (1,), "origin": 70}),
    "many channels": (noise(9, 12, 20), (3, 4), {"axes": (0, 1)}),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes(correlate, routes, name):
    image, taps, options = CASES[name]
    check(correlate, image, random.normal(size=taps), **options)
    assert routes == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mirror", "nearest", "wrap"])
def test_borders(correlate, routes, mode):
    check(correlate, noise(9, 20, 11), random.normal(size=(3, 6, 2)), mode=mode)
    assert routes == []


def test_weights_on_the_gpu(gpu_kernels, correlate, routes):
    image, weights = noise(20, 30), noise(6, 4)
    given = torch.from_numpy(weights).to(gpu_kernels.device).requires_grad_()
    with torch.no_grad():
        result = correlate(image, given.T, function=ndimage.convolve)
    np.testing.assert_allclose(result, scipy.ndimage.convolve(image.astype(float), weights.T), 2e-7)
    assert routes == []


def test_an_empty_background_and_flat_ground_need_nothing_more(correlate, routes):
    image, weights = np.zeros((40, 40), np.float32), random.random((5, 6))
    image[5:12, 5:12], image[20:, 20:] = 0.01 + noise(7, 7) ** 2, 3000.1
    result = correlate(image, weights / weights.sum())
    assert not result[15:, :15].any()
    assert result.min() == 0
    assert (result[23:, 23:] == image[-1, -1]).all()
    assert routes == []


@pytest.mark.parametrize("hot", [1e4, 1e5, 1e6, 1e7])
def test_flat_ground_stays_flat_beside_a_hot_pixel(correlate, routes, hot):
    image, weights = np.full((20, 20), 0.1, np.float32), random.random((5, 6))
    image[0, 0] = hot
    assert (correlate(image, weights / weights.sum())[3:] == image[1, 1]).all()


def test_a_few_faint_windows_are_summed_directly(correlate, routes):
    image = noise(30, 30)
    image[10:16, 10:18] *= 1e-20
    check(correlate, image, random.random((5, 6)) * np.tri(5, 6, 3))
    assert routes == ["repair"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -3.4e38])
def test_an_outlier_reaches_only_its_own_windows(correlate, routes, value):
    image = noise(30, 30)
    image[14, 15] = value
    check(correlate, image, random.random((5, 6)) / 30)
    assert routes == ["guards"]


def test_float64_goes_to_the_guards(correlate, routes):
    image, weights = random.normal(size=(20, 30)), random.normal(size=(5, 6))
    expected = scipy.ndimage.correlate(image, weights)
    np.testing.assert_allclose(correlate(image, weights), expected, atol=1e-13)
    assert routes == ["guards"]


def test_integers_are_exact(correlate, routes):
    image, weights = random.integers(0, 256, (30, 30), np.uint8), random.integers(-20, 20, (5, 6))
    expected = scipy.ndimage.correlate(image.astype(int), weights).astype(np.uint8)
    assert np.array_equal(correlate(image, weights), expected)
    blur = random.random((5, 6))
    assert (correlate(np.full_like(image, 255), blur / blur.sum()) == 255).all()
    assert routes == []


def test_a_mean_of_integers_is_divided_between_passes(correlate, routes, monkeypatch):
    monkeypatch.setattr(spectral, "FEWEST_TAPS", 20)
    monkeypatch.setattr(select.direct.cuda, "fuses", lambda *_: False)
    image, size = random.integers(0, 256, (30, 30), np.uint8), (20, 3)
    image[:, 15:] = 255
    options = {"function": ndimage.uniform_filter, "rounding": "nearest"}
    expected = scipy.ndimage.uniform_filter(image.astype(float), size)
    np.testing.assert_allclose(correlate(image, size, **options), expected, atol=0.5001)
    assert (correlate(image, size, function=ndimage.uniform_filter)[:, 25:] == 255).all()


def test_a_captured_call_does_not_wait(correlate, routes, monkeypatch):
    monkeypatch.setattr(devices, "is_capturing", lambda _: True)
    image, weights = random.random((20, 30), np.float32), random.random((3, 3))
    np.testing.assert_allclose(
        correlate(image, weights), scipy.ndimage.correlate(image, weights), 1e-6
    )
    assert routes == ["direct"]


@pytest.mark.gpu
def test_a_cuda_graph():
    image, weights = torch.rand(2, 1024, 1024, device="cuda"), torch.rand(45, 45).cuda()
    expected, graph = ndimage.correlate(image, weights, axes=(1, 2)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ndimage.correlate(image, weights, axes=(1, 2))
    graph.replay()
    torch.testing.assert_close(result, expected, rtol=2e-6, atol=0)


@pytest.fixture
def boxes(monkeypatch):
    found, launch = [], box.cuda.launch
    monkeypatch.setattr(box.cuda, "launch", lambda *a: found.append("box") or launch(*a))
    return found


@pytest.mark.parametrize(
    ("shape", "axis", "size", "mode"),
    [
        ((700, 21), 0, 60, "reflect"),
        ((2, 30, 17), 1, 75, "wrap"),
        ((2, 9000), 1, 101, "constant"),
        ((2, 300, 3), 1, 49, "mirror"),
        pytest.param((1000, 20), 0, 501, "nearest", marks=pytest.mark.slow),
    ],
)
def test_boxes(correlate, boxes, shape, axis, size, mode):
    image, options = noise(*shape) + 9, {"axis": axis, "mode": mode, "cval": 2.5, "origin": 3}
    result = correlate(image, size, function=ndimage.uniform_filter1d, **options)
    expected = scipy.ndimage.uniform_filter1d(image.astype(float), size, **options)
    np.testing.assert_allclose(result, expected, 1e-7)
    assert boxes == ["box"]


def test_each_mean_of_a_box_depends_on_its_own_window(correlate, boxes):
    line = np.repeat(np.float32([0, 0.1, 3e38, 0.3]), 200)
    line[[100, 700]] = np.nan, np.inf
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(line, 25, "symmetric"), 51)
    result = correlate(line, 51, function=ndimage.uniform_filter1d)
    assert np.array_equal(result, windows.mean(-1, float).astype(np.float32), equal_nan=True)
    assert boxes == ["box"]


def test_a_box_of_integers_is_exact(correlate, boxes):
    line = random.integers(0, 256, 600, np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(line, 25, "symmetric"), 51)
    result = correlate(line, 51, function=ndimage.uniform_filter1d)
    assert np.array_equal(result, windows.sum(-1) // 51)
    assert boxes == ["box"]


def test_a_box_beside_a_border_past_float32(correlate, boxes):
    line, options = np.ones(600, np.float32), {"mode": "constant", "cval": 1e39}
    result = correlate(line, 51, function=ndimage.uniform_filter1d, **options)
    np.testing.assert_allclose(result[20:27], [*(1e39 / 51 * np.arange(5, 0, -1)), 1, 1], 1e-6)
    assert boxes == ["box"]
