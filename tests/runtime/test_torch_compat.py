"""Each private name of torch's does what faltung takes it to do, and none is indispensable."""

import ast
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from faltung.graph import compiled
from faltung.runtime import torch_compat as compat
from faltung.runtime.cpu import threads
from faltung.runtime.cuda import triton


def test_this_torch_has_them_all():
    assert compat.missing == []
    assert (compat.onednn_operators() is not None) == torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("is_on", [True, False])
def test_switches(is_on, monkeypatch):
    with torch.backends.cudnn.flags(is_on, benchmark=not is_on, allow_tf32=is_on):
        assert (compat.cudnn_is_enabled(), compat.cudnn_benchmarks()) == (is_on, not is_on)
        assert (compat.float32_precision("cuda", "conv") == "tf32") == is_on
    with torch.backends.mkldnn.flags(is_on, allow_tf32=None), torch.autocast("cpu", enabled=is_on):
        assert compat.onednn_is_enabled() == compat.any_autocast() == is_on
        with compat.without_autocast():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    monkeypatch.setenv("SOME_NAME", str(is_on))
    assert os.fsdecode(compat.getenv(compat.environment_key("SOME_NAME"))) == str(is_on)


@pytest.mark.parametrize("allows_tf32", [True, False])
def test_the_kernel_of_a_convolution(device, allows_tf32):
    tensors = [
        torch.randn(size, device=device) for size in ((4, 64, 20, 20), (64, 64, 3, 3), (64,))
    ]
    arguments = (*tensors, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=allows_tf32):
        result = compat.convolution_with_flags(*arguments, *compat.convolution_flags())
        assert torch.equal(result, torch.convolution(*arguments))


def test_without_torch_functions():
    with torch.device("meta"), compat.without_torch_functions():
        assert torch.empty(1).is_cpu


def test_saved_tensors_hooks():
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert compat.saved_tensors_hooks() == (abs, repr)
    assert compat.saved_tensors_hooks() is None


def test_whole_operators():
    class Watcher(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            seen.append(op.__name__)
            with as_usual():
                return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(1, 1, 2, requires_grad=True)
    autocast = torch.autocast("cpu", cache_enabled=False)
    with autocast, compat.symbolic_kernels(), compat.whole_operators() as as_usual, Watcher():
        assert F.conv1d(x, x).requires_grad
    assert seen == ["to.dtype", "to.dtype", "conv1d.default"]


def test_what_dynamos_graphs_call():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return torch.ops.aten.neg(nn.GELU()(x))

    graphs = []
    torch.compile(function, backend=lambda m, _: graphs.append(m.graph) or m)(torch.ones(1))
    targets = {node.target for node in graphs[0].nodes if node.op == "call_function"}
    assert targets - {F.gelu, torch.ops.aten.neg, compat.log_usage} == set(compat.MODE_SWITCHES)
    assert {F.gelu.__module__, torch.ops.aten.neg.__module__} <= set(compat.OPERATOR_MODULES)
    assert compat.InductorBackend("reduce-overhead", None, None).config["triton.cudagraphs"]


def test_is_fake():
    assert compat.is_fake(FakeTensorMode().from_tensor(torch.ones(1)))
    assert not compat.is_fake(torch.ones(1, device="meta"))


def tracers():
    modes = [compat.dispatch_mode(key) for key in (compat.ModeKey.PROXY, compat.ModeKey.FAKE)]
    found = (compat.dispatch_modes(), *modes, compat.functorch_is_active(), compat.jit_trace())
    found += (compat.forward_ad_level() >= 0, compat.is_exporting(), compat.frame_hook())
    names = ("modes", "proxy", "fake", "functorch", "jit", "forward", "export", "hook")
    return {name for name, value in zip(names, found, strict=True) if value}


def inside(context, function, x):
    with context():
        function(x)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("run", "seen"),
    [
        (lambda f, x: f(x), set()),
        (lambda f, x: make_fx(f)(x), {"modes", "proxy"}),
        (lambda f, x: inside(FakeTensorMode, lambda _: f(torch.ones(2)), x), {"modes", "fake"}),
        (lambda f, x: torch.vmap(f)(x), {"functorch"}),
        (lambda f, x: torch.jit.trace(f, x, check_trace=False), {"jit"}),
        (lambda f, x: inside(forward_ad.dual_level, f, x), {"forward"}),
        (lambda f, x: torch.export.export(Wrapped(f), (x,)), {"export"}),
    ],
)
def test_modes_and_tracers(run, seen):
    found = []
    run(lambda x: found.append(tracers()) or x + 1, torch.ones(2))
    assert found[0] == seen or "export" in found[0] & seen


