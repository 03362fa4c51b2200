"""Every private name of torch and Triton that faltung uses. tests/runtime tests each.

If a version of torch lacks one, its path is added to `missing`. Every call then goes to torch's
own operators, `freeze` refuses, and `faltung info` names the path. Until a call gets that far, the
name's stand-in gives the answer that leads there.

Only `nn/conv.py` and `nn/norm.py` spell a few of a module's own, such as `_parameters`, since a
call through this module would slow every layer down.
"""

import contextlib
import functools
import importlib.util
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])
missing: list[str] = []
_TRITON_IR = "triton._C.libtriton.ir"
_TRITON_BACKEND = (
    "add_stages",
    "get_codegen_implementation",
    "get_module_map",
    "load_dialects",
    "make_cubin",
)


def _never(*_: Any, **__: Any) -> bool:
    return False


def _fail(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"faltung needs {', '.join(missing)}, which torch {torch.__version__} lacks")


def _find(path: str, stand_in: Any = _never) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path.replace(":", "."))
        return stand_in


def _lacking(origin: str, file: str, *names: str) -> list[str]:
    """For a module that takes a second to import. A bundled package may come without sources."""
    package = Path(origin)
    if package.suffix != ".py" or not package.exists():
        return []
    source = package.parent / file
    text = source.read_bytes() if source.exists() else b""
    module = f"{package.parent.name}.{file.removesuffix('.py').replace('/', '.')}"
    return [f"{module}.{name}" for name in names if name.encode() not in text]


def _find_in_source(file: str, *names: str) -> None:
    missing.extend(_lacking(torch.__file__, file, *names))


# Switches. Each public form takes ten times as long, and every call reads them all.
float32_precision = _find("torch:_C._get_fp32_precision_getter")
cudnn_is_enabled = _find("torch:_C._get_cudnn_enabled")
cudnn_benchmarks = _find("torch:_C._get_cudnn_benchmark")
onednn_is_enabled = _find("torch:_C._get_mkldnn_enabled")
any_autocast = _find("torch:_C._is_any_autocast_enabled")
getenv = getattr(os.environ, "_data", os.environ).get
environment_key: Callable[[str], Any] = (
    os.environ.encodekey if hasattr(os.environ, "_data") else str
)

# Dispatch modes, transforms and tracers.
dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
dispatch_mode = _find("torch:_C._get_dispatch_mode")
ModeKey = _find("torch:_C._TorchDispatchModeKey")
functorch_is_active = _find("torch:_C._are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")
forward_ad_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", -1)
_find("torch.compiler:_is_exporting_flag")
frame_hook = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
is_profiled = _find("torch:_C._autograd._profiler_enabled")
jit_trace = _find("torch:_C._get_tracing_state")
saved_tensors_hooks = functools.partial(
    _find("torch:_C._autograd._top_saved_tensors_default_hooks"), True
)
_find_in_source("_dynamo/utils.py", "_disable_side_effect_safety_checks_for_current_subtracer")
has_storage = _find("torch:_C._has_storage", lambda _: True)
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards", None)

# Ways past the dispatcher, each of which saves about a microsecond.
empty_on_cpu = _find("torch:_C._dynamo.guards._empty_strided_cpu")
empty_on_cuda = _find("torch:_C._dynamo.guards._empty_strided_cuda")
_has_cuda = torch.backends.cuda.is_built()
current_device = _find("torch:_C._cuda_getDevice") if _has_cuda else _never
current_stream = _find("torch:_C._cuda_getCurrentRawStream") if _has_cuda else _never
without_autocast = _find("torch:_C._DisableAutocast")
without_torch_functions = _find("torch:_C.DisableTorchFunction")

# How torch's convolutions choose their memory format.
conv_backend = _find("torch:_C._select_conv_backend")
conv_memory_format = _find("torch:_C._conv_determine_backend_memory_format")

# Base classes, and what modules have.
if TYPE_CHECKING:
    ConvNd = nn.modules.conv._ConvNd
    TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
else:
    ConvNd = _find("torch.nn.modules.conv:_ConvNd", nn.Module)
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
output_padding = _find("torch.nn:ConvTranspose2d._output_padding")
_find("torch.nn:Conv2d._conv_forward")
_find("torch.nn:Module._apply")
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_GLOBAL_HOOKS = [_find(f"torch.nn.modules.module:_global{name}", {}) for name in _HOOK_TABLES]
_tables = vars(nn.Module())
missing += [f"torch.nn.Module.{n}" for n in (*MODULE_TABLES, *_HOOK_TABLES) if n not in _tables]

