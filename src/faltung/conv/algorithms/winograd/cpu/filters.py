"""Transforming and summarising the filters. This is traced; params.py has the layout."""

from itertools import chain

from faltung.conv.algorithms.winograd.correlation import PATCH
from faltung.conv.algorithms.winograd.cpu import transforms
from faltung.conv.algorithms.winograd.cpu.checks import Limits, Summary, load_all, store_all
from faltung.conv.algorithms.winograd.cpu.params import (
    FIRST_TAP_SLAB,
    SLABS,
    SUMMARY_INPUTS,
    SUMMARY_SLAB,
    FiltersParams,
)
from faltung.conv.algorithms.winograd.error_model import LIKENESS, LONGEST_PERIOD, SIGNATURE
from faltung.runtime.cpu.simd import Accumulator, Mask, Pointer, Vector
from faltung.runtime.cpu.tracing import Int, Integer, current, loop, minimum, select, tasks

SUMMARY_SIZE = len(Summary._fields)


def winograd_filters(params: FiltersParams, vectors: int) -> None:
    """A panel that overhangs the outputs repeats the last of them."""
    filters, lanes = params.filters, current().lanes
    depth = params.planes.taps * filters.inputs
    width, stretches = vectors * lanes, _stretches(depth)
    for task in tasks((filters.outputs + width - 1) // width * stretches):
        panel, stretch = task // stretches, task % stretches
        slabs = Pointer.at(params.transformed) + panel * SLABS * params.pitch
        summaries = slabs + (SUMMARY_SLAB * params.pitch + stretch * SUMMARY_SIZE * width)
        for within in loop(0, width, lanes):
            store_all(Summary.empty(), summaries + within, width)
        first = stretch * SUMMARY_INPUTS
        for input in loop(first, minimum(first + SUMMARY_INPUTS, depth)):
            for within in loop(0, width, lanes):
                output = minimum(panel * width + within, filters.outputs - 1)
                taps = _gather_taps(params, output, input)
                place = slabs + (input * width + within)
                store_all(taps, place + FIRST_TAP_SLAB * params.pitch, params.pitch)
                rows = transforms.along_both(transforms.of_filter, [taps[c::3] for c in range(3)])
                store_all(chain.from_iterable(rows), place, params.pitch)

                signature = place + (SIGNATURE[0] * PATCH + SIGNATURE[1]) * params.pitch
                is_repeated = _repeats(signature, width, input - first)
                summary = load_all(Summary, summaries + within, width)
                store_all(summary.merged(Summary.of(taps, is_repeated)), summaries + within, width)


def _repeats(signature: Pointer, pitch: int, earlier: Int) -> Mask:
    own, found = abs(signature.load()), Mask.first(0)
    for back in range(1, LONGEST_PERIOD + 1):
        other = abs((signature + minimum(back, earlier) * -pitch).load())
        found |= abs(own - other) <= LIKENESS * own
    return found & Mask.first(select(earlier > 0, current().lanes, 0))


def limits_of(summaries: Pointer, inputs: Integer, planes: Integer, width: int) -> Limits:
    """Of a vector of whole filters."""
    whole = [Accumulator(field) for field in Summary.empty()]
    for stretch in loop(0, _stretches(planes * inputs)):
        partial = load_all(Summary, summaries + stretch * SUMMARY_SIZE * width, width)
        so_far = Summary(*(field.value for field in whole))
        for field, merged in zip(whole, partial.merged(so_far), strict=True):
            field.set(merged)
    return Limits.of(Summary(*(field.value for field in whole)), 9 * planes * inputs, planes)


def _stretches(inputs: Integer) -> Integer:
    return (inputs + SUMMARY_INPUTS - 1) // SUMMARY_INPUTS


def _gather_taps(params: FiltersParams, output: Int, input: Int) -> list[Vector]:
    filters = params.filters
    start = Pointer.at(params.weight)
    start += input % filters.inputs * filters.input_stride + output * filters.output_stride
    start += input // filters.inputs * params.planes.tap_stride
    offsets = [r * filters.row_stride + c * filters.col_stride for r in range(3) for c in range(3)]
    return [(start + o).gather(filters.output_stride, filters.outputs - output) for o in offsets]
