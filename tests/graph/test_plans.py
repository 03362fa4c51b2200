"""Frozen networks on a CPU, where each run of layers is one plan."""

import copy
import itertools
import math
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from small_models import Model, chain, conv, maps
from torch import fx, nn

import faltung
from faltung.conv import PreparedConv
from faltung.graph import strides
from faltung.graph.plans import joined, tiles
from faltung.graph.plans.builder import Builder
from faltung.runtime import executor, machines, memory
from faltung.runtime.layout import Operand, in_format
from faltung.runtime.plan import Buffer, Call, Launch, Plan
from faltung.runtime.torch_compat import tree_leaves

slow = pytest.mark.slow


@pytest.fixture
def plans(monkeypatch):
    """Each that is built for a run of layers."""
    found = []

    def build(plan, *others):
        found.append(plan)
        return executor.build(plan, *others)

    monkeypatch.setattr(joined, "executor", types.SimpleNamespace(build=build))
    return found


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def check(frozen, model, x):
    with torch.no_grad():
        expected = tree_leaves(copy.deepcopy(model).eval().double()(x.double()))
    for result, wanted in zip(tree_leaves(frozen(x)), expected, strict=True):
        wanted = wanted.float() if isinstance(wanted, torch.Tensor) else wanted
        torch.testing.assert_close(result, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def is_one_call(plans):
    return len(plans) == 1 and all(isinstance(step, Launch) for step in plans[0])


def with_non_finite(x):
    x = x.clone()
    x.view(-1)[[5, -7]] = torch.tensor([math.nan, math.inf])
    return x


def other_inputs(x):
    samples, channels, *size = x.shape
    larger = torch.randn(2 * samples + 2, channels, *(2 * n + 3 for n in size))
    sliced = larger[::2, :, *[slice(1, None, 2)] * len(size)]
    return [in_format(x, True), sliced, x[:1], x[:1].expand_as(x)]


def between_layers(step):
    """A linear map over the channels comes before the step, and more work of ours after it."""

    def forward(m, x):
        return [each * 2 for each in tree_leaves(step(m, m.first(x), x))]

    norm, prelu = nn.BatchNorm2d(4), nn.PReLU(4)
    return Model(forward, first=conv(taps=1), norm=norm, prelu=prelu).eval()


def written_through_a_view(m, y, x):
    y[:, 1:3] += x[:, :2]
    y[..., ::2] *= 3
    y[:] -= x
    y[:, 0] = x[0, 1, 0]
    return m.norm(y)


def squared_often(m, y, x):
    for _ in range(24):
        y = (y * y).sigmoid()
    return y


STEPS = {
    "broadcasts": lambda m, y, x: (y - x[:1, :, :1]) * x[..., :1] + x[:, None].sigmoid(),
    "numbers": lambda m, y, x: (1 - y) / x.shape[2] + (-y) ** 2 - y[0, 0, 0, 0].square(),
    "in place": lambda m, y, x: y.mul_(x).relu_().sub_(x).neg_(),
    "activations": lambda m, y, x: (m.prelu(y), F.glu(y, 1), m.norm(y).relu()),
    "idle": lambda m, y, x: F.dropout2d(y.to(x.dtype), training=False).type_as(x).detach(),
    "views": lambda m, y, x: (y.permute(0, 3, 1, 2), y.flatten(1), y.clone()[:, 1:, ::2]),
    "splits": lambda m, y, x: (y.chunk(2, 1), y.split([1, 3], 1), y.unbind(1)),
    "shapes of others": lambda m, y, x: (y[:, :1].expand_as(x), y.mT.reshape_as(x)),
    "cat": lambda m, y, x: [torch.cat([y, x, x * 2], axis) for axis in (0, 1, 2, -1)],
    "stack": lambda m, y, x: [torch.stack([y, x], axis) for axis in (0, 2, -1)],
    "writes": written_through_a_view,
    "pad": lambda m, y, x: [
        F.pad(y, (1, 2, 0, 3, 2, 1), value=-2.0),
        F.pad(y, (-1, 2, 1, -2)),
        F.pad(y, (0, 0)),
        F.pad(y, (2, 1, 1, 3), "replicate"),
        F.pad(y, (-1, 2, 3, -1), "replicate"),
    ],
    "upsampling": lambda m, y, x: [
        F.interpolate(y[:, 1:], scale_factor=(2.0, 3.0)),
        F.interpolate(y, (2 * x.shape[2], 3 * x.shape[3])),
        F.interpolate(y, scale_factor=3, mode="nearest-exact"),
        F.pixel_shuffle(y, 2),
    ],
    "pools": lambda m, y, x: [
        F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(y, 1, 3, ceil_mode=True),
        F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(y, 2, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(y, (3, 2), (1, 3), (1, 0), ceil_mode=True, divisor_override=5),
        y.mean((2, 3)),
    ],
    "a long formula": squared_often,
}


@pytest.mark.parametrize("name", STEPS)
def test_operators_stay_in_the_plan(plans, name):
    model, x = between_layers(STEPS[name]), maps()
    frozen = faltung.freeze(model, x)
    assert is_one_call(plans)
    assert "unchanged" not in repr(frozen)
    check(frozen, model, x)
    check(frozen, model, with_non_finite(x))


@slow
@pytest.mark.parametrize("name", STEPS)
def test_operators_take_other_inputs(name):
    model, x = between_layers(STEPS[name]), maps()
    frozen = faltung.freeze(model, x)
    for other in other_inputs(x):
        check(frozen, model, other)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, y, x: F.interpolate(y, (7, 11)),
        lambda m, y, x: F.interpolate(y, (3, 5), mode="nearest-exact"),
        lambda m, y, x: y[:, :1].expand(-1, 3, -1, -1).clone().sin_(),
        lambda m, y, x: x.shape[0] ** y,
        lambda m, y, x: torch.cat([y, y[:, :0]], 1),
    ],
    ids=["upsampling", "downsampling", "write to a broadcast", "power of a size", "empty slice"],
)
def test_what_is_left_to_torch(step):
    model, x = between_layers(step), maps()
    check(faltung.freeze(model, x), model, x)


