"""A saved model runs without its Python, refuses what was not tried, and trusts no file."""

import collections
import copy
import dataclasses
import functools
import json
import math
import operator
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import Autoencoder, Network, assert_same, conv, counting, fused_calls, u_net
from torch import nn

import faltung
from faltung import Frozen
from faltung.bench.nets import settle_batch_norms
from faltung.binary.nn import BinaryConv2d
from faltung.graph import capture
from faltung.graph.saved import operators, values, weights
from faltung.graph.saved.reading import FORMAT

SHAPE = (2, 4, 8, 8)
NO_GRAPH = functools.partial(pytest.raises, faltung.ArgumentError, match="has no graph for")


@pytest.fixture
def reloaded(tmp_path):
    def reload(frozen, **options):
        frozen.save(tmp_path / "model.safetensors")
        return Frozen.load(tmp_path / "model.safetensors", **options)

    return reload


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An autoencoder, and the file of its `decode`."""
    model, path = Autoencoder().eval(), tmp_path_factory.mktemp("saved") / "decode.safetensors"
    faltung.freeze(model.decode, torch.randn(SHAPE)).save(path)
    return model, path


def test_a_loaded_model_takes_other_batches_sizes_and_strides(saved):
    model, loaded = saved[0], Frozen.load(saved[1])
    assert repr(loaded).splitlines() == [
        "Frozen Autoencoder.decode, loaded on cpu",
        "  takes z=float32[*, 4, *, *]",
        "  takes z=float32[1, 4, *, *]",
    ]
    for z in (torch.randn(SHAPE), torch.randn(1, 4, 9, 5), torch.randn(7, 3, 3, 4).movedim(-1, 1)):
        assert_same(loaded.decode, model.decode, z)
        assert loaded.decode(z).stride() == model.decode(z).stride()
    assert_same(loaded.decode, model.decode, as_tuple=False, z=z)
    assert fused_calls(loaded.decode, z) == 1
    assert "decoder.0  conv 3x3, batch norm, relu" in repr(loaded)
    assert (loaded.config, loaded.dtype, loaded.to(torch.float32)) == (
        model.config,
        z.dtype,
        loaded,
    )


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda f, z: f.decode(z[:, :3]), r"no graph for \(z=float32\[2, 3, 8, 8\]\).*\[\*, 4, "),
        (lambda f, z: f.decode(z.double()), "no graph for .z=float64"),
        (lambda f, z: f.decode(z[0]), "no graph for"),
        (lambda f, z: f.decode(z, True), "as_tuple=True.*once on such inputs before you save"),
        (lambda f, z: f.decode(z, 0), "no graph for"),
        (lambda f, z: f.decode(z, other=1), "no graph for"),
        (lambda f, z: f.decode(z, z=z), "two values for z"),
        (lambda f, z: f(z), "has only the method decode"),
        (lambda f, z: f.half(), "cannot be moved or cast"),
        (lambda f, z: setattr(f, "gain", 2), "cannot be given another gain"),
        (lambda f, z: faltung.freeze(f.decode, z), "is frozen already"),
    ],
)
def test_misuse_of_a_loaded_model_is_named(saved, misuse, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        misuse(Frozen.load(saved[1]), torch.randn(SHAPE))


def test_a_loaded_model_is_saved_again(saved, reloaded):
    assert_same(reloaded(Frozen.load(saved[1])).decode, saved[0].decode, torch.randn(SHAPE))


def test_only_the_branches_that_calls_have_taken_are_saved(reloaded):
    def forward(m, x, t, mode="sum"):
        gain = 2 if x.shape[-1] % 4 == 0 else 3 if x.shape[-1] % 2 else 4
        return x * gain + t if mode == "sum" and t > 5 else x * t

    model = Network(forward)
    frozen = faltung.freeze(model, torch.randn(8), 9)
    frozen(torch.randn(7), 9)
    frozen(torch.randn(8), 0.5, mode="product")
    loaded = reloaded(frozen)
    for length, t in ((12, 6), (5, 1000)):
        assert_same(loaded, model, torch.randn(length), t)
    assert_same(loaded, model, torch.randn(16), -2.25, mode="product")
    for length, t in ((6, 9), (8, 5), (8, 9.5)):
        with NO_GRAPH():
            loaded(torch.randn(length), t)


QUESTIONS = {
    "isinstance": (lambda x, t: 2 if isinstance(x.shape[1], int) else 3, torch.ones(3, 9), 1),
    "text": (lambda x, t: 1 + (f"{x.shape[1]}" == "5"), torch.ones(3, 5), 1),
    "strides": (lambda x, t: 1 + x.is_contiguous(), torch.ones(4, 3).T, 1),
    "a fixed number": (lambda x, t: math.exp(t), torch.ones(3, 4), 2),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_what_fails_a_trial_stays_fixed(reloaded, name):
    question, *other = QUESTIONS[name]
    model = Network(lambda m, x, t: x * question(x, t))
    loaded = reloaded(faltung.freeze(model, torch.randn(3, 4), 1))
    assert_same(loaded, model, torch.randn(5, 4), 1)
    with NO_GRAPH():
        loaded(*other)


def test_a_crop_takes_any_size_after_a_call_of_each_kind(reloaded):
    """The slice cuts something off only at odd lengths."""
    model = Network(lambda m, x: x[:, ::2].repeat(1, 2)[:, : x.shape[1]] + 1)
    frozen = faltung.freeze(model, torch.randn(2, 20))
    frozen(torch.randn(2, 21))
    loaded = reloaded(frozen)
    for length in (34, 35):
        assert_same(loaded, model, torch.randn(3, length))


def test_a_model_that_sees_gaps_refuses_them(reloaded):
    model = Network(lambda m, x: x * (1 + x.is_contiguous()))
    loaded = reloaded(faltung.freeze(model, torch.ones(2)))
    assert_same(loaded, model, torch.randn(5))
    with pytest.raises(faltung.ArgumentError, match="dense and with the example's order"):
        loaded(torch.ones(6)[::2])


def test_a_model_that_sees_one_tensor_twice_refuses_that(reloaded):
    model, x = Network(lambda m, a, b: a.relu_() + b), -torch.ones(())
    loaded = reloaded(faltung.freeze(model, x, x.clone()))
    assert_same(loaded, model, x, x.clone())
    with pytest.raises(faltung.ArgumentError, match="no tensor twice"):
        loaded(x, x)


def test_keywords_keep_their_order_where_that_matters(reloaded):
    a, b = torch.randn(2)
    model = Network(lambda m, **named: torch.stack(list(named.values())))
    loaded = reloaded(faltung.freeze(model, b=b, a=a))
    assert_same(loaded, model, b=b, a=a)
    with pytest.raises(faltung.ArgumentError, match="keywords in the order b, a"):
        loaded(a=a, b=b)
    model = Network(lambda m, a, b: a - b)
    assert_same(reloaded(faltung.freeze(model, b=b, a=a)), model, a=a, b=a)


def test_a_result_that_the_model_makes_contiguous_is_so_for_any_input(reloaded):
    model = Network(lambda m, x: (3, (x + 1).contiguous(), x + 2))
    loaded, x = reloaded(faltung.freeze(model, torch.ones(2, 3))), torch.randn(5, 4).T
    assert [each.stride() for each in loaded(x)[1:]] == [(5, 1), (1, 4)]


def test_strides_that_change_only_the_rounding_are_taken(reloaded):
    model = Network(lambda m, x: x.contiguous().sum(1))
    assert_same(reloaded(faltung.freeze(model, torch.randn(3, 99))), model, torch.randn(70, 9).T)


@pytest.mark.parametrize(
    "select",
    [
        lambda y, mask: y[mask],
        pytest.param(lambda y, mask: y[: mask.sum().item()], marks=pytest.mark.slow),
    ],
)
def test_sizes_and_numbers_may_depend_on_the_data(reloaded, select):
    model = Network(lambda m, x, mask: select(m.conv(x), mask[0]).sigmoid(), conv=conv())
    x = torch.randn(SHAPE)
    loaded = reloaded(faltung.freeze(model, x, torch.tensor([[True, True]])))
    for mask in ([True, False], [True, True]):
        assert_same(loaded, model, x, torch.tensor([mask]))


@pytest.mark.slow
def test_other_rounding_fixes_no_axis_and_takes_few_captures(reloaded):
    model = Network(lambda m, x: x * 3 / 3 if torch.compiler.is_exporting() else x + 0)
    frozen = faltung.freeze(model, torch.randn(40, 40, 40))
    with counting(capture, "capture") as captures:
        assert_same(reloaded(frozen), model, torch.randn(3, 50, 60))
    assert captures.call_count <= 6


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor
    label: str


class Output(collections.OrderedDict):
    """As those of Hugging Face's models."""

    def __init__(self, sample):
        super().__init__(sample=sample)
        self.sample = sample


