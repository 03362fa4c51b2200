"""Every kernel compiles for every processor, and no size gets a kernel to itself."""

import contextlib
from unittest import mock

import emulator
import pytest
import torch
from helpers import Layer
from layers import BANDED, TILES

from faltung.conv.cpu import depthwise as cpu_backend
from faltung.runtime import cpu, nvrtc


def run_passes(layer):
    input, weight, bias, residual = layer.tensors("cpu")
    leaves = (input.requires_grad_(), weight.requires_grad_())
    options = {"residual": residual, "activation": layer.activation, "algorithm": "depthwise"}
    output = layer.function()(*leaves, bias, **options, **layer.options)
    torch.autograd.grad(output, leaves, torch.ones_like(output))


@contextlib.contextmanager
def cpu_programs():
    programs = set()

    def record(*program):
        programs.add(program)
        return lambda job, threads: None

    emulator.forget_plans()
    with mock.patch.object(cpu_backend, "_kernel", record):
        yield programs
    emulator.forget_plans()


@pytest.mark.skipif(nvrtc.version() is None, reason="needs NVRTC")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", [*TILES, *BANDED])
def test_gpu_kernels_compile(name, architecture):
    with emulator.recording() as programs:
        run_passes({**TILES, **BANDED}[name])
    assert len(programs) == 4
    for program in programs:
        assert nvrtc.machine_code(program, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("processor", "triple", "elf_machine"),
    [
        (cpu.AVX512, "x86_64-linux-gnu", 62),
        (cpu.AVX2, "x86_64-linux-gnu", 62),
        (cpu.BASELINE, "x86_64-linux-gnu", 62),
        (cpu.NEON, "aarch64-linux-gnu", 183),
    ],
    ids=["AVX-512", "AVX2", "SSE2", "NEON"],
)
def test_cpu_kernels_compile(processor, triple, elf_machine, layout):
    with mock.patch.object(cpu, "processor", return_value=processor):
        with cpu_programs() as programs:
            run_passes(Layer((30, 40), 5, padding=2, groups=16, layout=layout))
        assert len(programs) == 2
        for program in programs:
            assert cpu.object_code(triple, *program)[18] == elf_machine


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("taps", [3, 13])
@pytest.mark.parametrize("collecting", [cpu_programs, emulator.recording])
def test_new_batches_and_sizes_stop_compiling(collecting, layout, taps):
    """A size picks one of a few tiles and alignments, so a second sweep needs nothing new."""
    dtype = torch.float32 if collecting is cpu_programs else torch.bfloat16

    def sweep(batch, sizes):
        for size in sizes:
            run_passes(
                Layer((size, size), taps, 1, taps // 2, 1, batch, 8, layout=layout, dtype=dtype)
            )

    with collecting() as programs:
        sweep(2, range(32, 128, 3))
        compiled = len(programs)
        sweep(3, range(32, 128, 3))
        assert len(programs) == compiled
        sweep(1, range(33, 128))
        assert len(programs) <= (3 if collecting is cpu_programs else 64)
