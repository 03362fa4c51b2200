"""Models that keep state are refused, and those that keep only a cache or a record are not."""

import collections
import dataclasses
import itertools
import queue
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Network, assert_same, conv
from torch import nn

import faltung

SHAPE = (2, 4, 8, 8)


@dataclasses.dataclass(slots=True)
class Slots:
    calls: int = 0


def with_state(forward):
    model = Network(forward, conv=conv(), norm=nn.BatchNorm2d(4))
    model.last, model.calls, model.log, model.cache = None, 0, [], {}
    model.box, model.slots = types.SimpleNamespace(total=0), Slots()
    model.window, model.counts = collections.deque(maxlen=9), np.zeros(1)
    model.ticks, model.peak = itertools.count(), torch.tensor(100.0)
    model.cycle, model.rng = itertools.cycle([1] * 50 + [2]), random.Random(0)
    model.numpy_rng = np.random.default_rng(0)
    return model.eval()


def differences(m, x):
    before, m.last = m.last, x
    return x - (x if before is None else before)


def sums(m, x):
    m.box.total = m.box.total + x
    return m.box.total


def warms_up(m, x):
    m.calls += 1
    return x * (m.calls > 1000)


def warms_up_in_slots(m, x):
    m.slots.calls += 1
    return x * (m.slots.calls > 1000)


def warms_up_in_an_array(m, x):
    m.counts += 1
    return x * bool(m.counts > 1000)


def delays(m, x):
    m.window.append(x)
    return m.window[0] if len(m.window) == 9 else x


def follows_peaks(m, x):
    m.peak = torch.maximum(m.peak, x.max())
    return x / m.peak


def keeps_the_first_mask(m, x):
    return x * m.cache.setdefault("mask", x.isfinite())


def keeps_the_first_maximum(m, x):
    return x / m.cache.setdefault("maximum", x.max().item())


def replaces_a_buffer(m, x):
    before, m.norm.running_mean = m.norm.running_mean, x.mean((0, 2, 3))
    return x + before.sum()


def counts_in_a_buffer(m, x):
    m.norm.num_batches_tracked += 1
    return m.norm(x)


def warms_up_by_a_bounded_log(m, x):
    bounds_its_log(m, x)
    return x * (1 + (len(m.log) == 50))


def acts_at_one_length(m, x):
    m.log.append(0)
    return x * (1 + (len(m.log) == 50))


def workspace(m, *shape):
    if m.last is None or m.last.shape != shape:
        m.last = torch.zeros(shape, device=m.conv.weight.device)
    return m.last


def counts_in_a_workspace(m, x):
    return x * (workspace(m, 1).add_(1) > 1000)


def keeps_a_peak_in_a_workspace(m, x):
    peaks = workspace(m, 2)
    peaks[0] = 100
    peaks[1] = torch.maximum(peaks[1], x.max())
    return x / peaks.max()


CALLS, TOTALS = 0, {"calls": [0]}


def warms_up_in_a_global(m, x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 1000)


def warms_up_in_a_global_list(m, x):
    TOTALS["calls"][0] += 1
    return x * (TOTALS["calls"][0] > 1000)


def in_a_closure():
    calls = 0

    def forward(m, x):
        nonlocal calls
        calls += 1
        return x * (calls > 1000)

    return forward


@pytest.mark.parametrize(
    ("forward", "place"),
    [
        (differences, "in last"),
        (sums, "in box.total"),
        (warms_up, "in calls"),
        (warms_up_in_slots, "in slots.calls"),
        (warms_up_in_an_array, "in counts"),
        (lambda m, x: x * (next(m.ticks) > 1000), "ticks"),
        (lambda m, x: x * next(m.cycle), "in cycle"),
        (lambda m, x: x * (m.rng.random() < 1e-9), "in rng"),
        (lambda m, x: x * bool(m.numpy_rng.random() < 1e-9), "in numpy_rng"),
        (lambda m, x: x * (random.random() < 1e-9), "in random"),
        (lambda m, x: x * bool(np.random.rand() < 1e-9), "in numpy.random"),
        (lambda m, x: (random.shuffle(order := [1, 2]), x * order[0])[1], "in random"),
        (warms_up_by_a_bounded_log, "in log"),
        (acts_at_one_length, "in log"),
        (counts_in_a_workspace, "in last"),
        (keeps_a_peak_in_a_workspace, "in last"),
        (warms_up_in_a_global, "in CALLS"),
        (warms_up_in_a_global_list, r"in TOTALS.calls\[0\]"),
        (delays, "in window"),
        (follows_peaks, "in peak"),
        (keeps_the_first_mask, "in cache"),
        (keeps_the_first_maximum, "in cache"),
        (replaces_a_buffer, "in norm.running_mean"),
        (in_a_closure(), "in function.calls"),
        (counts_in_a_buffer, "norm.num_batches_tracked"),
        (lambda m, x: F.batch_norm(x, *list(m.norm.buffers())[:2], training=True), "norm.running"),
    ],
)
def test_state_is_named(device, forward, place):
    model = with_state(forward).to(device)
    with pytest.raises(faltung.ArgumentError, match=rf"(keeps state|changes its own).*{place}"):
        faltung.freeze(model, torch.zeros(SHAPE, device=device))
    assert (model.last, model.calls, model.box.total, model.cache) == (None, 0, 0, {})


