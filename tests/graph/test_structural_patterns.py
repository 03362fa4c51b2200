"""The patterns that restate a convolution, and the one layout for a region."""

import json
import math
import types

import pytest
import torch
import torch.nn.functional as F
from rewriting import check, fused_layers, operations, rewriting, rewritten
from torch import nn

from faltung.conv import fused
from faltung.graph.patterns import (
    interpolation,
    layout,
    layout_edges,
    padding,
    patches,
    upsampling,
)
from faltung.runtime.layout import in_format

CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
LAYOUT = [layout, layout_edges]


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.fixture
def always_pays(monkeypatch):
    """By the estimates, a test's small layers would mostly stay as they are."""
    monkeypatch.setattr(layout, "_PREFERENCE", math.inf)
    monkeypatch.setattr(patches, "_CAUTION", math.inf)
    monkeypatch.setattr(
        fused.Layer,
        "microseconds",
        property(lambda layer: float(layer.problem().geometry.multiply_adds)),
    )


def results(model, function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, (x, *model.parameters()), weights)


def checked(model, patterns, *shapes, **options):
    """The one graph, which has given the model's results and gradients for each shape."""
    model = model.double()
    run, graphs = rewriting(model, patterns, fullgraph=True, **options)
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if graphs else "default"):
            ours, expected = results(model, run, x), results(model, model, x)
        torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-9)
        assert ours[0].stride() == expected[0].stride()
    return graphs[-1]


def value(node):
    return node.meta["example_value"]


def upsamples(graph):
    return any("upsample" in name for name in operations(graph))


@pytest.mark.parametrize(
    ("shape", "factors", "mode", "options", "taps"),
    [
        ((2, 4, 5, 6), 2, "nearest", {"kernel_size": 3, "padding": 1}, (4, 4)),
        ((1, 4, 7), 3, "nearest-exact", {"kernel_size": 4, "padding": 1, "groups": 2}, (6,)),
        (
            (1, 4, 3, 4, 2),
            (1, 2, 2),
            "nearest",
            {"kernel_size": 3, "padding": (2, 0, 1)},
            (3, 4, 4),
        ),
    ],
)
def test_upsampling_becomes_a_transposed_layer(always_pays, shape, factors, mode, options, taps):
    layer = CONV[len(shape) - 2](4, 6, **options)
    model = nn.Sequential(nn.Upsample(scale_factor=factors, mode=mode), layer)
    graph = checked(model, [upsampling], shape)
    assert not upsamples(graph)
    assert [value(each.weight).shape[2:] for each in fused_layers(graph)] == [taps]


@pytest.mark.parametrize(
    ("resize", "options"),
    [
        ({"scale_factor": 2.1}, {}),  # whose sizes are those of 2
        ({"size": (8, 9)}, {}),
        ({"scale_factor": 2, "mode": "bilinear"}, {}),
        ({"scale_factor": 2}, {"padding": 1, "padding_mode": "reflect"}),
        ({"scale_factor": 2}, {"padding": 3}),
        ({"scale_factor": 2}, {"dilation": 2}),
    ],
)
def test_other_upsampling_stays(always_pays, resize, options):
    model = nn.Sequential(nn.Upsample(**resize), nn.Conv2d(2, 2, 3, **options))
    assert upsamples(checked(model, [padding, upsampling], (1, 2, 4, 4)))


@pytest.mark.parametrize(
    ("size", "resize", "is_gathered"),
    [
        ((3, 1, 4), {"scale_factor": 2, "mode": "trilinear"}, True),
        ((5, 4), {"size": (20, 7), "mode": "bilinear", "align_corners": False}, True),
        ((6, 5), {"scale_factor": (1.1, 2.7), "mode": "bilinear"}, True),
        ((7,), {"scale_factor": 3, "mode": "linear", "align_corners": True}, True),
        ((7,), {"scale_factor": 0.5, "mode": "linear"}, False),
        ((1,), {"scale_factor": 2, "mode": "linear", "align_corners": True}, False),
    ],
)
def test_linear_upsampling_gathers_its_gradient(size, resize, is_gathered):
    model = nn.Sequential(CONV[len(size)](2, 2, 1), nn.Upsample(**resize))
    x = in_format(torch.randn(2, 2, *size), channels_last=len(size) > 1)
    graph = check(model, x, patterns=[interpolation])
    assert any(node.target is interpolation.gathering for node in graph.nodes) == is_gathered


def test_upsampling_between_casts(always_pays):
    def function(x, layer):
        return layer(F.interpolate(x.float(), scale_factor=2.0, mode="nearest-exact").type_as(x))

    model, x = Calls(function, nn.Conv2d(4, 4, 3, padding=1)), torch.randn(1, 4, 5, 5).bfloat16()
    with torch.autocast("cpu"):
        result, graph = rewritten(model, x, patterns=[upsampling])
        torch.testing.assert_close(result, model(x), rtol=0.02, atol=0.02)
    assert fused_layers(graph)[0].input.op == "placeholder"


