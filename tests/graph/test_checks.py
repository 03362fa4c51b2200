"""The first call of each shape is compared with the model, and disturbs nothing."""

import logging
import math
import queue
import random
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from networks import Network, assert_same, conv, counting
from torch import manual_seed, nn
from torch.compiler import is_compiling

import faltung
from faltung.graph import capture, eager
from faltung.graph.plans.joined import Joined

SHAPE = (2, 4, 8, 8)
SIZE_QUESTIONS = {
    "isinstance": lambda x: 2 if isinstance(x.shape[0], int) else 3,
    "text": lambda x: 1 + (f"{x.shape[3]}" == "6"),
    "text of the batch": lambda x: {"2": 1, "3": 1.0001}.get(str(x.shape[0]), 1),
    "strides": lambda x: 1 + x.is_contiguous(),
}


@pytest.mark.parametrize("name", SIZE_QUESTIONS)
@pytest.mark.parametrize("first", [0, math.nan])
def test_questions_that_leave_no_guard(device, name, first):
    """Even where the first input of a shape gives the same result on either branch."""
    model = Network(lambda m, x: m.conv(x) * SIZE_QUESTIONS[name](x), conv=conv(bias=False))
    frozen = faltung.freeze(model.to(device), torch.zeros(SHAPE, device=device))
    inputs = [torch.randn(n, 4, 8, cols, device=device) for n, cols in ((2, 8), (3, 5), (3, 6))]
    for input in (*inputs, inputs[0].mT):
        frozen(torch.full_like(input, first))
        assert_same(frozen, model, input)


def test_a_small_difference_shows_in_16_bits(device):
    def forward(m, x):
        return m.conv(x) * (1.02 if isinstance(x.shape[0], int) else 1)

    model = Network(forward, conv=conv()).to(device, torch.bfloat16)
    input = torch.randn(SHAPE).to(device, torch.bfloat16)
    assert_same(faltung.freeze(model, input), model, input, limit=8e-3)


def test_plain_outputs_and_tensors_that_are_one():
    model = Network(lambda m, x, y: (x + (x is not y), f"{x.shape[0]} images"))
    x, y = torch.randn(2, *SHAPE)
    frozen = faltung.freeze(model, x, y)
    assert frozen(x, y)[1] == "2 images"
    with pytest.raises(faltung.ArgumentError, match="gives another result"):
        frozen(x, x)


@pytest.mark.parametrize(
    "is_huge",
    [
        lambda x: x.max() > 1e6,
        lambda x: float(x.max()) > 1e6,
        lambda x: x.max().item() > 1e6,
        lambda x: max(x.amax((1, 2, 3)).tolist()) > 1e6,
        lambda x: x.numpy().max() > 1e6,
    ],
)
def test_a_caught_failure_to_read_values_is_refused(is_huge):
    """On the example, both branches give the same."""

    def forward(m, x):
        try:
            return x / 1e6 if is_huge(x) else x + 0
        except Exception:
            return x + 0

    with pytest.raises(faltung.ArgumentError, match=r"values in line \d+ of test_checks.py"):
        faltung.freeze(Network(forward), torch.randn(SHAPE))


def test_an_exception_that_the_model_meets_too_is_no_obstacle():
    def forward(m, x):
        try:
            return x.view(-1, 7)
        except RuntimeError:
            return x.view(-1, 8)

    model = Network(forward)
    frozen = faltung.freeze(model, torch.randn(SHAPE))
    for batch in (2, 7, 3):
        assert_same(frozen, model, torch.randn(batch, 4, 8, 8))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: x * (1.1 if torch.compiler.is_exporting() else 1), "another result for 2x4"),
        (lambda m, x: x * random.SystemRandom().random(), "keeps state|another result"),
        (lambda m, x: (torch.manual_seed(5), x + torch.randn_like(x))[1], "chooses the seed"),
        (lambda m, x: (manual_seed(5), x + torch.randn_like(x))[1], "chooses the seed"),
        (lambda m, x: x if is_compiling() or x.max() < 100 else x / 255, "branches on a tensor"),
        (lambda m, x: x / 255 if not is_compiling() and x.max() > 20 else x, "branches on a"),
        (lambda m, x: x if is_compiling() or x.min().item() > -9 else -x, "branches on a tensor"),
        (lambda m, x: x if is_compiling() or x.isfinite().all() else x * 0, "branches on a tensor"),
        (lambda m, x: torch.randn(8, generator=torch.Generator()) + x, "chooses the seed"),
    ],
)
def test_what_no_capture_can_follow_is_refused(forward, reason):
    input, state = torch.randn(SHAPE), torch.get_rng_state()
    with pytest.raises(faltung.ArgumentError, match=reason):
        faltung.freeze(Network(forward), input)
    assert torch.equal(torch.get_rng_state(), state)


