"""Arrays on disk, in .npy files and Zarr stores, which are read and written a block at a time."""

import asyncio
import math
import os
import re
import threading
from pathlib import Path
from typing import Any, Literal

import numpy as np

from faltung.errors import ArgumentError, needing_extra
from faltung.pictures.picture import Pixels

Region = tuple[slice, ...]
Volume = Any  # an NpyFile or a zarr.Array: `shape`, `dtype`, `chunks`, and indexing by a Region
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_ZARR_PART = r"zarr\.json|\.z(array|attrs|metadata)|\.DS_Store|c|(c\.)?[0-9.]+"
_LEAST_WRITE = 2**16  # bytes that are worth a system call


def is_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" or _is_marked(path)


def check_zarr_target(path: Path) -> None:
    """It may take the place of an array, but of nothing else, and of no part of another store."""
    if outer := next(filter(_is_marked, path.resolve().parents), None):
        raise ArgumentError(
            f"it is inside {outer}, whose metadata would go stale; write beside that"
        )
    if path.is_dir() and any(path.iterdir()):
        _open_zarr(path)
        if others := [each for each in path.iterdir() if not re.fullmatch(_ZARR_PART, each.name)]:
            raise ArgumentError(f"to replace it would delete {min(others)}")


def _is_marked(path: Path) -> bool:
    return any((path / mark).is_file() for mark in _ZARR_MARKS)


def open_volume(path: Path) -> Volume:
    return _open_zarr(path) if is_zarr(path) else NpyFile(path)


def create(path: Path, like: Volume, dtype: np.dtype[Any], as_zarr: bool) -> Volume:
    """One of the same format as `like` is stored as that is."""
    if not as_zarr:
        is_fortran = isinstance(like, NpyFile) and like.is_fortran
        np.lib.format.open_memmap(path, "w+", dtype, like.shape, is_fortran)
        if hasattr(os, "posix_fallocate"):  # Filling holes makes a write take twice as long.
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        return NpyFile(path)
    with needing_extra("zarr"):
        import zarr
    if isinstance(like, NpyFile):
        return zarr.create_array(path, shape=like.shape, dtype=dtype)
    metadata, is_old = like.metadata, like.metadata.zarr_format == 2
    return zarr.create_array(
        path,
        shape=like.shape,
        dtype=dtype,
        chunks=like.chunks,
        shards=like.shards,
        compressors=like.compressors or ("auto" if like.filters else None),
        fill_value=like.fill_value if like.dtype.kind == dtype.kind else 0,
        chunk_key_encoding=(
            {"name": "v2", "separator": metadata.dimension_separator}
            if is_old
            else metadata.chunk_key_encoding
        ),
        attributes=dict(like.attrs),
        zarr_format=metadata.zarr_format,
        dimension_names=None if is_old else metadata.dimension_names,
    )


def await_zarr() -> None:
    """After an error in one chunk, Zarr goes on writing the others. For one caller at a time."""
    from zarr.core.sync import sync

    async def others() -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*tasks, return_exceptions=True)

    sync(others())


def _open_zarr(path: Path) -> Volume:
    with needing_extra("zarr"):
        import zarr
    if not _is_marked(path):
        raise ArgumentError("a Zarr array is a folder with a zarr.json or a .zarray")
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        inside = [name for name, x in node.members(max_depth=2) if isinstance(x, zarr.Array)]
        example = f", such as {path / min(inside)}" if inside else ""
        raise ArgumentError(f"this is a group; name one of its arrays{example}")
    if "pickle" in repr((node.filters, node.serializer, node.compressors)).lower():
        raise ArgumentError("its chunks are pickled, and a pickle can run code")
    return node


def npy_header(path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether the order is Fortran's, the dtype, and where the values start."""
    npy = np.lib.format
    with path.open("rb") as file:
        is_old = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
        (shape, _, dtype), start = header, file.tell()
    if not dtype.hasobject and path.stat().st_size < start + math.prod(shape) * dtype.itemsize:
        raise EOFError("it ends before its last value")
    return (*header, start)


class NpyFile:
    """It is mapped anew for each block, since the pages of a lasting map would count as memory."""

    shards = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape, self.is_fortran, self.dtype, self._offset = npy_header(path)
        self.chunks = (1,) * len(self.shape)
        self._writing = threading.Lock()  # Linux has one of its own, on which threads would spin.

    def __getitem__(self, region: Region) -> Pixels:
        return np.asarray(self._map("r")[region])

    def __setitem__(self, region: Region, values: Pixels) -> None:
        whole = self._map("r+")
        block, planes = whole[region], values.shape[:-2]
        plane = block[(0,) * len(planes)]
        if not plane.flags.c_contiguous or plane.nbytes < _LEAST_WRITE:
            block[...] = values
            return
        with self._writing, self.path.open("r+b") as file:  # Faulting pages in takes twice as long.
            for index in np.ndindex(planes):
                file.seek(whole.offset + block[index].ctypes.data - whole.ctypes.data)
                file.write(np.ascontiguousarray(values[index]).data)

    def _map(self, mode: Literal["r", "r+"]) -> "np.memmap[Any, Any]":
        """`np.load` would parse the header again, which on Python 3.11 can fail among threads."""
        order: Any = "F" if self.is_fortran else "C"
        return np.memmap(self.path, self.dtype, mode, self._offset, self.shape, order)
