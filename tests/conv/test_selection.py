"""What "auto" picks, and what `explain` says about it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import faltung
from faltung.conv import depthwise

PASSES = ["forward", "input gradient", "weight gradient"]


def operands(device="cpu"):
    shapes = ((2, 8, 48, 48), (8, 1, 7, 7))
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

    dense = weight.expand(8, 8, 7, 7)
    choices = faltung.explain(faltung.conv2d, input, dense)
    assert {name: c.algorithm for name, c in choices.items()} == dict.fromkeys(PASSES, "torch")
    assert "depthwise needs one input or one output channel per group, not 8 and 8" in str(choices)
    assert calls_torch(input, dense)


def test_explain_prepares_nothing_and_checks_arguments():
    with mock.patch.object(depthwise, "prepare") as prepare:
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


def test_auto_leaves_to_torch_what_torch_runs_faster():
    input, weight = (
        torch.randn(2, 32, 56, 56).to(memory_format=torch.channels_last),
        torch.randn(32, 1, 3, 3),
    )
    choice = faltung.explain(faltung.conv2d, input, weight, groups=32)["forward"]
    assert choice.algorithm == "torch"
    assert "slower" in choice.passed_over["depthwise"]
