"""A binary layer. This is traced: see runtime/tracing.py.

A thread copies the windows of a block of pixels to its scratch, which is cheap at one bit a value.
It multiplies them with a run of the filters, and finishes the sums. A pool takes a turn at all that
for each of its places.
"""

import torch

from faltung.binary.cpu import channels, epilogue, pairs, windows
from faltung.binary.cpu.epilogue import Run
from faltung.binary.cpu.job import SUM_PITCH, Form, Job, Product
from faltung.binary.cpu.products import multiply
from faltung.runtime.simd import Pointer
from faltung.runtime.tracing import Int, current, loop, minimum, take_thread_number, tasks


def binary(job: Job, form: Form) -> None:
    scratch = job.addresses.scratch + take_thread_number() * job.scratch_per_thread * 4
    # From here on, the job is this thread's own.
    job = job._replace(addresses=job.addresses._replace(scratch=scratch))  # type: ignore[arg-type]
    channels.fill(job, form, Pointer.at(scratch, epilogue.value_type(form)))
    blocks = (job.pixels + job.block - 1) // job.block
    # Neighbouring tasks share their filters, which then stay in the cache.
    for task in tasks((form.outputs + job.run - 1) // job.run * blocks):
        first, first_output = task % blocks * job.block, task // blocks * job.run
        run = Run(first_output, minimum(first_output + job.run, form.outputs))
        for turn in loop(0, job.pool * job.pool):
            _turn(job, form, first, run, turn)


def _turn(job: Job, form: Form, first: Int, run: Run, turn: Int) -> None:
    item = torch.float32 if form.product == Product.FLOATS else torch.int32
    scratch = job.addresses.scratch + form.table_items * 4
    sums = Pointer.at(scratch, item)
    largest = Pointer.at(scratch, epilogue.value_type(form)) + job.block * SUM_PITCH
    gathered = sums + 2 * job.block * SUM_PITCH
    end = minimum(first + job.block, job.pixels)
    place = (turn // job.pool, turn % job.pool)

    for pixel in windows.pixels(job, first, end, *place):
        windows.gather(job, form, pixel, gathered + (pixel.number - first) * form.pitch)
    if form.product != Product.FLOATS:  # Later, since a load would wait for stores that it spans.
        for index in loop(0, end - first):
            pairs.pair_window(form, gathered + index * form.pitch)

    for output in loop(run.first, run.end, form.registers.vectors * current().lanes):
        filters = Pointer.at(job.addresses.filters, item) + output * form.pitch
        for tile in loop(0, end - first, form.registers.pixels):
            tile_sums = sums + (tile * SUM_PITCH + output - run.first)
            multiply(form, gathered + tile * form.pitch, filters, tile_sums)

    for pixel in windows.pixels(job, first, end, *place):
        line = (pixel.number - first) * SUM_PITCH - run.first
        if form.product != Product.FLOATS:
            epilogue.correct_for_padding(job, form, pixel, run, sums + line)
        if form.has_pool:
            epilogue.pool(job, form, pixel, run, sums + line, largest + line, turn)
        else:
            epilogue.finish(job, form, pixel, run, sums + line)
