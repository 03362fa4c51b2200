"""Binary layers on the CPU: register tiles, tasks and the host side of kernel.py."""

import array
import functools

import torch

from faltung.binary.algorithms.popcount import operands
from faltung.binary.algorithms.popcount.cpu import kernel, lookups, weights
from faltung.binary.algorithms.popcount.cpu.params import (
    GROUP,
    LONGEST_RUN,
    SUM_PITCH,
    Addresses,
    Form,
    Pair,
    Params,
    Product,
    Registers,
)
from faltung.binary.bits import WORD_BITS
from faltung.binary.problem import Channels, Problem
from faltung.runtime.cpu import compiler
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Call, Plan
from faltung.runtime.sizes import ceil_div, even_patch, round_up

_LARGEST_BLOCK = 96  # pixels. Half as many cost layers of 64 and 128 channels 2 to 3%.
_MOST_WINDOW_ITEMS = 2**16  # in a block, so that they stay in L2
_FEWEST_PIXELS = 8  # for lookups, whose filters take twice the bytes
_TASKS_PER_THREAD = 4
_LEAST_SHARED_WORK = 100_000  # items times outputs; less takes about as long as waking the threads


def choose_product(problem: Problem) -> Product:
    geometry = problem.geometry
    if problem.floats is not None:
        return Product.FLOATS
    signs = geometry.rows.taps * geometry.cols.taps * geometry.inputs
    is_large = geometry.pixels >= _FEWEST_PIXELS and geometry.outputs > GROUP
    if compiler.processor() == compiler.AVX2 and is_large and signs <= lookups.MOST_SIGNS:
        return Product.LOOKUPS
    if compiler.vector_popcount():
        return Product.WORDS
    return Product.ADDERS if compiler.processor() == compiler.AVX512 else Product.BYTES


def choose_registers(product: Product, pixels: int, outputs: int) -> Registers:
    """The largest tile that leaves registers for its factors, and that the layer fills."""
    processor = compiler.processor()
    if product == Product.ADDERS:  # whose sums take four registers each
        return Registers(3 if pixels > 2 else 1, 1)
    if product == Product.LOOKUPS:  # A vector of bytes has the outputs of four of words.
        return Registers(2, 8 if ceil_div(outputs, 2 * GROUP) % 2 else 16)
    is_wide = processor.registers >= 32 and outputs > 2 * processor.lanes
    most_pixels = 6 if product == Product.FLOATS else 4  # Bits take two factors from each side.
    return Registers(most_pixels if pixels > 2 else 1, 4 if is_wide else 2)


def plan(problem: Problem, cpu: Cpu) -> tuple[Plan, operands.Form, operands.Form]:
    geometry, form, steps = problem.geometry, _form(problem), Plan()
    rows, cols = geometry.rows, geometry.cols
    work = geometry.samples * rows.length * cols.length * form.depth * form.outputs
    threads = 1 if work < _LEAST_SHARED_WORK else cpu.threads
    block, run_length = _share_out(form, geometry.pixels, threads)
    scratch = compiler.scratch_per_thread(form.table_items + block * (2 * SUM_PITCH + form.pitch))
    buffers, strides = operands.buffers(steps, problem, torch.float32, True, problem.working_dtype)
    conversion = []
    if (result := buffers["values"]) and problem.dtype != problem.working_dtype:
        wide = result.layout._replace(dtype=problem.working_dtype)
        buffers["values"] = Buffer.new("values", wide)
        conversion.append(Call(problem.returned, (buffers["values"],), (result,)))
    outside = array.array("f", [geometry.pad_value if problem.floats else 0])
    addresses = Addresses(
        channels=Channels(*map(buffers.pop, Channels._fields)),
        blank=outside.tobytes() * cols.taps * form.items,
        tables=lookups.TABLES if form.product == Product.LOOKUPS else None,
        scratch=Buffer.flat("windows", threads * scratch, torch.int32, problem.device),
        **buffers,
    )
    pool = min(geometry.pool, max(rows.length, cols.length))  # A larger one would only repeat.
    axes = (rows, cols, Pair(*geometry.pooled_size), strides[0], Pair(*strides[1:]))
    sizes = (geometry.pixels, pool, geometry.pad_value + 1, block, run_length, scratch)
    program = compiler.Program(kernel.binary, Params, form, features=compiler.vector_popcount())
    steps += [program.launch(threads, Params(addresses, *axes, *sizes)), *conversion]

    panel = form.registers.vectors * cpu.processor.lanes
    filters = ((form.product, panel), functools.partial(weights.filters, form, panel))
    return steps, filters, (panel, functools.partial(weights.tap_sums, form))


def _form(problem: Problem) -> Form:
    geometry, product = problem.geometry, choose_product(problem)
    registers = choose_registers(product, geometry.pixels, geometry.outputs)
    return Form(
        product,
        registers,
        geometry.inputs,
        geometry.inputs if problem.floats else ceil_div(geometry.inputs, WORD_BITS),
        geometry.outputs,
        round_up(geometry.outputs, _unit(registers)),
        (geometry.rows.taps, geometry.cols.taps),
        (geometry.rows.dilation, geometry.cols.dilation),
        has_floats=problem.working_dtype.is_floating_point,
        dtypes=tuple(each and each.dtype for each in problem.channels),
        has_residual=problem.residual is not None,
        has_pool=geometry.pool > 1,
        gives_values=problem.gives_values,
    )


def _unit(registers: Registers) -> int:
    """The fewest outputs that are whole panels and whole words."""
    return max(registers.vectors * compiler.processor().lanes, GROUP)


def _share_out(form: Form, pixels: int, threads: int) -> tuple[int, int]:
    """The pixels in a block, and the outputs in a run."""
    pixels, tile = max(pixels, 1), form.registers.pixels
    most = min(_LARGEST_BLOCK, max(_MOST_WINDOW_ITEMS // form.depth, 1))
    block = round_up(even_patch(pixels, most, tile), tile)
    runs = ceil_div(_TASKS_PER_THREAD * threads, ceil_div(pixels, block))
    return block, min(round_up(ceil_div(form.outputs, runs), _unit(form.registers)), LONGEST_RUN)
