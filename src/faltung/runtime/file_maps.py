"""Tensors that share the bytes of a file, through two memory maps at different addresses."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from faltung.runtime import memory, modes

_MAPS = Path("/proc/self/maps")  # Linux's. A line is "start-end access offset device inode path".
_FEW_BYTES = 2**20  # To copy these is quicker than to read that list, which takes about 1.5 ms.


class _Extent(NamedTuple):
    file: tuple[bytes, bytes]  # its device and inode
    start: int
    end: int


def could_be_mapped(array: Any) -> bool:
    """Whether neither NumPy nor torch allocated its memory, which is quick to see."""
    if isinstance(array, Tensor):
        is_real = not modes.needs_dispatcher() and modes.are_plain(array)
        return is_real and array.is_cpu and not array.untyped_storage().resizable()
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.ndarray) and not array.flags.owndata


def may_overlap(source: Tensor, target: Tensor) -> bool:
    """Whether a write to `target` could change `source` through a file. A small one always may."""
    if source.nbytes <= _FEW_BYTES:
        return True
    lines = []
    with contextlib.suppress(FileNotFoundError):
        lines = _MAPS.read_bytes().splitlines()
    return any(
        read.file == written.file and read.start < written.end and written.start < read.end
        for written in _extents(target, [line for line in lines if b" rw-s " in line])
        for read in _extents(source, [line for line in lines if written.file[1] in line])
    )


def _extents(tensor: Tensor, lines: list[bytes]) -> list[_Extent]:
    """The parts of files that it spans."""
    found = []
    for line in lines:
        addresses, _, offset, device, inode = line.split()[:5]
        first, last = (int(each, 16) for each in addresses.split(b"-"))
        start, end = max(first, tensor.data_ptr()), min(last, memory.end_of(tensor))
        if start < end:
            shift = int(offset, 16) - first
            found.append(_Extent((device, inode), start + shift, end + shift))
    return found
