"""Long depthwise filters by Fourier transforms, in all three passes."""

import dataclasses

import emulator
import pytest
import torch
from helpers import Layer, check_passes
from test_locality import check_windows

import faltung
from faltung.runtime.cuda import nvrtc
from faltung.spectral.cuda import planner, tiles
from faltung.verify import data

LINE = Layer((700,), 300, padding=((299, 0),), groups=2, batch=3)
IMAGE = Layer((21, 25), (6, 7), padding=3, groups=2, batch=1)
VOLUME = Layer((9, 17, 10), (3, 5, 4), padding=1, groups=1, batch=1)
LAYERS = {
    "causal": LINE,
    "as long as its input": Layer((500,), 500, padding=499, groups=2, layout="last", bias=True),
    "padding past the filter": Layer((5,), 2, padding=2100, groups=1, layout="sliced"),
    "image": dataclasses.replace(IMAGE, residual="first", activation="relu"),
    "one column": Layer((40, 1), (5, 1), groups=3, layout="batch last"),
    "volume": VOLUME,
}


@pytest.fixture
def short_transforms(monkeypatch):
    """All layers share a few kernels, and have several tiles."""
    monkeypatch.setattr(tiles, "LENGTHS", (16,))
    monkeypatch.setattr(tiles, "choose", tiles.choose.__wrapped__)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(backend, short_transforms, name):
    check_passes(LAYERS[name], backend.device, "fft")


@pytest.mark.parametrize(
    ("border", "dtype"),
    [
        ("reflect", torch.bfloat16),
        pytest.param("circular", torch.float16, marks=pytest.mark.slow),
        pytest.param("replicate", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_borders_and_types(backend, short_transforms, border, dtype):
    dtype = dtype if dtype in backend.dtypes else torch.float32
    check_passes(dataclasses.replace(IMAGE, border=border, dtype=dtype), backend.device, "fft")


@pytest.mark.parametrize("kind", data.OF_INPUTS)
def test_an_output_depends_on_its_own_window(backend, short_transforms, kind):
    for layer in (Layer((90,), 9, padding=8, groups=2), IMAGE):
        check_windows(layer, backend.device, "fft", kind, data.positive)


def test_a_transposed_layer_may_crop_more_than_its_filter(backend, short_transforms):
    input, weight = torch.randn(2, 1, 20, 1).expand(2, 3, 20, 20), torch.randn(3, 1, 3, 6)
    given, options = (x.to(backend.device) for x in (input, weight)), {"padding": 7, "groups": 3}
    result = faltung.conv_transpose2d(*given, algorithm="fft", **options).cpu()
    torch.testing.assert_close(result, torch.conv_transpose2d(input, weight, **options))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
def test_an_extreme_weight_reaches_only_its_own_channel(backend, short_transforms, value):
    input, weight = torch.rand(2, 3, 9, 9) / 4, torch.rand(3, 1, 3, 3)
    weight[1, 0, 1, :2] = value
    given = (each.to(backend.device) for each in (input, weight))
    result = faltung.conv2d(*given, groups=3, algorithm="fft").cpu()
    torch.testing.assert_close(result, torch.conv2d(input, weight, groups=3), equal_nan=True)


@pytest.mark.parametrize("weight", [0.5, torch.inf])
def test_zeros_beside_faint_values(gpu_kernels, short_transforms, weight):
    def padded(tensor, axes):
        tensor[..., 100:] = 0
        tensor[..., 50] = tensor[0, 0, ..., 600] = 1e-20
        return tensor

    def with_weight(tensor, axes):
        tensor[1, ..., 3] = weight

    for size, taps in (((900,), (9,)), ((2, 700), (2, 9))):
        layer = Layer(size, taps, padding=tuple(n - 1 for n in taps), groups=2, batch=1)
        check_windows(layer, gpu_kernels.device, "fft", padded, with_weight)


@pytest.mark.parametrize("layer", [LINE, LAYERS["one column"], VOLUME])
def test_sums_that_are_all_rejected(gpu_kernels, short_transforms, monkeypatch, layer):
    monkeypatch.setattr(planner, "RANGE", 2)
    check_passes(layer, gpu_kernels.device, "fft")


def test_scratch_is_bounded(gpu_kernels, short_transforms, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_POINTS", 5 * 16**2)
    check_passes(dataclasses.replace(IMAGE, groups=3), gpu_kernels.device, "fft")
    input, weight = torch.randn(3, 2, 30, 30), torch.randn(2, 1, 5, 5)
    given = (each.to(gpu_kernels.device) for each in (input, weight))
    result = faltung.conv2d(*given, groups=2, algorithm="fft").cpu()
    torch.testing.assert_close(result, torch.conv2d(input, weight, groups=2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"stride": 2, "groups": 2}, "no stride"), ({"groups": 1}, "not 2 and 2")],
)
def test_it_says_what_it_does_not_take(options, reason):
    weight = torch.ones(2, 2 // options["groups"], 5)
    with pytest.raises(faltung.ArgumentError, match=reason):
        faltung.conv1d(torch.ones(1, 2, 9), weight, algorithm="fft", **options)


def sizes():
    """Each length, along a strided and a contiguous axis."""
    for length in tiles.LENGTHS:
        marks = pytest.mark.slow if length != 160 else ()
        yield pytest.param((length, length), marks=marks, id=str(length))
    for size in ((80, 48, 96), (256 * 64,), (80 * 512,)):
        yield pytest.param(size, marks=pytest.mark.slow, id=str(size))


@pytest.mark.parametrize("size", list(sizes()))
def test_the_error_of_a_transform_is_within_its_bound(gpu_kernels, size, monkeypatch):
    """The filter takes a constant to zero. Unless the error is too large, rounding removes it."""
    monkeypatch.setattr(planner, "ERROR", planner.ERROR / 4)
    lengths = size if len(size) > 1 else (size[0] // 64 if size[0] < 2**15 else size[0] // 512,)
    monkeypatch.setattr(tiles, "choose", lambda axes, *_: one_tile(axes, lengths, size))
    taps = [7] * len(size)
    weight = torch.randint(-999, 1000, (1, 1, *taps)).float()
    weight.view(-1)[0] -= weight.sum()
    input = torch.full((2, 1, *size), 2.0**24 - 1)
    input[0, ..., : size[-1] // 2] = torch.randint(2**23, 2**24, (size[-1] // 2,)).float()
    convolve = getattr(faltung, f"conv{len(size)}d")
    result = convolve(input.to(gpu_kernels.device), weight.to(gpu_kernels.device), algorithm="fft")
    expected = getattr(torch, f"conv{len(size)}d")(input.double(), weight.double())
    assert not expected[1].any()
    assert torch.equal(result.cpu(), expected.float())


def one_tile(axes, lengths, size):
    cuts = (
        tiles.Cut(n, (whole // n) * (len(size) == 1), axis.length, axis.taps, axis.length)
        for axis, n, whole in zip(axes, lengths, size, strict=True)
    )
    return tiles.Tiling(tuple(cuts), 2)


@pytest.mark.skipif(nvrtc.version() is None, reason="needs NVRTC")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile(architecture):
    with emulator.recording() as programs:
        faltung.conv3d(*VOLUME.tensors("cpu")[:2], algorithm="fft")
    assert len(programs) == 6
    for program in programs:
        assert nvrtc.machine_code(program, architecture).startswith(b"\x7fELF")