Pair = collections.namedtuple("Pair", ["first", "size"])


def test_outputs_keep_their_structure_and_fields(reloaded):
    def forward(m, x):
        return {"pair": Pair(x + 1, len(x)), 3: [Statistics(x.mean(), "it's\n"), None, math.inf]}

    x = torch.randn(1)
    result = reloaded(faltung.freeze(Network(forward), x))(x)
    (first, size), (statistics, *others) = result["pair"], result[3]
    assert (first, size, result["pair"].first, others) == (x + 1, 1, x + 1, [None, math.inf])
    assert (type(statistics).__name__, statistics.mean, statistics.label) == (
        "Statistics",
        x,
        "it's\n",
    )
    output = values.Decoder(None, [x].__getitem__)(values.encode(Output(x), {id(x): 0}))
    assert output.sample is output["sample"] is output[0] is x


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    _scores: torch.Tensor

    def to_dict(self):
        return {"boxes": self.boxes.tolist()}


def test_an_output_keeps_all_its_fields_whatever_its_methods(reloaded):
    x = torch.randn(())
    result = reloaded(faltung.freeze(Network(lambda m, x: Detections(x + 1, x + 2)), x))(x)
    assert vars(result) == {"boxes": x + 1, "_scores": x + 2}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.column, self.calls = nn.Buffer(torch.randn(1, 5)[:, 0]), 0

    @property
    def device(self):
        return next(self.parameters()).device

    def forward(self, x):
        self.calls += 1
        return x * self.column


