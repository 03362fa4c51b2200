"""What spares the host in compiled code: batched casts, and calls past the dispatcher."""

import itertools
from unittest import mock

import pytest
import torch
from small_models import chain, conv, maps
from torch import bfloat16, float16, float32, nn
from torch._inductor import exc
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from faltung import casts
from faltung.graph.compiled import batched_casts
from faltung.runtime.layout import Operand, in_format

aten, cast = torch.ops.aten, torch.ops.prims.convert_element_type.default
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("old", "new"), [(float32, bfloat16), pytest.param(float16, float32, marks=slow)]
)
@pytest.mark.parametrize("count", [7, casts.MOST_TENSORS])
def test_casts_are_torchs(gpu_kernels, old, new, count):
    shapes = itertools.cycle([(3, 5, 7), (1, 1, 1), (40, 9, 3, 3), (2, 1, 5), (4, 512, 1, 1)])
    formats = itertools.cycle(itertools.product([False, True], repeat=2))
    sources, expected = [], []
    for _, shape, (before, after) in zip(range(count), shapes, formats, strict=False):
        sources.append(in_format(torch.randn(shape, dtype=old, device=gpu_kernels.device), before))
        expected.append(in_format(sources[-1].to(new), after))
    pairs = [(Operand.of(a), Operand.of(b)) for a, b in zip(sources, expected, strict=True)]
    assert all(casts.can_cast(*pair) for pair in pairs)
    found = torch.ops.faltung.casts(sources, casts.form(pairs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "source",
    [torch.empty(2, 3, 8)[..., ::2], torch.empty(4, 3, 2).permute(2, 1, 0), torch.empty(2, 0, 4)],
    ids=["gaps", "reversed axes", "empty"],
)
def test_other_layouts_are_declined(source):
    assert not casts.can_cast(Operand.of(source), Operand.of(source).dense(False))


def test_only_casts_with_a_kernel_to_themselves_are_batched(gpu_kernels):
    def products(x, bias, *weights):
        results = [aten.mm(x, aten.permute(cast(each, bfloat16), [1, 0])) for each in weights]
        return [cast(each, float32) for each in (*results, results[0] + cast(bias, bfloat16))]

    inputs = [torch.randn(8, 8, device=gpu_kernels.device) for _ in range(5)]
    inputs[0] = inputs[0].bfloat16()
    module = make_fx(products, tracing_mode="fake")(*inputs)
    batched_casts.Pass()(module.graph)
    module.graph.lint()
    module.recompile()
    calls = module.graph.find_nodes(op="call_function", target=torch.ops.faltung.casts.default)
    assert [len(call.args[0]) for call in calls] == [3, 3]
    assert len(module.graph.find_nodes(op="call_function", target=cast)) == 2
    torch.testing.assert_close(module(*inputs), products(*inputs), rtol=0, atol=0)


@slow
def test_inductor_knows_our_operators_and_calls_them_directly(device):
    """Torch 2.11 prints those that it does not know, in a time that doubles with each residual."""
    model, x = chain(conv(), nn.BatchNorm2d(4), conv()).to(device), maps().to(device)
    torch.compiler.reset()
    run = faltung.compile(model, options={"implicit_fallbacks": False})
    with mock.patch.object(exc.OperatorIssue, "operator_str") as printing:
        _, (code, *_) = run_and_get_code(run, x)
    assert ".default.shortcut(" in code
    assert not printing.called
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run(x)
    assert any(event.name.startswith("faltung::") for event in profiler.events())
