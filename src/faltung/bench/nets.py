"""The nets family: whole networks, frozen, against eager torch and against its compiler."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import faltung
from faltung.bench import layers, machine, timing
from faltung.bench.layer import LAYOUTS
from faltung.bench.results import Row, Settings, Task, dtype_name
from faltung.conv import reference
from faltung.errors import needing_extra
from faltung.graph.replay import Replay
from faltung.runtime import torch_compat
from faltung.runtime.layout import in_format

# By timm's names.
NETWORKS = (
    "resnet18",
    "resnet50",
    "vgg16_bn",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_tiny",
)
COMPILED, EAGER = "torch.compile", "eager"
FLOAT32_ERROR = 1e-4
# In fewer digits, rounding grows through the layers. Ours may grow to this multiple of the peer's.
_ROUNDING_MARGIN = 2
_MOST_ERROR = 0.3  # whatever the peer's. A wrong kernel is off by about 1.


class Case(NamedTuple):
    network: str
    batch: int
    dtype: torch.dtype = torch.float32
    allows_tf32: bool = False
    peer: str = EAGER

    @property
    def type_name(self) -> str:
        return dtype_name(self.dtype, self.allows_tf32)

    @property
    def name(self) -> str:
        return f"{self.network}-{self.batch}-{self.type_name.lower()}"


def tasks(settings: Settings) -> list[Task]:
    cases = [Case(network, batch) for network in NETWORKS for batch in (1, 16)]
    if settings.device.type == "cuda":
        first, *others = NETWORKS
        precisions = ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False))
        cases = [Case(first, n, *each, COMPILED) for each in precisions for n in (1, 256)]
        cases += [Case(name, n, *each) for name in others for each in precisions for n in (1, 64)]
    return [Task(case.name, functools.partial(measure, case, settings)) for case in cases]


def build(network: str) -> nn.Module:
    """With random weights."""
    with needing_extra("bench"):
        import timm

    # timm starts each block's scale at 1e-6, which would hide the blocks from a comparison.
    return timm.create_model(network, **{"ls_init_value": 0.5} if "convnext" in network else {})


@torch.no_grad()
def settle_batch_norms(model: nn.Module, *inputs: Tensor) -> None:
    """Gives them random gains and offsets and the statistics of `inputs`, as if after training."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            layer.momentum = 1.0
            if layer.affine:
                layer.weight.uniform_(0.2, 1).mul_(torch.randn_like(layer.weight).sign())
                layer.bias.normal_(0.5, 0.3)
    model.train()(*inputs)
    model.eval()


@torch.no_grad()
def measure(case: Case, settings: Settings) -> list[Row]:
    """A row for each memory format of the images, and one for the best of both."""
    side, device = 64 if settings.quick else 224, settings.device
    torch.compiler.reset()  # Not between two peers: it frees the weights that their graphs read.
    with device:
        model, images = build(case.network), torch.randn(max(case.batch, 4), 3, side, side)
    with torch.backends.cudnn.flags(enabled=False):  # whose search would take most of the run
        settle_batch_norms(model, images[:4])
        expected = model(images[: min(case.batch, 4)]).double()
    model, images = model.to(case.dtype), images[: case.batch].to(case.dtype)

    with machine.peer_at_its_best(case.allows_tf32):
        inputs = {layout: in_format(images, is_last) for layout, is_last in LAYOUTS.items()}
        peers = {layout: _peer(case, model, input) for layout, input in inputs.items()}
        frozen = faltung.freeze(model, images, cuda_graph=case.peer == COMPILED)
        ours = [functools.partial(frozen, input) for input in inputs.values()]
        calls: list[Callable[[], Tensor]] = [*ours, *peers.values()]
        errors = [reference.error(call()[: len(expected)], expected) for call in calls]
        timer = timing.queued_times if case.peer == COMPILED else timing.wall_times
        times = timer(calls, settings)
    is_exact = case.dtype == torch.float32 and not case.allows_tf32
    limit = FLOAT32_ERROR if is_exact else min(_ROUNDING_MARGIN * max(errors[2:]), _MOST_ERROR)
    shape = "x".join(map(str, images.shape))
    rows = [
        Row(
            *(case.name, shape, case.type_name, layout, "inference", "freeze"),
            time=time if error <= limit else None,
            peer_time=peer_time,
            error=error,
            peer=case.peer,
        )
        for layout, time, peer_time, error in zip(LAYOUTS, times, times[2:], errors, strict=False)
    ]
    return rows + layers.best_of_both(rows)


def _peer(case: Case, model: nn.Module, input: Tensor) -> Callable[[], Tensor]:
    model = copy.deepcopy(model)
    if not input.is_contiguous():
        model = model.to(memory_format=torch.channels_last)
    if case.peer == EAGER:
        return lambda: model(input)
    function = compiled(model, input)
    replay = Replay(lambda images: [function(images)], [input])
    return lambda: replay(input)[0]


def compiled(model: Callable[..., Tensor], input: Tensor) -> Callable[..., Tensor]:
    """By torch, with frozen weights."""
    with torch_compat.inductor_freezing():
        function = torch.compile(model, fullgraph=True, dynamic=False)
        function(input)
    return function
