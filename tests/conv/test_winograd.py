"""Winograd convolution against the float64 reference."""

import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
import processors
import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, assert_close, check_passes
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import WINOGRAD, three_by_three

import faltung
from faltung.conv import reference
from faltung.conv.algorithms import winograd
from faltung.conv.algorithms.winograd.cuda import fused, staged
from faltung.conv.problem import Pass
from faltung.fusion.activations import Activation
from faltung.runtime import machines
from faltung.runtime.cpu import compiler
from faltung.verify import locality

OURS = {"algorithm": "winograd"}
STAGED = ("whole tiles, first", "partial tiles", "sliced", "reflected")
VOLUMES = {
    "partial tiles": three_by_three((4, 7, 9), 11, 16),
    "one plane": three_by_three((1, 5, 5), 16, 16, batch=3),
    "planes in the padding": three_by_three((2, 6, 4), 9, 13, padding=((4, 0), (0, 1), (2, 1))),
    "flat filter": dataclasses.replace(three_by_three((3, 8, 5), 16, 16), taps=(1, 3, 3)),
    "several stretches": three_by_three((3, 4, 4), 70, 16, batch=1),
}


@pytest.mark.parametrize("name", WINOGRAD)
def test_hard_layers(backend, name):
    check_passes(WINOGRAD[name], backend.device, **OURS)


@pytest.mark.parametrize("block", fused.BLOCKS, ids=str)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_each_gpu_tile(gpu_kernels, layout, block):
    if block.shared_bytes > machines.describe(torch.device(gpu_kernels.device)).shared_bytes:
        pytest.skip("needs more shared memory")
    layer = three_by_three((16, 12), 36, 40, batch=3, layout=layout, bias=True, residual=layout)
    with mock.patch.object(fused, "choose_block", return_value=block):
        check_passes(layer, gpu_kernels.device, **OURS)


@pytest.mark.parametrize("name", STAGED)
def test_hard_layers_in_stages(gpu_kernels, monkeypatch, name):
    monkeypatch.setattr(winograd.cuda, "is_fused", lambda *_: False)
    monkeypatch.setattr(staged, "_SLICE_BYTES", 36 * 96 * 4 * 20)  # 20 tiles, or 30
    check_passes(WINOGRAD[name], gpu_kernels.device, **OURS)


@pytest.mark.parametrize("name", VOLUMES)
def test_volumes_on_a_cpu(name):
    check_passes(VOLUMES[name], "cpu", **OURS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"border": "reflect"},
        {"border": "replicate"},
        {"border": "circular"},
        {"layout": "first", "bias": True, "residual": "position", "activation": "relu"},
        {"layout": "sliced", "residual": "last"},
    ],
    ids=str,
)
def test_volumes_with_each_border_and_layout(change):
    check_passes(dataclasses.replace(VOLUMES["partial tiles"], **change), "cpu", **OURS)


@pytest.mark.slow
@pytest.mark.parametrize("tiles_of", [compiler.AVX512, compiler.NEON], ids=lambda p: p.name)
def test_volumes_in_each_instruction_sets_tiles(tiles_of):
    with processors.with_tiles_of(tiles_of):
        check_passes(three_by_three((3, 7, 6), 61, 61), "cpu", **OURS)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_an_outlier_in_a_volume_stays_inside_its_windows(value):
    layer = three_by_three((5, 9, 10), 11, 16)
    input, weight, *_ = layer.tensors("cpu")
    input[0, 0, 3, 4, 4] = input[1, -1, 0, 0, -1] = value
    output = faltung.conv3d(input, weight, padding=1, **OURS)
    operands = (Pass.FPROP, layer.geometry, input, weight)
    scale = locality.of_convolution(*operands)
    assert locality.excess(output, reference.compute(*operands), scale, 1e-5) <= 1


def test_random_layers(device):
    sides, channels = st.tuples(*[st.integers(0, 3)] * 2), st.sampled_from([1, 3, 16, 40, 70, 150])

    @settings(max_examples=25 if device == "cpu" else 4)
    @given(
        st.builds(
            three_by_three,
            st.tuples(*[st.integers(3, 30)] * 2),
            channels,
            channels,
            batch=st.integers(1, 5),
            padding=st.tuples(sides, sides),
            layout=st.sampled_from(LAYOUTS),
        )
    )
    def check(layer):
        check_passes(layer, device, **OURS)

    check()


