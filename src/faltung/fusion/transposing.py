"""Copying a batch of float32 matrices to their transposes on a CPU, in register tiles."""

from typing import Any, NamedTuple

from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.cpu.simd import Pointer, store_transposed
from faltung.runtime.cpu.tracing import Int, current, loop, minimum, tasks
from faltung.runtime.plan import Buffer, Launch
from faltung.runtime.sizes import ceil_div

TILE = CACHE_LINE_FLOATS  # along both axes, so that it uses up each cache line that it touches
_TASK = 4 * TILE


class Params(NamedTuple):
    """Rows and columns are the target's."""

    source: Any
    target: Any
    matrices: int
    source_stride: int
    target_stride: int
    rows: int
    cols: int
    source_pitch: int
    target_pitch: int


def takes(axes: list[tuple[int, ...]]) -> bool:
    """Each of `axes` is a size, the source's stride and the target's."""
    (rows, along_rows, _), (cols, _, along_cols) = axes[-2:]
    return len(axes) <= 3 and along_rows == along_cols == 1 and min(rows, cols) >= TILE


def launch(source: Buffer, target: Buffer, axes: list[tuple[int, ...]], threads: int) -> Launch:
    *_, batch, (rows, _, target_pitch), (cols, source_pitch, _) = (1, 0, 0), *axes
    params = Params._make((source, target, *batch, rows, cols, source_pitch, target_pitch))
    count = params.matrices * ceil_div(rows, _TASK) * ceil_div(cols, _TASK)
    return Program(transpose, Params, None).launch(min(threads, count), params)


def transpose(params: Params, _: None) -> None:
    """A last tile overlaps the one before. This is traced: see runtime/cpu/tracing.py."""
    down, across = ((size + _TASK - 1) // _TASK for size in (params.rows, params.cols))
    for task in tasks(params.matrices * down * across):
        line, left = task // across, task % across * _TASK
        matrix, top = line // down, line % down * _TASK
        for row in loop(top, minimum(top + _TASK, params.rows), TILE):
            for col in loop(left, minimum(left + _TASK, params.cols), TILE):
                corner = minimum(row, params.rows - TILE), minimum(col, params.cols - TILE)
                _tile(params, matrix, *corner)


def _tile(params: Params, matrix: Int, top: Int, left: Int) -> None:
    source = Pointer.at(params.source) + matrix * params.source_stride
    target, lanes = Pointer.at(params.target) + matrix * params.target_stride, current().lanes
    for col in loop(left, left + TILE, lanes):
        for row in loop(top, top + TILE, lanes):
            starts = (source + ((col + n) * params.source_pitch + row) for n in range(lanes))
            places = [target + ((row + n) * params.target_pitch + col) for n in range(lanes)]
            store_transposed([start.load() for start in starts], places)
