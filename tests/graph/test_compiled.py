"""`faltung.compile` changes nothing but time, whatever a model does around its convolutions."""

import contextlib
import copy
import importlib.metadata
import math
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from rewriting import check, errors, fused_layers, fusing_everything, operations, rewriting, step
from small_models import Model, chain, conv, maps
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.graph import compiled
from faltung.graph.patterns import layout

slow = pytest.mark.slow


@pytest.fixture
def in_kernels():
    with fusing_everything():
        yield


@pytest.fixture
def in_channels_last(in_kernels, monkeypatch):
    monkeypatch.setattr(layout, "_pays", lambda *_: True)


def block(**more):
    return {"first": conv(), "norm": nn.BatchNorm2d(4), "last": conv()} | more


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def writes_between_the_steps(m, x):
    y = m.first(x)
    z = F.leaky_relu(y.clone(), inplace=True)
    early = y + 1
    y[:, 0] *= 3
    return m.last(z) + m.last(early) + y


def writes_through_a_view(m, x):
    y = m.first(x)
    y.view(2, -1)[:, ::2].zero_()
    return m.last(m.norm(y))


def writes_to_a_copy(m, x):
    y = m.first(x)
    z = (y * 1).permute(0, 2, 3, 1).reshape(-1, 4)
    z.add_(1)
    z[0] = 5
    return m.last(y) + z.sum()


def keeps_a_view_of_what_it_overwrites(m, x):
    y = m.first(x)
    row = y[:, :, :1]
    return m.last(y.relu_()) + row


def overwrites_a_bias(m, x):
    bias = 2 * m.first.bias
    y = F.conv2d(x, m.first.weight, bias)
    bias[0] = 0
    return m.last(m.norm(y).relu()) + bias[:, None, None]


def sees_strides(m, x):
    y = m.norm(m.first(x))
    return m.last(y) + y.as_strided((5,), (7,), 3)


def returns_part_of_a_map(m, x):
    return m.last(m.norm(m.first(x)))[:, 1:, ::2].transpose(1, 3)


def stops_gradients(m, x):
    y = m.norm(m.first(x))
    with torch.no_grad():
        z = m.last(y.relu())
    return m.last(Doubled.apply(y)) * z + y.detach()


def checkpoints(m, x):
    return checkpoint(lambda x: m.last(m.norm(m.first(x)).relu()), x, use_reentrant=False)


@pytest.mark.usefixtures("in_channels_last")
@pytest.mark.parametrize("has_gradients", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(
    "forward",
    [
        writes_between_the_steps,
        writes_through_a_view,
        pytest.param(writes_to_a_copy, marks=slow),
        keeps_a_view_of_what_it_overwrites,
        pytest.param(overwrites_a_bias, marks=slow),
        pytest.param(sees_strides, marks=slow),
        pytest.param(returns_part_of_a_map, marks=slow),
        pytest.param(stops_gradients, marks=slow),
    ],
)
def test_what_patterns_must_not_disturb(forward, has_gradients):
    model = Model(forward, **block())
    if forward in (writes_between_the_steps, writes_to_a_copy, keeps_a_view_of_what_it_overwrites):
        del model.norm
    with torch.set_grad_enabled(has_gradients):
        assert fused_layers(check(model, maps()))


def fills_an_empty_map(m, x):
    y = torch.zeros_like(x)
    y[:, 1:] = m.first(x)[:, 1:]
    return m.last(y)


def reads_old_statistics(m, x):
    old = m.norm.running_mean.clone()
    return m.last(m.norm(m.first(x))) + old[:, None, None]


def reads_new_statistics(m, x):
    y = m.norm(m.first(x))
    new = 2 * m.norm.running_mean
    return (y + x).relu() + new[:, None, None]


def views_what_it_has_filled(m, x):
    y = m.first(x).contiguous(memory_format=torch.channels_last)
    return y.masked_fill_(x > 1, 0).permute(0, 2, 3, 1).view(-1, 4)


def takes_only_a_type(m, x):
    return m.last((x.double() + 1).type_as(m.norm(m.first(x))))


def rounds_to_8_bits(m, x):
    return m.first(x.to(torch.float8_e4m3fn).to(x.dtype).relu())


def has_rare_spellings(m, x):
    return m.first(x) * x.__eq__(x) * x.sum().mean(-1)


@pytest.mark.usefixtures("in_channels_last")
@pytest.mark.parametrize(
    "forward",
    [
        fills_an_empty_map,
        reads_old_statistics,
        reads_new_statistics,
        views_what_it_has_filled,
        takes_only_a_type,
        rounds_to_8_bits,
        has_rare_spellings,
    ],
)
def test_unusual_models_without_gradients(forward):
    with torch.no_grad():
        assert fused_layers(check(Model(forward, **block()), maps()))


@pytest.mark.usefixtures("in_channels_last")
def test_an_input_keeps_its_gradient_if_its_first_reader_has_none():
    def forward(m, x):
        def norm():
            return F.layer_norm(x.permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2)

        with torch.no_grad():
            target = F.conv2d(norm(), m.conv.weight)
        return m.conv(norm()) * target.mean()

    check(Model(forward, conv=conv()), maps())


@pytest.mark.usefixtures("in_channels_last")
@pytest.mark.parametrize("mode", [torch.enable_grad, pytest.param(torch.no_grad, marks=slow)])
def test_a_switch_of_gradients_where_they_are_off(mode):
    layer, x = conv(), maps().requires_grad_()
    run, graphs = rewriting(mode()(lambda x: layer(x)))
    with torch.no_grad():
        y = run(x)
    if mode is torch.no_grad:
        assert fused_layers(graphs[-1])
    else:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, layer(x))))