def test_seeding_is_refused_where_a_fork_has_lost_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(faltung.ArgumentError, match="chooses the seed"):
        faltung.freeze(Network(lambda m, x: (manual_seed(5), x)[1]), torch.randn(SHAPE))


def test_values_may_be_validated_outside_a_capture():
    def forward(m, x):
        if not is_compiling():
            assert not x.isnan().any()
            m.is_large = bool(x.max() > 100)
        return m.conv(x)

    model, input = Network(forward, conv=conv()), torch.randn(SHAPE)
    assert_same(faltung.freeze(model, input), model, input)


def test_a_wrong_fusion_is_not_run(monkeypatch):
    model, input = nn.Sequential(conv(), nn.ReLU()), torch.randn(SHAPE)
    monkeypatch.setattr(Joined, "forward", lambda _, input: [input.relu()])
    with pytest.warns(RuntimeWarning, match="miss the model's result for 2x4x8x8"):
        frozen = faltung.freeze(model, input)
    assert_same(frozen, model, input)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x[:1].expand(SHAPE)])
def test_a_crop_is_checked_without_the_gaps_of_its_parent(view):
    def forward(m, x):
        if not is_compiling():
            seen.put((x.untyped_storage().nbytes(), x.is_contiguous(), x.stride(2) > x.stride(3)))
        return m.conv(x)

    crop, seen = view(torch.randn(2, 4, 256, 256)[..., :8, :8]), queue.SimpleQueue()
    faltung.freeze(Network(forward, conv=conv()), crop)
    ((nbytes, *layout),) = {seen.get() for _ in range(seen.qsize())}
    assert nbytes < 2 * crop.nbytes
    assert layout == [False, crop.stride(2) > crop.stride(3)]


def rounds_otherwise(x):
    """As a layer does that has a kernel of its own outside a capture."""
    return x * 3 / 3 if torch.compiler.is_exporting() else x


def chaotic(m, x):
    x = rounds_otherwise(x)
    for _ in range(12):
        x = (m.conv(x) * 9).sin()
    return x


