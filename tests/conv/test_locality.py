"""An output depends on its own window alone, in every algorithm and on every kind of data."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import BANDED, GEMM, LOCAL, TILES, dense, three_by_three

import faltung
from faltung.conv import reference
from faltung.conv.algorithms import winograd
from faltung.conv.problem import Pass
from faltung.runtime import cache
from faltung.verify import data, locality

LARGEST = torch.finfo(torch.float32).max
WINOGRAD = {"algorithm": "winograd"}


def unchanged(tensor, axes):
    return tensor


def check_windows(layer, device, algorithm, of_maps=unchanged, of_weight=unchanged):
    """The input and the output's gradient are of one kind of data, and the weight of another."""
    geometry, axes = layer.geometry, range(2, 2 + len(layer.size))
    input, weight, *_ = layer.tensors(device)
    plain = layer.random(geometry.output_shape, device, layer.layout)
    input, gradient = of_maps(input, axes), of_maps(plain.clone(), axes)
    of_weight(weight, range(weight.dim())[-len(axes) :])
    leaves = (input.requires_grad_(), weight.requires_grad_())
    output = layer.function()(*leaves, **layer.options, algorithm=algorithm)
    passes = {
        Pass.FPROP: (output, input, weight),
        Pass.DGRAD: (
            *torch.autograd.grad(output, input, gradient, True),
            gradient,
            weight,
        ),
    }
    if algorithm != "winograd":
        passes[Pass.WGRAD] = (*torch.autograd.grad(output, weight, plain), input, plain)
    for pass_, (result, *operands) in passes.items():
        expected = reference.compute(pass_, geometry, *operands)
        scale = locality.of_convolution(pass_, geometry, *operands)
        epsilon = locality.epsilon(layer.dtype, cache.allows_tf32(layer.dtype))
        assert locality.excess(result, expected, scale, epsilon) <= 1, pass_
        if all((operand >= 0).all() for operand in operands):
            assert not (result < 0).any(), pass_


def test_the_bound_is_that_of_each_window():
    layer = Layer((6,), 3, padding=1, batch=1, groups=1, inputs=2, border="circular")
    input = torch.tensor([[[1.0, 0, 0, 0, 0, 0], [0, 0, -4, 0, 0, 0]]])
    weight, gradient = torch.full((1, 2, 3), -0.5), input[:, 1:]
    scales = [
        locality.of_convolution(pass_, layer.geometry, *operands)[0].tolist()
        for pass_, operands in zip(
            Pass, ((input, weight), (gradient, weight), (input, gradient)), strict=True
        )
    ]
    assert scales == [[[3, 12, 12, 12, 0, 3]], [[0, 6, 6, 6, 0, 0]] * 2, [[4] * 3, [16] * 3]]

    expected, scale = torch.tensor([1.0, 0, math.inf]).double(), torch.tensor([1.0, 0, math.inf])
    for result, excess in (
        ([1.5, 0, math.inf], 2),
        ([1, 1e-30, math.inf], math.inf),
        ([1, 0, math.nan], math.inf),
    ):
        assert locality.excess(torch.tensor(result), expected, scale, 0.25) == pytest.approx(excess)


OVERHANGING = {
    "valid": Layer((11, 21), 3, groups=2),
    "strided, last": Layer((12, 13), 4, 2, groups=20, layout="last"),
    "dilated line": Layer((45,), 5, dilation=3, groups=2),
}


@pytest.mark.parametrize("name", OVERHANGING)
def test_tiles_that_overhang_spread_no_nan_to_other_taps(backend, name):
    check_windows(OVERHANGING[name], backend.device, "depthwise", data.non_finite)


@pytest.mark.parametrize("name", ["7x7 last", "5x5 strided first", "3x3x3 last"])
def test_register_tiles_keep_nan_in_its_windows(gpu_kernels, name):
    check_windows(TILES[name], gpu_kernels.device, "depthwise", data.non_finite)


@pytest.mark.parametrize("name", ["7x7", "13x13, odd", "even and dilated", "multiplier", "5x5x5"])
def test_banded_products_keep_nan_in_its_windows(gpu_kernels, name):
    layer = dataclasses.replace(BANDED[name], padding=1, batch=1)
    layer.size = tuple(size + 7 * (size > 4) for size in layer.size)
    check_windows(layer, gpu_kernels.device, "depthwise", data.non_finite)
    check_windows(BANDED[name], gpu_kernels.device, "depthwise", data.non_finite)