@pytest.mark.parametrize("statistic", [torch.max, torch.mean, torch.std])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_statistic_of_the_first_call_is_state(statistic, dtype):
    model = with_state(lambda m, x: x / m.cache.setdefault("first", statistic(x).item()))
    with pytest.raises(faltung.ArgumentError, match=r"keeps state .* in cache"):
        faltung.freeze(model, torch.zeros(SHAPE, dtype=dtype))


def masks_its_weight(m, x):
    """As PixelCNN."""
    m.conv.weight.data *= torch.ones(3, 3).tril()
    return m.conv(x)


def clips_its_weight(m, x):
    m.conv.weight.data = m.conv.weight.data.clamp(-0.1, 0.1)
    return m.conv(x)


@pytest.mark.parametrize("forward", [masks_its_weight, clips_its_weight])
def test_a_write_through_data_is_named(forward):
    with pytest.raises(faltung.ArgumentError, match=r"changes its own conv\.weight when it runs"):
        faltung.freeze(Network(forward, conv=conv()), torch.randn(SHAPE))


def test_a_weight_may_be_read_through_data():
    model = Network(lambda m, x: F.conv2d(x, m.conv.weight.data.tril()), conv=conv())
    assert_same(faltung.freeze(model, input := torch.randn(SHAPE)), model, input)


def test_state_in_a_class_is_refused():
    class Averaging(nn.Module):
        frames = collections.deque(maxlen=2)  # noqa: RUF012

        def forward(self, x):
            self.frames.append(x)
            return sum(self.frames) / len(self.frames)

    with pytest.raises(faltung.ArgumentError, match=r"keeps state.*in Averaging.frames"):
        faltung.freeze(Averaging(), torch.ones(SHAPE))


def test_a_count_in_a_class_is_refused_only_if_it_is_read():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x, warms_up):
            Counting.calls += 1
            return x * (warms_up and Counting.calls > 1000)

    frozen = faltung.freeze(Counting(), torch.ones(SHAPE), False)
    with pytest.raises(faltung.ArgumentError, match=r"keeps state.*in Counting.calls"):
        frozen(torch.ones(SHAPE), True)
    assert type(Counting.calls) is int


