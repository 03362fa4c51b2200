"""Converted modules give the strides of torch's, since models call `view` on their results."""

import copy
import itertools
import random

import pytest
import torch
from any_layer import any_call, in_order
from torch import nn

import faltung
from faltung.conv import dispatch, entry, select
from faltung.conv.algorithms import depthwise, implicit_gemm, winograd

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("depthwise_at_any_size"),
]


@pytest.mark.parametrize("runs", ["torch", "a kernel of ours"])
def test_random_layers_and_layouts(device, runs, monkeypatch):
    if runs == "torch":
        monkeypatch.setenv("FALTUNG_DISABLE", "1")
    else:  # Kernels fill the tensor that the problem describes.
        monkeypatch.setattr(select, "select", lambda *_, **__: select.Choice("depthwise", {}, {}))
        monkeypatch.setattr(dispatch, "_build", lambda _, p: lambda *_: p.result.empty())
    draw, compared = random.Random(0), 0
    for _ in range(600):
        layer, input = any_call(draw, device)
        try:
            expected = layer(input)
        except RuntimeError:  # The filter or the padding does not fit.
            continue
        with torch.no_grad():
            result = faltung.convert(copy.copy(layer))(input)
        assert result.stride() == expected.stride(), (layer, input.shape, input.stride())
        compared += 1
    assert compared > 400


def mixed_formats(layer, size, device):
    """Layers and inputs of which the result is not in the input's format."""
    shape, axes = (1, layer.in_channels, *size), list(range(len(size) + 2))
    yield layer, in_order(shape, [*axes[2:], 1, 0], device)  # an image with a batch axis added
    weight = in_order(layer.weight.shape, [0, *axes[2:], 1], device)
    layer = copy.deepcopy(layer)
    layer.weight.data = weight
    yield layer, in_order(shape, axes, device)


@pytest.mark.parametrize(
    ("algorithm", "make", "size"),
    [
        (depthwise, lambda: nn.Conv2d(4, 4, 3, groups=4), (9, 10)),
        (winograd, lambda: nn.Conv2d(5, 6, 3, padding=1), (9, 10)),
        (implicit_gemm, lambda: nn.ConvTranspose1d(5, 6, 2, 2), (9,)),
    ],
    ids=["depthwise", "winograd", "implicit_gemm"],
)
def test_kernels_read_one_format_and_write_the_other(backend, algorithm, make, size, monkeypatch):
    if algorithm is implicit_gemm and backend.name == "cpu":
        pytest.skip("a CPU has it only for locally connected layers")
    problems, plan, name = [], algorithm.plan, algorithm.__name__.rpartition(".")[2]
    monkeypatch.setattr(select, "select", lambda *_, **__: select.Choice(name, {}, {}))
    monkeypatch.setattr(
        algorithm, "plan", lambda p, machine: problems.append(p) or plan(p, machine)
    )
    for layer, input in mixed_formats(make().to(backend.device), size, backend.device):
        with torch.no_grad():
            result, expected = faltung.convert(copy.copy(layer))(input), layer(input)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, check_stride=True)
    assert [p.source.is_channels_last != p.result.is_channels_last for p in problems] == [True] * 2


def test_a_transposed_layer_by_phases():
    for layer, input in mixed_formats(nn.ConvTranspose2d(32, 3, 4, 2, 1), (64, 64), "cpu"):
        result = faltung.convert(copy.copy(layer))(input)
        torch.testing.assert_close(result, layer(input), rtol=0, atol=1e-4, check_stride=True)


@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_training_and_compiling(device, compiler):
    torch.compiler.reset()
    for layer, input in mixed_formats(nn.Conv2d(4, 4, 7, groups=4).to(device), (40, 41), device):
        ours = faltung.convert(copy.copy(layer))
        if compiler:
            ours = torch.compile(ours, backend=compiler, fullgraph=True, dynamic=True)
        leaves = (input.requires_grad_(), *layer.parameters())
        results = ours(input), layer(input)
        assert results[0].grad_fn.name() != results[1].grad_fn.name()
        torch.testing.assert_close(*results, check_stride=True)
        gradients = [torch.autograd.grad(y.square().mean(), leaves) for y in results]
        torch.testing.assert_close(*gradients, check_stride=compiler is None)


def test_a_warm_call_decides_nothing(monkeypatch):
    input = in_order((2, 4, 9, 9), [0, 2, 3, 1])
    layers = faltung.nn.Conv2d(4, 4, 3, padding="same"), faltung.nn.ConvTranspose2d(4, 4, 2, 2)
    calls = (*layers, lambda input: faltung.conv2d(input, layers[0].weight))
    first = [call(input) for call in calls]
    monkeypatch.delattr(entry, "check_types")  # with which the long way begins
    torch.testing.assert_close([call(input) for call in calls], first, check_stride=True)


def test_turning_a_library_off_changes_the_format(device):
    layer = nn.Conv3d(4, 4, 3, dilation=2, groups=4, device=device)
    ours, input = faltung.convert(copy.copy(layer)), in_order((2, 4, 6, 6, 6), [0, 2, 3, 4, 1])
    library, strides = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn, set()
    for is_on, module in itertools.product((True, False), (layer, ours)):
        with library.flags(enabled=is_on, allow_tf32=None), torch.no_grad():
            strides.add((is_on, module(input.to(device)).stride()))
    assert len(strides) == len({stride for _, stride in strides}) == 2