@pytest.mark.parametrize(
    ("shape", "amounts", "mode", "options", "expected", "taps"),
    [
        ((2, 3, 9), (4, 0), "constant", {"dilation": 2}, ((4, 0),), (3,)),
        (
            (2, 3, 6, 5),
            (0, 1, 0, 1),
            "constant",
            {"padding": 1, "stride": 2},
            ((1, 2),) * 2,
            (3, 3),
        ),
        ((2, 3, 6, 5), (2, 1, 0, 1), "reflect", {}, ((0, 1), (2, 1)), (3, 3)),
        ((1, 3, 1, 4, 4), (1, 1, 1, 1, 2, 0), "constant", {}, ((0, 0), (1, 1), (1, 1)), (1, 3, 3)),
        ((1, 3, 2), (3, 3), "constant", {"dilation": 3}, ((0, 0),), (1,)),
    ],
)
def test_padding_becomes_the_layers(always_pays, shape, amounts, mode, options, expected, taps):
    conv = CONV[len(shape) - 2](3, 4, 3, **options)
    graph = checked(Calls(lambda x, c: c(F.pad(x, amounts, mode)), conv), [padding], shape)
    (layer,) = fused_layers(graph)
    assert "pad" not in operations(graph)
    assert (layer.options.padding, value(layer.weight).shape[2:]) == (expected, taps)


def test_padding_is_taken_where_only_the_dropped_taps_pay(monkeypatch):
    def estimate(layer):
        is_padded = any(map(any, layer.options.padding))
        return layer.problem().geometry.multiply_adds * (1e6 + 1e6 * is_padded)

    monkeypatch.setattr(fused.Layer, "microseconds", property(estimate))
    model = Calls(lambda x, c: c(F.pad(x, (1, 1, 2, 0))), nn.Conv2d(2, 2, 3))
    (layer,) = fused_layers(checked(model, [padding], (1, 2, 1, 5)))
    assert value(layer.weight).shape[2:] == (1, 3)


@pytest.mark.parametrize(
    ("pad", "amount"),
    [(nn.ConstantPad2d(1, 0.5), 0), (nn.ReflectionPad2d(1), 1), (nn.ZeroPad2d((1, -1, 0, 0)), 0)],
)
def test_other_padding_stays(always_pays, pad, amount):
    model = nn.Sequential(pad, nn.Conv2d(2, 2, 3, padding=amount))
    assert "pad" in operations(checked(model, [padding], (1, 2, 5, 5)))


@pytest.mark.parametrize("kinds", [CONV, TRANSPOSED])
@pytest.mark.parametrize(("shape", "taps"), [((2, 3, 11), 4), ((2, 3, 5, 4, 7), (2, 1, 3))])
def test_patches_become_a_product(always_pays, kinds, shape, taps):
    graph = checked(kinds[len(shape) - 2](3, 5, taps, taps), [layout, patches], shape)
    (layer,) = fused_layers(graph)
    assert set(value(layer.weight).shape[2:]) == {1}


def network(dims):
    def function(x, first, norm, down, up, last):
        x = first(x).relu()
        deep = up(F.interpolate(down(F.silu(norm(x)).contiguous()), scale_factor=2.0))
        return last(F.pad(torch.cat([x, x + deep], 1), (2, 0) * dims))

    conv = CONV[dims]
    layers = (conv(3, 4, 3, padding=1), nn.GroupNorm(2, 4), conv(4, 4, 2, 2))
    return Calls(function, *layers, conv(4, 4, 3, padding=1), conv(8, 2, 3))


@pytest.mark.parametrize("dims", [1, 3])
def test_a_region_is_channels_last(always_pays, dims):
    def look(graph):
        seen.extend(
            (each.channels_last, each.traced.input.stride(1)) for each in fused_layers(graph)
        )

    seen = []
    checked(network(dims), [*LAYOUT, types.SimpleNamespace(rewrite=look)], (2, 3, *[4] * dims))
    assert seen == [(True, 1)] * 4


@pytest.mark.slow
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_one_graph_serves_other_sizes(always_pays, dims):
    shapes = [(batch, 3, *sizes[:dims]) for batch, sizes in ((5, (10, 12, 14)), (7, (16, 6, 22)))]
    patterns = [layout, padding, upsampling, patches, layout_edges]
    graph = checked(network(dims), patterns, *shapes, then="aot_eager", dynamic=True)
    assert not upsamples(graph)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [1, 3])
def test_inductor_keeps_the_layout_both_ways(always_pays, tmp_path, dims):
    model, x, seen = network(dims), torch.randn(2, 3, *[8] * dims), []
    run, _ = rewriting(model, LAYOUT, then="inductor")
    torch.testing.assert_close(
        results(model, run, x), results(model, model, x), atol=1e-3, rtol=1e-3
    )
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        results(model, run, x)
    profiler.export_chrome_trace(str(tmp_path / "trace"))
    for event in json.loads((tmp_path / "trace").read_text())["traceEvents"]:
        if maps := {"aten::convolution": 1, "aten::convolution_backward": 2}.get(event["name"]):
            seen += [strides[1] for strides in event["args"]["Input Strides"][:maps]]
    assert set(seen) == {1}, "of the layers that are left to torch"


def test_estimates_decide_on_a_gpu():
    def layers(model, *shape):
        model, x = model.to("meta", torch.bfloat16), torch.empty(shape, device="meta").bfloat16()
        with torch.no_grad():
            return fused_layers(rewritten(model, x)[1])

    decoder = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(512, 512, 3, padding=1))
    assert [each.options.stride for each in layers(decoder, 1, 512, 256, 256)] == [(2, 2)]
    volumes = nn.Sequential(*(nn.Conv3d(64, 64, 3, padding=1) for _ in range(3)))
    assert [each.channels_last for each in layers(volumes, 2, 64, 64, 64, 64)] == [True] * 3
    large = nn.Conv2d(128, 128, 31, padding=15, groups=128)
    assert not any(each.channels_last for each in layers(large, 64, 128, 56, 56))
