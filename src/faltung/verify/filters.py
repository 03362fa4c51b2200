"""Random filters: dense ones, and separable Gaussians."""

import functools
import math

import torch
from torch import Tensor

from faltung.conv.problem import Pass
from faltung.conv.reference import error_limit
from faltung.ndimage import reference
from faltung.ndimage.problem import Span
from faltung.runtime.borders import Border
from faltung.verify.trial import Names, Script, Trial, call, check_kind, relative_error

_SIZES = {1: (3000, 41), 2: (260, 15), 3: (40, 5), 4: (12, 3)}  # the longest axis, and most taps
_FLOATS = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int16, torch.int32)
_MOST_LEVELS = {"nearest": 0.501, "truncate": 1.001}  # between an integer and its sum


def draw(script: Script) -> Trial:
    dims, dtype = script.pick(1, 2, 2, 2, 3, 3, 4), script.pick(*_FLOATS, *_INTEGERS)
    longest, most_taps = _SIZES[dims]
    shape = [script.random.randint(1, longest) for _ in range(dims)]
    script.tensor("image", shape + script.pick([], [], [3]), dtype, "torch.rand({}).mul(100)")
    border, cval = script.pick(*Border), 7.0
    options = {"mode": border.name.lower(), "cval": cval, "axes": tuple(range(dims))}
    rounding = script.pick(*_MOST_LEVELS)
    options |= {} if dtype.is_floating_point else {"rounding": rounding}
    if is_gaussian := script.pick(False, False, True):
        sigmas = [script.pick(0.3, 0.7, 1, 2, 4.5) for _ in range(dims)]
        result = call("ndimage.gaussian_filter", "image", sigma=sigmas, **options)
    else:
        taps = [script.random.randint(1, most_taps) for _ in range(dims)]
        anchors = [script.random.randrange(count) for count in taps]
        origins = [anchor - count // 2 for anchor, count in zip(anchors, taps, strict=True)]
        where = script.pick("cpu", script.device)
        script.lines.append(f'weights = torch.rand({taps}).div({math.prod(taps)}).to("{where}")')
        result = call("ndimage.correlate", "image", "weights", origin=origins, **options)

    def blurred(image: Tensor, axis: int) -> Tensor:
        radius = int(4 * sigmas[axis] + 0.5)
        bell = (torch.arange(-radius, radius + 1).double() / sigmas[axis]).square().div(-2).exp()
        span = Span(axis, len(bell), radius, border)
        return reference.correlate(image, bell / bell.sum(), (span,), cval)

    def error(names: Names) -> float:
        image = names["image"].double()
        if is_gaussian:
            expected = functools.reduce(blurred, range(dims), image)
        else:
            spans = tuple(Span(axis, taps[axis], anchors[axis], border) for axis in range(dims))
            expected = reference.correlate(image, names["weights"].double(), spans, cval)
        if dtype.is_floating_point:
            return relative_error(names["result"], dtype, expected, 0)
        check_kind(names["result"], dtype, expected.shape)
        return float((names["result"] - expected).abs().max())

    limit = error_limit(Pass.FORWARD, dtype) if dtype.is_floating_point else _MOST_LEVELS[rounding]
    return script.trial(result, error, limit)
