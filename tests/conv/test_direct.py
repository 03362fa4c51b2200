"""Direct convolution from patches in shared memory: its layers, its tiles, and what it fuses."""

import dataclasses
import functools
import itertools
from unittest import mock

import emulator
import pytest
import torch
from helpers import Layer, assert_close, check_passes, lay_out, run_fused
from test_locality import check_windows
from torch import bfloat16, float16, float32

import faltung
from faltung.bench import dense
from faltung.conv import planner, reference, select
from faltung.conv.algorithms import direct
from faltung.conv.algorithms.direct import cuda
from faltung.conv.algorithms.direct.correlation import correlations
from faltung.conv.problem import Pass, Problem
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Epilogue, Prologue, Slope, Statistics
from faltung.runtime import cache, machines
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Call, Launch
from faltung.verify import data


def narrow(size, taps, inputs, outputs, **options):
    options = {"dtype": bfloat16, "layout": "last", "padding": 1, **options}
    return Layer(size, taps, groups=1, inputs=inputs, outputs=outputs, **options)


def cases(names, *quick):
    """Each on a GPU, and in the emulator, where all but the `quick` ones count as slow."""
    return pytest.mark.parametrize(
        ("gpu_kernels", "name"),
        [
            pytest.param(kernels, name, marks=marks)
            for name in names
            for kernels, marks in (
                ("emulated", () if name in quick else pytest.mark.slow),
                ("cuda", pytest.mark.gpu),
            )
        ],
        indirect=["gpu_kernels"],
    )


@pytest.fixture(autouse=True)
def _on_hopper_with_tf32(request):
    is_real = request.node.get_closest_marker("gpu")
    if is_real and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        yield


_CAUSAL = ((2, 0), (1, 1), (1, 1))
_FUSED = {"bias": True, "activation": "silu"}
LAYERS = {
    "3x3x3": narrow((4, 9, 10), 3, 16, 16, residual="last", **_FUSED),
    "causal, in slices and groups": narrow((4, 9, 10), 3, 96, 80, padding=_CAUSAL, batch=1),
    "1x3x3": narrow((3, 6, 70), (1, 3, 3), 8, 24, padding=(0, 1, 1), dtype=float16),
    "3x1x1": narrow((6, 7, 11), (3, 1, 1), 32, 16, padding=(1, 0, 0)),
    "1x1x1": narrow((3, 7, 11), 1, 40, 136, padding=0, **_FUSED),
    "one plane": narrow((1, 9, 9), 3, 8, 8),
    "5x5": narrow((11, 67), 5, 16, 24, padding=2, dtype=float16, residual="position"),
    "7x7 of three channels": narrow((12, 30), 7, 3, 32, padding=3),
    "ragged channels": narrow((6, 21), 3, 21, 13, residual="first"),
    "128 channels": narrow((5, 40), 3, 128, 128, batch=1),
    "TF32": narrow((3, 9, 10), 3, 12, 20, dtype=float32, **_FUSED),
    "TF32, first": narrow((9, 20), 3, 32, 32, dtype=float32, layout="first"),
    "11 dilated taps": narrow((900,), 11, 32, 32, dilation=5, padding=25, residual="last"),
    "7 dilated taps, first": narrow(
        (600,), 7, 16, 16, dilation=3, padding=9, layout="first", **_FUSED
    ),
    "even dilation": narrow((500,), 7, 8, 8, dilation=2, padding=((12, 0),)),
    "odd length, first": narrow((301,), 3, 16, 8, layout="first", residual="first"),
    "volume, first": narrow((4, 10, 20), 3, 16, 16, layout="first", residual="last"),
    "dilated volume": narrow((7, 9, 12), 3, 8, 8, dilation=2, padding=2),
    "valid": narrow((5, 11, 12), 3, 8, 16, padding=0),
    "padding past the filter": narrow((2, 3, 4), 3, 8, 8, padding=((5, 4), (0, 6), (3, 3))),
    "reflect": narrow((4, 9, 10), 3, 8, 8, border="reflect"),
    "replicate": narrow((5, 66), 3, 8, 8, border="replicate", padding=4, layout="first"),
    "circular": narrow((300,), 5, 16, 8, border="circular", padding=((3, 1),)),
    "strided": narrow((9, 20), 3, 8, 16, stride=2, **_FUSED),
    "strided volume": narrow((6, 9, 8), 3, 16, 32, stride=2),
    "strided and reflected": narrow((40,), 4, 8, 8, stride=2, border="reflect", layout="first"),
    "stride is the filter": narrow((6, 8), 2, 16, 8, stride=2, padding=0),
    # Its dgrad goes to Triton, whose interpreter has no products in bfloat16.
    "stride past the filter": narrow((9, 31), 2, 8, 8, stride=3, padding=0, dtype=float16),
    "sliced": narrow((6, 10), 3, 8, 8, layout="sliced", bias=True, residual="sliced"),
    "odd offset": narrow((6, 10), 3, 16, 16, layout="offset last", residual="offset first"),
    "one pixel": narrow((1, 1), 3, 8, 8, batch=5),
    "one column": narrow((70, 1), (3, 1), 8, 8, padding=(1, 0), layout="first"),
    "one channel": narrow((4, 9, 10), 3, 1, 1),
}


