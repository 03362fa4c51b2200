"""The way from a call to its kernels: arguments → Request → Problem → select → Plan → execute.

A call like an earlier one finds the function that was built for that, and skips torch's
dispatcher, which would cost more than a small convolution takes. Whatever needs to see operators
(the compiler, dispatch modes, meta tensors) sees those of operator.py.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from operator import is_not
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from faltung import options
from faltung.conv import autograd, entry, operator, select, torch_format
from faltung.conv.algorithms import vendor
from faltung.conv.arguments import Arguments, check_recorded
from faltung.conv.problem import Mode, Pass, Request
from faltung.errors import ArgumentError
from faltung.fusion.activations import IDENTITY
from faltung.runtime import cache, flops, inductor, modes, torch_compat
from faltung.runtime.layout import Operand
from faltung.runtime.routes import Routes
from faltung.runtime.symbols import with_example_sizes

Run = Callable[..., Tensor]  # takes source, other, bias and residual
_routes = Routes()
# Guards of the input and the weight, for the modules' calls that torch runs. A module looks here
# itself: between the layers of a model, this code leaves the CPU's caches, and `call` takes 10 µs.
left_to_torch = cache.Cache[list[Callable[..., bool]]]()
_build = cache.cached(select.build)
_shows_local_layers = contextvars.ContextVar("shows_local_layers", default=False)


def call(fields: tuple[Any, ...], input: Any, other: Any, bias: Any, residual: Any) -> Tensor:
    """`fields` are a `Request`, or those of `Arguments`. Nothing need have been checked."""
    if not is_dynamo_compiling():
        given: tuple[Any, ...] = (input, other) if bias is None else (input, other, bias)
        given += () if residual is None else (residual,)
        if route := _routes.find((fields, bias is None), given):
            return route(input, other, bias, residual)
    tensors = (input, other, bias, residual)
    if isinstance(fields, Request):
        return _first_call(fields, fields, tensors, tensors)
    entry.check_types(arguments := Arguments(*fields), *tensors)
    if input.dim() == arguments.dims + 1:
        result = call(fields, *entry.with_batch_axis(arguments, *tensors))
        return result if arguments.pass_ == Pass.WGRAD else result.squeeze(0)
    if not is_dynamo_compiling() and not entry.is_frozen(arguments):
        return call(entry.frozen(arguments), *tensors)
    cast = entry.autocast(arguments.pass_, *tensors)
    return _first_call(arguments, arguments.request(*map(Operand.of, cast)), tensors, cast)


def _first_call(
    key: tuple[Any, ...], request: Request, tensors: tuple[Any, ...], cast: tuple[Any, ...]
) -> Tensor:
    """`cast` are the tensors as autocast leaves them."""
    if modes.is_distributed(*cast):
        return _run_sharded(request, *cast)
    if torch_compat.missing or modes.needs_dispatcher() or not modes.are_plain(*cast):
        return _run_as_operators(request, *cast)
    if any(t is not None and modes.is_freed(t) for t in cast):
        raise ArgumentError(
            "every tensor must have its data, but the storage of one has been freed"
        )
    options.check_result(request.geometry.result_shape(request.pass_))
    check_recorded(request, *map(Operand.of, cast))
    run, is_ours = _route(request, cast)
    # Torch's own convolution casts for itself, and keeps the weights that it has cast.
    if (is_ours or not request.like_torch) and any(map(is_not, tensors, cast)):
        run = functools.partial(_run_cast, run, cast[0].dtype)
    given = tuple(tensor for tensor in tensors if tensor is not None)
    _routes.add((key, tensors[2] is None), given, run, is_ours)
    is_plain = request.pass_ == Pass.FPROP and vendor.aten.pads_itself(request.geometry)
    if request.like_torch and is_plain and not is_ours:
        alike = (key, tensors[2] is None, tensors[0].numel(), is_grad_enabled(), cache.switches())
        left_to_torch.keep(alike, [torch_compat.guard(*given[:2]), *left_to_torch.get(alike, [])])
    return run(*tensors)


def _run_cast(run: Run, dtype: torch.dtype, *tensors: Any) -> Tensor:
    return run(*[tensor if tensor is None else tensor.to(dtype) for tensor in tensors])


def _route(request: Request, tensors: tuple[Any, ...]) -> tuple[Run, bool]:
    """The function for calls like this, and whether it launches kernels of ours."""
    request = torch_format.decided(request, *tensors[:2])
    problem = request.problem(*map(Operand.at, tensors))
    if request.algorithm == "torch" or (request.algorithm == "auto" and cache.is_disabled()):
        return vendor.in_torch(request), False
    is_training = modes.needs_gradient(*tensors)
    if is_training and request.activation.needs_input:
        return functools.partial(_run_unfused, request), False
    if is_training and not select.is_worth_differentiating(
        problem, request.algorithm, may_time=True
    ):
        return vendor.in_torch(request, problem), False
    name = select.select(problem, request.algorithm, may_time=True).algorithm
    # An activation may make integers floats, which torch's operators see to.
    fuses = request.activation != IDENTITY and problem.dtype.is_floating_point
    is_planned = name != "torch" or fuses
    forward = _build(name, problem) if is_planned else vendor.in_torch(request, problem)
    if not is_training:
        return forward, is_planned
    node = autograd.Node.of(request, problem, forward, call)
    return functools.partial(autograd.apply, node), True


def _run_as_operators(request: Request, *tensors: Any) -> Tensor:
    is_named = request.algorithm not in ("auto", "torch")
    if is_named and modes.is_transformed():
        raise ArgumentError(
            f"algorithm={request.algorithm!r} cannot run under torch.func, forward-mode "
            "differentiation or torch.jit.trace; algorithm='auto' would run"
        )
    # Quantizers and other readers of an exported model know only torch's operators.
    is_foreign = torch_compat.is_exporting() or modes.is_transformed() or bool(torch_compat.missing)
    is_foreign = is_foreign or not modes.are_ordinary(*tensors)
    if is_foreign and not is_dynamo_compiling() and request.geometry.is_local:
        is_foreign = not _shows_local_layers.get()
    if is_named or not (is_foreign or request.algorithm == "torch" or cache.is_disabled()):
        return torch.ops.faltung.convolution(*tensors, *operator.flatten(request))
    return vendor.in_torch(request)(*tensors)


def _decompose(*arguments: Any) -> Tensor:
    """`faltung::convolution`. Its tensors may be real, or those of a trace."""
    return _run_decomposed(operator.unflatten(*arguments[4:]), *arguments[:4])


def _run_decomposed(request: Request, *tensors: Any) -> Tensor:
    if modes.are_plain(*tensors) and not (modes.needs_dispatcher() or torch_compat.missing):
        return call(request, *tensors)
    request = torch_format.decided(request, *tensors[:2])
    problem = request.problem(*map(Operand.of, tensors))
    example = with_example_sizes(problem)
    if modes.is_recorded():  # Symbols must have no guards that the example alone suggests.
        example = example._replace(mode=Mode.COMPILED)
    if not modes.needs_gradient(*tensors):
        if select.select(example, request.algorithm).algorithm == "torch":
            return vendor.in_torch(request)(*tensors)
        return operator.run_kernel(request, *tensors)
    if request.activation.needs_input:
        return _run_unfused(request, *tensors, run=_run_decomposed)
    # On a GPU, torch's own derivative of wgrad takes no symbolic sizes.
    is_wgrad = request.pass_ == Pass.WGRAD
    if not (is_wgrad or select.is_worth_differentiating(example, request.algorithm)):
        return vendor.in_torch(request)(*tensors)
    forward = functools.partial(_run_decomposed, request)
    return autograd.apply(autograd.Node.of(request, problem, forward, _run_decomposed), *tensors)


def _kernel(
    source: Tensor, other: Tensor, bias: Any, residual: Any, text: str, symbols: list[int]
) -> Tensor:
    """`faltung::convolution_kernel`, on real tensors."""
    given: tuple[Tensor, ...] = (source, other) if bias is None else (source, other, bias)
    given += () if residual is None else (residual,)
    key = (text, bias is None, *symbols)
    if (run := _routes.find(key, given)) is None:
        request, tensors = operator.parse(text, symbols), (source, other, bias, residual)
        if modes.needs_gradient(*tensors):  # The graph was traced without gradients.
            return call(request, *tensors)
        check_recorded(request, *(operands := list(map(Operand.at, tensors))))
        problem = request.problem(*operands)
        name = select.select(problem, request.algorithm, may_time=True).algorithm
        run = kernels = _build(name, problem)
        if name == "torch":  # Compiled code relies on the strides that the fake operator promised.
            run = lambda *tensors: problem.result.holding(kernels(*tensors))  # noqa: E731
        _routes.add(key, given, run, is_ours=True)
    return run(source, other, bias, residual)


def _fake(source: Tensor, other: Tensor, bias: Any, residual: Any, *options: Any) -> Tensor:
    request = operator.parse(*options)
    return request.problem(Operand.of(source), Operand.of(other), None, None).result.empty()


operator.LIBRARY.impl("convolution", _decompose, "CompositeImplicitAutograd")
# Compiled code calls it, and each argument costs time. So all that is constant is one string.
inductor.define(
    "convolution_kernel(Tensor source, Tensor other, Tensor? bias, Tensor? residual, "
    "str request, SymInt[] symbols) -> Tensor",
    _kernel,
    _fake,
)
flops.register(
    torch.ops.faltung.convolution_kernel,
    lambda *call: operator.parse(*call[4:]).geometry.multiply_adds,
)


def in_torch_operators(*arguments: Any) -> Tensor | None:
    """`faltung::convolution`, or None if that names an algorithm or torch has no layer like it."""
    request = operator.unflatten(*arguments[4:])
    if request.algorithm != "auto" or request.geometry.is_local or request.pass_ == Pass.WGRAD:
        return None
    return vendor.in_torch(request)(*arguments[:4])


def _run_unfused(request: Request, *tensors: Any, run: Run = call) -> Tensor:
    return request.activation.apply(run(request._replace(activation=IDENTITY), *tensors))


@torch_compat.never_compiled
def _run_sharded(request: Request, *tensors: Any) -> Tensor:
    from faltung.conv import sharded  # Importing DTensor takes a second.

    return sharded.run(call, request, *tensors)


@contextlib.contextmanager
def showing_local_layers() -> Iterator[None]:
    """Within this block `torch.export` records them as our operator, not as torch's slow ones."""
    token = _shows_local_layers.set(True)
    try:
        yield
    finally:
        _shows_local_layers.reset(token)
