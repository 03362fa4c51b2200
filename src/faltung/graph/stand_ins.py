"""What stands behind a `Frozen`: a copy of the model, with one method wholly or partly frozen."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from faltung.errors import ArgumentError
from faltung.graph import eager, parts, refusals, report, saved
from faltung.graph.copying import copy_of
from faltung.graph.inputs import Inputs
from faltung.graph.methods import FrozenMethod, Options
from faltung.graph.restoring import restoring
from faltung.graph.runs import checking
from faltung.runtime import torch_compat
from faltung.runtime.tensor_files import PathLike

_IDLE_HOOKS = (
    "the new hooks on {} will not record anything of this call: a frozen model runs its "
    "submodules' Python only in captures and checks, on other data. Use the original for that"
)


class StandIn(Protocol):
    model: nn.Module  # which has the attributes and the other methods
    method: str

    @property
    def table(self) -> list[str]: ...

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def expose(self) -> None:
        """Before the user gets hold of anything by which `model` could be changed."""

    def is_record(self, name: str) -> bool:
        """Whether the model's method writes that attribute, which the frozen one does not."""

    def save(self, path: PathLike) -> None: ...


def of(original: nn.Module, examples: Inputs, options: Options) -> StandIn:
    if lacks := torch_compat.missing:
        raise refusals.refusal(original, f"has no capture, since this torch lacks {lacks[0]}")
    with checking():
        model = _copy_for_inference(original)
        try:
            return _Whole(model, examples, options)
        except refusals.NoCapture as failure:
            if tables := _freeze_parts(model, original, examples, options):
                return _Partial(model, examples, tables, failure.reason)
            raise


def copied(stand_in: StandIn) -> StandIn:
    """One that no change to the first reaches. A loaded one cannot be changed."""
    if not isinstance(stand_in, _Whole | _Partial):
        return stand_in
    with checking():
        result, model = copy.copy(stand_in), copy_of(stand_in.model)
        parts.carry_over(stand_in.model, model)
        result.move_to(model)
    return result


class _Whole:
    """The method runs as graphs. To the model's other methods it is a part."""

    def __init__(self, model: nn.Module, examples: Inputs, options: Options) -> None:
        self.model, self.method = model, examples.method
        self._frozen = FrozenMethod(model, options)
        layers = report.Table.of(self._frozen.runs.find(examples).lowered)
        title = f"Frozen {_title(model, examples)}" + ", as a CUDA graph" * options.cuda_graph
        self.table = [title, *layers.lines()]
        parts.install(model, self.method, options).frozen = self._frozen
        self._options, self._restarts, self._hooked = options, 0, _hooked(model)

    def move_to(self, model: nn.Module) -> None:
        self.model, self._frozen, self._restarts = model, self._frozen.for_copy(model), 0
        parts.install(model, self.method, self._options).frozen = self._frozen

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runs, inputs = self._frozen.runs, Inputs.of(args, kwargs, self.method)
        result = runs(inputs)
        if self._restarts != self._frozen.restarts:
            self._restarts, before, self._hooked = (
                self._frozen.restarts,
                self._hooked,
                _hooked(self.model),
            )
            if (new := self._hooked - before) and runs.find(inputs).has_side_effects:
                warnings.warn(
                    _IDLE_HOOKS.format(", ".join(sorted(new))), RuntimeWarning, stacklevel=2
                )
        return result

    def expose(self) -> None:
        self._frozen.watch()

    def is_record(self, name: str) -> bool:
        return name in self._frozen.graphs.records

    def save(self, path: PathLike) -> None:
        self._frozen.follow_changes()
        saved.write(self._frozen.graphs, self._frozen.calls, path)


class _Partial:
    """The method's own Python runs, and calls the parts."""

    def __init__(
        self, model: nn.Module, examples: Inputs, tables: dict[str, report.Table], reason: str
    ) -> None:
        self.model, self.method, self._reason = model, examples.method, reason
        self._function: Callable[..., Any] = examples.method_of(model)
        self.table = [f"Partly frozen {_title(model, examples)}", *report.of_parts(tables, reason)]

    def move_to(self, model: nn.Module) -> None:
        self.model = model
        self._function = model if self.method == "forward" else getattr(model, self.method)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad(), torch_compat.without_autocast():
            return self._function(*args, **kwargs)

    def expose(self) -> None:
        """Each part watches its own module."""

    def is_record(self, name: str) -> bool:
        return False

    def save(self, path: PathLike) -> None:
        raise refusals.misuse(
            f"saved while it needs the model's Python, and this one {self._reason}",
            "freeze and save its submodules one by one",
        )


def _copy_for_inference(original: nn.Module) -> nn.Module:
    if any(map(nn.parameter.is_lazy, [*original.parameters(), *original.buffers()])):
        raise ArgumentError("model has lazy modules that have not run; call it once first")
    try:
        model = copy_of(original)
    except Exception as error:
        raise refusals.refusal(original, "cannot be copied", error) from error
    model.eval()
    parts.carry_over(original, model)
    return model


def _hooked(model: nn.Module) -> set[str]:
    return {path for path, each in model.named_modules() if torch_compat.has_forward_hooks(each)}


def _title(model: nn.Module, examples: Inputs) -> str:
    return f"{report.name(type(model).__name__, examples.method)}, for {examples.describe()}"


def _freeze_parts(
    model: nn.Module, original: nn.Module, examples: Inputs, options: Options
) -> dict[str, report.Table]:
    """Gives the tables of those that the examples reach, by their paths."""
    installed = {
        path: parts.install(module, "forward", options)
        for path, module in model.named_modules()
        if path and any(weight.dim() > 1 for weight in (*module.parameters(), *module.buffers()))
    }
    with restoring(model, original):  # It may keep something of its first call, such as a size.
        eager.call(model, examples, contextlib.nullcontext())
    return {path: part.table for path, part in installed.items() if part.table}
