"""Activations in every language of kernels, and every algorithm on every fused layer."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_close, run_fused
from torch import nn

import faltung
from faltung.conv import ConvOptions, PreparedConv, reference, select
from faltung.conv.problem import Pass
from faltung.fusion.activations import DEFINITIONS, Activation
from faltung.fusion.stages import Epilogue, Prologue, Slope, Statistics

MODULES = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(-3), nn.Sigmoid()),
    *(nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.ELU()),
    *(nn.ELU(0.3), nn.Tanh(), nn.Mish(), nn.Identity()),
]
EXTREMES = [math.nan, 1e30, -1e30, 88.0, -88.0, 200.0, -200.0, 0.0]
SMALL = torch.logspace(-20, 0, 100)
VALUES = torch.cat([torch.linspace(-30, 30, 392), SMALL, -SMALL, torch.tensor(EXTREMES)])


def test_the_modules_cover_the_definitions():
    assert {Activation.of(module).name for module in MODULES} == set(DEFINITIONS)


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_the_formulas_are_torchs(module):
    activation, x = Activation.of(module), VALUES[: -len(EXTREMES)].double().requires_grad_()
    (slope,) = torch.autograd.grad(module(x).sum(), x)
    assert Activation.parse(activation.text) == activation
    torch.testing.assert_close(activation.apply(x), module(x), rtol=0, atol=0)
    torch.testing.assert_close(activation.apply(x.clone(), inplace=True), module(x))
    torch.testing.assert_close(activation.value(torch, x), module(x))
    torch.testing.assert_close(activation.slope(torch, x) + 0 * slope, slope)


@pytest.mark.parametrize("algorithm", ["depthwise", "implicit_gemm"])
@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_kernels_over_the_whole_range(backend, algorithm, module):
    if (backend.name, algorithm) == ("cpu", "implicit_gemm"):
        pytest.skip("a CPU has it only for locally connected layers")
    values = VALUES.to(backend.device).view(1, 6, 100)
    zeros = (torch.zeros_like(values), values.new_zeros(6, 1, 1))
    result = faltung.conv1d(
        *zeros, groups=6, residual=values, activation=module, algorithm=algorithm
    )
    expected = module(values.double())
    # As in torch, these subtract nearly equal numbers.
    cancels = isinstance(module, nn.GELU | nn.Hardswish | nn.Hardsigmoid)
    slack = 3e-7 * values.abs().clamp(max=6) if cancels else 1e-30
    is_close = (result - expected).abs() <= 4e-6 * expected.abs() + slack
    assert (is_close | (result.isnan() & expected.isnan())).all(), values[~is_close]


@pytest.mark.parametrize("module", MODULES, ids=repr)
@pytest.mark.parametrize("algorithm", ["depthwise", "torch"])
def test_gradients_through_a_module(device, algorithm, module):
    x, w = (t.requires_grad_() for t in Layer((9, 8)).tensors(device)[:2])
    results = (
        faltung.conv2d(x, w, groups=6, activation=module, algorithm=algorithm),
        module(F.conv2d(x, w, groups=6)),
    )
    gradients = [torch.autograd.grad(y.square().sum(), (x, w)) for y in results]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_module_that_changes_is_obeyed_and_compiles():
    x, w, module = -torch.ones(1, 2, 5), torch.ones(2, 1, 1), nn.LeakyReLU(0.5)

    def layer(x):
        return faltung.conv1d(x, w, groups=2, activation=module, algorithm="depthwise")

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for slope in (0.5, 0.25, 2.0):
        module.negative_slope = slope
        assert layer(x).unique().tolist() == compiled(x).unique().tolist() == [-slope]


def altered(module, **attributes):
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    "given",
    [
        *(nn.PReLU(), nn.Softmax(1), nn.LeakyReLU(math.nan), F.relu, nn.ReLU, nn.GELU("Tanh")),
        *(nn.LeakyReLU(None), nn.LeakyReLU(nn.Parameter(torch.ones(())))),
        altered(nn.ReLU6(), max_val=1.0),
        altered(nn.ReLU(), forward=torch.abs),
        altered(nn.ReLU(), _forward_hooks={0: print}),
    ],
)
def test_other_activations_are_refused(given):
    with pytest.raises(faltung.ArgumentError, match="activation must be one of"):
        faltung.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 1), activation=given)


@pytest.mark.parametrize("module", [*MODULES, nn.LeakyReLU(0.0)], ids=repr)
def test_a_prepared_layer_keeps_nan(device, module):
    x, w = torch.randn(2, 2, 4, 4, device=device), torch.randn(2, 2, 1, 1, device=device)
    x[0, 0, 0, 0] = math.nan
    prepared = PreparedConv(w, None, ConvOptions(1, 0, 1, 1, activation=Activation.of(module)))
    assert torch.equal(prepared(x).isnan(), module(F.conv2d(x, w)).isnan())


def test_an_activation_may_make_integers_floats():
    ones = torch.ones(1, 1, 2, dtype=torch.int64)
    assert faltung.conv1d(ones, ones, activation="sigmoid") == torch.tensor(2).sigmoid()


@pytest.fixture(params=["depthwise", "winograd", "implicit_gemm", "torch"])
def case(request, backend):
    """An algorithm, a layer that it takes, and a source of random tensors."""
    if (backend.name, request.param) in (("cpu", "implicit_gemm"), ("emulated", "torch")):
        pytest.skip("is no case")
    channels = (
        {"groups": 4} if request.param == "depthwise" else {"groups": 1, "inputs": 4, "outputs": 4}
    )
    layer = Layer((6, 7), padding=1, **channels)
    return request.param, layer, lambda *shape: torch.randn(shape, device=backend.device)


def test_a_norm_an_activation_and_a_gate_before_and_the_next_statistics_after(case):
    algorithm, layer, random = case
    x, w, residual = random(2, 4, 6, 7) + 100, random(*layer.geometry.weight_shape), random(6, 7)
    gain, shift, gate, scale, bias = (
        random(4),
        random(4),
        random(2, 4, 1, 1),
        random(4, 1, 1),
        random(4),
    )
    variance, mean = torch.var_mean(x.double(), (2, 3), correction=0, keepdim=True)
    factor = (gain[:, None, None] * variance.rsqrt()).float()
    prologue = Prologue(
        mean.float(), factor, shift=shift[:, None, None], activation=Activation("silu"), gate=gate
    )
    epilogue = Epilogue(scale, bias, residual, Activation("tanh"), statistics=Statistics.CHANNELS)
    y, means, squares = run_fused(algorithm, Pass.FPROP, layer, x, w, prologue, epilogue)

    normed = (
        F.silu(F.instance_norm(x.double(), weight=gain.double(), bias=shift.double(), eps=0)) * gate
    )
    sums = F.conv2d(normed, w.double(), padding=1, groups=layer.groups)
    expected = torch.tanh(sums * scale + bias[:, None, None] + residual)
    variance, mean = torch.var_mean(expected, (2, 3), correction=0, keepdim=True)
    wanted = (expected.float(), mean.float(), 42 * variance.float())
    torch.testing.assert_close((y, means, squares), wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("statistics", Statistics)
def test_the_backward_pass_of_a_norm_and_its_activation(case, statistics):
    """Dgrad gives dz and its two sums, and the norm's gradient is then a prologue of two inputs."""
    algorithm, layer, random = case
    x, w, dy = random(2, 4, 6, 7), random(*layer.geometry.weight_shape), random(2, 4, 6, 7)
    axes, gain = statistics.axes(4), random(4, 1, 1)
    exact = x.double().requires_grad_()
    variance, mean = torch.var_mean(exact, axes, correction=0, keepdim=True)
    normed = F.gelu((exact - mean) * variance.rsqrt() * gain)
    (expected,) = torch.autograd.grad(
        F.conv2d(normed, w.double(), None, 1, 1, 1, layer.groups), exact, dy.double()
    )

    mean, inverse = mean.detach().float(), variance.detach().rsqrt().float()
    prologue = Prologue(mean, gain, inverse, activation=Activation("gelu"))
    epilogue = Epilogue(slope=Slope(x, prologue), statistics=statistics)
    dz, first, second = run_fused(algorithm, Pass.DGRAD, layer, dy, w, epilogue=epilogue)
    share = -inverse * mean.numel() / x.numel() * (gain if statistics is Statistics.CHANNELS else 1)
    gradient = Prologue(None, gain, inverse, x, mean, share * second * inverse**2, share * first)
    torch.testing.assert_close(gradient.apply(dz), expected.float(), rtol=1e-3, atol=1e-3)

    if algorithm != "winograd":
        result = run_fused(algorithm, Pass.WGRAD, layer, x, dy, prologue)
        assert_close(result, reference.compute(Pass.WGRAD, layer.geometry, normed, dy), Pass.WGRAD)


