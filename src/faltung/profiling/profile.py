"""`faltung.profile`: will faltung help this model, and by which route?"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from faltung.errors import ArgumentError
from faltung.graph import compiled, freeze
from faltung.graph.frozen import module_and_method
from faltung.nn.convert import convert, revert
from faltung.profiling import survey
from faltung.profiling.layers import profile_layers
from faltung.profiling.rehearsal import Rehearsal, tensors_in
from faltung.profiling.report import Profile
from faltung.profiling.shares import shares
from faltung.runtime import interception, stopwatch

_SECONDS = 2.0  # for the routes together


def profile(
    model: Any, *inputs: Any, backward: bool = False, compile: bool = False, **named_inputs: Any
) -> Profile:
    """Measure each convolution of a model, and its whole step, in torch and on faltung.

    It runs copies. The model, its statistics, the inputs and the random state stay as they are.
    Call it under `torch.autocast` if that is how the model runs.

    Args:
        model: a module, or a bound method of one, on its device and in its type.
        inputs, named_inputs: arguments for `model`.
        backward: if False, a step is inference, in `eval` mode. If True, it is a forward and a
            backward pass, in the model's own mode.
        compile: whether to time `torch.compile` and `faltung.compile` too. That can take minutes.

    Raises:
        ArgumentError: while `enable` is in effect, or if the model cannot be copied, has no data,
            or changes itself through a global variable.

    >>> found = profile(torch.nn.Conv2d(8, 8, 7, groups=8), torch.randn(1, 8, 56, 56))
    >>> found.layers[0].algorithms, list(found.routes)
    ({'forward': 'depthwise'}, ['torch', 'convert', 'freeze'])
    """
    if interception.is_on:
        raise ArgumentError(
            "profile compares with torch's own kernels, which faltung.enable() has replaced; "
            "`with faltung.disable():` around it would do"
        )
    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        plain, converted = (Rehearsal.of(model, inputs, named_inputs) for _ in range(2))
        if plain.device.type == "meta":
            raise ArgumentError("model and inputs must have data to be timed, not device 'meta'")
        for copy in (revert(plain.model), convert(converted.model)):
            if not backward:
                copy.eval()
        with plain.keeping_random_state():
            layers = profile_layers(survey.convolutions(converted, backward))
            routes, refusals = _routes(plain, converted, backward, compile)
            steps = [functools.partial(_timed_step, *route, backward) for route in routes.values()]
            times = stopwatch.medians(steps, _SECONDS)
            spent = shares(steps[0], plain.device, times[0])
    return Profile(layers, spent, dict(zip(routes, times, strict=True)), refusals)


def _routes(
    plain: Rehearsal, converted: Rehearsal, backward: bool, compile: bool
) -> tuple[dict[str, tuple[Rehearsal, Any]], dict[str, str]]:
    """For each route, whose arguments it takes and the function to call. And the refusals."""
    routes = {"torch": (plain, plain.function), "convert": (converted, converted.function)}
    makers: dict[str, Callable[[Rehearsal], Any]] = {} if backward else {"freeze": _frozen}
    if compile:
        makers["torch.compile"] = functools.partial(_compiled, torch.compile)
        makers["faltung.compile"] = functools.partial(_compiled, compiled.compile)
    refusals = {}
    for name, make in makers.items():
        try:
            _timed_step(plain, function := make(plain), backward)  # A compiler starts only now.
            routes[name] = (plain, function)
        except Exception as error:  # The other routes are still worth their figures.
            kind = "" if isinstance(error, ArgumentError) else f"{type(error).__name__}: "
            refusals[name] = kind + str(error).strip().partition("\n")[0]
    return routes, refusals


def _frozen(rehearsal: Rehearsal) -> Any:
    args, kwargs = rehearsal.copied_arguments()
    frozen = freeze(rehearsal.function, *args, **kwargs)
    _, method = module_and_method(rehearsal.function)
    return getattr(frozen, method)


def _compiled(compiler: Callable[..., Any], rehearsal: Rehearsal) -> Any:
    """Copies share their code with the model, and with it Dynamo's limit on recompiling."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    return compiler(rehearsal.function, dynamic=False, **options)


def _timed_step(rehearsal: Rehearsal, function: Any, backward: bool) -> float:
    """Copying the arguments is no part of the time."""
    (args, kwargs), device = rehearsal.copied_arguments(), rehearsal.device

    def step() -> None:
        result = function(*args, **kwargs)
        if backward:
            _differentiate(result, device)
            rehearsal.model.zero_grad()

    return stopwatch.wall_time(step, device)


def _differentiate(result: Any, device: torch.device) -> None:
    if not (outputs := [tensor for tensor in tensors_in(result) if tensor.requires_grad]):
        raise ArgumentError("backward=True needs an output that has a gradient, and there is none")
    with torch.autocast(device.type, enabled=False):
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
