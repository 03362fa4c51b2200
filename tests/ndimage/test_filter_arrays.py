"""What goes in, what comes out, and what is refused."""

import tempfile
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
import torch
from filters import assert_close, define

from faltung import ArgumentError, ndimage
from faltung.ndimage import planner

IMAGE = np.random.default_rng(0).random((20, 30))
LARGE = np.random.default_rng(0).random((600, 600))
WEIGHTS = np.arange(6.0).reshape(2, 3)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda array: array.astype(">f8"),
    "Fortran": np.asfortranarray,
    "every other": lambda array: array.repeat(2, 1)[:, ::2],
    "unaligned": in_records,
}


@pytest.mark.parametrize("form", [*FORMS.values(), read_only, np.ndarray.tolist])
def test_awkward_inputs_and_weights(form):
    result = ndimage.correlate(form(IMAGE), form(WEIGHTS))
    assert type(result) is np.ndarray
    assert_close(result, define(IMAGE, WEIGHTS))


@pytest.mark.parametrize("form", FORMS)
def test_awkward_outputs(form):
    for is_in_place in (False, True):
        output = FORMS[form](IMAGE.copy())
        assert ndimage.correlate(output if is_in_place else IMAGE, WEIGHTS, output) is output
        assert_close(output.astype(float).copy(), define(IMAGE, WEIGHTS))


def test_arrays_are_not_copied():
    image = read_only(IMAGE)
    with mock.patch.object(planner, "run") as run:
        result = ndimage.laplace(image)
    _, source, target = run.call_args.args
    assert (source.data_ptr(), target.data_ptr()) == (image.ctypes.data, result.ctypes.data)


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda array: array[3:, ::2]])
def test_two_maps_of_one_file(view, tmp_path):
    np.save(path := tmp_path / "image.npy", LARGE)
    (link := tmp_path / "link.npy").hardlink_to(path)
    output = view(np.load(link, mmap_mode="r+"))
    ndimage.correlate(view(np.load(path, mmap_mode="r")), WEIGHTS, output)
    assert_close(np.array(output), define(view(LARGE), WEIGHTS))


@pytest.mark.parametrize("image", [IMAGE, LARGE])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_two_maps_of_a_file_without_a_name(kind, image):
    with tempfile.TemporaryFile() as file:
        np.concatenate([image, image]).tofile(file)
        input = np.memmap(file, float, "r+", shape=(2, *image.shape))[1]
        output = np.memmap(file, float, "r+", image.nbytes, image.shape)
        ndimage.correlate(kind(input), WEIGHTS, kind(output))
    assert_close(np.array(output), define(image, WEIGHTS))


@pytest.mark.parametrize(("name", "offset"), [("second", 0), ("first", LARGE.nbytes)])
def test_maps_of_other_bytes_are_not_copied(name, offset, tmp_path):
    for file in ("first", "second"):
        np.stack([LARGE, LARGE]).tofile(tmp_path / file)
    image = np.memmap(tmp_path / "first", float, "r", shape=LARGE.shape)
    with mock.patch.object(planner, "run") as run:
        ndimage.laplace(image, np.memmap(tmp_path / name, float, "r+", offset, LARGE.shape))
    assert run.call_args.args[1].data_ptr() == image.ctypes.data


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_filter_of_no_width_copies_exactly(kind):
    image = kind(values := [2**53 + 1, 2**63 - 1])
    results = (
        ndimage.gaussian_filter(image, 0),
        ndimage.gaussian_filter1d(image, 0),
        ndimage.uniform_filter(image, 1, kind([0, 0])),
        ndimage.laplace(image, image, axes=()),
    )
    assert [result.tolist() for result in results] == [values] * 4


@pytest.mark.parametrize("name", ["correlate", "convolve"])
@pytest.mark.parametrize("axes", [(2, 0), (0, 2), (2, 0, 1), (1, 0, 2)])
def test_origins_go_to_scipys_axes(name, axes):
    image, weights = IMAGE.reshape(5, 4, 30), np.ones((3,) * len(axes))
    options = {"origin": (1, -1, 0)[: len(axes)], "axes": axes}
    ours, theirs = (getattr(m, name)(image, weights, **options) for m in (ndimage, scipy.ndimage))
    assert_close(ours, theirs)


