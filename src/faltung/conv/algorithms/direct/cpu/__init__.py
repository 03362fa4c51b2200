"""Direct convolution on a CPU: what it fuses, its tasks, and the host side of kernels.py."""

import functools
import itertools
import math
from collections.abc import Collection

import torch

from faltung.conv.algorithms.direct.correlation import (
    Correlation,
    Span,
    correlations,
    is_evenly_spaced,
    pixel_stride,
)
from faltung.conv.algorithms.direct.cpu import kernels
from faltung.conv.algorithms.direct.cpu.params import (
    TERMS,
    Channels,
    FeatureMap,
    FiltersParams,
    Form,
    Params,
    Sharing,
    Terms,
    Weight,
)
from faltung.conv.cost import Cost
from faltung.conv.problem import Mode, Pass, Problem
from faltung.conv.verdict import Verdict
from faltung.fusion import elementwise, stages
from faltung.fusion.stages import Prologue
from faltung.runtime.cpu import compiler, products
from faltung.runtime.cpu.compiler import CACHE_LINE_FLOATS, Program
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Derive, Plan
from faltung.runtime.sizes import ceil_div, even_patch, round_up

# In floats. A block's windows, and its sums where they outlive a panel, each stay in L2.
_MOST_WINDOWS, _MOST_SUMS, _SLAB = 96 * 1024, 64 * 1024, 1024
_MOST_TERMS = 2**17  # A longer sum in float32 would err by more than 1e-5 on data of one sign.
# Pixels in a block. With a small one the sums stay in L1. A large one reads the filters less often,
# which counts once those are too many for L2.
_SMALL_BLOCK, _LARGE_BLOCK, _CACHED_FILTERS = 48, 240, 96 * 1024
# In the time of one pixel's products with one panel:
_GATHERING_COST = 0.1  # of its window
_FETCH_COST = 6  # of a panel's filters from beyond L2
_IMBALANCE = 0.3  # of a task, by which the last thread ends later than planned


def supports(problem: Problem, cpu: Cpu) -> Verdict:
    geometry = problem.geometry
    if problem.pass_ == Pass.WGRAD:
        return Verdict("computes no weight gradient on a CPU")
    if geometry.groups > 1 and geometry.is_depthwise:
        return Verdict("needs several input and output channels in a group")
    channels = problem.source_shape[1] // geometry.groups
    if channels * math.prod(geometry.filter_size) > _MOST_TERMS or 0 in geometry.weight_shape:
        return Verdict(f"takes 1 to {_MOST_TERMS:,} values in a filter")
    if 0 in geometry.input_shape[2:]:
        return Verdict("needs a feature map that is not empty")
    return Verdict()


def fuses(problem: Problem, cpu: Cpu) -> Collection[str]:
    given, shape = stages.operands(problem.prologue), problem.source_shape
    types = {operand.dtype for operand in (problem.source, *given.values())}
    beside = given.pop("beside", None)
    takes = types == {torch.float32} and (beside is None or problem.geometry.groups == 1)
    takes &= all(name in TERMS and math.prod(t.shape[2:]) == 1 for name, t in given.items())
    takes &= all(len(term.shape) == len(shape) for term in given.values())
    return ("bias", "residual", "activation", *["prologue"] * takes)


