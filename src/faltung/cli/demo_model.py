"""The first part of `faltung demo`: a whole U-Net by each route."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import faltung
from faltung.bench import machine, timing
from faltung.bench.results import Settings
from faltung.cli import terminal
from faltung.cli.terminal import duration
from faltung.conv import reference
from faltung.pictures.values import Pixels

_GPU_BATCH = 32  # copies of the photograph; one would leave the card idle
_GPU_CROP, _CPU_CROP = (296, 448), (128, 192)


class UNet(nn.Module):
    """With the group norms, SiLUs and upsampling of a diffusion model."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.top, self.bottom = _block(3, width), _block(width, 2 * width, stride=2)
        self.up = nn.Conv2d(2 * width, width, 3, padding=1)
        self.join, self.head = _block(2 * width, width), nn.Conv2d(width, 3, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.top(image)
        wide = self.up(F.interpolate(self.bottom(skip), scale_factor=2.0))
        return self.head(self.join(torch.cat([skip, wide], 1)))


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GroupNorm(8, outputs), nn.SiLU()),
    )


@torch.no_grad()
def show(pixels: Pixels, settings: Settings, compiles: bool) -> None:
    torch.manual_seed(0)
    is_gpu = settings.device.type == "cuda"
    (rows, columns), batch = (_GPU_CROP, _GPU_BATCH) if is_gpu else (_CPU_CROP, 1)
    dtype = torch.bfloat16 if is_gpu else torch.float32
    photograph = torch.tensor(pixels[:rows, :columns]).movedim(-1, 0) / 255
    input = photograph.to(settings.device, dtype).repeat(batch, 1, 1, 1)
    model = UNet().to(settings.device, dtype).eval()
    exact = copy.deepcopy(model).double()(input[:1].double())

    with machine.peer_at_its_best():
        routes: dict[str, Callable[[Tensor], Tensor]] = {
            "torch": model,
            "faltung.convert": faltung.convert(copy.deepcopy(model), channels_last=True),
            "faltung.freeze": faltung.freeze(model, input),
        }
        print(f"{routes['faltung.freeze']!r}\n", flush=True)
        if compiles:
            routes["torch.compile"] = torch.compile(model, dynamic=False)
            routes["faltung.compile"] = faltung.compile(model, dynamic=False)
        errors = [reference.error(route(input)[:1], exact) for route in routes.values()]
        calls = [functools.partial(route, input) for route in routes.values()]
        times = timing.wall_times(calls, settings)
    shape = "x".join(map(str, input.shape))
    terminal.print_table(
        f"Inference of that U-Net, {str(dtype).removeprefix('torch.')}, input {shape}",
        ("route",),
        ("time", "speed-up", "error"),
        (
            [name, duration(time), f"{times[0] / time:.1f}x", f"{error:.0e}"]
            for name, time, error in zip(routes, times, errors, strict=True)
        ),
    )
    print("The error is relative to the result in float64.\n")
