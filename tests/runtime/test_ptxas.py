"""No Triton kernel reaches ptxas with a packed addition, whose constant that may drop."""

import re
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch._subclasses import FakeTensorMode
from triton.tools.disasm import get_sass

import faltung
from faltung.graph import compiled
from faltung.runtime import torch_compat
from faltung.runtime.cuda import ptxas, triton

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def add_constants(pairs):
    at = pairs + tl.arange(0, 64)
    ptx: tl.constexpr = (
        "{ .reg .b32 low0; .reg .pred p; mov.b32 low0, 0x35002b; mov.b32 $0, $1; "
        "setp.ne.b32 p, $1, 0; @p add.s16x2 $0, $1, low0; }"
    )
    tl.store(at, tl.inline_asm_elementwise(ptx, "=r,r", [tl.load(at)], tl.int32, True, 1))

class Job:
    '''As Inductor's workers see a kernel.'''

    def precompile(self, **_):
        source = triton.compiler.ASTSource(add_constants, {"pairs": "*i32"})
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        self.sass = triton.compile(source, target, {"num_warps": 1}).asm["sass"]

    def prepare_for_pickle(self):
        pass
"""
PROGRAM = """
import triton
from torch._inductor import async_compile
from torch.utils import _triton
from faltung.runtime.cuda import ptxas
from kernel import Job

def in_a_worker():
    pool = async_compile.AsyncCompile.process_pool()
    return pool.submit(async_compile._worker_compile_triton, Job, {}, {}).result()[0].sass

unprotected = in_a_worker()  # It stays in Triton's cache, and its worker stays too.
target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
_triton.triton_backend = lambda: triton.compiler.make_backend(target)
key_in_sources = _triton.triton_hash_with_backend()
ptxas.protect_inductor()
assert _triton.triton_hash_with_backend() != key_in_sources
protected = in_a_worker()
(here := Job()).precompile()
print(unprotected, protected, here.sass, sep="\\f")
"""


def adds_both_halves_plainly(sass):
    return "16x2" not in sass and all(re.search(rf"ADD.*\b{n}\b", sass) for n in ("0x2b", "0x35"))


def test_only_packed_additions_change():
    others = "add.s16 %rs1, %rs2, 3;\n\tadd.f16x2 %r1, %r2, %r3;\n\tmin.s16x2 %r1, %r2, %r3;\n"
    others = f"// no add.s16x2 here\n{others}"
    assert ptxas.without_packed_additions(others) == others
    plain = ptxas.without_packed_additions(f"@!%p1 add.s16x2 \t%r16, %r14, 43;\n{others}")
    assert plain.endswith(others)
    words = re.findall(r"%r\d\d|43|add\S+|@\S+", plain)
    assert words[:6] == ["%r14", "43", "add.s16", "add.s16", "@!%p1", "%r16"]


@pytest.mark.slow
def test_machine_code_keeps_the_constant_here_and_in_inductors_workers(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text(KERNEL)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    code = f"import sys; sys.path.append({str(tmp_path)!r})\n{PROGRAM}"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    unprotected, *protected = output.split("\f")
    assert "VIADD.16x2" in unprotected
    assert list(map(adds_both_halves_plainly, protected)) == [True, True]


def test_machine_code_keeps_the_constant_in_our_kernels(tmp_path):
    (file := tmp_path / "kernel.py").write_text(KERNEL)
    program = triton.Program(runpy.run_path(file)["add_constants"], ("*i32",), (), (), 1, 1)
    cubin, _ = triton.machine_code(program, "sm_90")
    assert adds_both_halves_plainly(get_sass(cubin))


@pytest.mark.parametrize(("device", "hip"), [("cpu", None), ("cuda", None), ("cuda", "7.0")])
def test_the_backend_protects_graphs_on_nvidias_gpus(device, hip, monkeypatch):
    monkeypatch.setattr(ptxas, "protect_inductor", protect := mock.Mock())
    monkeypatch.setattr(torch_compat.InductorBackend, "__call__", mock.Mock())
    monkeypatch.setattr(compiled, "rewrite", lambda module: False)
    module = torch.fx.symbolic_trace(lambda x: x.to(device))
    with FakeTensorMode():
        for node, place in zip(module.graph.nodes, ("cpu", device), strict=False):
            node.meta["example_value"] = torch.empty(2, device=place)
    monkeypatch.setattr(torch.version, "hip", hip)
    compiled.Backend()(module, [torch.empty(2)])
    assert protect.called == (device == "cuda" and not hip)


@pytest.mark.slow
def test_no_unprotected_graph_comes_from_inductors_cache(monkeypatch):
    def graphs_compiled(is_protected):
        monkeypatch.setattr(compiled, "_needs_protection", lambda module: is_protected)
        torch.compiler.reset()
        counters.clear()
        x = torch.ones(2, 2, requires_grad=True)
        faltung.compile(lambda a, b: a @ b)(x, torch.ones(2, 2)).sum().backward()
        return counters["inductor"]["fxgraph_cache_miss"]

    monkeypatch.setattr(ptxas, "protect_inductor", mock.Mock())
    with fresh_cache():
        assert [graphs_compiled(each) for each in (False, True, True)] == [2, 2, 0]