def test_a_prologue_of_two_narrow_inputs_and_statistics_for_each_pixel(case):
    algorithm, layer, random = case
    x, other = (random(2, 4, 6, 7).bfloat16() for _ in range(2))
    w = random(*layer.geometry.weight_shape)
    prologue = Prologue(other=other, activation=Activation("silu"))
    epilogue = Epilogue(statistics=Statistics.PIXELS)
    results = run_fused(algorithm, Pass.FPROP, layer, x, w, prologue, epilogue)
    y = F.conv2d(F.silu(x.double() + other), w.double(), padding=1, groups=layer.groups).float()
    variance, mean = torch.var_mean(y, 1, correction=0, keepdim=True)
    torch.testing.assert_close(results, (y, mean, 4 * variance), rtol=1e-4, atol=1e-4)


def test_a_slope_is_fused_only_with_its_sums():
    epilogue = Epilogue(slope=Slope(None, Prologue()), statistics=Statistics.CHANNELS)
    assert epilogue.split(["slope"], torch.float32) == (Epilogue(), epilogue)


def test_two_inputs_side_by_side(case):
    algorithm, layer, random = case
    x, skip, w = random(2, 1, 6, 7), random(2, 3, 6, 7), random(*layer.geometry.weight_shape)
    prologue = Prologue(scale=random(4, 1, 1), beside=skip)
    joined = torch.cat([x, skip], 1) * prologue.scale
    expected = reference.compute(Pass.FPROP, layer.geometry, joined, w)
    assert_close(
        run_fused(algorithm, Pass.FPROP, layer, x, w, prologue), expected, algorithm=algorithm
    )