# Capturing a model, and checking the capture.
tree_flatten = _find("torch.utils._pytree:tree_flatten", _fail)
tree_unflatten = _find("torch.utils._pytree:tree_unflatten", _fail)
tree_leaves = _find("torch.utils._pytree:tree_leaves", _fail)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", _fail)
HigherOrderOperator = _find("torch._ops:HigherOrderOperator")
_find("torch:ops.aten.alias.default._schema")
_find("torch:Tensor._version")
version = operator.attrgetter("_version")  # of a tensor, which each write in place raises
formula = operator.attrgetter("node.expr")  # of a symbolic size, in sympy
shape_env = operator.attrgetter("node.shape_env")  # which holds its guards
_backend_switches = [
    [_find(f"torch:_C._{verb}_{backend}_enabled") for verb in ("get", "set")]
    for backend in ("mkldnn", "nnpack", "cudnn")
]
_find_in_source("export/_trace.py", "_ignore_backend_decomps")
_find_in_source(
    "fx/experimental/symbolic_shapes.py", "DimConstraints", "GuardOnDataDependentSymNode"
)
_find_in_source("_dynamo/source.py", "LocalSource")
_find_in_source("_subclasses/fake_tensor.py", "item_memo", "FakeTensorMode")
_find_in_source("_dynamo/eval_frame.py", "_orig_mod")
_find_in_source("distributed/tensor/_api.py", "_op_dispatcher")
_find_in_source("distributed/tensor/_dispatch.py", "_custom_op_handlers")

# Rewriting Dynamo's graphs.
_below_autograd = _find("torch:_C._AutoDispatchBelowADInplaceOrView", _fail)
_with_keys = _find("torch:_C._ForceDispatchKeyGuard", _fail)
_included_keys = _find("torch:_C._dispatch_tls_local_include_set", _fail)
_excluded_keys = _find("torch:_C._dispatch_tls_local_exclude_set", _fail)
symbolic_kernels = _find("torch._dispatch.python:enable_python_dispatcher", _fail)
InductorBackend = _find("torch:_TorchCompileInductorWrapper", _fail)
log_usage = _find("torch:_C._log_api_usage_once")  # A model that makes a module records it.
_find_in_source("_inductor/codegen/wrapper.py", "CUSTOM_EXTERN_KERNEL_CODEGEN")
_find_in_source("_inductor/lowering.py", "make_fallback", "constrain_to_fake_tensors")
_find_in_source("_inductor/decomposition.py", "decompositions", "fast_random_decomps")
_find_in_source("_inductor/custom_graph_pass.py", "CustomGraphPass")
_find_in_source("_inductor/async_compile.py", "_worker_compile_triton")
_find_in_source("_inductor/config.py", "unsafe_marked_cacheable_functions")
_find_in_source("utils/_triton.py", "triton_hash_with_backend")
OPERATOR_MODULES = (  # of the functions that are bindings of operators
    *(f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special")),
    *(f"torch._ops.{name}" for name in ("aten", "faltung")),
)
MODE_SWITCHES = [  # the nodes by which such a graph changes autocast and grad mode
    _find(f"torch:{name}")
    for name in ("amp._enter_autocast", "amp._exit_autocast", "_C._set_grad_enabled")
]

# Operators that captured graphs hold. A torch that lacks one will not put it there.
FUNCTIONAL_BATCH_NORM = "_native_batch_norm_legit_no_training"
UNSAFE_VIEW = "_unsafe_view"
TO_COPY = "_to_copy"
ASSERT_METADATA = "_assert_tensor_metadata"
PRIVATE_OPERATORS = (  # that a saved model may call
    *(FUNCTIONAL_BATCH_NORM, UNSAFE_VIEW, TO_COPY, "_local_scalar_dense", "_weight_norm"),
    *("_assert_scalar", "_assert_async", "_conj", "_softmax", "_log_softmax", "_convolution_mode"),
    *(f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3)),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_unique2"),
)

# One launch for a list of tensors. All but the first serve only benchmarks, so nothing misses them.
foreach_add = _find("torch:_foreach_add", lambda a, b: list(map(torch.add, a, b)))
foreach_add_ = getattr(torch, "_foreach_add_", _fail)
# With the flags, this is torch's kernel of `aten::convolution`, which takes 6 µs more to call.
convolution_with_flags = _find("torch:_convolution")
cudnn_is_deterministic = _find("torch:_C._get_cudnn_deterministic")
all_is_deterministic = _find("torch:_C._get_deterministic_algorithms")


