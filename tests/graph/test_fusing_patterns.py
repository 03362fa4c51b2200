"""The patterns that give a convolution its prologue and its epilogue, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import check, fused_layers, fusing_everything, operations, passes_are_dear
from small_models import Model, chain, conv, maps
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from faltung.conv import ConvOptions, fused, select
from faltung.fusion import stages
from faltung.fusion.activations import IDENTITY

NORMS = {"batch_norm", "instance_norm", "group_norm"}


def parts(graph):
    """For each fused layer, the fields of its prologue and of its epilogue."""
    return [
        {name for name, v in layer.prologue._asdict().items() if v not in (None, IDENTITY)}
        | {f"then {name}" for name in layer.epilogue.parts}
        for layer in fused_layers(graph)
    ]


NORMALISED = {"mean", "scale", "shift", "activation"}


@pytest.fixture
def in_kernels():
    with fusing_everything():
        yield


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize(
    ("norm", "dims"),
    [
        (lambda: nn.BatchNorm2d(4), 2),
        (lambda: nn.InstanceNorm3d(4, affine=True, track_running_stats=True), 3),
        (lambda: nn.GroupNorm(2, 4), 1),
    ],
    ids=["batch", "instance", "group"],
)
def test_a_norm_between_convolutions_is_never_stored(norm, dims):
    layers = (conv(dims=dims), norm(), nn.SiLU(True), nn.Dropout(0), conv(dims=dims, stride=2))
    graph = check(chain(*layers), maps(dims))
    assert parts(graph) == [{"then statistics"}, NORMALISED | {"then bias"}]
    assert not NORMS & set(operations(graph))


def test_stages_that_no_kernel_fuses_stay_in_the_graph():
    model = chain(conv(), nn.GroupNorm(2, 4), nn.GELU(), nn.ConvTranspose2d(4, 2, 3, 2))
    with passes_are_dear():
        graph = check(model, maps(), then="aot_eager")
    assert parts(graph) == [set(), NORMALISED | {"then bias"}]


def test_nothing_is_fused_where_it_would_not_pay():
    graph = check(chain(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv()), maps())
    assert not any(each & NORMALISED for each in parts(graph))
    assert "graph_whole_norm" in str(graph)


@pytest.mark.parametrize(("batch", "benchmark"), [(64, True), (64, False), (1, True)])
def test_a_long_pass_of_torchs_is_timed_if_cudnn_benchmarks(batch, benchmark, monkeypatch):
    monkeypatch.setitem(select._CAUTION, "torch", 1e3)
    monkeypatch.setattr(select, "_USUALLY_PLAUSIBLE", 1e6)
    shapes = ((batch, 64, 64, 256), (256, 3, 3, 256), (256,))
    x, w, bias = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in shapes)
    options = ConvOptions((1, 1), ((1, 1),) * 2, (1, 1), 1)
    layer = fused.Layer(
        x.movedim(3, 1), w.movedim(3, 1), options, epilogue=stages.Epilogue(bias=bias)
    )
    monkeypatch.setattr(fused.passes, "_CAUTION", 1e-3)
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        traced = make_fx(lambda: layer.run())().code
    assert ("fused_pass" in traced) == (benchmark and batch > 1)
    assert "'bias'" not in traced


@pytest.mark.usefixtures("in_kernels")
def test_a_norm_with_a_residual_is_one_pass():
    def block(m, x):
        y = m.norm(m.conv(x))
        y += x
        return F.relu(y, inplace=True)

    graph = check(Model(block, conv=conv(), norm=nn.BatchNorm2d(4)), maps())
    assert parts(graph) == [{"then statistics"}]
    assert "graph_normalize" in str(graph)
    assert "relu" not in operations(graph)


@pytest.mark.usefixtures("in_kernels")
def test_a_residual_that_is_the_norms_own_input():
    def block(m, x):
        x = m.first(x)
        x = m.second(m.norm(x).relu()) + x
        return m.norm(x) + x

    graph = check(Model(block, first=conv(), second=conv(), norm=nn.GroupNorm(1, 4)), maps())
    assert parts(graph)[1] == NORMALISED | {"then bias", "then residual", "then statistics"}


@pytest.mark.parametrize(
    "join", [torch.add, lambda a, b: b.relu() * a.relu()], ids=["residual", "activations"]
)
def test_a_shared_norm_updates_its_statistics_in_order(join):
    def block(m, x):
        return join(m.norm(m.conv(x)), m.norm(3 * x))

    check(Model(block, conv=conv(), norm=nn.BatchNorm2d(4)), maps())


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_norm_in_eval_is_an_epilogue_or_a_prologue(has_gradients):
    def block(m, x):
        return F.relu6(m.after(m.conv(m.before(x).tanh())) / 1.0 + x)

    transposed = nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2)
    model = Model(block, before=nn.BatchNorm2d(4), conv=transposed, after=nn.BatchNorm2d(4))
    with torch.set_grad_enabled(has_gradients):
        graph = check(model.eval(), maps() / 4)
    assert parts(graph) == [NORMALISED | {"then bias", "then residual", "then activation"}]


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize("has_gradients", [False, True])
def test_activations_ahead_and_a_residual_after(has_gradients):
    def block(m, x):
        y = m.first(F.leaky_relu(x, 0.1))
        return m.second(y * torch.sigmoid(y)) + x

    model = Model(block, first=conv(dims=1), second=conv(dims=1, padding=2, dilation=2))
    with torch.set_grad_enabled(has_gradients):
        graph = check(model, maps(1))
    last = {"then bias", "then residual"}
    training = [{"activation"}, {"shift", "activation"} | last]
    inference = [{"activation", "then bias", "then activation"}, last]
    assert parts(graph) == (training if has_gradients else inference)


def test_a_shortcut_leaves_its_bias_to_the_layer_that_adds_it():
    model = Model(lambda m, x: m.main(x) + m.shortcut(x), main=conv(), shortcut=conv(taps=1))
    with fusing_everything():
        assert parts(check(model, maps())) == [set(), {"then bias", "then residual"}]


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize("width", [1, 3])
def test_concatenation(width):
    model = Model(
        lambda m, x: m.second(torch.cat((m.first(x), x), 1)),
        first=conv(outputs=width),
        second=conv(4 + width),
    )
    graph = check(model, maps())
    assert "beside" in parts(graph)[1]
    assert "cat" not in operations(graph)


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize(("axis", "groups"), [(2, 1), (1, 2)])
def test_other_concatenations_stay(axis, groups):
    layer = conv(8 // axis, groups=groups)
    graph = check(Model(lambda m, x: m.conv(torch.cat((x, -x), axis)), conv=layer), maps())
    assert "cat" in operations(graph)


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize("is_training", [False, True])
def test_squeeze_and_excite(is_training):
    def block(m, x):
        x = F.silu(m.norm(m.first(x)))
        gate = m.excite(F.adaptive_avg_pool2d(x, 1).flatten(1)).sigmoid().view(-1, 4, 1, 1)
        return m.last(x * gate.expand_as(x))

    layers = {"first": conv(groups=4), "excite": nn.Linear(4, 4), "last": conv(taps=1)}
    model = Model(block, norm=nn.BatchNorm2d(4), **layers).train(is_training)
    with torch.set_grad_enabled(is_training):
        first, last = parts(graph := check(model, maps()))
    assert "then statistics" in first
    assert last == {"gate", "then bias"} | (NORMALISED if is_training else set())
    assert "adaptive_avg_pool2d" not in operations(graph)


def as_in_wan(m, x):
    return (
        F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=1) * 2.0 * m.gain + 0.0
    )


def as_in_convnext(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return m.gain * ((x - mean) / torch.sqrt(variance + 1e-6)) + m.norm.bias[:, None, None]


@pytest.mark.usefixtures("in_kernels")
@pytest.mark.parametrize(
    "norm",
    [
        as_in_wan,
        as_in_convnext,
        lambda m, x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5),
        lambda m, x: m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    ],
    ids=["normalize", "spelt out", "rms", "layer_norm"],
)
def test_a_norm_over_channels(norm):
    def block(m, x):
        of_all_parameters = m.gain.sum() + m.norm(x[0, :, 0, 0]).sum()
        return m.last(F.silu(norm(m, m.first(x)))) + 0 * of_all_parameters

    gain = nn.Parameter(torch.ones(4, 1, 1))
    model = Model(block, first=conv(), last=conv(), norm=nn.LayerNorm(4), gain=gain)
    first, last = fused_layers(graph := check(model, maps()))
    assert first.epilogue.statistics is stages.Statistics.PIXELS
    assert last.prologue.pixel_scale is not None
    assert not {"mean", "linalg_vector_norm", "silu"} & set(operations(graph))
