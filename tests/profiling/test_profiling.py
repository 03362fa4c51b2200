"""`explain` on models, `profile`, and the counting of operations."""

import collections
import copy
import dataclasses
import functools
import inspect
import json
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import faltung
from faltung.conv.algorithms import direct
from faltung.conv.verdict import Verdict
from faltung.profiling import Profile
from faltung.runtime import stopwatch

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(stopwatch, "_MOST_ROUNDS", 3)


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 2, 2, 2)))


class Scan(torch.Tensor):
    pass


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(8, 8, 1, groups=2)
        self.norm = nn.BatchNorm2d(8)
        self.twice = Padded(8, 8, 5, groups=8)
        self.taps = nn.Parameter(torch.randn(8, 1, 5, 5))

    def forward(self, x, gain=1.0):
        x = F.dropout(self.norm(self.grouped(x.mul(gain))), training=self.training)
        return {"y": F.conv2d(self.twice(self.twice(x)), self.taps, padding=2, groups=8)}

    def smooth(self, x):
        return self.twice(x)


def image(device="cpu"):
    return torch.randn(2, 8, 12, 12, device=device)


@pytest.mark.parametrize("kind", [torch.Tensor, Scan])
@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("switch", [faltung.disable, faltung.enable])
def test_explain_names_the_kernels_that_run(device, launched, kind, converts, switch):
    model, x = Network().to(device), image(device).requires_grad_().as_subclass(kind)
    with switch():
        found = faltung.explain(faltung.convert(model) if converts else model, x)
        launched.clear()
        model(x)["y"].sum().backward()
    layers = ["grouped ", "twice ", "twice (call 2) ", ""]
    passes = ["forward", "input gradient", "weight gradient"]
    assert list(found) == [layer + name for layer in layers for name in passes]
    ours = [p for p in passes for at in layers if found[at + p].algorithm != "torch"]
    assert collections.Counter(ours) == collections.Counter(launched)
    reached = {"twice forward": converts, "forward": False}
    for name, is_reached in reached.items():
        assert (found[name].algorithm == "depthwise") == (is_reached or switch is faltung.enable)


def test_explain_sees_the_strides_of_a_slice():
    layer, x = faltung.nn.Conv2d(8, 8, 5, groups=8), image()[..., ::2]
    expected = faltung.explain(faltung.conv2d, x, layer.weight, layer.bias, groups=8)
    assert faltung.explain(layer, x)["forward"] == expected["forward"]


