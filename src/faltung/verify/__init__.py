"""Seeded random problems for every kernel, for `faltung verify`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random

import torch

from faltung.runtime import machines
from faltung.runtime.machines import HOPPER
from faltung.verify import bits, filters, fused, layers, norms
from faltung.verify.trial import Script, Trial

_DRAWS: dict[str, Callable[[Script], Trial]] = {
    "depthwise": functools.partial(layers.draw, layers.DEPTHWISE),
    "winograd": functools.partial(layers.draw, layers.WINOGRAD),
    "implicit_gemm": functools.partial(layers.draw, layers.DENSE),
    "direct": functools.partial(layers.draw, layers.DIRECT),
    "fft": functools.partial(layers.draw, layers.FFT),
    "fused": fused.draw,
    "local": functools.partial(layers.draw, layers.LOCAL),
    "norm": norms.draw,
    "filter": filters.draw,
    "binary": bits.draw,
}


def kinds(device: torch.device) -> list[str]:
    """Those that have kernels there."""
    machine = machines.describe(device)
    has_direct = device.type == "cpu" or machine[0] == HOPPER.architecture
    has = dict.fromkeys(("direct", "fused"), has_direct)
    has["implicit_gemm"] = device.type == "cuda"
    return [kind for kind in _DRAWS if has.get(kind, True)]


def trials(chosen: Sequence[str], seed: int, device: torch.device) -> Iterator[tuple[str, Trial]]:
    """Each kind in turn, without end. A kind's problems do not depend on what else is chosen."""
    for index, kind in ((i, kind) for i in itertools.count() for kind in chosen):
        yield kind, _DRAWS[kind](Script(Random(f"{seed} {kind} {index}"), device))