def test_the_compilers_hooks():
    calls, hooks = [], []
    constant = compat.constant_when_compiled(lambda: calls.append(None) or 2)
    hidden = compat.never_compiled(lambda: hooks.append(bool(compat.frame_hook())))
    skipped = torch.compiler.disable(
        lambda: hooks.append(bool(compat.frame_hook())), recursive=False
    )

    def function(x):
        y = x * constant()
        hidden(), skipped()
        return y

    compiled = torch.compile(function, backend="eager")
    compiled(torch.ones(1)), calls.clear(), hooks.clear()
    assert (compiled(torch.ones(1)).item(), calls, hooks) == (2, [], [False, True])


def test_symbolic_sizes():
    sizes = []
    graph = make_fx(lambda x: sizes.append(x.shape[0]) or x.sum(), tracing_mode="symbolic")(
        torch.ones(7)
    )
    assert (compat.size_hint(sizes[0]), graph.shape_env.guards) == (7, [])
    assert compat.size_hint(graph.shape_env.create_unbacked_symint(), unknown=2) == 2
    assert compat.shape_env(sizes[0]) is graph.shape_env
    assert compat.formula(sizes[0] * 2).args == (2, compat.formula(sizes[0]))


@pytest.mark.parametrize("value", [7, 0.5])
def test_a_number_as_a_symbol_with_guards(value):
    def function(x, scalar):
        symbols.extend([x.shape[0], number := compat.item_with_hint(scalar, value, "number")])
        return x * number if number < 9 else x

    symbols, scalar = [], torch.tensor(value, dtype=type(value))
    module = nn.Module()
    module.forward, axes = function, ({0: torch.export.Dim.AUTO}, None)
    program = torch.export.export(module, (torch.ones(3), scalar), dynamic_shapes=axes)
    assert program.graph_module(torch.ones(3), scalar * 0 + 2)[0].tolist() == [2, 2, 2]
    holds = eval(f"lambda L: {' and '.join(compat.guards_on(symbols))}", {"math": math})
    assert [holds({"0": 5, "1": number}) for number in (8, 9)] == [True, False]


def test_the_private_operators_of_saved_models():
    assert all(hasattr(torch.ops.aten, name) for name in compat.PRIVATE_OPERATORS)


def test_what_modules_have():
    layer = nn.ConvTranspose1d(1, 1, 3, 2)
    assert {*nn.Conv1d.__bases__, *nn.Conv3d.__bases__} == {compat.ConvNd}
    assert compat.output_padding(layer, torch.ones(1, 1, 2), [6], [2], [0], [3], 1, [1]) == [1]
    layer.inner, layer.count = nn.ReLU(), nn.Buffer(torch.ones(1))
    tables = [set(vars(layer)[name]) for name in compat.MODULE_TABLES]
    assert tables == [{"inner"}, {"weight", "bias"}, {"count"}]
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        assert not compat.has_forward_hooks(layer)
        with register(print):
            assert compat.has_forward_hooks(layer)
            assert compat.forward_hooks(layer) == [print]
    for kind in ("", "_pre"):
        assert not compat.any_global_forward_hooks()
        with getattr(nn.modules.module, f"register_module_forward{kind}_hook")(print):
            assert compat.any_global_forward_hooks()
    assert compat.uncompiled(layer) is None
    assert compat.uncompiled(torch.compile(layer, backend="eager")) is layer


def test_casts_reach_a_castable():
    class Doubling(compat.Castable):
        def _cast(self, fn, recurse):
            return super()._cast(lambda tensor: 2 * fn(tensor), recurse)

    (layer := Doubling()).count = nn.Buffer(torch.ones(1))
    nn.Sequential(layer).half().to(torch.float64)
    assert (layer.count.item(), layer.count.dtype) == (4, torch.float64)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", [(1, 2), "same", "valid"])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_convolutions_padding(padding, mode):
    layer = nn.Conv2d(2, 2, (4, 3), 1, padding, (1, 2), bias=False, padding_mode=mode)
    assert compat.pad_amounts(layer) == list(layer._reversed_padding_repeated_twice)


def test_pytrees():
    leaves, spec = compat.tree_flatten(tree := {"a": [1, (2,)], "b": None})
    assert leaves == compat.tree_leaves(tree) == [1, 2, None]
    assert compat.tree_unflatten([3, 4, 5], spec) == {"a": [3, (4,)], "b": 5}


