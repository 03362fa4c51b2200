"""Offsets, flat ground, the ends of the range, and what lies under a weight of zero."""

import numpy as np
import pytest
import scipy.ndimage
import torch
from filters import as_float64, assert_close, define
from hypothesis import given, settings
from hypothesis import strategies as st

from faltung import ndimage
from faltung.runtime import devices, memory

pytestmark = pytest.mark.usefixtures("direct_sums_at_any_size")
RANDOM = np.random.default_rng(0)
LARGEST = float(np.finfo("f4").max)


def normalised(weights):
    return weights / weights.sum()


def disk(radius):
    rows, cols = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    return normalised(1.0 * (rows**2 + cols**2 <= radius**2))


def without_mean(weights):
    return weights - weights.mean()


def by_address(image, weights, **options):
    """A CPU tensor goes the way of weights on a GPU if it requires a gradient."""
    weights = torch.tensor(weights, device=image.device, requires_grad=True)
    with torch.no_grad():
        return ndimage.correlate(image, weights, **options)


def by_value(image, weights, **options):
    return ndimage.correlate(image, weights, **options)


def differentiably(image, weights, **options):
    return ndimage.correlate(image.clone().requires_grad_(), weights, **options).detach()


def in_plain_torch(image, weights, **options):
    return torch.vmap(lambda one: ndimage.correlate(one, weights, **options))(image[None])[0]


ROUTES = [by_value, by_address, differentiably, in_plain_torch]
# Between them, these have pivots for groups of every size and for single outputs.
BLURS = {
    "2x2": normalised(np.ones((2, 2))),
    "3x3": normalised(RANDOM.random((3, 3)) + 0.1),
    "ring": normalised(np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])),
    "7x7": normalised(RANDOM.random((7, 7)) + 0.1),
    "disk": disk(7),
    "wider than a window": normalised(np.ones((2, 45))),
}


def terrain(shape=(60, 72)):
    *_, rows, cols = np.indices(shape)
    return (3000 + 0.01 * cols + 2 * np.sin(rows / 30)).astype("f4")


SLOPES = {
    "laplace": ("laplace", {}),
    "sobel down": ("sobel", {"axis": 0}),
    "prewitt across": ("prewitt", {"axis": -1}),
    "wide derivative": ("gaussian_filter1d", {"sigma": 8, "order": 1}),
    "derivative down": ("gaussian_filter", {"sigma": 1, "order": (1, 0)}),
    "dense": ("correlate", {"weights": without_mean(RANDOM.random((7, 7)))}),
}


@pytest.mark.parametrize("name", SLOPES)
def test_an_offset_costs_no_more_digits_than_in_scipy(name, backend):
    (function, options), image = SLOPES[name], terrain()
    exact = getattr(scipy.ndimage, function)(image.astype("f8"), **options)
    theirs = getattr(scipy.ndimage, function)(image, **options)
    ours = getattr(ndimage, function)(torch.tensor(image, device=backend.device), **options)
    errors = [np.linalg.norm(as_float64(each) - exact) for each in (ours, theirs)]
    assert errors[0] <= 2e-6 * np.linalg.norm(exact) + 2 * errors[1]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_offset_of_each_line_costs_the_slope_along_it_no_digits(dtype, axis, backend):
    offsets = 1e4 * RANDOM.standard_normal((40, 40)).take([0], axis)
    image = (offsets + 0.01 * RANDOM.standard_normal((40, 40))).astype(dtype)
    slope = ndimage.sobel(torch.tensor(image, device=backend.device), axis)
    assert_close(slope, scipy.ndimage.sobel(image.astype("f8"), axis))
    stripes = torch.tensor(offsets.repeat(40, axis).astype(dtype), device=backend.device)
    assert not ndimage.prewitt(stripes, axis).any()


@pytest.mark.parametrize("dtype", ["f4", "u2"])
def test_an_offset_of_each_line_costs_scharrs_weights_no_digits(dtype):
    image = (RANDOM.uniform(99, 60_000, (40, 1)) + RANDOM.normal(0, 2, (40, 40))).astype(dtype)
    weights = np.outer([3, 10, 3], [-1, 0, 1]) / 30
    assert_close(ndimage.correlate(image, weights, "f4"), define(image, weights))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("sigma", [0.4, 1.5])
