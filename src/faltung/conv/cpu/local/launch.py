"""The CPU's back end for `implicit_gemm`: tiles, tasks and the host side of kernel.py."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from faltung.conv import epilogue
from faltung.conv.cpu.local import kernel
from faltung.conv.cpu.local.job import Addresses, Axis, Form, Job, Tile
from faltung.conv.problem import Geometry, Pass, Problem, Run, local_order
from faltung.runtime import cpu
from faltung.runtime.cpu import CACHE_LINE_FLOATS
from faltung.runtime.layout import Operand
from faltung.runtime.sizes import ceil_div, even_patch
from faltung.runtime.threads import threads_for

_WINDOW_BYTES = 2**18  # of a chunk, so that they stay in L2
_LONGEST_SUM = 256  # samples in a chunk, which one float32 sum of the weight gradient takes
_TASKS = 64
_Launch = Callable[[Tensor, Tensor, Tensor], None]  # takes input, weight and output


def technique(problem: Problem) -> str:
    return f"{cpu.processor().name} along each window"


def choose_tile(pass_: Pass, samples: int) -> Tile:
    """The largest that leaves registers for its factors."""
    is_roomy = cpu.processor().registers >= 32
    if pass_ == Pass.FORWARD:  # windows by filters
        return Tile(1, 8) if samples < 3 else Tile(6 if is_roomy else 3, 4)
    if pass_ == Pass.INPUT_GRADIENT and samples < 3:  # rows by vectors
        return Tile(1, 8)
    return Tile(6, 4 if is_roomy else 2)


def prepare(problem: Problem) -> Run:
    first, second, result = problem.first, problem.second, problem.result
    new_result = result.allocator()
    if problem.pass_ == Pass.WEIGHT_GRADIENT:
        input, as_input = _input(first)
        launch = _prepare(problem, input, result, second)

        def weight_gradient(input: Tensor, output: Tensor, *_: Tensor | None) -> Tensor:
            launch(as_input(input), gradient := new_result(), output)
            return gradient

        return weight_gradient

    weight, as_weight = _weight(second, problem.geometry)
    if problem.pass_ == Pass.INPUT_GRADIENT:
        input, _ = _input(result)
        launch, new_input = _prepare(problem, input, weight, first), input.allocator()

        def input_gradient(output: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
            launch(gradient := new_input().zero_(), as_weight(weight), output)
            return gradient if input == result else new_result().copy_(gradient)

        return input_gradient

    input, as_input = _input(first)
    launch = _prepare(problem, input, weight, result)

    def forward(
        input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        launch(as_input(input), as_weight(weight), output := new_result())
        with torch.no_grad():
            if bias is not None:
                output += epilogue.per_channel(bias, problem.geometry.dims)
            return epilogue.finish(output, residual, problem.activation, inplace=True)

    return forward


def _input(given: Operand) -> tuple[Operand, Callable[[Tensor], Tensor]]:
    """The kernel needs a map's channels next to each other."""
    is_usable = given.strides[1] == 1 or given.shape[1] == 1
    return _copying(given, given if is_usable else given.dense(channels_last=True))


def _weight(given: Operand, geometry: Geometry) -> tuple[Operand, Callable[[Tensor], Tensor]]:
    """And it needs each filter in one stretch, in the order of a window."""
    ordered = given.in_order(local_order(geometry.dims))
    axes = list(zip(given.shape, given.strides, ordered.strides, strict=True))[geometry.dims + 1 :]
    is_usable = all(size == 1 or stride == wanted for size, stride, wanted in axes)
    return _copying(given, given if is_usable else ordered)


def _copying(given: Operand, wanted: Operand) -> tuple[Operand, Callable[[Tensor], Tensor]]:
    new_copy = wanted.allocator()
    return wanted, lambda tensor: tensor if wanted is given else new_copy().copy_(tensor)


def _prepare(problem: Problem, input: Operand, weight: Operand, output: Operand) -> _Launch:
    geometry, samples = problem.geometry, input.shape[0]
    depth, tile = math.prod(geometry.weight_shape[1:]), choose_tile(problem.pass_, samples)
    # An odd number of cache lines spreads the windows over the cache's sets.
    pitch = (
        2 * ceil_div(depth + cpu.processor().lanes, 2 * CACHE_LINE_FLOATS) + 1
    ) * CACHE_LINE_FLOATS
    form = Form(problem.pass_, geometry.border, geometry.inputs_per_group, depth, pitch, tile)
    most = min(max(_WINDOW_BYTES // (4 * pitch), tile.rows), _LONGEST_SUM)
    chunk, outputs = even_patch(samples, most, tile.rows), geometry.outputs_per_group
    columns = (
        *(input.shape[2:], output.shape[2:], geometry.filter_size),
        *(geometry.stride, geometry.dilation, geometry.before),
        *(input.strides[2:], weight.strides[: geometry.dims], output.strides[2:]),
    )
    axes = [Axis()] * (3 - geometry.dims) + [Axis(*row) for row in zip(*columns, strict=True)]
    stripe, turns = _stripes(problem)
    stripes = ceil_div(math.prod(output.shape[2:]), stripe * turns)
    is_summed = problem.pass_ == Pass.WEIGHT_GRADIENT
    scratch_per_thread = cpu.scratch_per_thread(chunk * (pitch + outputs))
    sizes = (samples, chunk, geometry.groups, outputs)
    strides = (input.strides[0], *output.strides[:2], weight.strides[geometry.dims])
    fixed = cpu.pack((*axes, *sizes, *strides, scratch_per_thread))
    run = cpu.load(kernel.local, Job, form)

    def launch(*tensors: Tensor) -> None:
        threads = threads_for(geometry.multiply_adds)
        # Each share of the samples reads the weights again, so there are as few as keep all busy.
        shares = 1 if is_summed else min(ceil_div(2 * threads, stripes), ceil_div(samples, chunk))
        scratch = torch.empty(threads * scratch_per_thread, dtype=torch.float32, device="cpu")
        addresses = Addresses(*(tensor.data_ptr() for tensor in (*tensors, scratch)))
        for turn in range(turns):
            run(cpu.pack((addresses, turn, turns, stripe, shares)) + fixed, threads)

    return launch


def _stripes(problem: Problem) -> tuple[int, int]:
    """The positions in a stripe, and the turns that stripes take.

    Neighbouring stripes add to the same inputs, so the even ones go first and then the odd ones.
    """
    geometry = problem.geometry
    length, *others = geometry.output_shape[2:]
    if problem.pass_ != Pass.INPUT_GRADIENT:
        return ceil_div(length * math.prod(others), _TASKS), 1
    apart = ceil_div(geometry.reach[0], geometry.stride[0]) - 1
    return max(apart, ceil_div(length, _TASKS)) * math.prod(others), 2
