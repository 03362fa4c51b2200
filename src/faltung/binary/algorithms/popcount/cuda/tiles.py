"""All that binary_layer.cu is specialised on, and the rule for its tiles.

Times in comments are for the cases of `faltung bench binary` on an H100.
"""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from faltung.binary.bits import WORD_BITS
from faltung.binary.problem import Problem
from faltung.runtime.axis import Axis
from faltung.runtime.cuda import nvrtc
from faltung.runtime.machines import HOPPER, Gpu
from faltung.runtime.sizes import ceil_div, even_patch, round_up

TILE_PIXELS = 64
GROUP_SIZE = 128
QUAD = 4
STEP_ITEMS = 8
ADDENDS = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int16)
_NARROW, _WIDE = 64, 128  # outputs in a panel
_REGISTERS = 2**16  # of a multiprocessor
# What else a thread needs, for places, addresses and its epilogue. With fewer it spills.
_SPARE_FOR_SIGNS, _SPARE_FOR_VALUES = 36, 56
_MOST_GROUPS = 6  # binary-56 takes 106 µs, and 115 with seven.
_FEWEST_WIDE_GROUPS = 3
_MOST_SLAB_STEPS = 9  # More gain nothing.
_MOST_TRUNCATED_SLABS = 3  # whose error stays near 1e-6


class Taps(NamedTuple):
    taps: int
    dilation: int
    lead: int  # the most that lie before the image
    trail: int  # and after it

    @classmethod
    def of(cls, axis: Axis) -> "Taps":
        # This bound on the overhang seldom varies with the size.
        sides = (axis.padding, max(axis.overhang, axis.padding))
        lead, trail = (min(ceil_div(side, axis.dilation), axis.taps) for side in sides)
        return cls(axis.taps, axis.dilation, lead, trail)

    @property
    def borders(self) -> int:
        return self.lead + self.trail + 1


class Window(NamedTuple):
    """As windows.cuh reads one: line after line, each of `line` units.

    A line is the items of one tap. Floats of too few channels for a quad go `along_cols` instead,
    and a line is then one channel of a row of taps.
    """

    items: int  # of a pixel
    width: int  # of a unit
    line: int
    along_cols: bool
    channels_last: bool
    steps: int

    @classmethod
    def of(cls, problem: Problem) -> "Window":
        geometry, source = problem.geometry, problem.floats
        rows, cols = geometry.rows.taps, geometry.cols.taps
        if source is None:
            items = ceil_div(geometry.inputs, WORD_BITS)
            width = _width(items)
            units, along_cols, channels_last = items // width, False, True
            line = units if units < QUAD else round_up(units, QUAD)
        else:
            items, width = geometry.inputs, 1
            along_cols = items < QUAD and cols >= items
            channels_last = not along_cols or source.is_channels_last
            line = round_up(cols if along_cols else items, QUAD)
        lines = rows * (items if along_cols else cols)
        steps = ceil_div(ceil_div(lines * line, QUAD) * QUAD * width, STEP_ITEMS)
        return cls(items, width, line, along_cols, channels_last, steps)


def _width(items: int) -> int:
    """The widest load with which a quad stays on one tap, which saves arithmetic on addresses.

    Where a tap is too short for that, fewer loads count for more: 104 µs for binary-56, not 119.
    """
    return 4 if items % 16 == 0 else 1 if items % 8 == 4 or items % 2 else 2


class Tile(NamedTuple):
    outputs: int  # in a panel
    run: int  # of neighbouring outputs that one thread has
    steps: int  # in a slab, which registers hold at once
    slabs: int
    held: int  # slabs of filters in shared memory
    groups: int  # of four warps, in a thread block
    adds_slabs: bool  # outside the tensor cores, whose sums of floats round toward zero

    @property
    def slab_bytes(self) -> int:
        return self.steps * self.outputs * STEP_ITEMS * 4


def only_compares(problem: Problem) -> bool:
    """Whether whole sums go straight to a threshold."""
    extras = (problem.floats, problem.residual, *problem.channels[:3])
    return not problem.gives_values and all(extra is None for extra in extras)


