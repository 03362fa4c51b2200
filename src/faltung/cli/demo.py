"""`faltung demo`"""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn
from typer import Option

import faltung
from faltung import ndimage
from faltung.bench import machine, timing
from faltung.bench.blocks import ConvNextBlock, RepLKBlock
from faltung.bench.results import Settings
from faltung.cli import demo_model, terminal
from faltung.cli.terminal import DeviceOption, duration
from faltung.conv import reference
from faltung.errors import needing_extra
from faltung.pictures.values import Pixels, rounded
from faltung.runtime import files

_GPU_BATCH = 64  # copies of the photograph; one would leave the card idle
_SLOPE_GAIN = 16  # A photograph's slopes are a few levels a pixel, which would look black.
_FILTERS = {
    "Gaussian blur": ("gaussian_filter", 4, 1),
    "motion blur": ("correlate", np.eye(15) / 15, 1),
    "edges": ("gaussian_gradient_magnitude", (1.5, 1.5, 0), _SLOPE_GAIN),
}


def demo(
    device: DeviceOption = "auto",
    picture: Annotated[
        Path, Option(help="Where to write the photograph, before and after each filter.")
    ] = Path("faltung-demo.png"),
    compile: Annotated[
        bool | None, Option(help="Whether to time the compilers too. By default, on a GPU.")
    ] = None,
) -> None:
    """Pass a photograph through two small networks and through filters, beside torch and SciPy."""
    from faltung.pictures import formats

    settings = Settings(terminal.resolve(device), quick=True)
    formats.by_ending(picture)
    files.check_writable("--picture", picture)
    with needing_extra("demo"):
        from skimage import data

    print(f"{machine.device_name(settings.device)}. The first run compiles kernels.\n", flush=True)
    photograph = data.chelsea()
    is_gpu = settings.device.type == "cuda"
    demo_model.show(photograph, settings, is_gpu if compile is None else compile)
    _show_network(photograph, settings)
    formats.write_photo(picture, _show_filters(photograph, settings))
    print(f"{picture} shows the photograph, and then what each filter made of it.")


def _show_network(pixels: Pixels, settings: Settings) -> None:
    """Before and after `faltung.convert`."""
    torch.manual_seed(0)
    photograph = (torch.tensor(pixels).movedim(-1, 0)[None] / 255).contiguous().to(settings.device)
    if settings.device.type == "cuda":
        photograph = photograph.repeat(_GPU_BATCH, 1, 1, 1)
    before = _network().to(settings.device)
    after = faltung.convert(copy.deepcopy(before))

    with machine.peer_at_its_best():
        lines = []
        for name, input in _layer_inputs(before, photograph):
            old, new = before.get_submodule(name), after.get_submodule(name)
            lines.append([name, *_describe(new, input), *_compare(old, new, input, settings)])
        lines.append(["whole network", "", "", *_compare(before, after, photograph, settings)])
    terminal.print_table(
        f"Forward and backward, float32, input {'x'.join(map(str, photograph.shape))}",
        ("layer", "filter", "algorithm"),
        ("torch", "faltung", "speed-up", "error"),
        lines,
    )
    print("The error is the largest relative difference from torch, in output and gradients.")
    print('Layers marked "torch" have no faster kernel here, and run as before.\n')


def _network() -> nn.Module:
    network = nn.Sequential()
    network.add_module("stem", nn.Conv2d(3, 48, 4, stride=4))
    network.add_module("convnext1", ConvNextBlock(48))
    network.add_module("replk1", RepLKBlock(48, taps=31))
    network.add_module("down", nn.Conv2d(48, 96, 2, stride=2))
    network.add_module("convnext2", ConvNextBlock(96))
    network.add_module("replk2", RepLKBlock(96, taps=31))
    return network


def _layer_inputs(network: nn.Module, photograph: Tensor) -> Iterator[tuple[str, Tensor]]:
    """What each convolution gets when the network sees the photograph."""
    inputs: dict[nn.Module, Tensor] = {}
    hooked = copy.deepcopy(network)
    layers = {name: m for name, m in hooked.named_modules() if isinstance(m, nn.Conv2d)}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0]}))
    with torch.no_grad():
        hooked(photograph)
    return ((name, inputs[layer]) for name, layer in layers.items())


def _describe(layer: nn.Module, input: Tensor) -> tuple[str, str]:
    options = (layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    choices = faltung.explain(faltung.conv2d, input, *options).values()
    algorithms = ", ".join(sorted({choice.algorithm for choice in choices}))
    return "x".join(map(str, layer.get_parameter("weight").shape[2:])), algorithms


def _compare(before: nn.Module, after: nn.Module, input: Tensor, settings: Settings) -> list[str]:
    input = input.detach().requires_grad_()
    with torch.no_grad():
        gradient = torch.randn_like(before(input))

    def both_ways(module: nn.Module) -> tuple[Tensor, ...]:
        output = module(input)
        return output, *torch.autograd.grad(output, (input, *module.parameters()), gradient)

    pairs = zip(both_ways(after), both_ways(before), strict=True)
    error = reference.worst(reference.error(new, old.detach().double()) for new, old in pairs)
    calls = [functools.partial(both_ways, module) for module in (before, after)]
    torch_time, time = timing.wall_times(calls, settings)
    return [duration(torch_time), duration(time), f"{torch_time / time:.1f}x", f"{error:.0e}"]


def _show_filters(pixels: Pixels, settings: Settings) -> Pixels:
    """Beside SciPy's. Returns a sheet of the photograph and the three results."""
    with needing_extra("demo"):
        import scipy.ndimage

    image = pixels.astype(np.float32)
    tensor = torch.tensor(image, device=settings.device)
    lines, panels = [], [pixels]
    for name, (function, argument, gain) in _FILTERS.items():
        theirs = functools.partial(getattr(scipy.ndimage, function), image, argument, axes=(0, 1))
        ours = functools.partial(getattr(ndimage, function), tensor, argument, axes=(0, 1))
        result = ours().numpy(force=True)
        scipy_time, time = timing.wall_times([theirs, ours], settings)
        figures = [duration(scipy_time), duration(time), f"{scipy_time / time:.1f}x"]
        lines.append([name, function, *figures, f"{np.abs(result - theirs()).max():.0e}"])
        panels.append(rounded(gain * result, pixels.dtype))
    terminal.print_table(
        f"Filters, float32 from 0 to 255, input {'x'.join(map(str, image.shape))}",
        ("filter", "function"),
        ("SciPy", "faltung", "speed-up", "largest difference"),
        lines,
    )
    return np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
