import contextlib
import gc
import math
import os
import sys

import emulator
import hypothesis
import pytest
import torch
from helpers import BACKENDS

import faltung
from faltung import cli
from faltung.conv import aten_kernels, dispatch, select
from faltung.ndimage.algorithms import mirrored
from faltung.norm import planner as norm_planner
from faltung.runtime import cache, memory

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Two threads still share out work. More in every worker would only wait for each other.
        torch.set_num_threads(2)


def pytest_collection_finish():
    # The collector would spend a twelfth of the time on what torch has imported.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, doctest_namespace):
    """Seeded data, true float32, and NaN in all fresh memory, so that no element goes unwritten."""
    doctest_namespace.update(torch=torch, faltung=faltung)
    torch.manual_seed(0)
    cache.clear()  # A test may patch what a plan depends on.
    monkeypatch.delenv("FALTUNG_DISABLE", raising=False)
    real_allocator = memory.allocator

    def poisoning_allocator(*layout):
        allocate = real_allocator(*layout)
        return lambda: poisoned(allocate())

    monkeypatch.setattr(memory, "allocator", poisoning_allocator)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def poisoned(tensor):
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(torch.nan if is_inexact else 111)


def _backend_fixture(*names):
    marks = {"cuda": [pytest.mark.gpu]}

    @pytest.fixture(params=[pytest.param(name, marks=marks.get(name, [])) for name in names])
    def fixture(request):
        is_emulated = request.param == "emulated"
        with emulator.emulating() if is_emulated else contextlib.nullcontext():
            yield BACKENDS[request.param]

    return fixture


backend = _backend_fixture("cpu", "emulated", "cuda")
gpu_kernels = _backend_fixture("emulated", "cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def depthwise_at_any_size(monkeypatch):
    """By their cost, the small layers of a test would go to torch, which would prove nothing."""
    monkeypatch.setitem(select._CAUTION, "depthwise", math.inf)
    monkeypatch.setattr(
        select,
        "is_worth_differentiating",
        lambda *call, **_: select.select(*call).algorithm != "torch",
    )


@pytest.fixture
def direct_sums_at_any_size(monkeypatch):
    """The Gaussians of a test's small arrays would not reach the kernels that large ones take."""
    monkeypatch.setattr(mirrored, "MOST_ELEMENTS", 0)


@pytest.fixture
def launched(monkeypatch):
    """The pass of each convolution that runs on a kernel of ours, in order."""
    passes, build = [], cache.cached(select.build)

    def watched(name, problem):
        run = build(name, problem)
        return run if name == "torch" else lambda *t: passes.append(problem.pass_.value) or run(*t)

    for module in (dispatch, aten_kernels):
        monkeypatch.setattr(module, "_build", watched)
    return passes


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs `faltung` with the words of a line and more arguments. Gives the status and output."""

    def command(line, *more):
        monkeypatch.setattr(sys, "argv", ["faltung", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def norm_passes(monkeypatch):
    """The name of each pass of a norm that runs on our kernels, in order."""
    names, build = [], norm_planner.build

    def watched(name, *problem):
        run = build(name, *problem)
        return lambda *tensors: names.append(name) or run(*tensors)

    monkeypatch.setattr(norm_planner, "build", watched)
    return names
