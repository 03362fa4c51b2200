"""Counting differing bits by looking them up, for AVX2, where a popcount takes seven instructions.

A byte shuffle is 32 lookups in a table of 16. Its indices are a nibble of 32 filters. The table is
chosen by the nibbles a and b of two windows, and has both counts in one byte:

    table[a, b][w] = |a ^ w| + 16 |b ^ w|

Three such bytes can be added before they must be taken apart. All but `filters` is traced.

    windows    bytes of the first pixel: both low nibbles. Of the second: both high nibbles
    filters    [panel][byte of a filter][nibble][vector][output, in the order 0, 16, 1, 17, ...]
"""

import functools
import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung.binary.algorithms.popcount.cpu.lanes import Lanes
from faltung.binary.algorithms.popcount.cpu.params import GROUP, SUM_PITCH, SUMMANDS, Form
from faltung.runtime.cpu.simd import Accumulator, Pointer
from faltung.runtime.cpu.tracing import Int, current, loop, minimum

TABLES = bytes(
    (a ^ w).bit_count() + 16 * (b ^ w).bit_count()
    for b in range(16)
    for a in range(16)
    for w in range(16)
)
MOST_SIGNS = 2**16 - 1  # in a window, since counts are kept in 16 bits
_STRETCH = 30  # bytes of a window. Their counts fit in a byte, and their filters stay in L1.
_LOW_NIBBLES = 0x0F0F0F0F


def filters(form: Form, panel: int, words: Tensor) -> Tensor:
    """From a row of words for each output."""
    padding = (0, form.pitch - form.depth, 0, form.padded_outputs - form.outputs)
    packed_bytes = F.pad(words, padding).contiguous().view(torch.uint8)
    nibbles = torch.stack([packed_bytes & 15, packed_bytes >> 4], dim=2).flatten(1)
    by_place = nibbles.unflatten(0, (-1, panel // GROUP, 2, GROUP // 2))
    return by_place.permute(0, 4, 1, 3, 2).contiguous()


def pair_windows(form: Form, windows: Pointer) -> None:
    """Those of two pixels, in place."""
    for pixel in range(2) if form.pitch > form.depth else ():
        Lanes.of(0, form.pitch - form.depth).store(windows + (pixel * form.pitch + form.depth))

    def pair(first: Pointer, count: int) -> None:
        a, b = (Lanes.load(place, count) for place in (first, first + form.pitch))
        ((a & _LOW_NIBBLES) + (b & _LOW_NIBBLES) * 16).store(first)
        ((a >> 4 & _LOW_NIBBLES) + (b & ~_LOW_NIBBLES)).store(first + form.pitch)

    lanes = current().lanes
    whole = form.pitch - form.pitch % lanes
    for start in loop(0, whole, lanes):
        pair(windows + start, lanes)
    if whole < form.pitch:
        pair(windows + whole, form.pitch - whole)


def multiply(
    form: Form, tables: Int, windows: Pointer, pixels: Int, filters: Int, sums: Pointer
) -> None:
    """A block by a panel. Until the end, the place of each 32 sums holds their counts."""
    lanes, length = current().lanes, 4 * form.pitch
    outputs = range(0, form.registers.vectors * lanes, GROUP)
    for pixel in loop(0, pixels + pixels % 2):
        for output in outputs:
            Lanes.of(0, GROUP // 2).store(sums + (pixel * SUM_PITCH + output))
    for start in loop(0, length, _STRETCH):
        for pixel in loop(0, pixels, 2):
            stretch = (start, minimum(start + _STRETCH, length))
            counts = _count(form, tables, (windows + pixel * form.pitch).address, filters, *stretch)
            for output, both in zip(outputs, counts, strict=True):
                for row, each in enumerate(both):
                    _add(each, sums + ((pixel + row) * SUM_PITCH + output))
    signs = Lanes.of(math.prod(form.taps) * form.inputs, GROUP)
    for pixel in loop(0, pixels):
        for output in outputs:
            place = sums + (pixel * SUM_PITCH + output)
            (signs - Lanes.load(place, GROUP // 2).of_bits(16).widened() * 2).store(place)


def _count(
    form: Form, tables: Int, windows: Int, filters: Int, start: Int, end: Int
) -> list[tuple[Lanes, Lanes]]:
    """For each vector of outputs, the two pixels' counts, in bytes."""
    lanes, panel = current().lanes, form.registers.vectors * current().lanes
    zeros = Lanes.of(0, lanes).of_bits(8)
    totals = [(Accumulator(zeros), Accumulator(zeros)) for _ in range(panel // GROUP)]
    for first in loop(start, end, SUMMANDS):
        for nibble in range(2):
            places = [first + step for step in range(SUMMANDS)]
            indices = (windows + nibble * 4 * form.pitch + place for place in places)
            chosen = [Lanes.table_at(tables + 16 * Lanes.byte_at(index)) for index in indices]
            for vector, (plain, shifted) in enumerate(totals):
                rows = (filters + (2 * place + nibble) * panel + vector * GROUP for place in places)
                nibbles = (Lanes.load(Pointer.at(row, torch.int32), lanes) for row in rows)
                found = functools.reduce(operator.add, map(Lanes.looked_up, chosen, nibbles))
                plain.set_in_order(plain.value + found)
                shifted.set_in_order(shifted.value + (found.of_bits(16) >> 4).of_bits(8))
    return [_apart(plain.value, shifted.value) for plain, shifted in totals]


def _apart(plain: Lanes, shifted: Lanes) -> tuple[Lanes, Lanes]:
    """The sums of low and of high nibbles, modulo 256.

    Shifts move 16 bits at a time, so an even byte of `shifted` also has 16 times the low nibbles of
    the odd byte after it. Only the last four bits of their sum count, and `plain` has those.
    """
    high = shifted - (plain.of_bits(16) >> 4 & 0xF0).of_bits(8)
    return plain - high * 16, high


def _add(counts: Lanes, place: Pointer) -> None:
    """To 16 counts of 16 bits for the even bytes, and then as many for the odd ones."""
    lanes, pairs = current().lanes, counts.of_bits(16)
    for half, part in enumerate((pairs & 0xFF, pairs >> 8)):
        (Lanes.load(place + half * lanes, lanes).of_bits(16) + part).store(place + half * lanes)
