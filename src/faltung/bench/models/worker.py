"""The process of one job. It reports each finding at once, so that a crash loses only the rest."""

import contextlib
import faulthandler
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, nn

import faltung
from faltung.bench import machine, nets
from faltung.bench.models import kernels
from faltung.bench.models.tasks import REFERENCE, Job
from faltung.bench.results import Settings
from faltung.errors import needing_extra
from faltung.runtime import stopwatch, torch_compat
from faltung.runtime.layout import in_format

# Messages that ask something of the parent. Any other is a dict of findings.
STARTING, STARTED = "starting", "started"  # around the cold start
ALONE, DONE = "alone", "done"  # around a time when no other job may run
FINISHED = "finished"

_SECONDS = {"cuda": 0.4, "cpu": 1.0}  # of timed steps, during which all other jobs stand still
_OUTPUT_SAMPLES, _GRADIENT_SAMPLES = 100_003, 1009  # primes, so as to reach every channel

Step = Callable[[], Tensor]


def shape_and_dtype(job: Job, settings: Settings) -> tuple[tuple[int, ...], torch.dtype]:
    if settings.device.type != "cuda":
        return job.task.small_shape, torch.float32
    return job.task.small_shape if settings.quick else job.task.shape, torch.bfloat16


def _find_reference(job: Job, settings: Settings, parent: Connection) -> None:
    """Eager's results in a longer type, and in the job's own, which shows what rounding does."""
    _, dtype = shape_and_dtype(job, settings)
    longer = torch.float64 if dtype == torch.float32 else torch.float32
    found = {}
    for name, each in (("exact", longer), ("rounded", dtype)):
        model, input = _model_and_input(job, settings, each)
        found[name] = _samples(_step(model, model, input, each)(), model)
    parent.send(found)


def _measure(job: Job, settings: Settings, parent: Connection) -> None:
    device, (_, dtype) = settings.device, shape_and_dtype(job, settings)
    model, input = _model_and_input(job, settings, dtype)
    parent.send(STARTING)
    step = _step(model, _by_route(job.route, model, input), input, dtype)
    step()
    stopwatch.wait(device)
    parent.send(STARTED)
    parent.send({"samples": _samples(step(), model)})
    torch.cuda.empty_cache()  # The search for kernels has left large workspaces.

    with alone(parent):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        (time,) = stopwatch.wall_times([step], device, _SECONDS[device.type])
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    parent.send({"time": time, "peak_bytes": peak})

    # This comes last, since the profiler slows all later launches.
    activity = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler, alone(parent):
        for _ in range(2):  # During the first, the GPU finishes what other jobs have queued.
            stopwatch.wall_time(step, device)
    parent.send({"kernels": kernels.of_second_step(profiler.events(), device.type == "cuda")})


def _model_and_input(job: Job, settings: Settings, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """The same values in every process."""
    torch.manual_seed(0)
    with needing_extra("models"):
        model = job.task.build().to(settings.device)
    for parameter in model.parameters():
        if not parameter.any():  # as after training. `freeze` would drop a bias of zeros.
            nn.init.normal_(parameter, std=0.01)
    input = torch.randn(shape_and_dtype(job, settings)[0], device=settings.device)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        with torch.backends.cudnn.flags(enabled=False):  # whose search would take seconds
            nets.settle_batch_norms(model, input[:4])
    if not (job.task.trains and dtype == torch.bfloat16):
        model, input = model.to(dtype), input.to(dtype)
    if job.layout == "last":
        input = in_format(input, True)
        for layer in model.modules():
            if isinstance(layer, torch_compat.ConvNd):
                layer.weight.data = in_format(layer.weight.data, True)
    return model.train(job.task.trains), input


def _by_route(route: str, model: nn.Module, input: Tensor) -> Callable[[Tensor], Tensor]:
    match route:
        case "torch.compile":
            return torch.compile(model, dynamic=False)
        case "faltung.compile":
            return faltung.compile(model, dynamic=False)
        case "convert":
            return faltung.convert(model, channels_last=True)
        case "freeze":
            return faltung.freeze(model, input)
    return model


def _step(
    model: nn.Module, function: Callable[[Tensor], Tensor], input: Tensor, dtype: torch.dtype
) -> Step:
    @torch.no_grad()
    def infer() -> Tensor:
        return function(input)

    def train() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast(input.device.type, dtype, enabled=dtype != input.dtype):
            output = function(input)
        output.float().square().mean().backward()
        return output.detach()

    parameters = list(model.parameters())
    return train if model.training else infer


def _samples(output: Tensor, model: nn.Module) -> dict[str, Any]:
    """Values at even intervals, as NumPy arrays."""

    def of(tensor: Tensor, count: int) -> Tensor:
        count = min(count, tensor.numel())
        places = torch.arange(count, device=tensor.device) * tensor.numel() // count
        return tensor.flatten()[places].double()

    found = {"output": of(output, _OUTPUT_SAMPLES)}
    if model.training:
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        found["gradients"] = torch.cat([of(each, _GRADIENT_SAMPLES) for each in gradients])
    return {name: values.numpy(force=True) for name, values in found.items()}


@contextlib.contextmanager
def alone(parent: Connection) -> Iterator[None]:
    parent.send(ALONE)
    parent.recv()
    yield
    parent.send(DONE)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # A job that is stopped says where it was.
    parent = Connection(int(sys.argv[1]))
    job, settings = parent.recv()
    if job.route == REFERENCE:
        _find_reference(job, settings, parent)
    else:
        freezes = "compile" in job.route and not job.task.trains
        freezing = torch_compat.inductor_freezing() if freezes else contextlib.nullcontext()
        with machine.peer_at_its_best(), freezing:
            _measure(job, settings, parent)
    parent.send(FINISHED)


if __name__ == "__main__":
    main()
