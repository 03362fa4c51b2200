"""Published models at their default settings, with random weights, by each route against eager.

    python benchmarks/real_models.py benchmarks/results/real-models-cpu.json [NAME ...]

It needs the extra `models`, and takes a GPU if there is one. Each model has a process. They get
ready side by side, and are timed one at a time. Given names, it keeps the file's other rows.
"""

import argparse
import collections
import copy
import functools
import importlib
import json
import os
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import faltung
from faltung.bench import machine
from faltung.bench.models import processes, worker
from faltung.bench.nets import settle_batch_norms
from faltung.bench.results import Settings
from faltung.conv import Route, reference
from faltung.graph import compiled
from faltung.profiling import survey
from faltung.profiling.rehearsal import Rehearsal, tensors_in
from faltung.runtime import stopwatch

SECONDS = {"cpu": 12.0, "cuda": 1.2}  # for the routes of one model together
CONVOLUTION = re.compile(r"conv(_transpose)?\dd|convolution")


class Model(NamedTuple):
    maker: str  # a class or a function, with its package
    arguments: tuple
    cpu_shape: tuple
    gpu_shape: tuple
    method: str = "forward"
    more_inputs: tuple = ()


def of_timm(name):
    return Model("timm.create_model", (name,), (1, 3, 224, 224), (64, 3, 224, 224))


def of_torchvision(name):
    return of_timm(name)._replace(maker="torchvision.models.get_model")


def of_monai(name, side, *arguments):
    return Model(f"monai.networks.nets.{name}", arguments, (1, 1, *[side] * 3), (2, 1, 96, 96, 96))


def of_transformers(name, cpu_shape, gpu_shape, **settings):
    return Model(f"transformers.{name}", (settings,), cpu_shape, gpu_shape)


def decoder(name, cpu_shape, gpu_shape):
    return Model(f"diffusers.{name}", (), cpu_shape, gpu_shape, "decode")


TIMM = ("tf_efficientnet_b0", "mobilenetv3_large_100", "nf_resnet26", "convnext_tiny", "resnet50")
TORCHVISION = ("regnet_y_400mf", "shufflenet_v2_x1_0", "mobilenet_v2", "vgg11_bn")
MODELS = {  # Those that take longest to compile come first.
    "diffusers UNet2DModel": Model(
        "diffusers.UNet2DModel", (), (1, 3, 16, 16), (8, 3, 64, 64), more_inputs=(500,)
    ),
    "diffusers AutoencoderKLWan": decoder(
        "AutoencoderKLWan", (1, 16, 1, 4, 4), (1, 16, 1, 60, 104)
    ),
    "diffusers AutoencoderKL": decoder("AutoencoderKL", (1, 4, 48, 48), (8, 4, 64, 64)),
    "diffusers AutoencoderTiny": decoder("AutoencoderTiny", (1, 4, 16, 16), (4, 4, 64, 64)),
    "transformers MambaModel": of_transformers(
        "MambaModel", (1, 16), (64, 16), num_hidden_layers=4
    ),
    "transformers EncodecModel": of_transformers("EncodecModel", (1, 1, 24000), (8, 1, 96000)),
    "transformers SpeechT5HifiGan": of_transformers("SpeechT5HifiGan", (1, 32, 80), (8, 400, 80)),
    "transformers SegformerModel": of_transformers(
        "SegformerModel", (1, 3, 256, 256), (8, 3, 512, 512)
    ),
    "MONAI MedNeXt": of_monai("MedNeXt", 32),
    "MONAI SegResNet": of_monai("SegResNet", 48),
    "MONAI BasicUNet": of_monai("BasicUNet", 32),
    "MONAI UNet": of_monai("UNet", 64, 3, 1, 2, (16, 32, 64, 128), (2, 2, 2)),
    **{f"timm {name}": of_timm(name) for name in TIMM},
    **{f"torchvision {name}": of_torchvision(name) for name in TORCHVISION},
}


class Job(NamedTuple):
    name: str
    gigabytes: int = 3  # a rough guess, which only decides when it starts


def build(entry, device):
    """The model and its inputs. A process imports only the package that it needs."""
    torch.manual_seed(0)
    package, _, name = entry.maker.rpartition(".")
    make, arguments = getattr(importlib.import_module(package), name), entry.arguments
    if package == "transformers":
        arguments = [make.config_class(**arguments[0])]
    model = make(*arguments).to(device).eval()
    shape = entry.cpu_shape if device.type == "cpu" else entry.gpu_shape
    input = (torch.randint(1000, shape) if name == "MambaModel" else torch.randn(shape)).to(device)
    if package.startswith("monai"):
        input = importlib.import_module("monai.data").MetaTensor(input)
    awaken(model)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
        settle_batch_norms(model, input)
    return model, [input, *entry.more_inputs]