def test_each_operand_has_its_own_type(case):
    algorithm, layer, random = case
    x, w = random(2, 4, 6, 7).bfloat16(), random(*layer.geometry.weight_shape)
    bias, residual = random(4), random(2, 4, 6, 7).half()
    epilogue = Epilogue(bias=bias, residual=residual, activation=Activation("relu"))
    result = run_fused(algorithm, Pass.FPROP, layer, x, w, epilogue=epilogue, dtype=torch.float16)
    assert result.dtype == torch.float16
    assert_close(result, reference.compute(Pass.FPROP, layer.geometry, x, w, *epilogue[1:4]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_prepared_layer_derives_its_weight_from_any_layout(case, is_transposed, monkeypatch):
    algorithm, layer, random = case
    monkeypatch.setattr(select, "select", lambda *_, **__: select.Choice(algorithm, {}, {}))
    shapes = {"depthwise": (1, 4, 3, 3)}  # which is not contiguous once it is channels last
    w = random(*shapes.get(algorithm, layer.geometry.weight_shape))
    x, convolve = random(2, w.shape[not is_transposed], 6, 7), (F.conv2d, F.conv_transpose2d)
    prepared = PreparedConv(w.clone(), None, ConvOptions(1, 1, 1, 1, 0 if is_transposed else None))
    for _ in range(2):
        expected = convolve[is_transposed](x, w, padding=1)
        torch.testing.assert_close(prepared(x), expected, rtol=1e-4, atol=1e-4)
