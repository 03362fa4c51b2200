"""Compiling traced kernels to object code, and loading that.

A kernel's parameters are a named tuple of integers, and of more such tuples. Every thread gets the
same ones, and takes its share of the work through `tracing.tasks`.
"""

import functools
import os
import platform
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite
import torch

from faltung.runtime import disk_cache
from faltung.runtime.cpu import tracing
from faltung.runtime.plan import Launch, by_name
from faltung.runtime.sizes import ceil_div, round_up

CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // torch.float32.itemsize
_PAGE_BYTES = 4096
_engines: list[Any] = []  # which own the code
_llvm_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a compilation that is half done.
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock.release,
    )


class Processor(NamedTuple):
    """An instruction set, and what tile rules need to know about it."""

    name: str
    lanes: int  # float32 values in a vector register
    registers: int
    llvm_name: str
    register_class: str

    def lanes_of(self, real: torch.dtype) -> int:
        return self.lanes * torch.float32.itemsize // real.itemsize


AVX512 = Processor("AVX-512", 16, 32, "x86-64-v4", "v")
AVX2 = Processor("AVX2", 8, 16, "x86-64-v3", "x")
NEON = Processor("NEON", 4, 32, "generic", "w")
BASELINE = Processor("128-bit vectors", 4, 16, "", "")


@functools.cache
def processor() -> Processor:
    """The instruction set that torch uses here, so ATEN_CPU_CAPABILITY holds both to one."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return NEON
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), BASELINE)


@functools.cache
def vector_popcount() -> str:
    """LLVM's name for the feature that counts the bits of 32-bit lanes, if it is usable here."""
    is_there = processor() == AVX512 and _llvm().get_host_cpu_features().get("avx512vpopcntdq")
    return "+avx512vpopcntdq" if is_there else ""


def scratch_per_thread(items: int, itemsize: int = torch.float32.itemsize) -> int:
    """Whole pages, so that prefetching does not take a neighbour's scratch."""
    return round_up(items, _PAGE_BYTES // itemsize)


def odd_lines(floats: int) -> int:
    """A pitch of an odd number of cache lines spreads rows over the cache's sets."""
    return (ceil_div(floats, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS


class Program(NamedTuple):
    """`function(params, specialisation)`, whose vectors hold `real`."""

    function: Callable[[Any, Any], None]
    params: type
    specialisation: Any
    real: torch.dtype = torch.float32
    features: str = ""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def source(self) -> str:
        vectors = (self.real, processor().lanes_of(self.real), processor().register_class)
        return tracing.record_kernel(
            lambda params: self.function(params, self.specialisation), self.params, *vectors
        )

    def launch(self, threads: int, params: Any) -> Launch:
        return Launch(self, None, threads, by_name(params=params))

    @functools.cache  # noqa: B019
    def load(self, device: torch.device) -> tuple[int, int]:
        key = (self.function.__module__, self.specialisation, self.real)
        return load(self.name, key, lambda: self.source, self.features), 0


def load(name: str, key: object, source: Callable[[], str], features: str = "") -> int:
    """The address of the machine code, which comes from the disk cache if it is there."""
    llvm = _llvm()
    triple, sources = llvm.get_process_triple(), disk_cache.fingerprint("**/*.py")
    key = (key, features, processor(), triple, llvmlite.__version__, sources)
    with _llvm_lock:
        code = disk_cache.fetch(name, key, lambda: object_code(source(), triple, features))
        module = llvm.parse_assembly("", llvm.create_context())
        _engines.append(engine := llvm.create_mcjit_compiler(module, _target_machine(triple)))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(tracing.ENTRY)


def object_code(source: str, triple: str, features: str = "") -> bytes:
    llvm = _llvm()
    module = llvm.parse_assembly(source, llvm.create_context())
    machine = _target_machine(triple, features)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # A kernel is unrolled and vectorised already.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _target_machine(triple: str, features: str = "") -> Any:
    target = _llvm().Target.from_triple(triple)
    return target.create_target_machine(processor().llvm_name, features, opt=2, jit=True)


@functools.cache
def _llvm() -> Any:
    """Loading it takes a tenth of a second, so importing faltung does not."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm
