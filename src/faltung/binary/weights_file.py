"""Saving a model with its binary weights at one bit each. docs/binary.md has the format."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from faltung.binary.nn import _Binary
from faltung.errors import ArgumentError, check_model
from faltung.runtime.memory import may_overlap
from faltung.runtime.sizes import ceil_div
from faltung.runtime.tensor_files import Format, PathLike

_FORMAT = Format("faltung.binary", 1, "save_weights", "shapes")
_SIGNS, _MAGNITUDES = "{}:signs", "{}:magnitudes"


def save_weights(model: nn.Module, path: PathLike) -> None:
    """Writes `model.state_dict()` as safetensors. Of binary weights it keeps what inference needs.

    That is their signs, and for `scaled` layers each filter's mean|W|. To go on training, save with
    torch instead.

    Args:
        model: any module. All but its binary weights are stored as they are.
        path: a file to write. One of that name is replaced.

    Raises:
        ArgumentError: if `model` is not a module or has a frozen part, or `path` cannot be
            written.

    >>> import tempfile
    >>> model, fresh = (faltung.binary.nn.BinaryLinear(64, 10) for _ in range(2))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_weights(model, f"{folder}/bits.safetensors")
    ...     load_weights(fresh, f"{folder}/bits.safetensors")
    >>> torch.equal(model(x := torch.randn(2, 64)), fresh(x))
    True
    """
    tensors, binary = _state(model), _binary_layers(model).items()
    layers = {name: layer for name, layer in binary if _can_be_packed(name, layer, tensors)}
    shapes = {name: tensors[name].shape for name in layers}
    for name, layer in layers.items():
        truths = (tensors.pop(name) >= 0).cpu().numpy()
        tensors[_SIGNS.format(name)] = torch.from_numpy(np.packbits(truths, bitorder="little"))
        if layer.scaled:
            tensors[_MAGNITUDES.format(name)] = layer._magnitudes().detach()
    _FORMAT.write(path, tensors, shapes)


def load_weights(model: nn.Module, path: PathLike) -> None:
    """Loads what `save_weights` wrote into a model of the same build, which then predicts the same.

    `save_weights` has an example.

    Args:
        model: is changed in place. It has the names and shapes of the one that was saved.
        path: the file. Nothing in it is unpickled.

    Raises:
        ArgumentError: if the file is damaged, foreign, too new or of another model. `model` is then
            as it was.
    """
    wanted = _state(model)
    stored, shapes = _read(path)
    layers = {name: layer for name, layer in _binary_layers(model).items() if name in shapes}
    _check_fit(path, stored, shapes, wanted, layers)
    for name in layers:
        packed_bytes, shape = stored.pop(_SIGNS.format(name)), shapes[name]
        truths = np.unpackbits(packed_bytes.numpy(), count=math.prod(shape), bitorder="little")
        signs = torch.from_numpy(truths).view(shape[0], -1).to(wanted[name].dtype) * 2 - 1
        magnitudes = stored.pop(_MAGNITUDES.format(name), signs.new_ones(1))
        stored[name] = (signs * magnitudes[:, None]).view(shape)
    model.load_state_dict(stored)

    # Of tied tensors, the one that holds the most is written last: signs, scaled signs, floats.
    tied = {other for name in layers for other in _tied_to(name, wanted)}
    for name in sorted(tied, key=lambda name: layers[name].scaled if name in layers else 2):
        wanted[name].copy_(stored[name])


def _check_fit(
    path: PathLike,
    stored: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    wanted: dict[str, Tensor],
    layers: dict[str, _Binary],
) -> None:
    """`layers` are those whose weights the file holds as signs."""
    expected = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in wanted.items()}
    for name, layer in layers.items():
        shape, dtype = expected[name]
        expected[_SIGNS.format(name)] = ((ceil_div(math.prod(shape), 8),), torch.uint8)
        if layer.scaled:
            expected[_MAGNITUDES.format(name)] = (shape[:1], dtype)
    found = {name: tuple(tensor.shape) for name, tensor in stored.items()} | shapes
    for name in (*expected, *found):
        if (theirs := found.get(name)) != (ours := expected[name][0] if name in expected else None):
            there, here = (f"shape {s}" if s is not None else "none" for s in (theirs, ours))
            raise ArgumentError(
                f"{path} is of another model: for {name} it has {there}, and the model {here}"
            )
    if unpackable := shapes.keys() - layers.keys():
        raise ArgumentError(f"{path} is of another model: {min(unpackable)} is not binary here")
    for name, tensor in stored.items():
        dtype = expected[name][1]
        if tensor.dtype != dtype and not (tensor.is_floating_point() and dtype.is_floating_point):
            raise ArgumentError(
                f"{path} is damaged, or of another model: {name} is {tensor.dtype}, not {dtype}"
            )


def _tied_to(name: str, state: dict[str, Tensor]) -> list[str]:
    """The other tensors that share its memory."""
    return [other for other in state if other != name and may_overlap(state[name], state[other])]


def _can_be_packed(name: str, layer: _Binary, state: dict[str, Tensor]) -> bool:
    """Another view of a weight may cut across its filters, and would spoil their magnitudes."""
    return not layer.scaled or all(state[name].is_set_to(state[o]) for o in _tied_to(name, state))


def _state(model: nn.Module) -> dict[str, Tensor]:
    check_model(model)
    state = dict(model.state_dict())
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise ArgumentError(f"model's state must be tensors, but {name} is {type(value)}")
    for part in model.modules():
        if not [*part.parameters(), *part.buffers()] and part.state_dict():
            raise ArgumentError("model must be the original, with no frozen part")
    return state


def _binary_layers(model: nn.Module) -> dict[str, _Binary]:
    """By the names of their weights. A parametrized one has no such weight, and is kept whole."""
    return {
        f"{prefix}.weight".removeprefix("."): layer
        for prefix, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, _Binary) and isinstance(layer.weight, nn.Parameter)
    }


def _read(path: PathLike) -> tuple[dict[str, Tensor], dict[str, tuple[int, ...]]]:
    """The tensors, and the shapes of the binary weights."""
    tensors, shapes = _FORMAT.read(path)
    try:
        return tensors, {name: tuple(shape) for name, shape in shapes.items()}
    except (TypeError, AttributeError):
        raise _FORMAT.damaged(path) from None