def has_terms(problem: Problem) -> bool:
    """Whether the products lack a term that depends on the border."""
    return problem.floats is None or problem.geometry.pad_value != 0


def addend_type(problem: Problem) -> torch.dtype | None:
    """That in which the kernel reads the residual."""
    if problem.residual is None:
        return None
    return problem.residual.dtype if problem.residual.dtype in ADDENDS else problem.working_dtype


def _table_bytes(problem: Problem, outputs: int) -> int:
    """Of all in shared memory but the filters: the lines of tables.cuh, and a block of ones."""
    rows, cols = Taps.of(problem.geometry.rows), Taps.of(problem.geometry.cols)
    lines = 5 + (rows.borders * cols.borders if has_terms(problem) else 1)
    return lines * (outputs + 4 * QUAD) * 4 + 256


def choose_tile(problem: Problem, gpu: Gpu) -> Tile | None:
    """None if a filter has so many borders that their table leaves no room."""
    geometry = problem.geometry
    wide, narrow = (_tile(problem, outputs, gpu) for outputs in (_WIDE, _NARROW))
    tiles = ceil_div(geometry.pixels, TILE_PIXELS) * ceil_div(geometry.outputs, _WIDE)
    is_filled = -geometry.outputs % _WIDE < _NARROW and tiles >= gpu.multiprocessors
    # Wide panels load each window half as often: binary-14 takes 38 µs, against 45.
    is_roomy = wide and wide.groups >= _FEWEST_WIDE_GROUPS and wide.held == wide.slabs
    return wide if is_roomy and is_filled else narrow


def _tile(problem: Problem, outputs: int, gpu: Gpu) -> Tile | None:
    window, addend = Window.of(problem), addend_type(problem)
    pieces = 2 if problem.floats and problem.floats.dtype.itemsize == 4 else 1
    steps = even_patch(window.steps, _MOST_SLAB_STEPS, max(window.width // 2, 1))
    slabs, sums = ceil_div(window.steps, steps), outputs // 2

    adds_slabs = problem.floats is not None and slabs > _MOST_TRUNCATED_SLABS

    registers = sums * (1 + adds_slabs) + 4 * steps * pieces
    if only_compares(problem):
        registers += _SPARE_FOR_SIGNS
    else:
        registers += _SPARE_FOR_VALUES + (sums if problem.geometry.pool > 1 else 0)
    if addend:
        registers += sums * addend.itemsize // 4
    groups = min(_REGISTERS // (GROUP_SIZE * round_up(registers, 8)), _MOST_GROUPS)

    # Values move 16 or 32 bytes to a lane. Bits alone are best stored in one piece.
    run = 8 if addend or problem.gives_values else outputs // QUAD
    tile = Tile(outputs, run, steps, slabs, slabs, groups, adds_slabs)
    room = (gpu.shared_bytes - _table_bytes(problem, outputs)) // tile.slab_bytes
    return tile._replace(held=even_patch(slabs, room)) if room > 0 else None


def program(problem: Problem, tile: Tile, gpu: Gpu) -> nvrtc.Program:
    geometry, channels = problem.geometry, problem.channels._asdict()
    shared_bytes = tile.held * tile.slab_bytes + _table_bytes(problem, tile.outputs)
    return nvrtc.Program.of(
        Path(__file__).with_name("binary_layer.cu"),
        Source=problem.floats.dtype if problem.floats else torch.uint32,
        Value=problem.working_dtype,
        Output=problem.dtype if problem.gives_values else None,
        Residual=addend_type(problem),
        **{name.capitalize(): given and given.dtype for name, given in channels.items()},
        Rows=Taps.of(geometry.rows),
        Cols=Taps.of(geometry.cols),
        Window=Window.of(problem),
        Tile=tile,
        kOutputs=geometry.outputs,
        kPack=math.gcd(geometry.outputs, 8),
        kSharedBytes=shared_bytes,
        kHasPool=geometry.pool > 1,
        kHasTerms=has_terms(problem),
        kOnlyCompares=only_compares(problem),
        kHasWgmma=gpu.architecture == HOPPER.architecture,
    )._replace(shared_bytes=shared_bytes)
