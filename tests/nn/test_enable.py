"""`enable` and `disable`."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from any_layer import any_call
from torch import nn
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.conv import aten_kernels, select

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")
CLOSE = {"atol": 1e-3, "rtol": 1e-4}
ALL_PASSES = ["forward", "input gradient", "weight gradient"]


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    faltung.disable()


def operands(device="cpu"):
    shapes = ((2, 8, 12, 12), (8, 1, 5, 5), (8,))
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def with_gradients(convolve, tensors):
    result = convolve(*tensors)
    return result, *torch.autograd.grad(result.square().sum(), tensors)


def depthwise(x, w, b):
    return F.conv2d(x, w, b, 1, 2, 1, 8)


def transposed(x, w, b):
    return F.conv_transpose2d(x, w, b, stride=2, output_padding=1, groups=8)


def sequence(x, w, b):
    return F.conv1d(x[:, :, 0], w[:, :, 0], b, padding="same", groups=8)


def is_enabled(launched):
    launched.clear()
    with torch.no_grad():
        depthwise(*operands())
    return bool(launched)


def test_a_decorator_holds_only_during_its_function(launched):
    decorated = faltung.enable()(is_enabled)
    assert [is_enabled(launched), decorated(launched), is_enabled(launched)] == [False, True, False]


def test_the_compiler_stays_out_of_the_kernels(launched):
    graphs, eager = [], torch.compiler.disable(depthwise, recursive=False)
    outer = torch.compile(lambda *t: eager(*t), backend=lambda g, _: graphs.append(g) or g)
    with faltung.enable(), torch.no_grad():
        outer(*operands())
    assert (launched, graphs) == (["forward"], [])


@pytest.mark.parametrize("convolve", [depthwise, transposed, sequence])
def test_all_three_passes_are_ours(device, launched, convolve):
    expected = with_gradients(convolve, tensors := operands(device))
    with faltung.enable():
        for _ in range(2):
            torch.testing.assert_close(with_gradients(convolve, tensors), expected, **CLOSE)
    assert sorted(launched) == sorted(2 * ALL_PASSES)


@pytest.mark.parametrize("wanted", [[0], [1], [2], [0, 2]])
def test_only_the_wanted_gradients_are_computed(launched, wanted):
    tensors = [t.requires_grad_(index in wanted) for index, t in enumerate(operands())]
    leaves = [tensors[index] for index in wanted]
    expected = torch.autograd.grad(depthwise(*tensors).sum(), leaves)
    with faltung.enable():
        found = torch.autograd.grad(depthwise(*tensors).sum(), leaves)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert launched == ["forward", *(ALL_PASSES[1 + index] for index in wanted if index < 2)]


def test_a_pass_may_stay_torchs_beside_ours(device, launched, monkeypatch):
    choose = select.select
    monkeypatch.setattr(
        select, "select", lambda p, **_: choose(p, "torch" if "weight" in p.pass_ else "auto")
    )
    expected = with_gradients(depthwise, tensors := operands(device))
    with faltung.enable():
        torch.testing.assert_close(with_gradients(depthwise, tensors), expected, **CLOSE)
    assert launched == ALL_PASSES[:2]


def second_order(x, w, b):
    (slope,) = torch.autograd.grad(depthwise(x, w, b).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), w)


def for_each_sample(x, w, b):
    loss = torch.func.grad(lambda w, sample: depthwise(sample, w, b).square().sum())
    return torch.vmap(loss, (None, 0))(w, x)


def forward_mode(x, w, b):
    return torch.func.jvp(lambda x: depthwise(x, w, b), (x,), (x,))


def compiled(x, w, b):
    torch.compiler.reset()
    return with_gradients(torch.compile(depthwise, backend="aot_eager", fullgraph=True), (x, w, b))


def scripted(x, w, b):
    return torch.jit.script(depthwise)(x, w, b)


def in_inference_mode(x, w, b):
    with torch.inference_mode():
        return depthwise(x + 1, w, b)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "caller", [second_order, for_each_sample, forward_mode, compiled, scripted, in_inference_mode]
)
def test_whoever_calls(device, launched, caller):
    expected = caller(*(tensors := operands(device)))
    with faltung.enable():
        torch.testing.assert_close(caller(*tensors), expected, **CLOSE)
    assert "forward" in launched


def test_a_subclass_of_tensor_sees_only_its_own_calls(launched):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen, (x, w, b) = [], operands()
    with faltung.enable():
        result = depthwise(x.as_subclass(Logged), w, b)
        assert (type(result), seen) == (Logged, [torch.conv2d])
        result.as_subclass(torch.Tensor).sum().backward()
    assert (sorted(launched), seen) == (ALL_PASSES, [torch.conv2d])


def test_autocast_decides_the_type(device):
    tensors = operands(device)
    with torch.autocast(device, torch.bfloat16):
        expected = with_gradients(depthwise, tensors)
        with faltung.enable():
            found = with_gradients(depthwise, tensors)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_results_and_gradients_have_torchs_strides(device, monkeypatch):
    monkeypatch.setattr(select, "select", lambda *_, **__: select.Choice("depthwise", {}, {}))
    monkeypatch.setattr(aten_kernels, "_build", lambda _, p: lambda *_: p.result.empty())

    def strides(layer, input):
        result = layer(input)
        gradients = torch.autograd.grad(result, (input, layer.weight), torch.ones_like(result))
        # Where an axis of length 1 leaves the format open, cuDNN guesses again for each gradient.
        return result.stride(), device == "cpu" and list(map(_telling_strides, gradients))

    draw, compared = random.Random(0), 0
    for _ in range(300):
        layer, input = any_call(draw, device)
        try:
            expected = strides(layer, input.requires_grad_())
        except RuntimeError:  # The filter or the padding does not fit.
            continue
        with faltung.enable():
            assert strides(layer, input) == expected, (layer, input.shape, input.stride())
        compared += 1
    assert compared > 200


def _telling_strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def test_errors_and_odd_calls_are_torchs():
    x, w, b = operands()
    with faltung.enable():
        with pytest.raises(RuntimeError, match="Given groups=1, weight of size"):
            F.conv2d(x, w)
        with pytest.raises(RuntimeError, match="negative padding is not supported"):
            F.conv2d(x, w, padding=-1, groups=8)
        assert depthwise(x[:0], w, b).shape == (0, 8, 12, 12)
        assert depthwise(x.long(), w.long(), None).dtype == torch.int64
        assert F.conv2d(x, w, b, [2], [2], [1], 8).shape == (2, 8, 6, 6)


def test_what_faltung_leaves_to_torch_stays_there(device, launched, monkeypatch):
    x, w, b = operands(device)
    layer = faltung.nn.Conv2d(8, 8, 5, groups=8, device=device)
    monkeypatch.setattr(select, "is_worth_differentiating", lambda *_, **__: False)
    layer(x)
    with faltung.enable():
        y = faltung.conv2d(x, w, b, groups=8, algorithm="torch")
        faltung.conv2d_weight(x, w.shape, y, groups=8, algorithm="torch")
        (y + layer(x)).sum().backward()
        assert launched == []
        depthwise(x, w, b).sum().backward()
    assert sorted(launched) == ALL_PASSES


class Detaching(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: None)


def test_leaving_a_gradient_to_torch_affects_no_other_call(launched):
    x, w, b = operands()

    def in_torch(x):
        return faltung.conv2d(x, w, b, groups=8, algorithm="torch")

    with faltung.enable():
        checkpoint(in_torch, x, use_reentrant=False).sum().backward()
        Detaching.apply(in_torch(x)).sum().backward()
        assert launched == []
        depthwise(x, w, b).sum().backward()
    assert sorted(launched) == ALL_PASSES


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_exports_and_quantized_models_are_as_they_were():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 5, groups=8), nn.ReLU()).eval(), operands()[0].detach()

    def outcome():
        prepared = nn.Sequential(torch.ao.quantization.QuantStub(), copy.deepcopy(model))
        prepared.qconfig = torch.ao.quantization.default_qconfig
        torch.ao.quantization.prepare(prepared.eval(), inplace=True)(x)
        quantized = torch.ao.quantization.convert(prepared)
        return str(torch.export.export(model, (x,)).graph), quantized(x).dequantize()

    graph, values = outcome()
    with faltung.enable():
        found = outcome()
    assert found[0] == graph
    torch.testing.assert_close(found[1], values, atol=0.05, rtol=0)


def test_binary_layers_keep_their_whole_sums(launched):
    layer = faltung.binary.nn.BinaryConv2d(8, 8, 3, groups=8, bias=False)
    with faltung.enable():
        layer(operands()[0]).sum().backward()
    assert launched == []


def test_the_latest_call_that_has_not_ended_holds(launched):
    with faltung.enable():
        with faltung.enable():
            with faltung.disable():
                assert not is_enabled(launched)
            assert is_enabled(launched)
        assert is_enabled(launched)
    assert not is_enabled(launched)
    for _ in range(3):
        faltung.enable()
    with pytest.raises(ZeroDivisionError), faltung.disable():
        _ = 1 / is_enabled(launched)
    assert is_enabled(launched)
    faltung.disable()
    assert not is_enabled(launched)


def test_a_later_block_chooses_nothing_again(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # so that the kernels are removed
    tensors = operands()
    with faltung.enable():
        expected = with_gradients(depthwise, tensors)
    monkeypatch.setattr(select, "select", None)
    with faltung.enable():
        torch.testing.assert_close(with_gradients(depthwise, tensors), expected)


def test_blocks_may_overlap(launched):
    first, second = faltung.enable(), faltung.enable()
    first.__exit__(None, None, None)
    assert is_enabled(launched)
    second.__exit__(None, None, None)
    assert not is_enabled(launched)


def test_a_switch_serves_several_blocks(launched):
    switch = faltung.enable()
    for _ in range(2):
        with switch:
            assert is_enabled(launched)
        assert not is_enabled(launched)


def test_disable_removes_the_kernels_when_no_other_thread_could_be_in_them(monkeypatch):
    def is_installed():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")

    for threads, stays in ((2, True), (1, False)):
        monkeypatch.setattr(threading, "active_count", lambda threads=threads: threads)
        with faltung.enable():
            assert is_installed()
        assert is_installed() == stays


def test_threads_switch_while_others_convolve(launched):
    tensors, failures = operands(), []
    expected = with_gradients(depthwise, tensors)

    def work(switch):
        try:
            for _ in range(60):
                with switch():
                    found = with_gradients(depthwise, tensors)
                torch.testing.assert_close(found, expected, **CLOSE)
        except Exception as error:
            failures.append(error)

    switches = (faltung.enable, faltung.enable, faltung.disable)
    threads = [threading.Thread(target=work, args=[switch]) for switch in switches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, bool(launched)) == ([], True)
    assert not is_enabled(launched)