def test_a_failing_property_a_record_and_a_strided_scalar(reloaded):
    loaded = reloaded(faltung.freeze(model := Awkward(), torch.ones(())))
    assert_same(loaded, model, torch.randn(()))
    assert (hasattr(loaded, "device"), hasattr(loaded, "calls")) == (False, False)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
LEAVES |= st.sampled_from(
    [1j, torch.half, torch.channels_last, torch.device("cpu"), torch.Size([2])]
)
NESTED = st.recursive(
    LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(LEAVES, x), max_leaves=6
)


@given(NESTED)
@settings(max_examples=60)
def test_values_come_back_from_json(value):
    data = json.loads(json.dumps(values.encode(value, {})))
    assert repr(values.Decoder(lambda device: device, None)(data)) == repr(value)


@pytest.mark.slow
def test_constants_that_are_written_tied_or_computed(reloaded, tmp_path):
    def forward(m, x):
        total = (m.table * 2).add_(x[0, 0, 0, 0]) + torch.zeros(256, 256).add_(x.mean())
        return m.normed(x), total @ m.table.T, x[x > 0].sum()

    normed = nn.utils.parametrizations.weight_norm(conv()).to(memory_format=torch.channels_last)
    model = Network(forward, normed=normed, table=nn.Parameter(torch.randn(256, 256)))
    loaded = reloaded(faltung.freeze(model, torch.randn(1, 4, 1, 1)))
    for _ in range(2):
        assert_same(loaded, model, torch.randn(1, 4, 1, 1))
    assert (tmp_path / "model.safetensors").stat().st_size < 1.1 * model.table.nbytes


