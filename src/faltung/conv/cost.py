"""Estimated times: amounts of work, each at a rate that was fitted to recorded sweeps.

An algorithm counts its kernel's work: launches, bytes, multiply-adds. rates.json has the
microseconds for a unit of each. It also has factors by which a rate changes with a trait of the
problem, such as "NHWC" or "wgrad", or with a pair of them. `benchmarks/costs.py` writes that file.
"""

import functools
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from faltung.conv.problem import Mode, Problem
from faltung.runtime.machines import Cpu, Machine

RATES = Path(__file__).with_name("rates.json")
_UNMEASURED = 1e9  # A kernel that no sweep has timed never wins.
ALWAYS, ALL_AMOUNTS = "always", "all"


class Cost(NamedTuple):
    kernel: str
    traits: tuple[str, ...]
    amounts: dict[str, float]
    passes: int = 0  # of torch's elementwise kernels over the result, which it runs besides
    copies: tuple[int, ...] = ()  # torch's transposing copies, each as the bytes of such a pass

    @classmethod
    def of(
        cls, name: str, problem: Problem, machine: Machine, amounts: dict[str, float], *traits: str
    ) -> "Cost":
        if isinstance(machine, Cpu):
            device, first = "CPU", "AVX-512" if machine.processor.lanes == 16 else "narrow vectors"
        else:
            wide = "TF32" if problem.allows_tf32 else "float32"
            device, first = "GPU", "16 bits" if problem.dtype.itemsize == 2 else wide
        geometry, layout = problem.geometry, "NHWC" if problem.source.is_channels_last else "NCHW"
        usual = [first, problem.pass_.name.lower(), layout, f"{geometry.dims}D"]
        usual += ["strided"] * (max(geometry.stride) > 1)
        usual += ["dilated"] * (max(geometry.dilation) > 1)
        usual += ["frozen"] * (device == "CPU" and problem.mode == Mode.FROZEN)
        return cls(f"{name} on a {device}", (*traits, *usual), amounts)

    @property
    def microseconds(self) -> float:
        terms = self.amounts.items()
        return sum(amount * _rate(self.kernel, self.traits, name) for name, amount in terms)


def factors(traits: tuple[str, ...], amount: str) -> list[tuple[str, str]]:
    """Where rates.json may have the factors of a rate: under which traits, and by which name."""
    keys = [*traits, *map(", ".join, itertools.combinations(traits, 2))]
    return [(ALWAYS, amount), *itertools.product(keys, (amount, ALL_AMOUNTS))]


def of_passes(count: int, moved_bytes: int, device: torch.device) -> Cost:
    """That of torch's elementwise kernels."""
    kind = f"passes on a {'CPU' if device.type == 'cpu' else 'GPU'}"
    return Cost(kind, (), {"launches": count, "bytes": moved_bytes})


@functools.cache
def _rate(kernel: str, traits: tuple[str, ...], amount: str) -> float:
    if (table := _tables().get(kernel)) is None:
        return _UNMEASURED
    found = [table.get(key, {}).get(name, 1.0) for key, name in factors(traits, amount)]
    return math.prod(found) if amount in table[ALWAYS] else 0.0


@functools.cache
def _tables() -> dict[str, dict[str, dict[str, float]]]:
    return json.loads(RATES.read_text())
