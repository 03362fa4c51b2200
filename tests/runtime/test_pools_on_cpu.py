"""The CPU's pooling kernel against torch's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import lay_out

from faltung.pooling import cpu
from faltung.runtime import executor, machines
from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan

CPU = torch.device("cpu")


def check(make_plan, x, expected):
    source = Buffer("source", Operand.at(x))
    target = Buffer("target", source.layout.dense(True, tuple(expected.shape)))
    plan = make_plan(source, target, machines.describe(CPU)._replace(threads=3))
    result = executor.build(plan, {"source": source.layout}, [target], CPU)(x)
    torch.testing.assert_close(result.double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("divisor", [None, cpu.BY_WINDOW, cpu.BY_PADDED_WINDOW])
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding"),
    [
        ((2, 5, 50), 4, 3, 2),
        ((2, 19, 12, 9), 3, 2, 1),
        ((1, 700, 7, 8), 5, 1, 2),
        ((3, 8, 5, 6, 7), 2, 2, 0),
    ],
    ids=str,
)
def test_windows_that_overhang(shape, taps, stride, padding, divisor):
    x = lay_out(torch.randn(shape) - 3, "offset last")
    x[(0, -1, *[2] * (len(shape) - 2))] = torch.nan
    function = getattr(F, f"{'avg' if divisor else 'max'}_pool{len(shape) - 2}d")
    options = {"count_include_pad": divisor == cpu.BY_PADDED_WINDOW} if divisor else {}
    expected = function(x.double(), taps, stride, padding, ceil_mode=True, **options)
    sizes = zip(shape[2:], expected.shape[2:], strict=True)
    axes = [Axis(size, length, taps, stride, padding=padding) for size, length in sizes]
    check(lambda a, b, machine: Plan([cpu.launch(a, b, axes, divisor, machine)]), x, expected)


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (3, 43), (131, 127)], ids=str)
def test_a_mean_over_all_positions_is_taken_in_stages(size):
    x = lay_out(torch.rand(2, 11, *size) + 100, "last")
    check(cpu.mean, x, x.double().mean((2, 3), keepdim=True))
