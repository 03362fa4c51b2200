"""A backend of `torch.compile`, which rewrites Dynamo's graph and leaves the rest to Inductor."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from faltung.errors import ArgumentError
from faltung.graph import monai_tensors
from faltung.graph.compiled import average_pools, batched_casts, subclasses
from faltung.graph.compiled.rewriting import rewrite
from faltung.runtime import ahead, cache, disk_cache, torch_compat
from faltung.runtime.cuda import ptxas

# What our operators turn into depends on these, and Inductor's caches see only their names.
_SOURCES: tuple[str, ...] = ("conv/**/*.py", "conv/rates.json", "norm/**/*.py", "fusion/*.py")
_SOURCES += ("graph/patterns/*.py", "graph/compiled/*.py", "casts/*.py")
_LAST_PASS = "post_grad_custom_post_pass"


class Backend:
    __name__ = "faltung"

    def __init__(self) -> None:
        self._inductors: dict[str, Any] = {}

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        inductor = torch_compat.InductorBackend(mode, options, None)
        if not (cache.is_disabled() or torch_compat.missing):
            _prepare(inductor, module)
        self._inductors[repr((mode, options))] = inductor
        with (settings := torch_compat.inductor_settings()).patch(inductor.config):
            is_rewritten = not cache.is_disabled() and rewrite(module)
            if is_rewritten and not getattr(settings, _LAST_PASS):
                inductor.config[_LAST_PASS] = torch_compat.inductor_pass(batched_casts.Pass)
        if is_rewritten and any(isinstance(each, torch.SymInt) for each in inputs):
            # Patterns have chosen the layouts. Inductor's own choice fails on views of such sizes.
            inductor.config.setdefault("layout_optimization", False)
        with ahead.compiling():
            return subclasses.unwrapping(inductor(module, inputs), inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it, to free CUDA graphs."""
        while self._inductors:
            self._inductors.popitem()[1].reset()


def _prepare(inductor: Any, module: fx.GraphModule) -> None:
    """Steers Inductor around its known faults, and keys its caches by our sources."""
    sources = _SOURCES
    average_pools.correct_inductor()
    if _needs_protection(module):
        ptxas.protect_inductor()
        sources += (ptxas.SOURCE,)  # A cached graph brings its machine code along.
    torch_compat.add_to_inductors_keys(inductor, __name__, disk_cache.fingerprint(*sources))


def _needs_protection(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    is_on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in values)
    return is_on_gpu and not (torch.version.hip or torch_compat.triton_lacks())


backend = Backend()


def compile(model: Any = None, **options: Any) -> Any:
    """`torch.compile(model, backend="faltung", **options)`, for training and for inference.

    Convolutions run on faltung's kernels where those are estimated to be faster, and take in the
    norms, activations, padding and concatenations around them. Inductor compiles the rest. Results
    have the shapes, types and strides that the model gives, and its values up to rounding.

    Args:
        model: A module or a function. It is not changed, and the result shares its parameters.
            Without one, the result is a decorator.
        options: Those of `torch.compile` other than `backend`, such as `mode`, `dynamic`,
            `fullgraph`, and Inductor's `options`.

    Raises:
        ArgumentError: If `model` cannot be called, a `backend` is given, or Inductor does not know
            the `mode` or one of the `options`.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
    >>> compiled = faltung.compile(model)
    >>> compiled(torch.randn(4, 3, 32, 32)).square().mean().backward()  # doctest: +SKIP
    """
    if not (model is None or callable(model)):
        raise ArgumentError(f"model must be a module or a function, not {type(model).__name__}")
    if "backend" in options:
        raise ArgumentError("backend cannot be given, since faltung is the backend")
    if torch_compat.missing:
        return torch.compile(model, **options)
    try:
        torch_compat.InductorBackend(options.get("mode"), options.get("options"), None)
    except RuntimeError as error:
        raise ArgumentError(f"mode and options must be Inductor's: {error}") from None
    compiled = torch.compile(model, backend=backend, **options)
    if isinstance(model, torch.nn.Module) and "monai" in sys.modules:
        compiled.forward = monai_tensors.on_plain_data(compiled.forward, model)  # type: ignore[attr-defined]
    return compiled