def test_dispatch_modes_schemas_and_versions():
    class Noting(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((compat.schema(op).name, compat.schema(op).is_mutable))
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    before = compat.version(x)
    with Noting():
        x.neg().relu_()
        with compat.without_dispatch_modes():
            x[1:].zero_()
    assert seen == [("aten::neg", False), ("aten::relu_", True)]
    assert (compat.version(x), compat.schema(len)) == (before + 1, None)


def test_what_an_export_does(monkeypatch):
    def function(x):
        backends.append((torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled))
        y = F.batch_norm(x.to(torch.float32), x[0, 0], x[0, 0]).mT.reshape(-1)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    backends, entered = [], []
    monkeypatch.setattr(
        *compat.exports_without_backends(), lambda: entered.append(1) or compat.without_backends()
    )
    program = torch.export.export(Wrapped(function), (torch.ones(2, 2, 2),))
    assert entered
    assert (backends, torch.backends.mkldnn.enabled) == ([(False, False)], True)
    graphs = (program.graph, program.run_decompositions({}).graph)
    targets = [node.target for graph in graphs for node in graph.nodes]
    names = {compat.schema(op).name.removeprefix("aten::") for op in filter(compat.schema, targets)}
    assert {compat.FUNCTIONAL_BATCH_NORM, compat.UNSAFE_VIEW, compat.ASSERT_METADATA} <= names
    assert any(isinstance(target, compat.HigherOrderOperator) for target in targets)


def test_dtensors_handlers():
    from torch.distributed.tensor import DTensor

    assert callable(compat.dtensor_handlers(DTensor)[torch.ops.aten.convolution.default])


def test_inductors_freezing():
    from torch._dynamo.utils import is_parameter_freezing

    with torch.no_grad():
        with compat.inductor_freezing():
            assert is_parameter_freezing()
        assert not is_parameter_freezing()


def test_lists_of_tensors():
    sums = compat.foreach_add([torch.ones(1)] * 2, [torch.ones(1), torch.zeros(1)])
    compat.foreach_mul_(sums, 3)
    compat.foreach_add_(sums, [torch.ones(1)] * 2, alpha=2)
    assert [each.item() for each in sums] == [8, 5]


@pytest.mark.gpu
def test_a_busy_gpu():
    compat.keep_gpu_busy(10**9)
    assert not torch.cuda.current_stream().query()


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_the_extension_leads_to_torchs_openmp():
    assert Path(compat.extension_file).is_relative_to(Path(torch.__file__).parent)
    assert threads.openmp("omp_get_max_threads")() == torch.get_num_threads()


def test_names_are_looked_for_in_sources(monkeypatch):
    monkeypatch.setattr(compat, "missing", [])
    for file, name in (("hub.py", "def load"), ("hub.py", "_no_such"), ("no/such.py", "_name")):
        compat._find_in_source(file, name)
    assert compat.missing == ["torch.hub._no_such", "torch.no.such._name"]


def test_tensors_without_memory():
    assert compat.has_storage(torch.ones(2))
    assert not compat.has_storage(torch.ones(2).to_sparse())
    assert [compat.is_zero_tensor(t) for t in (torch._efficientzerotensor(2), torch.zeros(2))] == [
        True,
        False,
    ]


def test_a_guard_notices_all_that_a_route_leaves_to_it():
    x = torch.ones(4, 4)
    guard = compat.guard(x)
    assert guard(torch.zeros(4, 4))
    others = (x.T, x[:3], x.double(), x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x))
    assert not any(map(guard, (*others, torch.nn.Parameter(x, False), x.to_mkldnn(), None)))
    for context in (torch.inference_mode(), torch.autocast("cpu")):
        with context:
            assert not guard(x)
    assert torch.vmap(lambda y: y + guard(x))(torch.zeros(1)) == 0


def test_quick_allocators_and_streams(device):
    allocate = compat.empty_on_cuda if device == "cuda" else compat.empty_on_cpu
    tensor = allocate((2, 3), (1, 2), torch.float16)
    assert (tensor.device.type, tensor.stride(), tensor.dtype) == (device, (1, 2), torch.float16)
    if device == "cuda":
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert compat.current_stream(compat.current_device()) == stream.cuda_stream


