"""What stands behind a `Frozen`: a copy of the model, with one method wholly or partly frozen."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from faltung.errors import ArgumentError
from faltung.graph import eager, hooks, parts, refusals, report, saved, state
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
_Tables = dict[str, report.Table]  # of parts, by their paths


class StandIn(Protocol):
    model: nn.Module  # which has the attributes and the other methods
    method: str

    @property
    def table(self) -> list[str]: ...

    def move_to(self, model: nn.Module) -> None:
        """From now on it stands for that copy of its model."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def replace(self, method: Callable[..., Any] | None) -> None:
        """The model's own Python then calls that instead of the frozen method. None undoes it."""

    def expose(self) -> None:
        """Before the user gets hold of anything by which `model` could be changed."""

    def is_record(self, name: str) -> bool:
        """Whether the model's method writes that attribute, which the frozen one does not."""

    def instead_of_forward(self) -> Callable[..., NoReturn] | None:
        """What raises an error, if the model's `forward` is not frozen and cannot be used alone."""

    def save(self, path: PathLike) -> None: ...


def of(original: nn.Module, examples: Inputs, options: Options) -> StandIn:
    if lacks := torch_compat.missing:
        raise refusals.refusal(original, f"has no capture, since this torch lacks {lacks[0]}")
    _refuse_global_hooks()
    with checking():
        model = _copy_for_inference(original)
        try:
            return _Whole(model, examples, options)
        except refusals.NoCapture as failure:
            if tables := _freeze_parts(model, original, examples, options):
                return _Partial(model, examples, options, tables, failure.reason)
            raise


def give_own_model(stand_in: StandIn, known: dict[int, Any]) -> None:
    """To a shallow copy, so that no change to the first reaches it. `known` is as for `copy_of`."""
    with checking():
        model = copy_of(stand_in.model, known=known)
        parts.carry_over(stand_in.model, model)
        stand_in.move_to(model)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """Around the model's Python, where it runs in the place of the frozen method."""
    with torch.no_grad(), torch_compat.without_autocast():
        yield


class _Whole(state.Opaque):
    """The method runs as graphs. To the model's other methods it is a part."""

    def __init__(self, model: nn.Module, examples: Inputs, options: Options) -> None:
        self.method, self._options = examples.method, options
        frozen = FrozenMethod(model, options)
        layers = report.Table.of(frozen.runs.find(examples).lowered)
        title = f"Frozen {_title(model, examples)}" + ", as a CUDA graph" * options.cuda_graph
        self.table = [title, *layers.lines()]
        self._install(model, frozen)

    def move_to(self, model: nn.Module) -> None:
        self._install(model, self._frozen.for_copy(model))

    def _install(self, model: nn.Module, frozen: FrozenMethod) -> None:
        self._part = parts.install(model, self.method, self._options)
        self.model, self._frozen, self._part.frozen = model, frozen, frozen
        self._restarts, self._hooked = 0, _hooked(model)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Any method but `forward` may call the model, and a graph would swallow those hooks.
        has_added_hooks = self.method != "forward" and hooks.has_added(self.model)
        if has_added_hooks or torch_compat.any_global_forward_hooks():
            self.expose()
            with inference():
                return self._part.unfrozen()(*args, **kwargs)
        runs, inputs = self._frozen.runs, Inputs.of(args, kwargs, self.method)
        result = runs(inputs)
        if self._restarts != self._frozen.restarts:
            before, self._hooked = self._hooked, _hooked(self.model)
            self._restarts = self._frozen.restarts
            if (new := self._hooked - before) and runs.find(inputs).has_side_effects:
                message = _IDLE_HOOKS.format(", ".join(sorted(new)))
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result

    def replace(self, method: Callable[..., Any] | None) -> None:
        self._part.replacement = method

    def expose(self) -> None:
        self._frozen.watch()

    def is_record(self, name: str) -> bool:
        return name in self._frozen.graphs.records

    def instead_of_forward(self) -> Callable[..., NoReturn] | None:
        """It may read what the hooks write, such as the `weight` of the old `spectral_norm`."""
        records = sorted(self._frozen.graphs.records)

        def refuse(*_: Any, **__: Any) -> NoReturn:
            use = f"run by its forward alone, since the model's calls write {records[0]}"
            raise refusals.misuse(use, "call it as a whole")

        return refuse if self.method == "__call__" and records else None

    def save(self, path: PathLike) -> None:
        _refuse_global_hooks()
        if self.method == "forward" and not hooks.call_is_forward(self.model):
            raise refusals.misuse(
                "saved without the hooks or the __call__ that run around its forward",
                "pass freeze the model itself, with its hooks",
            )
        self._frozen.follow_changes()
        saved.write(self._frozen.graphs, self._frozen.calls, path)


class _Partial(state.Opaque):
    """The method's own Python runs, and calls the parts."""

    def __init__(
        self, model: nn.Module, examples: Inputs, options: Options, tables: _Tables, reason: str
    ) -> None:
        self.method, self._options, self._reason = examples.method, options, reason
        self.table = [f"Partly frozen {_title(model, examples)}", *report.of_parts(tables, reason)]
        self.move_to(model)

    def move_to(self, model: nn.Module) -> None:
        self.model, self._part = model, parts.install(model, self.method, self._options)
        self._part.has_given_up = True

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with inference():
            return self._part.unfrozen()(*args, **kwargs)

    def replace(self, method: Callable[..., Any] | None) -> None:
        self._part.replacement = method

    def expose(self) -> None:
        """Each part watches its own module."""

    def is_record(self, name: str) -> bool:
        return False

    def instead_of_forward(self) -> None:
        """The model's hooks run, so its `forward` finds what they have written."""

    def save(self, path: PathLike) -> None:
        raise refusals.misuse(
            f"saved while it needs the model's Python, and this one {self._reason}",
            "freeze and save its submodules one by one",
        )


def _refuse_global_hooks() -> None:
    if torch_compat.any_global_forward_hooks():
        raise refusals.misuse(
            "made or saved under a global forward hook, such as those of a FlopCounterMode",
            "do that before the hook is registered, or after it is removed",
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
    return {path for path, each in model.named_modules() if hooks.has_own(each)}


def _title(model: nn.Module, examples: Inputs) -> str:
    return f"{report.name(type(model).__name__, examples.method)}, for {examples.describe()}"


def _freeze_parts(
    model: nn.Module, original: nn.Module, examples: Inputs, options: Options
) -> _Tables:
    """Gives the tables of those that the examples reach."""
    installed = {
        path: parts.install(module, "forward", options)
        for path, module in model.named_modules()
        if path and any(weight.dim() > 1 for weight in (*module.parameters(), *module.buffers()))
    }
    with restoring(model, original):  # It may keep something of its first call, such as a size.
        eager.call(model, examples, contextlib.nullcontext())
    return {path: part.table for path, part in installed.items() if part.table}