def test_binary_layers_take_one_bit_a_weight(reloaded, tmp_path):
    layers = BinaryConv2d(128, 128, 3, scaled=True), nn.BatchNorm2d(128), BinaryConv2d(128, 9, 1)
    model, x = nn.Sequential(*layers), torch.randn(1, 128, 3, 3)
    settle_batch_norms(model, torch.randn(8, 128, 3, 3))
    loaded = reloaded(faltung.freeze(model, x))
    assert_same(loaded, model, x)
    assert "binary conv 3x3, scale, shift, batch norm, threshold" in repr(loaded)
    assert (tmp_path / "model.safetensors").stat().st_size < 2 * layers[0].weight.numel() / 8


@pytest.mark.slow
def test_a_binary_network_in_plain_torch_is_saved_in_bits_too(reloaded, tmp_path):
    def forward(m, x, gain):
        return F.linear(x.sign(), m.linear.weight.sign()) * gain

    model, x = Network(forward, linear=nn.Linear(512, 256)), torch.randn(1, 512)
    loaded = reloaded(faltung.binary.freeze(model, x, 2))
    assert_same(loaded, model, x, 3)
    assert "binary linear" in repr(loaded)
    assert (tmp_path / "model.safetensors").stat().st_size < 2 * model.linear.weight.numel() / 8


@torch.library.custom_op("faltung_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: twice(x), "with the operator faltung_tests.twice.default in it"),
        pytest.param(
            lambda m, x: torch.cond(x > 0, torch.sin, torch.cos, (x,)),
            "with control flow",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_no_file_can_hold_is_named_and_the_old_file_stays(tmp_path, forward, message):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(faltung.ArgumentError, match=message):
        faltung.freeze(Network(forward), torch.ones(())).save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "is cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "tensors do not match their checksum"),
        (lambda data: data.replace(b"aten.relu", b"aten.silu"), "header does not match"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "version 2.*upgrade"),
        (lambda _: safetensors.torch.save({"x": torch.ones(1)}), "Frozen.save did not write it"),
    ],
)
def test_damaged_newer_and_foreign_files(saved, tmp_path, damage, message):
    (path := tmp_path / "model").write_bytes(damage(saved[1].read_bytes()))
    with pytest.raises(faltung.ArgumentError, match=message):
        Frozen.load(path)


def edited(saved, path, edit):
    """A file whose checksums are right."""
    tensors, header = FORMAT.read(saved[1])
    edit(header)
    FORMAT.write(path, tensors, header)
    return path


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"operator": "aten.from_file.default"}, "holds the operator aten.from_file.default"),
        ({"operator": "aten._print.default"}, "holds the operator"),
        ({"operator": "aten.add.out"}, "holds the operator"),
        ({"operator": "prims.add.default"}, "holds the operator"),
        ({"function": "eval"}, "holds the operator eval"),
        ({"function": "abs", "args": [{"torch": "torch.float3"}]}, "holds torch.float3"),
        ({"operator": "aten.relu.default", "kwargs": {"no argument": 1}}, "is damaged"),
        ({"operator": "aten.relu.default", "args": ["it's"]}, "is damaged"),
        ({"function": "abs", "args": [{"record": ["Name", None, {"dict": []}]}]}, "is damaged"),
    ],
)
def test_a_file_can_call_only_tensor_operators_on_plain_values(saved, tmp_path, step, message):
    def edit(header):
        header["graphs"][0]["program"]["steps"].append(
            {"args": [], "kwargs": {}, "path": ""} | step
        )

    with pytest.raises(faltung.ArgumentError, match=message):
        Frozen.load(edited(saved, tmp_path / "model", edit))


def test_a_file_may_lack_the_optional_limits(saved, tmp_path):
    def edit(header):
        for graph in header["graphs"]:
            del graph["takes_a_tensor_twice"], graph["keywords"], graph["fixed_layouts"]

    loaded = Frozen.load(edited(saved, tmp_path / "model", edit))
    assert_same(loaded.decode, saved[0].decode, torch.randn(SHAPE))


def test_a_lack_of_memory_is_not_called_damage(saved):
    full = mock.patch.object(weights, "load", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError):
        Frozen.load(saved[1])


def places_in(data, path=()):
    items = data.items() if type(data) is dict else enumerate(data) if type(data) is list else ()
    return [place for key, x in items for place in [(*path, key), *places_in(x, (*path, key))]]


