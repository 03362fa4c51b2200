"""`faltung.convert` and `faltung.revert`: changing the classes of convolutions and norms."""

from typing import TypeVar, cast

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from faltung.errors import ArgumentError, check_model
from faltung.nn import conv, dtensor_guard, norm, subclasses
from faltung.nn.channels_last import unwatch, watch
from faltung.nn.stand_in import StandIn, change_class, step_aside
from faltung.runtime import torch_compat

Model = TypeVar("Model", bound=nn.Module)
_GUARD = "_faltung_guard"
_NAMES = [f"Conv{kind}{dims}d" for kind in ("", "Transpose") for dims in (1, 2, 3)]
_REPLACEMENTS: dict[type, type] = {getattr(nn, name): getattr(conv, name) for name in _NAMES}
_REPLACEMENTS |= {kind: getattr(norm, kind.__name__) for kinds in norm.KINDS for kind in kinds}
_SEQUENCE_LAYERS = (nn.Conv1d, nn.ConvTranspose1d)  # for which torch has no channels-last format


def convert(model: Model, channels_last: bool = False) -> Model:
    """Make the convolution and norm modules of `model` faltung's, in place, and return it.

    Each module stays the same object with the same Parameters, hooks and parametrizations, so
    optimizers and checkpoints carry on. Its results keep their strides. A subclass of torch's
    modules keeps its own `forward`. Layers that are being quantized stay torch's.

    Args:
        model: a module, which may itself be one layer.
        channels_last: lets 2D and 3D convolutions make their feature maps channels last, and
            instance and group norms keep their input's format and type, also under autocast.
            That saves copies, but the model must not need torch's strides, as `view` may.

    Raises:
        ArgumentError: if `model` is not a `torch.nn.Module`, or `channels_last` is not a bool.

    >>> convert(torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, groups=8)))[0]
    faltung.Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1), groups=8)
    """
    if not isinstance(channels_last, bool):
        kind = type(channels_last).__name__
        raise ArgumentError(f"channels_last must be True or False, not {kind}")
    check_model(model)
    for module in model.modules():
        unwatch(module)
        ours = _replacement(type_before_parametrizations(module))
        if ours and getattr(module, "qconfig", None) is None:
            change_class(module, ours)
        if isinstance(module, StandIn) and not isinstance(module, _SEQUENCE_LAYERS):
            module._channels_last = channels_last
    if channels_last:
        watch(model)
    vars(model)[_GUARD] = dtensor_guard.Guard()
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model. Its pickle then loads without faltung.

    Raises:
        ArgumentError: if `model` is not a `torch.nn.Module`.

    >>> revert(convert(torch.nn.Conv2d(8, 8, 3)))
    Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    check_model(model)
    for module in model.modules():
        step_aside(module)
        unwatch(module)
        vars(module).pop(_GUARD, None)
    return model


def _replacement(kind: type) -> type | None:
    if kind in _REPLACEMENTS:
        return _REPLACEMENTS[kind]
    if not issubclass(kind, tuple(_REPLACEMENTS)) or issubclass(kind, StandIn):
        return None
    # Torch knows its lazy and quantized layers by their exact class, as we do our binary ones.
    is_special = kind.__module__.partition(".")[0] in ("torch", "faltung")
    is_special = is_special or issubclass(kind, nn.modules.lazy.LazyModuleMixin)
    if is_special or torch_compat.missing or not subclasses.can_be_derived_from(kind):
        return None
    return subclasses.converted(cast(type, kind))
