"""Random filters: dense ones, separable Gaussians, and boxes."""

import math

import torch
from torch import Tensor

from faltung.conv.problem import Pass
from faltung.conv.reference import error, error_limit
from faltung.ndimage.problem import Span
from faltung.ndimage.reference import windows
from faltung.runtime.borders import Border
from faltung.verify import data, locality
from faltung.verify.trial import Errors, Names, Script, Trial, call, check_kind

_SIZES = {1: (3000, 41), 2: (260, 15), 3: (40, 5), 4: (12, 3)}  # the longest axis, and most taps
_FLOATS = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int16, torch.int32)
_MOST_LEVELS = {"nearest": 0.501, "truncate": 1.001}  # between an integer and its sum


def draw(script: Script) -> Trial:
    dims, dtype = script.pick(1, 2, 2, 2, 3, 3, 4), script.pick(*_FLOATS, *_INTEGERS)
    longest, most_taps = _SIZES[dims]
    shape = [script.random.randint(1, longest) for _ in range(dims)]
    script.tensor("image", shape + script.pick([], [], [3]), dtype, "torch.rand({}).mul(100)")
    is_float = dtype.is_floating_point
    of_image = script.vary("image", range(dims), data.OF_INPUTS) if is_float else None
    border, cval = script.pick(*Border), 7.0
    options = {"mode": border.name.lower(), "cval": cval, "axes": tuple(range(dims))}
    rounding = script.pick(*_MOST_LEVELS)
    options |= {} if is_float else {"rounding": rounding}
    if is_gaussian := script.pick(False, False, True):
        sigmas = [script.pick(0.3, 0.7, 1, 2, 4.5) for _ in range(dims)]
        result = call("ndimage.gaussian_filter", "image", sigma=sigmas, **options)
    elif is_box := dims < 3 and script.pick(False, False, True):
        sides = [script.pick(2, 20, 55, 130) for _ in range(dims)]
        result = call("ndimage.uniform_filter", "image", size=sides, **options)
    else:
        taps = [script.random.randint(1, most_taps) for _ in range(dims)]
        anchors = [script.random.randrange(count) for count in taps]
        origins = [anchor - count // 2 for anchor, count in zip(anchors, taps, strict=True)]
        where = script.pick("cpu", script.device)
        script.lines.append(f'weights = torch.rand({taps}).div({math.prod(taps)}).to("{where}")')
        is_wide_enough = is_float and dtype != torch.float16
        script.vary("weights", range(dims), (data.masked, data.wide)[: 1 + is_wide_enough])
        result = call("ndimage.correlate", "image", "weights", origin=origins, **options)

    def factors(names: Names) -> list[tuple[Tensor, list[Span]]]:
        if is_gaussian:
            return [_bell(sigma, axis, border) for axis, sigma in enumerate(sigmas)]
        if is_box:
            return [
                (torch.ones(n).double() / n, [Span(axis, n, n // 2, border)])
                for axis, n in enumerate(sides)
            ]
        spans = [Span(axis, taps[axis], anchors[axis], border) for axis in range(dims)]
        return [(names["weights"].double().cpu(), spans)]

    def errors(names: Names) -> Errors:
        result, expected = names["result"], names["image"].double()
        scale = expected.abs()
        for weights, spans in factors(names):
            expected, scale = _correlate(expected, scale, weights, spans, cval)
        check_kind(result, dtype, expected.shape)
        if not is_float:
            return {"levels": (float((result - expected).abs().max()), _MOST_LEVELS[rounding])}
        excess = locality.excess(result, expected, scale, locality.epsilon(dtype))
        found = {locality.EXCESS: (excess, 1.0)}
        if of_image is not data.non_finite:
            found["negative sums"] = (float((result < 0).sum()), 0)
        if of_image in (None, data.offset):
            found["error"] = (error(result, expected), error_limit(Pass.FPROP, dtype))
        return found

    return script.trial(result, errors)


def _bell(sigma: float, axis: int, border: Border) -> tuple[Tensor, list[Span]]:
    radius = int(4 * sigma + 0.5)
    bell = (torch.arange(-radius, radius + 1).double() / sigma).square().div(-2).exp()
    return bell / bell.sum(), [Span(axis, len(bell), radius, border)]


def _correlate(
    image: Tensor, scale: Tensor, weights: Tensor, spans: list[Span], cval: float
) -> tuple[Tensor, Tensor]:
    """The plain sums, and ‖weights‖₁ times the largest `scale` under a weight that is not zero."""
    sums, peaks = torch.zeros_like(image), torch.zeros_like(image)
    both = windows(torch.stack([image, scale], -1), spans, cval)
    for weight, window in zip(weights.flatten().tolist(), both, strict=True):
        if weight:
            sums, peaks = sums + weight * window[..., 0], peaks.maximum(window[..., 1])
    return sums, float(weights.abs().sum()) * peaks
