"""The two torch operators by which torch's compiler, export and dispatch modes see our calls.

`faltung::convolution` is a whole call. dispatch.py defines it in terms of other operators, so that
a trace of it holds torch's own convolution wherever that is chosen. Where one of our algorithms
is, the trace holds `faltung::convolution_kernel`, which is one pass.
"""

import ast
from typing import Any

import torch
from torch import Tensor

from faltung.conv.problem import Geometry, Pass, Request
from faltung.fusion.activations import Activation
from faltung.runtime.borders import Border

LIBRARY = torch.library.Library("faltung", "FRAGMENT")
# Stored graphs hold calls of it, with these names. So a new argument goes last and has a default.
LIBRARY.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, Tensor? residual, "
    "SymInt[] input_shape, SymInt[] weight_shape, SymInt[] stride, SymInt[] dilation, "
    "SymInt[] before, SymInt[] after, SymInt groups, int border, bool is_local, str which_pass, "
    "str algorithm, str activation, bool like_torch=False) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


def flatten(request: Request) -> tuple[Any, ...]:
    """The arguments of `faltung::convolution` after its four tensors."""
    *numbers, border, is_local = request.geometry
    names = (request.pass_.value, request.algorithm, request.activation.text)
    return *numbers, border.value, is_local, *names, request.like_torch


def unflatten(*options: Any) -> Request:
    count = len(Geometry._fields)
    *sizes, groups, border, is_local = options[:count]
    pass_, algorithm, activation, *others = options[count:]
    geometry = Geometry._make((*map(tuple, sizes), groups, Border(border), is_local))
    return Request(Pass(pass_), geometry, algorithm, Activation.parse(activation), *others)


def to_text(value: tuple[Any, ...]) -> tuple[str, list[torch.SymInt]]:
    """Nested tuples of constants as one string, and the symbolic sizes that are left out of it."""
    symbols: list[torch.SymInt] = []

    def constant(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            symbols.append(value)
            return ...
        return tuple(map(constant, value)) if isinstance(value, tuple) else value

    return repr(constant(value)).replace("Ellipsis", "..."), symbols


def from_text(text: str, symbols: list[Any]) -> Any:
    remaining = iter(symbols)

    def filled(value: Any) -> Any:
        if value is ...:
            return next(remaining)
        return tuple(map(filled, value)) if isinstance(value, tuple) else value

    return filled(ast.literal_eval(text))


def run_kernel(request: Request, *tensors: Tensor | None) -> Tensor:
    text, symbols = to_text((*flatten(request), request.channels_last))
    return torch.ops.faltung.convolution_kernel.default(*tensors, text, symbols)


def parse(text: str, symbols: list[Any]) -> Request:
    return unflatten(*from_text(text, symbols))