def cost(problem: Problem, cpu: Cpu) -> Cost:
    amounts, lanes = dict[str, float](launches=0), cpu.processor.lanes
    for correlation in correlations(problem):
        channels, sharing = _channels(correlation, cpu), _share_out(correlation, cpu)
        pixels, taps = correlation.pixels * channels.groups, math.prod(_taps(correlation))
        vectors, depth = ceil_div(channels.outputs, lanes), taps * channels.inputs
        weights = channels.groups * vectors * lanes * depth
        gathered = pixels * sharing.runs * bool(sharing.slab)
        is_narrow = 2 * channels.panels > vectors
        own = {"launches": 1, "outputs": pixels * vectors, "weights": weights}
        own |= {"narrow products" if is_narrow else "products": pixels * vectors * depth}
        own |= {"lines": gathered * taps // correlation.cols.taps, "windows": gathered * depth}
        own["tasks"] = _tasks(correlation, sharing.block, 1) * channels.panels
        own["partial vectors"] = pixels * (channels.outputs % lanes > 0)
        own["packed weights"] = weights * (problem.mode != Mode.FROZEN)
        amounts |= {name: amounts.get(name, 0) + amount for name, amount in own.items()}
    amounts["windows"] *= 1 + len(stages.operands(problem.prologue)) / 2
    amounts |= {"input bytes": problem.source.bytes, "output bytes": problem.result.bytes}
    copied = (each for each in (problem.source, problem.result) if not _is_addressable(each))
    amounts["copied bytes"] = sum(each.bytes for each in copied)
    return Cost.of("direct", problem, cpu, amounts)


def technique(problem: Problem, cpu: Cpu) -> str:
    return f"{cpu.processor.name} across output channels"


def plan(problem: Problem, cpu: Cpu) -> Plan:
    steps, (source, weight, result), (bias, residual) = Plan(), problem.buffers, problem.addends

    def readable(given: Buffer | None, shape: Shape | None = None) -> Buffer | None:
        if given is None:
            return None
        given = given.view(given.layout.broadcast(shape or given.layout.shape))
        if _is_addressable(given.layout):
            return given
        copy = Buffer.new(f"copy of {given.name}", given.layout.dense(True))
        steps.append(elementwise.launch(given, copy, cpu))
        return copy

    prologue = stages.operands(problem.prologue)
    per_channel = (*problem.source_shape[:2], *[1] * problem.geometry.dims)
    given = {
        name: readable(Buffer(f"prologue_{name}", each), per_channel if name in TERMS else None)
        for name, each in prologue.items()
    }
    if bias:
        bias = readable(bias.view(bias.layout.broadcast((1, *bias.layout.shape))))
    is_written = _is_addressable(result.layout)
    target = result if is_written else Buffer.new("target", result.layout.dense(True))
    buffers = (readable(source), given.get("beside"), target, readable(residual))
    tensors = [_feature_map(each) for each in buffers]
    terms = Terms._make(_feature_map(given.get(name)) for name in TERMS)
    activations = (problem.prologue.activation, residual is not None, problem.epilogue.activation)
    for phase, correlation in enumerate(correlations(problem)):
        channels, sharing = _channels(correlation, cpu), _share_out(correlation, cpu)
        threads = min(_threads(correlation, cpu), _tasks(correlation, sharing.block, sharing.runs))
        packing, filters = _pack_filters(correlation, channels, weight, cpu)
        taps = [line[2:3] + line[5:] for line in correlation.lines]
        steps.append(Derive(("direct", phase, channels, *taps), packing, filters))
        size = threads * sharing.scratch_per_thread
        scratch = Buffer.flat("windows and sums", size, torch.float32, problem.device)
        addresses = (bias, filters, scratch, products.MULTIPLY)
        sizes = (*correlation.lines, channels, problem.source.shape[1], correlation.pixels, sharing)
        params = Params._make((*tensors, terms, *addresses, *sizes))
        form = Form(correlation.border, tuple(prologue), *activations)
        steps.append(Program(kernels.direct_fprop, Params, form).launch(threads, params))
    return Plan(steps if is_written else [*steps, elementwise.launch(target, result, cpu)])


def _is_addressable(operand: Operand) -> bool:
    return is_evenly_spaced(operand) and 1 in (operand.strides[1], operand.shape[1])


def _feature_map(buffer: Buffer | None) -> FeatureMap:
    if buffer is None:
        return FeatureMap()
    return FeatureMap(buffer, buffer.layout.strides[0], _pitch(buffer.layout))


def _pitch(tensor: Operand) -> int:
    """Between pixels. Lone ones count as neighbours of those in the next sample."""
    return pixel_stride(tensor) if math.prod(tensor.shape[2:]) > 1 else tensor.strides[0]


def _taps(correlation: Correlation) -> list[int]:
    return [line.taps for line in correlation.lines]


def _channels(correlation: Correlation, cpu: Cpu) -> Channels:
    vectors = ceil_div(correlation.outputs, cpu.processor.lanes)
    # A panel of one vector would wait for its loads, so that vector joins another panel.
    panels = min(ceil_div(vectors, products.panel_vectors(cpu.processor)), max(vectors // 2, 1))
    groups = correlation.problem.geometry.groups
    return Channels(groups, correlation.inputs, correlation.outputs, panels)


def _pack_filters(
    correlation: Correlation, channels: Channels, weight: Buffer, cpu: Cpu
) -> tuple[Plan, Buffer]:
    padded = channels.groups * round_up(channels.outputs, cpu.processor.lanes)
    size = padded * channels.inputs * math.prod(_taps(correlation))
    filters = Buffer.flat("packed filters", size, torch.float32, weight.layout.device)
    given, (rows, *_), (stride, *_) = correlation.weight, *weight.layout[:2]
    strides = (rows // channels.groups * stride, given["output_stride"], given["input_stride"])
    unpacked = Weight._make((given["data"], *strides))
    params = FiltersParams(unpacked, filters, *correlation.lines, channels)
    threads = min(cpu.threads_for(size * cpu.processor.lanes), channels.groups * channels.panels)
    program = Program(kernels.direct_filters, FiltersParams, None)
    return Plan([program.launch(threads, params)]), filters


def _threads(correlation: Correlation, cpu: Cpu) -> int:
    """Filters that few pixels use take as long as their bytes."""
    weights = math.prod(correlation.problem.geometry.weight_shape)
    return cpu.threads_for((correlation.pixels + _FETCH_COST) * weights)


def _tasks(correlation: Correlation, block: int, runs: int) -> int:
    return ceil_div(correlation.pixels, block) * correlation.problem.geometry.groups * runs


def _is_read_in_place(correlation: Correlation) -> bool:
    """Whether row n of the product is pixel n of the source, counted across samples."""
    problem, pixels = correlation.problem, correlation.pixels // correlation.samples
    source = problem.source if _is_addressable(problem.source) else problem.source.dense(True)
    is_even = correlation.samples == 1 or source.strides[0] == pixels * _pitch(source)
    is_whole = all(
        (line.taps, line.stride, line.source) == (1, 1, Span(line.length, line.source.stride))
        for line in correlation.lines
    )
    return is_whole and is_even and problem.prologue == Prologue()


@functools.lru_cache(1024)
def _share_out(correlation: Correlation, cpu: Cpu) -> Sharing:
    """The blocks and runs with which the busiest thread finishes first."""
    channels, (planes, rows, cols) = _channels(correlation, cpu), _taps(correlation)
    lines, length, threads = planes * rows, cols * channels.inputs, _threads(correlation, cpu)
    slab = 0 if _is_read_in_place(correlation) else even_patch(lines, max(_SLAB // length, 1))
    pitch = compiler.odd_lines(slab * length + cpu.processor.lanes) if slab else 0
    width = max(products.tile_rows(cpu.processor)) * cpu.processor.lanes
    are_cached = lines * length * channels.outputs <= _CACHED_FILTERS
    most = _SMALL_BLOCK if are_cached else _LARGE_BLOCK
    most = min(most, _MOST_WINDOWS // (pitch or length) or 1)
    keeps_sums = 0 < slab < lines

    def time(choice: tuple[int, int]) -> float:
        block, runs = choice
        panels = ceil_div(channels.panels, runs)
        task = block * _GATHERING_COST + panels * (block + (1 if are_cached else _FETCH_COST))
        is_roomy = not keeps_sums or panels * block * width <= _MOST_SUMS or panels == 1
        turns = ceil_div(_tasks(correlation, block, runs), threads) + _IMBALANCE * (threads > 1)
        return turns * task if is_roomy else math.inf

    multiple = products.ROWS_MULTIPLE if most >= products.ROWS_MULTIPLE else 1
    limits = range(multiple, most + 1, multiple) if multiple > 1 else [most]
    blocks = {even_patch(correlation.pixels, limit, multiple) for limit in limits}
    counts = {ceil_div(channels.panels, n) for n in range(1, channels.panels + 1)}
    block, runs = min(itertools.product(sorted(blocks), sorted(counts)), key=time)
    sums = round_up(block * width, CACHE_LINE_FLOATS)
    size = sums * (ceil_div(channels.panels, runs) if keeps_sums else 1) + block * pitch
    return Sharing(block, runs, slab, pitch, sums * keeps_sums, compiler.scratch_per_thread(size))
