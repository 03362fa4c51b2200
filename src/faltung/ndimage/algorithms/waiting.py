"""A pass on a GPU that must look at values, and so wait for it. Direct sums stand behind it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.ndimage.algorithms import direct
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor
from faltung.runtime import devices, executor
from faltung.runtime.plan import Buffer, Call, Plan

_NAMES = ("source", "target", "weights")
Function = Callable[..., Any]
# Of float64 weights on the GPU, the source and the target. It tells whether it has filled that.
Attempt = Callable[[Tensor, Tensor, Tensor], bool]


def plan(
    attempt: Attempt,
    factor: Factor,
    source: Buffer,
    target: Buffer,
    cval: float,
    arithmetic: Arithmetic,
) -> Plan:
    device, weights = target.layout.device, factor.weights
    given = (source, target, weights) if isinstance(weights, Buffer) else (source, target)
    own = [Buffer(*named) for named in zip(_NAMES, (b.layout for b in given), strict=False)]

    @functools.cache
    def directly() -> Function:
        same = factor._replace(weights=own[2]) if own[2:] else factor  # type: ignore[arg-type]
        steps = direct.plan(same, own[0], own[1], cval, arithmetic)
        return executor.build(steps, {each.name: each.layout for each in own}, [], device)

    numbers = functools.cache(lambda: factor.tensor().to(device))

    def by_transforms(source: Tensor, target: Tensor, *weights: Tensor) -> None:
        if not devices.is_capturing(device):
            taps = weights[0].detach().to(device, torch.float64, True) if weights else numbers()
            if attempt(taps, source, target):
                return
        directly()(source, target, *weights)

    return Plan([Call(by_transforms, given)])