def test_a_pool_after_a_norm_stays_in_the_plan(plans):
    def forward(m, x):
        y = F.silu(m.norm(x))
        return m.last(y * m.excite(y.mean((2, 3), keepdim=True)).sigmoid())

    layers = {name: conv(taps=1) for name in ("excite", "last")}
    model = Model(forward, norm=nn.BatchNorm2d(4), **layers)
    frozen = faltung.freeze(model, x := maps())
    assert is_one_call(plans)
    assert "graph_pooled" in repr(frozen)
    assert "unchanged" not in repr(frozen)
    check(frozen, model, x)


def test_a_run_may_be_given_only_sizes():
    def forward(m, x):
        return m.first(m.start.expand(x.shape[0], -1, -1, -1)).sin() + x

    model = Model(forward, first=conv(taps=1), start=nn.Parameter(maps()[:1]))
    frozen = faltung.freeze(model, maps())
    for samples in (2, 3):
        check(frozen, model, torch.randn(samples, 4, 6, 5))


def test_a_run_may_give_sizes():
    graph, aten = fx.Graph(), torch.ops.aten
    input = graph.placeholder("input")
    flat = graph.call_function(aten.flatten.using_ints, (input, 1))
    size = graph.call_function(aten.sym_size.int, (flat, 1))
    x = maps()
    input.meta["val"], flat.meta["val"] = x, x.flatten(1)
    whole = fx.GraphModule({}, graph)
    run = joined.Joined(whole, [input], [flat, size], [size, flat], memory.Arenas())
    torch.testing.assert_close([*run(x)], [x[0].numel(), x.flatten(1)])


def test_a_linear_layer_of_torchs_keeps_its_shape(monkeypatch):
    monkeypatch.setattr(PreparedConv, "algorithm", lambda *_: "torch")
    model, x = chain(nn.Linear(5, 7)), maps()
    check(faltung.freeze(model, x), model, x)


def test_a_result_of_torchs_may_be_part_of_a_buffer():
    x, cpu = maps(), torch.device("cpu")
    builder, layout = Builder(machines.describe(cpu), False), Operand.of(x)
    source, whole = Buffer("x", layout), Buffer.new("whole", layout)
    for start, function in enumerate((torch.sin, torch.cos)):
        call = Call(function, (source.narrow(0, start, 1),), (whole.narrow(0, start, 1),))
        builder.add(Plan([call]), {})
    result = executor.build(builder.plan, {"x": layout}, [whole], cpu)(x)
    torch.testing.assert_close(result, torch.stack([x[0].sin(), x[1].cos()]))


@pytest.mark.parametrize("layers", [1, 2])
def test_results_have_the_models_strides_without_a_copy_by_torch(layers, monkeypatch):
    model, x = chain(*(nn.Conv2d(24, 24, 3) for _ in range(layers))), torch.randn(2, 24, 11, 13)
    frozen = faltung.freeze(model, x)
    monkeypatch.setattr(strides, "copy_with", None)
    assert frozen(x).stride() == model(x).stride()
    check(frozen, model, x)