HARMLESS = {
    "chaotic": chaotic,
    "argmax of ties": lambda m, x: torch.stack([x * 7 / 7, rounds_otherwise(x)]).argmax(0),
    "NaN": lambda m, x: m.conv(rounds_otherwise(x)).log(),
    "cancellation": lambda m, x: m.conv(rounds_otherwise(x) + 100) - m.conv(x * 0 + 100),
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_rounding_raises_no_alarm(device, name, dtype):
    model = Network(HARMLESS[name], conv=conv()).to(device, dtype)
    inputs = [torch.randn(batch, 4, 8, 8).to(device, dtype) for batch in (4, 5, 6)]
    with counting(capture, "capture") as captures:
        frozen = faltung.freeze(model, inputs[0])
        assert [frozen(input).shape for input in inputs] == [input.shape for input in inputs]
    assert captures.call_count <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sums_in_no_fixed_order_raise_no_alarm(dtype):
    def forward(m, x):
        y = m.conv(x).flatten()
        return y.new_zeros(3).index_add(0, torch.arange(len(y), device=x.device) % 3, y.abs() / 99)

    model = Network(forward, conv=conv(32, 32)).to("cuda", dtype)
    input = torch.randn(2, 32, 8, 8).to("cuda", dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_same(faltung.freeze(model, input), model, input, limit=0.2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_attention_and_control_flow_take_one_capture(device):
    def forward(m, x, padding):
        y = m.encoder(x, src_key_padding_mask=padding)
        return m.recurrent(torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)))[0]

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Network(forward, encoder=encoder, recurrent=nn.GRU(8, 8, batch_first=True))
    x, padding = torch.randn(1, 3, 8, device=device), torch.tensor([[0, 0, 1]], device=device) > 0
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with counting(capture, "capture") as captures:
            frozen = faltung.freeze(model.to(device).eval(), x, padding)
        assert_same(frozen, model, x, padding, limit=1e-4)
    assert captures.call_count == 1


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1, **options).eval()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "options",
    [{}, {"mask_check": False, "norm": nn.BatchNorm1d(4)}, {"enable_nested_tensor": False}],
)
def test_padded_tokens_are_what_the_fast_path_makes_of_them(device, options):
    """It gives zeros only if all padding comes last. The example has no padding at all."""
    model, x = encoder(**options).to(device), torch.randn(2, 4, 8, device=device)
    if model.norm:
        model.norm.running_mean += 1
    masks = [[0, 0, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1]]
    masks = [torch.tensor([masks[0], each], device=device) > 0 for each in masks]
    frozen = faltung.freeze(model, x, src_key_padding_mask=masks[0])
    for mask in masks:
        assert_same(frozen, model, x, src_key_padding_mask=mask, limit=1e-3)
    if not options:
        x[masks[1]] = math.nan
        assert not frozen(x, src_key_padding_mask=masks[1])[masks[1]].any()
        assert_same(frozen, model, x, src_key_padding_mask=masks[1], limit=1e-3)


def test_other_differences_of_the_fast_path_are_refused():
    """It hides a token wherever a mask of floats is not zero, where the slow path adds the mask."""
    model, x = encoder().layers[0], torch.randn(2, 4, 8)
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    assert_same(faltung.freeze(model, x, causal), model, x, causal)
    distances = -(torch.arange(4.0) - torch.arange(4.0)[:, None]).abs()
    with pytest.raises(faltung.ArgumentError, match=r"fast path.*set_fastpath_enabled\(False\)"):
        faltung.freeze(Network(lambda m, x: m.encoder(x, distances), encoder=model), x)


def test_a_refusal_names_the_line_and_prints_nothing(capfd):
    def forward(m, x):
        assert not x.isnan().any()
        return x

    line, records = forward.__code__.co_firstlineno + 1, []
    with (
        mock.patch.object(logging.Logger, "callHandlers", lambda _, record: records.append(record)),
        pytest.raises(faltung.ArgumentError, match=rf"at line {line} of test_checks.py \(Guard"),
    ):
        faltung.freeze(Network(forward), torch.randn(SHAPE))
    assert capfd.readouterr() == ("", "")
    assert [record for record in records if record.levelno >= logging.WARNING] == []


def test_a_compiled_part_is_checked_without_compiling():
    model = nn.Sequential(
        conv(), torch.compile(nn.Tanh(), backend=lambda *_: pytest.fail("compiled"))
    )
    input = torch.randn(SHAPE)
    torch.testing.assert_close(faltung.freeze(model, input)(input), model[0](input).tanh())


def test_a_model_that_rejects_the_noise_is_checked_on_its_inputs():
    model = Network(lambda m, x: torch.linalg.cholesky(x))
    input = torch.ones(40, 40) + torch.eye(40) / 1000
    assert_same(faltung.freeze(model, input), model, input)


