"""The depthwise kernels against the float64 reference, on every back end."""

import dataclasses
from unittest import mock

import processors
import pytest
import torch
from helpers import BACKENDS, Layer, assert_close, check_passes, run_fused
from hypothesis import given, settings
from layers import BANDED, EVERYWHERE, TILES
from strategies import ACTIVATIONS, BORDERS, DIMS_AND_BORDERS, layers
from torch import bfloat16

import faltung
from faltung.conv import reference
from faltung.conv.algorithms.depthwise import cpu as cpu_backend
from faltung.conv.algorithms.depthwise.cpu import in_place
from faltung.conv.problem import Pass
from faltung.fusion.activations import Activation
from faltung.runtime.cpu import compiler

# An emulated example costs three runs of g++.
EXAMPLES = {"cpu": 10, "emulated": 4, "cuda": 10}
# Channels last, a CPU reads these where they lie.
IN_PLACE = {
    "several bands and chunks": Layer((19, 15), padding=1, groups=139, residual="last"),
    "dilated": Layer((11, 23), dilation=(2, 3), padding=((2, 0), (1, 5)), groups=19),
    "dilated past the target": Layer((5, 4), dilation=12, padding=12, groups=16),
    "strided": Layer((14, 29), 3, (3, 2), 1, groups=9, bias=True, activation="relu6"),
    "strided and dilated": Layer((9, 30), (2, 3), 2, 3, (1, 3), groups=11),
    "windows in the padding": Layer((2, 1), padding=4, groups=8, bias=True),
    "column": Layer((15, 1), (3, 1), padding=(1, 0), groups=12),
    "sequence": Layer((75,), 3, dilation=4, padding=((8, 0),), groups=17),
    "volume": Layer((4, 5, 8), (2, 3, 3), padding=1, dilation=(2, 1, 1), groups=10),
}


@pytest.mark.parametrize(("dims", "border"), DIMS_AND_BORDERS)
@pytest.mark.slow
def test_random_layers(backend, dims, border):
    examples = EXAMPLES[backend.name] // (1 if border == "zeros" else 2)

    @settings(max_examples=examples)
    @given(layers(dims, backend.dtypes, border, (1, 1, 1, 2), (1, 1, 1, 2, 3)))
    def check(layer):
        layer.outputs = 1 if layer.inputs > 1 else layer.outputs
        check_passes(layer, backend.device)

    check()


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_random_dense_layers_run_as_torch(device, dims, border):
    @settings(max_examples=15)
    @given(layers(dims, [torch.float64], border, inputs=(2, 3), outputs=(2, 3)))
    def check(layer):
        check_passes(layer, device, "auto")

    check()


@pytest.mark.parametrize("name", EVERYWHERE)
def test_hard_layers(backend, name):
    check_passes(EVERYWHERE[name], backend.device)


@pytest.mark.parametrize("name", [*TILES, *BANDED])
def test_each_gpu_tile(gpu_kernels, name):
    layer = {**TILES, **BANDED}[name]
    input, weight, *_ = layer.tensors(gpu_kernels.device)
    choices = faltung.explain(
        layer.function(), input, weight, algorithm="depthwise", **layer.options
    )
    assert choices["forward"].technique == (
        "banded products" if name in BANDED else "register tiles"
    )
    check_passes(layer, gpu_kernels.device)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "tiles_of", [compiler.AVX512, compiler.AVX2, compiler.NEON], ids=lambda p: p.name
)
def test_each_instruction_sets_tiles(tiles_of, layout):
    """LLVM maps vectors of any width onto this machine's."""
    with processors.with_tiles_of(tiles_of):
        for layer in (Layer((23, 37), 7, padding=3), Layer((14, 15), 3, 2, 1), Layer((70,), 4)):
            check_passes(dataclasses.replace(layer, groups=19, layout=layout), "cpu")


