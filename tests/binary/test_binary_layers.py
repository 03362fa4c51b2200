"""Packing and the binary layers."""

import contextlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import processors
import pytest
import torch
from bit_layers import check, eighths, layers, signs, simulate
from helpers import lay_out
from hypothesis import given, settings

import faltung
from faltung import binary
from faltung.binary.algorithms import popcount
from faltung.binary.algorithms.popcount.cpu.params import Product
from faltung.runtime.cpu import compiler


@pytest.mark.parametrize("shape", [(3, 1), (2, 32), (2, 33, 5), (3, 152, 3, 40), (0, 7, 2)])
@pytest.mark.parametrize("layout", ["first", "last", "sliced", "offset last"])
def test_pack_and_unpack(backend, shape, layout):
    x = lay_out(eighths(*shape).to(backend.device), layout)
    bits = binary.pack(x)
    assert (bits.shape, bits.device) == (x.shape, x.device)
    expected = torch.where(x >= 0, 1, -1)
    assert torch.equal(bits.unpack(torch.int64), expected)
    assert torch.equal(bits.to("cpu").flatten().unpack(torch.int64), expected.cpu().flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_sign_of_special_values(backend, dtype):
    least = torch.finfo(dtype).tiny / 4
    values = [[0.0, -0.0, math.nan, math.inf, -math.inf, -least]]
    x = torch.tensor(values, dtype=dtype, device=backend.device)
    assert binary.pack(x).unpack().tolist() == [[1, 1, -1, 1, -1, -1]]


def test_a_sign_takes_one_bit():
    assert binary.pack(torch.zeros(64, 512, 3, 3)).nbytes == 64 * 512 * 9 // 8


@pytest.mark.parametrize("name", ["this machine", "AVX512", "AVX2", "BASELINE"])
def test_random_layers(name):
    processor = getattr(compiler, name, None)
    usable = {
        compiler.AVX512: (compiler.AVX512, compiler.AVX2, compiler.BASELINE),
        compiler.AVX2: (compiler.AVX2, compiler.BASELINE),
    }
    if processor and processor not in usable.get(compiler.processor(), ()):
        pytest.skip(f"needs {name}")

    @settings(max_examples=8 if processor else 50)
    @given(layers())
    def run(layer):
        check(*layer[:3], **layer[3])

    with processors.running_as(processor) if processor else contextlib.nullcontext():
        run()


@settings(max_examples=20)
@given(layers())
def test_the_route_without_kernels(layer):
    x, w, packs, options = layer
    options["bias"] = options.get("bias", torch.zeros(len(w))).double()
    with mock.patch.object(popcount, "plan", side_effect=AssertionError):
        check(x, w, packs, **options)


@pytest.mark.parametrize("product", [Product.WORDS, Product.ADDERS, Product.BYTES, Product.LOOKUPS])
def test_counts_past_a_byte_and_runs_past_the_longest(product):
    if product == Product.ADDERS and compiler.processor() != compiler.AVX512:
        pytest.skip("needs AVX512")
    processor = compiler.AVX2 if product == Product.LOOKUPS else compiler.processor()
    if product == Product.LOOKUPS and compiler.processor() not in (processor, compiler.AVX512):
        pytest.skip("needs AVX2")
    x, w = signs(5, 33_000), signs(1100, 33_000)
    x[0], w[0], w[1] = 1, 1, -1
    with (
        processors.running_as(processor),
        mock.patch.object(popcount.cpu, "choose_product", return_value=product),
    ):
        for rows in (x, x[:1]):
            result = binary.linear(binary.pack(rows), binary.pack(w))
            assert result.dtype == torch.int32
            assert torch.equal(result.float(), rows @ w.T)


@pytest.mark.parametrize(
    ("processor", "triple"),
    [(compiler.NEON, "aarch64-linux-gnu"), (compiler.AVX512, "x86_64-linux-gnu")],
)
def test_kernels_compile_for_other_processors(processor, triple):
    x, w = signs(2, 40, 5, 5), binary.pack(signs(40, 40, 3, 3))
    with processors.running_as(processor), processors.recording() as programs:
        for input in (x, binary.pack(x)):
            binary.conv2d(input, w, pool=2, scale=0.5, threshold=0, keep_value=True)
        codes = [compiler.object_code(program.source, triple) for program in programs]
    assert [code[:4] for code in codes] == [b"\x7fELF"] * 2


@pytest.mark.parametrize("scale", [None, 1, 1.0])
@pytest.mark.parametrize("direction", [1, -1])
def test_ties_and_extreme_thresholds(backend, scale, direction):
    x, w = (binary.pack(torch.ones(rows, 6)).to(backend.device) for rows in (1, 9))
    near = [6, 6 + 1e-12, 6 - 1e-12, 5.5, 6.5, math.inf, -math.inf, 1e300, math.nan]
    threshold = torch.tensor(near, dtype=torch.float64, device=backend.device)
    bits = binary.linear(x, w, scale=scale, threshold=threshold, direction=direction)
    expected = threshold <= 6 if direction == 1 else threshold >= 6
    assert torch.equal(bits.unpack()[0] > 0, expected)


def test_linear_with_everything(backend):
    device = backend.device
    x, w, residual = signs(7, 100), signs(37, 100), eighths(7, 37)
    options = {name: eighths(37) for name in ("scale", "bias", "slope", "threshold")}
    pixels = [tensor[..., None, None] for tensor in (x, w, residual)]
    expected = simulate(*pixels[:2], residual=pixels[2], **options)
    options = {name: tensor.to(device) for name, tensor in options.items()}
    for input in (x, binary.pack(x)):
        operands = (input.to(device), binary.pack(w).to(device))
        bits, a = binary.linear(*operands, residual=residual.to(device), keep_value=True, **options)
        assert torch.equal(bits.unpack().cpu(), expected[0].flatten(1))
        assert torch.equal(a.cpu().double(), expected[1].flatten(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_type_of_the_value(dtype):
    x, w = binary.pack(signs(2, 9)), binary.pack(signs(3, 9))
    assert binary.linear(x, w, bias=torch.ones(3, dtype=dtype)).dtype == dtype
    _, value = binary.linear(x, w, threshold=torch.ones(3, dtype=dtype), keep_value=True)
    assert value.dtype == torch.int32


def test_nan_passes_through_a_pool_and_gives_a_clear_bit(backend):
    x = torch.ones(1, 1, 4, 4, device=backend.device)
    w = binary.pack(x[..., :1, :1])
    x[0, 0, 0, 0] = x[0, 0, 3, 3] = math.nan
    x[0, 0, 1, 2] = math.inf
    bits, value = binary.conv2d(x, w, pool=2, threshold=0, keep_value=True)
    assert value.isnan().flatten().tolist() == [True, False, False, True]
    assert value[0, 0, 0, 1] == math.inf
    assert bits.unpack().flatten().tolist() == [-1, 1, 1, -1]


def test_odd_sizes(device):
    w = signs(5, 40, 3, 3)
    check(signs(0, 40, 6, 6), w, device=device, threshold=eighths(5))
    check(signs(2, 40, 5, 9), w, device=device, pool=1000)
    check(signs(1, 40, 1, 1), w, device=device, padding=((9, 9), (1, 20)))
    check(signs(70_000, 2, 1, 1), signs(3, 2, 1, 1), device=device)
    same = binary.conv2d(binary.pack(signs(1, 40, 7, 8)), binary.pack(w), 2, "same")
    assert same.shape == (1, 5, 4, 4)


def test_later_calls_and_threads_leave_no_stale_bits(device):
    weight, threshold = binary.pack(w := signs(70, 64, 3, 3).to(device)), eighths(70).to(device)
    inputs = [signs(3, 64, 12, 12).to(device) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        packed = map(binary.pack, inputs)
        results = list(pool.map(lambda x: binary.conv2d(x, weight, threshold=threshold), packed))
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result.unpack(), simulate(x, w, threshold=threshold)[0])


def test_sizes_compile_nothing_new():
    w = signs(32, 32, 3, 3)
    check(signs(2, 32, 6, 6), w)
    before = compiler.Program.load.cache_info().misses
    for batch, size, stride in itertools.product((1, 3), (6, 7, 20), (1, 2)):
        check(signs(batch, 32, size, size + 1), w, stride=stride)
    assert compiler.Program.load.cache_info().misses == before


X, W = binary.pack(torch.ones(2, 4, 5, 5)), binary.pack(torch.ones(3, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: binary.pack(torch.ones(4)), "channels on axis 1"),
        (lambda: binary.pack(torch.ones(2, 2, dtype=torch.uint8)), "with a sign, not torch.uint8"),
        (lambda: binary.pack([[1.0]]), "x must be a torch.Tensor"),
        (lambda: X.unpack(torch.bool), "able to hold -1"),
        (lambda: X.to(torch.float32), "device must be a device"),
        (lambda: binary.conv2d(X, W.unpack()), "weight must be a BitTensor"),
        (lambda: binary.conv2d(X.unpack(torch.int32), W), "or hold floats, not torch.int32"),
        (lambda: binary.conv2d(X.to("meta"), W), "input must be on weight's device"),
        (lambda: binary.linear(X, W), r"input must have shape \(N, C_in\)"),
        (lambda: binary.conv2d(torch.ones(2, 5, 5, 5), W), "must have 4 channels"),
        (lambda: binary.conv2d(torch.ones(2, 4, 0, 5), W, padding=2), "only the batch may be"),
        (lambda: binary.conv2d(X, W, dilation=3), "must fit in the padded input"),
        (lambda: binary.conv2d(X, W, padding=2**31 - 1), "which no memory holds"),
        (
            lambda: binary.linear(*[binary.pack(torch.ones(1, 2**24 + 1, dtype=torch.int8))] * 2),
            "may have 16,777,216 bits for an output",
        ),
        (lambda: binary.conv2d(X, W, stride=0), "stride must be at least 1"),
        (lambda: binary.conv2d(X, W, pad_value=2), "pad_value must be 0, 1 or -1"),
        (lambda: binary.conv2d(X, W, dtype=torch.uint8), "dtype must be None or one of"),
        (lambda: binary.conv2d(X, W, pool=0), "pool must be at least 1"),
        (lambda: binary.conv2d(X, W, scale=torch.ones(4)), r"scale must have shape \(3,\)"),
        (lambda: binary.conv2d(X, W, residual=torch.ones(2, 3, 5, 5)), "must broadcast"),
        (lambda: binary.conv2d(X, W, keep_value=True), "keep_value needs a threshold"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        call()


def test_numbers_take_the_type_of_the_tensors():
    one = binary.pack(torch.ones(1, 1))
    for dtype in (torch.float64, torch.float16):
        result = binary.linear(torch.ones(1, 1, dtype=dtype), one, scale=np.float64(0.1))
        torch.testing.assert_close(result, torch.tensor([[0.1]], dtype=dtype), rtol=0, atol=0)
    assert binary.linear(one, one, scale=np.float32(2)).dtype == torch.float32
    assert binary.linear(one, one, bias=np.int64(2)).dtype == torch.int32
    with pytest.raises(faltung.ArgumentError, match="bias must be at most"):
        binary.linear(one, one, bias=2**32)