def test_other_threads_draw_and_seed_during_a_check():
    def draw():
        drawn.put((type(random.random()), torch.manual_seed(0) is torch.default_generator))

    def forward(m, x):
        if not torch.compiler.is_exporting():
            (thread := threading.Thread(target=draw)).start()
            thread.join()
        return x + 1

    drawn = queue.SimpleQueue()
    faltung.freeze(Network(forward), torch.ones(SHAPE))
    assert drawn.qsize() > 2
    assert {drawn.get() for _ in range(drawn.qsize())} == {(float, True)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_state_is_found_in_16_bits(dtype):
    model = with_state(lambda m, x: keeps_the_first_mask(m, m.conv(x))).to(dtype)
    with pytest.raises(faltung.ArgumentError, match="keeps state"):
        faltung.freeze(model, torch.ones(SHAPE, dtype=dtype))


def keeps_the_first_size(m, x, **_):
    return x / m.cache.setdefault("size", x.shape[-1])


def streams_single_frames(m, x, **_):
    return differences(m, x) if len(x) == 1 else x


def takes_a_gain(m, x, gain=None):
    m.last = gain or m.last
    return x * (m.last or 1)


@pytest.mark.parametrize("forward", [keeps_the_first_size, streams_single_frames, takes_a_gain])
def test_state_that_only_a_later_call_shows(forward):
    model, input = with_state(forward), torch.randn(SHAPE)
    frozen = faltung.freeze(model, input)
    with pytest.raises(faltung.ArgumentError, match="keeps state"):
        frozen(input[:1, :, :, :5], gain=2)
    assert_same(frozen, model, input)


def caches_by_size(m, x):
    if (size := x.shape[-1]) not in m.cache:
        m.cache[size] = torch.arange(size).to(x) * x.new_ones(1)
    return m.conv(x) + m.cache[size]


def caches_the_last_size(m, x):
    if m.last != x.shape[2:]:
        m.cache["ramp"] = torch.ones_like(x[0, 0]).cumsum(1)
    m.last = x.shape[2:]
    return m.conv(x) + m.cache["ramp"]


def records(m, x):
    with torch.inference_mode():
        m.peak = x.max()
    m.calls += 1
    m.last = m.cache["features"] = m.conv(x)
    m.log.append(m.last)
    m.box.total = m.box.total + x.sum()
    return m.last.relu() + m.cache["features"]


def hands_over_its_features(m, x):
    """As timm's `FeatureHooks`."""
    m.cache.setdefault("features", {})["conv"] = m.conv(x)
    features, m.cache["features"] = m.cache["features"], {}
    return list(features.values())


def bounds_its_log(m, x):
    m.log.append(len(x))
    while len(m.log) > 100:
        m.log.pop(0)
    return m.conv(x)


def slices_its_log(m, x):
    m.log.append(len(x))
    m.log = m.log[-100:]
    return m.conv(x)


def reuses_a_workspace(m, x):
    return workspace(m, *x.shape).copy_(m.conv(x)) * 2


def pads_in_a_workspace(m, x):
    padded = workspace(m, *x.shape[:-1], x.shape[-1] + 2)
    padded[..., 1:-1] = x
    return m.conv(padded)


def drops_layers_in_training(m, x):
    draws = random.random(), np.random.uniform(0, 1), m.rng.random()
    return x if m.training and min(draws) < 0.1 else m.conv(x)


HARMLESS = [caches_by_size, caches_the_last_size, records, hands_over_its_features, bounds_its_log]
HARMLESS += [slices_its_log, reuses_a_workspace, pads_in_a_workspace, drops_layers_in_training]


@pytest.mark.parametrize("forward", HARMLESS)
def test_caches_and_records_freeze(device, forward):
    model = with_state(forward).to(device)
    frozen = faltung.freeze(model, torch.randn(SHAPE, device=device))
    inputs = [torch.randn(2, 4, 8, cols, device=device) for cols in (8, 5, 6, 8)]
    results = list(map(frozen, inputs))
    assert (model.last, model.calls, model.log, model.cache) == (None, 0, [], {})
    torch.testing.assert_close(results, list(map(model, inputs)))


def test_what_a_hook_has_captured_is_copied_where_it_can_be():
    model, outputs, events = conv(), [], queue.Queue()
    model.register_forward_hook(lambda _, __, y: outputs.append(y) or events.put("called"))
    frozen, input = faltung.freeze(model, torch.randn(SHAPE)), torch.randn(SHAPE)
    assert outputs == []
    assert set(events.queue) == {"called"}
    assert_same(frozen, model, input)


UNSET = object()


def test_functions_and_sentinels_keep_their_identity():
    def forward(m, x):
        return x + (m.activation is F.relu) + 2 * (m.option is UNSET)

    model, input = Network(forward, activation=F.relu, option=UNSET), torch.randn(SHAPE)
    assert_same(faltung.freeze(model, input), model, input)


def replaces_an_item(m, x, cache):
    before, cache["tail"] = cache["tail"], x
    return x + before


def overwrites_a_cache(m, x, cache):
    y = x + cache["tail"]
    cache["tail"].copy_(x)
    return y


def decays(m, x, cache):
    y = x + cache["tail"]
    cache["tail"].mul_(0.5)
    return y


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (replaces_an_item, "cache.tail"),
        (lambda m, x, cache: cache["past"].append(x) or x, "cache.past"),
        (lambda m, x, cache: x + cache.pop("tail"), "cache"),
        (overwrites_a_cache, "cache.tail"),
        (decays, "cache.tail"),
        (lambda m, x, cache: cache["tail"].add_(x).tanh(), "cache.tail"),
        (lambda m, x, cache: x + cache["tail"].add_(0.1).sin(), "cache.tail"),
        (lambda m, x, cache: x.add_(cache["tail"]), r"args\[0\]"),
        (lambda m, x, cache: (x + 1, x.mul_(0.5))[0], r"args\[0\]"),
        (lambda m, x, cache: x * cache["step"].add_(1), "cache.step"),
    ],
)
def test_writes_to_arguments_are_named(forward, name):
    cache = {"tail": (tail := torch.zeros(SHAPE)), "past": [], "step": torch.tensor(0)}
    with pytest.raises(faltung.ArgumentError, match=f"writes to its argument {name},"):
        faltung.freeze(Network(forward), torch.randn(SHAPE), cache=cache)
    assert cache == {"tail": tail, "past": [], "step": 0}
    assert not tail.any()


@pytest.mark.parametrize("kind", [nn.Mish, nn.Hardsigmoid, nn.Hardswish, nn.LeakyReLU, nn.CELU])
def test_any_activation_may_overwrite_any_input(kind):
    model = Network(lambda m, x, y: x + m.activation(y), activation=kind(inplace=True))
    inputs = torch.randn(SHAPE), torch.randn(SHAPE)
    assert_same(faltung.freeze(model, *inputs), model, *inputs)


def test_an_input_that_is_scratch_must_not_be_given_twice():
    model, input = Network(lambda m, x, y: x.sub_(0.5).relu_() + y.relu_()), torch.randn(SHAPE)
    frozen = faltung.freeze(model, input, input.clone())
    assert_same(frozen, model, input, input.clone())
    with pytest.raises(faltung.ArgumentError, match=r"gives another result.*one tensor"):
        frozen(input, input)


@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layer_keeps_no_state_and_has_its_weights_in_one_block(device):
    model = Network(lambda m, x: m.lstm(m.conv(x).flatten(2))[0], conv=conv(), lstm=nn.LSTM(64, 8))
    model, x = model.to(device).eval(), torch.randn(SHAPE, device=device)
    assert_same(faltung.freeze(model, x), model, x, limit=5e-3)
