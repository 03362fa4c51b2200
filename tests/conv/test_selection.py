"""What "auto" picks, and what `explain` says about it."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import faltung
from faltung.conv import autotune, select
from faltung.conv.algorithms import depthwise
from faltung.runtime import cache

COSTS = runpy.run_path(Path(__file__).parents[2] / "benchmarks/costs.py")
PASSES = ["forward", "input gradient", "weight gradient"]


def operands(device="cpu"):
    shapes = ((64 if device == "cuda" else 2, 8, 96, 96), (8, 1, 7, 7))
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def calls_torch(*tensors, **options):
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profiler:
        faltung.conv2d(*tensors, **options).sum().backward()
    return any(event.name.startswith("aten::conv") for event in profiler.events())


def test_explain_tells_what_runs(device):
    input, weight = operands(device)
    choices = faltung.explain(faltung.conv2d, input, weight, groups=8)
    assert {name: c.algorithm for name, c in choices.items()} == dict.fromkeys(PASSES, "depthwise")
    assert not calls_torch(input, weight, groups=8)

    input, dense = input.double(), weight.double().expand(8, 8, 7, 7)
    choices = faltung.explain(faltung.conv2d, input, dense)
    assert {name: c.algorithm for name, c in choices.items()} == dict.fromkeys(PASSES, "torch")
    assert "depthwise needs one input or one output channel per group, not 8 and 8" in str(choices)
    assert calls_torch(input, dense)


def test_explain_prepares_nothing_and_checks_arguments():
    with mock.patch.object(depthwise, "plan") as prepare:
        choices = faltung.explain(
            faltung.conv2d_weight, operands()[0], (8, 1, 1, 1), operands()[0], groups=8
        )
    prepare.assert_not_called()
    assert list(choices) == ["forward", "input gradient", "grad_output gradient"]
    with pytest.raises(faltung.ArgumentError, match="stride must be at least 1"):
        faltung.explain(faltung.conv2d, *operands(), stride=0, groups=8)
    with pytest.raises(faltung.ArgumentError, match="one of faltung's convolutions"):
        faltung.explain(F.conv2d, *operands())


def test_disabling_affects_auto_alone_and_at_once(monkeypatch):
    tensors = operands()
    assert not calls_torch(*tensors, groups=8)
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    assert calls_torch(*tensors, groups=8)
    assert "FALTUNG_DISABLE" in str(faltung.explain(faltung.conv2d, *tensors, groups=8))
    assert not calls_torch(*tensors, groups=8, algorithm="depthwise")
    monkeypatch.setenv("FALTUNG_DISABLE", "0")
    assert not calls_torch(*tensors, groups=8)


def test_the_least_estimate_wins_and_explain_shows_it():
    def explained(taps):
        input = torch.empty(8, 96, 56, 56).to(memory_format=torch.channels_last)
        return faltung.explain(faltung.conv2d, input, torch.empty(96, 1, taps, taps), groups=96)[
            "forward"
        ]

    small, large = explained(2), explained(13)
    assert (small.algorithm, large.algorithm) == ("torch", "depthwise")
    assert "slower" in small.passed_over["depthwise"]
    assert min(large.estimates, key=large.estimates.get) == "depthwise"
    assert f"torch {large.estimates['torch']:,.0f} µs" in str(large)


def test_a_plain_pass_counts_against_an_algorithm_that_needs_it():
    x, w = (
        torch.empty(s, dtype=torch.bfloat16, device="meta")
        for s in ((32, 64, 56, 56), (64, 64, 3, 3))
    )
    plain, fused = (
        faltung.explain(faltung.conv2d, x, w, activation=a)["forward"].estimates
        for a in (None, "silu")
    )
    assert fused["implicit_gemm"] == plain["implicit_gemm"]
    assert fused["torch"] > plain["torch"] + 5


def test_training_stays_torchs_where_our_node_would_cost_more_than_it_gains(monkeypatch):
    monkeypatch.setattr(select, "_TRAINING_OVERHEAD", 1e9)
    tensors = operands()
    assert (
        "in training"
        in faltung.explain(faltung.conv2d, *tensors, groups=8)["forward"].passed_over["depthwise"]
    )
    assert faltung.conv2d(*tensors, groups=8).grad_fn.name() == "ConvolutionBackward0"
    with torch.no_grad():
        assert (
            faltung.explain(faltung.conv2d, *tensors, groups=8)["forward"].algorithm == "depthwise"
        )


def on_a_gpu(*shapes, requires_grad=False):
    return [
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=requires_grad)
        for shape in shapes
    ]


def algorithms(*tensors, **options):
    choices = faltung.explain(faltung.conv2d, *tensors, **options)
    return [choice.algorithm for choice in choices.values()]


def test_gradients_that_would_be_torchs_are_explained_so():
    small, large = (on_a_gpu((batch, 96, 28, 28), (96, 1, 7, 7)) for batch in (8, 256))
    assert algorithms(*small, groups=96) == ["depthwise", "torch", "torch"]
    assert algorithms(*large, groups=96) == ["depthwise"] * 3


def test_explain_knows_what_runs_apart_or_in_torch():
    x, w = operands()
    plain, apart = (
        faltung.explain(faltung.conv2d, x, w, groups=8, activation=each) for each in (None, "gelu")
    )
    assert apart == plain
    seen = []
    torch.vmap(lambda each: seen.extend(algorithms(each, w, groups=8)) or each)(x)
    assert seen == ["torch"] * 3


def test_an_unknown_card_keeps_depthwise_where_a_dense_kernel_would_win(monkeypatch):
    tensors, options = on_a_gpu((64, 16, 56, 56), (256, 1, 3, 3)), {"stride": 2, "groups": 16}
    estimates = {"implicit_gemm": 10, "depthwise": 30, "torch": 500}
    monkeypatch.setattr(select, "_estimate", lambda name, *_: estimates[name])
    assert algorithms(*tensors, **options)[0] == "implicit_gemm"
    monkeypatch.setattr(select, "MEASURED_CARDS", ())
    assert algorithms(*tensors, **options)[0] == "depthwise"


def test_times_replace_the_estimates_in_training_too(monkeypatch):
    tensors = on_a_gpu((64, 64, 56, 56), (64, 64, 3, 3), requires_grad=True)
    monkeypatch.setattr(select, "_USUALLY_PLAUSIBLE", 100)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert "first call times" in str(faltung.explain(faltung.conv2d, *tensors))
        for ours, expected in ((100, "implicit_gemm"), (999, "torch")):
            times = {"torch": 1000, "implicit_gemm": ours}
            with mock.patch.object(autotune, "times", return_value=times):
                assert algorithms(*tensors) == [expected] * 3


def test_many_channels_onto_one_are_not_read_channels_last():
    x, w = on_a_gpu((2, 32, 64, 64, 64), (1, 32, 3, 3, 3))
    x = x.contiguous(memory_format=torch.channels_last_3d)
    with mock.patch.object(depthwise.cuda, "work", wraps=depthwise.cuda.work) as work:
        faltung.explain(faltung.conv3d, x, w)
    assert not any(c.args[0].channels_last for c in work.call_args_list if c.args[0].fan_in == 32)


@pytest.mark.parametrize(
    "path", COSTS["sweeps"]() + COSTS["sweeps"](fresh=True), ids=lambda p: p.stem
)
def test_auto_chooses_well_on_the_recorded_sweeps(path):
    """A change of an amount needs `python benchmarks/costs.py fit`."""
    score = COSTS["score"](COSTS["contests"](path))
    assert score.time < 1.06
    assert score.near_the_best > 0.85 * score.passes
    assert score.losses < 0.07 * score.passes


@pytest.mark.parametrize("caller", ["freeze", "enable"])
def test_candidates_are_timed_whoever_is_watching(device, caller, monkeypatch, tmp_path):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(select, "_worth_timing", lambda *_: ("depthwise", "torch"))
    monkeypatch.setattr(autotune, "_measure", timing := mock.Mock(wraps=autotune._measure))
    if device == "cpu":  # Everything but the events is the same.
        torch.compiler.reset()  # Its import needs the real class.
        event = mock.Mock(elapsed_time=lambda end: 1.0)
        monkeypatch.setattr(torch, "Event", lambda *_, **__: event)
        monkeypatch.setattr(autotune, "_HEAD_START_BYTES", 1)
        monkeypatch.setattr(autotune, "times", lambda *a: a[3] and autotune._measure(*a[:3]))
    layer = torch.nn.Conv2d(8, 8, 5, groups=8, device=device).requires_grad_(False)
    expected = layer(x := torch.randn(2, 8, 12, 12, device=device))
    if caller == "freeze":
        result = faltung.freeze(layer, x)(x)
    else:
        with faltung.enable():
            result = layer(x)
    torch.testing.assert_close(result, expected)
    assert timing.called


@pytest.mark.gpu
def test_an_unknown_card_times_its_candidates_once(monkeypatch, tmp_path):
    x, w = (
        torch.randn(s, dtype=torch.bfloat16, device="cuda")
        for s in ((64, 3, 224, 224), (64, 3, 7, 7))
    )

    def explained():
        return faltung.explain(faltung.conv2d, x, w, stride=2)["forward"]

    monkeypatch.setattr(select, "MEASURED_CARDS", ())
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    assert "cudnn.benchmark" in explained().passed_over["implicit_gemm"]
    state = torch.cuda.get_rng_state()
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
        mock.patch.object(autotune, "_measure", wraps=autotune._measure) as timing,
    ):
        for _ in range(2):
            cache.clear()  # as in a new process
            result = faltung.conv2d(x, w, stride=2)
        assert (timing.call_count, explained().algorithm) == (1, "implicit_gemm")
    assert torch.equal(result, faltung.conv2d(x, w, stride=2, algorithm="implicit_gemm"))
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert len(list(tmp_path.glob("times-*"))) == 1
