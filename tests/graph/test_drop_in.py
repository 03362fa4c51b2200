"""A frozen model stands for its module: methods, attributes, and changes to those."""

import copy
import inspect
import pickle

import pytest
import torch
from networks import Autoencoder, Network, assert_same, conv, counting, fused_calls
from torch import nn

import faltung
from faltung.graph import capture

SHAPE = (2, 4, 8, 8)


def test_a_frozen_method_comes_with_the_rest_of_its_module():
    model, z = Autoencoder().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model.decode, z)
    assert repr(frozen).startswith("Frozen Autoencoder.decode, for 2x4x8x8")
    assert_same(frozen.decode, model.decode, z)
    assert_same(frozen.encode, model.encode, z)
    assert_same(frozen, model, z)
    assert (frozen.config, frozen.dtype, frozen.gain) == (model.config, torch.float32, 1)
    assert inspect.signature(frozen.decode) == inspect.signature(model.decode)
    assert "encode" in dir(frozen)
    assert not list(frozen.parameters())
    assert not hasattr(frozen, "absent")
    assert frozen.to("cpu", torch.float32).to(memory_format=torch.channels_last) is frozen
    with torch.no_grad():
        assert [fused_calls(each, z) for each in (frozen.decode, frozen, frozen.encode)] == [
            1,
            1,
            0,
        ]
    assert frozen(z).grad_fn, "only the frozen method gives up its gradients"


@pytest.mark.slow
def test_a_second_method_is_frozen_beside_the_first():
    model, z = Autoencoder().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(faltung.freeze(model.decode, z).encode, z)
    with torch.no_grad():
        assert [fused_calls(each, z) for each in (frozen.decode, frozen.encode, frozen)] == [
            1,
            1,
            2,
        ]
        assert_same(frozen, model, z)


def test_methods_are_found_whatever_their_functions_are_called():
    class Decorated(Autoencoder):
        run = lambda self, z: self.decode(z) + 1  # noqa: E731

    model, z = Decorated().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model.run, z)
    assert_same(frozen.run, model.run, z)
    assert repr(faltung.freeze(frozen.run, z)).startswith("Frozen Decorated.run")


CHANGES = {
    "a method": lambda m: m.set_gain(2),
    "an attribute": lambda m: setattr(m, "gain", 3),
    "an item": lambda m: m.config.update(shift=5),
    "a weight": lambda m: nn.init.constant_(m.decoder[0].bias, 1),
    "a weight's memory": lambda m: setattr(m.decoder[0].bias, "data", torch.ones(4)),
    "apply": lambda m: m.apply(lambda x: hasattr(x, "bias") and nn.init.constant_(x.bias, 1)),
    "a layer": lambda m: m.decoder.append(nn.Tanh()),
    "a hook": lambda m: m.decoder.register_forward_hook(lambda _, __, y: -y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_through_the_frozen_model_reach_its_method_and_not_the_original(name):
    model, z = Autoencoder().eval(), torch.randn(SHAPE)
    frozen, before = faltung.freeze(model.decode, z), model.decode(z)
    CHANGES[name](frozen)
    assert torch.equal(model.decode(z), before)
    CHANGES[name](model)
    assert not torch.allclose(model.decode(z), before)
    assert_same(frozen.decode, model.decode, z)


def test_what_changes_nothing_takes_no_capture():
    frozen = faltung.freeze(Autoencoder().decode, z := torch.randn(SHAPE))
    with counting(capture, "capture") as captures:
        frozen.config = dict(frozen.config)
        frozen.set_gain(1)
        frozen.decode(frozen.encode(z).detach())
    assert not captures.called


def test_a_record_that_would_be_stale_is_not_given():
    model = Network(lambda m, x: m.features.append(y := m.conv(x)) or y, conv=conv(), features=[])
    frozen = faltung.freeze(model, torch.randn(SHAPE))
    with pytest.raises(AttributeError, match="the model writes features when it runs"):
        frozen.features.pop()
    assert frozen.conv.out_channels == 4


def test_a_generator_may_be_passed_unless_it_is_used():
    class Sampler(Autoencoder):
        def forward(self, z, generator, how=""):
            noise = torch.randn(z.shape, generator=generator) if how == "draws" else 0
            return self.decode(z) + noise + (how == "reads" and generator.initial_seed())

    model, z = Sampler().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, z, torch.Generator())
    with counting(capture, "capture") as captures:
        assert_same(frozen, model, z, torch.Generator())
    assert not captures.called
    for how in ("draws", "reads"):
        with pytest.raises(faltung.ArgumentError, match="chooses the seed or the generator"):
            frozen(z, torch.Generator(), how)


def scaled(m, x):
    return m.body(x) * getattr(m, "gain", 1)


def branching(m, x):
    return scaled(m, x if x.max() > -9 else -x)


WHOLE_OR_PARTLY = pytest.mark.parametrize("forward", [scaled, branching])


@WHOLE_OR_PARTLY
def test_a_deep_copy_is_changed_on_its_own(forward):
    model, x = Network(forward, body=conv(), gain=1).eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, x)
    frozen.register_forward_hook(lambda _, __, y: -y)
    other, method = copy.deepcopy([frozen, frozen.forward])
    other.gain = 2
    torch.testing.assert_close(
        [frozen(x), other(x), method(x)], [n * model(x) for n in (-1, -2, 2)]
    )
    assert fused_calls(other, x) == 1
    del other.gain
    torch.testing.assert_close(other(x), -model(x))


