"""The way from a call to its kernels. A call like an earlier one finds that one's function.

Dynamo records the operator `faltung::norm`, which decomposes to those of operator.py. Export,
`torch.func` and subclasses of tensors get torch's own functions, which they know.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from faltung.fusion.activations import Activation
from faltung.norm import arguments, autograd, operator, select, stages, vendor
from faltung.norm.problem import Norm
from faltung.runtime import cache, modes, torch_compat
from faltung.runtime.routes import Routes

Run = Callable[..., Tensor]  # takes the tensors of `arguments.NAMES`
_routes = Routes()


def call(fields: tuple[Any, ...], activation: Any, *tensors: Any) -> Tensor:
    """`fields` are those of a `Norm` before its activation. Nothing need have been checked."""
    if is_dynamo_compiling():
        norm = checked(fields, activation, *tensors)
        if torch_compat.is_exporting() or cache.is_disabled() or not modes.are_ordinary(*tensors):
            return vendor.run(norm, *tensors)
        return operator.NORM(*tensors, *norm[:5], norm.activation.text)
    if isinstance(activation, nn.Module):  # It may change, so it cannot be a key.
        activation = Activation.of(activation)
    key = (fields, activation, *[tensor is None for tensor in tensors])
    given = tuple([tensor for tensor in tensors if tensor is not None])
    if given and (run := _routes.find(key, given)):
        return run(*tensors)
    norm = checked(fields, activation, *tensors)
    if modes.needs_dispatcher() or not modes.are_plain(*tensors):
        is_ours = modes.are_ordinary(*tensors) and select.has_kernels(*tensors)
        return (stages.fused if is_ours else vendor.run)(norm, *tensors)
    is_ours = select.has_kernels(*tensors)
    run = route(norm, *tensors) if is_ours else functools.partial(vendor.run, norm)
    _routes.add(key, given, run, is_ours)
    return run(*tensors)


def checked(fields: tuple[Any, ...], activation: Any, *tensors: Any) -> Norm:
    kind, groups, uses_input_stats, momentum, eps = fields
    norm = Norm(kind, groups, bool(uses_input_stats), momentum, eps, Activation.of(activation))
    arguments.check(norm, *tensors)
    return norm._replace(groups=int(groups), momentum=float(momentum), eps=float(eps))


def route(norm: Norm, *tensors: Any) -> Run:
    """The function for plain tensors like these."""
    input, *_, residual = tensors
    output = (input.shape, norm.dtype or input.dtype)
    if residual is not None and (residual.shape, residual.dtype) != output:
        return functools.partial(stages.fused, norm)
    forward = operator.build("forward", norm, (), *tensors)
    if modes.needs_gradient(*tensors):
        return functools.partial(autograd.apply, autograd.Node.of(norm, forward))
    return lambda *tensors: forward(*tensors)[0]


def _decompose(*given: Any) -> Tensor:
    tensors, (*fields, activation) = given[:6], given[6:]
    norm = Norm._make((*fields, Activation.parse(activation), None))
    return (stages.fused if select.has_kernels(*tensors) else vendor.run)(norm, *tensors)


operator.LIBRARY.impl("norm", _decompose, "CompositeImplicitAutograd")
