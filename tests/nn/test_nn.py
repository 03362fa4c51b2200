"""The modules, and `convert`."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import faltung

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def depthwise_model():
    return nn.Sequential(nn.Conv2d(8, 8, 7, padding=3, groups=8), nn.ReLU(), nn.Conv2d(8, 4, 1))


@pytest.mark.parametrize("name", [name for name in faltung.nn.__all__ if "Conv" in name])
@pytest.mark.parametrize("groups", [1, 8])
def test_modules_equal_torchs(device, name, groups):
    options = {"stride": 2, "padding": 2, "groups": groups, "device": device}
    options |= {"output_padding": 1} if "Transpose" in name else {"padding_mode": "circular"}
    theirs, ours = (getattr(library, name)(8, 8, 5, **options) for library in (nn, faltung.nn))
    assert isinstance(ours, type(theirs))
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(2, 8, *[9] * int(name[-2]), device=device)
    torch.testing.assert_close(ours(input), theirs(input), **CLOSE)
    torch.testing.assert_close(ours(input[0]), theirs(input[0]), **CLOSE)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_same_padding_of_an_even_filter(mode):
    theirs = nn.Conv2d(8, 8, (8, 6), padding="same", groups=8, padding_mode=mode)
    input = torch.randn(2, 8, 40, 41)
    torch.testing.assert_close(faltung.convert(copy.deepcopy(theirs))(input), theirs(input))


def test_output_size_of_a_transpose():
    theirs, input = nn.ConvTranspose2d(4, 4, 3, 2, groups=4), torch.randn(1, 4, 5, 5)
    ours = faltung.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(
        ours(input, output_size=[12, 11]), theirs(input, output_size=[12, 11])
    )


def test_convert_keeps_parameters_and_hooks():
    model, calls = depthwise_model(), []
    parameters = list(model.parameters())
    model[0].register_forward_hook(lambda module, *_: calls.append(module))
    assert faltung.convert(faltung.convert(model)) is model
    assert [type(layer) for layer in model] == [faltung.nn.Conv2d, nn.ReLU, faltung.nn.Conv2d]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model(torch.randn(1, 8, 9, 9))
    assert calls == [model[0]]


def test_convert_keeps_parametrizations_and_leaves_copies_alone():
    original = parametrizations.weight_norm(depthwise_model()[0])
    converted, input = faltung.convert(copy.deepcopy(original)), torch.randn(1, 8, 40, 40)
    assert isinstance(converted, faltung.nn.Conv2d)
    assert not isinstance(original, faltung.nn.Conv2d)
    torch.testing.assert_close(converted(input), original(input))
    parametrize.remove_parametrizations(converted, "weight")
    assert type(converted) is faltung.nn.Conv2d
    torch.testing.assert_close(converted(input), original(input))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_convert_leaves_a_scripted_model():
    scripted = torch.jit.script(depthwise_model())
    assert faltung.convert(scripted) is scripted


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_a_converted_model_points_to_revert():
    model = faltung.convert(depthwise_model())
    with pytest.raises(faltung.ArgumentError, match=r"call faltung\.revert"):
        torch.jit.script(model)
    torch.jit.script(faltung.revert(model))


class Dense(nn.Linear):
    pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_converted_model_without_convolutions_can_be_scripted():
    model, input = faltung.convert(Dense(3, 3)), torch.randn(3)
    assert torch.equal(torch.jit.script(model)(input), model(input))


LOADS_AND_THEN_SHARDS = """
import pickle, sys, torch
pickle.load(sys.stdin.buffer)
assert "torch.distributed.tensor" not in sys.modules
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh, ones = init_device_mesh("cpu", (2,)), torch.ones(1, 1, 3, 3)
torch.conv2d(*[DTensor.from_local(ones, mesh, [cut]) for cut in (Shard(2), Replicate())])
"""


def test_dtensors_are_checked_in_a_process_that_unpickles_the_model():
    command, model = [sys.executable, "-c", LOADS_AND_THEN_SHARDS], faltung.convert(nn.ReLU())
    finished = subprocess.run(command, input=pickle.dumps(model), capture_output=True)
    assert b"torch's own convolution would be wrong" in finished.stderr


def test_convert_takes_only_modules():
    with pytest.raises(
        faltung.ArgumentError, match=r"model must be a torch\.nn\.Module, not OrderedDict"
    ):
        faltung.convert(depthwise_model().state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_converted_model_can_be_saved_and_traced():
    model, input = faltung.convert(depthwise_model()), torch.randn(1, 8, 40, 40)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, torch.fx.symbolic_trace(model), torch.jit.trace(model, input)):
        torch.testing.assert_close(other(input * 2), model(input * 2))


def test_training_follows_the_same_path(device):
    original = depthwise_model().to(device)
    input, target = (
        torch.randn(4, 8, 40, 40, device=device),
        torch.ones(4, 4, 40, 40, device=device),
    )

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            loss = (model(input) - target).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses(faltung.convert(copy.deepcopy(original))))
    assert ours == pytest.approx(list(losses(original)), rel=1e-3)
    assert ours[-1] < ours[0] / 4


def test_a_sequence_model_can_still_view_its_output(device):
    layer = faltung.convert(nn.Conv1d(8, 8, 3, groups=8, device=device))
    assert layer(torch.randn(2, 30, 8, device=device).mT).view(2, -1).shape == (2, 224)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("groups", [1, 4])
def test_the_first_call_under_autocast_is_like_the_next(device, mode, groups):
    """Checkpointing needs the same tensors to be saved both times."""
    layer = faltung.nn.Conv3d(4, 4, 3, padding=1, padding_mode=mode, groups=groups, device=device)
    x, gradients = torch.randn(2, 4, 5, 5, 5, device=device, requires_grad=True), []
    for _ in range(2):
        with torch.autocast(device):
            y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        gradients += torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(*gradients)


def test_a_layer_that_was_left_to_torch_is_chosen_for_again(monkeypatch):
    layer, x = depthwise_model()[0], torch.randn(2, 8, 9, 9)
    faltung.convert(layer)

    def nodes(x):
        return {layer(x).grad_fn.name() for _ in range(2)}

    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    assert nodes(x) == {"ConvolutionBackward0"}
    monkeypatch.delenv("FALTUNG_DISABLE")
    layer.double()
    assert nodes(x.double()) == {"ConvolutionBackward0"}
    layer.float()
    assert nodes(x) == {"_ConvolutionBackward"}
