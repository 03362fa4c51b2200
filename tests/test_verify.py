"""`faltung verify` passes right kernels, and catches wrong ones."""

import itertools

import emulator
import processors
import pytest
import torch

import faltung
from faltung import verify
from faltung.ndimage.problem import Factor
from faltung.runtime import disk_cache


def test_every_kind_passes(run, device):
    kinds = verify.kinds(torch.device(device))
    code, output = run(f"verify --count {2 * len(kinds)} --device {device}")
    assert code == 0, output
    counts = [line.split() for line in output.splitlines()[3:] if line]
    assert counts == [[kind, "2", "0"] for kind in kinds]


def test_the_problems_for_a_gpu_pass_in_the_emulator():
    gpu = torch.device("cuda")
    with emulator.emulating():
        for _, trial in itertools.islice(verify.trials(["depthwise", "filter"], 0, gpu), 2):
            assert trial._replace(source=trial.source.replace('"cuda"', '"cpu"')).miss() is None


def test_a_default_run_on_a_gpu_reaches_every_kernel(monkeypatch):
    monkeypatch.setattr(emulator, "GPU", emulator.GPU._replace(multiprocessors=132))
    monkeypatch.setattr(Factor, "on_host", lambda factor: factor)  # as if they were on the GPU
    gpu = torch.device("cuda")
    with emulator.recording() as programs, torch.backends.cudnn.flags(enabled=True):
        for _, trial in itertools.islice(verify.trials(verify.kinds(gpu), 0, gpu), 200):
            exec(trial.source.replace('"cuda"', '"cpu"'), {})
    names = {program.name for program in programs}
    files = {path.stem for path in disk_cache.PACKAGE.glob("**/*.cu")} - {"pool", "casts"}
    assert names == files | {"gemm_fprop", "gemm_wgrad", "reorder", "repack"}


def test_a_default_run_on_a_cpu_reaches_the_kernels_of_dense_layers_and_norms():
    cpu = torch.device("cpu")
    kinds = [kind for kind in verify.kinds(cpu) if kind not in ("filter", "binary")]
    with processors.recording() as programs:
        for _, trial in itertools.islice(verify.trials(kinds, 0, cpu), 25 * len(kinds)):
            exec(trial.source, {})
    wanted = {"direct_fprop", "winograd", "depthwise_in_place", "elementwise", "channel_norm"}
    assert wanted <= {program.name for program in programs}


@pytest.mark.parametrize(
    ("kind", "module", "name", "spoil"),
    [
        ("winograd", faltung.conv.functional, "call", lambda result: result * 1.001),
        ("filter", faltung.ndimage.functional, "apply", lambda result: result + 1),
        ("binary", faltung.binary.dispatch, "call", lambda result: result * torch.nan),
        ("local", faltung.conv.local, "call", lambda result: result[1:]),
        ("filter", faltung.ndimage.functional, "apply", lambda result: result.cdouble()),
    ],
)
@pytest.mark.usefixtures("direct_sums_at_any_size")
def test_a_miss_is_printed_as_a_program(run, monkeypatch, kind, module, name, spoil):
    real, results = getattr(module, name), []

    def spoilt(*arguments):
        results.append(real(*arguments))
        return spoil(results[-1])

    monkeypatch.setattr(module, name, spoilt)
    code, output = run(f"verify {kind} --count 1 --device cpu")
    assert (code, output.split()[-3:]) == (1, [kind, "1", "1"])
    monkeypatch.setattr(
        module, name, lambda *arguments: results.append(real(*arguments)) or results[-1]
    )
    exec(output.split("\n\n")[0], {})
    first, again = (r.unpack() if isinstance(r, faltung.binary.BitTensor) else r for r in results)
    assert torch.equal(first, again)


def test_an_unknown_kind_is_named(run):
    assert "KIND must be one of 'depthwise'" in run("verify implicit_gemm --device cpu")[0]
