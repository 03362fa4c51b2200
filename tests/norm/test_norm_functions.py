"""The public functions among torch's other features."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import lay_out
from norms import Case, check, in_stages
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import faltung
from faltung import ArgumentError
from faltung.norm import operator, reference, vendor

CASES = [
    Case("batch", (3, 24, 9, 11), activation="relu", residual=True, running=True),
    Case("instance", (3, 6, 50), activation="silu", residual=True, running=True),
    Case("group", (2, 12, 5, 6), "first", activation="silu", groups=3),
    Case("batch", (3, 24, 9, 11), activation="relu", training=False),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def test_torchs_functions_take_a_bias_without_a_weight(device):
    x = torch.randn(2, 4, 5, dtype=torch.float64, device=device)
    bias = x.new_zeros(4, requires_grad=True)
    by_batch = faltung.batch_norm(x, None, None, bias=bias, training=True)
    for y in (by_batch, faltung.instance_norm(x, bias=bias), faltung.group_norm(x, 2, bias=bias)):
        assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [10] * 4


def public(norm, x, weight, bias, running_mean, running_var, residual):
    fused = {"residual": residual, "activation": norm.activation}
    if norm.kind == "group":
        return faltung.group_norm(x, norm.groups, weight, bias, norm.eps, **fused)
    function = faltung.batch_norm if norm.kind == "batch" else faltung.instance_norm
    return function(x, running_mean, running_var, weight, bias, *norm[2:5], **fused)


@each_case
def test_they_run_our_kernels_also_under_autocast_and_keep_the_format(device, case, norm_passes):
    for _ in range(2):  # The second call finds the first one's route.
        with torch.autocast(device):
            output = check(case, device, public)["output"]
        assert output.stride() == lay_out(output, case.layout).stride()
    assert norm_passes == ["forward", "backward"] * 2


@each_case
def test_torch_runs_float64_and_all_that_is_disabled(case, norm_passes, monkeypatch):
    gradient, *tensors = (t if t is None else t.double() for t in case.tensors("cpu"))
    expected = reference.compute(case.norm, gradient, *tensors)["output"]
    assert_close(public(case.norm, *tensors), expected)
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    output = check(case, "cpu", public)["output"]
    assert (norm_passes, output.stride()) == ([], lay_out(output, case.layout).stride())


def test_torchs_instance_norm_gets_a_gradient_that_it_can_read():
    x, gradient = torch.randn(2, 1, 7, 7, 40, dtype=torch.float64).movedim(-1, 2)
    results = [
        torch.autograd.grad(function(x.requires_grad_()), x, given)
        for function, given in (
            (faltung.instance_norm, gradient),
            (F.instance_norm, gradient.contiguous()),
        )
    ]
    assert_close(*results)


@each_case
def test_second_derivatives(device, case):
    def penalty_gradients(function, dtype):
        torch.manual_seed(0)
        gradient, *given = (t if t is None else t.to(dtype) for t in case.tensors(device))
        leaves = [tensor.requires_grad_() for tensor in (*given[:3], gradient)]
        residual = given[0].sin() if case.residual else None  # which depends on the input
        output = function(case.norm, *given[:5], residual)
        first = torch.autograd.grad(output, leaves[:3], gradient, create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        return [*first, *torch.autograd.grad(penalty, leaves, materialize_grads=True)]

    expected = penalty_gradients(vendor.run, torch.float64)
    for result, wanted in zip(penalty_gradients(public, torch.float32), expected, strict=True):
        assert (result - wanted).norm() <= 1e-4 * wanted.norm()


def test_transforms_subclasses_meta_tensors_and_empty_batches():
    class Subclass(torch.Tensor):
        pass

    x, tangent = torch.randn(2, 3, 4, 5)
    results = []
    for function in (faltung.group_norm, F.group_norm):
        run = functools.partial(function, num_groups=2)
        leaf = x.clone().requires_grad_()
        results.append([
            torch.func.vmap(run)(torch.stack([x, tangent])),
            torch.func.jvp(run, (x,), (tangent,)),
            torch.func.grad(lambda x, run=run: run(x).sin().sum())(x),
            torch.autograd.grad(run(leaf), leaf, torch.stack([x, tangent]), is_grads_batched=True),
            run(x[:0]),
        ])  # fmt: skip
    assert_close(*results)
    assert type(faltung.group_norm(x.as_subclass(Subclass), 2)) is Subclass
    meta = lay_out(x, "last").to("meta").requires_grad_()
    faltung.group_norm(meta, 2, activation="silu").sum().backward()
    assert meta.grad.stride() == meta.stride()


def test_a_residual_broadcasts_and_takes_the_inputs_type():
    x, residual = torch.randn(2, 4, 5), torch.randn(4, 1, dtype=torch.bfloat16, requires_grad=True)
    result = faltung.group_norm(x, 2, residual=residual, activation=torch.nn.LeakyReLU(0.3))
    expected = F.leaky_relu(F.group_norm(x, 2) + residual, 0.3)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sum(), residual) for y in (result, expected)))


def test_a_trace_has_one_operator_in_each_direction_and_an_export_has_torchs():
    case = CASES[2]
    gradient, *tensors = case.tensors("cpu")
    both = functools.partial(reference.outcome, functools.partial(public, case.norm))
    graph = make_fx(lambda *given: both(*given))(gradient, *tensors).graph
    ours = [str(node.target) for node in graph.nodes if "faltung" in str(node.target)]
    assert ours == ["faltung.norm_forward.default", "faltung.norm_backward.default"]

    class Model(torch.nn.Module):
        def forward(self, x):
            return faltung.group_norm(x, 3, activation="silu")

    assert "ops.faltung" not in str(torch.export.export(Model(), (tensors[0],)).graph)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@each_case
def test_one_compiled_graph_serves_all_sizes(device, case, compiler, norm_passes):
    torch.compiler.reset()
    norm = case.norm
    compiled = torch.compile(
        lambda *tensors: public(norm, *tensors), backend=compiler, fullgraph=True, dynamic=True
    )
    check(case, device, lambda _, *tensors: compiled(*tensors))
    larger = Case(**vars(case) | {"shape": (7, case.shape[1], *(n + 8 for n in case.shape[2:]))})
    with torch.compiler.set_stance("fail_on_recompile"):
        check(larger, device, lambda _, *tensors: compiled(*tensors))
    assert norm_passes == (["forward", "backward"] if case.training else ["apply", "sums"]) * 2


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_inductor_compiles_the_stages(device, case, norm_passes):
    torch.compiler.reset()
    opaque = torch.compiler.allow_in_graph(lambda *tensors: in_stages(case.norm, *tensors))
    compiled = torch.compile(lambda *tensors: opaque(*tensors), fullgraph=True, dynamic=True)
    check(case, device, lambda _, *tensors: compiled(*tensors))
    assert norm_passes == ["moments", "coefficients", "apply", "sums"]


@pytest.mark.slow
def test_the_operators_keep_their_promises(device):
    case = CASES[0]
    gradient, x, *vectors, residual = case.tensors(device)
    text = case.norm.text
    moments = operator.run("moments", text, (), x)
    output, table = operator.run("forward", text, (), x, *vectors, residual)
    calls = {
        "moments": (x, text, []),
        "coefficients": (*moments, *vectors, text, [99]),
        "apply": (x, *table[:3], residual, text, []),
        "forward": (x, *vectors, residual, text, []),
        "sums": (gradient, x, *table[:3], output, text, []),
        "backward": (gradient, x, *vectors[:2], table, output, text, [1, 0, 1]),
    }
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.faltung, f"norm_{name}"), arguments)
        assert set(results.values()) == {"SUCCESS"}


X, C = torch.ones(2, 4, 3), torch.ones(4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("input", lambda: faltung.group_norm(X.numpy(), 2)),
        ("input", lambda: faltung.group_norm(None, 2)),
        ("input", lambda: faltung.group_norm(X.int(), 2)),
        ("input", lambda: faltung.group_norm(C, 2)),
        ("input", lambda: faltung.instance_norm(X[..., :1])),
        ("input", lambda: faltung.batch_norm(X[:1, :, 0], C, C, training=True)),
        ("num_groups", lambda: faltung.group_norm(X, 3)),
        ("num_groups", lambda: faltung.group_norm(X, 0)),
        ("num_groups", lambda: faltung.group_norm(X, [2])),
        ("weight", lambda: faltung.group_norm(X, 2, C[:3])),
        ("bias", lambda: faltung.group_norm(X, 2, C, C.to("meta"))),
        ("eps", lambda: faltung.group_norm(X, 2, eps=-1)),
        ("momentum", lambda: faltung.batch_norm(X, C, C, momentum=None)),
        ("running_mean", lambda: faltung.batch_norm(X, None, None)),
        ("running_mean", lambda: faltung.batch_norm(X, C, None, training=True)),
        ("residual", lambda: faltung.group_norm(X, 2, residual=C)),
        ("activation", lambda: faltung.group_norm(X, 2, activation="rellu")),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ArgumentError, match=f"^{name} "):
        call()
