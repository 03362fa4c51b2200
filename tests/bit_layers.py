"""Binary layers, and a simulation of them in float64 that shares no code with the library."""

import torch
import torch.nn.functional as F
from helpers import LAYOUTS, lay_out
from hypothesis import strategies as st

from faltung import binary
from faltung.binary.bits import from_truths
from faltung.binary.problem import VALUE_TYPES


def signs(*shape):
    return torch.randint(2, shape).float() * 2 - 1


def eighths(*shape):
    """Floats whose sums and products are exact."""
    return torch.randint(-16, 17, shape) / 8


def simulate(x, w, stride=1, padding=((0, 0), (0, 0)), dilation=1, pad_value=0, pool=1, **given):
    def get(name, default):
        return given[name].double().view(-1, 1, 1) if name in given else default

    padded = F.pad(x.double(), (*padding[1], *padding[0]), value=pad_value)
    a = F.conv2d(padded, w.double(), None, stride, 0, dilation) * get("scale", 1) + get("bias", 0)
    a = a + given.get("residual", 0)
    a = F.max_pool2d(a.clamp(min=0) + a.clamp(max=0) * get("slope", 1), pool, ceil_mode=True)
    direction = get("direction", 1)
    return torch.where(a * direction >= get("threshold", 0) * direction, 1.0, -1.0), a


def check(x, w, packs=True, device="cpu", **options):
    bits, a = (each.to(device) for each in simulate(x, w, **options))
    a = a.to(options["dtype"]).double() if "dtype" in options else a
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    x, w = x.to(device), w.to(device)
    result = binary.conv2d(binary.pack(x) if packs else x, binary.pack(w), **options)
    value = result[1] if options.get("keep_value") else result
    if "dtype" in options and torch.is_tensor(value):
        assert value.dtype == options["dtype"]
    if "threshold" not in options:
        assert torch.equal(result.double(), a)
    elif options.get("keep_value"):
        assert torch.equal(result[0].unpack(), bits)
        assert torch.equal(result[1].double(), a)
    else:
        assert torch.equal(result._words, from_truths(bits > 0)._words)  # Spare bits stay clear.
    return result


@st.composite
def layers(draw):
    def pair(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * 2))

    packs = draw(st.sampled_from([True, True, False]))
    inputs = draw(st.sampled_from([1, 31, 32, 70, 200] if packs else [1, 3, 9]))
    outputs = draw(st.sampled_from([1, 10, 32, 45, 64, 130]))
    taps, dilation, extra = pair(1, 5), pair(1, 2), pair(0, 9)
    size = [(t - 1) * d + 1 + e for t, d, e in zip(taps, dilation, extra, strict=True)]
    x = (signs if packs else eighths)(draw(st.integers(1, 4)), inputs, *size)
    w = signs(outputs, inputs, *taps)
    options = {"stride": pair(1, 3), "padding": (pair(0, 6), pair(0, 3)), "dilation": dilation}
    options["pad_value"] = draw(st.integers(-1, 1))
    sums_shape = simulate(x, w, **options)[1].shape
    values = draw(st.sampled_from([eighths, lambda *shape: torch.randint(-3, 4, shape)]))
    for name in draw(st.sets(st.sampled_from(["scale", "bias", "slope", "threshold"]))):
        options[name] = values(outputs)
    if "threshold" in options:
        options["keep_value"] = draw(st.booleans())
        options |= {"direction": signs(outputs)} if draw(st.booleans()) else {}
    if draw(st.booleans()):
        shape = draw(st.sampled_from([sums_shape, sums_shape[2:], (*sums_shape[:2], 1, 1)]))
        options["residual"] = values(*shape)
    if draw(st.booleans()):
        options["dtype"] = draw(st.sampled_from(VALUE_TYPES))
    options["pool"] = draw(st.sampled_from([1, 1, 2, 3]))
    return x if packs else lay_out(x, draw(st.sampled_from(LAYOUTS))), w, packs, options