def awaken(model):
    """Fresh gains and codebooks are zero or tiny, which would hide layers from a comparison."""
    for name, tensor in model.state_dict().items():
        is_scale = tensor.is_floating_point() and not name.endswith(("bias", "running_mean"))
        if is_scale and tensor.numel() and tensor.abs().max() < 1e-5:
            tensor.uniform_(-0.5, 0.5)


def reached(function, inputs):
    """The convolutions that come to faltung, and those of them that run on our kernels."""
    seen = survey.convolutions(Rehearsal.of(function, inputs, {}))
    seen = [each for each in seen if each.route != Route.UNREACHED]
    return len(seen), sum(each.explain()["forward"].algorithm != "torch" for each in seen)


def count_in_torch(call):
    activities = [torch.profiler.ProfilerActivity.CPU]  # That of a GPU would slow later launches.
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        call()
    return sum(event.name == "aten::convolution" for event in profiler.events())


def difference(result, expected):
    pairs = zip(tensors_in(result), tensors_in(expected), strict=True)
    return max(float((a.double() - b.double()).norm() / b.double().norm()) for a, b in pairs)


def counting_backend(real, counts):
    """Each run of a graph adds the convolutions that it was given."""

    def backend(module, inputs):
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        targets = (node.target for graph in graphs for node in graph.nodes)
        count = sum(bool(CONVOLUTION.fullmatch(getattr(each, "__name__", ""))) for each in targets)
        run = real(module, inputs)

        def counted(*given):
            counts["compile"] += count
            return run(*given)

        return counted

    return backend


@torch.no_grad()
def measure(entry, device, parent):
    """It reports the routes that are quickly ready first, in case time runs out."""
    model, inputs = build(entry, device)

    def method_of(module):
        return module if entry.method == "forward" else getattr(module, entry.method)

    def in_route(route, work):
        with faltung.enable() if route == "enable" else faltung.disable():
            return work(functools.partial(functions[route], *inputs))

    def timed(call):
        call()  # Routes that share a model would otherwise warm the host's caches for each other.
        return stopwatch.wall_time(call, device)

    def compare(seconds):
        results = {route: in_route(route, lambda call: call()) for route in functions}
        errors = {route: difference(each, results["torch"]) for route, each in results.items()}
        with worker.alone(parent):
            watches = [functools.partial(in_route, route, timed) for route in functions]
            times = stopwatch.medians(watches, seconds)
        torch.cuda.empty_cache()
        parent.send({"times": dict(zip(functions, times, strict=True))})
        parent.send({"difference": reference.worst(errors.values()), "differences": errors})

    plain, converted = method_of(model), method_of(faltung.convert(copy.deepcopy(model)))
    functions = {"torch": plain, "enable": plain, "convert": converted}
    by_enable, ours = in_route("enable", lambda _: reached(plain, inputs))
    counts = collections.Counter(enable=by_enable, convert=reached(converted, inputs)[0])
    parent.send({"input": "x".join(map(str, inputs[0].shape)), "ours": ours})
    parent.send({"convolutions": in_route("torch", count_in_torch), "reached": dict(counts)})
    try:
        functions["freeze"] = method_of(faltung.freeze(plain, *inputs))
    except faltung.ArgumentError as error:
        parent.send({"refusal": str(error)})
    compare(0)

    with mock.patch.object(compiled, "backend", counting_backend(compiled.backend, counts)):
        functions["compile"] = faltung.compile(plain)
    in_route("compile", lambda call: call())
    parent.send({"reached": dict(counts)})
    compare(SECONDS[device.type])


def work(parent):
    job, settings = parent.recv()
    measure(MODELS[job.name], settings.device, parent)
    parent.send(worker.FINISHED)


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=7200, help="the time limit, for all")
    at_once = len(MODELS) if device.type == "cuda" and os.cpu_count() >= 16 else 1
    parser.add_argument("--jobs", type=int, default=at_once, help="the most processes at once")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")

    is_update = given.names and given.path.exists()
    rows = json.loads(given.path.read_text())["models"] if is_update else {}
    about = {"device": machine.device_name(device), **machine.versions()}
    jobs, program = [*map(Job, given.names or MODELS)], [__file__, "--worker"]
    for outcome in processes.run(jobs, Settings(device), given.jobs, given.seconds, program):
        failure = {"failure": outcome.failure} if outcome.failure else {}
        rows[outcome.job.name] = outcome.findings | failure
        ending = (outcome.failure or "").splitlines()[-8:]
        print(f"{outcome.job.name}: {outcome.findings}", *ending, sep="\n", flush=True)
        ordered = {name: rows[name] for name in MODELS if name in rows}
        given.path.write_text(json.dumps({"models": ordered, "machine": about}, indent=1) + "\n")


if __name__ == "__main__":
    work(Connection(int(sys.argv[2]))) if sys.argv[1:2] == ["--worker"] else main()
