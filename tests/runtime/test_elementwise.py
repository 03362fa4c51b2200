"""The CPU's pass for any formula of buffers, and the activations as its kernels compute them."""

import pytest
import torch
from helpers import LAYOUTS, lay_out

from faltung.fusion import elementwise, stages
from faltung.fusion.activations import DEFINITIONS, Activation
from faltung.fusion.elementwise import Formula
from faltung.fusion.stages import Prologue
from faltung.runtime import executor, machines
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Plan

CPU = torch.device("cpu")


def run(make_plan, *tensors):
    """`make_plan` takes a buffer for each tensor, and the machine. The last one is the target."""
    given = {f"x{index}": Operand.at(tensor) for index, tensor in enumerate(tensors)}
    machine = machines.describe(CPU)._replace(threads=3)
    plan = make_plan(*(Buffer(*named) for named in given.items()), machine)
    executor.build(plan, given, [], CPU)(*tensors)
    return tensors[-1]


def evaluate(formula, *tensors):
    return run(lambda *b: Plan([elementwise.launch(formula(*b[:-2]), *b[-2:])]), *tensors)


def blank(shape, layout="first"):
    return lay_out(torch.full(shape, torch.nan), layout)


@pytest.mark.parametrize(
    "shape", [(2, 19, 5, 7), (2, 3, 40, 90), (1, 1, 1, 1), (1, 16, 4, 4), (3, 70, 9, 15)], ids=str
)
def test_a_copy_between_any_layouts_writes_only_its_target(shape):
    for source in LAYOUTS:
        for layout in ("first", "last", "sliced"):
            x = lay_out(torch.randn(shape), source)
            target = evaluate(lambda x: x, x, blank(shape, layout))
            assert torch.equal(target, x)
            assert (~torch.empty(0).set_(target.untyped_storage()).isnan()).sum() == x.numel()


@pytest.mark.parametrize("length", [1, 7, 8, 9, 8191, 8193, 40_001])
def test_tasks_cover_a_long_row(length):
    x = torch.randn(length)
    assert torch.equal(evaluate(lambda x: x, x, blank((length,))), x)


@pytest.mark.parametrize("other", [(2, 11, 1, 1), (2, 1, 6, 9), (9,), ()], ids=str)
def test_terms_broadcast_and_may_repeat(other):
    def formula(x, y):
        return Formula.of("div", Formula.of("sub", x, y), Formula.of("mul", y, y))

    x, y = lay_out(torch.randn(2, 11, 6, 9), "last"), torch.rand(other) + 1
    assert torch.equal(evaluate(formula, x, y, blank(x.shape, "last")), (x - y) / (y * y))


def test_a_prologue_with_every_term():
    whole, channels, pixels = (2, 13, 4, 5), (2, 13, 1, 1), (2, 1, 4, 5)
    shapes = dict.fromkeys(("mean", "scale", "other_mean", "other_scale", "gate"), channels)
    shapes |= {"pixel_scale": pixels, "other": whole, "shift": (13, 1, 1), "beside": (2, 10, 4, 5)}
    prologue = Prologue(**{name: torch.randn(shape) for name, shape in shapes.items()})
    prologue, x = prologue._replace(activation=Activation("silu")), torch.randn(2, 3, 4, 5)
    terms = list(filter(torch.is_tensor, prologue))
    described = prologue._make(Operand.at(t) if torch.is_tensor(t) else t for t in prologue)

    def plan(source, *others):
        buffers = stages.filled(described, iter(others))
        return elementwise.prologue_pass(buffers, source, *others[-2:])

    torch.testing.assert_close(run(plan, x, *terms, blank(whole, "last")), prologue.apply(x))


@pytest.mark.parametrize("name", list(DEFINITIONS)[1:])
def test_activations_from_the_least_numbers_to_the_largest(name):
    """The exponential underflows and overflows near ±88."""
    sizes = torch.cat([torch.logspace(-30, 38, 500), torch.linspace(0, 110, 4001)])
    x, activation = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]), Activation.of(name)
    result = evaluate(lambda x: Formula.of(activation, x), x, blank(x.shape))
    expected = activation.apply(x.double())
    torch.testing.assert_close(result.double(), expected, rtol=1e-6, atol=5e-7, equal_nan=True)