@cases(LAYERS, "3x3x3", "7 dilated taps, first")
def test_layers(gpu_kernels, name):
    check_passes(LAYERS[name], gpu_kernels.device, "direct")


@cases(["3x3x3", "11 dilated taps", "5x5", "TF32, first"])
def test_each_gpu_tile(gpu_kernels, name, monkeypatch):
    """A few of the candidates, spread over their list, whatever their estimates."""
    for fifth in range(5):

        def tilings(problem, gpu, fifth=fifth):
            found = (list(cuda.candidates(each, gpu)) for each in correlations(problem))
            return [each[(2 * fifth + 1) * len(each) // 10] for each in found]

        monkeypatch.setattr(cuda, "tilings", tilings)
        cache.clear()
        check_passes(LAYERS[name], gpu_kernels.device, "direct")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "layer",
    [
        narrow((37, 45, 50), 3, 32, 32),
        narrow((300, 410), 3, 48, 32, batch=3),
        narrow((200_002,), 7, 32, 32, dilation=3, padding=9),
        narrow((3, 4), 3, 8, 8, batch=65_537),
        narrow((600_000, 3), 3, 8, 8, batch=1),
    ],
    ids=["volume", "images", "sequences", "batch", "rows"],
)
def test_shares_of_many_tiles(layer, layout):
    check_passes(dataclasses.replace(layer, layout=layout), "cuda", "direct")


def test_a_halo_that_leaves_wgrad_fewer_slots_than_producers(gpu_kernels):
    size = 700 if gpu_kernels.name == "emulated" else 200_000
    layer = narrow((size,), 3, 8, 16, dilation=1024, padding=1024, batch=1, dtype=float32)
    it = Fused(layer, gpu_kernels.device)
    problem = Problem.of(Pass.WGRAD, layer.geometry, Operand.at(it.x), Operand.at(it.y))
    (tiling,) = cuda.tilings(problem, machines.describe(it.x.device))
    assert (tiling.slots, tiling.tile.consumers) == (2, 1)
    it.check(Pass.WGRAD, it.x, it.y, Prologue())


@pytest.mark.gpu
def test_a_long_sum_does_not_shrink():
    """Tensor cores cut their sums off, which shows where all terms have one sign."""
    x, dy = (lay_out(torch.rand(1, 8, 2**26, device="cuda"), "last") for _ in range(2))
    result = faltung.conv1d_weight(x, (8, 8, 1), dy, algorithm="direct")
    assert_close(result[..., 0], dy[0].double() @ x[0].double().T, Pass.WGRAD)


WINDOWS = [
    "3x3x3",
    "valid",
    "11 dilated taps",
    "even dilation",
    "TF32, first",
    "strided",
    "reflect",
]


@cases(WINDOWS, "even dilation")
def test_nan_and_infinity_stay_in_their_windows(gpu_kernels, name):
    """In wgrad too, where only some taps read the input's first and last corner."""

    def with_corners(tensor, axes):
        tensor[0, 0, *[0] * len(axes)], tensor[-1, -1, *[-1] * len(axes)] = torch.inf, torch.nan
        return tensor

    for of_maps in (with_corners, data.non_finite):
        check_windows(LAYERS[name], gpu_kernels.device, "direct", of_maps)


# ---- The fused layer -----------------------------------------------------------------------------

FUSED = {
    "volume": narrow((4, 9, 10), 3, 16, 16, batch=3),
    "in slices": narrow((3, 9, 9), 3, 96, 72, dtype=float16),
    "ragged": narrow((9, 70), 3, 20, 13, dtype=float16),
    "first": narrow((9, 36), 3, 16, 24, layout="first", dtype=float16),
    "TF32": narrow((9, 20), 3, 16, 16, dtype=float32),
    "sequence": narrow((700,), 7, 32, 32, dilation=3, padding=9, dtype=float16),
    "strided": narrow((5, 9, 10), 3, 16, 32, stride=2, dtype=float16),
    "reflect": narrow((9, 20), 3, 16, 16, border="reflect", dtype=float16),
}
SILU, LEAKY = Activation("silu"), Activation("leaky_relu", 0.2)


class Fused:
    """Random operands for a layer, and the check of a pass against the stages' own definition."""

    def __init__(self, layer, device):
        self.layer, self.device, geometry = layer, device, layer.geometry
        self.x, self.w = layer.tensors(device)[:2]
        self.w /= (self.w[0].numel()) ** 0.5
        self.y = layer.random(geometry.output_shape, device, layer.layout)

    def like(self, map):
        return self.layer.random(map.shape, self.device, self.layer.layout)

    def by_channel(self, map):
        return torch.randn(*map.shape[:2], *[1] * (map.dim() - 2), device=self.device)

    def by_pixel(self, map):
        return torch.randn(len(map), 1, *map.shape[2:], device=self.device)

    def norm(self, map):
        mean, scale, shift, gate = (self.by_channel(map) for _ in range(4))
        return Prologue(mean, scale, shift=shift[:1], activation=SILU, gate=gate.to(map.dtype))

    def check(self, pass_, source, other, prologue, epilogue=None, is_fused=True):
        epilogue, layer, plans, plan = epilogue or Epilogue(), self.layer, [], planner.plan
        with mock.patch.object(planner, "plan", lambda *a: plans.append(plan(*a)) or plans[-1]):
            results = run_fused("direct", pass_, layer, source, other, prologue, epilogue)
        assert any(isinstance(step, Call) for step in plans[0]) != is_fused
        result, *moments = results if epilogue.statistics else [results]
        prepared = prologue.apply(source.double()).to(other.dtype)
        sums = reference.compute(pass_, layer.geometry, prepared, other)
        assert_close(result, epilogue._replace(statistics=None).apply(sums), pass_)
        if moments:
            expected = epilogue.statistics_of(result.double())
            for found, wanted in zip(moments, expected, strict=True):
                assert found.shape == wanted.shape
                assert reference.error(found, wanted) < 1e-5
        return results


@cases(FUSED, "volume")
def test_a_norm_before_and_the_next_statistics_after(gpu_kernels, name):
    it = Fused(FUSED[name], gpu_kernels.device)
    bias, norm = it.by_channel(it.y)[0].flatten(), it.norm(it.x)
    epilogue = Epilogue(it.by_channel(it.y), bias, it.y, LEAKY, None, Statistics.CHANNELS)
    first, again = (it.check(Pass.FPROP, it.x, it.w, norm, epilogue) for _ in range(2))
    assert all(map(torch.equal, first, again))
    it.check(Pass.WGRAD, it.x, it.y, norm)


@cases(FUSED, "ragged")
def test_the_slope_and_its_sums(gpu_kernels, name):
    it = Fused(FUSED[name], gpu_kernels.device)
    epilogue = Epilogue(slope=Slope(it.x, it.norm(it.x)), statistics=Statistics.CHANNELS)
    gradient = Prologue(
        None, it.by_channel(it.y), None, it.like(it.y), *map(it.by_channel, [it.y] * 3)
    )
    it.check(
        Pass.DGRAD, it.y, it.w, gradient, epilogue, is_fused=name not in ("strided", "reflect")
    )


@cases(FUSED)
def test_norms_over_channels(gpu_kernels, name):
    it = Fused(FUSED[name], gpu_kernels.device)
    norm = Prologue(it.by_pixel(it.x), it.by_channel(it.x)[:1], it.by_pixel(it.x), activation=SILU)
    it.check(Pass.FPROP, it.x, it.w, norm, Epilogue(statistics=Statistics.PIXELS))
    it.check(Pass.WGRAD, it.x, it.y, norm)
    epilogue = Epilogue(slope=Slope(it.x, norm), statistics=Statistics.PIXELS)
    it.check(Pass.DGRAD, it.y, it.w, Prologue(), epilogue, name not in ("strided", "reflect"))


def test_a_flat_pixel_overflows_in_no_channel_that_pads_a_chunk(gpu_kernels):
    it = Fused(narrow((4, 9), 3, 12, 8, batch=1, dtype=float16), gpu_kernels.device)
    it.x[..., 2, 3] = 100
    variance, mean = torch.var_mean(it.x.float(), 1, keepdim=True)
    it.check(Pass.FPROP, it.x, it.w, Prologue(mean, pixel_scale=(variance + 1e-6).rsqrt()))


@cases(FUSED)
def test_two_inputs_side_by_side_and_a_wider_source(gpu_kernels, name):
    it = Fused(FUSED[name], gpu_kernels.device)
    x, skip = (lay_out(part, it.layer.layout) for part in (it.x[:, :8], it.x[:, 8:]))
    it.check(Pass.FPROP, x, it.w, it.norm(it.x)._replace(beside=skip))
    it.check(Pass.WGRAD, x, it.y, Prologue(beside=skip))
    it.check(Pass.FPROP, it.x[:, :3], it.w, Prologue(beside=it.x[:, 3:]), is_fused=False)
    it.check(Pass.FPROP, it.x.float() / 3, it.w, Prologue(activation=LEAKY))


@cases(["TF32", "in slices", "sequence"])
@pytest.mark.parametrize("statistics", Statistics)
def test_statistics_about_a_large_mean(gpu_kernels, name, statistics):
    it = Fused(FUSED[name], gpu_kernels.device)
    bias = it.w.new_full((len(it.w),), 40_000 if name == "TF32" else 300)
    epilogue = Epilogue(bias=bias, statistics=statistics)
    results = run_fused("direct", Pass.FPROP, it.layer, it.x, it.w, epilogue=epilogue)
    expected = epilogue.statistics_of(results[0].double())
    assert reference.error(results[1], expected[0]) < 2e-7
    assert reference.error(results[2], expected[1]) < 2e-3  # of which torch's float32 has half
    flat = run_fused("direct", Pass.FPROP, it.layer, 0 * it.x, it.w, epilogue=epilogue)
    assert (flat[1] == bias[0]).all()
    assert not flat[2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 7, 700])
