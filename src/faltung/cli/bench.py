"""`faltung bench`"""

import collections
import dataclasses
import enum
import fnmatch
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from typer import Argument, Option

from faltung.bench import (
    binary,
    cost_sweep,
    dense,
    depthwise,
    fft,
    filters,
    layers,
    local,
    machine,
    nets,
    norms,
    rbm,
    results,
    runtimes,
    tile_sweep,
    winograd,
)
from faltung.bench.layer import Layer
from faltung.bench.models import tasks as model_tasks
from faltung.bench.results import Row, Settings, Task
from faltung.cli import bench_models, terminal
from faltung.cli.terminal import DeviceOption, Dtype, duration, parse_shape
from faltung.errors import ArgumentError, not_installed
from faltung.ndimage.problem import MOST_HOST_TAPS
from faltung.runtime import files

Family = Literal[
    "depthwise",
    "dense",
    "local",
    "winograd",
    "fft",
    "norms",
    "filter",
    "binary",
    "rbm",
    "models",
    "nets",
]


class _Own(NamedTuple):
    """The options that describe a layer of one's own."""

    filter: int | None
    stride: int | None
    dilation: int | None
    multiplier: int | None
    outputs: int | None
    groups: int | None
    dtype: Dtype | None


_FAMILIES_OF_OPTIONS = {
    "multiplier": ("depthwise",),
    "outputs": ("dense", "local", "winograd", "binary"),
    "groups": ("dense",),
}
_TASKS: dict[Family, Callable[[Settings], list[Task]]] = {
    "depthwise": depthwise.tasks,
    "dense": dense.tasks,
    "local": local.tasks,
    "winograd": winograd.tasks,
    "fft": fft.tasks,
    "norms": norms.tasks,
    "nets": lambda settings: nets.tasks(settings) + runtimes.tasks(settings),
    "filter": filters.tasks,
    "binary": binary.tasks,
    "rbm": rbm.tasks,
}
_OWN = "A layer, or with filter an image, of your own"
_MODELS = "With models"
Named = TypeVar("Named", Task, model_tasks.Task)
# Typer takes a list of choices only as an enumeration.
_Route = enum.StrEnum("_Route", {name: name for name in model_tasks.ROUTES})  # type: ignore[misc]
_Layout = enum.StrEnum("_Layout", ["first", "last"])


def _own_number(help: str) -> object:
    return Option(min=1, max=2**20, help=help, rich_help_panel=_OWN)


