"""The launch of fourier_repair.cu, which sums directly what the transforms' check has rejected."""

import math
import struct

from faltung.runtime.borders import Border
from faltung.runtime.cuda.driver import WARP_SIZE
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Launch
from faltung.runtime.sizes import ceil_div
from faltung.spectral.cuda import kernels
from faltung.spectral.cuda.problem import Arrays, Correlation

_RESIDENT_BLOCKS = 32  # of a multiprocessor on Hopper
_AXES = ("planes", "rows", "cols")


def repair(correlation: Correlation, rejections: Buffer, gpu: Gpu, skips_zeros: bool) -> Launch:
    """With `skips_zeros`, a zero weight reads nothing."""
    source, weights, target = correlation.source, correlation.first_tap, correlation.target
    program = kernels.program(
        "repair",
        Source=source.layout.dtype,
        Weight=weights.layout.dtype,
        Target=target.layout.dtype,
        Border=Border,
        kSumsSamples=correlation.sums_samples,
        kSkipsZeros=skips_zeros,
    )
    arrays = _permuted(Arrays.of(correlation))
    cols = arrays.target.cols.size
    runs_of_row = ceil_div(cols, WARP_SIZE)
    # Odd, or rejections at the same place of each row would all fall to a few blocks.
    blocks = gpu.multiprocessors * _RESIDENT_BLOCKS - 1
    return program.launch(
        blocks,
        WARP_SIZE,
        pointers={"source": source, "weights": weights, "target": target, "rejections": rejections},
        params={
            **arrays._asdict(),
            "samples": correlation.samples,
            "channels": correlation.channels,
            "runs_of_row": runs_of_row,
            "runs": math.prod(target.layout.shape) // cols * runs_of_row,
            "blocks": blocks,
        },
        values=struct.pack("d", correlation.cval),
    )


def _permuted(arrays: Arrays) -> Arrays:
    """So that the columns are the axis along which a warp shares the most products."""

    def products(axis: str) -> int:
        results, taps = (getattr(each, axis).size for each in (arrays.target, arrays.weights))
        return int(min(results, WARP_SIZE) * taps)

    order = dict(zip(_AXES, sorted(_AXES, key=products), strict=True))
    turned = (a._replace(**{new: getattr(a, old) for new, old in order.items()}) for a in arrays)
    return Arrays(*turned)