def test_the_original_kernel_agrees(backend):
    with np.load(Path(__file__).with_name("original_kernels.npz")) as arrays:
        input, weight, bias, residual, expected = (
            torch.tensor(arrays[f"winograd_bias_add_relu.{name}"], device=backend.device)
            for name in ("input", "weight", "bias", "residual", "output")
        )
    output = faltung.conv2d(input, weight, bias, 1, 1, residual=residual, activation="relu", **OURS)
    assert_close(output, expected.double(), **OURS)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_transposed_with_everything_fused(backend, layout):
    layer = three_by_three((9, 11), 6, 20, padding=((1, 2), (0, 3)), layout=layout)
    geometry, device = layer.geometry, backend.device
    shapes = (geometry.output_shape, geometry.weight_shape, geometry.input_shape)
    source, weight, residual = (layer.random(shape, device, layout) for shape in shapes)
    bias, extra = layer.random((6,), device), {"residual": residual, "activation": "relu6"}
    result = faltung.conv_transpose2d(source, weight, bias, 1, layer.padding, **extra, **OURS)
    operands = (source, weight, bias, residual, Activation("relu6"))
    assert_close(result, reference.compute(Pass.DGRAD, geometry, *operands), **OURS)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_slices_of_the_outputs(backend, monkeypatch, layout):
    monkeypatch.setattr(winograd, "_SLICE_BYTES", 36 * 128 * 64 * 4)
    layer = three_by_three((4, 4), 68, 70, batch=1, layout=layout, bias=True, residual=layout)
    check_passes(layer, backend.device, **OURS)


@pytest.mark.parametrize("processor", [compiler.AVX2, compiler.BASELINE], ids=["AVX2", "SSE2"])
def test_narrower_vectors(processor):
    if compiler.processor() not in (compiler.AVX512, compiler.AVX2):
        pytest.skip("needs an x86 processor with AVX2")
    with processors.running_as(processor):
        check_passes(dataclasses.replace(WINOGRAD["partial tiles"], inputs=131), "cpu", **OURS)


def test_long_sums_of_one_sign_stay_accurate(device):
    input, weight = (
        torch.rand(2, 2048, 8, 8, device=device),
        torch.rand(40, 2048, 3, 3, device=device),
    )
    expected = F.conv2d(input.double(), weight.double(), padding=1)
    assert_close(faltung.conv2d(input, weight, padding=1, **OURS), expected, **OURS)


def test_a_changed_weight_is_transformed_again(device):
    input, weight, *_ = WINOGRAD["whole tiles"].tensors(device)
    before = faltung.conv2d(input, weight, **OURS)
    weight.data *= 2
    assert torch.equal(faltung.conv2d(input, weight, **OURS), 2 * before)


def test_the_weight_gradient_goes_to_auto():
    input, weight, *_ = WINOGRAD["whole tiles"].tensors("cpu")
    choices = faltung.explain(faltung.conv2d, input, weight, **OURS)
    assert [choice.algorithm for choice in choices.values()] == ["winograd", "winograd", "torch"]
    with pytest.raises(faltung.ArgumentError, match="computes no weight gradient"):
        faltung.conv2d_weight(input, weight.shape, input, padding=1, **OURS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"taps": (3, 5)}, r"needs a 3x3 or 3x3x3 or 1x3x3 filter, not \(3, 5\)"),
        ({"stride": 2}, "needs stride and dilation 1"),
        ({"dilation": 2}, "needs stride and dilation 1"),
        ({"groups": 2}, "needs one group, not 2"),
        ({"dtype": torch.float16}, "needs torch.float32, not torch.float16"),
        ({"local": True}, "needs weights that all positions share"),
    ],
)
def test_what_it_declines(change, reason):
    layer = dataclasses.replace(three_by_three((8, 8), 2, 2), **change)
    with pytest.raises(faltung.ArgumentError, match=reason):
        check_passes(layer, "cpu", **OURS)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_past_32_bits(memory_format):
    input = torch.empty(66_000, 32, 32, 32, device="cuda", memory_format=memory_format).normal_()
    weight = torch.randn(32, 32, 3, 3, device="cuda")
    output, ends = faltung.conv2d(input, weight, padding=1, **OURS), [0, 65_535, 65_536, -1]
    assert_close(output[ends], F.conv2d(input[ends].double(), weight.double(), padding=1), **OURS)


@pytest.mark.gpu
def test_the_workspace_stays_under_512_mib():
    input, weight = (torch.randn(s, device="cuda") for s in ((1, 3072, 8, 8), (3072, 3072, 3, 3)))
    torch.cuda.reset_peak_memory_stats()
    output = faltung.conv2d(input, weight, **OURS)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 512 * 2**20
    assert_close(output, F.conv2d(input.double(), weight.double()), **OURS)