def bench(
    family: Annotated[Family | None, Argument(help="If left out, all but models.")] = None,
    case: Annotated[
        list[str] | None, Option(help="Only cases with this name, or a pattern such as 'med*'.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Smaller inputs, and fewer repeats.")] = False,
    json: Annotated[Path | None, Option(help="Also record the rows in this file.")] = None,
    device: DeviceOption = "auto",
    is_sweep: Annotated[
        bool, Option("--sweep", help="Every tile of filter; many layers of another family.")
    ] = False,
    own_kernels: Annotated[
        bool, Option("--own-kernels", help="With dense: also where 'auto' would pick torch.")
    ] = False,
    shape: Annotated[
        str | None, Option(help="The input's, such as 32x64x56x56.", rich_help_panel=_OWN)
    ] = None,
    filter: Annotated[int | None, _own_number("Taps along each axis; 3 if left out.")] = None,
    stride: Annotated[int | None, _own_number("Along each axis.")] = None,
    dilation: Annotated[int | None, _own_number("Along each axis.")] = None,
    multiplier: Annotated[int | None, _own_number("Outputs for each input channel.")] = None,
    outputs: Annotated[int | None, _own_number("Channels, of any but a depthwise layer.")] = None,
    groups: Annotated[int | None, _own_number("With dense.")] = None,
    dtype: Annotated[
        Dtype | None,
        Option(
            help="If left out: float32 on a CPU or with winograd, else bfloat16.",
            rich_help_panel=_OWN,
        ),
    ] = None,
    route: Annotated[
        list[_Route] | None, Option(help="Only these routes.", rich_help_panel=_MODELS)
    ] = None,
    layout: Annotated[
        list[_Layout] | None,
        Option(help="Only with channels first, or last.", rich_help_panel=_MODELS),
    ] = None,
    jobs: Annotated[
        int | None,
        Option(min=1, help="Processes at once; one a core if left out.", rich_help_panel=_MODELS),
    ] = None,
    time_limit: Annotated[
        int | None, Option(min=1, help="Seconds for the whole run.", rich_help_panel=_MODELS)
    ] = None,
) -> None:
    """Time faltung beside PyTorch, CuPy, OpenCV or SciPy, after checking each result."""
    settings = Settings(terminal.resolve(device), quick)
    if json is not None:
        files.check_writable("--json", json)
    if own_kernels and family != "dense":
        raise ArgumentError("--own-kernels goes with dense: faltung bench dense --own-kernels")
    algorithm = "implicit_gemm" if own_kernels else "auto"
    own = _Own(filter, stride, dilation, multiplier, outputs, groups, dtype)
    if family == "models" and not (shape or is_sweep or any(own)):
        chosen = _matching(model_tasks.TASKS, case or model_tasks.USUAL)
        return _bench_models(chosen, route, layout, jobs, time_limit, settings, json)
    if family != "models" and (route or layout or jobs or time_limit):
        raise ArgumentError("--route, --layout, --jobs and --time-limit go with models")
    if family == "filter" and (shape or is_sweep):
        if any(own._replace(filter=None)):
            raise ArgumentError("an image of your own takes --shape and --filter, and no more")
        tasks = [_own_image(shape, filter or 3, is_sweep, settings)]
    elif is_sweep and (family not in ("depthwise", "dense", "winograd", "fft") or shape):
        raise ArgumentError(
            "--sweep goes with filter, or with depthwise, dense, winograd or fft and no --shape"
        )
    elif shape is not None:
        tasks = [_own_layer(family or "depthwise", shape, own, algorithm, settings)]
    elif any(own):
        raise ArgumentError("a layer of your own needs --shape, such as --shape 32x64x56x56")
    elif family == "dense" and settings.device.type != "cuda":
        raise ArgumentError("dense needs a GPU; on a CPU, nets and winograd time such layers")
    elif is_sweep:
        tasks = cost_sweep.tasks(str(family), settings)
    elif family == "dense":
        tasks = dense.tasks(settings, algorithm)
    else:
        names = [family] if family else list(_TASKS)
        tasks = [task._replace(family=name) for name in names for task in _TASKS[name](settings)]
    tasks = _with_peers(_matching(tasks, case or ["*"]), settings, may_leave_out=family is None)

    described = _introduce(settings)
    rows: list[Row] = []
    for measured in _measure(tasks, family or "depthwise"):
        _show(measured)
        rows += measured
        if json is not None:  # after each case, so that an interrupted run keeps what it has
            results.save(json, described, settings, rows)
    if any(row.time is None for row in rows):
        print("Some results were wrong, and have no time.")
        raise typer.Exit(1)


def _introduce(settings: Settings) -> dict[str, str]:
    described = {"device": machine.device_name(settings.device), **machine.versions()}
    print(", ".join(f"{name} {value}" for name, value in described.items()), end="\n\n")
    return described


def _bench_models(
    tasks: list[model_tasks.Task],
    routes: list[_Route] | None,
    layouts: list[_Layout] | None,
    most_at_once: int | None,
    seconds: int | None,
    settings: Settings,
    json: Path | None,
) -> None:
    names = [*map(str, routes or model_tasks.ROUTES)]
    if not (jobs := model_tasks.jobs(tasks, names, [*map(str, layouts or ())])):
        raise ArgumentError("--route freeze needs a task of inference, such as --case 'infer:*'")
    described = _introduce(settings)

    def record(rows: Sequence[object]) -> None:
        if json is not None:
            results.save(json, described, settings, rows)

    most_at_once = most_at_once or torch.get_num_threads()
    if not bench_models.measure(jobs, settings, most_at_once, seconds or math.inf, record):
        print("Some jobs failed. With --json, their rows keep the tracebacks.")
        raise typer.Exit(1)


def _own_layer(family: Family, shape: str, own: _Own, algorithm: str, settings: Settings) -> Task:
    if family in ("models", "nets", "norms", "rbm"):
        raise ArgumentError(f"--shape describes a layer, so it does not go with {family}")
    for option, families in _FAMILIES_OF_OPTIONS.items():
        if getattr(own, option) and family not in families:
            raise ArgumentError(f"--{option} goes with {' or '.join(families)}, not with {family}")
    takes_half = settings.device.type == "cuda" and family != "winograd"
    dtype = own.dtype or ("bfloat16" if takes_half else "float32")
    sizes = (own.filter or 3, own.stride or 1, own.dilation or 1, own.multiplier or 1)
    wanted = "batch, channels and one to three sizes, such as 32x64x56x56"
    layer = Layer("custom", parse_shape(shape, 3, 5, wanted), *sizes, getattr(torch, dtype))
    if family != "depthwise":
        channels = (layer.input_shape[1], own.outputs or layer.input_shape[1])
        if math.gcd(*channels) % (groups := own.groups or 1):
            raise ArgumentError(
                f"--groups {groups} must divide both counts of channels, {channels}"
            )
        layer = layer._replace(outputs=channels[1], groups=groups, algorithm=algorithm)
        layer = layer._replace(is_local=family == "local")
    _check_room(shape, layer.bytes_to_measure, settings)
    if family == "binary" and (len(layer.input_shape) != 4 or own.dtype):
        raise ArgumentError("binary takes a --shape such as 8x256x14x14, and no --dtype")
    if family == "winograd":
        winograd.check(layer := layer._replace(algorithm="winograd"))
    measures = {"binary": binary.measure, "local": local.measure, "winograd": winograd.measure}
    measure = measures.get(family, layers.measure)
    return Task(layer.name, functools.partial(measure, layer, settings))