def test_statistics_of_samples_that_shares_cut(batch):
    it = Fused(narrow((900 // batch + 3, 150), 3, 16, 40, batch=batch), "cuda")
    it.check(Pass.FPROP, it.x, it.w, it.norm(it.x), Epilogue(statistics=Statistics.CHANNELS))
    it.check(Pass.WGRAD, it.x, it.y, it.norm(it.x))


# ---- Without running anything --------------------------------------------------------------------


def problems_of(name, dtype=bfloat16):
    layers = (*dense.NARROW, *dense.LAYERS)
    layer = next(each for each in layers if each.name == name)._replace(dtype=dtype)
    layer = layer._replace(allows_tf32=dtype == float32)
    return [problem for layout, problem in layer.problems() if layout == "channels last"]


@pytest.mark.parametrize("name", ["unet3d-16", "unet3d-32", "unet2d-32", "vocoder-32"])
def test_auto_takes_it_for_narrow_layers(name):
    assert {select.select(problem).algorithm for problem in problems_of(name)} == {"direct"}


def test_it_is_timed_where_cudnns_estimate_is_close():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert all("direct" in select.select(problem).rivals for problem in problems_of("wan-96"))


@pytest.mark.skipif(nvrtc.version() is None, reason="needs NVRTC")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "vocoder-32")) for n, *_ in dense.NARROW],
)
def test_ptxas_keeps_products_in_flight(name):
    for problem in problems_of(name):
        for launch in direct.plan(problem, machines.HOPPER):
            if isinstance(launch, Launch):
                cubin, warnings = nvrtc.compiled(launch.kernel, "sm_90")
                assert cubin.startswith(b"\x7fELF")
                assert not warnings


