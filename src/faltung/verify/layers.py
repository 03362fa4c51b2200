"""Random convolutions, each in one pass, by a named algorithm."""

import math
from typing import Any, NamedTuple

import torch

from faltung.conv import reference
from faltung.conv.problem import ROLES, Geometry, Pass
from faltung.fusion.activations import DEFINITIONS, IDENTITY, Activation
from faltung.runtime.borders import PADDING_MODES, Border
from faltung.runtime.sizes import reach
from faltung.verify import data, locality
from faltung.verify.trial import Errors, Names, Script, Trial, call, check_kind


class Kind(NamedTuple):
    algorithm: str
    groups: tuple[int, ...]
    channels: tuple[tuple[int, int], ...]  # into and out of a group
    sizes: dict[int, tuple[int, int]]  # by the number of axes: the longest, and its most taps
    is_local: bool = False


_MIXED = tuple((i, o) for i in (1, 3, 8, 19, 48) for o in (1, 5, 16, 70))
DEPTHWISE = Kind(
    "depthwise",
    (1, 3, 8, 17, 32),
    ((1, 1), (1, 1), (1, 1), (1, 3), (2, 1)),
    {1: (300, 35), 2: (70, 19), 3: (16, 5)},
)
FFT = Kind("fft", (1, 3, 8), ((1, 1),), {1: (3000, 300), 2: (90, 25), 3: (24, 7)})
WINOGRAD = Kind(
    "winograd", (1,), (*_MIXED, *[(160, 130), (256, 200), (300, 390)] * 3), {2: (40, 3)}
)
DENSE = Kind("implicit_gemm", (1, 1, 2, 5), _MIXED, {1: (200, 9), 2: (30, 7), 3: (10, 4)})
_NARROW = tuple((i, o) for i in (3, 8, 16, 21, 32, 64, 96) for o in (2, 8, 20, 32, 48, 128))
DIRECT = Kind("direct", (1,), _NARROW, {1: (1200, 11), 2: (150, 5), 3: (22, 3)})
LOCAL = Kind("implicit_gemm", (1, 1, 2), _MIXED, {1: (30, 7), 2: (8, 4), 3: (3, 3)}, True)
# A CPU's kernels also take volumes in Winograd's algorithm, and groups in direct convolution.
_ON_A_CPU = {
    WINOGRAD.algorithm: WINOGRAD._replace(sizes={2: (40, 3), 3: (9, 3)}),
    DIRECT.algorithm: Kind("direct", (1, 1, 2, 5), (*_MIXED, (130, 40)), DENSE.sizes),
}
_ACTIVATIONS = (None, None, None, None, *list(DEFINITIONS)[1:])


