"""Watching one run of a model for its convolutions, and for who gets to run each."""

import collections
import contextlib
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from faltung.conv import (
    Explanation,
    Request,
    Route,
    aten_kernels,
    explain_request,
    torch_format,
    unflatten,
)
from faltung.profiling.protection import Protection
from faltung.profiling.rehearsal import Rehearsal
from faltung.runtime import interception, modes, torch_compat
from faltung.runtime.layout import Operand


class Convolution(NamedTuple):
    layer: str  # the path of the innermost module that was running, which is "" for the model
    request: Request
    operands: tuple[Any, ...]  # input, weight, bias and residual
    needs_gradients: tuple[bool, ...]  # of each
    route: Route

    def explain(self) -> Explanation:
        return explain_request(self.request, self.operands, any(self.needs_gradients), self.route)


def convolutions(rehearsal: Rehearsal, backward: bool = False) -> list[Convolution]:
    """In the order in which they run. A layer's later calls are numbered.

    `backward` says whether later runs of this model will have a backward pass.
    """
    log, has_gradients = _Log(), torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        for path, module in rehearsal.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(log.entering(path)))
                stack.enter_context(module.register_forward_hook(log.leave, always_call=True))
        # In inference mode, torch would show each of its functions, and not their one operator.
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            args, kwargs = rehearsal.copied_arguments()
            with Protection(rehearsal.original, backward), _Ours(log), _Torchs(log):
                rehearsal.function(*args, **kwargs)
    return log.found


class _Log:
    def __init__(self) -> None:
        self.found: list[Convolution] = []
        self.is_in_ours = False
        self._paths, self._calls = [""], collections.Counter[str]()

    def entering(self, path: str) -> Any:
        return lambda *_: self._paths.append(path)

    def leave(self, *_: object) -> None:
        self._paths.pop()

    def add(self, request: Request, tensors: tuple[Any, ...], route: Route) -> None:
        self._calls[path := self._paths[-1]] += 1
        name = path if self._calls[path] == 1 else f"{path} (call {self._calls[path]})".lstrip()
        operands = tuple(map(Operand.at if modes.are_plain(*tensors) else Operand.of, tensors))
        needs = tuple(map(modes.needs_gradient, tensors))
        self.found.append(Convolution(name, request, operands, needs, route))


class _Ours(TorchFunctionMode):
    """Under a dispatch mode, every call that faltung may choose for is `faltung::convolution`."""

    def __init__(self, log: _Log) -> None:
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", func) is not torch.ops.faltung.convolution:
            return func(*args, **(kwargs or {}))
        self._log.is_in_ours = True
        try:
            request = torch_format.decided(unflatten(*args[4:]), *args[:2])
            self._log.add(request, args[:4], Route.CALLED)
            return func(*args, **(kwargs or {}))
        finally:
            self._log.is_in_ours = False


class _Torchs(torch_compat.TorchDispatchMode):
    supports_higher_order_operators = True  # such as `torch.cond`, whose insides it does not see

    def __init__(self, log: _Log) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_torchs = op is torch.ops.aten.convolution.default and not self._log.is_in_ours
        if is_torchs and (request := aten_kernels.request_of(*args)):
            is_intercepted = interception.is_on and not interception.thread.passes_next
            route = Route.INTERCEPTED if is_intercepted else Route.UNREACHED
            self._log.add(request, (*args[:3], None), route)
        return op(*args, **(kwargs or {}))