@pytest.mark.parametrize(
    ("changes", "card", "reason"),
    [
        ({}, "sm_80", r"needs a Hopper GPU \(sm_90\), not sm_80"),
        ({}, "sm_100", "not sm_100"),
        ({}, None, "needs torch.float32 on cpu"),
        ({"groups": 2}, "sm_90", "needs one group"),
        ({"inputs": 520}, "sm_90", "takes 1 to 512 channels"),
        ({"taps": 13, "padding": 6}, "sm_90", "up to 128 taps"),
        ({"dilation": 300, "padding": 300, "size": (9, 9, 9)}, "sm_90", "has no room"),
        ({"stride": 32}, "sm_90", r"no room .* \(8, 8\) channels .* stride of \(32, 32\)"),
        ({"dtype": float32}, "sm_90", "only where torch allows TF32"),
    ],
)
def test_it_declines_with_the_reason(changes, card, reason, monkeypatch):
    layer = dataclasses.replace(narrow((9, 9), 3, 8, 8), **changes)
    if card:
        monkeypatch.setattr(
            machines, "describe", lambda _: emulator.GPU._replace(architecture=card)
        )
    call = functools.partial(layer.function(), *layer.tensors("cpu")[:2], **layer.options)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        pytest.raises(faltung.ArgumentError, match=reason),
    ):
        call(algorithm="direct")


def test_new_sizes_stop_compiling():
    def kernels(batches, sides):
        layer = dense.NARROW[0]._replace(dtype=bfloat16)
        shapes = (
            (n, 16, side, side + 1, side + 2) for n, side in itertools.product(batches, sides)
        )
        found = (layer._replace(input_shape=shape).problems() for shape in shapes)
        last = (p for problems in found for layout, p in problems if layout == "channels last")
        return {
            step.kernel
            for p in last
            for step in direct.plan(p, machines.HOPPER)
            if isinstance(step, Launch)
        }

    assert len(kernels((1, 2, 3), range(60, 160, 9))) <= 16
