"""Kernels for `aten::convolution` and its backward operator, which `faltung.enable` installs.

They sit below autograd, autocast and tensor subclasses, so every caller reaches them with plain
tensors of one type. Each pass is chosen for by itself. What we do not run, or do not accept, goes
to torch's kernel, which also raises torch's own errors.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from faltung.conv import autograd, select, torch_format
from faltung.conv.algorithms.vendor import phases
from faltung.conv.arguments import Arguments
from faltung.conv.problem import Pass, Problem, Request
from faltung.errors import ArgumentError
from faltung.runtime import cache, interception, modes, torch_compat
from faltung.runtime.cache import switches
from faltung.runtime.interception import thread
from faltung.runtime.layout import Operand
from faltung.runtime.routes import Routes
from faltung.runtime.torch_compat import (
    all_is_deterministic,
    convolution_with_flags,
    cudnn_is_deterministic,
    without_torch_functions,
)

Kernel = Callable[..., Any]  # takes the dispatch keys, and then the operator's arguments
Route = Callable[..., Any]  # takes the tensors; backward, torch's kernel and then the same as that
_MOST_ALIKE = 64  # guards under one key
_left_to_torch = cache.Cache[list[tuple[Any, Callable[..., bool], Any]]]()
_routes = Routes()  # They outlast the kernels, which each `with faltung.enable()` installs anew.
_build = cache.cached(select.build)


def request_of(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Request | None:
    """For the arguments of `aten::convolution`. None if faltung would refuse them."""
    *steps, is_transposed, output_padding, groups = options
    dims, pass_ = input.dim() - 2, Pass.DGRAD if is_transposed else Pass.FPROP
    if dims not in (1, 2, 3) or min((*steps[1], *output_padding), default=0) < 0:
        return None
    *steps, extra = (each[0] if len(each) == 1 else each for each in (*steps, output_padding))
    stride, padding, dilation = steps
    arguments = Arguments(pass_, dims, stride, padding, dilation, groups, "auto")
    arguments = arguments._replace(output_padding=extra, like_torch=True)
    try:
        request = arguments.request(Operand.of(input), Operand.of(weight), Operand.of(bias), None)
    except ArgumentError:
        return None
    return torch_format.decided(request, input, weight)


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """A model that waits for the host is slower by every microsecond here."""
    if is_passed := thread.passes_next:
        thread.passes_next = False
    with without_torch_functions():
        is_deterministic = cudnn_is_deterministic() or all_is_deterministic()
        alike = input.numel(), bias is None, is_deterministic, switches()
        for known, matches, with_flags in _left_to_torch.get(alike, ()):
            if known == options and matches(input, weight):
                return convolution_with_flags(input, weight, bias, *with_flags)
        with_flags = (*options, *torch_compat.convolution_flags())
        if interception.is_on and not is_passed:
            arguments, key = (input, weight, bias, *options), _key(*options)
            tensors = (input, weight) if bias is None else (input, weight, bias)
            route = _routes.find(key, tensors) or _add_route(key, tensors, _forward, arguments)
            if route is not operator.call:
                return route(input, weight, bias, None)
            if input is not weight and _have_data(*tensors):
                passed = options, torch_compat.guard(input, weight), with_flags
                _left_to_torch.keep(alike, [passed, *_left_to_torch.get(alike, [])[:_MOST_ALIKE]])
        return convolution_with_flags(input, weight, bias, *with_flags)


def convolution_backward(torchs: Kernel) -> Kernel:
    def kernel(keys: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        if thread.passes_next_gradient or not interception.is_on:
            thread.passes_next_gradient = False
            return torchs(keys, *arguments)
        tensors, key = arguments[:3], (_key(*arguments[4:-1]), *arguments[-1])
        route = _routes.find(key, tensors) or _add_route(key, tensors, _backward, arguments)
        return route(torchs, keys, *arguments)

    return kernel


def _add_route(
    key: Any, tensors: tuple[Tensor, ...], make: Callable[..., Route | None], arguments: Any
) -> Route:
    with without_torch_functions():
        ours = make(*arguments)
        _routes.add(key, tensors, ours or operator.call, is_ours=ours is not None)
    return ours or operator.call


def _key(
    stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Any:
    return tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups


def _ours(problem: Problem) -> Callable[..., Tensor] | None:
    name = select.select(problem, may_time=True).algorithm
    return _build(name, problem) if name != "torch" or phases.pays(problem) else None


def _have_data(*tensors: Tensor | None) -> bool:
    return not any(t is not None and modes.is_freed(t) for t in tensors)


def _forward(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Route | None:
    request = request_of(input, weight, bias, *options)
    if request is None or not _have_data(input, weight, bias):
        return None
    return _ours(request.problem(Operand.at(input), Operand.at(weight), Operand.at(bias), None))


def _backward(gradient: Tensor, input: Tensor, weight: Tensor, *options: Any) -> Route | None:
    *_, wanted = options
    request = request_of(input, weight, None, *options[1:-1])
    if request is None or not _have_data(gradient, input, weight):
        return None
    problem = request.problem(Operand.at(input), Operand.at(weight), None, None)
    layout = problem.result
    if (gradient.shape, gradient.dtype, gradient.device) != (layout.shape, *layout[2:4]):
        return None
    is_dense = gradient.stride() == layout.strides
    operands = (problem.source, problem.weight, Operand.at(gradient) if is_dense else layout)
    passes = {
        index: (ours, source, other)
        for index, (rule, source, other) in enumerate(autograd.rules(request, problem))
        if wanted[index]
        and (ours := _ours(rule.problem(operands[source], operands[other], None, None)))
    }
    rest = [is_wanted and index not in passes for index, is_wanted in enumerate(wanted)]
    return functools.partial(_run_backward, layout, passes, rest) if passes else None


def _run_backward(
    layout: Operand,
    passes: dict[int, tuple[Callable[..., Tensor], int, int]],
    rest: list[bool],
    torchs: Kernel,
    keys: Any,
    gradient: Tensor,
    *arguments: Any,
) -> tuple[Tensor | None, ...]:
    """`passes` are ours, and `rest` says which of the three gradients are left to torch."""
    with without_torch_functions(), torch_compat.without_autocast():
        tensors = (*arguments[:2], gradient := layout.holding(gradient))
        if any(rest[:2]):
            found = list(torchs(keys, gradient, *arguments[:-1], rest))
        else:
            found = [None, None, gradient.sum((0, *range(2, gradient.dim()))) if rest[2] else None]
        for index, (run, source, other) in passes.items():
            found[index] = run(tensors[source], tensors[other], None, None)
    return tuple(found)