def convolution_flags() -> tuple[bool, ...]:
    is_deterministic = cudnn_is_deterministic() or all_is_deterministic()
    allows_tf32 = float32_precision("cuda", "conv") == "tf32"
    return cudnn_benchmarks(), is_deterministic, cudnn_is_enabled(), allows_tf32


foreach_mul_ = getattr(torch, "_foreach_mul_", _fail)
keep_gpu_busy = getattr(torch.cuda, "_sleep", _fail)

# The library through which the symbols of torch's OpenMP can be found.
extension_file = _find("torch:_C.__file__", None)

# As `torch.compiler.disable`, which imports the compiler, and so takes a second.
_disable = _find("torch._compile:_disable_dynamo", None) or torch.compiler.disable


def never_compiled(function: Function) -> Function:
    return _disable(function)


_set_strategy, _Strategy, _Action = (
    _find(f"torch:_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


def hidden_from_compiler(function: Function) -> Function:
    """For one that only C++ calls. Unlike `never_compiled`, it adds no time to a call."""
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which imports the compiler too."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Dynamo refuses them in a checkpoint, and takes entering a function mode for one."""
    allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allowing(function, *arguments)


def new_fake_mode() -> Any:
    return importlib.import_module("torch._subclasses.fake_tensor").FakeTensorMode()


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def is_exporting() -> bool:
    """In torch 2.11, the compiler takes the public one for true even where it does not export."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def guard(*tensors: Tensor) -> Callable[..., bool]:
    """A quick test of whether other tensors, and the modes of the thread, are like these."""
    if _TensorGuards is None:
        return _never
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without 3 µs of preparations for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def size_hint(size: torch.SymInt, unknown: int = 1) -> int:
    """The value that it had when it was traced, if it had one. This adds no guard."""
    return int(size.node.hint or unknown)


def schema(op: Any) -> Any:
    """None unless it is an overload of an operator."""
    return getattr(op, "_schema", None)


class Castable(nn.Module):
    """A module whose `to`, `cuda`, `half` and the like all call `_cast`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._cast(fn, recurse)

    def _cast(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        """Replaces each parameter and buffer by `fn` of it."""
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def has_forward_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name, None) for name in _HOOK_TABLES)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before its `forward`, and those that run after."""
    return [hook for name in _HOOK_TABLES for hook in getattr(module, name, {}).values()]


def any_global_forward_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def pad_amounts(conv: nn.Conv2d) -> list[int]:
    """Its padding as `F.pad` takes it. Torch keeps that in `_reversed_padding_repeated_twice`."""
    if not isinstance(conv.padding, str):
        return [side for side in reversed(conv.padding) for _ in range(2)]
    axes = zip(conv.kernel_size[::-1], conv.dilation[::-1], strict=True)
    totals = [dilation * (taps - 1) * (conv.padding == "same") for taps, dilation in axes]
    return [side for total in totals for side in (total // 2, total - total // 2)]


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The original, if the module is what `torch.compile` has made of one."""
    is_compiled = any(kind.__name__ == "OptimizedModule" for kind in type(module).__mro__)
    return module.get_submodule("_orig_mod") if is_compiled else None


def inductor_settings() -> Any:
    return importlib.import_module("torch._inductor.config")


def inductor_pass(kind: type) -> Any:
    """An instance that Inductor's caches accept. It takes a graph, and has a method `uuid`."""
    passes = importlib.import_module("torch._inductor.custom_graph_pass")
    return passes.CustomGraphPass.register(kind)()


def inductor_is_loaded() -> bool:
    return "torch._inductor.graph" in sys.modules


def tell_inductor(op: Any, attribute: str) -> None:
    """That its code must call this attribute of the operator, with the traced strides."""

    def write(node: Any, writeline: Any) -> None:
        node.python_kernel_name += f".{attribute}"
        writeline.__self__.generate_fallback_kernel(node)

    lowering = importlib.import_module("torch._inductor.lowering")
    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
    custom = importlib.import_module("torch._inductor.codegen.custom_extern_kernel_codegen")
    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(python=write)


def decompose_for_inductor(op: Any, function: Callable[..., Any]) -> None:
    """In each later graph. Where `function` gives `NotImplemented`, the operator stays."""
    tables = importlib.import_module("torch._inductor.decomposition")
    tables.decompositions[op] = function
    tables.fast_random_decomps.cache_clear()


def wrap_inductors_triton_jobs(wrapper: Callable[..., Any]) -> None:
    """Its worker processes then call `wrapper(job, *arguments)` to compile a Triton kernel."""
    jobs: Any = importlib.import_module("torch._inductor.async_compile")
    jobs._worker_compile_triton = functools.partial(wrapper, jobs._worker_compile_triton)


def forget_tritons_key() -> None:
    """Inductor writes it into each kernel's source, by which it finds those that it has loaded."""
    importlib.import_module("torch.utils._triton").triton_hash_with_backend.cache_clear()


def add_to_inductors_keys(inductor: Any, name: str, value: str) -> None:
    """Unlike `cache_key_tag`, an option of the backend holds for a later backward graph too."""
    option = "unsafe_marked_cacheable_functions"  # A name that is no function's does nothing else.
    marked = inductor.config.get(option, getattr(inductor_settings(), option))
    inductor.config[option] = {**marked, name: value}


def inductor_freezing() -> Any:
    """A context in which `torch.compile` takes weights for constants, from their tracing on."""
    return inductor_settings().patch(freezing=True)


@contextlib.contextmanager
def without_backends() -> Iterator[None]:
    """Torch's setters also rewrite the switches for TF32, whose defaults none can bring back."""
    with contextlib.ExitStack() as stack:
        for is_enabled, enable in _backend_switches:
            stack.callback(enable, is_enabled())
            enable(False)
        yield


@contextlib.contextmanager
def whole_operators() -> Iterator[Callable[[], Any]]:
    """Here a dispatch mode sees operators before autograd takes them apart, but after autocast.

    It gives a context in which that mode can run them as they would have run.
    """
    as_usual = functools.partial(_with_keys, _included_keys(), _excluded_keys())
    with _below_autograd():
        yield as_usual


def exports_without_backends() -> tuple[Any, str]:
    """The module and the name of the function that `torch.export` has for `without_backends`."""
    return importlib.import_module("torch.export._trace"), "_ignore_backend_decomps"


def dtensor_handlers(dtensor: type) -> dict[Any, Any]:
    """For each operator that the class `DTensor` runs by a function of its own, that function."""
    return getattr(getattr(dtensor, "_op_dispatcher", None), "_custom_op_handlers", {})


def onednn_operators() -> Any:
    """Those with which torch's own compiler packs weights and fuses epilogues, or None."""
    names = ("_convolution_pointwise", "_reorder_convolution_weight", "_get_mkldnn_serialized_md")
    found = [getattr(torch.ops.mkldnn, name, None) for name in names]
    return found if all(found) else None


def triton_ir() -> Any:
    """Its bindings for MLIR. `triton.compile` would need a home folder for its cache."""
    return pkgutil.resolve_name(_TRITON_IR)


def edit_tritons_ptx(edit: Callable[[str], str], version: str) -> None:
    """Of each later kernel. `version` joins the keys of Triton's cache."""
    backend = pkgutil.resolve_name("triton.backends.nvidia.compiler:CUDABackend")
    assemble, key = backend.make_cubin, backend.hash
    backend.make_cubin = lambda self, ptx, *others: assemble(self, edit(ptx), *others)
    backend.hash = lambda self: f"{key(self)}-{version}"


@functools.cache
def triton_lacks() -> str | None:
    """Found without importing Triton, which takes a second."""
    package = importlib.util.find_spec("triton")
    origin = (package and package.origin) or ""
    lacks = [] if any(Path(origin).parent.glob("_C/libtriton*")) else [_TRITON_IR]
    lacks += _lacking(origin, "compiler/compiler.py", "ASTSource", "make_backend", "make_ir")
    lacks += _lacking(origin, "backends/nvidia/compiler.py", *_TRITON_BACKEND)
    return f"needs {lacks[0]}, which this Triton lacks" if lacks else None


def _source(name: str) -> Any:
    return importlib.import_module("torch._dynamo.source").LocalSource(name)


def guards_on(symbols: list[Any]) -> list[str]:
    """All that a trace has assumed of them, as Python in which `L['3']` is the fourth."""
    sources = [_source(str(index)) for index in range(len(symbols))]
    return shape_env(symbols[0]).produce_guards(symbols, sources, ignore_static=False)


def item_with_hint(scalar: Any, value: float, name: str) -> Any:
    """`item()` of a traced tensor, as a symbol on which Python branches as it would on `value`."""
    shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
    environment, source = scalar.fake_mode.shape_env, _source(name)
    symbol = environment.create_unspecified_symbol(value, source, shapes.DimDynamic.DYNAMIC)
    wrap = environment.create_symintnode if type(value) is int else environment.create_symfloatnode
    scalar.item_memo = wrap(symbol, hint=value, source=source)
    environment.tracked_fakes.append(shapes.TrackedFake(scalar.item_memo, source, None))
    return scalar.item()