def test_the_order_in_memory_is_kept():
    assert ndimage.sobel(np.asfortranarray(IMAGE)).flags.f_contiguous
    batch = torch.rand(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    assert ndimage.gaussian_filter(batch, 1, axes=(2, 3)).stride() == batch.stride()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_no_axes_and_no_elements(shape):
    for image in (np.full(shape, 7.0), torch.full(shape, 7.0, requires_grad=True)):
        result = ndimage.gaussian_filter(image, 1)
        assert result is not image
        assert result.shape == shape
        assert (result == 7).all()


def test_dtypes_may_come_from_either_library():
    assert ndimage.laplace(IMAGE, torch.float32).dtype == np.float32
    assert ndimage.laplace(torch.tensor(IMAGE), np.float32).dtype == torch.float32
    assert ndimage.laplace(torch.tensor(IMAGE), torch.bfloat16).dtype == torch.bfloat16


def test_lazy_conjugates_and_negations():
    image = torch.randn(9, 20, dtype=torch.complex128)
    assert torch.allclose(ndimage.sobel(image.conj()), ndimage.sobel(image).conj())
    assert torch.allclose(ndimage.sobel(image.conj().imag), -ndimage.sobel(image.imag))


REFUSED = {
    "order must be an integer from 0 to 100": lambda: ndimage.gaussian_filter(IMAGE, 1, 101),
    "mode must be one of": lambda: ndimage.sobel(IMAGE, mode="edge"),
    "one for each of the 2": lambda: ndimage.gaussian_filter(IMAGE, [1, 2, 3]),
    "sigma must be a finite": lambda: ndimage.gaussian_filter(IMAGE, np.nan),
    "not negative, not -1": lambda: ndimage.gaussian_filter(IMAGE, -1),
    "1,048,576 taps": lambda: ndimage.gaussian_filter(IMAGE, 1e300),
    "size must be an integer": lambda: ndimage.uniform_filter(IMAGE, 10**12),
    "origin for 2 taps .* -1 to 0": lambda: ndimage.correlate(IMAGE, WEIGHTS, origin=1),
    "each axis once": lambda: ndimage.laplace(IMAGE, axes=(1, -1)),
    "axis must be an integer from -2 to 1": lambda: ndimage.correlate1d(IMAGE, [1], axis=2),
    r"has shape \(3,\)": lambda: ndimage.correlate(IMAGE, [1, 2, 3]),
    "weights must be an array": lambda: ndimage.correlate(IMAGE, [[1, 2], [3]]),
    "dtype of input .* not <U1": lambda: ndimage.laplace(["a", "b"]),
    "not a string or a path": lambda: ndimage.laplace("image.npy"),
    "must be a numpy array, as input is, not Array": lambda: ndimage.laplace(
        IMAGE, pytest.importorskip("zarr").zeros(IMAGE.shape)
    ),
    "dtype of output .* that NumPy knows, not 'pixels'": lambda: ndimage.laplace(IMAGE, "pixels"),
    "numpy has no torch.bfloat16": lambda: ndimage.laplace(IMAGE, torch.bfloat16),
    "input's shape": lambda: ndimage.laplace(IMAGE, IMAGE.T.copy()),
    "read-only": lambda: ndimage.laplace(IMAGE, read_only(IMAGE)),
    "must be a numpy array": lambda: ndimage.laplace(IMAGE, torch.tensor(IMAGE)),
    "broadcast view": lambda: ndimage.laplace(torch.ones(4), torch.ones(1).expand(4)),
    "must be complex": lambda: ndimage.laplace(IMAGE + 1j, IMAGE.copy()),
    "cval must be real": lambda: ndimage.laplace(IMAGE, cval=1j),
    "rounding must be one of": lambda: ndimage.laplace(IMAGE, rounding="up"),
    "must be dense": lambda: ndimage.laplace(torch.eye(3).to_sparse()),
    "only input and weights": lambda: ndimage.gaussian_filter(
        IMAGE, torch.ones(2).requires_grad_()
    ),
    "on the CPU or on input's": lambda: ndimage.correlate(IMAGE, torch.ones(3, 3, device="meta")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(ArgumentError, match=message):
        REFUSED[message]()


@pytest.mark.gpu
def test_cupy_arrays_stay_on_their_stream():
    cupy = pytest.importorskip("cupy")
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            image, weights = cupy.asarray(IMAGE), cupy.asarray(WEIGHTS)
            busy = cupy.ones((2048, 2048))
            late = image * (busy @ busy @ busy)[0, 0] / 2048**2
            results = [ndimage.correlate(late, weights), ndimage.correlate(image[::-1], WEIGHTS)]
            assert ndimage.correlate(image, WEIGHTS, output=image) is image
            assert {type(result) for result in results} == {cupy.ndarray}
            for result, source in zip((*results, image), (IMAGE, IMAGE[::-1], IMAGE), strict=True):
                assert_close(result.get(), define(source.copy(), WEIGHTS))
