"""Hooks, a `__call__` of the class's own and replaced methods act as they do on the model."""

import copy
import functools
import inspect

import pytest
import torch
from networks import Autoencoder, Network, assert_same, conv, fused_calls
from torch import nn
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)
from torch.utils.flop_counter import FlopCounterMode

import faltung

SHAPE = (2, 4, 8, 8)


class Predictor(Network):
    def predict(self, x):
        return self(x) + 2 * self.forward(x)


class Preprocessing(Predictor):
    def __call__(self, x):
        return super().__call__(x / 2) + 1


def plain(m, x):
    return m.body(x)


def branching(m, x):
    return m.body(x if x.max() > -9 else -x)


def negate(_, __, y):
    return -y


def hooked(model):
    model.register_forward_pre_hook(lambda _, args: args[0] + 1)
    return model


MODELS = {
    "whole": lambda: Predictor(plain, body=conv()),
    "partly": lambda: Predictor(branching, body=conv()),
    "hooked": lambda: hooked(Predictor(plain, body=conv())),
    "own call": lambda: Preprocessing(plain, body=conv()),
    "own call, partly": lambda: Preprocessing(branching, body=conv()),
}


@pytest.fixture(params=MODELS)
def case(request):
    model, x = MODELS[request.param]().eval(), torch.randn(SHAPE)
    return faltung.freeze(model, x), model, x


@torch.no_grad()
def assert_all_ways_agree(frozen, model, x):
    torch.testing.assert_close(
        *([each(x), each.forward(x), each.predict(x)] for each in (frozen, model))
    )


def test_every_way_in_follows_hooks_and_replacements(case):
    frozen, model, x = case
    assert_all_ways_agree(*case)
    assert fused_calls(frozen, x) == 1
    with register_module_forward_hook(lambda _, __, y: y + 1):
        assert_all_ways_agree(*case)
    with register_module_forward_pre_hook(lambda m, args: args[0] * isinstance(m, Predictor)):
        assert_all_ways_agree(*case)
    for each in (frozen, model):
        each.register_forward_hook(negate)
        each.register_forward_pre_hook(lambda _, args: 3 * args[0], prepend=True)
    assert_all_ways_agree(*case)
    for each in (frozen, model):
        each.forward = lambda x, forward=each.forward: forward(x).exp()
    assert_all_ways_agree(*case)
    del frozen.forward, model.forward
    assert_all_ways_agree(copy.deepcopy(frozen), model, x)


def halving(module, x):
    return module.old_forward(x / 2)


def wrap(module):
    """As Accelerate attaches its hooks."""
    module.old_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(halving, module), module.forward)


@pytest.mark.parametrize("name", ["whole", "partly", "hooked"])
def test_a_wrapper_may_keep_the_old_method_on_the_module(name):
    model, x = MODELS[name]().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, x)
    for each in (frozen, frozen.body, model, model.body):
        wrap(each)
    other = copy.deepcopy(frozen)
    assert_same(frozen, model, x)
    for each in (other, model):
        nn.init.ones_(each.body.bias)
    assert_same(other, model, x)


@pytest.mark.parametrize("name", ["whole", "partly"])
def test_apply_may_wrap_the_frozen_method(name):
    model, x = MODELS[name]().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model, x)
    assert_all_ways_agree(frozen.apply(wrap), model.apply(wrap), x)
    with register_module_forward_hook(negate):
        assert_all_ways_agree(frozen, model, x)


def test_the_hook_of_a_converted_model_counts_as_none():
    model = faltung.convert(nn.Sequential(conv()), channels_last=True)
    frozen = faltung.freeze(model, x := torch.randn(SHAPE))
    with frozen.register_forward_hook(negate), model.register_forward_hook(negate):
        assert_same(frozen, model, x)
        assert [fused_calls(each, x) for each in (frozen, frozen.forward)] == [1, 1]


def test_a_hook_that_records_sees_each_call_and_costs_no_speed():
    frozen, results = faltung.freeze(conv(), x := torch.randn(SHAPE)), []
    with frozen.register_forward_hook(lambda _, __, y: results.append(y)):
        torch.testing.assert_close([frozen(n * x) for n in range(7)], results)
        assert fused_calls(frozen, x) == 1
        assert not frozen(x.requires_grad_()).requires_grad


def test_a_hook_reaches_a_frozen_method_that_calls_the_model():
    model, x = MODELS["whole"]().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model.predict, x)
    with frozen.register_forward_hook(negate), model.register_forward_hook(negate):
        assert_all_ways_agree(frozen, model, x)
    seen = []
    with frozen.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        frozen.predict(x), frozen.predict(-x)
    torch.testing.assert_close(seen, [x, -x])
    assert_all_ways_agree(frozen, model, x)


