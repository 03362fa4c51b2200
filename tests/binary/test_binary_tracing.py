"""The kernels are no operators, so a tracer would record one result as a constant."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from faltung import binary


def with_fake_tensors(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRACERS = {
    "make_fx": lambda function, x: make_fx(lambda x: function(x))(x),
    "jit": lambda function, x: torch.jit.trace(lambda x: function(x), x),
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "fake": with_fake_tensors,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_tracing_is_refused(trace):
    x, weight = torch.randn(2, 40, 6, 6), binary.pack(torch.randn(16, 40, 3, 3))
    frozen = faltung.freeze(binary.nn.BinaryConv2d(40, 16, 3), x)
    for function in (binary.pack, lambda x: binary.conv2d(x, weight), frozen):
        function(x)
        with pytest.raises(faltung.ArgumentError, match="cannot be traced"):
            trace(function, x)


@pytest.mark.filterwarnings("error:Dynamo")  # It warns if it gets into the host side.
@pytest.mark.parametrize("packs", [False, True])
def test_a_compiled_function_runs_the_kernel_between_its_graphs(packs):
    weight = binary.pack(torch.randn(16, 40, 3, 3))

    @torch.compile(backend="aot_eager")
    def layer(x):
        return 2 * binary.conv2d(binary.pack(-x) if packs else -x, weight).float()

    for x in torch.randint(2, (2, 2, 40, 6, 6)) * 2.0 - 1:
        assert torch.equal(layer(x), 2 * F.conv2d(-x, weight.unpack()))
