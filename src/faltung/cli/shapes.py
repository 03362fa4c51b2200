"""`faltung shapes`"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import torch
import typer
from rich.console import Console
from rich.progress import Progress, TaskID
from typer import Argument, Option

from faltung import rbm
from faltung.cli import terminal
from faltung.cli.shape_reader import Reader, files_under, not_empty
from faltung.cli.terminal import DeviceName, DeviceOption
from faltung.errors import ArgumentError
from faltung.rbm import depth
from faltung.rbm.depth import View
from faltung.rbm.examples import UNKNOWN
from faltung.rbm.geometry import SIDE, Camera
from faltung.runtime import files
from faltung.shapes import folders, grids, views, writing
from faltung.shapes.volumes import Grids

app = typer.Typer(help="Recognise, complete and generate 3D shapes.", no_args_is_help=True)

Axis = Literal["x", "y", "z"]
# The lower and the upper half of x, of y and of z, as the picture shows them.
Half = Literal["back", "front", "left", "right", "bottom", "top"]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file that `shapes train` wrote.")]
Partial = Annotated[
    Path,
    Argument(metavar="IN", help="A depth image, a .json of views, a mesh, or -1 in a grid."),
]
Out = Annotated[Path, Argument(metavar="OUT", help="A .npy file or a mesh. A .png goes beside it.")]
Up = Annotated[
    Axis | None,
    Option(case_sensitive=False, help="The files' vertical axis: z, or y in GLB. Many OBJ have y."),
]
Key = Annotated[str | None, Option(help="The array to read from .npz and .mat files.")]
Intrinsics = Annotated[
    tuple[float, float, float, float] | None,
    Option(metavar="FX FY CX CY", help="The intrinsics of a depth image, in pixels."),
]
Missing = Annotated[
    Literal["unknown", "empty"],
    Option(help="What 0 means in a depth image: a sensor's hole, or a rendering's background."),
]
Elevation = Annotated[float, Option(min=-90, max=90, help="Degrees above the horizon.")]
Rotations = Annotated[int, Option(min=1, max=360, help="Views of each mesh, about the vertical.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="The same seed repeats a result.")]
Threshold = Annotated[float, Option(min=0, max=1, help="A voxel is set above this probability.")]


@app.command()
def train(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="With CLASS/train/*, CLASS/test/*.")],
    model: Annotated[Path, Argument(metavar="MODEL", help="The file to write.")],
    width: Annotated[float, Option(help="Multiplies the paper's filters and units.")] = 1.0,
    duration: Annotated[float, Option(help="Multiplies the paper's epochs.")] = 1.0,
    fine_tune: Annotated[int, Option(min=0, help="Epochs of training as a classifier.")] = 10,
    completion: Annotated[
        int | None, Option(min=0, help="Epochs of learning to complete: 80 times --duration.")
    ] = None,
    wake_sleep: Annotated[int, Option(min=0, help="Epochs of tuning as a generator.")] = 0,
    rotations: Rotations = 12,
    up: Up = None,
    key: Key = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Train 3D ShapeNets on meshes or grids. After a kill, the same command goes on."""
    files.check_writable("MODEL", model)
    if model.suffix.lower() in grids.ENDINGS:
        raise ArgumentError(f"MODEL must not be named as a shape is, like {model}")
    found, where = folders.collection(folder), terminal.resolve(device)
    names, generator = sorted(set(found.train.values())), torch.Generator().manual_seed(seed)
    scale: dict[str, Any] = {"width": width, "duration": duration}
    net = rbm.shapenets(len(names), class_names=names, generator=generator, **scale).to(where)

    reader = Reader(rotations, up, key)
    shapes = dict(terminal.each_file("Reading", list(found.train), reader.whole))
    if lost := set(names) - {found.train[path] for path in shapes}:
        raise ArgumentError(f"no file of the class {min(lost)} can be read")
    labels = [found.train[path] for path, each in shapes.items() for _ in _views(each)]
    voxels = torch.from_numpy(np.concatenate([_views(each) for each in shapes.values()]))
    print(f"{len(labels):,} grids of {len(names)} classes{_skipped(len(shapes), len(found.train))}")
    del shapes

    tunings: list[tuple[Callable[..., object], int]] = [
        (net.fine_tune, fine_tune),
        (net.wake_sleep, wake_sleep),
        (net.tune_completion, math.ceil(80 * duration) if completion is None else completion),
    ]
    checkpoints = [model.with_name(f"{model.name}.checkpoint-{run}") for run in (1, 2, 3, 4)]
    if checkpoints[0].exists():
        print(f"going on from {checkpoints[0]}")
    with _showing_stages() as show:
        run: dict[str, Any] = {"generator": generator, "progress": show}
        net.fit(voxels, labels, checkpoint=checkpoints[0], **run)
        for (tune, epochs), checkpoint in zip(tunings, checkpoints[1:], strict=True):
            if epochs:
                tune(voxels, labels, epochs=epochs, checkpoint=checkpoint, **run)
    net.save(model)
    for checkpoint in checkpoints:
        checkpoint.unlink(missing_ok=True)
    print(f"{model}: written")
    if found.test:
        _test(net, found.test, reader)