def test_the_forward_beside_a_frozen_method_is_the_models():
    model, z, seen = Autoencoder().eval(), torch.randn(SHAPE, requires_grad=True), []
    frozen = faltung.freeze(model.decode, z)
    assert inspect.signature(frozen.forward) == inspect.signature(model.forward)
    frozen.register_full_backward_hook(lambda _, gradients, __: seen.extend(gradients))
    frozen.decode, model.decode = torch.neg, torch.neg
    frozen(z).sum().backward()
    torch.testing.assert_close(seen, list(torch.autograd.grad(model(z).sum(), z)))


def test_forward_can_be_frozen_without_the_call_around_it(tmp_path):
    model, x = MODELS["own call"]().eval(), torch.randn(SHAPE)
    frozen = faltung.freeze(model.forward, x)
    assert_all_ways_agree(frozen, model, x)
    assert [fused_calls(each, x) for each in (frozen, frozen.forward)] == [1, 1]
    with pytest.raises(faltung.ArgumentError, match="saved without the hooks or the __call__"):
        frozen.save(tmp_path / "model")


def test_a_submodule_with_a_call_of_its_own_is_frozen_inside_it():
    model, x = Network(branching, body=MODELS["own call"]()).eval(), torch.randn(SHAPE)
    assert_same(frozen := faltung.freeze(model, x), model, x)
    assert "frozen submodules: body\n" in repr(frozen)


def test_a_forward_that_would_miss_what_its_hooks_write_is_refused():
    model, x = nn.utils.spectral_norm(conv()).eval(), torch.randn(SHAPE)
    assert_same(frozen := faltung.freeze(model, x), model, x)
    with pytest.raises(faltung.ArgumentError, match="the model's calls write weight"):
        frozen.forward(x)


def test_global_hooks_are_never_captured(tmp_path):
    frozen = faltung.freeze(model := conv(), x := torch.randn(SHAPE))
    with FlopCounterMode(display=False) as counter:
        frozen(torch.randn(1, 4, 9, 9))
        for use in (lambda: frozen.save(tmp_path / "model"), lambda: faltung.freeze(model, x)):
            with pytest.raises(faltung.ArgumentError, match="under a global forward hook"):
                use()
    with FlopCounterMode(display=False) as expected:
        model(torch.randn(1, 4, 9, 9))
    assert counter.get_flop_counts() == expected.get_flop_counts()
    assert fused_calls(frozen, x) == 1


def refuse_graphs(graph, _):
    raise AssertionError(f"the compiler got into a frozen model: {graph}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "hooked"])
def test_a_loaded_model_is_one_module_with_hooks_of_its_own(name, tmp_path):
    model, x = MODELS[name]().eval(), torch.randn(SHAPE)
    faltung.freeze(model, x).save(tmp_path / "model")
    loaded, expected = faltung.Frozen.load(tmp_path / "model"), model(x)
    other = copy.deepcopy(loaded)
    other.register_forward_hook(negate)
    with register_module_forward_hook(lambda _, __, y: y + 1):
        torch.testing.assert_close([loaded(x), other(x)], [expected + 1, -expected - 1])
    torch.testing.assert_close(torch.compile(other, backend=refuse_graphs)(x), -expected)
    if name == "hooked":
        with pytest.raises(faltung.ArgumentError, match="has only the method __call__"):
            loaded.forward(x)


def test_what_lies_around_the_graphs_is_not_dropped(tmp_path):
    frozen = faltung.freeze(MODELS["whole"](), x := torch.randn(SHAPE))

    def assert_refused():
        for use in (
            lambda: frozen.save(tmp_path / "model"),
            lambda: faltung.freeze(frozen, x),
            lambda: faltung.freeze(frozen.predict, x),
        ):
            with pytest.raises(faltung.ArgumentError, match="hooks of its own or a replaced"):
                use()

    with frozen.register_forward_hook(negate):
        assert_refused()
    frozen.forward = torch.neg
    assert_refused()


def test_a_new_hook_that_would_record_nothing_is_named():
    frozen, features = faltung.freeze(nn.Sequential(conv()), x := torch.randn(SHAPE)), []
    frozen.get_submodule("0").register_forward_hook(lambda _, __, y: features.append(y))
    with pytest.warns(RuntimeWarning, match="new hooks on 0 will not record"):
        frozen(x)


def test_a_traced_model_keeps_its_hooks():
    model, x = torch.fx.symbolic_trace(nn.Sequential(conv())), torch.randn(SHAPE)
    model.register_forward_pre_hook(lambda _, args, __: ((2 * args[0],), {}), with_kwargs=True)
    model.register_forward_hook(negate)
    assert_same(faltung.freeze(model, x), model, x)
