"""No Triton kernel reaches ptxas with a packed addition, whose constant that may drop."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from faltung.graph import compiled
from faltung.runtime import torch_compat
from faltung.runtime.cuda import ptxas

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def add_43(pairs):
    at = pairs + tl.arange(0, 64)
    ptx: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 43; add.s16x2 $0, $1, c; }"
    sums = tl.inline_asm_elementwise(ptx, "=r,r", [tl.load(at)], tl.int32, True, 1)
    tl.store(at, sums.to(tl.int16).to(tl.int32))

class Job:
    '''As Inductor's workers see a kernel.'''

    def precompile(self, **_):
        source = triton.compiler.ASTSource(add_43, {"pairs": "*i32"})
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        self.sass = triton.compile(source, target, {"num_warps": 1}).asm["sass"]

    def prepare_for_pickle(self):
        pass
"""
PROGRAM = """
from torch._inductor import async_compile
from faltung.runtime.cuda import ptxas
from kernel import Job

def in_a_worker():
    pool = async_compile.AsyncCompile.process_pool()
    return pool.submit(async_compile._worker_compile_triton, Job, {}, {}).result()[0].sass

unprotected = in_a_worker()  # It stays in Triton's cache, and its worker stays too.
ptxas.protect_inductor()
protected = in_a_worker()
(here := Job()).precompile()
print(unprotected, protected, here.sass, sep="\\f")
"""


def test_only_packed_additions_change():
    others = "add.s16 %rs1, %rs2, 3;\n\tadd.f16x2 %r1, %r2, %r3;\n\tmin.s16x2 %r1, %r2, %r3;\n"
    assert ptxas.without_packed_additions(others) == others
    plain = ptxas.without_packed_additions(f"add.s16x2 \t%r16, %r14, 43;\n{others}")
    assert plain.endswith(others)
    assert re.findall(r"%r\d\d|43|add\S+", plain)[:5] == ["%r14", "43", *["add.s16"] * 2, "%r16"]


@pytest.mark.slow
def test_machine_code_keeps_the_constant_here_and_in_inductors_workers(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text(KERNEL)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    code = f"import sys; sys.path.append({str(tmp_path)!r})\n{PROGRAM}"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    unprotected, *protected = output.split("\f")
    assert "VIADD.16x2" in unprotected
    assert [("16x2" in sass, sass.count("0x2b")) for sass in protected] == [(False, 2)] * 2


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_backend_protects_graphs_on_a_gpu(device, monkeypatch):
    monkeypatch.setattr(ptxas, "protect_inductor", protect := mock.Mock())
    monkeypatch.setattr(torch_compat.InductorBackend, "__call__", mock.Mock())
    monkeypatch.setattr(compiled, "rewrite", lambda module: False)
    with FakeTensorMode():
        compiled.Backend()(None, [3, torch.empty(2, device=device)])
    assert protect.called == (device == "cuda")
