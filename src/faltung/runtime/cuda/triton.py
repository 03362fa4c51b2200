"""Triton kernels, compiled ahead of a launch and launched as our CUDA kernels are.

Triton's own launcher needs a C compiler, takes longer than a small convolution, and specialises on
whichever sizes happen to be multiples of 16. Here a kernel is `kernel(pointers, params)`, each a
`struct`, and each number says for itself what the compiler may know of it.
"""

import collections
import functools
import linecache
import threading
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

from faltung.runtime import disk_cache, torch_compat
from faltung.runtime.cuda import driver, ptxas
from faltung.runtime.layout import WIDEST_ACCESS
from faltung.runtime.plan import Buffer, Launch, by_name

_TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# Triton appends these to every kernel's parameters. Ours use neither.
_SCRATCH_POINTERS = {"global_scratch": None, "profile_scratch": None}
# Where a kernel needs only registers and shared memory. On sm_100 to sm_110 Triton keeps sums in
# tensor memory, which neither our tile rules nor our launch allow for.
_ARCHITECTURES = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_120", "sm_121")
_parsing = threading.Lock()  # On Python 3.11, `ast.parse` can fail if two threads are in it.


class Fixed(int):
    """An integer that is compiled in, as bools and strings always are."""


class Multiple(int):
    """An integer of which the compiler knows a divisor. That lets it widen memory accesses."""

    divisor: int

    def __new__(cls, value: int, divisor: int) -> "Multiple":
        assert value % divisor == 0
        multiple = super().__new__(cls, value)
        multiple.divisor = divisor
        return multiple


class Function(str):
    """An expression in x, which is compiled in as a function."""


class Pointer:
    def __init__(self, buffer: Buffer | None, pack: int | None = None) -> None:
        """Its address is aligned to `pack` elements, and by default as a fresh tensor's is."""
        self.buffer, self.dtype = buffer, buffer.layout.dtype if buffer else torch.float32
        self.alignment = WIDEST_ACCESS if pack is None else pack * self.dtype.itemsize


class Program(NamedTuple):
    kernel: Any
    signature: tuple[Any, Any]  # of `pointers` and `params`, with the name of a type for each leaf
    constants: tuple[tuple[tuple[int, ...], Any], ...]  # by their paths through those two
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @functools.cache  # noqa: B019
    def load(self, device: torch.device) -> tuple[int, int]:
        cubin, shared_bytes = machine_code(self, driver.architecture(device))
        return driver.load(cubin, self.name, device, shared_bytes), shared_bytes


def struct(**fields: Any) -> Any:
    """Kernel parameters, which the kernel reads by these names. Each may be a tuple of more."""
    return _struct_type(*fields)(**fields)


@functools.cache
def _struct_type(*names: str) -> Any:
    return collections.namedtuple("Struct", names)


def launch(
    kernel: Any, blocks: int, pointers: Any, params: Any, warps: int = 4, stages: int = 1
) -> Launch:
    """Each leaf that is not compiled in is a parameter of its own."""
    leaves = by_name(params=params).items()
    numbers = {path.replace(".", "_"): int(n) for path, n in leaves if not _is_constant(n)}
    buffers = {name: pointer.buffer for name, pointer in pointers._asdict().items()}
    program = _specialised(kernel, pointers, params, warps, stages)
    return Launch(program, blocks, warps * driver.WARP_SIZE, buffers | numbers | _SCRATCH_POINTERS)


@functools.cache
def version() -> str | None:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def unavailable(architecture: str) -> str | None:
    """Why Triton's kernels cannot run on a card that runs our CUDA kernels, or None if they can."""
    if version() is None:
        return "needs Triton, which torch's Linux CUDA builds bring"
    if architecture not in _ARCHITECTURES:
        return f"needs sm_80 to sm_90, sm_120 or sm_121, not {architecture}"
    return torch_compat.triton_lacks()


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, Fixed | bool | str)


def _specialised(kernel: Any, pointers: Any, params: Any, warps: int, stages: int) -> Program:
    """Integers have 64 bits if `params.is_wide`, and otherwise 32."""

    def types(value: Any) -> Any:
        if isinstance(value, Pointer):
            return f"*{_TYPE_NAMES[value.dtype]}"
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(types, value))
        return "constexpr" if _is_constant(value) else "i64" if params.is_wide else "i32"

    with _parsing:
        hash(kernel)  # The first hash parses its source.
    leaves = list(_leaves(params, (1,)))
    constants = [(path, leaf) for path, leaf in leaves if _is_constant(leaf)]
    divisors: list[tuple[tuple[int, ...], int]]
    divisors = [((0, place), p.alignment) for place, p in enumerate(pointers)]
    divisors += [(path, leaf.divisor) for path, leaf in leaves if isinstance(leaf, Multiple)]
    signature = (types(pointers), types(params))
    return Program(kernel, signature, tuple(constants), tuple(divisors), warps, stages)


def as_constexpr(constant: Any) -> Any:
    if isinstance(constant, Function):
        return _jitted(constant)
    return int(constant) if isinstance(constant, Fixed) else constant


@functools.cache
def _jitted(expression: str) -> Any:
    """Triton reads a function's source, so it must be in the cache that `inspect` looks at."""
    import triton

    source, file = f"def function(x):\n    return {expression}\n", f"<{expression}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["function"])


def _leaves(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from _leaves(item, (*path, place))
    else:
        yield path, value


def machine_code(program: Program, architecture: str) -> tuple[bytes, int]:
    """The cubin, from the disk cache if there, and the bytes of shared memory that it needs."""
    name = program.name
    sources = disk_cache.fingerprint("**/kernels/*.py", ptxas.SOURCE)
    key = (name, program[1:], architecture, version(), sources)
    entry = disk_cache.fetch(name, key, lambda: _compile(program, architecture))
    head, _, cubin = entry.partition(b"\n")
    return cubin, int(head)


def _compile(program: Program, architecture: str) -> bytes:
    """The stages of `triton.compile`, without its cache.

    That needs a folder in the user's home, and has no checksums, so would hand on a damaged entry.
    """
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    source = ASTSource(
        program.kernel,
        dict(zip(program.kernel.arg_names, program.signature, strict=True)),
        {path: as_constexpr(constant) for path, constant in program.constants},
        {path: [["tt.divisibility", divisor]] for path, divisor in program.divisors},
    )
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), driver.WARP_SIZE)
    backend, ir = make_backend(target), torch_compat.triton_ir()
    context = ir.context()
    options = backend.parse_options({"num_warps": program.warps, "num_stages": program.stages})
    ir.load_dialects(context)
    backend.load_dialects(context)
    lowerings = (backend.get_codegen_implementation(options), backend.get_module_map())
    with _parsing:  # The later, slow stages still run side by side.
        code = source.make_ir(target, options, *lowerings, context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    facts = {"target": target, **vars(options)}
    for name, stage in stages.items():
        code = stage(ptxas.without_packed_additions(code) if name == "cubin" else code, facts)
    return b"%d\n%b" % (facts["shared"], code)
