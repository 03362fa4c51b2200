"""How a frozen model behaves: its inputs, its outputs, and what it refuses."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from networks import Network, assert_same, checked_freeze, conv, counting
from torch import nn

import faltung
from faltung.conv import select
from faltung.graph import capture
from faltung.runtime import derived

SHAPE = (2, 4, 8, 8)


def small(channels=4):
    layers = (conv(channels, channels), nn.BatchNorm2d(channels), nn.ReLU(), nn.Dropout())
    return nn.Sequential(*layers, nn.MaxPool2d(2), conv(channels, channels))


def test_the_original_is_untouched_and_later_changes_do_not_arrive():
    model, input = small(), torch.randn(SHAPE)
    before = copy.deepcopy(model)
    frozen = faltung.freeze(model, input)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.data.add_(1)
    for batch in (input, input[:1]):
        assert_same(frozen, before.eval(), batch)
    frozen.state_dict()["0.weight"].zero_()
    states = [nn.Sequential(each).state_dict() for each in (frozen, before)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("example", [1, 3])
def test_any_batch_takes_few_captures_and_one_transform(example):
    model = small(32)
    with counting(capture, "capture") as captures, counting(derived, "_finished") as transforms:
        frozen = checked_freeze(model, (example, 32, 24, 24))
        for batch in (1, 2, 7, 40, 0):
            assert_same(frozen, model, torch.randn(batch, 32, 24, 24))
    assert "winograd" in repr(frozen)
    assert captures.call_count == 3
    assert sum(not call.args[0].is_mkldnn for call in transforms.call_args_list) == 2


def test_onednn_never_packs_a_weight_twice_for_one_size(capfd, monkeypatch):
    monkeypatch.setattr(select, "ALGORITHMS", {"torch": select.ALGORITHMS["torch"]})
    model = nn.Sequential(conv(256, 384, 1), nn.ReLU(), conv(384, 96, 3, stride=2))
    frozen = checked_freeze(model, (1, 256, 2, 2))
    inputs = [torch.randn(batch, 256, side, side) for batch, side in ((1, 2), (1, 7), (8, 28))]
    for input in inputs:
        frozen(input)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for input in inputs:
            frozen(input)
    log = capfd.readouterr().out
    assert (log.count(",cpu,convolution,"), log.count(",cpu,reorder,")) == (6, 0)


def test_python_that_looks_at_sizes_is_captured_again():
    def forward(m, x):
        return m.conv(x) * (2 if len(x) > 4 else 3 if len(x) % 2 else 4) / x.shape[-1]

    model = Network(forward, conv=conv())
    frozen = checked_freeze(model, SHAPE)
    for batch, cols in ((3, 8), (4, 8), (9, 8), (9, 5), (2, 6), (1, 1)):
        assert_same(frozen, model, torch.randn(batch, 4, 8, cols))


def test_nested_named_and_plain_arguments():
    def forward(m, pair, gain, *, extra=None):
        y = m.conv(pair["a"]) + pair["b"] * gain
        return {"sum": y if extra is None else y + extra, "rest": [None, gain, len(y)]}

    model, x = Network(forward, conv=conv()), torch.randn(SHAPE)
    frozen = faltung.freeze(model, {"a": x, "b": x}, gain=2)
    pair = {"a": torch.randn(SHAPE), "b": torch.randn(SHAPE)}
    assert_same(frozen, model, pair, gain=2)
    assert_same(frozen, model, pair, 0.5, extra=x)


def test_numpys_numbers_are_plain_arguments():
    model = Network(lambda m, x, k, is_on: m.conv(x)[:, :k] * k if is_on else x, conv=conv())
    frozen = faltung.freeze(model, x := torch.randn(SHAPE), np.int64(2), np.True_)
    for arguments in ((np.int64(2), np.True_), (np.int32(3), np.True_), (np.float32(2), np.False_)):
        assert_same(frozen, model, x, *arguments)


@dataclasses.dataclass(frozen=True, slots=True)
class Statistics:
    mean: torch.Tensor
    count: int


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    others: list

    def __post_init__(self):
        self.logits = self.logits * 2
        self.best = self.logits.amax(1)


def test_dataclasses_as_outputs():
    model = Network(lambda m, x: Output(m.conv(x), [Statistics(x.mean(), len(x))]), conv=conv())
    frozen = faltung.freeze(model, torch.randn(SHAPE))
    for input in (torch.randn(SHAPE), torch.randn(3, 4, 8, 8)):
        result, expected = frozen(input), model(input)
        assert (type(result), type(result.others[0])) == (Output, Statistics)
        torch.testing.assert_close(
            *[(y.logits, y.best, y.others[0].mean, y.others[0].count) for y in (result, expected)]
        )


def test_other_objects_as_outputs_are_named():
    model = Network(lambda m, x: {"policy": torch.distributions.Normal(x, 1.0)})
    with pytest.raises(faltung.ArgumentError, match="returns a Normal instead of tensors"):
        faltung.freeze(model, torch.randn(SHAPE))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: torch.einsum("nchw->ncwh", x)])
def test_inputs_are_never_written(view):
    model = Network(lambda m, x: m.conv(view(x).relu_()).add_(x), conv=conv())
    frozen, input = checked_freeze(model, SHAPE), torch.randn(SHAPE)
    before = input.clone()
    frozen(input)
    assert torch.equal(input, before)


def test_results_share_no_memory(device):
    def forward(m, x):
        return m.conv(x), x[0], m.conv.bias.view(2, 2), x.type_as(x), torch.atleast_2d(m.conv.bias)

    model, input = Network(forward, conv=conv()), torch.randn(SHAPE, device=device)
    frozen = checked_freeze(model, SHAPE, device=device)
    tensors = [input, *frozen(input), *frozen(input)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    for tensor in tensors[1:]:
        tensor.zero_()
    assert_same(frozen, model, input)


def strided_outputs(m, x):
    y = m.body(x)
    repeated = y.mean(0, keepdim=True).expand_as(y)
    return y, y[:, 1:, ::2], repeated, y.mT, y.mean((2, 3), True), y.contiguous(), x[:, :2]


@pytest.mark.parametrize("cuda_graph", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_the_models_strides(device, weights, cuda_graph):
    model = Network(strided_outputs, body=small()).to(device, memory_format=weights).eval()
    input = torch.randn(SHAPE, device=device)
    frozen = faltung.freeze(model, input, cuda_graph=cuda_graph and device == "cuda")
    last = input.to(memory_format=torch.channels_last)
    for other in (input, last, input.mT, last[..., ::2], input[:1].expand(SHAPE), input):
        assert [y.stride() for y in frozen(other)] == [y.stride() for y in model(other)]
        assert_same(frozen, model, other)


@torch.no_grad()
def test_attention_has_the_strides_of_its_fast_path(device):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = Network(lambda m, x: m.attention(x, x, x)[0], attention=attention).to(device).eval()
    input = torch.randn(2, 5, 8, device=device)
    with counting(capture, "capture") as captures:
        assert faltung.freeze(model, input)(input).stride() == model(input).stride()
    assert captures.call_count == 1


def test_an_output_whose_size_depends_on_the_data_keeps_its_format():
    model = Network(lambda m, x: m.conv(x)[x[:, 0, 0, 0] > 0].mT, conv=conv())
    input = torch.rand(4, 4, 8, 8)
    frozen = faltung.freeze(model, input)
    input[1] *= -1
    assert frozen(input).stride() == model(input).stride()
    assert_same(frozen, model, input)


def test_modes_of_the_caller_change_nothing():
    model, input = small().eval(), torch.randn(SHAPE, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        frozen = faltung.freeze(model, torch.randn(SHAPE))
        inside = frozen(torch.randn(1, 4, 8, 8))
    assert inside.dtype == torch.float32
    assert not frozen(input).requires_grad
    whole = copy.deepcopy(nn.Sequential(frozen, nn.Identity())).train().to("cpu").float()
    assert_same(torch.compile(whole, backend="eager"), model, input.detach())
    assert_same(faltung.freeze(frozen, input[:1]), model, input.detach())


def test_several_threads_with_new_sizes():
    model = small()
    frozen = checked_freeze(model, SHAPE)
    inputs = [torch.randn(1 + index % 3, 4, 8, 8 + index % 2) for index in range(12)]
    expected = [model(input) for input in inputs]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(frozen, inputs)), expected)


def test_disabling_sends_every_layer_to_torch(monkeypatch):
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    assert "winograd" not in repr(checked_freeze(small(32), (2, 32, 24, 24)))


class Extractor(nn.Module):
    """Its hook and its lambda hold on to it."""

    def __init__(self):
        super().__init__()
        self.body, self.drop, self.features = small(), nn.Dropout(), {}
        self.body[1].register_forward_hook(lambda _, __, out: self.features.update(early=out * 1))
        self.head = lambda y: self.drop(y)

    def forward(self, x):
        return self.head(self.body(x)), self.features["early"]

    def train(self, mode=True):
        super().train(mode)  # and returns nothing, as many do


def test_hooks_and_lambdas_follow_the_copy():
    model = Extractor()
    _, early = model(torch.randn(SHAPE))
    frozen = faltung.freeze(model, torch.randn(SHAPE))
    results = [frozen(input := torch.randn(batch, 4, 8, 8)) for batch in (2, 1)]
    assert model.features["early"] is early
    model.eval()
    torch.testing.assert_close(results[-1], model(input))


@pytest.mark.parametrize(
    "forward", [lambda m, x: x if x.sum() > 0 else -x, lambda m, x: torch.from_numpy(x.numpy())]
)
def test_what_cannot_be_captured_points_to_convert(forward):
    with pytest.raises(faltung.ArgumentError, match=r"captured by torch.export.*faltung\.convert"):
        faltung.freeze(Network(forward), torch.randn(SHAPE))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda f, x: faltung.freeze(torch.relu, x), "model must be a torch.nn.Module"),
        (lambda f, x: faltung.freeze(x, small()), "model must be a torch.nn.Module.*not Tensor"),
        (lambda f, x: faltung.freeze(small(), (x,)), r"write freeze\(model, \*inputs\)"),
        (lambda f, x: faltung.freeze(nn.LazyConv2d(4, 3), x), "lazy modules.*call it once"),
        (lambda f, x: faltung.freeze(small()), "at least one tensor"),
        (lambda f, x: faltung.freeze(small(), x, cuda_graph=True), "on one GPU, not on cpu"),
        (lambda f, x: faltung.freeze(small(), x.numpy()), "inputs must be tensors.*not ndarray"),
        (lambda f, x: f(x, object()), "inputs must be tensors.*not object"),
        (lambda f, x: f(x.to("meta")), "must be dense and have data"),
        (lambda f, x: f(x[:, :3]), "the model itself fails on these inputs.*got 3 channels"),
        (lambda f, x: torch.jit.trace(f, x), "cannot be traced"),
        (lambda f, x: torch.fx.symbolic_trace(nn.Sequential(f)), "must be tensors.*not Proxy"),
        (lambda f, x: torch.jit.script(nn.Sequential(f)), "cannot be scripted"),
        (lambda f, x: faltung.freeze(nn.Sequential(f), x), "use the original for that"),
        (lambda f, x: f.half(), "cannot be moved or cast"),
        (lambda f, x: f.load_state_dict(small().state_dict()), "load them into the original"),
        (lambda f, x: pickle.dumps(f), r"save its state_dict\(\)"),
    ],
)
def test_misuse_is_named_and_spoils_nothing(misuse, message):
    model, input = small().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, input)
    with pytest.raises(faltung.ArgumentError, match=message):
        misuse(frozen, input)
    assert_same(frozen, model, input)


def test_export_names_its_cause():
    frozen = faltung.freeze(small(), input := torch.randn(SHAPE))
    with pytest.raises((AttributeError, faltung.ArgumentError), match="use the original"):
        torch.export.export(frozen, (input,))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_inputs_and_keeps_its_results():
    model = small(32)
    frozen = checked_freeze(model, (2, 32, 16, 16), device="cuda", cuda_graph=True)
    inputs = [torch.randn(batch, 32, 16, 16, device="cuda") for batch in (2, 2, *range(2, 13), 2)]
    results = [frozen(input) for input in inputs]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.inference_mode():
        results.append(frozen(inputs[0]))
    stream.synchronize()
    expected = [model(input) for input in (*inputs, inputs[0])]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_cuda_graphs_from_several_threads():
    model = small()
    frozen = checked_freeze(model, SHAPE, device="cuda", cuda_graph=True)
    inputs = [torch.randn(2 + index % 4, 4, 8, 8, device="cuda") for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_inside_a_cuda_graph_of_the_caller(cuda_graph):
    model, input = small(), torch.randn(SHAPE, device="cuda")
    frozen = checked_freeze(model, SHAPE, device="cuda", cuda_graph=cuda_graph)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = frozen(input)
    input.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(input), rtol=1e-4, atol=1e-4)


def test_layers_whose_sizes_depend_on_data_stay_in_torch():
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2d(4, 4, 3)
            layers = nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2)
            self.rest = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3))

        def forward(self, x):
            return self.rest(self.first(x)[x[:, 0, 0, 0] > 0])

    model, x = Picky().eval(), torch.randn(9, *SHAPE[1:])
    frozen = faltung.freeze(model, x)
    assert "first  conv 3x3" in repr(frozen)
    for input in (x, -x):
        assert_same(frozen, model, input)
