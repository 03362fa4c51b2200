"""A forward pass with a norm and an activation ahead of it, and the next norm's statistics after.

Both of its peers compute less: they are the bare convolution, by us and by torch.
"""

import torch

from faltung.bench import layers, machine, timing
from faltung.bench.layer import Layer
from faltung.bench.results import Row, Settings
from faltung.conv import reference
from faltung.conv.fused.passes import FusedPass
from faltung.conv.problem import Pass, Request
from faltung.fusion.activations import Activation
from faltung.fusion.stages import Epilogue, Prologue, Statistics
from faltung.runtime.layout import in_format

_PEERS = ("our bare fprop", "torch's bare fprop")


def measure(activation: Activation, layer: Layer, settings: Settings) -> list[Row]:
    input, weight, output = (in_format(each, True) for each in layer.tensors(settings.device))
    per_channel = (3, *input.shape[:2], *[1] * layer.geometry.dims)
    mean, scale, shift = torch.randn(per_channel, device=settings.device)
    prologue = Prologue(mean, scale, shift=shift, activation=activation)
    epilogue = Epilogue(statistics=Statistics.CHANNELS)
    request = Request(Pass.FPROP, layer.geometry, layer.algorithm)
    fused = FusedPass(request, input, weight, prologue, epilogue)

    source = prologue.apply(input).to(layer.dtype)
    expected = epilogue.apply(reference.compute(Pass.FPROP, layer.geometry, source, weight))
    error = reference.worst(map(reference.error, fused.launch(), expected))
    is_right = error <= reference.error_limit(Pass.FPROP, layer.dtype, layer.allows_tf32)
    bare = layers.contest(Pass.FPROP, layer, None, input, weight, output)
    time, *peer_times = timing.device_times([fused.launch, *bare], settings)
    moved, operations = input.nbytes + output.nbytes, 2 * layer.geometry.multiply_adds
    floor = machine.floor_time(moved, operations, layer.dtype, settings)
    labels = (layer.name, f"{layer}, norm, {activation.name}", layer.type_name, "channels last")
    return [
        Row(
            *labels,
            f"beside {peer}",
            layer.algorithm,
            time if is_right else None,
            each,
            floor,
            error,
        )
        for peer, each in zip(_PEERS, peer_times, strict=True)
    ]
