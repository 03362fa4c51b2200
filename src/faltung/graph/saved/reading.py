"""A model that has been read from a file.

Each new shape of input is lowered when it first comes, for the machine at hand. The graph in
torch's own operators takes the place of the model in the check of the fused layers.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from faltung.errors import ArgumentError
from faltung.graph import eager, guards, lowering, nodes, noise, outputs, refusals, report, strides
from faltung.graph.checked import Checked, Graph
from faltung.graph.inputs import Inputs
from faltung.graph.runs import Runs
from faltung.graph.saved import calls, programs
from faltung.graph.saved.calls import Parameters, Slot
from faltung.graph.saved.tracing import Tracing
from faltung.graph.saved.values import Decoder, Json, Unsupported
from faltung.graph.state import Opaque
from faltung.runtime import torch_compat
from faltung.runtime.tensor_files import Format, PathLike

FORMAT = Format("faltung.frozen", 1, "Frozen.save", "model")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RuntimeError)


class Loaded(Opaque):
    """What stands behind a `Frozen` that `load` has made."""

    def __init__(self, path: PathLike, device: Any, cuda_graph: bool) -> None:
        if lacks := torch_compat.missing:
            raise ArgumentError(f"{path} cannot be loaded, since this torch lacks {lacks[0]}")
        target = None if device is None else _checked_device(device)
        self._tensors, self._header = FORMAT.read(path)
        try:
            self._read(self._header, target)
        except Unsupported as error:
            message = f"{path} holds {error}, which this faltung and this torch do not allow"
            raise ArgumentError(message) from None
        except torch.OutOfMemoryError:  # a RuntimeError, but no fault of the file's
            raise
        except _MALFORMED as error:
            raise FORMAT.damaged(path) from error
        self._layers, self._runs = lowering.Layers(), Runs(self._check, cuda_graph)
        self._first_table: report.Table | None = None

    def _read(self, header: Json, target: torch.device | None) -> None:
        home = torch.device(header["device"])
        self._device = target or (home if _is_present(home) else torch.device("cpu"))
        is_moved = self._device != home
        decode = Decoder(lambda d: self._device if is_moved and d.type == home.type else d, Slot)
        self.method, self._name = str(header["method"]), str(header["model"])
        is_special = self.method.startswith("__") and self.method != "__call__"
        if is_special or not self.method.isidentifier():
            raise ValueError(self.method)
        attributes = {name: decode(value) for name, value in header["attributes"].items()}
        self.move_to(_Attributes(attributes, decode(header["weights"])))
        names, defaults = decode(header["parameters"])
        self._signature = Parameters(list(map(str, names)), dict(**defaults))
        self._graphs = [_SavedGraph(entry, self._tensors, decode) for entry in header["graphs"]]

    @property
    def table(self) -> list[str]:
        title = f"Frozen {report.name(self._name, self.method)}, loaded on {self._device}"
        layers = self._first_table.lines() if self._first_table else []
        return [title, *(f"  takes {graph.takes}" for graph in self._graphs), *layers]

    def move_to(self, model: nn.Module) -> None:
        self.model = model
        self.replace(None)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self.model if self.method == "__call__" else self._run  # with any added hooks
        return run(*args, **kwargs)

    def replace(self, method: Callable[..., Any] | None) -> None:
        is_callable = self.method in ("forward", "__call__")
        vars(self.model)["forward"] = (method or self._run) if is_callable else self._refuse_forward

    def _refuse_forward(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(f"the loaded model has only the method {self.method}; call that")

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runs(Inputs.of(args, kwargs, self.method))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loaded":
        """Copies of its model share the graphs, which never change."""
        return self

    def expose(self) -> None:
        """Its attributes are only there to be read."""

    def is_record(self, name: str) -> bool:
        return False

    def instead_of_forward(self) -> Callable[..., NoReturn]:
        return self._refuse_forward

    def save(self, path: PathLike) -> None:
        FORMAT.write(path, self._tensors, self._header)

    def _check(self, inputs: Inputs) -> Checked:
        saved = next((each for each in self._graphs if self._serves(each, inputs)), None)
        if not saved:
            self._refuse(inputs)

        def operands(inputs: Inputs) -> Any:
            return calls.operands(saved.arguments, self._bind(inputs))

        given = Inputs.of(tuple(operands(inputs)), {})
        try:
            lowered, layouts = saved.lowered_for(noise.with_noise(given, seed=0), self._layers)
        except ArgumentError:  # The noise may be outside the model's domain.
            lowered, layouts = saved.lowered_for(given.copy(), self._layers)
        self._first_table = self._first_table or report.Table.of(lowered)
        forward = strides.laid_out(lambda inputs: lowered.forward(*operands(inputs)), layouts)
        serves = functools.partial(self._serves, saved)
        return Checked(saved, lowered, forward, layouts, saved.assemble, serves)

    def _serves(self, saved: "_SavedGraph", inputs: Inputs) -> bool:
        args, kwargs = inputs.rebuild(inputs.tensors)
        return saved.takes_keywords(list(kwargs)) and saved.serves(
            self._signature.bind(args, kwargs)
        )

    def _bind(self, inputs: Inputs) -> dict[str, Any]:
        return self._signature.bind(*inputs.rebuild(inputs.tensors))

    def _refuse(self, inputs: Inputs) -> NoReturn:
        given = calls.describe(self._signature.name(*inputs.rebuild(inputs.tensors)))
        raise ArgumentError(
            f"the loaded model has no graph for ({given}) on {inputs.tensors[0].device}. On "
            f"{self._device} it takes {' or '.join(f'({each.takes})' for each in self._graphs)}, "
            "as far as the model's Python takes the branches that it took for the saved calls. "
            "Call the frozen model once on such inputs before you save it"
        )


class _SavedGraph:
    def __init__(self, entry: Json, tensors: Mapping[str, Tensor], decode: Decoder) -> None:
        self._text, self.arguments = str(entry["takes"]), decode(entry["arguments"])
        self._kinds, self._orders = decode(entry["kinds"]), entry["orders"]
        self._takes_any_strides, self._guards = entry["takes_any_strides"], entry["guards"]
        # A file may lack these three.
        self._takes_a_tensor_twice = entry.get("takes_a_tensor_twice", True)
        self._keywords = list(map(str, entry.get("keywords", ())))
        self._fixed_layouts = set(entry.get("fixed_layouts", ()))
        self._module = programs.decode(entry["program"], tensors, decode.place)
        self._output, self._place = entry["output"], decode.place
        self._check_fit(entry["program"])

    def _check_fit(self, program: Json) -> None:
        """That its parts refer only to what the others have."""
        dims = [kind[0] for kind in self._kinds if len(kind) > 1]
        guards.check(self._guards, variables=sum(dims) + len(self._kinds) - len(dims))
        self.assemble(program["results"])
        slots = calls.operands(self.arguments, self.arguments) or ()
        has_orders = list(map(sorted, self._orders)) == [list(range(n)) for n in dims]
        if not (has_orders and len(slots) == len(self._kinds) == program["inputs"]):
            raise ValueError

    @property
    def takes(self) -> str:
        limits = {
            "dense and with the example's order of strides": not self._takes_any_strides,
            "no tensor twice": not self._takes_a_tensor_twice,
            f"keywords in the order {', '.join(self._keywords)}": self._keywords,
        }
        return "; ".join([self._text, *filter(limits.get, limits)])

    def takes_keywords(self, names: list[str]) -> bool:
        """In that order."""
        places = [self._keywords.index(name) for name in names if name in self._keywords]
        return places == sorted(places)

    def serves(self, arguments: dict[str, Any]) -> bool:
        operands = calls.operands(self.arguments, arguments)
        if operands is None or list(map(calls.kind_of, operands)) != self._kinds:
            return False
        inputs = Inputs.of(tuple(operands), {})
        if (
            len(set(map(id, inputs.tensors))) < len(inputs.tensors)
            and not self._takes_a_tensor_twice
        ):
            return False
        ordered = map(Tensor.permute, inputs.tensors, self._orders)
        has_strides = self._takes_any_strides or all(map(Tensor.is_contiguous, ordered))
        return has_strides and guards.hold(self._guards, inputs.variables)

    def lowered_for(
        self, probe: Inputs, layers: lowering.Layers
    ) -> tuple[fx.GraphModule, list[strides.Layout]]:
        """With the layouts that the results have in torch."""
        as_captured = list(map(strides.in_order, probe.copy().tensors, self._orders))
        may_draw = any(map(nodes.is_random, self._module.graph.nodes))
        graph = Graph(self._module, outputs.flatten(None).spec, layers, may_draw=may_draw)
        with eager.failing_as("the loaded model fails on these inputs"), graph.randomness():
            traced = Tracing(self._module).run(*as_captured, *probe.numbers)
        expected = graph.call(probe)
        leaves = [
            traced[i] if i in self._fixed_layouts else x for i, x in enumerate(expected.leaves)
        ]
        return graph.fastest(probe, expected), strides.layouts_of(leaves)

    def assemble(self, leaves: Sequence[Any]) -> Any:
        return Decoder(self._place, leaves.__getitem__)(self._output)


class _Attributes(nn.Module):
    """The model's plain attributes, and an empty buffer for each kind of weight that it had."""

    def __init__(self, attributes: dict[str, Any], weights: list[Any]) -> None:
        super().__init__()
        for index, (dtype, device) in enumerate(weights):
            empty = torch.empty(0, dtype=dtype, device=device)
            self.register_buffer(f"_weights_{index}", empty, persistent=False)
        vars(self).update({name: x for name, x in attributes.items() if not hasattr(self, name)})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise refusals.misuse(f"given another {name} once loaded", "set it before you save")
        super().__setattr__(name, value)


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        message = f"device must be one of this machine's, not {device!r}{refusals.cause(error)}"
        raise ArgumentError(message) from None


def _is_present(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_own_kind = accelerator is not None and accelerator.type == device.type
    return is_own_kind and (device.index or 0) < torch.accelerator.device_count()