def test_a_malformed_header_gives_no_other_error(saved, tmp_path):
    places = [place for place in places_in(FORMAT.read(saved[1])[1]) if place[:2] != ("graphs", 1)]

    @given(st.sampled_from(places), st.sampled_from([None, "text", -1, [], {"slot": 99}]))
    @settings(max_examples=40)
    def check(place, value):
        def edit(header):
            functools.reduce(operator.getitem, place[:-1], header)[place[-1]] = copy.copy(value)

        try:
            loaded = Frozen.load(edited(saved, tmp_path / "model", edit))
            getattr(loaded, "decode", loaded)(torch.ones(SHAPE))
        except faltung.ArgumentError:
            refused.append(place)

    refused = []
    check()
    assert len(refused) > 10


def test_each_allowed_operator_exists():
    assert [name for name in operators._OF_TORCH if not hasattr(torch.ops.aten, name)] == []


def test_a_file_from_a_gpu_opens_on_a_cpu(saved, tmp_path):
    tensors, header = FORMAT.read(saved[1])
    path = tmp_path / "model"
    FORMAT.write(path, tensors, json.loads(json.dumps(header).replace('"cpu"', '"cuda:77"')))
    for device in (None, "cpu"):
        assert_same(Frozen.load(path, device).decode, saved[0].decode, torch.randn(SHAPE))
    with pytest.raises(faltung.ArgumentError, match="device must be one of this machine's"):
        Frozen.load(path, "cuda:77")


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_file_moves_between_a_cpu_and_a_gpu(reloaded, cuda_graph):
    model, x = u_net(), torch.randn(2, 3, 16, 16)
    settle_batch_norms(model, x)
    loaded = reloaded(faltung.freeze(model, x), device="cuda", cuda_graph=cuda_graph)
    for _ in range(2):
        assert_same(loaded, model.cuda(), torch.randn_like(x).cuda(), limit=1e-4)
    loaded = reloaded(faltung.freeze(model, x.cuda()), device="cpu")
    assert_same(loaded, model.cpu(), x, limit=1e-4)


@pytest.mark.slow
def test_loading_does_not_import_the_compiler(saved):
    code = "import faltung, sys, torch; model = faltung.Frozen.load(sys.argv[1]); "
    code += "model.decode(torch.ones(2, 4, 8, 8)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, saved[1]], text=True).split()
    assert "faltung.graph.saved" in modules
    assert "torch._dynamo" not in modules


def test_a_loaded_model_draws_what_the_original_draws(reloaded):
    model = Network(lambda m, x: x + torch.randn_like(x))
    loaded, x = reloaded(faltung.freeze(model, torch.ones(1))), torch.ones(5)
    with torch.random.fork_rng():
        expected = model(x)
    assert torch.equal(loaded(x), expected)


def test_a_loaded_model_returns_no_view_of_its_input(reloaded):
    model, x = Network(lambda m, x: torch.einsum("ij->ji", x)), torch.ones(1, 1)
    reloaded(faltung.freeze(model, x))(x).zero_()
    assert x == 1


def attends(m, x):
    tokens = F.interpolate(m.body(x), scale_factor=2.0, mode="bicubic").flatten(2).mT
    return m.recurrent(m.encoder(tokens))[0].softmax(-1).topk(2).values


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_process_loads_a_model_of_many_operators(tmp_path, dtype):
    encoder = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    model = (
        Network(attends, body=u_net(8), encoder=encoder, recurrent=nn.GRU(2, 4)).to(dtype).eval()
    )
    faltung.freeze(model, torch.randn(2, 3, 8, 8).to(dtype)).save(tmp_path / "model")
    torch.save(x := torch.randn(2, 3, 8, 8).to(dtype), tmp_path / "x")
    code = "import faltung, torch; torch.save(faltung.Frozen.load('model')(torch.load('x')), 'y')"
    source = f"import sys; sys.path.insert(0, {faltung.__path__[0] + '/..'!r}); {code}"
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)
    assert_same(
        lambda _: torch.load(tmp_path / "y"), model, x, limit=4 * torch.finfo(dtype).eps ** 0.75
    )
