"""Direct sums for a tile that fails its checks, with a vector across outputs. This is traced."""

from faltung.conv.algorithms.winograd.correlation import PATCH, TILE
from faltung.conv.algorithms.winograd.cpu.params import Form, Params
from faltung.conv.feature_maps import View
from faltung.runtime.cpu.borders import resolve
from faltung.runtime.cpu.simd import Accumulator, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, current, loop, maximum, minimum, select

_ROWS = 2  # of the tile at a time. Their sums and an input's taps fit in the registers.
_STRETCH = 16  # inputs in a partial sum, which keeps a sum of equal terms accurate


def sum_tile(
    params: Params, form: Form, corner: tuple[Int, ...], taps: Pointer, sums: Pointer
) -> None:
    """Leaves the sums of the tile's 16 outputs in the place of its first 16 elements."""
    (sample, plane, top, left), view, tiles = corner, params.source, params.tiles
    width = form.vectors * current().lanes
    image = Pointer.at(params.addresses.source) + sample * view.sample_stride
    cols = [resolve(left - tiles.left + step, view.cols, form.border) for step in range(PATCH)]
    outputs = [(down, right) for down in range(_ROWS) for right in range(TILE)]
    for first_row in loop(0, TILE, _ROWS):
        start = top + first_row - tiles.top
        rows = [resolve(start + step, view.rows, form.border) for step in range(_ROWS + 2)]
        totals = {output: Accumulator(Vector.zeros()) for output in outputs}
        for tap_plane in loop(0, params.planes.taps):
            shown = resolve(plane - params.planes.front + tap_plane, view.planes, form.border)
            sheet = image + maximum(shown, 0) * view.plane_stride
            of_plane = taps + tap_plane * view.channels * width
            seen = [select(shown < 0, -1, row) for row in rows]
            for first in loop(0, view.channels, _STRETCH):
                partial_sums = {output: Accumulator(Vector.zeros()) for output in outputs}
                for input in loop(first, minimum(first + _STRETCH, view.channels)):
                    offsets = (tap * params.filter_pitch + input * width for tap in range(9))
                    channel = sheet + input * view.channel_stride
                    filter = [(of_plane + offset).load() for offset in offsets]
                    _add_patch(partial_sums, filter, channel, view, seen, cols)
                for output, total in totals.items():
                    total.set(total.value + partial_sums[output].value)
        for (down, right), total in totals.items():
            element = (first_row + down) * TILE + right
            (sums + element * params.sharing.sum_pitch).store(total.value)


def _add_patch(
    sums: dict[tuple[int, int], Accumulator[Vector]],
    filter: list[Vector],
    channel: Pointer,
    view: View,
    rows: list[Int],
    cols: list[Int],
) -> None:
    """A row or a column that is negative shows zeros."""
    for y, row in enumerate(rows):
        line = channel + maximum(row, 0) * view.row_stride
        for x, col in enumerate(cols):
            value = (line + maximum(col, 0) * view.col_stride).load_one()
            value = value.only_if((row >= 0) & (col >= 0))
            for (down, right), partial in sums.items():
                if 0 <= y - down < 3 and 0 <= x - right < 3:
                    partial.add_product(filter[3 * (y - down) + x - right], value)