def test_a_derivative_is_taken_before_the_blurs(axis, sigma):
    """Rounding a blurred image of counts near 40,000 would cost its slope three digits."""
    counts = RANDOM.normal(40_000, 2, (20, 24, 32)).astype("u2")
    order = [int(axis == each) for each in range(3)]
    exact = scipy.ndimage.gaussian_filter(counts.astype("f8"), sigma, order)
    assert_close(ndimage.gaussian_filter(counts, sigma, order, output="f4"), exact)


@pytest.mark.parametrize("name", BLURS)
@pytest.mark.parametrize("route", ROUTES[:2])
def test_plateaus_stay_flat_and_a_blur_stays_in_range(name, route, backend):
    check_plateaus(lambda image: route(image, BLURS[name]), BLURS[name].shape, backend.device)


@pytest.mark.parametrize("route", ROUTES[2:])
def test_plateaus_stay_flat_in_torchs_operators(route, device):
    check_plateaus(lambda image: route(image, BLURS["7x7"]), (7, 7), device)


@pytest.mark.parametrize("sigma", [0.5, 1, 2, 5])
def test_plateaus_stay_flat_under_a_gaussian(sigma, backend):
    size = 2 * int(4 * sigma + 0.5) + 1
    check_plateaus(
        lambda image: ndimage.gaussian_filter(image, sigma), (size, size), backend.device
    )


def test_plateaus_stay_flat_under_a_box(backend):
    check_plateaus(lambda image: ndimage.uniform_filter(image, 5), (5, 5), backend.device)


def check_plateaus(blur, window, device):
    levels = np.array(
        [[1, 0.1, 1 - 2**-22, 1], [0, 0.7, LARGEST, -LARGEST], [1e-45, 1, 3, 0]], "f4"
    )
    image = levels.repeat(49, 0).repeat(51, 1)
    image[20, 20], image[120, 70] = 0.99999, 0.5
    result = blur(torch.tensor(image, device=device)).cpu().numpy()
    lowest = scipy.ndimage.minimum_filter(image, window)
    highest = scipy.ndimage.maximum_filter(image, window)
    is_usual = (lowest == highest) | (highest > 1e-30)  # Halving a subnormal can round it.
    assert ((lowest <= result) & (result <= highest))[is_usual].all()
    assert (lowest == highest).sum() > 500


@settings(max_examples=40)
@given(
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["f2", "f4", "f8"]),
    st.sampled_from([0.5, 2]),
)
def test_a_flat_image_stays_flat_and_has_no_slope(level, dtype, sigma):
    kind = np.finfo(dtype)
    flat = np.full((20, 40), np.clip(level, float(kind.min), float(kind.max)), dtype)
    assert np.array_equal(ndimage.gaussian_filter(flat, sigma), flat)
    assert not ndimage.gaussian_filter(flat, sigma, order=(1, 0)).any()
    assert not ndimage.gaussian_gradient_magnitude(flat, sigma).any()
    assert not ndimage.laplace(flat).any()


