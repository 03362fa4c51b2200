"""What is measured: the tasks, the routes, and the jobs that pair them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from faltung.bench.models import networks
from faltung.runtime.layout import Shape

PEERS = ("eager", "torch.compile")
ROUTES = (*PEERS, "faltung.compile", "convert", "freeze")
REFERENCE = "reference"  # in place of a route, for the job whose results the others must give
USUAL = ("train:*", "infer:*")  # all but the extra tasks
# Where the channels lie. In 1D, torch has only the first format.
_FIRST, _LAST, _BOTH = ("first",), ("last",), ("first", "last")


class Task(NamedTuple):
    name: str  # which ends in that of a function in networks.py
    shape: Shape
    small_shape: Shape  # on a CPU, or with --quick
    peer_layouts: tuple[str, ...]  # both, where it is not certain which is the faster
    # Rough guesses, which only decide when a job starts.
    compile_seconds: int
    gigabytes: int

    @property
    def trains(self) -> bool:
        return "train:" in self.name

    def build(self) -> nn.Module:
        return getattr(networks, self.name.rpartition(":")[2].replace("-", "_"))()


_IMAGES, _MANY_IMAGES, _FEW_IMAGES = (128, 3, 224, 224), (256, 3, 224, 224), (4, 3, 64, 64)
_CUBE, _SMALL_CUBE = (128, 128, 128), (64, 32, 32)
TASKS = (
    Task("train:nnunet", (2, 1, *_CUBE), (1, 1, *_SMALL_CUBE), _BOTH, 70, 8),
    Task("train:segresnet", (1, 4, *_CUBE), (1, 4, 16, 16, 16), _BOTH, 60, 9),
    Task("train:mednext", (1, 1, *_CUBE), (1, 1, 32, 32, 32), _BOTH, 90, 12),
    Task("train:sd-vae", (8, 4, 32, 32), (1, 4, 4, 4), _BOTH, 70, 11),
    Task("train:hifigan", (16, 128, 80), (1, 8, 80), _FIRST, 45, 5),
    Task("train:resnet50", _IMAGES, _FEW_IMAGES, _LAST, 70, 7),
    Task("train:efficientnet_b0", _MANY_IMAGES, _FEW_IMAGES, _LAST, 100, 12),
    Task("train:convnext_tiny", _IMAGES, _FEW_IMAGES, _LAST, 60, 9),
    Task("infer:nnunet", (2, 1, *_CUBE), (1, 1, *_SMALL_CUBE), _BOTH, 25, 3),
    Task("infer:sd-vae", (1, 4, 128, 128), (1, 4, 8, 8), _BOTH, 35, 5),
    Task("infer:wan-vae", (1, 16, 3, 60, 104), (1, 16, 2, 2, 3), _BOTH, 260, 9),
    Task("infer:hifigan", (8, 800, 80), (1, 16, 80), _FIRST, 25, 2),
    Task("infer:resnet50", _IMAGES, _FEW_IMAGES, _LAST, 22, 2),
    Task("infer:efficientnet_b0", _IMAGES, _FEW_IMAGES, _LAST, 30, 2),
    Task("infer:convnext_tiny", _IMAGES, _FEW_IMAGES, _LAST, 25, 2),
    Task("extra-train:unet2d", (16, 3, 512, 512), (2, 3, 32, 32), _BOTH, 50, 7),
    Task("extra-train:unet3d", (2, 1, *_CUBE), (1, 1, *_SMALL_CUBE), _BOTH, 50, 3),
    Task("extra-train:esrgan", (16, 3, 64, 64), (1, 3, 8, 8), _LAST, 40, 3),
    Task("extra-infer:esrgan", (4, 3, 256, 256), (1, 3, 8, 8), _LAST, 20, 3),
    Task("extra-infer:taesd", (4, 4, 128, 128), (1, 4, 8, 8), _LAST, 20, 4),
    Task("extra-infer:dac", (8, 1024, 400), (1, 1024, 4), _FIRST, 25, 3),
)


class Job(NamedTuple):
    """The work of one process."""

    task: Task
    route: str
    layout: str

    @property
    def gigabytes(self) -> int:
        return self.task.gigabytes * (2 if self.route == REFERENCE else 1)


def jobs(tasks: Iterable[Task], routes: Sequence[str], layouts: Sequence[str]) -> list[Job]:
    """The longest first. A task's reference starts beside its first job, which waits for it."""
    wanted = [
        Job(task, route, layout)
        for task in tasks
        for route in routes
        if not (route == "freeze" and task.trains)
        for layout in _layouts(task, route, layouts)
    ]
    wanted.sort(key=lambda job: ("compile" in job.route, job.task.compile_seconds), reverse=True)
    pairs = ((Job(job.task, REFERENCE, "first"), job) for job in wanted)
    return list(dict.fromkeys(job for pair in pairs for job in pair))


def _layouts(task: Task, route: str, asked: Sequence[str]) -> Sequence[str]:
    if task.peer_layouts == _FIRST:
        return _FIRST
    return asked or (task.peer_layouts if route in PEERS else _LAST)
