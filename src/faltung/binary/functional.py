"""The public binary layers, for inference. `nn.py` has those that train."""

from typing import Any

import torch
from torch import Tensor

from faltung.binary import dispatch
from faltung.binary.bits import BitTensor
from faltung.conv import Padding, Size

PerChannel = Tensor | float | None


def conv2d(
    input: BitTensor | Tensor,
    weight: BitTensor,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    *,
    pad_value: int = 0,
    scale: PerChannel = None,
    bias: PerChannel = None,
    residual: Tensor | None = None,
    slope: PerChannel = None,
    pool: int = 1,
    threshold: PerChannel = None,
    direction: PerChannel = None,
    keep_value: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """`a = maxpool(prelu(sums * scale + bias + residual, slope))`, or its bits under a threshold.

    `sums` is `torch.nn.functional.conv2d` of the values +1 and -1, and is exact.

    Args:
        input: (N, C_in, H, W). A tensor of floats is taken as it is, as a first layer's pixels.
        weight: (C_out, C_in, kH, kW), from `pack`. Its first use puts it in the kernel's order.
        stride, padding, dilation: as for `faltung.conv2d`.
        pad_value: what lies outside the image: 0, 1 or -1.
        scale, bias, slope: (C_out,), or one number.
        residual: broadcasts to the sums.
        pool: the side of windows that do not overlap. Those at the far edges may be smaller.
        threshold: (C_out,), or one number. With it, the result is the bits of `a >= threshold`.
        direction: 1 or -1 for each channel. Where it is -1, the bits are of `a <= threshold`.
        keep_value: whether to return `(bits, a)`.
        dtype: if given, `a.to(dtype)` is returned in place of `a`. A threshold still sees `a`.
            int16 saturates, and what int32 cannot hold is unspecified.

    Returns:
        `a`, channels last and without gradients, or its `BitTensor`, or both. `a` is int32 unless
        `input`, `scale`, `bias`, `residual` or `slope` holds floats.

    Raises:
        ArgumentError: if an argument cannot be used, the filter has more than 2²⁴ bits, or the
            call is exported or under `torch.func`.

    >>> from faltung.binary import pack
    >>> x, w = pack(torch.randn(2, 100, 8, 8)), pack(torch.randn(40, 100, 3, 3))
    >>> conv2d(x, w, padding=1).dtype
    torch.int32
    >>> conv2d(x, w, padding=1, pool=2, threshold=torch.randn(40))
    BitTensor(shape=(2, 40, 4, 4), device='cpu')
    """
    options = (stride, padding, dilation, pad_value, pool)
    channels = (scale, bias, slope, direction, threshold)
    return dispatch.call(options, keep_value, dtype, input, weight, channels, residual)


def linear(
    input: BitTensor | Tensor,
    weight: BitTensor,
    *,
    scale: PerChannel = None,
    bias: PerChannel = None,
    residual: Tensor | None = None,
    slope: PerChannel = None,
    threshold: PerChannel = None,
    direction: PerChannel = None,
    keep_value: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """`conv2d` for input (N, C_in) and weight (C_out, C_in): the sums are `input @ weight.T`.

    The result is (N, C_out). The other arguments and the errors are those of `conv2d`.

    >>> from faltung.binary import pack
    >>> linear(pack(torch.ones(1, 70)), pack(-torch.ones(2, 70)), bias=torch.tensor([0, 5]))
    tensor([[-70, -65]], dtype=torch.int32)
    """
    channels = (scale, bias, slope, direction, threshold)
    return dispatch.call(None, keep_value, dtype, input, weight, channels, residual)