@pytest.mark.parametrize("name", ["ring", "disk"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_zero_weight_reads_nothing(name, route, backend):
    weights, image = BLURS[name], torch.rand(50, 52, device=backend.device)
    clean = route(image, weights)
    hole = np.zeros(image.shape)
    hole[25, 26] = 1
    is_read = torch.tensor(define(hole, weights) != 0)
    for value in (torch.nan, -torch.inf, -LARGEST, 0):
        image[25, 26] = value
        result = route(image, weights)
        assert torch.equal(result[~is_read], clean[~is_read])
        assert (result[is_read] != clean[is_read]).all()


def test_a_zero_weight_reads_nothing_on_the_way_to_an_integer(backend):
    image = torch.full((9, 40), 8.0, device=backend.device)
    image[4, 4] = torch.nan
    assert ndimage.correlate(image, BLURS["ring"], torch.uint8)[4, 4] == 8
    assert ndimage.sobel(image, 1, torch.int16)[3:6, 4].tolist() == [0, 0, 0]


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_zero_weight_reads_no_cval_beside_integers(route, backend):
    image = torch.ones(9, 40, dtype=torch.uint8, device=backend.device)
    result = route(image, [[0.0, 1, 1]], output=torch.float32, mode="constant", cval=torch.nan)
    assert (result[:, :-1] == 2).all()
    assert result[:, -1].isnan().all()


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    ("weight", "level", "dtype"), [(2e37, 1e-10, "f4"), (1e-50, 1e30, "f4"), (1e307, 1e-300, "f8")]
)
def test_weights_may_lie_beyond_the_range_of_the_sums(weight, level, dtype, route, backend):
    image, weights = (level * RANDOM.random((20, 40))).astype(dtype), np.full((3, 3), weight)
    result = route(torch.tensor(image, device=backend.device), weights)
    assert_close(result, define(image, weights))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("weights", [BLURS["3x3"], BLURS["7x7"], np.ones((1, 3))])
def test_an_infinite_weight_gives_infinity(weights, route, backend):
    image = torch.randn(20, 40, device=backend.device)
    for value in (np.inf, -1e300):
        extreme = weights.copy()
        extreme[0, 1] = value
        expected = np.sign(define(image, extreme)) * np.inf
        np.testing.assert_array_equal(as_float64(route(image, extreme)), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("weight", [1e19, 1e36, 1e60, 1e300])
def test_a_huge_weight_over_zeros_adds_nothing(weight, route, backend):
    image, weights = torch.rand(20, 40, device=backend.device), np.full((3, 3), 1e-6)
    image[:, ::2], weights[0, 1] = 0, weight
    assert_close(route(image, weights)[:, ::2], define(image, weights)[:, ::2])


@pytest.mark.parametrize(
    ("shape", "taps", "mode"),
    [((21, 37, 3), (2, 5, 1), "constant"), ((5, 9, 33), (3, 2, 3), "wrap")],
)
def test_extreme_weights_on_channels_and_volumes(shape, taps, mode, gpu_kernels):
    image, weights = (1e-30 * RANDOM.random(shape)).astype("f4"), 1e50 * RANDOM.random(taps)
    options = {"mode": mode, "cval": 1e-30, "origin": (0, -1, 0)}
    result = by_address(torch.tensor(image, device=gpu_kernels.device), weights, **options)
    assert_close(result, scipy.ndimage.correlate(image.astype("f8"), weights, **options))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("weight", "level"), [(1e60, 1.0), (4.0, LARGEST)])
def test_slices_of_four_axes_may_overflow_and_cancel(weight, level, route, backend):
    image = torch.full((3, 3, 4, 20), level, device=backend.device)
    weights = np.multiply.outer([weight, -weight], np.ones((2, 2, 2)))
    weights[:, 0, 0, 0] *= 2
    assert (route(image, weights) == 0).all()


@pytest.mark.parametrize("route", ROUTES[:2])
def test_tiny_weights_on_the_way_to_an_integer(route, backend):
    levels = torch.randint(256, (9, 40), device=backend.device)
    result = route(levels.double() * 2.0**1000, np.array([[0, 2.0**-1000, 0]]), output=torch.uint8)
    assert torch.equal(result, levels.byte())


@pytest.mark.parametrize("name", ["3x3", "7x7"])
@pytest.mark.parametrize("route", ROUTES)
def test_an_infinity_stays_one(name, route, backend):
    image = torch.rand(50, 52, device=backend.device)
    image[10:20, 10:20], image[40, 40] = torch.inf, -torch.inf
    result, expected = as_float64(route(image, BLURS[name])), define(image, BLURS[name])
    np.testing.assert_allclose(result, expected, rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize(("pixel", "weight"), [(np.inf, 1), (1, np.inf), (1, 1e60)])
def test_an_infinity_stays_one_under_complex_weights(pixel, weight, dtype):
    image = (RANDOM.random((9, 20)) + (1j if dtype == "c8" else 0)).astype(dtype)
    weights = RANDOM.random((3, 3)) + 1j
    image.real[4, 4], weights.imag[0, 1] = pixel, weight
    result, expected = ndimage.correlate(image, weights), scipy.ndimage.correlate(image, weights)
    np.testing.assert_allclose(result.view("f4"), expected.view("f4"), atol=1e-5, equal_nan=False)


def test_an_infinite_real_part_leaves_the_imaginary_part_of_a_sum_alone():
    image = RANDOM.random((9, 20)) + 1j * RANDOM.random((9, 20))
    image.real[4, 4], options = np.inf, {"sigma": 0.7, "mode": "constant", "cval": 1}
    result = ndimage.gaussian_laplace(image, **options)
    assert_close(result.imag, scipy.ndimage.gaussian_laplace(image.imag, 0.7, mode="constant"))


@pytest.mark.parametrize("sigma", [0.5, 1, 2])
def test_a_star_costs_the_sky_around_it_no_digits(sigma, backend):
    sky = torch.rand(64, 64, device=backend.device) + 1
    sky[10::19, 10::21] = 1e12
    expected = scipy.ndimage.gaussian_filter(as_float64(sky), sigma)
    np.testing.assert_allclose(as_float64(ndimage.gaussian_filter(sky, sigma)), expected, rtol=1e-5)


@pytest.mark.parametrize("spacing", [1, 2], ids=["shared pivots", "single pivots"])
def test_pivots_cost_noise_without_an_offset_no_digits(spacing):
    noise, weights = torch.randn(90, 90), np.zeros((45, 45))
    weights[::spacing, ::spacing] = 1
    assert_close(ndimage.correlate(noise, normalised(weights)), define(noise, normalised(weights)))


@pytest.mark.parametrize("size", [31, 101])
def test_pivots_cost_a_spot_no_digits(size, backend):
    """A row has a spot at each place within a group of outputs."""
    image = torch.zeros(8, 128, device=backend.device)
    for row in range(8):
        image[row, 60 + row : 62 + row] = 1
    expected = scipy.ndimage.uniform_filter1d(as_float64(image), size)
    result = as_float64(ndimage.uniform_filter1d(image, size))
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-16)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_pivots_cost_a_line_no_digits(route, backend):
    across, weights = np.zeros((52, 52), "f4"), normalised(np.ones((11, 11)))
    across[6::13] = 1
    for image in (across, across.T.copy(), np.eye(52, dtype="f4")):
        result = route(torch.tensor(image, device=backend.device), weights)
        assert_close(result, define(image, weights))


def test_a_blur_that_leaves_little_of_its_input_keeps_its_digits(backend):
    noise = np.random.default_rng(0).standard_normal((70, 90)).astype("f4")
    result = ndimage.gaussian_filter(torch.tensor(noise, device=backend.device), 100)
    assert_close(result, scipy.ndimage.gaussian_filter(noise.astype("f8"), 100))


def test_what_scratch_held_changes_no_bit(monkeypatch):
    image, results, real_allocator = torch.rand(300, 37), [], memory.allocator
    held = torch.zeros(())

    def allocator(*layout):
        return lambda: real_allocator(*layout)().fill_(held)

    monkeypatch.setattr(memory, "allocator", allocator)
    for value in (0, 1e35):
        held.fill_(value)
        results.append(ndimage.gaussian_filter1d(image, 20, axis=0))
    assert torch.equal(*results)


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mirrored_image_gives_the_mirrored_result_in_float64(order, axis):
    """Peak finders break ties by the last bit."""
    image, orders = RANDOM.random((30, 41)), [order * (axis == each) for each in range(2)]
    result = ndimage.gaussian_filter(image, 1.5, orders)
    of_mirrored = ndimage.gaussian_filter(np.flip(image, axis), 1.5, orders)
    assert np.array_equal(np.flip(of_mirrored, axis), (-1) ** order * result)


def test_a_device_without_float64_has_the_cpu_filter_for_it(monkeypatch):
    """The meta device stands in for Apple's, and shows any operator that is given a double."""
    image, seen = torch.rand(9, 9), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.cpu and arguments[0].is_meta:
                return image
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                seen.append((result.device.type, result.dtype))
            return result

    monkeypatch.setattr(devices, "_WITHOUT_FLOAT64", ("meta",))
    with Watching():
        result = ndimage.gaussian_filter(image.to("meta"), 300, radius=1100)
    assert (result.device.type, result.dtype) == ("meta", torch.float32)
    assert ("cpu", torch.float64) in seen
    assert ("meta", torch.float64) not in seen
