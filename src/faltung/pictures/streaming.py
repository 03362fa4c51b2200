"""Filtering an array from disk to disk, a block at a time, so that it need not fit in memory."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from faltung.errors import ArgumentError
from faltung.pictures import blocks, read, volumes
from faltung.pictures.blocks import Load, Window
from faltung.pictures.decoded import Decoded
from faltung.pictures.picture import Picture, Pixels, check_kind, of_array
from faltung.pictures.volumes import Region
from faltung.runtime import files, threads

_VALUES_AT_ONCE = 2**24  # With margins, results and temporaries, a few hundred megabytes.
_MOST_WORKERS = 4  # Each has a block, so that reading, filtering and writing overlap.
Progress = Callable[[str, Sequence[Region]], Iterable[Region]]


class Work(NamedTuple):
    """What is done to a picture."""

    apply: Callable[[Picture], Picture]
    depth: int = 0  # how far from a pixel it reads
    wraps: bool = False


def takes(source: Path, target: Path) -> bool:
    ends = (source, target)
    return any(map(volumes.is_zarr, ends)) or all(end.suffix.lower() == ".npy" for end in ends)


def run(work: Work, source: Path, target: Path, dims: int | None, progress: Progress) -> Picture:
    """Gives a picture that describes the result, without its values."""
    _check_names(source, target)
    with read.naming_errors(source):
        volume = volumes.open_volume(source)
        check_kind(volume.shape, volume.dtype)
        blank = np.broadcast_to(read.native(np.zeros((), volume.dtype)), volume.shape)
        whole = of_array(blank, dims)
    from_zarr, to_zarr = volumes.is_zarr(source), volumes.is_zarr(target)
    depths = [work.depth * (axis in whole.axes) for axis in range(blank.ndim)]
    workers = min(torch.get_num_threads(), _MOST_WORKERS)
    copies = 2 if from_zarr or to_zarr else 1  # Codecs hold some of their own.

    def load_stored(region: Region) -> Pixels:
        with read.naming_errors(source):
            return read.native(volume[region])

    with files.replacing(target) as draft:
        if blank.nbytes > (free := shutil.disk_usage(draft.parent).free) and not to_zarr:
            raise ArgumentError(f"{target} needs {blank.nbytes:,} bytes; {free:,} are free")
        result = volumes.create(draft, volume, blank.dtype, to_zarr)
        regions = blocks.cut(volume, result, depths, _VALUES_AT_ONCE // (workers * copies))
        windows = [Window.around(block, depths, blank.shape, work.wraps) for block in regions]
        load: Load = load_stored
        if from_zarr:
            reads = (region for window in windows for region in window.regions())
            decoded = Decoded(load, blank, regions, reads, draft.parent)
            if 2 * decoded.most_bytes < shutil.disk_usage(draft.parent).free:
                load = decoded

        def fill(block: Region, window: Window) -> None:
            with threads.shared_by(min(workers, len(regions))):
                result[block] = _applied(work, whole, window.read(load))[window.inner]

        pool = ThreadPoolExecutor(workers)
        try:
            list(zip(progress("Filtering", regions), pool.map(fill, regions, windows), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
            if to_zarr:
                volumes.await_zarr()
    return whole


def _applied(work: Work, whole: Picture, part: Pixels) -> Pixels:
    pixels = part.reshape(*part.shape[: whole.pixels.ndim - 1], -1)
    return work.apply(whole._replace(pixels=pixels)).pixels.reshape(part.shape)


def _check_names(source: Path, target: Path) -> None:
    for path in (source, target):
        if not volumes.is_zarr(path) and path.suffix.lower() != ".npy":
            raise ArgumentError(f"a Zarr array goes to or from .zarr or .npy, not {path}")
    if volumes.is_zarr(target):
        with read.naming_errors(target):
            volumes.check_zarr_target(target)
        if target.is_dir():
            return
    files.check_writable("OUT", target)
