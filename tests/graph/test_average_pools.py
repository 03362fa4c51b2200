"""Compiled average pools have eager's gradients, also where Inductor's own are wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from faltung.graph.compiled import average_pools

POOLS = {
    "1D": ((2, 3, 7), lambda x: F.avg_pool1d(x, 2, ceil_mode=True)),
    "2D": ((2, 3, 7, 5), lambda x: F.avg_pool2d(x, 2, ceil_mode=True)),
    "3D": ((2, 3, 3, 4, 5), lambda x: F.avg_pool3d(x, 2, ceil_mode=True)),
    "padded": ((2, 3, 4, 6), lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "unbatched": ((3, 6, 5), lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True)),
    "power": ((2, 3, 7, 5), lambda x: F.lp_pool2d(x, 2, 2, ceil_mode=True)),
    "divisor": ((2, 3, 7, 5), lambda x: F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3)),
    "large": ((2, 3, 9, 8), lambda x: F.avg_pool2d(x, 7, 1, 3)),
    "large, overhanging": ((2, 3, 14, 16), lambda x: F.avg_pool2d(x, 13, 2, 3, ceil_mode=True)),
}


def gradient(pool, x):
    return torch.autograd.grad(pool(x).square().sum(), x)[0]


@pytest.mark.parametrize(
    "name", ["2D", *(pytest.param(n, marks=pytest.mark.slow) for n in POOLS if n != "2D")]
)
def test_gradients_are_eagers(device, name):
    shape, pool = POOLS[name]
    x = torch.randn(shape, requires_grad=True)
    moved = x.to(device).movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(gradient(faltung.compile(pool), moved).cpu(), gradient(pool, x))


@pytest.mark.parametrize(("name", "axes"), [("large", 3), ("large, overhanging", 3), ("padded", 4)])
def test_atens_kernel_gets_no_padded_input_that_could_be_channels_last(name, axes):
    shape, pool = POOLS[name]
    average_pools.correct_inductor()
    trace = make_fx(lambda x: gradient(pool, x), select_decomp_table())
    graph = trace(torch.randn(shape, requires_grad=True)).graph
    (node,) = (node for node in graph.nodes if "avg_pool2d_backward" in str(node.target))
    assert node.args[1].meta["val"].dim() == axes
