"""A module that stands in for torch's, and steps aside for torch's quantizers.

They know a layer by its exact class, and would pass over ours without a word.

| Quantizer | Reaches the layer by | Then |
|---|---|---|
| Eager | Setting its `qconfig` | The layer takes torch's class |
| FX | Tracing it | Likewise, and it is traced again |
| PT2E | Reading an exported graph | The graph names torch's class |
"""

from typing import Any, NoReturn

import torch
from torch.fx import Proxy
from torch.nn.utils import parametrize

from faltung.errors import ArgumentError
from faltung.runtime.torch_compat import has_forward_hooks, is_exporting


class StandIn(torch.nn.Module):
    """Its subclasses in `faltung.nn` have the names of torch's. Others have `_stands_for`."""

    _channels_last = False  # as `convert` was told

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "qconfig" and value is not None:
            step_aside(self)

    def __repr__(self) -> str:
        return f"faltung.{super().__repr__()}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise ArgumentError(
            "torch.jit.script cannot compile faltung's layers; call faltung.revert(model) first, "
            "and run the scripted model under faltung.enable()"
        )

    def _steps_aside_for(self, input: Any) -> bool:
        """Hooks have been traced by now, and would run again with the layer that is recorded."""
        return _is_quantizing(input) and not has_forward_hooks(self) and step_aside(self)


def step_aside(module: torch.nn.Module) -> bool:
    """Gives a stand-in the class that it stands for, and says whether there is one."""
    theirs = _torchs(parametrize.type_before_parametrizations(module))
    if theirs is not None:
        change_class(module, theirs)
        vars(module).pop("_channels_last", None)
    return theirs is not None


def _is_quantizing(input: Any) -> bool:
    if not isinstance(input, Proxy):
        return False
    from torch.ao.quantization.fx.tracer import QuantizationTracer

    return isinstance(input.tracer, QuantizationTracer)


def record(function: Any, *arguments: Any) -> Any:
    """As one call in a graph of torch.fx. With `torch.fx.wrap`, a quantizer would pass it over."""
    proxy = next(argument for argument in arguments if isinstance(argument, Proxy))
    if _is_quantizing(proxy):
        raise ArgumentError(
            "prepare_fx cannot quantize a convolution of faltung's that has hooks, is of a "
            "subclass or is in a traced graph; quantizing before faltung.convert would do"
        )
    return proxy.tracer.create_proxy("call_function", function, arguments, {})


def record_module(module: torch.nn.Module, input: Any) -> Any:
    """As torch.fx records a layer of torch's, so that the graph follows `train` and `eval`."""
    if has_forward_hooks(module):  # They have been traced, and must not run again.
        return input.tracer.create_proxy("call_method", "forward", (module, input), {})
    path = input.tracer.path_of_module(module)
    return input.tracer.create_proxy("call_module", path, (input,), {})


def trace_again(module: torch.nn.Module, input: Any, *others: Any) -> Any:
    """A tracer records a layer of torch's as one call, unless that is the whole model."""
    return (module.forward if input.tracer.root is module else module)(input, *others)


def export_as_torchs() -> None:
    """Has `torch.export` note torch's class for the operators of the module that is running."""
    # Dynamo notes their functions, which are torch's.
    if torch.compiler.is_dynamo_compiling() or not is_exporting():
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    if stack := mode and getattr(mode.tracer, "module_stack", None):
        key, (path, kind) = next(reversed(stack.items()))
        stack[key] = (path, _torchs(kind) or kind)


def change_class(module: torch.nn.Module, replacement: type) -> None:
    if parametrize.is_parametrized(module):
        # Its parametrized tensors are properties of a class that its deep copies share.
        injected = type(module)
        replacement = type(injected.__name__, (replacement,), dict(vars(injected)))
    module.__class__ = replacement


def _torchs(kind: type) -> type | None:
    if kind.__module__ in ("faltung.nn.conv", "faltung.nn.norm"):
        return getattr(torch.nn, kind.__name__)
    return vars(kind).get("_stands_for")
