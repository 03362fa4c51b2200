"""Frozen networks on a CPU, beside the runtimes that people deploy there. All run in float32."""

import functools
import importlib.util
import io
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import faltung
from faltung.bench import nets
from faltung.bench.results import Row, Settings, Task
from faltung.conv import reference
from faltung.runtime import stopwatch

Run = Callable[[], Tensor]
NETWORKS = ("resnet50", "efficientnet_b0", "mobilenetv3_large_100", "convnext_tiny", "unet3d")
_ROUNDS, _TURN_SECONDS = 5, 0.2
_REST_SECONDS = 0.1  # Each has threads that spin after a call, and would take the next one's cores.
_LONG_SECONDS = 1.0  # of a call, which then needs no other to warm the caches


def tasks(settings: Settings) -> list[Task]:
    """None without a runtime. The U-Net is MONAI's."""
    if settings.device.type != "cpu" or not installed():
        return []
    return [
        Task(name := f"{network}-{batch}-runtimes", functools.partial(measure, name, settings))
        for network in NETWORKS
        for batch in (1, 16)
        if network != "unet3d" or importlib.util.find_spec("monai")
    ]


def installed() -> list[str]:
    """Torch's exporter needs the package onnx."""
    find = importlib.util.find_spec
    return [name for name, (module, _) in _RUNTIMES.items() if find(module) and find("onnx")]


@torch.no_grad()
def measure(case: str, settings: Settings) -> list[Row]:
    """A row for each runtime. They take their input with its channels first, and so do we."""
    network, batch, _ = case.split("-")
    model, input = _model_and_input(network, int(batch), settings.quick)
    calls: dict[str, Run] = {
        "freeze": functools.partial(faltung.freeze(model, input), input),
        **peers(model, input),
    }
    expected = model(input[:1]).double()
    error = reference.error(calls["freeze"]()[:1], expected)
    ours, *others = _in_turns(list(calls.values()), 1 if settings.quick else _ROUNDS)
    labels = (case, "x".join(map(str, input.shape)), "float32", "channels first")
    checked = ours if error <= nets.FLOAT32_ERROR else None
    return [
        Row(*labels, f"beside {peer}", "freeze", checked, each, error=error, peer=peer)
        for peer, each in zip([*calls][1:], others, strict=True)
    ]


def _model_and_input(network: str, batch: int, is_quick: bool) -> tuple[nn.Module, Tensor]:
    if network == "unet3d":
        from monai.networks.nets import DynUNet

        model = DynUNet(3, 1, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4)
        return model.eval(), torch.randn(batch, 1, *[32 if is_quick else 64] * 3)
    images = torch.randn(max(batch, 4), 3, *[64 if is_quick else 224] * 2)
    nets.settle_batch_norms(model := nets.build(network), images[:4])
    return model, images[:batch]


def _in_turns(calls: Sequence[Run], rounds: int) -> list[float]:
    """For each, the median over the rounds of its median in a turn."""
    timed = functools.partial(stopwatch.wall_time, device=torch.device("cpu"))

    def turn(call: Run) -> float:
        time.sleep(_REST_SECONDS)
        if (first := timed(call)) > _LONG_SECONDS:
            return first
        return statistics.median(timed(call) for _ in range(1 + int(_TURN_SECONDS / first)))

    times = [[turn(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def peers(model: nn.Module, input: Tensor) -> dict[str, Run]:
    """For each that is installed, a call on this input, with as many threads as torch has."""
    exported = _as_onnx(model, input)
    return {name: _RUNTIMES[name][1](exported, input.numpy()) for name in installed()}


def _as_onnx(model: nn.Module, input: Tensor) -> bytes:
    """The newer exporter takes ten times as long, and the runtimes rewrite the graph anyway."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (input,), file, dynamo=False, opset_version=20)
    return file.getvalue()


def _onnx_runtime(exported: bytes, input: Any) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: input}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino(exported: bytes, input: Any) -> Run:
    import openvino

    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    options["INFERENCE_PRECISION_HINT"] = "f32"  # It would take bfloat16 where the CPU has that.
    core = openvino.Core()
    request = core.compile_model(core.read_model(exported), "CPU", options).create_infer_request()
    return lambda: torch.from_numpy(request.infer([input], share_inputs=True)[0])


_RUNTIMES = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}
