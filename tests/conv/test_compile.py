"""Torch's compiler, and everything else that looks at operators rather than running them."""

import pytest
import torch
from helpers import Layer
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from faltung.conv import operator
from faltung.conv.problem import Pass, Request
from faltung.fusion.activations import Activation

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def block(input, depthwise, bias, pointwise):
    maps = faltung.conv2d(
        input, depthwise, bias, padding="same", groups=8, activation="gelu", algorithm="depthwise"
    )
    maps = faltung.conv2d(maps, pointwise, padding=[(1, 0), (0, 1)], activation="relu")
    return faltung.conv_transpose2d(
        maps, depthwise, None, 2, [3, 3], groups=8, algorithm="depthwise"
    )


def operands(device, batch=2, size=40):
    shapes = ((batch, 8, size, size + 1), (8, 1, 7, 7), (8,), (8, 8, 2, 2))
    return [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]


def test_a_transform_compiles_whole():
    __import__("torch.distributed.tensor")  # With no ranks, that must not break the graph.
    input, weight, *_ = operands("cpu")
    gradient = torch.func.grad(lambda x: faltung.conv2d(x, weight, groups=8).square().sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(input.detach()), gradient(input.detach()))


def with_gradients(function, tensors):
    output = function(*tensors)
    return output, *torch.autograd.grad(output.square().mean(), tensors)


@pytest.mark.parametrize("pass_", Pass)
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("algorithm", ["depthwise", "implicit_gemm", "torch"])
def test_opcheck(device, pass_, layout, algorithm):
    layer = Layer((8, 9), 3, 2, 1, layout=layout, bias=True, residual="position")
    layer.local = algorithm == "implicit_gemm"
    input, weight, *extras = layer.tensors(device)
    output = layer.random(layer.geometry.output_shape, device, layout)
    tensors, activation = {
        Pass.FPROP: ((input, weight, *extras), Activation("relu")),
        Pass.DGRAD: ((output, weight, None, None), Activation("identity")),
        Pass.WGRAD: ((input, output, None, None), Activation("identity")),
    }[pass_]
    tensors = [tensor if tensor is None else tensor.requires_grad_() for tensor in tensors]
    options = operator.flatten(Request(pass_, layer.geometry, algorithm, activation))
    outcomes = torch.library.opcheck(torch.ops.faltung.convolution.default, (*tensors, *options))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_inductor_compiles_a_whole_graph(device):
    tensors = operands(device)
    compiled = torch.compile(block, fullgraph=True)
    results = with_gradients(compiled, tensors), with_gradients(block, tensors)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_sizes_become_dynamic_and_our_kernels_stay_in_the_graph(device):
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph)
    )
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    for batch, size in ((2, 40), (3, 44), (5, 51), (4, 64)):
        tensors = operands(device, batch, size)
        results = with_gradients(compiled, tensors), with_gradients(block, tensors)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    forward, backward = (str(graph.graph) for graph in graphs[2:])
    torchs = forward.count("aten.convolution.default")
    assert torchs <= 1  # The dense layer may go either way, and on a CPU its wgrad is torch's.
    assert forward.count("faltung.convolution_kernel") == 3 - torchs
    torchs_gradients = 2 if torchs else backward.count("aten.convolution_backward.default")
    assert backward.count("faltung.convolution_kernel") == 6 - torchs_gradients >= 4


@pytest.mark.filterwarnings("ignore:faltung..convolution_kernel. an autograd kernel")
@pytest.mark.parametrize("how", ["make_fx", "decomposed export"])
def test_a_graph_traced_without_gradients_gives_them_and_checks_its_tensors(device, how):
    class Block(torch.nn.Module):
        def forward(self, x, w):
            return faltung.conv2d(x, w, padding=3, groups=8, algorithm="depthwise") + x

    tensors = operands(device)[:2]
    x, w = (tensor.detach() for tensor in tensors)
    if how == "make_fx":
        graph = make_fx(Block())(x, w)
        with pytest.raises(faltung.ArgumentError, match=r"input must have shape \(2, 8, 40, 41\)"):
            graph(x[:1], w)
    else:
        graph = torch.export.export(Block(), (x, w)).run_decompositions().module()
    assert "convolution_kernel" in graph.code
    torch.testing.assert_close(with_gradients(graph, tensors), with_gradients(Block(), tensors))
    with pytest.raises(faltung.ArgumentError, match="dtype"):
        graph(x.double(), w)


def test_a_converted_model_compiles_under_autocast_and_exports(device):
    layers = (torch.nn.Conv2d(8, 8, 7, padding=3, groups=8), torch.nn.ConvTranspose2d(8, 4, 2, 2))
    model = faltung.convert(torch.nn.Sequential(*layers)).to(device)
    input = operands(device)[0].detach()
    torch.testing.assert_close(torch.export.export(model, (input,)).module()(input), model(input))
    with torch.autocast(device, torch.bfloat16):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(input), model(input), rtol=0.016, atol=2e-3)


@pytest.mark.parametrize(
    ("algorithm", "strict", "is_ours"),
    [("auto", False, False), ("auto", True, False), ("depthwise", False, True)],
)
def test_which_exported_functions_are_our_operator(algorithm, strict, is_ours):
    class Blur(torch.nn.Module):
        def forward(self, input, weight):
            return faltung.conv2d(input, weight, groups=8, algorithm=algorithm)

    exported = torch.export.export(Blur(), tuple(operands("cpu")[:2]), strict=strict)
    assert ("faltung.convolution" in str(exported.graph)) == is_ours


def test_a_local_layer_compiles_with_a_dynamic_batch(device):
    layer = faltung.nn.LocallyConnected2d(3, 4, (6, 7), 3, padding="same", device=device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for batch in (2, 3, 5):
        input = torch.randn(batch, 3, 6, 7, device=device, requires_grad=True)
        leaves = (input, *layer.parameters())
        outputs = compiled(input), layer(input)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), leaves) for y in outputs)
        )
    assert counter.frame_count == 2
    assert "faltung.convolution" in str(counter.graphs[-1].graph)


@pytest.mark.parametrize("algorithm", ["auto", "depthwise", "torch"])
def test_tensors_without_data(algorithm):
    def shapes(device):
        input, weight = operands(device)[:2]
        output = faltung.conv2d(input, weight, stride=2, groups=8, algorithm=algorithm)
        return output.shape, torch.autograd.grad(output.sum(), weight)[0].shape

    assert shapes("meta") == ((2, 8, 17, 18), (8, 1, 7, 7))
    with FakeTensorMode():
        assert shapes("cpu") == ((2, 8, 17, 18), (8, 1, 7, 7))


def test_no_speed_rule_constrains_a_dynamic_size(device):
    layer = faltung.convert(torch.nn.Conv2d(8, 8, 3, padding=1, groups=8, device=device))
    sizes = [
        {2: torch.export.Dim("rows", min=8, max=512), 3: torch.export.Dim("cols", min=8, max=512)}
    ]
    exported = torch.export.export(layer, (operands(device)[0],), dynamic_shapes=sizes).module()
    for size in (9, 100):
        input = operands(device, size=size)[0]
        torch.testing.assert_close(exported(input), layer(input))


def test_a_tracer_sees_a_call_that_is_warm():
    def layer(x):
        return faltung.conv2d(x, weight, groups=8, algorithm="depthwise")

    (input, weight), other = (t.detach() for t in operands("cpu")[:2]), torch.randn(2, 8, 40, 41)
    layer(input)
    torch.testing.assert_close(make_fx(layer)(input)(other), layer(other))
