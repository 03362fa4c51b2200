"""A large filter on a GPU, by the transforms of `spectral.cuda`. A call waits for their check."""

import functools
import math

import torch
from torch import Tensor

from faltung import spectral
from faltung.ndimage import precision
from faltung.ndimage.algorithms import fft, waiting
from faltung.ndimage.algorithms.direct.stencil import SHORTEST_LINE, Stencil, arrange
from faltung.ndimage.precision import Arithmetic
from faltung.ndimage.problem import Factor, Rounding
from faltung.runtime import executor, machines, memory
from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.plan import Buffer, Plan
from faltung.spectral import cuda

# Nanoseconds on an H200: of a call, of a point of the transforms, and of a product in the repair
# of an isolated sum. Neighbouring sums share that time.
_CALL, _POINT, _REPAIRED_PRODUCT = 1e5, 0.025, 0.04
_Dimension = tuple[Axis, int, int]  # with its strides in the source and the target


def supports(factor: Factor, source: Operand, target: Operand, arithmetic: Arithmetic) -> bool:
    """Every digit of a float would count toward an integer, and these transforms lose a few."""
    makes_levels = precision.is_integer(target.dtype) and source.dtype.is_floating_point
    are_narrow = precision.is_narrow(source.dtype) and precision.is_narrow(target.dtype)
    return are_narrow and not makes_levels and _correlation(factor, source, target) is not None


def nanoseconds(factor: Factor, source: Operand, target: Operand) -> float:
    correlation = _correlation(factor, source, target)
    assert correlation
    assert correlation.tiling
    return _CALL + _POINT * correlation.channels * correlation.tiling.work


def _correlation(factor: Factor, source: Operand, target: Operand) -> cuda.Correlation | None:
    if (grid := arrange(factor.spans, source, target)) is None:
        return None
    dimensions = [*grid.strided_axes, (Axis(grid.channels, grid.channels), 1, 1)]
    filtered = [each for each in dimensions if not _is_batch(each[0])]
    others = [each for each in dimensions if _is_batch(each[0]) and each[0].length > 1]
    divisions = [(filtered, others)]
    if _is_batch(grid.cols) and grid.cols.length >= SHORTEST_LINE:
        # To transform the columns too is faster than to read across them.
        divisions.insert(0, ([*filtered, others[-1]], others[:-1]))
    found = (_of_dimensions(*each, source, target) for each in divisions if len(each[1]) <= 2)
    return next((each for each in found if each.tiling), None)


def _is_batch(axis: Axis) -> bool:
    return axis.is_trivial and axis.size == axis.length


def _of_dimensions(
    filtered: list[_Dimension], batch: list[_Dimension], source: Operand, target: Operand
) -> cuda.Correlation:
    """Each channel transforms the weights again, so the longer of the batch is the samples."""
    batch = sorted(batch, key=lambda each: -each[0].length) + [(Axis(), 0, 0)] * (2 - len(batch))
    axes, source_strides, target_strides = zip(*batch, *filtered, strict=True)
    taps = Operand((), (), torch.float64, target.device).dense(False, [a.taps for a in axes])  # type: ignore[arg-type]
    layouts = {
        "source": source._replace(shape=tuple(a.size for a in axes), strides=source_strides),
        "weights": taps.broadcast((1, axes[1].length, *taps.shape[2:])),
        "target": target._replace(shape=tuple(a.length for a in axes), strides=target_strides),
    }
    source_, weights, target_ = (Buffer(*each) for each in layouts.items())
    return cuda.Correlation(axes[2:], source_, weights, target_)


def plan(
    factor: Factor, source: Buffer, target: Buffer, cval: float, arithmetic: Arithmetic
) -> Plan:
    attempt = _Attempt(factor, source.layout, target.layout, cval, arithmetic)
    return waiting.plan(attempt, factor, source, target, cval, arithmetic)


class _Attempt:
    def __init__(
        self, factor: Factor, source: Operand, target: Operand, cval: float, arithmetic: Arithmetic
    ) -> None:
        grid = arrange(factor.spans, source, target)
        correlation = _correlation(factor, source, target)
        assert grid
        assert correlation
        scalars = Stencil(grid, source, target, arithmetic, cval, factor.divisor, False).scalars
        is_integer = precision.is_integer(target.dtype)
        is_nearest = arithmetic.rounding == Rounding.NEAREST
        levels = cuda.Levels(is_nearest, factor.divisor, *scalars[1:4])
        # The kernels divide only sums that become integers, and an image between passes is float.
        self._tap_divisor = 1 if is_integer else factor.divisor
        self._correlation = correlation._replace(cval=cval, levels=levels, keeps_flat=True)
        self._device, self._rejections = target.device, cuda.rejections(target.device)
        places = list(map(memory.axis_order(*target[:2]).index, factor.axes))
        self._tap_order: Shape = tuple(sorted(range(len(places)), key=places.__getitem__))
        weights = correlation.weights.layout
        self._arguments = {"source": source, "weights": weights, "target": target}
        steps = cuda.plan(self._correlation, self._rejections, self._gpu)
        self._transform = executor.build(steps, self._arguments, [self._rejections], self._device)

        self._guarded = None
        otherwise = fft.direct_nanoseconds(factor, source, target, arithmetic)
        if (guarded := fft.nanoseconds(factor, source, target)) < otherwise:
            self._guarded = fft.Correlation(factor, cval, arithmetic).attempt
        each = _REPAIRED_PRODUCT * max(math.prod(factor.shape), spectral.FEWEST_TAPS)
        can_repair = not is_integer  # An integer cannot be marked by NaN.
        self._most_repairs = can_repair * min(guarded, otherwise) / each

    def __call__(self, weights: Tensor, source: Tensor, target: Tensor) -> bool:
        layout = self._correlation.weights.layout
        taps = weights if self._tap_divisor == 1 else weights / self._tap_divisor
        taps = taps.permute(self._tap_order).contiguous().as_strided(*layout[:2])
        rejections = self._transform(source, taps, target)
        if (count := int(rejections)) > self._most_repairs:
            return bool(self._guarded and self._guarded(weights, source, target))
        if count:
            self._repair(source, taps, target, rejections)
        return True

    @property
    def _gpu(self) -> machines.Gpu:
        gpu = machines.describe(self._device)
        assert isinstance(gpu, machines.Gpu)
        return gpu

    @functools.cached_property
    def _repair(self) -> waiting.Function:
        rejections = Buffer("rejections", self._rejections.layout)
        steps = Plan([cuda.repair(self._correlation, rejections, self._gpu, skips_zeros=True)])
        arguments = self._arguments | {"rejections": rejections.layout}
        return executor.build(steps, arguments, [], self._device)
