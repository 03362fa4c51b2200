"""The kernels, on each way in which a feature map is cut into columns, blocks and splits."""

import itertools
from random import Random

import emulator
import pytest
import torch
import torch.nn.functional as F
from helpers import GPU_DTYPES, LAYOUTS, lay_out
from norms import Case, check, eagerly, in_stages
from torch import bfloat16, float16, float32

import faltung
from faltung import norm
from faltung.conv.reference import error
from faltung.fusion.activations import DEFINITIONS
from faltung.runtime.cuda import nvrtc

QUICK = [
    Case("batch", (3, 24, 9, 11), activation="relu", residual=True, running=True),
    Case("batch", (17, 5, 7, 7), "first", activation="relu", residual=True, running=True),
    Case("group", (2, 12, 4, 30, 40), "first", bfloat16, "silu", groups=3),
]
WIDER = [
    Case("instance", (2, 32, 6, 10, 12), dtype=bfloat16, activation="leaky_relu"),
    Case("instance", (3, 6, 50), running=True, affine=False),
    Case("instance", (3, 6, 7, 7), "first", float16, running=True, vector_dtype=float16),
    Case("instance", (3, 8, 5, 4), training=False, activation="elu"),
    Case("batch", (2, 3, 40, 44), dtype=bfloat16, activation="gelu", residual=True),
    Case("batch", (3, 5, 33, 31), "first", running=True, residual=True),
    Case("batch", (2, 2100, 3, 3), dtype=float16, activation="hardswish"),
    Case("batch", (70, 10), running=True),
    Case("batch", (70, 10, 1, 1), "first", training=False, activation="relu6", residual=True),
    Case("batch", (4, 8, 5, 6), "sliced", running=True, activation="tanh", residual=True),
    Case("batch", (20, 8, 4, 4), "offset first", bfloat16, running=True),
    Case("group", (1, 320, 20, 9), groups=32, activation="silu"),
    Case("group", (1, 8, 3000), groups=1, affine=False),
    Case("group", (5, 600, 2), "offset last", groups=2),
    Case("group", (6, 12), groups=2),
    Case("group", (2, 16, 9, 8), "first", bfloat16, groups=4, output_dtype=float32),
    Case("group", (2, 16, 9, 8), "batch last", groups=16),
]
CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in WIDER)]


@pytest.mark.parametrize("function", [eagerly, in_stages])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_both_directions(backend, case, function):
    check(case, backend.device, function)


@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_running_statistics_with_gaps_in_eval(device, kind):
    check(Case(kind, (4, 8, 5, 6), "sliced", training=False), device)


@pytest.mark.slow
@pytest.mark.parametrize("activation", DEFINITIONS)
def test_each_activation(backend, activation):
    check(Case("group", (2, 8, 30), groups=2, activation=activation, residual=True), backend.device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_random_norms(backend, seed):
    pick = Random(seed).choice
    kind, groups = pick(["batch", "instance", "group"]), pick([1, 2, 3])
    size = pick([(37,), (64,), (7, 7), (12, 20), (3, 5, 8), (900,)])
    case = Case(
        *(kind, (pick([1, 2, 16, 19]), groups * pick([2, 4, 7, 24]), *size), pick(LAYOUTS)),
        *(pick(GPU_DTYPES), pick([None, "leaky_relu", "silu"]), pick([False, True])),
        groups=groups if kind == "group" else 1,
        running=kind != "group" and pick([False, True]),
    )
    check(case, backend.device, pick([eagerly, in_stages]))


@pytest.mark.parametrize("layout", ["last", pytest.param("first", marks=pytest.mark.slow)])
def test_a_large_mean_costs_no_more_digits_than_in_torch(backend, layout):
    x = torch.randn(2, 64, 30, 40, device=backend.device) + 3000
    x[:, :, 0, 0] = x[:, :, -1, -1] = 2900  # A kernel may take its first value for a pivot.
    expected = F.instance_norm(x.double())
    result = faltung.instance_norm(lay_out(x, layout))
    assert error(result, expected) <= 2 * error(F.instance_norm(x), expected)
    _, squares = norm.moments(lay_out(x, layout))
    assert error(squares.flatten(), 1200 * x.double().var((2, 3), correction=0).flatten()) < 1e-5


def test_a_flat_image_gives_the_bias_and_a_nan_stays_in_its_set(backend):
    x = lay_out(torch.full((2, 24, 9, 11), 1234.567, device=backend.device), "last")
    x[1, 5, 3, 3] = torch.nan
    expected = torch.zeros_like(x)
    expected[1, 4:8] = torch.nan
    torch.testing.assert_close(faltung.group_norm(x, 6), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_any_of_the_gradients_alone(backend, training):
    case = Case("batch", (3, 24, 9, 11), activation="relu", residual=True, training=training)
    gradient, *tensors = case.tensors(backend.device)
    expected = norm.reference.compute(case.norm, gradient, *tensors)
    for index, name in ((0, "input"), (1, "weight"), (2, "bias"), (5, "residual")):
        given = [*tensors[:index], leaf := tensors[index].detach(), *tensors[index + 1 :]]
        leaf.requires_grad_()
        eagerly(case.norm, *given).backward(gradient)
        assert error(leaf.grad, expected[f"grad_{name}"]) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile(architecture):
    with emulator.recording() as programs:
        for case, function in itertools.product(QUICK, (eagerly, in_stages)):
            gradient, x, *others = case.tensors("cpu")
            function(case.norm, x.requires_grad_(), *others).backward(gradient)
    assert len({program.name for program in programs}) == 7
    assert all(nvrtc.machine_code(program, architecture) for program in programs)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "case",
    [
        Case("instance", (1, 32, 64, 64, 64), dtype=bfloat16, activation="leaky_relu"),
        Case("batch", (128, 2048, 7, 7), dtype=bfloat16, activation="relu", residual=True),
        Case("batch", (32, 64, 57, 57), activation="silu", running=True),
        Case("group", (1, 128, 256, 256), groups=1, activation="silu"),
        Case("group", (70_000, 4, 3), dtype=float16, groups=2),
    ],
    ids=str,
)
def test_many_blocks_give_the_same_bits_every_time(case, layout):
    case.layout, runs = layout, []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check(case, "cuda"))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_feature_map_past_two_to_the_31(layout):
    """It repeats a small one, and so has that one's statistics."""
    small = torch.randn(2, 1, 8, 4096, device="cuda", dtype=bfloat16)
    repeated = small.expand(2, 2**15 + 8, 8, 4096).permute(0, 2, 1, 3)
    x, gradient = (lay_out(t, layout) for t in (repeated[0:1], repeated[1:2]))
    x = torch.cat([x, x]).requires_grad_()
    y = faltung.instance_norm(x, activation="silu")
    (dx,) = torch.autograd.grad(y, x, gradient.expand_as(y))
    leaf = small[0].double().requires_grad_()
    expected = F.silu(F.instance_norm(leaf))
    (expected_dx,) = torch.autograd.grad(expected, leaf, small[1].double())
    for sample, row in ((0, 0), (0, -1), (1, -1)):
        assert error(y[sample, :, row], expected[0]) < 5e-3
        assert error(dx[sample, :, row], expected_dx[0]) < 5e-3