def draw(kind: Kind, script: Script) -> Trial:
    geometry, dtype, allows_tf32 = draw_geometry(kind, script), torch.float32, False
    has_wgrad = kind != WINOGRAD and (kind != DIRECT or script.is_gpu)
    pass_ = script.pick(*list(Pass)[: 2 + has_wgrad])
    if script.is_gpu and kind != WINOGRAD:
        dtype = script.pick(*script.dtypes)
        if dtype == torch.float32 and kind not in (DEPTHWISE, FFT):
            allows_tf32 = script.pick(False, True) or kind == DIRECT
            script.lines.append(f"torch.backends.cudnn.allow_tf32 = {allows_tf32}")
    script.tensor("input", geometry.input_shape, dtype)
    script.tensor("weight", geometry.full_weight_shape, dtype)
    if pass_ != Pass.FPROP:
        script.tensor("output", geometry.output_shape, dtype)
    shapes = {"weight": geometry.full_weight_shape, "output": geometry.output_shape}
    operands = source_name, other_name = ROLES[pass_][:2]
    of_source = script.vary(source_name, range(2, 2 + geometry.dims), data.OF_INPUTS)
    last_axes = range(len(shapes[other_name]))[-geometry.dims :]
    of_other = script.vary(other_name, last_axes, data.OF_WEIGHTS)

    function = f"{'local_' * kind.is_local}conv{geometry.dims}d"
    options: dict[str, Any] = {
        "stride": geometry.stride,
        "padding": list(zip(geometry.before, geometry.after, strict=True)),
        "dilation": geometry.dilation,
        "groups": geometry.groups,
        "padding_mode": PADDING_MODES[geometry.border],
        "algorithm": kind.algorithm,
    }
    shape = geometry.result_shape(pass_)
    if pass_ == Pass.DGRAD and geometry.border == Border.CONSTANT and not kind.is_local:
        function, options["output_padding"] = f"conv_transpose{geometry.dims}d", geometry.unread
        del options["padding_mode"]
    if pass_ == Pass.FPROP or "output_padding" in options:
        # Libraries differ in what the smooth activations make of an infinity.
        activations = (None, "relu") if of_source is data.non_finite else _ACTIVATIONS
        options["activation"] = script.pick(*activations)
        addends = script.pick({}, {"bias": shape[1:2]}, {"bias": shape[1:2], "residual": shape})
        for name, sizes in addends.items():
            script.tensor(name, sizes, dtype)
        result = call(function, *operands, *(f"{n}={n}" for n in addends), **options)
    else:
        leaf = "input" if pass_ == Pass.DGRAD else "weight"
        script.lines.append(f"{leaf}.requires_grad_()")
        script.lines.append(f"sums = {call(function, 'input', 'weight', **options)}")
        result = f"torch.autograd.grad(sums, {leaf}, output)[0]"

    def errors(names: Names) -> Errors:
        result = names["result"]
        source, other = (names[name].detach().double() for name in operands)
        activation = Activation.of(options.get("activation"))
        added = (names.get("bias"), names.get("residual"))
        expected = reference.compute(pass_, geometry, source, other, *added, activation)
        check_kind(result, dtype, expected.shape)
        scale = locality.of_convolution(pass_, geometry, source, other, *added)
        if activation != IDENTITY:
            scale = scale + expected.abs()
        epsilon = locality.epsilon(dtype, allows_tf32)
        found = {locality.EXCESS: (locality.excess(result, expected, scale, epsilon), 1.0)}
        if (of_source, of_other) == (data.sparse, data.positive) and added[0] is None:
            found["negative sums"] = (float((result < 0).sum()), 0)
        if of_source is None and of_other is None:
            variances = reference.compute(pass_, geometry, source.square(), other.square())
            error = reference.error(result, expected, float(variances.sum().sqrt()))
            limit = reference.error_limit(pass_, dtype, allows_tf32, kind.algorithm)
            found["error"] = (error, limit * latitude(expected))
        return found

    return script.trial(result, errors)


def latitude(result: torch.Tensor) -> float:
    """The limits are for a typical result, and that of a few values may be less typical."""
    return 1 + 4 / math.sqrt(result.numel())


def draw_geometry(kind: Kind, script: Script) -> Geometry:
    is_winograd, is_direct = kind == WINOGRAD, kind == DIRECT
    kind = kind if script.is_gpu else _ON_A_CPU.get(kind.algorithm, kind)
    dims = script.pick(2, *kind.sizes)
    border = script.pick(Border.CONSTANT, Border.CONSTANT, *PADDING_MODES)
    longest, most_taps = kind.sizes[dims]
    is_large = script.pick(False, True)
    axes, is_plain = [], kind == FFT or is_winograd or is_large or script.pick(False, False, True)
    for _ in range(dims):
        # Some kernels take only large filters on large feature maps.
        size, taps = (script.random.randint(1 + is_large * n // 2, n) for n in (longest, most_taps))
        stride, dilation = script.pick(1, 1, 1, 2, 3), script.pick(1, 1, 1, 1, 2)
        if is_plain:
            taps, stride, dilation = 3 if is_winograd else taps, 1, 1
        if is_direct and stride > 1:  # Each phase of the stride needs a tap.
            taps, stride, dilation = max(taps, 2), 2, 1
        most = taps if border == Border.CONSTANT else min(taps, size - 1)
        before, after = (script.random.randint(0, most) for _ in range(2))
        size = max(size, reach(taps, dilation) - before - after)
        axes.append((size, taps, stride, dilation, before, after))
    lengths, filter_size, strides, dilations, befores, afters = zip(*axes, strict=True)
    groups, (inputs, outputs) = script.pick(*kind.groups), script.pick(*kind.channels)
    if is_direct and 1 in (inputs, outputs):  # With groups it would be depthwise.
        groups = 1
    batch = script.pick(1, 2, 5, 37 if kind.is_local or kind == DENSE else 3)
    shapes = ((batch, groups * inputs, *lengths), (groups * outputs, inputs, *filter_size))
    return Geometry(*shapes, strides, dilations, befores, afters, groups, border, kind.is_local)
