"""Voxels as cubes, seen from above a corner."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from faltung import options
from faltung.errors import ArgumentError
from faltung.runtime.sizes import ceil_div

_MOST_DRAWN = 256
_CELL = 192  # pixels, for each grid
_OVERSAMPLING = 2
_GIVEN, _GUESSED = (120, 165, 215), (240, 160, 80)
_LIGHT = (0.62, 0.8, 1.0)  # on the faces towards x, y and z
_SCREEN = np.array([[-0.38, 0.22], [0.54, 0.15], [0.0, -0.6]])  # of a step along x, y and z
_FACES = [np.roll([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]], axis, 1) for axis in range(3)]


def draw(voxels: Any, guessed: Any = None, columns: int = 8) -> Image.Image:
    """A picture of the first 256 of a stack of grids, with 192x192 pixels for each.

    Args:
        voxels: (..., side, side, side), with z up. Those over 0.5 are set.
        guessed: of the same shape, and true where a voxel is to have another colour.
        columns: the most grids in a row.

    Raises:
        ArgumentError: if the grids are not cubes of real numbers, or `guessed` has another shape.

    >>> draw(torch.ones(3, 30, 30, 30), columns=2).size
    (384, 384)
    """
    occupied = on_host(voxels) > 0.5
    marks = np.zeros_like(occupied) if guessed is None else on_host(guessed).astype(bool)
    if occupied.ndim < 3 or len(set(occupied.shape[-3:])) > 1 or not occupied.size:
        raise ArgumentError(f"voxels must have shape (..., side, side, side), not {occupied.shape}")
    if marks.shape != occupied.shape:
        raise ArgumentError(f"guessed must have shape {occupied.shape}, not {marks.shape}")
    occupied, marks = (each.reshape(-1, *each.shape[-3:]) for each in (occupied, marks))
    count, columns = min(len(occupied), _MOST_DRAWN), options.integer("columns", columns, least=1)
    size = (min(count, columns) * _CELL, ceil_div(count, columns) * _CELL)
    image = Image.new("RGB", size, "white")
    for index in range(count):
        row, column = divmod(index, columns)
        image.paste(_draw(occupied[index], marks[index]), (column * _CELL, row * _CELL))
    return image


def on_host(values: Any) -> NDArray[Any]:
    array = values.float().numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"a grid must hold real numbers, not {array.dtype}")
    return array


def _draw(occupied: NDArray[np.bool_], guessed: NDArray[np.bool_]) -> Image.Image:
    side, size = len(occupied), _CELL * _OVERSAMPLING
    image = Image.new("RGB", (size, size), "white")
    pen, padded = ImageDraw.Draw(image), np.pad(occupied, (0, 1))
    # A cube is hidden only by those that are no lower on any axis, and they come later.
    for cube in np.argwhere(occupied):
        colour = _GUESSED if guessed[tuple(cube)] else _GIVEN
        for face, normal, light in zip(_FACES, np.eye(3, dtype=int), _LIGHT, strict=True):
            if not padded[tuple(cube + normal)]:
                corners = (((cube + face) / side - 0.5) @ _SCREEN + 0.5) * size
                fill, edge = (tuple(int(c * light * f) for c in colour) for f in (1, 0.85))
                pen.polygon(corners.ravel().tolist(), fill, edge)
    return image.reduce(_OVERSAMPLING)