MERGED = {
    "merged groups": GEMM["merged groups"],
    "merged odd groups": GEMM["merged odd groups"],
    "phases side by side": dense((10, 8), 4, 2, 4, groups=4, stride=2, padding=1),
    "split sums": dense((20, 3), (19, 3), 8, 8, groups=4, batch=1),
    "padded channels": dense((10, 11), (3, 5), 3, 33, padding=1, groups=2, dtype=torch.float32),
    "six bfloat16 products": dense((5, 5), 2, 8, 40, dtype=torch.float32),
    "local": LOCAL["circular"],
}


@pytest.mark.parametrize("name", MERGED)
@pytest.mark.slow
def test_the_implicit_gemm_keeps_nan_and_infinity_in_their_windows(gpu_kernels, name):
    check_windows(MERGED[name], gpu_kernels.device, "implicit_gemm", data.non_finite)


def with_no_data(tensor, axes):
    tensor[0, 0, *[2] * len(axes)] = -LARGEST
    return tensor


@pytest.mark.parametrize("name", ["padded channels", "six bfloat16 products"])
def test_the_largest_float_survives_split_products(gpu_kernels, name):
    input, weight, *_ = (layer := MERGED[name]).tensors(gpu_kernels.device)
    input, weight = with_no_data(input, (2, 3)), weight / 10
    output = faltung.conv2d(input, weight, **layer.options, algorithm="implicit_gemm")
    expected = reference.compute(Pass.FPROP, layer.geometry, input, weight)
    assert reference.error(output, expected) < 2e-6
    gradient = (torch.randn_like(output) / 10).contiguous(memory_format=torch.channels_last)
    options = {**layer.options, "algorithm": "implicit_gemm"}
    result = faltung.conv2d_weight(input, weight.shape, gradient, **options)
    expected = reference.compute(Pass.WGRAD, layer.geometry, input, gradient)
    assert reference.error(result, expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "groups", "taps", "reached"),
    [((8, 96, 56, 56), 96, 7, 49), ((64, 128, 56, 56), 32, 3, 36)],
)
def test_one_nan_reaches_only_its_windows_in_large_layers(shape, groups, taps, reached):
    input = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(shape[1], shape[1] // groups, taps, taps).to(input)
    input[3, 50, 20, 30] = math.nan
    call = (input, weight, None, 1, taps // 2, 1, groups)
    assert faltung.explain(faltung.conv2d, *call)["forward"].algorithm != "torch"
    assert faltung.conv2d(*call).isnan().sum() == reached


# ---- Winograd ------------------------------------------------------------------------------------


def step(tensor, axes):
    """An edge that is too low for a fixed ratio of 16 to catch."""
    tensor.sign_().mul_(1 + torch.rand_like(tensor) / 100)[..., 6:] *= 15
    return tensor


def same_in_each_channel(tensor, axes):
    return tensor.copy_(tensor[:, :1].sign() * (1 + torch.rand_like(tensor[:, :1]) / 100))


def one_large_tap(weight, axes):
    weight[:, 1, 0, 0] *= 1e6
    return weight


MAPS = (*data.OF_INPUTS, step, with_no_data, same_in_each_channel)
WEIGHTS = (unchanged, *data.OF_WEIGHTS, one_large_tap, same_in_each_channel)


def test_winograd_on_any_data(device):
    channels, sides = st.sampled_from([2, 16, 40, 130]), st.tuples(*[st.integers(0, 3)] * 2)

    @settings(max_examples=150)
    @given(
        st.builds(
            three_by_three,
            st.tuples(*[st.integers(5, 18)] * 2),
            channels,
            st.just(40),
            padding=st.tuples(sides, sides),
            layout=st.just("last"),
        ),
        st.sampled_from(MAPS),
        st.sampled_from(WEIGHTS),
    )
    def check(layer, of_maps, of_weight):
        torch.manual_seed(0)
        check_windows(layer, device, "winograd", of_maps, of_weight)

    check()


@pytest.fixture(params=["fused", "staged"])
def technique(request, monkeypatch):
    monkeypatch.setattr(winograd.cuda, "is_fused", lambda *_: request.param == "fused")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.slow
def test_gpu_winograd_on_each_kind_of_data(gpu_kernels, technique, layout):
    border = "zeros" if layout == "first" else "reflect"
    layer = three_by_three((9, 10), 36, 34, batch=1, layout=layout, border=border)
    for kinds in (
        (data.non_finite, unchanged),
        (data.sparse, data.positive),
        (data.wide, data.masked),
        (step, one_large_tap),
        (same_in_each_channel, same_in_each_channel),
    ):
        check_windows(layer, gpu_kernels.device, "winograd", *kinds)


def test_a_window_of_zeros_gives_exactly_the_bias(backend):
    input, weight, bias, _ = three_by_three((16, 16), 32, 8, bias=True).tensors(backend.device)
    input[..., 3:10, 5:14] = 0
    output = faltung.conv2d(input, weight, bias, padding=3, **WINOGRAD)
    assert (output[..., 6:11, 8:15] == bias.view(-1, 1, 1)).all()
    assert (output[..., 0, :] == bias.view(-1, 1)).all()


def test_a_masked_filter_gives_zero_where_its_taps_meet_only_zeros(backend):
    """Every pixel has a value in some channel, so only the size of the sums can tell."""
    input, weight, *_ = three_by_three((12, 12), 32, 8).tensors(backend.device)
    weight[:, 1:], weight[:, :, 2] = 0, 0
    input[:, 0] *= torch.rand_like(input[:, 0]) < 0.2
    output = faltung.conv2d(input, weight, padding=1, **WINOGRAD)
    assert torch.equal(output == 0, F.conv2d(input.double(), weight.double(), padding=1) == 0)


@pytest.mark.parametrize("signs", ["both", "one"])
def test_ordinary_tiles_are_not_summed_directly(backend, signs):
    """On whole numbers a direct sum is exact, and Winograd's transforms are not."""
    layer = three_by_three((14, 13), 48, 32, batch=1)
    input, weight = (each.mul(30).round() for each in layer.tensors(backend.device)[:2])
    weight += weight == 0
    if signs == "one":
        input, weight = input.abs(), weight.abs()

    def exact_tiles():
        output = faltung.conv2d(input, weight, padding=1, **WINOGRAD)
        is_wrong = output != F.conv2d(input.double(), weight.double(), padding=1)
        return (F.max_pool2d(is_wrong.any(1).float(), 4, ceil_mode=True)[0] == 0).nonzero().tolist()

    assert exact_tiles() == []
    input[..., 5:7, 9:11] = input[..., 4:6, 8:10] = 0
    assert exact_tiles() == [[1, 2]]


@pytest.mark.parametrize("kind", ["alternating", "jittered", "period 3", "tiny"])
def test_winograd_on_filters_that_nearly_repeat(backend, kind):
    """Every channel shows one image with a bright edge, so the rounding errors all add up."""
    channels, signs = 256, torch.tensor([1.0, -1.0]).repeat(128)[:, None, None]
    image = torch.randn(1, 1, 12, 12).sign() * torch.where(torch.arange(12) > 6, 20.0, 1.0)
    input, weight = (
        image.repeat(1, channels, 1, 1),
        torch.randn(4, 1, 3, 3).repeat(1, channels, 1, 1),
    )
    if kind == "alternating":
        input, weight = input * signs, weight * signs
    elif kind == "jittered":
        weight = weight * (1 + 1e-6 * torch.randn_like(weight))
    elif kind == "period 3":
        weight = torch.randn(4, 3, 3, 3).repeat(1, 86, 1, 1)[:, :channels]
    else:
        weight = 1e-34 * torch.randn_like(weight)
        weight[:, 0, 0, 0] = 1e-28
    result = faltung.conv2d(
        input.to(backend.device), weight.to(backend.device), algorithm="winograd"
    )
    error = (result.cpu() - F.conv2d(input.double(), weight.double())).abs()
    largest = F.max_pool2d(image.abs().double(), 3, 1)
    assert (error <= 1e-5 * weight.double().abs().sum((1, 2, 3))[:, None, None] * largest).all()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("taps", [(31, 31), (63, 63), (1, 1901)])
def test_long_depthwise_sums_of_equal_terms(backend, layout, taps):
    layer = Layer((taps[0] + 3, taps[1] + 3), taps, batch=1, groups=8, layout=layout)
    input, weight = (tensor.fill_(0.7) for tensor in layer.tensors(backend.device)[:2])
    result = faltung.conv2d(input, weight, groups=8, algorithm="depthwise")
    expected = math.prod(taps) * input.double().max() ** 2
    assert ((result - expected).abs() <= 2e-6 * expected).all()