@app.command()
def classify(
    model: Model,
    paths: Annotated[
        list[Path], Argument(metavar="IN...", help="Shapes, their folders, or views.")
    ],
    rotations: Rotations = 12,
    up: Up = None,
    key: Key = None,
    camera: Intrinsics = None,
    missing: Missing = "unknown",
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Print the likeliest class of each shape, and its probability."""
    net, found = _load(model, device), files_under(paths)
    reader = Reader(rotations, up, key, camera, missing)
    read = terminal.each_file("Reading", found, lambda p: not_empty(p, reader.partial(p)[0]))
    answers = [(path, _probabilities(net, each, seed)) for path, each in read]
    for path, probabilities in answers:
        _print_classes(net, path, probabilities)
    if len(answers) < len(found):
        raise typer.Exit(1)


@app.command()
def complete(
    model: Model,
    source: Partial,
    target: Out,
    hide: Annotated[Half | None, Option(help="Treat this half as unknown too.")] = None,
    threshold: Threshold = 0.5,
    up: Up = None,
    key: Key = None,
    camera: Intrinsics = None,
    missing: Missing = "unknown",
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Fill in the unknown voxels of a shape."""
    writing.check_writable(target)
    net, reader = _load(model, device), Reader(1, up, key, camera, missing)
    partial = not_empty(source, reader.partial(source)[0])[:, 0]
    if any(out.exists() and out.samefile(source) for out in (target, writing.picture_path(target))):
        raise ArgumentError(f"OUT must not be IN, or {source} would be lost")
    if hide is not None:
        axis, half = divmod(get_args(Half).index(hide), 2)
        np.split(partial, 2, axis + 1)[half][:] = UNKNOWN
    if not (is_unknown := partial == UNKNOWN).any():
        raise ArgumentError(f"all of {source} is known; mark voxels with {UNKNOWN}, or give --hide")
    voxels, posterior = net.complete(partial, generator=_generator(net, seed))
    occupied = np.where(is_unknown, voxels.cpu().numpy() > threshold, partial == 1)
    _print_classes(net, source, posterior)
    _write(target, occupied, is_unknown)


@app.command()
def next_view(
    model: Model,
    source: Partial,
    candidates: Annotated[int, Option(min=1, max=72, help="Evenly about the vertical.")] = 8,
    elevation: Elevation = 30,
    up: Up = None,
    key: Key = None,
    camera: Intrinsics = None,
    missing: Missing = "unknown",
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Rank places for the camera by how much each should tell about the class."""
    net = _load(model, device)
    partial, placement = Reader(1, up, key, camera, missing).partial(source)
    if len(partial) > 1 or not (partial == UNKNOWN).any():
        raise ArgumentError(f"{source} must show one shape, with voxels that are unknown")
    azimuths = np.linspace(0, 360, candidates, endpoint=False)
    cameras = [Camera.orbiting(azimuth, elevation, placement) for azimuth in azimuths]
    best = net.next_best_view(partial, cameras, placement, generator=_generator(net, seed))
    print("azimuth\televation\tx\ty\tz\tgain")
    for index in best.gains.argsort(stable=True, descending=True).tolist():
        x, y, z = np.roll(cameras[index].position, -views.turns_to_z(up or "z"))
        place = f"{azimuths[index]:g}\t{elevation:g}\t{x:z.3f}\t{y:z.3f}\t{z:z.3f}"
        print(f"{place}\t{best.gains[index]:.4f}")


@app.command()
def render(
    source: Annotated[Path, Argument(metavar="IN", help="A mesh or a grid.")],
    target: Annotated[Path, Argument(metavar="OUT", help="A .json file. Images go beside it.")],
    azimuth: Annotated[list[float], Option(help="Degrees from x towards y, once for each view.")],
    elevation: Elevation = 30,
    up: Up = None,
    key: Key = None,
) -> None:
    """Make depth images of a shape, and the file of their cameras."""
    voxels = Reader(1, up, key).whole(source)
    if len(voxels) > 1:
        raise ArgumentError(f"{source} must hold one shape, not {len(voxels)}")
    cameras = [Camera.orbiting(each, elevation) for each in azimuth]
    views.write_renderings(target, [View(depth.render(voxels[0, 0], c), c) for c in cameras])
    print(f"{target} and its images: written")


@app.command()
def similar(
    model: Model,
    query: Annotated[Path, Argument(metavar="QUERY", help="A mesh or a grid.")],
    paths: Annotated[list[Path], Argument(metavar="IN...", help="Meshes, grids or folders.")],
    count: Annotated[int, Option(min=1, help="Of shapes to print.")] = 5,
    rotations: Rotations = 12,
    up: Up = None,
    key: Key = None,
    device: DeviceOption = "auto",
) -> None:
    """Print the shapes that are most like one, and the distances of their features."""
    net, found = _load(model, device), files_under(paths)
    if len(turned := Reader(rotations, up, key).whole(query)) > 1:
        raise ArgumentError(f"{query} must hold one shape, not {len(turned)}")
    gallery = dict(terminal.each_file("Reading", found, Reader(1, up, key).whole))
    names = [name for path, each in gallery.items() for name in _names(path, len(each))]
    if names:
        voxels = np.concatenate([_views(each) for each in gallery.values()])
        indices, distances = net.retrieve(turned[0], voxels, len(names))
        nearest = distances.gather(1, indices.argsort()).amin(0)  # over the query's rotations
        for index in nearest.argsort(stable=True)[:count].tolist():
            print(f"{names[index]}\t{nearest[index]:.3f}")
    if len(gallery) < len(set(found)):
        raise typer.Exit(1)


@app.command()
def sample(
    model: Model,
    name: Annotated[str, Argument(metavar="CLASS", help="As its folder was called.")],
    target: Out,
    count: Annotated[int, Option(min=1, max=10_000, help="Of shapes.")] = 8,
    steps: Annotated[int | None, Option(min=1, help="Of Gibbs sampling.")] = None,
    all_layers: Annotated[bool, Option(help="Pass down and up between steps.")] = False,
    threshold: Threshold = 0.5,
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Generate new shapes of a class."""
    writing.check_writable(target)
    net = _load(model, device)
    chain: dict[str, Any] = {"steps": steps, "mean_field": True, "all_layers": all_layers}
    voxels = net.sample(name, count, generator=_generator(net, seed), **chain)
    _write(target, voxels[:, 0].cpu().numpy() > threshold, None)


def _load(model: Path, device: DeviceName) -> rbm.DeepBeliefNet:
    net = rbm.load(model)
    if net.layers[0].visible_shape != (1, SIDE, SIDE, SIDE) or not net.class_names:
        raise ArgumentError(f"{model} is no network with classes for grids of {SIDE}³")
    return net.to(terminal.resolve(device))


def _generator(net: rbm.DeepBeliefNet, seed: int) -> torch.Generator:
    return torch.Generator(next(net.parameters()).device).manual_seed(seed)


def _views(shapes: Grids) -> Grids:
    return shapes.reshape(-1, *shapes.shape[2:])


def _skipped(read: int, found: int) -> str:
    return f"; unreadable files skipped: {found - read} of {found}" * (read < found)


def _probabilities(net: rbm.DeepBeliefNet, shapes: Grids, seed: int = 0) -> torch.Tensor:
    """The mean over the views of each shape."""
    probabilities = net.predict_proba(_views(shapes), generator=_generator(net, seed))
    return probabilities.unflatten(0, shapes.shape[:2]).mean(1)


def _test(net: rbm.DeepBeliefNet, classes: dict[Path, str], reader: Reader) -> None:
    by_file = [
        [net.class_names[index] == classes[path] for index in _probabilities(net, each).argmax(1)]
        for path, each in terminal.each_file("Reading", list(classes), reader.whole)
    ]
    right, count = sum(map(sum, by_file)), sum(map(len, by_file))
    print(f"test shapes right: {right:,} of {count:,}{_skipped(len(by_file), len(classes))}")


def _names(path: Path, count: int) -> list[str]:
    return [f"{path}[{index}]" if count > 1 else str(path) for index in range(count)]


def _print_classes(net: rbm.DeepBeliefNet, path: Path, probabilities: torch.Tensor) -> None:
    for name, row in zip(_names(path, len(probabilities)), probabilities, strict=True):
        print(f"{name}\t{net.class_names[row.argmax()]}\t{row.max():.3f}")


def _write(target: Path, occupied: Any, guessed: Any) -> None:
    writing.write(target, occupied, guessed)
    print(f"{target} and {writing.picture_path(target)}: written")


@contextlib.contextmanager
def _showing_stages() -> Iterator[Callable[[rbm.Progress], None]]:
    """A bar for each stage, and for a log a line when it ends."""
    bars: dict[str, TaskID] = {}

    def show(now: rbm.Progress) -> None:
        if now.stage not in bars:
            bars[now.stage] = progress.add_task(now.stage, total=now.steps)
        progress.update(bars[now.stage], completed=now.step)
        if now.step == now.steps:
            print(f"{now.stage}: loss {now.loss:.4f}", file=sys.stderr)

    with Progress(console=Console(stderr=True), transient=True) as progress:
        yield show