def test_explain_says_that_a_function_leaves_a_subclass_to_torch(launched):
    call = (image().as_subclass(Scan), torch.randn(8, 1, 5, 5), None, 1, 0, 1, 8)
    choice = faltung.explain(faltung.conv2d, *call)["forward"]
    faltung.conv2d(*call)
    assert (choice.algorithm, launched) == ("torch", [])
    assert "subclass" in choice.passed_over["depthwise"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_explain_takes_methods_scripts_and_inference_mode():
    model = faltung.convert(Network())
    with torch.inference_mode():
        assert len(faltung.explain(model, image())) == 12
    assert faltung.explain(model.smooth, image())["twice forward"].algorithm == "depthwise"
    scripted = torch.jit.script(nn.Conv2d(8, 8, 5, groups=8))
    assert "not reached" in faltung.explain(scripted, image())["forward"].passed_over["depthwise"]


@pytest.mark.parametrize("backward", [False, True])
def test_profile(device, backward, monkeypatch):
    monkeypatch.setattr(direct, "supports", lambda *_: Verdict("is left out"))
    found = faltung.profile(Network().to(device), image(device), gain=2.0, backward=backward)
    assert [layer.name for layer in found.layers] == ["grouped", "twice", "twice (call 2)", ""]
    first, padded, _, functional = found.layers
    assert (padded.input_shape, padded.weight_shape) == ((2, 8, 16, 16), (8, 1, 5, 5))
    assert list(padded.algorithms.values()) == ["depthwise"] * (3 if backward else 1)
    assert list(first.algorithms) == ["forward", "weight gradient"][: 1 + backward]
    if device == "cpu":
        assert first.time == first.torch_time
        assert "no kernel of ours" in first.note
    assert (padded.note, "convert misses" in functional.note) == ("", True)
    assert 0 < padded.time != padded.torch_time > 0
    assert list(found.routes) == ["torch", "convert", "freeze"][: 3 - backward]
    assert sum(found.shares.values()) == pytest.approx(1)
    assert min(found.shares["convolutions"], found.shares["norms"]) > 0
    assert "twice (call 2)  2x8x16x16" in str(found)
    assert "<td>twice (call 2)</td>" in found._repr_html_()
    assert json.loads(json.dumps(dataclasses.asdict(found)))["routes"] == found.routes


@dataclasses.dataclass
class Batch:
    images: torch.Tensor


def renaming(method):
    return lambda self, batch: method(self, batch)


class Unusual(nn.Conv2d):
    @renaming
    def encode(self, batch):
        return Batch(self(batch.images.relu_()))

    def branch(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [self(x)])


def test_a_decorated_method_from_objects_to_objects():
    layer, images = Unusual(8, 8, 1), 2 * image().requires_grad_()
    assert len(faltung.explain(layer.encode, Batch(images))) == 3
    assert len(faltung.profile(layer.encode, Batch(images), backward=True).layers) == 1
    assert images.min() < 0


@pytest.mark.slow
def test_a_model_with_a_higher_order_operator():
    assert len(faltung.profile(Unusual(8, 8, 1).branch, image()).layers) == 1


def test_explain_refuses_what_cannot_be_called():
    with pytest.raises(faltung.ArgumentError, match="must be a module or one of"):
        faltung.explain([nn.Conv2d(8, 8, 3)], image())


@pytest.mark.parametrize(("time", "verdict"), [(0.99, "No route"), (0.9, "route is convert")])
def test_only_a_clear_gain_is_recommended(time, verdict):
    assert verdict in str(Profile([], {}, {"torch": 1.0, "convert": time}, {}))


class Restless(Network):
    def forward(self, x):
        return super().forward(x.add_(random.random() + np.random.rand()))


@pytest.mark.parametrize(
    "tool", [faltung.explain, faltung.profile, lambda *a: faltung.profile(*a, backward=True)]
)
def test_nothing_is_touched(device, tool):
    model, x = Restless().to(device), image(device)

    def state():
        generator = torch.cuda if device == "cuda" else torch
        tensors = [x, *model.state_dict().values(), generator.get_rng_state()]
        modules = [(type(m), m.training, len(m._forward_hooks)) for m in model.modules()]
        others = (random.getstate(), np.random.get_state()[1:3][1], modules, model.taps.grad)
        return [t.tolist() for t in tensors], others

    before = state()
    tool(model, x)
    assert state() == before


def test_the_method_is_what_is_timed(monkeypatch):
    monkeypatch.setattr(Network, "forward", None)
    assert list(faltung.profile(Network().smooth, image()).routes) == ["torch", "convert", "freeze"]


def test_a_route_that_refuses_is_named():
    found = faltung.profile(Restless(), image())
    assert (list(found.routes), list(found.refusals)) == (["torch", "convert"], ["freeze"])
    assert found.refusals["freeze"] in str(found)


def test_a_compiler_that_fails_costs_only_its_own_route(monkeypatch):
    def failing(x):
        raise RuntimeError("no C++ compiler\nadvice")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    found = faltung.profile(nn.Conv2d(8, 8, 1), image(), backward=True, compile=True)
    assert list(found.routes) == ["torch", "convert"]
    assert found.refusals["torch.compile"] == "RuntimeError: no C++ compiler"


@pytest.mark.parametrize(
    ("layer", "tool", "weight"),
    [
        (nn.BatchNorm2d(8), faltung.explain, "num_batches_tracked"),
        (nn.InstanceNorm2d(8, track_running_stats=True), faltung.profile, "running_mean"),
        (nn.Conv2d(8, 8, 1), functools.partial(faltung.profile, backward=True), "weight"),
    ],
)
def test_a_copy_cannot_change_the_original_through_a_global(layer, tool, weight):
    before = copy.deepcopy(layer.state_dict())
    layer.forward = eval("lambda x: 2 * inner(x)", {"inner": layer.forward})
    with pytest.raises(faltung.ArgumentError, match=f"would change the original's {weight}"):
        tool(layer, image())
    torch.testing.assert_close(layer.state_dict(), before)
    assert faltung.explain(layer.eval(), image()) is not None  # Reading does no harm.


@pytest.mark.slow
def test_profile_with_the_compiler():
    found = faltung.profile(Padded(8, 8, 5, groups=8), image(), compile=True)
    assert list(found.routes)[3:] == ["torch.compile", "faltung.compile"]


@pytest.mark.slow
def test_profile_leaves_the_model_its_limit_on_recompiling(monkeypatch):
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        pytest.skip("this torch has one limit for each code object")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        faltung.profile(layer := Padded(8, 8, 5), image(), compile=True)
        torch.compile(layer, fullgraph=True)(image()[:1])


def test_what_profile_refuses():
    model = nn.Conv2d(8, 8, 3)
    cases = {
        "inputs must allow copy": lambda: faltung.profile(model, threading.Lock()),
        "model must allow copy.*uninitialized": lambda: faltung.profile(nn.LazyBatchNorm2d()),
        "must not be frozen": lambda: faltung.explain(faltung.freeze(model, image()).forward),
        "must be a torch.nn.Module": lambda: faltung.profile(torch.relu, image()),
        "frozen or compiled": lambda: faltung.profile(torch.compile(model), image()),
        "device 'meta'": lambda: faltung.profile(copy.deepcopy(model).to("meta"), image("meta")),
        "has a gradient": lambda: faltung.profile(nn.ReLU(), image(), backward=True),
    }
    for message, call in cases.items():
        with pytest.raises(faltung.ArgumentError, match=message):
            call()
    with faltung.enable(), pytest.raises(faltung.ArgumentError, match="disable"):
        faltung.profile(model, image())


def test_the_command(run, tmp_path, monkeypatch):
    source = "import torch\nbuild = lambda: torch.nn.Conv2d(8, 8, 5, groups=8)"
    (tmp_path / "own_model.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    status, output = run("profile own_model:build --shape 2x8x12x12 --backward --json out.json")
    assert (status, "Torch spends" in output) == (0, True)
    assert json.loads((tmp_path / "out.json").read_text())["layers"][0]["input_shape"][1] == 8
    refusals = {
        "own_model:build --shape 2x3x12x12": "does not take --shape 2x3x12x12",
        "own_model:build --shape 99999x99999x99999": "larger than the memory",
        "own_model:missing --shape 2x8x12x12": "cannot be found",
        "own_model:torch --shape 2x8x12x12": "must give a torch.nn.Module",
        "torch.nn:Conv2d --shape 2x8x12x12": "failed without arguments",
        "resnet50 --shape 1x3x32x32": "MODEL must be timm/NAME",
    }
    for line, message in refusals.items():
        status, _ = run(f"profile {line}")
        assert message in status


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet10t", "torchvision/squeezenet1_1"])
def test_the_command_on_published_models(run, name):
    status, output = run(f"profile {name} --shape 1x3x64x64 --channels-last")
    assert (status, "freeze" in output) == (0, True)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_operations_are_counted(device, launched, kind):
    layer, x = kind(8, 8, 5, 2, groups=8, device=device), image(device).requires_grad_()
    forward = counted(lambda: layer(x))
    faltung.convert(layer)
    assert counted(lambda: layer(x).sum().backward()) == 3 * forward > 0
    assert len(launched) == 3
    assert counted(lambda: faltung.ndimage.correlate(x[0, 0], torch.ones(3, 3))) == 2 * 144 * 9


@pytest.mark.slow
def test_operations_are_counted_whichever_is_imported_first():
    program = """
import faltung, torch
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    faltung.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 3), algorithm="depthwise")
print(counter.get_total_flops())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "18\n"