def _own_image(shape: str | None, taps: int, is_sweep: bool, settings: Settings) -> Task:
    sizes = filters.usual_shape(settings)
    if shape is not None:
        sizes = parse_shape(shape, 2, 3, "the two or three sizes of an image, such as 1080x1920")
        _check_room(shape, filters.BYTES_PER_ELEMENT * math.prod(sizes), settings)
    if taps ** len(sizes) > MOST_HOST_TAPS:
        raise ArgumentError(
            f"--filter {taps} makes more than the {MOST_HOST_TAPS:,} taps timed here"
        )
    case = filters.Case("custom", sizes, taps)
    return (tile_sweep if is_sweep else filters).task(case, settings)


def _check_room(shape: str, needed: int, settings: Settings) -> None:
    if needed > (present := machine.memory_bytes(settings.device)):
        raise ArgumentError(
            f"--shape {shape} needs about {needed >> 30:,} GiB with this filter and the "
            f"reference, and the device has {present >> 30:,}"
        )


def _matching(tasks: Sequence[Named], patterns: Sequence[str]) -> list[Named]:
    names = [task.name for task in tasks]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ArgumentError(f"--case {pattern!r} matches none of {', '.join(names)}")
    return [task for task in tasks if any(fnmatch.fnmatch(task.name, p) for p in patterns)]


def _with_peers(tasks: list[Task], settings: Settings, may_leave_out: bool) -> list[Task]:
    """Those whose peers are installed. It is an error if that leaves none."""
    missing = {task: error for task in tasks if (error := _missing_peer(task, settings))}
    if missing and (not may_leave_out or len(missing) == len(tasks)):
        raise next(iter(missing.values()))
    for family, count in collections.Counter(task.family for task in missing).items():
        error = next(missing[task] for task in missing if task.family == family)
        is_whole = count == sum(task.family == family for task in tasks)
        print(f"Leaving out {family if is_whole else f'part of {family}'}: {error}")
    return [task for task in tasks if task not in missing]


def _missing_peer(task: Task, settings: Settings) -> ModuleNotFoundError | None:
    requirement = "'faltung[bench]'"
    if task.family == "filter" and settings.device.type == "cuda":
        modules, requirement = ["cupy"], f"cupy-cuda{str(torch.version.cuda).split('.')[0]}x"
    elif task.name.startswith(("fftconvolve", "patches")):
        modules = ["scipy"]
    else:
        modules = {"filter": ["cv2", "scipy"], "nets": ["timm"]}.get(task.family, [])
    absent = [module for module in modules if not importlib.util.find_spec(module)]
    return not_installed(absent[0], requirement) if absent else None


def _measure(tasks: list[Task], family: str) -> Iterator[list[Row]]:
    """`family` is for the tasks that name none."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
    for done, task in enumerate(tasks):
        # A thread that redrew the line would take turns with the code being timed.
        progress = Progress(*columns, console=console, auto_refresh=False, transient=True)
        progress.add_task(f"Measuring {task.name}", total=len(tasks), completed=done)
        with progress, machine.peer_at_its_best():
            torch.manual_seed(0)
            measured = task.measure()
        torch.cuda.empty_cache()  # CuPy could not have what torch keeps.
        if measured:
            yield [dataclasses.replace(row, family=task.family or family) for row in measured]


def _show(rows: list[Row]) -> None:
    title = f"{rows[0].case}: {rows[0].shape}, {rows[0].dtype}"
    peer = rows[0].peer if len({row.peer for row in rows}) == 1 else "peer"
    figures = ("faltung", peer, "speed-up", "of floor", "error")
    terminal.print_table(title, ("layout", "step", "algorithm"), figures, map(_cells, rows))


def _cells(row: Row) -> list[str]:
    return [
        row.layout,
        row.step,
        row.algorithm,
        "wrong" if row.time is None else duration(row.time),
        duration(row.peer_time),
        row.speedup_text,
        f"{row.floor_time / row.time:.0%}" if row.floor_time and row.time else "",
        "" if row.error is None else f"{row.error:.0e}",
    ]
