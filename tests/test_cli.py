"""The `faltung` command, and what importing the package costs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
from filters import assert_close, define_gaussian
from PIL import Image

import faltung
from faltung.bench import local
from faltung.bench.layer import Layer
from faltung.bench.results import Row


def test_importing_loads_no_back_end():
    code = "import sys, torch, faltung; print(torch.cuda.is_initialized(), *sys.modules)"
    started, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert started == "False"
    assert not {
        "llvmlite.binding",
        "faltung.rbm",
        "faltung.shapes",
        "triton",
        "cuda.bindings.nvrtc",
        "torch._dynamo",
        "typer",
    } & set(modules)


def test_version(run):
    assert run("--version") == (0, f"faltung {faltung.__version__}\n")


def test_info(run):
    code, output = run("info")
    assert code == 0
    assert all(text in output for text in (faltung.__version__, torch.__version__, "fft, torch"))


def test_bench_of_ones_own_shape(run, device, tmp_path, depthwise_at_any_size):
    path = tmp_path / "résumé.json"
    path.symlink_to(tmp_path / "linked.json")
    code, output = run(
        f"bench --device {device} --quick --shape 2x16x40x48 --filter 7 --json", path
    )
    assert code == 0
    assert "custom: 2x16x40x48, filter 7" in output
    record = json.loads((tmp_path / "linked.json").read_text())
    assert record["machine"]["torch"] == torch.__version__
    rows = {(row["layout"], row["step"]): Row(**row) for row in record["rows"]}
    assert len(rows) == 12
    assert all(row.algorithm == "depthwise" and 0 < row.error < 5e-3 for row in rows.values())
    steps = ("forward", "input gradient", "weight gradient")
    for side in ("time", "peer_time"):
        times = [
            [getattr(rows[f"channels {f}", step], side) for f in ("first", "last")]
            for step in steps
        ]
        assert getattr(rows["best of both", "all passes"], side) == pytest.approx(
            sum(map(min, times))
        )


def test_bench_filters_cases(run, device):
    code, output = run(f"bench --device {device} --quick --case *-dw7-14 --case binary-first")
    assert code == 0
    titles = [line.split(":")[0] for line in output.splitlines() if ": " in line]
    assert titles == ["convnext-dw7-14", "binary-first"]


@pytest.fixture
def without_peers(monkeypatch):
    for module in ("cupy", "cv2", "scipy", "timm"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.usefixtures("without_peers")
def test_bench_leaves_out_what_has_no_peer(run):
    cases = "--case hyena* --case fftconvolve* --case resnet18* --case 1080p* --case binary-first"
    code, output = run(f"bench --device cpu --quick {cases}")
    assert code == 0
    advice = "is not installed; pip install 'faltung[bench]' brings it"
    assert output.splitlines()[:3] == [
        f"Leaving out part of fft: scipy {advice}",
        f"Leaving out nets: timm {advice}",
        f"Leaving out filter: cv2 {advice}",
    ]
    titles = [line.split(":")[0] for line in output.splitlines()[3:] if ": " in line]
    assert titles == ["hyena-2048", "binary-first"]


@pytest.mark.usefixtures("without_peers")
@pytest.mark.parametrize(
    ("line", "module"),
    [("fft", "scipy"), ("nets", "timm"), ("filter", "cv2"), ("--case patches*", "scipy")],
)
def test_bench_fails_at_once_without_the_peer_that_was_asked_for(run, line, module):
    message = f"faltung: {module} is not installed; pip install 'faltung[bench]' brings it"
    assert run(f"bench --device cpu {line}") == (message, "")


@pytest.mark.usefixtures("without_peers")
def test_bench_names_the_cupy_for_torchs_cuda(run, monkeypatch):
    monkeypatch.setattr("faltung.cli.terminal.resolve", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    message = "faltung: cupy is not installed; pip install cupy-cuda13x brings it"
    assert run("bench filter") == (message, "")


def test_a_wrong_result_has_no_time(run, monkeypatch, tmp_path):
    real = faltung.conv.functional.call
    monkeypatch.setattr(
        faltung.conv.functional, "call", lambda *arguments: real(*arguments) * 1.001
    )
    code, output = run(
        "bench --device cpu --quick --shape 2x16x40x48 --filter 7 --json", tmp_path / "f"
    )
    assert code == 1
    assert "wrong" in output
    assert {row["time"] for row in json.loads((tmp_path / "f").read_text())["rows"]} == {None}


def test_bench_of_a_local_layer(run, device, tmp_path):
    line = f"bench local --device {device} --quick --shape 3x8x9x7 --outputs 5 --stride 2 --json"
    assert run(line, tmp_path / "f")[0] == 0
    rows = [Row(**row) for row in json.loads((tmp_path / "f").read_text())["rows"]]
    assert [row.step for row in rows] == ["forward", "forward and backward"] * 3
    assert all(row.algorithm == "implicit_gemm" and row.time > 0 for row in rows)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_local_peer_does_the_same_work(channels_last):
    layer = Layer("", (2, 3, 9, 8), 3, 2, 2, outputs=5, is_local=True)
    input, weight = torch.randn(layer.input_shape), torch.randn(layer.geometry.full_weight_shape)
    filters = (weight.movedim(3, -1) if channels_last else weight).flatten(3).flatten(0, 1)
    torch.testing.assert_close(
        local._unfolded(layer.geometry, channels_last, input, filters),
        faltung.local_conv2d(input, weight, None, 2, 2, 2),
    )


def test_bench_of_winograd(run, device, tmp_path):
    line = f"bench winograd --device {device} --quick --shape 8x32x46x46 --outputs 40 --json"
    assert run(line, tmp_path / "f")[0] == 0
    rows = [Row(**row) for row in json.loads((tmp_path / "f").read_text())["rows"]]
    assert {row.step for row in rows} == {"forward", "input gradient", "forward, prepared"}
    assert all(row.algorithm == "winograd" for row in rows if "prepared" not in row.step)
    assert all(0 < row.error < 1e-5 for row in rows)


def test_bench_of_a_frozen_network(run, tmp_path):
    line = "bench nets --device cpu --quick --case resnet18-1-* --json"
    assert run(line, tmp_path / "f")[0] == 0
    rows = [Row(**row) for row in json.loads((tmp_path / "f").read_text())["rows"]]
    assert [row.layout for row in rows] == ["channels first", "channels last", "best of both"]
    assert all(row.peer == "eager" and 0 < row.error < 1e-4 for row in rows)


def test_bench_of_binary_layers(run, tmp_path):
    line = "bench --device cpu --quick --case binary-[7fl]* --case cifar* --json"
    assert run(line, tmp_path / "f")[0] == 0
    rows = [Row(**row) for row in json.loads((tmp_path / "f").read_text())["rows"]]
    assert [(row.family, row.error, row.time > 0) for row in rows] == [("binary", 0, True)] * 4


def test_bench_of_filters(run, device, tmp_path):
    if device == "cuda":
        pytest.importorskip("cupy")
    line = f"bench filter --device {device} --quick --case *3x3 --case *gaussian-2 --json"
    assert run(line, tmp_path / "f")[0] == 0
    rows = [Row(**row) for row in json.loads((tmp_path / "f").read_text())["rows"]]
    assert {row.peer for row in rows} == ({"CuPy"} if device == "cuda" else {"OpenCV", "SciPy"})
    assert all(row.time > 0 and row.floor_time > 0 for row in rows)


def test_the_sweep_starts_at_one_output(run, device):
    code, output = run(f"bench filter --device {device} --quick --sweep --shape 96x512 --filter 2")
    assert code == 0
    assert " 1x1 " in output
    assert ("read-only loads" in output) == ("plain loads" in output) == (device == "cuda")


def test_a_wrong_filter_has_no_time(run, monkeypatch):
    real = faltung.ndimage.correlate
    monkeypatch.setattr(faltung.ndimage, "correlate", lambda *a, **k: real(*a, **k) * 1.001)
    code, output = run("bench filter --device cpu --quick --shape 40x48")
    assert code == 1
    assert "wrong" in output


def test_torch_is_credited_with_no_speed_up(run, monkeypatch):
    monkeypatch.setenv("FALTUNG_DISABLE", "1")
    _, output = run("bench --device cpu --quick --shape 2x16x40x48")
    assert output.count(" none ") == 12


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --shape 2x3", "--shape takes batch, channels and one to three sizes"),
        ("bench --shape 2x0x8", "--shape takes batch, channels and one to three sizes"),
        ("bench --shape 99999x99999x99999x9", "--shape 99999x99999x99999x9 needs about"),
        ("bench --shape 2x4x8x8 --filter 1000000", "needs about"),
        ("bench --filter 3", "needs --shape"),
        ("bench models --shape 2x4x8", "does not go with models"),
        ("bench nets --jobs 2", "--jobs and --time-limit go with models"),
        ("bench models --case train:* --route freeze", "freeze needs a task of inference"),
        ("bench binary --device cpu --shape 2x4x8", "binary takes a --shape such as"),
        ("bench nets --shape 2x4x8", "does not go with nets"),
        ("bench winograd --device cpu --shape 2x4x8x8 --filter 5", "needs a 3x3 filter"),
        ("bench --shape 2x4x8 --outputs 4", "--outputs goes with dense or local or"),
        ("bench dense --shape 2x4x8 --outputs 6 --groups 4", "--groups 4 must divide"),
        ("bench dense --device cpu", "dense needs a GPU"),
        ("bench local --own-kernels", "--own-kernels goes with dense"),
        ("bench --sweep", "--sweep goes with filter"),
        ("bench filter --shape 4x4x4x4", "the two or three sizes of an image"),
        ("bench filter --sweep --filter 99", "--filter 99 makes more than"),
        ("demo --picture cat.gif", "cat.gif: the name must end in one of .png"),
        ("bench --case resnet", "--case 'resnet' matches none of "),
        ("bench --json no/such/folder.json", "--json must name a file in a folder that exists"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    code, output = run(line)
    assert message in code
    assert "\n" not in code
    assert output == ""


@pytest.mark.slow
def test_demo(run, device, tmp_path):
    code, output = run(f"demo --device {device} --picture", tmp_path / "cat.png")
    assert code == 0
    lines = {line.split()[0]: line.split() for line in output.splitlines() if line.strip()}
    for route in ("convert", "freeze", *["compile"] * (device != "cpu")):
        assert float(lines[f"faltung.{route}"][-1]) < (1e-4 if device == "cpu" else 5e-2)
    assert lines["replk1.large"][1:3] == ["31x31", "depthwise" if device == "cpu" else "fft"]
    assert lines["stem"][1:3] == ["4x4", "torch" if device == "cpu" else "implicit_gemm"]
    assert float(lines["whole"][-1]) < 1e-4
    assert all(float(lines[name][-1]) < 1e-3 for name in ("Gaussian", "motion", "edges"))
    sheet, before = np.asarray(Image.open(tmp_path / "cat.png")), skimage.data.chelsea()
    assert np.array_equal(sheet[:300, :451], before)
    assert_close(sheet[:300, 451:].copy(), define_gaussian(before.copy(), (4, 4, 0)))
    assert 20 < np.median(sheet[300:, 451:]) < 100  # The edges show.


def test_bench_of_a_belief_network(run, device):
    code, output = run(f"bench rbm --device {device} --quick")
    assert code == 0
    assert all(step in output for step in ("layer 1", "layer 2", "layer 3", "all three"))
    assert "none" not in output  # A loss is shown, also where torch runs the convolutions.