@slow
@pytest.mark.usefixtures("in_channels_last")
@pytest.mark.parametrize(
    ("size", "is_fused"),
    [
        (lambda n: int(1.5 * n), True),
        (lambda n: math.ceil(n / 2) * 3, True),
        (lambda n: round(1.3 * n), False),
    ],
    ids=["int", "ceil", "round"],
)
def test_dynamic_sizes_that_are_computed_in_floats(size, is_fused):
    def forward(m, x):
        y = F.interpolate(x, [*map(size, x.shape[2:])], mode="bilinear")
        return m.last(m.norm(m.first(y)).relu())

    graph = check(Model(forward, **block()), maps(), then="aot_eager", dynamic=True)
    assert bool(fused_layers(graph)) == is_fused


@pytest.mark.usefixtures("in_kernels")
def test_results_share_memory_as_the_models_do():
    def forward(m, x):
        y = m.conv(x)
        return x.clone(), x[0], y, y[1], y * 1

    x = maps()
    with torch.no_grad():
        copied, part, y, row, other = rewriting(Model(forward, conv=conv()))[0](x)
    storages = [each.untyped_storage().data_ptr() for each in (x, part, y, row, copied, other)]
    assert storages[0] == storages[1] != storages[2] == storages[3]
    assert len(set(storages)) == 4


@slow
@pytest.mark.usefixtures("in_channels_last")
def test_an_input_may_be_overwritten():
    def forward(m, x):
        y = x.relu()
        x.mul_(2)
        return m.conv(y) + m.conv(x)

    model, given = Model(forward, conv=conv()), maps()
    x, y = given.clone(), given.clone()
    with torch.no_grad():
        torch.testing.assert_close(rewriting(model, then="aot_eager")[0](x), model(y))
    assert torch.equal(x, y)


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize("kind", ["converted", pytest.param("subclass", marks=slow)])
def test_any_spelling_of_a_convolution(kind):
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight - self.weight.mean(), padding="same")

    last = Standardized(4, 4, 3, bias=False) if kind == "subclass" else conv(padding_mode="reflect")
    model = chain(conv(), nn.GroupNorm(2, 4), nn.ReLU(), last)
    graph = check(faltung.convert(model) if kind == "converted" else model, maps())
    assert fused_layers(graph)[-1].prologue.mean is not None


@slow
@pytest.mark.usefixtures("in_kernels")
def test_graph_breaks():
    def forward(m, x):
        y = m.first(x)
        torch._dynamo.graph_break()
        y = m.norm(y.view(2, 4, 5, 6))
        return m.last(y) * (2 if y.sum() > -1e9 else 3)

    check(Model(forward, **block()), maps(), fullgraph=False)


@slow
@pytest.mark.usefixtures("in_kernels")
def test_sizes_that_depend_on_data():
    def forward(m, x):
        y = m.first(x)
        return m.last(y.relu()) + y[x > 1].sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(Model(forward, first=conv(), last=conv()), maps(), then="aot_eager")


@slow
def test_transforms_and_changes_of_shape_in_place_are_left_alone():
    layer, x = conv(), maps()
    for function in (
        torch.func.grad(lambda x: layer(x).square().sum()),
        lambda x: layer(x).unsqueeze_(0),
    ):
        with fusing_everything():
            run, graphs = rewriting(function)
            torch.testing.assert_close(run(x), function(x))
        assert not any(map(fused_layers, graphs))


@slow
@pytest.mark.usefixtures("in_kernels")
def test_autocast_and_a_block_without_it():
    def forward(m, x):
        y = m.last(m.norm(m.first(x)).relu())
        with torch.autocast("cpu", enabled=False):
            return m.exact(y.to(x.dtype).relu())

    model, x = Model(forward, **block(exact=conv())), maps()
    exact = step(copy.deepcopy(model).double(), x.double())
    with torch.autocast("cpu"):
        eager = errors(step(copy.deepcopy(model), x), exact)
        run, graphs = rewriting(model, then="aot_eager", fullgraph=True)
        found = step(model, x, run=run)
        assert torch.is_autocast_enabled("cpu")
        assert torch.is_autocast_cache_enabled()
    assert found["output"].dtype == torch.float32
    assert max(errors(found, exact).values()) < 2 * max(eager.values())
    assert fused_layers(graphs[-1])[1].prologue.mean is not None
    assert "batch_norm" not in operations(graphs[-1])


