"""`faltung filter`"""

import enum
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from faltung.cli import terminal
from faltung.cli.terminal import DeviceName, DeviceOption
from faltung.errors import ArgumentError
from faltung.pictures import effects, kernel_file, volumes
from faltung.pictures.effects import Effect
from faltung.pictures.picture import FORMATS, Picture
from faltung.runtime import files

_ONE = "The filter: give one"


class Mode(enum.StrEnum):
    REFLECT = "reflect"
    MIRROR = "mirror"
    NEAREST = "nearest"
    WRAP = "wrap"
    CONSTANT = "constant"


def _choice(*names: str, help: str, metavar: str | None = None) -> object:
    return Option(*names, help=help, metavar=metavar, rich_help_panel=_ONE)


def filter(
    source: Annotated[
        Path, Argument(metavar="IN", help="A PNG, JPEG, PGM, TIFF, .npy or Zarr, or a folder.")
    ],
    target: Annotated[
        Path, Argument(metavar="OUT", help="A file, whose ending gives its format, or a folder.")
    ],
    gaussian: Annotated[float | None, _choice(metavar="SIGMA", help="A Gaussian blur.")] = None,
    box: Annotated[int | None, _choice(metavar="SIZE", help="The mean over a square.")] = None,
    sobel: Annotated[bool, _choice("--sobel", help="The strength of edges.")] = False,
    sharpen: Annotated[bool, _choice("--sharpen", help="Subtract the Laplacian.")] = False,
    kernel: Annotated[
        Path | None, _choice(metavar="FILE", help="A text matrix of weights, a row to a line.")
    ] = None,
    mode: Annotated[Mode, Option(help="What lies past the edges.")] = Mode.REFLECT,
    dims: Annotated[
        int | None, Option(min=1, help="Filter so many last axes: 3 joins a TIFF's pages.")
    ] = None,
    device: DeviceOption = DeviceName.AUTO,
) -> None:
    """Filter an image, or a folder of them, keeping depth, colour profile and orientation."""
    effect = _effect(gaussian, box, sobel, sharpen, kernel)
    run = functools.partial(_filter_file, effect, mode.value, terminal.resolve(device), dims)
    if not source.is_dir() and not source.is_file():
        raise ArgumentError(f"there is no file or folder {source}")
    if source.is_dir() and not volumes.is_zarr(source):
        _filter_folder(run, source, target)
    else:
        if target.is_dir() and not volumes.is_zarr(target):
            target /= Path(os.path.abspath(source)).name
            if source.is_dir() and target.suffix.lower() != ".zarr":
                target = target.with_name(f"{target.name}.zarr")
        print(f"{target}: {run(source, target, terminal.tracked)}")


def _effect(
    gaussian: float | None, box: int | None, sobel: bool, sharpen: bool, kernel: Path | None
) -> Effect:
    if sum([gaussian is not None, box is not None, sobel, sharpen, kernel is not None]) != 1:
        raise ArgumentError("give one of --gaussian, --box, --sobel, --sharpen and --kernel")
    if gaussian is not None:
        return effects.gaussian(gaussian)
    if box is not None:
        return effects.box(box)
    if kernel is not None:
        return effects.kernel(kernel_file.read(kernel))
    return effects.sobel() if sobel else effects.sharpen()


def _filter_file(
    effect: Effect,
    mode: str,
    device: torch.device,
    dims: int | None,
    source: Path,
    target: Path,
    progress: Callable[[str, Any], Iterable[Any]] = lambda _, steps: steps,
) -> Picture:
    from faltung.pictures import read, streaming, write  # Other commands need not load the codecs.

    apply = functools.partial(effects.apply, effect, mode=mode, device=device)
    if streaming.takes(source, target):
        work = streaming.Work(apply, effect.depth, wraps=mode == Mode.WRAP)
        return streaming.run(work, source, target, dims, progress)
    files.check_writable("OUT", target)
    picture = read.read(source, dims)
    write.check(target, picture)
    picture = apply(picture)
    write.write(target, picture)
    return picture


def _filter_folder(run: Callable[[Path, Path], Picture], source: Path, target: Path) -> None:
    entries = sorted(path for path in source.iterdir() if not path.name.startswith("."))
    images = [path for path in entries if path.suffix.lower() in FORMATS and path.is_file()]
    if not images:
        raise ArgumentError(f"{source} holds no file that ends in {', '.join(FORMATS)}")
    is_taken = target.exists() and (not target.is_dir() or target.samefile(source))
    if is_taken or volumes.is_zarr(target):
        raise ArgumentError(f"IN is a folder, so OUT must be another folder, not {target}")
    target.mkdir(parents=True, exist_ok=True)
    filtered = terminal.each_file("Filtering", images, lambda path: run(path, target / path.name))
    done, others = sum(1 for _ in filtered), len(entries) - len(images)
    summary = f"{target}: {done} of {len(images)} images filtered"
    print(summary + f"; other files and folders left out: {others}" * bool(others))
    if done < len(images):
        raise typer.Exit(1)