def check_in_place(layer):
    layer = dataclasses.replace(layer, layout="offset last")
    input, weight, bias, residual = layer.tensors("cpu")
    input[(0, -1, *(size // 2 for size in layer.size))] = torch.nan
    options = {"residual": residual, "activation": layer.activation, **layer.options}
    with mock.patch.object(in_place, "plan", wraps=in_place.plan) as plan:
        output = layer.function()(input, weight, bias, algorithm="depthwise", **options)
    assert plan.called
    activation = Activation.of(layer.activation)
    tensors = (input, weight, bias, residual)
    expected = reference.compute(Pass.FPROP, layer.geometry, *tensors, activation)
    assert torch.equal(output.isnan(), expected.isnan())
    assert_close(output.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_cpu_reads_in_place_and_keeps_a_nan_inside_its_windows(name):
    check_in_place(IN_PLACE[name])


@pytest.mark.parametrize("name", ["dilated", "volume"])
def test_dgrad_in_place(name):
    layer, geometry = IN_PLACE[name], IN_PLACE[name].geometry
    source, weight = layer.random(geometry.output_shape, "cpu", "last"), layer.weight("cpu")
    with mock.patch.object(in_place, "plan", wraps=in_place.plan) as plan:
        result = run_fused("depthwise", Pass.DGRAD, layer, source, weight)
    assert plan.called
    assert_close(result, reference.compute(Pass.DGRAD, geometry, source, weight))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tiles_of", [compiler.AVX512, compiler.NEON, compiler.BASELINE], ids=lambda p: p.name
)
def test_each_instruction_sets_tiles_in_place(tiles_of):
    with processors.with_tiles_of(tiles_of):
        for layer in IN_PLACE.values():
            check_in_place(layer)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("border", ["zeros", "circular"])
def test_cpu_maps_cut_into_many_blocks(monkeypatch, layout, border):
    monkeypatch.setattr(cpu_backend, "_SCRATCH_BYTES", 1024)
    monkeypatch.setattr(cpu_backend, "_MOST_PLANES", 3)
    for stride in (1, 2):
        layer = Layer((9, 27, 150), 3, stride, 1, groups=9, batch=1, border=border, layout=layout)
        check_passes(layer, "cpu")


@pytest.mark.parametrize("layout", ["first", "last"])
def test_transposed_with_everything_fused(backend, layout):
    layer = Layer((15, 18), (4, 3), (2, 3), ((1, 2), (0, 1)), inputs=2, layout=layout)
    geometry, device = layer.geometry, backend.device
    input = layer.random(geometry.output_shape, device, layout)
    weight, bias = layer.random(geometry.weight_shape, device), layer.random((12,), device)
    residual = layer.random(geometry.input_shape, device)
    options = (layer.stride, layer.padding, geometry.unread, layer.groups)
    result = faltung.conv_transpose2d(
        input, weight, bias, *options, residual=residual, activation="silu", algorithm="depthwise"
    )
    expected = reference.compute(
        Pass.DGRAD, geometry, input, weight, bias, residual, Activation("silu")
    )
    assert_close(result, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_survive_extremes(backend, activation):
    values = [-200, -7, -0.5, 0, 0.5, 7, 200, torch.nan]
    input = torch.tensor([[values]], device=backend.device)
    one = input.new_ones(1, 1, 1)
    result = faltung.conv1d(input, one, activation=activation, algorithm="depthwise")
    torch.testing.assert_close(
        result, getattr(torch.nn.functional, activation)(input), equal_nan=True
    )


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_stays_inside_its_window(backend, layout):
    layer = Layer((20, 21), (3, 5), padding=1, layout=layout)
    input, weight, *_ = layer.tensors(backend.device)
    input[1, 2, 9, 11] = torch.nan
    output = faltung.conv2d(input, weight, algorithm="depthwise", **layer.options)
    expected = reference.compute(Pass.FPROP, layer.geometry, input, weight)
    assert torch.equal(output.isnan(), expected.isnan())
    assert output.isnan().sum() == 15


@pytest.mark.parametrize(
    ("layout", "memory_format"), [("first", torch.contiguous_format), ("last", torch.channels_last)]
)
@pytest.mark.parametrize("taps", [3, 13])
def test_results_keep_the_memory_format(backend, layout, memory_format, taps):
    layer = Layer((28, 30), taps, padding=taps // 2, layout=layout, dtype=backend.dtypes[-1])
    input, weight, *_ = layer.tensors(backend.device)
    output = faltung.conv2d(input.requires_grad_(), weight, algorithm="depthwise", **layer.options)
    (gradient,) = torch.autograd.grad(output.sum(), input)
    assert output.is_contiguous(memory_format=memory_format)
    assert gradient.is_contiguous(memory_format=memory_format)


def test_weight_gradient_has_the_same_bits_every_time(device):
    layer = Layer((40, 40), 7, padding=3, batch=16, dtype=BACKENDS[device].dtypes[-1])
    input, weight, *_ = layer.tensors(device)
    gradient, threads, results = torch.randn_like(input), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(
            faltung.conv2d_weight(
                input, weight.shape, gradient, algorithm="depthwise", **layer.options
            )
        )
    assert all(torch.equal(results[0], other) for other in results[1:])


def test_a_long_float32_sum_stays_accurate(device):
    """Positive terms, whose rounding errors do not cancel."""
    input, gradient = torch.rand(2, 8, 2, 512, 512, device=device)
    layer = Layer((512, 512), padding=1, batch=8, groups=2)
    result = faltung.conv2d_weight(
        input, (2, 1, 3, 3), gradient, algorithm="depthwise", **layer.options
    )
    expected = reference.compute(Pass.WGRAD, layer.geometry, input, gradient)
    assert_close(result, expected, Pass.WGRAD)


def test_banded_products_on_a_wide_map(gpu_kernels):
    rows = 512 if gpu_kernels.name == "cuda" else 32
    layer = Layer((rows, 512), 31, padding=15, batch=1, groups=2, dtype=bfloat16)
    check_passes(layer, gpu_kernels.device)