def test_results_are_their_own():
    def forward(m, x):
        y = m.first(x)
        return y[:, 1:3], y, x.transpose(1, 2), y.contiguous().flatten(1), m.first(y)

    model, x = Model(forward, first=conv(taps=1)), maps()
    frozen = faltung.freeze(model, x)
    results = frozen(x)
    kept = copy.deepcopy(results)
    later = frozen(maps())
    torch.testing.assert_close(results, kept, rtol=0, atol=0)
    pairs = itertools.combinations([x, *results, *later], 2)
    assert not any(itertools.starmap(memory.may_overlap, pairs))


def inverted_residual(dims=2, taps=3, gated=False, **options):
    def forward(m, x):
        y = F.relu6(m.depthwise(F.relu6(m.widen(x))))
        y = m.narrow(y * y.mean([*range(2, dims + 2)], keepdim=True).sigmoid() if gated else y)
        return y if options else y + x

    widen, narrow = conv(4, 24, 1, dims), conv(24, 4, 1, dims)
    depthwise = conv(24, 24, taps, dims, groups=24, **options)
    return Model(forward, widen=widen, depthwise=depthwise, narrow=narrow)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 4, 33, 9), {}),
        ((2, 4, 34, 9), {"taps": 5, "stride": 2}),
        pytest.param((9, 4, 2, 2), {}, marks=slow),
        pytest.param((2, 4, 33, 9), {"gated": True}, marks=slow),
        pytest.param((2, 4, 70, 5), {"dilation": 3, "padding": 3}, marks=slow),
        pytest.param((2, 4, 70, 5), {"taps": 2, "stride": 3}, marks=slow),
        pytest.param((2, 4, 40, 5), {"padding": 0}, marks=slow),
        pytest.param((2, 4, 130), {"dims": 1}, marks=slow),
        pytest.param((2, 4, 20, 4, 5), {"dims": 3}, marks=slow),
    ],
    ids=str,
)
def test_tiles(monkeypatch, plans, shape, options):
    model, x = inverted_residual(**options), torch.randn(shape)
    faltung.freeze(model, x)
    whole = plans.pop()
    monkeypatch.setattr(tiles, "_TILE_BYTES", 64)
    frozen = faltung.freeze(model, x)
    assert is_one_call(plans)
    assert len(plans[0]) > len(whole)
    for each in (x, in_format(x, True)):
        check(frozen, model, each)


def classifier():
    head = (nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    return chain(inverted_residual(), nn.GroupNorm(2, 4), nn.ReLU(), *head)


def test_a_warm_call_allocates_only_its_result(monkeypatch, plans):
    allocated, allocator = [], memory.allocator

    def counting(shape, *others):
        allocate = allocator(shape, *others)
        return lambda: allocated.append(shape) or allocate()

    monkeypatch.setattr(memory, "allocator", counting)
    frozen = faltung.freeze(classifier(), x := maps())
    allocated.clear()
    frozen(x)
    assert is_one_call(plans)
    assert [*map(math.prod, allocated)] == [6]


def test_an_empty_batch():
    model = inverted_residual()
    check(faltung.freeze(model, maps()), model, maps()[:0])


@slow
def test_several_callers_at_once():
    frozen = faltung.freeze(classifier(), maps())
    inputs = [torch.randn(2, 4, size, size) for size in (6, 40) for _ in range(4)]
    expected = [*map(frozen, inputs)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(frozen, inputs * 8)], expected * 8)


@slow
def test_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 16 * 1024)
    model, x = classifier(), torch.randn(3, 4, 90, 70)
    frozen = faltung.freeze(model, x)
    for count in (1, 3, 16, 2):
        threads(count)
        check(frozen, model, x)


@slow
def test_copies_and_files(tmp_path, plans):
    model, x = classifier(), maps()
    frozen = faltung.freeze(model, x)
    check(copy.deepcopy(frozen), model, x)
    frozen.save(tmp_path / "model")
    plans.clear()
    check(faltung.Frozen.load(tmp_path / "model"), model, torch.randn(3, 4, 9, 7))
    assert is_one_call(plans)


def shufflenet():
    models = pytest.importorskip("torchvision.models")
    return models.ShuffleNetV2([2, 2, 2], [24, 48, 96, 192, 64])


def densenet():
    return pytest.importorskip("torchvision.models").DenseNet(8, (2, 2), 16)


def resnext():
    resnet = pytest.importorskip("torchvision.models.resnet")
    return resnet.ResNet(resnet.Bottleneck, [1] * 4, groups=8, width_per_group=4)


@slow
@pytest.mark.parametrize("make", [shufflenet, densenet, resnext])
def test_published_networks_are_one_plan(plans, make):
    model, x = make(), torch.randn(2, 3, 64, 64)
    frozen = faltung.freeze(model, x)
    assert len(plans) == 1
    check(frozen, model, x)
