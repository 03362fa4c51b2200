"""`faltung.freeze`, and the module that it returns."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.types import Device
from torch.utils.hooks import RemovableHandle

from faltung.errors import ArgumentError
from faltung.graph import hooks, parts, saved, stand_ins
from faltung.graph.calling import Untraced, mention_autocast
from faltung.graph.copying import Shared
from faltung.graph.inputs import PLAIN_TYPES, Inputs
from faltung.graph.methods import Options
from faltung.graph.refusals import misuse
from faltung.graph.stand_ins import StandIn
from faltung.runtime import torch_compat
from faltung.runtime.tensor_files import PathLike


def freeze(
    model: Callable[..., Any], *example_inputs: Any, cuda_graph: bool = False, **named_inputs: Any
) -> "Frozen":
    """A new module that computes `model.eval()(*inputs)` faster, and without gradients.

    Batch norms are folded into convolutions; other norms, residuals, activations, padding and
    upsampling are fused with them; weights are packed once; and tensors stay channels last. Where
    `torch.export` cannot capture the whole model, the largest submodules that it can are frozen.
    `model` is left as it is, and later changes to it do not reach the result.

    Args:
        model: a module on its final device and in its final type, or a method of one, such as
            `vae.decode`. The result then stands for the whole module, with that method frozen.
        example_inputs, named_inputs: arguments for `model`. Later calls may have other sizes.
        cuda_graph: whether to replay each call as one CUDA graph, which saves the host's time.

    Raises:
        ArgumentError: if the model keeps state from call to call, or no part of it can be
            captured. So may the first call of each new shape, which is checked against the model.
            `convert` needs no capture. It is also raised while a global forward hook is registered.

    >>> layers = torch.nn.Conv2d(3, 8, 5), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    >>> frozen = freeze(torch.nn.Sequential(*layers), torch.randn(2, 3, 32, 32))
    >>> frozen(torch.randn(5, 3, 32, 32)).shape
    torch.Size([5, 8, 28, 28])
    """
    return freeze_with(Options(cuda_graph, None), model, example_inputs, named_inputs)


def freeze_with(
    options: Options, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> "Frozen":
    module, method = module_and_method(model)
    examples = Inputs.of(args, kwargs)
    if isinstance(module, Frozen):
        if isinstance(module._stand_in, saved.Loaded):
            raise ArgumentError("model is frozen already, and one that was loaded cannot capture")
        module = module._stand_in.model
    # Other methods of a `Frozen` are bound to its model, so that is where additions show.
    if hooks.has_added(module) or parts.has_replacement(module):
        raise _additions("frozen again")
    if method == "__call__" and hooks.call_is_forward(module):
        method = "forward"
    try:
        return Frozen(stand_ins.of(module, examples._replace(method=method), options))
    except ArgumentError as error:
        mention_autocast(error, examples.tensors)
        if [type(each) for each in args] == [tuple]:  # as `torch.export` takes them
            error.add_note("The tuple was one argument. For several, write freeze(model, *inputs).")
        raise


class _Delegated:
    """Hides a method of `nn.Module`, so that `Frozen.__getattr__` gives the model's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, frozen: "Frozen | None", owner: type) -> Any:
        return getattr(nn.Module, self._name) if frozen is None else frozen.__getattr__(self._name)


