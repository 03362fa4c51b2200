"""Sizes at which launch limits and 32-bit arithmetic give out."""

import itertools

import pytest
import torch
from helpers import Layer, assert_close, check_passes
from layers import GEMM, LOCAL

from faltung.conv import feature_maps, reference
from faltung.conv.algorithms.implicit_gemm.cuda import params
from faltung.conv.problem import Pass


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"size": (3, 4), "batch": 65537, "groups": 2},
        {"size": (3, 4), "batch": 1, "groups": 65537},
        {"size": (600_000, 3), "batch": 1, "groups": 2},
    ],
    ids=["batch", "channels", "rows"],
)
def test_past_65535(device, sizes, layout):
    check_passes(Layer(padding=1, layout=layout, **sizes), device)


@pytest.mark.gpu
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {"size": (3, 4), "batch": 65537, "groups": 1},
        {"size": (3, 4), "batch": 1, "groups": 65537},
        {"size": (600_000, 3), "batch": 1, "groups": 1},
    ],
    ids=["batch", "groups", "rows"],
)
def test_the_implicit_gemm_past_65535(sizes, local):
    layer = Layer(padding=1, inputs=3, outputs=2, local=local, **sizes)
    check_passes(layer, "cuda", "implicit_gemm")


@pytest.mark.parametrize(
    "layer", [GEMM["three channels, first"], GEMM["long sums"], LOCAL["first"]], ids=range(3)
)
def test_the_implicit_gemm_with_64_bit_positions(monkeypatch, gpu_kernels, layer):
    monkeypatch.setattr(params, "_MOST_IN_32_BITS", 0)
    check_passes(layer, gpu_kernels.device, "implicit_gemm")


@pytest.mark.parametrize("taps", [3, 9])
def test_64_bit_positions(monkeypatch, gpu_kernels, taps):
    monkeypatch.setattr(feature_maps, "_MOST_IN_32_BITS", 0)
    check_passes(Layer((17, 30), taps, padding=4, dtype=torch.float16), gpu_kernels.device)


@pytest.mark.parametrize("algorithm", ["depthwise", "implicit_gemm"])
def test_strides_past_2_to_the_31(backend, algorithm):
    """Pages that nothing touches cost nothing, so a few values can lie 8 GiB apart."""
    storage = torch.empty(2**31 + 64, device=backend.device)
    layer = Layer((4, 8), padding=1, groups=2, local=algorithm == "implicit_gemm")
    input, weight, *_ = layer.tensors(backend.device)
    spread = storage.as_strided(input.shape, (2**31, 32, 8, 1)).copy_(input)
    output = layer.function()(spread, weight, algorithm=algorithm, **layer.options)
    assert_close(output, reference.compute(Pass.FPROP, layer.geometry, input, weight))


HUGE = {  # the input's shape, the taps, and the outputs for each input
    "bytes": ((1, 32, 400, 384, 256), 3, 1),
    "exactly": ((2, 16, 2**13, 2**13), 7, 1),
    "one plane": ((1, 2, 2**16 + 8, 2**15), 3, 1),
    "one row": ((1, 1, 2**31 + 24), 4, 1),
    "output alone": ((1, 8, 9000, 8192), 3, 4),
}


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        *itertools.product(HUGE, ["depthwise", "implicit_gemm"]),
        *itertools.product(["bytes", "exactly", "output alone"], ["direct"]),
    ],
)
def test_both_ends_of_2_to_the_31(case, algorithm, channels_last):
    """All is zero but the ends of the first spatial axis, so a small layer is the reference."""
    shape, taps, outputs = HUGE[case]
    batch, groups, _, *others = shape
    end = 16
    layer = Layer(
        (2 * end, *others), taps, padding=((taps // 2, (taps - 1) // 2),) * len(shape[2:])
    )
    layer.batch, layer.groups, layer.outputs, layer.dtype = batch, groups, outputs, torch.bfloat16
    if algorithm == "direct":
        layer.groups, layer.inputs, layer.outputs = 1, groups, groups * outputs
    geometry = layer.geometry

    def ends(tensor):
        return torch.cat([tensor[:, :, :end], tensor[:, :, -end:]], 2)

    def stretched(small):
        small[:, :, end // 2 : -end // 2] = 0
        size = (batch, small.shape[1], *shape[2:])
        large = small.new_zeros(size)
        if channels_last:
            large = large.view(batch, *shape[2:], -1).movedim(-1, 1)
        large[:, :, :end], large[:, :, -end:] = small.split(end, 2)
        return large

    input, weight, gradient = (
        torch.randn(size, dtype=layer.dtype, device="cuda")
        for size in (geometry.input_shape, geometry.weight_shape, geometry.output_shape)
    )
    large_input = stretched(input).requires_grad_()
    output = layer.function()(
        large_input, weight.requires_grad_(), algorithm=algorithm, **layer.options
    )
    gradients = torch.autograd.grad(output, (large_input, weight), stretched(gradient))
    assert not output[:, :, end:-end].any()
    results = (ends(output), ends(gradients[0]), gradients[1])
    operands = ((input, weight), (gradient, weight), (input, gradient))
    for pass_, result, pair in zip(Pass, results, operands, strict=True):
        assert_close(result, reference.compute(pass_, geometry, *pair), pass_)