def u_net():
    def forward(m, x):
        skip = m.stem(x)
        y = m.up(m.down(skip))
        y = m.last(torch.cat([y[..., : x.shape[2], : x.shape[3]], skip], 1))
        return (m.norm(y) + skip).relu_().view(x.shape[0], -1)

    stem = nn.Sequential(conv(), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.1), conv())
    down = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv(stride=2))
    up = nn.ConvTranspose2d(4, 4, 4, 2, 1)
    return Model(forward, stem=stem, down=down, up=up, last=conv(8), norm=nn.BatchNorm2d(4))


def assert_like_float64(model, run, x, limit=3e-5):
    exact = step(copy.deepcopy(model).double(), x.double())
    found = errors(step(model, x, run=run), exact)
    assert all(error < limit for error in found.values()), found


@pytest.fixture(params=["by cost", "fused"])
def fresh(request):
    """Inductor's cache does not know that a test has changed the estimates."""
    torch.compiler.reset()
    counters.clear()
    with contextlib.ExitStack() as stack:
        if request.param == "fused":
            stack.enter_context(fusing_everything())
            stack.enter_context(torch.compiler.config.patch(cache_key_tag="fusing everything"))
        yield


@slow
@pytest.mark.usefixtures("fresh")
def test_it_makes_a_decorator_from_options():
    model = conv()
    assert_like_float64(model, faltung.compile(fullgraph=True)(model), maps())
    assert counters["stats"]["unique_graphs"] == 1


@slow
@pytest.mark.usefixtures("fresh")
def test_one_graph_serves_all_sizes(device):
    model = u_net().to(device)
    run = faltung.compile(model, dynamic=True, fullgraph=True)
    for size in [(3, 4, 10, 12), (5, 4, 14, 18), (2, 4, 22, 6)]:
        assert_like_float64(model, run, torch.randn(size, device=device))
    assert counters["stats"]["unique_graphs"] == 1


@slow
@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_and_inference_with_inductors_cache(device, mode):
    model = u_net().to(device)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        run = faltung.compile(model, mode=mode, fullgraph=True)
        for _ in range(3):
            assert_like_float64(model.train(), run, maps().to(device))
        with torch.inference_mode():
            assert_like_float64(model.eval(), run, maps().to(device))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


@slow
@pytest.mark.usefixtures("fresh")
def test_freezing(device):
    model = chain(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv(), nn.GroupNorm(2, 4)).to(device)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert_like_float64(model.eval(), faltung.compile(model), maps().to(device))


@slow
@pytest.mark.usefixtures("fresh")
def test_a_checkpoint_is_rewritten_and_updates_statistics_as_under_torch_compile(device):
    model, x = Model(checkpoints, **block()).to(device), maps().to(device)
    twin = copy.deepcopy(model)
    expected = step(twin, x, run=torch.compile(twin, backend="aot_eager"))
    found = errors(step(model, x, run=faltung.compile(model, fullgraph=True)), expected)
    assert max(found.values()) < 3e-5, found
    run, graphs = rewriting(model, then="aot_eager")
    run(x)
    assert "batch_norm" not in graphs[0].owning_module.wrap_body_0.code


class Tagged(torch.Tensor):
    pass


@slow
@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize("kind", ["traced", "MetaTensor"])
def test_an_input_of_a_subclass(device, kind):
    model = chain(conv(), nn.GroupNorm(2, 4), conv()).to(device)
    x = maps().to(device, memory_format=torch.channels_last)
    wrap = Tagged if kind == "traced" else pytest.importorskip("monai.data").MetaTensor
    run = faltung.compile(model)
    assert_like_float64(model, lambda x: run(x.as_subclass(wrap)), x)
    with torch.no_grad():
        assert type(run(x.as_subclass(wrap))) is wrap


@pytest.mark.usefixtures("fresh")
def test_monais_network_is_one_graph_unless_the_metadata_may_be_read(monkeypatch):
    monai, graphs, seen = pytest.importorskip("monai"), [], []
    monkeypatch.setattr(compiled, "backend", lambda graph, _: graphs.append(graph) or graph)
    model = monai.networks.nets.UNet(2, 1, 2, (4, 8), (2,))
    x = monai.data.MetaTensor(torch.randn(2, 1, 8, 8), affine=3 * torch.eye(4))
    run, expected = faltung.compile(model), model(x)
    result = run(x=x)
    assert (len(graphs), type(result), result.requires_grad) == (1, type(x), True)
    assert torch.equal(result, expected)
    assert torch.equal(result.affine, x.affine)
    model.register_forward_pre_hook(torch.compiler.disable(lambda _, given: seen.extend(given)))
    with torch.compiler.set_stance("force_eager"):
        run(x)
    assert type(seen[0]) is type(x)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["faltung"]
    assert importlib.metadata.EntryPoint("faltung", value, "").load() is compiled.backend


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (3, {}, "model must be"),
        (abs, {"backend": "inductor"}, "backend cannot"),
        (abs, {"mode": "fastest"}, "mode and options"),
        (abs, {"options": {"no_such": 1}}, "mode and options"),
    ],
)
def test_bad_arguments(model, options, words):
    with pytest.raises(faltung.ArgumentError, match=words):
        faltung.compile(model, **options)