class Frozen(torch_compat.Castable, Shared):
    """What `freeze` returns. Use it as the model. Print it to see what runs for the examples."""

    forward: Any = _Delegated()  # unless it is the frozen method
    register_backward_hook: Any = _Delegated()
    register_full_backward_hook: Any = _Delegated()
    register_full_backward_pre_hook: Any = _Delegated()

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.training = False
        self.register_state_dict_post_hook(_add_originals_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_refuse_other_weights)  # type: ignore[no-untyped-call]
        vars(self)[stand_in.method] = _FrozenCall(self, stand_in)
        self._stand_in = stand_in

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, which `Frozen.load` opens without the model's Python.

        A loaded model cannot capture again. So this tries other batches, sizes and numbers
        against the model, and records which of them may vary, in each kind of call so far.

        Args:
            path: the file, in a folder that exists. An older file is replaced atomically.

        Raises:
            ArgumentError: if it is only partly frozen, has been given hooks of its own, or calls an
                operator that no file may hold.

        >>> import pathlib, tempfile
        >>> frozen = freeze(torch.nn.Linear(3, 8), torch.randn(2, 3))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     frozen.save(path := pathlib.Path(folder, "model.safetensors"))
        ...     Frozen.load(path)(torch.randn(5, 3)).shape
        torch.Size([5, 8])
        """
        method = vars(self)[self._stand_in.method]
        if hooks.has_added(self._stand_in.model) or not self._is_frozen_method(method):
            raise _additions("saved")
        self._stand_in.save(path)

    @classmethod
    def load(cls, path: PathLike, device: Device = None, *, cuda_graph: bool = False) -> Self:
        """What `save` wrote. This unpickles nothing, and the result runs only tensor operators.

        The result takes the shapes and types that `save` recorded. Print it to see them.

        Args:
            path: the file.
            device: by default the one that it was saved on, or the CPU if this machine lacks that.
            cuda_graph: as for `freeze`.

        Raises:
            ArgumentError: if the file is damaged, foreign or too new. The result raises it for a
                call that `save` has not provided for.

        >>> frozen = Frozen.load("model.safetensors", device="cuda")  # doctest: +SKIP
        >>> scores = frozen(torch.randn(5, 3, device="cuda"))  # doctest: +SKIP
        """
        return cls(saved.Loaded(path, device, cuda_graph))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method, model = self._stand_in.method, self._stand_in.model
        if method == "__call__" or (method == "forward" and hooks.call_is_forward(model)):
            return vars(self)[method](*args, **kwargs)
        if method == "forward":
            return Untraced(self._call_around_forward)(*args, **kwargs)
        self._stand_in.expose()
        return model(*args, **kwargs)

    def _call_around_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's hooks and `__call__` run in Python, and meet the frozen `forward`."""
        self._stand_in.expose()
        with stand_ins.inference():
            return self._stand_in.model(*args, **kwargs)

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        """As `nn.Module`'s. The hook runs at each call of the model, which is its `module`."""
        self._stand_in.expose()
        return self._stand_in.model.register_forward_pre_hook(hooks.Added(hook), **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        """As `nn.Module`'s. The hook runs at each call of the model, which is its `module`."""
        self._stand_in.expose()
        return self._stand_in.model.register_forward_hook(hooks.Added(hook), **options)

    def __getattr__(self, name: str) -> Any:
        stand_in, tables = vars(self).get("_stand_in"), torch_compat.MODULE_TABLES
        if not stand_in or name.startswith("__") or any(name in vars(self)[t] for t in tables):
            return super().__getattr__(name)
        if stand_in.is_record(name):
            raise AttributeError(
                f"the model writes {name} when it runs, which a frozen model does not; "
                "have the model return it"
            )
        if name == "forward" and (substitute := stand_in.instead_of_forward()):
            return substitute  # `torch.compile` expects every module to have a `forward`.
        if isinstance(stand_in, saved.Loaded) and not hasattr(stand_in.model, name):
            raise AttributeError(
                f"a loaded model has no {name}, but only the method {stand_in.method} and those "
                "public attributes of the original that are plain data"
            )
        if not isinstance(value := getattr(stand_in.model, name), PLAIN_TYPES):
            stand_in.expose()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        stand_in = vars(self).get("_stand_in")
        if stand_in and name == stand_in.method:
            vars(self)[name] = value
            stand_in.replace(None if self._is_frozen_method(value) else value)
        elif not stand_in or name in vars(self) or (hasattr(Frozen, name) and name != "forward"):
            super().__setattr__(name, value)
        else:
            stand_in.expose()
            setattr(stand_in.model, name, value)

    def __delattr__(self, name: str) -> None:
        tables = (vars(self), *(vars(self)[table] for table in torch_compat.MODULE_TABLES))
        if name == self._stand_in.method:  # As with a module, this undoes a replacement.
            setattr(self, name, _FrozenCall(self, self._stand_in))
        elif any(name in table for table in tables) or isinstance(self._stand_in, saved.Loaded):
            super().__delattr__(name)
        else:
            self._stand_in.expose()
            delattr(self._stand_in.model, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._stand_in.model)})

    def __repr__(self) -> str:
        return "\n".join(self._stand_in.table)

    def train(self, mode: bool = True) -> Self:
        """Never starts training, so that a frozen part can sit in a model that trains.

        `eval` does undo a call such as `frozen.dropout.train()`.
        """
        model = self._stand_in.model
        if not mode and any(each.training for each in model.modules() if each is not model):
            model.eval()
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Calls `fn` on the model and its submodules. The next call follows what that changes."""
        if isinstance(self._stand_in, saved.Loaded):
            return super().apply(fn)
        self._stand_in.expose()
        self._stand_in.model.apply(fn)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is changed on its own, so it captures again at its first call."""
        result = memo[id(self)] = type(self)(copy.copy(self._stand_in))
        stand_ins.give_own_model(result._stand_in, {id(self): result})
        others = {name: value for name, value in vars(self).items() if name != "_stand_in"}
        vars(result).update(copy.deepcopy(others, memo))
        setattr(result, self._stand_in.method, vars(result)[self._stand_in.method])
        return result

    def _is_frozen_method(self, value: Any) -> bool:
        return isinstance(value, _FrozenCall) and value.__self__ is self

    def _cast(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        """Fine where it changes nothing."""
        model = self._stand_in.model
        for tensor in (*model.parameters(), *model.buffers()):
            probe = fn(tensor.new_empty([0] * tensor.dim()))
            if (probe.dtype, probe.device) != (tensor.dtype, tensor.device):
                raise misuse("moved or cast", "move or cast the original, and freeze it again")
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise misuse("scripted", "use the original for that")

    def __getstate__(self) -> NoReturn:
        remedy = "use its save(path), or save its state_dict() and load that into the original"
        raise misuse("pickled", remedy)


class _FrozenCall(Untraced):
    """The frozen method, which looks like one that is bound."""

    def __init__(self, frozen: Frozen, stand_in: StandIn) -> None:
        super().__init__(stand_in.call)
        self.__self__, self.__name__ = frozen, stand_in.method
        with contextlib.suppress(AttributeError, ValueError):  # Pipelines ask what it takes.
            self.__signature__ = inspect.signature(getattr(stand_in.model, stand_in.method))

    @property
    def __code__(self) -> NoReturn:
        """`torch.export` reads it before any call. Others only ask whether there is one."""
        raise AttributeError(*misuse("exported", "use the original for that").args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FrozenCall":
        frozen = copy.deepcopy(self.__self__, memo)
        return _FrozenCall(frozen, frozen._stand_in)


def module_and_method(model: Any) -> tuple[nn.Module, str]:
    """The module that `model` is or is bound to, and the name of the method there."""
    if isinstance(model, nn.Module):
        return model, "__call__"
    if isinstance(module := getattr(model, "__self__", None), nn.Module):
        if model == module.__call__:
            return module, "__call__"
        # A decorator may have given the function another name.
        functions = (model, getattr(model, "__func__", model))
        for name in (model.__name__, *dir(module)):
            if any(inspect.getattr_static(module, name, None) is each for each in functions):
                return module, name
    kind = type(model).__name__
    raise ArgumentError(f"model must be a torch.nn.Module or a method of one, not {kind}")


def _additions(use: str) -> ArgumentError:
    """They lie around the graphs, so a file or another frozen model would lack them."""
    remedy = "remove them, or give them to the original and freeze that"
    return misuse(f"{use} with hooks of its own or a replaced method", remedy)


def _add_originals_state(frozen: Frozen, destination: Any, prefix: str, _: Any) -> None:
    destination.update(copy.deepcopy(frozen._stand_in.model.state_dict(prefix=prefix)))


def _refuse_other_weights(
    frozen: Frozen,
    given: dict[str, Any],
    prefix: str,
    _: Any,
    __: Any,
    missing: list[str],
    *___: Any,
) -> None:
    """Its own are fine, so that a model with a frozen part can resume from its checkpoint."""
    own = frozen._stand_in.model.state_dict(prefix=prefix)
    missing += [key for key in own if key not in given]
    for key in [key for key in given if key.startswith(prefix)]:
        if key not in own or not _is_same(given.pop(key), own[key]):
            raise misuse("given other weights", "load them into the original, and freeze it again")


def _is_same(given: Any, own: Any) -> bool:
    if isinstance(given, Tensor) and isinstance(own, Tensor):
        return torch.equal(given.to(own), own)
    try:  # a module's extra state
        return bool(given == own)
    except (RuntimeError, ValueError):  # It holds tensors or arrays.
        return False