def test_a_convolutions_format():
    x, w = torch.ones(2, 4, 9, 9).to(memory_format=torch.channels_last), torch.ones(4, 4, 3, 3)
    backend = compat.conv_backend(x, w, None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    assert compat.conv_memory_format(x, w, backend) == torch.channels_last


def test_quick_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(compat.quick_apply(Double)(x), x) == (2,)


@pytest.mark.skipif(triton.version() is None, reason="needs Triton")
def test_tritons_bindings():
    assert compat.triton_lacks() is None
    assert compat.triton_ir().context()
    with mock.patch.object(compat, "_TRITON_BACKEND", ["no_such_stage"]):
        assert "nvidia.compiler.no_such_stage" in compat.triton_lacks.__wrapped__()


def test_what_is_slow_to_import_waits():
    code = "import sys, faltung; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "faltung.graph.capture" in modules
    assert not modules & {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "triton"}


WITHOUT = """
import pkgutil, torch, torch.nn.functional as F
resolve = pkgutil.resolve_name
def lacking(path):
    if "{name}" in path: raise AttributeError(path)
    return resolve(path)
pkgutil.resolve_name = lacking
import faltung
from faltung.cli.info import info
x, layer = torch.randn(2, 8, 40, 40), torch.nn.Conv2d(8, 8, 7, groups=8)
expected, converted = layer(x), faltung.convert(layer)
for _ in range(2):
    assert torch.equal(converted(x), expected) and "Convolution" in converted(x).grad_fn.name()
layer = torch.nn.ConvTranspose2d(8, 8, 3, 2)
assert torch.equal(layer(x, (82, 82)), faltung.convert(layer)(x, (82, 82)))
try: faltung.freeze(layer, x)
except faltung.ArgumentError as error: print(error)
box = faltung.ndimage.uniform_filter(x[0, 0], 3)
torch.testing.assert_close(box[1:-1, 1:-1], F.avg_pool2d(x[0], 3, 1)[0])
ones = faltung.binary.pack(x.abs())
assert faltung.binary.conv2d(ones, ones).unique() == 12800
info()
"""


@pytest.mark.parametrize("name", ["_", pytest.param("TensorGuards", marks=pytest.mark.slow)])
def test_without_them_calls_go_to_torch_and_info_says_why(name):
    output = subprocess.check_output([sys.executable, "-c", WITHOUT.format(name=name)], text=True)
    assert re.search(
        f"torch only, since faltung needs torch.*{name}.*, which torch .* lacks", output
    )
    assert re.search(f"since this torch lacks torch.*{name}.*, so it cannot be frozen", output)


def test_the_backend_sets_no_option_that_torch_may_lack(monkeypatch):
    configs = []
    monkeypatch.setattr(compat, "missing", ["torch._inductor.config.an_option"])
    monkeypatch.setattr(compat.InductorBackend, "__call__", lambda b, *_: configs.append(b.config))
    compiled.Backend()(torch.fx.symbolic_trace(lambda x: x + 1), [torch.ones(1)])
    assert configs == [{}]


SOURCE = Path(compat.__file__).parents[1]
NOT_TORCHS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_getframe", "_meta"}
INHERITED = {*dir(nn.ConvTranspose2d(1, 1, 1)), *dir(nn.Conv2d), "_version"}
HOT_PATH = {("nn/conv.py", "_parameters"), ("nn/conv.py", "_conv_forward")}
HOT_PATH |= {("nn/norm.py", name) for name in ("_parameters", "_buffers", "_check_input_dim")}


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def private_names(tree, ours):
    """Attributes that are not `ours`, and overrides, imports and strings that are torch's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_torchs = re.match(r"(torch|triton|tl|nn|F|fx|Tensor)\.", ast.unparse(node))
            if is_torchs or node.attr in INHERITED or node.attr not in ours:
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from filter(is_private, {getattr(n, "name", "") for n in node.body} & INHERITED)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from filter(is_private, path if path[0] in ("torch", "triton") else ())
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            if re.fullmatch(r"(torch|triton)[\w.:]*", text):
                yield from filter(is_private, re.split("[.:]", text))
            elif is_private(text) and (text in INHERITED or hasattr(torch.ops.aten, text)):
                yield text
        elif isinstance(node, ast.Call) and re.search("attr|in_this", ast.unparse(node.func)):
            texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
            yield from filter(is_private, set(texts) - ours)


@pytest.mark.parametrize(
    "code",
    [
        "torch._own()",
        "from torch.utils import _pytree",
        "import triton._C.libtriton",
        "x._version",
        "op._schema",
        "getattr(op, '_schema')",
        "import_module('torch._dynamo')",
        "name == '_unsafe_view'",
        "class Layer:\n def _apply(self): pass",
    ],
)
def test_the_search_finds_private_names(code):
    assert list(private_names(ast.parse(code), ours={"_own", "_version"}))


def test_no_other_file_has_private_names():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    del files["runtime/torch_compat.py"]
    trees = {name: ast.parse(path.read_text()) for name, path in files.items()}
    ours = NOT_TORCHS.union(*map(definitions, trees.values()))
    found = {(file, name) for file, tree in trees.items() for name in private_names(tree, ours)}
    assert found == HOT_PATH
