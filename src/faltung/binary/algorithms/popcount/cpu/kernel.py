"""A binary layer. This is traced: see runtime/cpu/tracing.py.

A thread copies the windows of a block of pixels to its scratch, which is cheap at one bit a value.
It multiplies them with a run of the filters, and finishes the sums. A pool takes a turn at all that
for each of its places.
"""

import torch

from faltung.binary.algorithms.popcount.cpu import channels, epilogue, lookups, pairs, windows
from faltung.binary.algorithms.popcount.cpu.epilogue import Run
from faltung.binary.algorithms.popcount.cpu.params import SUM_PITCH, Form, Params, Product
from faltung.binary.algorithms.popcount.cpu.products import multiply
from faltung.runtime.cpu.simd import Pointer
from faltung.runtime.cpu.tracing import Int, current, loop, minimum, tasks, thread_number


def binary(params: Params, form: Form) -> None:
    scratch = params.addresses.scratch + thread_number() * params.scratch_per_thread * 4
    # From here on, the scratch is this thread's own.
    params = params._replace(addresses=params.addresses._replace(scratch=scratch))
    channels.fill(params, form, Pointer.at(scratch, epilogue.value_type(form)))
    blocks = (params.pixels + params.block - 1) // params.block
    # Neighbouring tasks share their filters, which then stay in the cache.
    for task in tasks((form.outputs + params.run - 1) // params.run * blocks):
        first, first_output = task % blocks * params.block, task // blocks * params.run
        run = Run(first_output, minimum(first_output + params.run, form.outputs))
        for turn in loop(0, params.pool * params.pool):
            _turn(params, form, first, run, turn)


def _turn(params: Params, form: Form, first: Int, run: Run, turn: Int) -> None:
    item = torch.float32 if form.product == Product.FLOATS else torch.int32
    scratch = params.addresses.scratch + form.table_items * 4
    sums = Pointer.at(scratch, item)
    largest = Pointer.at(scratch, epilogue.value_type(form)) + params.block * SUM_PITCH
    gathered = sums + 2 * params.block * SUM_PITCH
    end = minimum(first + params.block, params.pixels)
    place = (turn // params.pool, turn % params.pool)

    for pixel in windows.pixels(params, first, end, *place):
        windows.gather(params, form, pixel, gathered + (pixel.number - first) * form.pitch)
    by_lookups = form.product == Product.LOOKUPS
    if form.product != Product.FLOATS:  # Later, since a load would wait for stores that it spans.
        pair, step = (lookups.pair_windows, 2) if by_lookups else (pairs.pair_window, 1)
        for index in loop(0, end - first, step):
            pair(form, gathered + index * form.pitch)

    for output in loop(run.first, run.end, form.registers.vectors * current().lanes):
        offset = output * form.pitch * (1 + by_lookups)
        filters = Pointer.at(params.addresses.filters, item) + offset
        panel_sums = sums + (output - run.first)
        if by_lookups:
            tables = params.addresses.tables
            lookups.multiply(form, tables, gathered, end - first, filters.address, panel_sums)
        else:
            for tile in loop(0, end - first, form.registers.pixels):
                multiply(form, gathered + tile * form.pitch, filters, panel_sums + tile * SUM_PITCH)

    for pixel in windows.pixels(params, first, end, *place):
        line = (pixel.number - first) * SUM_PITCH - run.first
        if form.product != Product.FLOATS:
            epilogue.correct_for_padding(params, form, pixel, run, sums + line)
        if form.has_pool:
            epilogue.pool(params, form, pixel, run, sums + line, largest + line, turn)
        else:
            epilogue.finish(params, form, pixel, run, sums + line)