@pytest.mark.slow
def test_a_deep_copy_is_saved_with_the_calls_so_far(tmp_path):
    model, z = Autoencoder().eval(), torch.randn(SHAPE)
    copy.deepcopy(faltung.freeze(model.decode, z)).save(tmp_path / "model")
    loaded = copy.deepcopy(faltung.Frozen.load(tmp_path / "model")).eval()
    assert_same(loaded.decode, model.decode, z)
    with pytest.raises(AttributeError, match="has no encode, but only the method decode"):
        loaded.encode(z)


def test_eval_undoes_the_training_of_a_submodule():
    model, x = nn.Sequential(conv(), nn.Dropout()).eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, x)
    frozen.get_submodule("1").train()
    assert not frozen(x).all()
    assert_same(frozen.eval(), model, x)


def test_a_model_with_a_frozen_part_resumes_from_its_checkpoint():
    model = nn.Sequential(faltung.freeze(conv(), torch.randn(SHAPE)), conv())
    model.load_state_dict(model.state_dict() | {"1.bias": torch.ones(4)})
    assert model[1].bias.eq(1).all()
    found = model.load_state_dict(model[1].state_dict(prefix="1."), strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (["0.weight", "0.bias"], [])
    with pytest.raises(faltung.ArgumentError, match="given other weights"):
        model.load_state_dict(model.state_dict() | {"0.bias": torch.ones(4)})


def test_a_failure_under_autocast_says_that_it_is_ignored():
    frozen = faltung.freeze(model := conv(), x := torch.randn(SHAPE))
    for use in (frozen, lambda x: faltung.freeze(model, x)):
        with (
            torch.autocast("cpu"),
            pytest.raises(faltung.ArgumentError, match="ignores its caller"),
        ):
            use(x.bfloat16())


def test_a_frozen_submodule_is_pickled_as_torchs():
    model, x = Network(branching, body=conv()).eval(), torch.randn(SHAPE)
    data = pickle.dumps(faltung.freeze(model, x).body)
    assert b"faltung" not in data
    assert torch.equal(pickle.loads(data)(x), model.body(x))


@pytest.mark.slow
def test_a_model_whose_copies_start_in_training_is_frozen_in_eval_mode():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    for layer in (nn.Dropout(), nn.BatchNorm2d(4)):
        model = extraction.create_feature_extractor(nn.Sequential(conv(), layer), ["1"])
        frozen = faltung.freeze(model, x := torch.randn(SHAPE))
        assert_same(frozen, model.eval(), x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_model_is_pointed_to_enable():
    with pytest.raises(faltung.ArgumentError, match=r"faltung\.enable\(\) speeds up"):
        faltung.freeze(torch.jit.script(conv()), torch.randn(SHAPE))
