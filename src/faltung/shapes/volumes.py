"""Reading grids of voxels: NumPy's .npy and .npz, MATLAB's .mat, and .binvox."""

import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib import format as npy
from numpy.typing import NDArray

from faltung.errors import ArgumentError, needing_extra
from faltung.rbm.examples import UNKNOWN
from faltung.rbm.geometry import SHAPE_SIDE, SIDE
from faltung.runtime.layout import Shape

Grids = NDArray[np.int8]  # 1 where occupied, 0 where free, or UNKNOWN

_LEAST_SIDE = 5  # A shorter axis holds channels or coordinates.
_MOST_SIDE = 512
_MOST_PACKED = 1 << 31  # voxels in a compressed array, which is unpacked whole
_ROUNDING = 1e-3  # by which a resampled grid may leave its range
_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read(path: Path, key: str | None, may_be_unknown: bool) -> Grids:
    """A stack of grids of 30³. `key` chooses among a file's arrays."""
    try:
        array = _READERS[path.suffix.lower()](path, key)
    except ArgumentError:
        raise
    except _DAMAGE as error:
        raise ArgumentError(f"{path} is cut short, or holds no plain array ({error})") from None
    sides = _sides(path, array.shape)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} must hold real numbers, not {array.dtype}")
    stack = array.reshape(-1, *sides)
    threshold = _full_scale(path, stack, may_be_unknown) / 2
    grids = (np.where(each == UNKNOWN, np.int8(UNKNOWN), each > threshold) for each in stack)
    return np.stack([_centred(_shrunk(g) if max(sides) > SIDE else g, SIDE) for g in grids])


def _npy(path: Path, key: str | None) -> NDArray[Any]:
    return npy.open_memmap(path, "r")


def _npz(path: Path, key: str | None) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            if not name.endswith(".npy") or name.startswith("__MACOSX/"):
                continue
            with archive.open(name) as file:
                is_old = npy.read_magic(file) == (1, 0)
                header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                shapes[name.removesuffix(".npy")] = header(file)[0]
        with archive.open(f"{_chosen(path, shapes, key)}.npy") as file:
            return npy.read_array(file, allow_pickle=False)


def _mat(path: Path, key: str | None) -> NDArray[Any]:
    with needing_extra("shapes"):
        from scipy.io import matlab

    with path.open("rb") as file:
        try:
            name = _chosen(path, {name: shape for name, shape, _ in matlab.whosmat(file)}, key)
            return matlab.loadmat(file, variable_names=[name])[name]
        except NotImplementedError:
            raise ArgumentError(f"{path} is HDF5, of MATLAB's -v7.3; save it with -v7") from None
        except (matlab.MatReadError, OSError, IndexError, TypeError) as error:
            raise ValueError(error) from None


def _binvox(path: Path, key: str | None) -> NDArray[Any]:
    with needing_extra("shapes"):
        from trimesh.exchange import binvox

    with path.open("rb") as file:
        runs, shape, *_ = binvox.parse_binvox(file)  # type: ignore[no-untyped-call]
    x, y, z = _sides(path, tuple(shape.tolist()))
    values, lengths = runs.reshape(-1, 2).T
    if lengths.sum() != x * y * z:
        raise ValueError(f"it has {lengths.sum():,} of {x * y * z:,} voxels")
    return np.repeat(values > 0, lengths).reshape(x, z, y).swapaxes(1, 2)


_READERS: dict[str, Callable[[Path, str | None], NDArray[Any]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _mat,
    ".binvox": _binvox,
}
ENDINGS = tuple(_READERS)


def _chosen(path: Path, shapes: dict[str, Shape], key: str | None) -> str:
    """By default the only array that can be a grid. Labels and the like are passed over."""
    fitting = [name for name, shape in shapes.items() if _can_be_grids(shape)]
    if key is None and len(candidates := fitting or list(shapes)) == 1:
        key = candidates[0]
    if not isinstance(key, str) or key not in shapes:
        held = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
        raise ArgumentError(f"{path} holds {held}; key must name an array of grids")
    _sides(path, shapes[key])
    if math.prod(shapes[key]) > _MOST_PACKED:
        raise ArgumentError(f"{path} has more than 2³¹ voxels, which only a .npy file may have")
    return key


def _grid_axes(shape: Shape) -> Shape:
    return shape[-4:-1] if len(shape) > 3 and shape[-1] == 1 else shape[-3:]


def _can_be_grids(shape: Shape) -> bool:
    return len(shape) >= 3 and min(_grid_axes(shape)) >= _LEAST_SIDE


def _sides(path: Path, shape: Shape) -> Shape:
    sides = _grid_axes(shape)
    if not _can_be_grids(shape) or 0 in shape or max(sides) > _MOST_SIDE:
        raise ArgumentError(
            f"{path} must hold a grid with sides of {_LEAST_SIDE} to {_MOST_SIDE} or a stack of "
            f"them, not an array of shape {shape}"
        )
    if len(shape) == 4 and shape[0] == shape[1] == shape[2] and shape[3] not in (1, shape[0]):
        raise ArgumentError(
            f"{path} has the shape {shape}, as if stacked along the last axis; move that to the "
            f"front, or if it is a side, save the shape {(shape[0], 1, *sides)}"
        )
    return sides


def _full_scale(path: Path, stack: NDArray[Any], may_be_unknown: bool) -> int:
    """1 or 255."""
    for grid in stack:
        is_valid = (grid >= -_ROUNDING) & (grid <= 255 + _ROUNDING)
        is_valid |= (grid == UNKNOWN) & may_be_unknown
        if not is_valid.all():
            wanted = "from 0 to 1 or to 255" + f", or {UNKNOWN} where unknown" * may_be_unknown
            raise ArgumentError(f"{path} must hold values {wanted}, and has {grid[~is_valid][0]:g}")
    if (largest := stack.max()) <= 1 + _ROUNDING:
        return 1
    if largest < 128:
        raise ArgumentError(
            f"{path} must hold values from 0 to 1 or to 255, and its largest is {largest:g}; "
            "save labels, counts or distances as booleans"
        )
    if any((grid == 1).any() for grid in stack) and all(
        np.isin(grid, (0, 1, 255)).all() for grid in stack
    ):
        raise ArgumentError(f"{path} holds only 0, 1 and 255; if 255 means {UNKNOWN}, save as int8")
    return 255


def _shrunk(grid: Grids) -> Grids:
    """The cube about all that is not free, averaged by area to 24³."""
    if not grid.any():
        return np.zeros((SHAPE_SIDE,) * 3, np.int8)
    spans = [np.flatnonzero(grid.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
    cropped = grid[tuple(slice(span[0], span[-1] + 1) for span in spans)]
    cube = _centred(cropped, side := max(cropped.shape))
    occupied, unknown = (
        F.adaptive_avg_pool3d(torch.from_numpy(cube == value)[None].float(), SHAPE_SIDE)[0].numpy()
        for value in (1, UNKNOWN)
    )
    # A sheet that is one voxel thick must stay, also in the widest window of the average.
    edges = np.arange(SHAPE_SIDE + 1) * side / SHAPE_SIDE
    widest = (np.ceil(edges[1:]) - np.floor(edges[:-1])).max()
    least = 1 / widest - 1e-4
    return np.select([occupied > least, occupied + unknown > least], [1, UNKNOWN]).astype(np.int8)


def _centred(grid: Grids, side: int) -> Grids:
    return np.pad(grid, [((side - size) // 2, (side - size + 1) // 2) for size in grid.shape])
