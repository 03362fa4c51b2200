"""`faltung profile`"""

import dataclasses
import inspect
import math
import os
import pkgutil
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import torch
from torch import nn
from typer import Argument, Option

import faltung
from faltung.bench import machine
from faltung.cli import terminal
from faltung.cli.terminal import DeviceOption, Dtype
from faltung.errors import ArgumentError, needing_extra
from faltung.runtime import files
from faltung.runtime.layout import in_format

_FORMS = "timm/NAME, torchvision/NAME, or MODULE:FUNCTION for a function that builds one"


def profile(
    model: Annotated[str, Argument(help=f"{_FORMS}.")],
    shape: Annotated[str, Option(help="The input's, such as 8x3x224x224.")],
    backward: Annotated[bool, Option("--backward", help="Time a training step.")] = False,
    compile: Annotated[
        bool, Option("--compile", help="Time torch.compile and faltung.compile too.")
    ] = False,
    channels_last: Annotated[bool, Option("--channels-last", help="In that format.")] = False,
    dtype: Annotated[Dtype, Option(help="With --backward, by autocast.")] = "float32",
    json: Annotated[Path | None, Option(help="Also record the figures in this file.")] = None,
    device: DeviceOption = "auto",
) -> None:
    """Show whether faltung makes a model faster, layer by layer and by which route."""
    where, kind = terminal.resolve(device), getattr(torch, dtype)
    sizes = terminal.parse_shape(shape, 2, 5, "the sizes of an input, such as 8x3x224x224")
    if math.prod(sizes) * kind.itemsize > machine.memory_bytes(where):
        raise ArgumentError(f"--shape {shape} is larger than the memory of {where}")
    if json is not None:
        files.check_writable("--json", json)
    stored = torch.float32 if backward else kind
    module = _build(model).to(where, stored).train(backward)
    input = in_format(torch.randn(sizes, device=where, dtype=stored), channels_last)
    for parameter in module.parameters():
        if channels_last and parameter.dim() == input.dim() > 3:
            parameter.data = in_format(parameter.data, channels_last)
    with torch.autocast(where.type, kind if stored != kind else None, enabled=stored != kind):
        _check_fit(module, input, shape)
        found = faltung.profile(module, input, backward=backward, compile=compile)
    print(found)
    if json is not None:
        files.write_atomically(json, dumps(dataclasses.asdict(found), indent=1).encode())


def _build(name: str) -> nn.Module:
    """Those of timm and torchvision get random weights, so nothing is downloaded."""
    package, _, rest = name.partition("/")
    if package in ("timm", "torchvision"):
        with needing_extra("bench"):
            import timm
            import torchvision

        if package == "timm" and timm.is_model(rest):
            return timm.create_model(rest.partition(".")[0])
        if package == "torchvision" and rest in torchvision.models.list_models():
            builder = torchvision.models.get_model_builder(rest)
            has_backbone = "weights_backbone" in inspect.signature(builder).parameters
            return builder(**{"weights_backbone": None} if has_backbone else {})
        raise ArgumentError(f"MODEL must be a name that {package} knows, not {rest!r}")
    if ":" not in name:
        raise ArgumentError(f"MODEL must be {_FORMS}, not {name!r}")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    if ".py:" in name:
        raise ArgumentError(f"MODEL must name a module, as {name.replace('.py:', ':')!r} does")
    try:
        built = pkgutil.resolve_name(name)
    except (ValueError, AttributeError) as error:
        raise ArgumentError(f"MODEL {name!r} cannot be found: {error}") from error
    if not isinstance(built, nn.Module) and callable(built):
        try:
            built = built()
        except TypeError as error:
            raise ArgumentError(f"MODEL {name!r} failed without arguments: {error}") from error
    if not isinstance(built, nn.Module):
        raise ArgumentError(f"MODEL must give a torch.nn.Module, not {type(built).__name__}")
    return built


def _check_fit(module: nn.Module, input: torch.Tensor, shape: str) -> None:
    try:
        with torch.no_grad():
            module(input.clone())
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"the model does not take --shape {shape}: {reason}") from error
