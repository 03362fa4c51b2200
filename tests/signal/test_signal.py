"""`faltung.signal`, against SciPy's."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung
from faltung import signal, spectral
from faltung.signal import sums
from faltung.spectral import overlap_save

random = np.random.default_rng(0)
MODES = ("full", "same", "valid")


@pytest.fixture(params=["filters", "transforms"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(spectral, "FEWEST_TAPS", 1)
    time = -1 if request.param == "transforms" else float("inf")
    monkeypatch.setattr(spectral, "guarded_nanoseconds", lambda *_: time)
    for name in ("_CPU_TILE", "_GPU_TILE", "_SHORT_LINE"):
        monkeypatch.setattr(overlap_save, name, 16)


@pytest.mark.slow
def test_scipys_own_tests(tmp_path):
    tests = Path(scipy.signal.__file__).parent / "tests" / "test_signaltools.py"
    command = [sys.executable, "-m", "pytest", tests, "-q", "--tb=short", "-c", os.devnull]
    command += ["-p", "scipy_signal_plugin", "-p", "no:cacheprovider", "-m", "not xslow"]
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command += ["--confcutdir", tests.parents[2]]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 1000


@pytest.mark.parametrize("name", signal.__all__)
def test_signatures(name):
    def defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters
        return [(name, each.default) for name, each in parameters.items()]

    assert defaults(signal) == defaults(scipy.signal)


def assert_as_scipy(name, first, second, device, *options):
    try:
        expected = getattr(scipy.signal, name)(first, second, *options)
    except ValueError:
        with pytest.raises(faltung.ArgumentError):
            getattr(signal, name)(first, second, *options)
        return
    result = getattr(signal, name)(torch.from_numpy(first).to(device), second, *options)
    assert result.device.type == device
    np.testing.assert_allclose(result.cpu(), expected, atol=1e-11, strict=True)


def array(shape, dtype):
    values = (
        random.integers(0, 200, shape) if dtype in (np.uint8, int) else random.normal(size=shape)
    )
    return (values * np.exp(1j * values) if dtype is complex else values).astype(dtype)


@pytest.mark.parametrize("name", ["convolve", "correlate", "convolve2d", "correlate2d"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shapes", [((40, 9), (2, 3)), ((2, 3), (9, 12)), ((2, 9), (7, 3))], ids=str
)
def test_modes_and_borders(either_way, device, name, mode, shapes):
    first, second = array(shapes[0], float), array(shapes[1], float)
    borders = [("fill", 0), ("fill", 1.5), ("wrap",), ("symm",)] if "2d" in name else [()]
    for border in borders:
        assert_as_scipy(name, first, second, device, mode, *border)


@pytest.mark.parametrize(
    "dtypes", [(np.uint8, np.uint8), (int, np.uint8), (float, complex), (complex, complex)], ids=str
)
def test_types(either_way, device, dtypes):
    first, second = array(50, dtypes[0]), array(3, dtypes[1])
    assert_as_scipy("correlate", first, second, device, "full", "direct")


@settings(max_examples=80)
@given(st.data())
def test_fftconvolve(device, monkeypatch, data):
    for name in ("_CPU_TILE", "_GPU_TILE", "_SHORT_LINE"):
        monkeypatch.setattr(overlap_save, name, data.draw(st.sampled_from([16, 512])))
    dims, sizes = data.draw(st.integers(1, 3)), st.sampled_from([1, 2, 5, 5, 60])
    shapes = [[data.draw(sizes) for _ in range(dims)] for _ in range(2)]
    axes = data.draw(st.none() | st.lists(st.integers(-dims, dims - 1), min_size=1, max_size=2))
    first, second = (array(s, data.draw(st.sampled_from([float, complex]))) for s in shapes)
    assert_as_scipy("fftconvolve", first, second, device, data.draw(st.sampled_from(MODES)), axes)


@pytest.mark.parametrize("function", [signal.convolve, signal.fftconvolve])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lengths", [(40, 2), (2, 9)], ids=str)
def test_gradients(either_way, device, function, mode, lengths):
    given = [torch.randn(n, dtype=float, device=device, requires_grad=True) for n in lengths]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda a, b: function(a, b, mode), given, fast_mode=True, nondet_tol=1e-12)


def test_torchs_machinery(device):
    first, second = torch.randn(4, 30, device=device), torch.randn(3, device=device)
    expected = signal.fftconvolve(first, second[None], axes=1)
    torch.testing.assert_close(
        torch.vmap(lambda row: signal.convolve(row, second))(first), expected
    )
    compiled = torch.compile(signal.convolve, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(first[0], second), expected[0])
    assert signal.convolve(first.to("meta"), second[None].cpu()).shape == (4, 32)
    operator = torch.ops.faltung.signal_convolve
    torch.library.opcheck(operator, (first[0].clone().requires_grad_(), second, [1], [30], []))
    lines = first.T.to(torch.complex64).requires_grad_(), second[:, None].to(torch.complex64)
    torch.library.opcheck(operator, (*lines, [1, 0], [30, 4], [0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: signal.fftconvolve(a, b[:1], "same", axes=(1,)),
        lambda a, b: signal.correlate2d(a, b, "same", fillvalue=1.5),
        lambda a, b: signal.convolve2d(a, b, boundary="symm"),
    ],
    ids=["fftconvolve", "fill", "symm"],
)
def test_every_function_compiles_for_any_size(device, function):
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    first, second = torch.randn(9, 11, device=device), torch.randn(2, 3, device=device)
    torch.testing.assert_close(compiled(first, second), function(first, second))


@pytest.mark.parametrize("function", [signal.convolve, signal.fftconvolve])
def test_vmap_over_the_weights(device, function):
    line, bank = torch.randn(30, device=device), torch.randn(4, 3, device=device)
    expected = signal.fftconvolve(line[None], bank, axes=1)
    torch.testing.assert_close(torch.vmap(lambda row: function(line, row))(bank), expected)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_of_broadcast_complex_arrays(device, mode):
    options = {"dtype": torch.complex128, "device": device, "requires_grad": True}
    given = [torch.randn(shape, **options) for shape in ((2, 3, 1), (1, 5, 3))]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda a, b: signal.fftconvolve(a, b, mode, 1), given, fast_mode=True)


@pytest.mark.parametrize("other", [np.float32, np.complex64])
def test_fftconvolve_turns_integers_into_float64(device, other):
    first, second = array(9, np.uint8), np.array([1, 2], other)
    result = signal.fftconvolve(torch.from_numpy(first).to(device), second).cpu().numpy()
    assert result.dtype == scipy.signal.fftconvolve(first, second).dtype
    np.testing.assert_allclose(result, np.convolve(first, second), atol=1e-11)


@pytest.mark.parametrize("shapes", [((), ()), ((3, 1), (1, 2))], ids=str)
def test_fftconvolve_keeps_integers_that_it_only_multiplies(device, shapes):
    first, second = (np.full(shape, 7, np.uint16) for shape in shapes)
    assert_as_scipy("fftconvolve", first, second, device)


@pytest.mark.parametrize("weight", [1e12, 1e200])
def test_huge_weights_keep_small_values(either_way, weight):
    line, weights = np.repeat([1e9, 1e-9], 20), np.full(5, weight)
    np.testing.assert_allclose(signal.convolve(line, weights), np.convolve(line, weights))


def test_integers_are_exact_up_to_53_bits(either_way):
    line, weights = random.integers(-(2**25), 2**25, 900), random.integers(-(2**22), 2**22, 300)
    assert (signal.convolve(line, weights, "valid") == np.convolve(line, weights, "valid")).all()


def test_no_array_is_too_long(monkeypatch):
    """Neither of these can be guarded, and they are too long for a filter."""
    monkeypatch.setattr(sums, "_MOST_DIRECT_TAPS", 200)
    monkeypatch.setattr(sums, "by_filter", None)
    assert np.isnan(signal.convolve(np.full(300, np.nan), np.full(300, np.nan))).all()
    result = signal.convolve(np.full(300, 1e200), np.full(300, 1e-200), "valid")
    np.testing.assert_allclose(result, [300])


def test_large_arrays_keep_their_windows_apart(device):
    """By the estimates these take transforms, and only `fftconvolve` may let them show."""
    image = torch.zeros(900, 900, device=device)
    image[100, 100], image[400, 100], image[100, 400] = torch.nan, 1e30, 1.0
    weights = torch.rand(150, 150, device=device) + 1
    result = signal.convolve(image, weights)
    assert result.isnan().sum() == 150**2
    assert result.count_nonzero() == 3 * 150**2
    torch.testing.assert_close(result[100:250, 400:550], weights)
    assert signal.fftconvolve(image, weights).isnan().sum() > 150**2


def test_bools_do_not_wrap_around():
    assert signal.convolve(np.ones(256, bool), np.ones(256, bool), "valid").tolist() == [True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.convolve([1], [[1]]), "same number of axes"),
        (lambda: signal.convolve([], [1]), "must not be empty"),
        (lambda: signal.convolve([1], [1], "middle"), "mode must be one of"),
        (lambda: signal.correlate([1], [1], method="fast"), "method must be one of"),
        (lambda: signal.convolve(["a"], [1]), "dtype of in1"),
        (lambda: signal.convolve2d([1], [1]), "must have 2 axes"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=1j), "fillvalue must be one number"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=np.nan), "fillvalue must be"),
        (lambda: signal.convolve2d(*2 * [np.uint8([[1]])], fillvalue=300), "fillvalue must be"),
        (lambda: signal.convolve2d(*2 * [np.float32([[1]])], fillvalue=1e99), "fillvalue must be"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=[[1, 2], [3]]), "fillvalue must be"),
        (lambda: signal.convolve2d([[1]], [[]], "same", "wrap"), r"are \(1, 1\) and \(1, 0\)"),
        (lambda: signal.fftconvolve([1], [1], axes=1), "axes must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("mode", MODES)
def test_a_large_filter_of_an_image(mode):
    image, weights = random.random((200, 310), np.float32), random.random((50, 61), np.float32)
    expected = scipy.signal.fftconvolve(image.astype(float), weights.astype(float), mode)
    np.testing.assert_allclose(signal.convolve(image, weights, mode), expected, rtol=2e-7)


@pytest.mark.parametrize("offset", [0, 1j])
def test_an_infinity_stays_one_under_complex_weights(offset):
    values, weights = np.arange(1.0, 20) + offset, np.array([1 + 2j, 3 - 1j])
    values.real[7] = np.inf
    result = signal.convolve(values, weights, "valid")
    pairs = zip(values[1:].tolist(), values[:-1].tolist(), strict=True)
    expected = [complex(a) * (1 + 2j) + complex(b) * (3 - 1j) for a, b in pairs]
    np.testing.assert_allclose(result.view("f8"), np.array(expected).view("f8"), equal_nan=False)
