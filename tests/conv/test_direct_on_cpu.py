"""Direct convolution on a CPU against the float64 reference."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest import mock

import processors
import pytest
import torch
from helpers import LAYOUTS, Layer, assert_close, check_passes, lay_out, run_fused

import faltung
from faltung.conv import reference
from faltung.conv.algorithms.direct import cpu as cpu_backend
from faltung.conv.problem import Pass
from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.stages import Epilogue, Prologue
from faltung.runtime import cache, machines
from faltung.runtime.cpu import compiler, threads

OURS = {"algorithm": "direct"}


def dense(size, taps, inputs, outputs, **options):
    options = {"groups": 1, "layout": "last", **options}
    return Layer(size, taps, inputs=inputs, outputs=outputs, **options)


HARD = {
    "pointwise": dense((7, 9), 1, 19, 21, bias=True),
    "pointwise, grouped": dense((5, 5), 1, 6, 10, groups=3, bias=True),
    "pointwise, strided": dense((7, 9), 1, 8, 8, stride=2),
    "pointwise, padded": dense((3, 4), 1, 8, 8, padding=((0, 1), (2, 0))),
    "classifier": dense((1, 1), 1, 333, 50, batch=5, bias=True),
    "lone pixel, padded": dense((1, 1), 3, 8, 8, padding=1, batch=3),
    "one channel": dense((11, 13), 5, 1, 1, padding=2, layout="first"),
    "stem": dense((21, 18), 7, 3, 24, stride=2, padding=3, layout="first", bias=True),
    "grouped": dense((9, 8), 3, 5, 9, groups=4, padding=1),
    "dilated": dense((12, 13), 3, 8, 17, dilation=(2, 5), padding=((2, 0), (5, 6))),
    "strided and dilated": dense((14, 20), (3, 4), 4, 6, stride=(2, 3), dilation=(3, 2), padding=4),
    "windows in the padding": dense((2, 3), 2, 4, 4, padding=5),
    "several slabs": dense((5, 6), 3, 350, 40, padding=1, bias=True),
    "sequence": dense((130,), 9, 7, 33, stride=4, padding=((8, 0),)),
    "volume": dense((4, 5, 6), (2, 3, 1), 9, 11, stride=(2, 1, 1), padding=1),
    "column": dense((17, 1), (5, 1), 6, 6, padding=(2, 0)),
}


def check_fprop(layer, tensors=None):
    input, weight, bias, residual = tensors = tensors or layer.tensors("cpu")
    fused = {"residual": residual, "activation": layer.activation}
    output = layer.function()(input, weight, bias, **fused, **layer.options, **OURS)
    activation = Activation.of(layer.activation)
    assert_close(output, reference.compute(Pass.FPROP, layer.geometry, *tensors, activation))


def check_transposed(layer):
    geometry = layer.geometry
    shapes = (geometry.output_shape, geometry.weight_shape, geometry.input_shape)
    source, weight, residual = (layer.random(shape, "cpu", layer.layout) for shape in shapes)
    bias = layer.random(geometry.input_shape[1:2], "cpu")
    options = (layer.stride, layer.options["padding"], geometry.unread, layer.groups)
    result = layer.function("conv_transpose{}d")(
        source, weight, bias, *options, layer.dilation, residual=residual, **OURS
    )
    assert_close(result, reference.compute(Pass.DGRAD, geometry, source, weight, bias, residual))


@pytest.fixture
def on_threads(monkeypatch):
    """Gives a function that sets their number, however little work a layer has."""
    monkeypatch.setattr(machines, "_LEAST_SHARED_WORK", 0)
    cpu_backend._share_out.cache_clear()
    yield lambda count: monkeypatch.setattr(threads, "available", lambda: count)
    cpu_backend._share_out.cache_clear()


@pytest.mark.parametrize("name", HARD)
def test_hard_layers(name):
    check_passes(HARD[name], "cpu", **OURS)


@pytest.mark.parametrize("border", ["reflect", "replicate", "circular"])
def test_each_padding_mode(border):
    for name in ("stem", "grouped", "dilated", "sequence", "volume"):
        check_passes(dataclasses.replace(HARD[name], border=border), "cpu", **OURS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    for name in ("pointwise", "grouped"):
        for residual in (layout, "position"):
            check_fprop(dataclasses.replace(HARD[name], layout=layout, residual=residual))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["pointwise", "grouped"])
def test_parts_of_larger_tensors_and_expanded_ones(name, axis):
    def part(tensor):
        own = axis % tensor.dim()
        larger = torch.cat([tensor * torch.nan, tensor, tensor * torch.nan], own)
        larger = lay_out(larger, "last") if tensor.dim() > 1 else larger
        return larger.narrow(own, tensor.shape[own], tensor.shape[own])

    def expanded(tensor):
        return tensor.narrow(axis % tensor.dim(), 0, 1).expand_as(tensor)

    layer = dataclasses.replace(HARD[name], bias=True, residual="last")
    for view in (part, expanded):
        check_fprop(layer, [view(tensor) for tensor in layer.tensors("cpu")])


def test_every_ragged_panel_and_tile():
    for count in range(1, 26):
        check_fprop(dense((count,), 1, count, 3 * count, batch=1, bias=True))


@pytest.mark.parametrize(
    "layer",
    [
        dense((8, 10), 2, 9, 12, stride=2),
        dense((8, 10), 4, 5, 7, stride=2, padding=1, groups=2, layout="first"),
        dense((9, 12), 3, 8, 8, stride=(2, 3), dilation=(3, 2), padding=((1, 2), (0, 3))),
        dense((4, 6, 5), 2, 4, 6, stride=2),
        dense((1, 2), 3, 4, 4, stride=3, padding=2),
        dense((6, 7), 1, 10, 3),
    ],
    ids=["upsampling", "grouped", "dilated", "volume", "phases without pixels", "pointwise"],
)
def test_transposed_layers(layer):
    check_transposed(layer)


@pytest.mark.parametrize("padding", [(0, 1), (0, (0, 2))])
def test_a_phase_with_as_many_pixels_as_the_source_in_another_shape(padding):
    """The source is 2x3, and a phase of one tap is 3x2."""
    check_transposed(dense((5, 4), 2, 4, 4, stride=2, padding=padding))


@pytest.mark.parametrize(
    ("terms", "activation", "layer"),
    [
        ("mean scale shift", "silu", HARD["grouped"]),
        ("gate", None, HARD["pointwise"]),
        ("beside", None, HARD["dilated"]),
        ("beside mean scale shift gate", "relu", dataclasses.replace(HARD["stem"], inputs=11)),
        ("", "relu", HARD["pointwise"]),
    ],
    ids=["norm", "gate", "concatenation", "everything", "activation"],
)
def test_a_fused_prologue_and_epilogue(terms, activation, layer):
    """The padding comes after the prologue, and so stays zero."""
    input, weight, *_ = layer.tensors("cpu")
    shape = (*input.shape[:2], 1, 1)
    shapes = {"mean": shape, "scale": (1, *shape[1:]), "shift": shape, "gate": shape}
    given = {name: torch.randn(shapes[name]) for name in terms.split() if name in shapes}
    if "beside" in terms:
        input, given["beside"] = input[:, :3], input[:, 3:].contiguous()
    prologue = Prologue(**given, activation=Activation.of(activation))
    output_shape = layer.geometry.output_shape
    addends = (torch.randn(output_shape[1]), layer.random(output_shape, "cpu", "last"))
    epilogue = Epilogue(None, *addends, Activation("hardswish") if activation else IDENTITY)
    with mock.patch("faltung.conv.planner._prologue_pass", side_effect=AssertionError):
        output = run_fused("direct", Pass.FPROP, layer, input, weight, prologue, epilogue)
    sums = reference.compute(Pass.FPROP, layer.geometry, prologue.apply(input.double()), weight)
    assert_close(output, epilogue.apply(sums))


@pytest.mark.parametrize("name", HARD)
def test_a_nan_stays_inside_its_windows(name):
    layer = HARD[name]
    input, weight, *_ = layer.tensors("cpu")
    input[(0, -1, *(size // 2 for size in layer.size))] = torch.nan
    input[(-1, 0, *[0] * len(layer.size))] = torch.nan
    output = layer.function()(input, weight, **layer.options, **OURS)
    expected = reference.compute(Pass.FPROP, layer.geometry, input, weight)
    assert torch.equal(output.isnan(), expected.isnan())


def test_a_nan_in_a_filter_stays_in_its_channel():
    input, weight, *_ = HARD["grouped"].tensors("cpu")
    weight[8, 0, 1, 1] = torch.nan  # The last of a group, which its vector repeats.
    output = faltung.conv2d(input, weight, **HARD["grouped"].options, **OURS)
    assert output.isnan().any((0, 2, 3)).nonzero().tolist() == [[8]]


@pytest.mark.parametrize("name", ["pointwise", "classifier", "grouped", "several slabs"])
def test_any_number_of_threads_gives_the_same_bits(on_threads, name):
    layer, results = HARD[name], []
    input, weight, bias, _ = layer.tensors("cpu")
    for count in (1, 2, 3, 16):
        on_threads(count)
        cache.clear()
        results.append(faltung.conv2d(input, weight, bias, **layer.options, **OURS))
    assert_close(results[0], reference.compute(Pass.FPROP, layer.geometry, input, weight, bias))
    assert all(torch.equal(results[0], other) for other in results[1:])


def test_several_callers_at_once(on_threads):
    on_threads(2)
    inputs, weight = torch.randn(12, 2, 20, 9, 8), torch.randn(36, 5, 3, 3)

    def run(input):
        return faltung.conv2d(input, weight, **HARD["grouped"].options, **OURS)

    expected = [run(input) for input in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), expected))


def test_long_sums_of_equal_terms_stay_accurate():
    output = faltung.conv2d(torch.full((1, 4096, 3, 3), 0.7), torch.ones(2, 4096, 3, 3), **OURS)
    assert (output / (0.7 * 9 * 4096) - 1).abs().max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "tiles_of", [compiler.AVX512, compiler.NEON, compiler.BASELINE], ids=lambda p: p.name
)
def test_each_instruction_sets_tiles(tiles_of):
    """LLVM maps vectors of any width onto this machine's."""
    with processors.with_tiles_of(tiles_of):
        for layer in HARD.values():
            check_passes(layer, "cpu", **OURS)
        test_every_ragged_panel_and_tile()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_layers(on_threads, seed):
    pick = Random(seed).choice
    on_threads((1, 2, 3, 16)[seed])
    for _ in range(40):
        axes = range(pick([1, 2, 2, 3]))
        size, taps, stride, dilation = (
            tuple(pick(choices) for _ in axes)
            for choices in ([1, 2, 5, 9, 14], [1, 2, 3], [1, 1, 2], [1, 1, 3])
        )
        layer = Layer(
            *(size, taps, stride, tuple((pick([0, 1, 3]), pick([0, 1, 3])) for _ in axes)),
            *(dilation, pick([1, 3]), pick([1, 1, 3]), pick([2, 8, 19, 130]), pick([2, 17, 70])),
            layout=pick(LAYOUTS),
            bias=pick([False, True]),
            residual=pick([None, *LAYOUTS]),
        )
        if min(layer.geometry.output_shape) > 0:
            check_passes(layer, "cpu", **OURS)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Layer((8, 8)), "needs several input and output channels in a group"),
        (dense((8, 8), 3, 2, 2, dtype=torch.float64), "needs torch.float32 on cpu"),
        (dense((3, 3), 3, 2**14, 2), "takes 1 to 131,072 values in a filter"),
    ],
)
def test_what_it_declines(layer, reason):
    with pytest.raises(faltung.ArgumentError, match=reason):
        check_fprop(layer)
