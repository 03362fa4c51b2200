"""Any shape's file as grids, and grids as a file and a picture."""

import io
import os
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

from faltung import options
from faltung.errors import ArgumentError, one_of
from faltung.rbm.examples import UNKNOWN
from faltung.rbm.presets import SIDE
from faltung.runtime import files
from faltung.shapes import drawing, meshes, voxels

Grids = NDArray[np.int8]  # 1 where occupied, 0 where free, or UNKNOWN

ENDINGS = (*meshes.ENDINGS, ".npy")
_LEAST_SIDE = 5  # A shorter axis holds channels or coordinates.


def read(
    path: str | os.PathLike[str], rotations: int = 1, up: str = "z", *, may_be_unknown: bool = False
) -> Grids:
    """A mesh or a .npy file as int8 grids, (shapes, views, 30, 30, 30), with z up.

    A mesh is one shape in `rotations` views about the file's vertical axis, `up`. A .npy file has a
    grid or a stack of them, in one view each. With `may_be_unknown`, it may hold -1.
    """
    path, rotations = Path(path), options.integer("rotations", rotations, least=1)
    if not path.is_file():
        raise ArgumentError(f"there is no file {path}")
    if path.suffix.lower() not in ENDINGS:
        raise ArgumentError(f"{path} does not end in {', '.join(ENDINGS)}")
    # A cyclic change of axes mirrors nothing.
    turns = 2 - "xyz".index(one_of("up", up, ("x", "y", "z")))
    if path.suffix.lower() in meshes.ENDINGS:
        triangles = np.roll(meshes.read(path), turns, 2)
        return voxels.voxelize(triangles, rotations)[None].view(np.int8)
    grids = _read_array(path, may_be_unknown)
    return grids.transpose(0, *np.roll((1, 2, 3), turns))[:, None]


def _read_array(path: Path, may_be_unknown: bool) -> Grids:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise ArgumentError(f"{path} is cut short, or holds no plain array ({error})") from None
    sides = array.shape[-4:-1] if array.ndim > 3 and array.shape[-1] == 1 else array.shape[-3:]
    if array.ndim < 3 or not array.size or not _LEAST_SIDE <= min(sides) <= max(sides) <= SIDE:
        raise ArgumentError(
            f"{path} must hold a grid with sides of {_LEAST_SIDE} to {SIDE} or a stack of them, "
            f"not an array of shape {array.shape}"
        )
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} must hold real numbers, not {array.dtype}")
    stack = array.reshape(-1, *sides)
    is_unknown = (stack == UNKNOWN) & may_be_unknown
    if len(others := stack[~((stack >= 0) & (stack <= 1) | is_unknown)]):
        wanted = "from 0 to 1" + f", or {UNKNOWN} where unknown" * may_be_unknown
        raise ArgumentError(f"{path} must hold values {wanted}, and has {others[0]:g}")
    margins = [((SIDE - size) // 2, (SIDE - size + 1) // 2) for size in stack.shape[1:]]
    return np.pad(np.where(is_unknown, np.int8(UNKNOWN), stack > 0.5), [(0, 0), *margins])


def check_writable(path: Path) -> None:
    if path.suffix.lower() != ".npy":
        raise ArgumentError(f"OUT must end in .npy, not {path}")
    for each in (path, picture_path(path)):
        files.check_writable("OUT", each)


def picture_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.png")  # A photograph may have the same stem.


def write(path: Path, occupied: NDArray[np.bool_], guessed: NDArray[np.bool_] | None) -> None:
    """A stack of grids, and beside it their picture, in which `guessed` voxels stand out."""
    array, picture = io.BytesIO(), io.BytesIO()
    np.save(array, occupied.astype(np.uint8))
    drawing.draw(occupied, guessed).save(picture, "PNG")
    files.write_atomically(path, array.getvalue())
    files.write_atomically(picture_path(path), picture.getvalue())