def random_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda y: torch.rand(y.shape, device=y.device),
        lambda y: torch.empty_like(y).uniform_(),
        lambda y: F.dropout(y, 0.5, training=True),
        lambda y: F.dropout(y, 0.5, training=True).view(-1).relu_().view(y.shape) + y,
        lambda y: torch.bernoulli(y.sigmoid()),
    ],
)
def test_random_models_draw_what_the_original_draws(device, noise):
    model = Network(lambda m, x: noise(m.conv(x)) + x, conv=conv()).to(device)
    inputs = [torch.randn(batch, 4, 8, 8, device=device) for batch in (2, 3)]
    frozen = faltung.freeze(model, inputs[0])
    for input in inputs:
        torch.manual_seed(1)
        expected, states = model(input), random_states(device)
        torch.manual_seed(1)
        torch.testing.assert_close(frozen(input), expected)
        torch.testing.assert_close(random_states(device), states)


def test_a_check_does_not_rewind_the_random_numbers_of_other_threads():
    drawn = []

    def call(*args):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
        thread.start()
        thread.join()
        return real_call(*args)

    real_call, model = nn.Identity.forward, Network(lambda m, x: m.a(x + torch.rand_like(x)))
    model.a = nn.Identity()
    with mock.patch.object(nn.Identity, "forward", call):
        faltung.freeze(model, torch.zeros(SHAPE))
    torch.manual_seed(0)
    assert len(drawn) > 2
    assert drawn == [torch.rand(1).item() for _ in drawn]


def test_only_the_first_call_of_a_signature_runs_the_model():
    model, input = (
        Network(lambda m, x, gain: m.conv(x) * gain, conv=conv()),
        torch.randn(3, 4, 8, 8),
    )
    frozen = faltung.freeze(model, input, 1)
    calls = [(input[:2], 1), (input, 2), (input.mT, 1)]
    for arguments in calls:
        with counting(eager, "_call_on") as first:
            frozen(*arguments)
        with counting(eager, "_call_on") as second:
            frozen(*arguments)
        assert (first.called, second.called) == (True, False)


def test_sizes_with_long_formulas_are_captured_as_numbers():
    def forward(m, x):
        for _ in range(6):  # TensorFlow's "same", under which each formula triples
            padding = max(2 * math.ceil(x.shape[-1] / 2) + 1 - x.shape[-1], 0)
            x = m.conv(F.pad(x, (padding // 2, padding - padding // 2)))
        return x

    model = Network(forward, conv=nn.Conv1d(2, 2, 3, 2))
    frozen = faltung.freeze(model, torch.randn(2, 2, 256))
    with counting(capture, "capture") as captures:
        for batch, length in ((2, 300), (3, 300), (2, 211)):
            assert_same(frozen, model, torch.randn(batch, 2, length))
    assert [call.args[2] for call in captures.call_args_list] == [((0, 2),), ((0,),), ((0,),)]


SWITCHES = """
import contextlib, torch, faltung
from torch import backends as b
owners = (b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn, b.mkldnn.conv)
def switches():
    '''With how they follow the general switch, which tells a default from a setting.'''
    seen, before = [b.cudnn.enabled, b.mkldnn.enabled], b.fp32_precision
    for b.fp32_precision in ('ieee', 'tf32', before):
        seen += [owner.fp32_precision for owner in owners]
    return seen
class Failing(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x
for setting in ('', 'b.cudnn.conv.fp32_precision = "ieee"', 'b.cudnn.allow_tf32 = False',
                'b.cudnn.fp32_precision = "tf32"; b.mkldnn.enabled = False'):
    exec(setting)
    before, x = switches(), torch.randn(1, 3, 8, 8)
    faltung.freeze(torch.nn.Sequential(torch.nn.ReLU(True), torch.nn.Conv2d(3, 4, 5)), x)
    with contextlib.suppress(faltung.ArgumentError):
        faltung.freeze(Failing(), x)
    assert switches() == before, setting
"""


def test_torchs_switches_stay_as_they_were():
    """In a process of its own, since their defaults cannot be set again."""
    finished = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_new_shape_cannot_be_checked_inside_a_cuda_graph():
    input = torch.randn(SHAPE, device="cuda")
    frozen = faltung.freeze(conv().cuda(), input)
    message = "call it once on such inputs"
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match=message):
        frozen(input[:1])
