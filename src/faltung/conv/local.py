"""The public locally connected functions: convolutions whose positions do not share weights."""

from torch import Tensor
from torch.nn import Module

from faltung.conv.dispatch import call
from faltung.conv.functional import Padding, Size
from faltung.conv.problem import Pass

_LOCAL = (True, False, None)  # the fields of `Arguments` from `is_local` on


def local_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`local_conv2d` for input (N, C_in, L) and weight (L_out, C_out, C_in / groups, kL).

    >>> local_conv1d(torch.randn(2, 4, 10), torch.randn(8, 6, 4, 3)).shape
    torch.Size([2, 6, 8])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((Pass.FPROP, 1, *options, *_LOCAL), input, weight, bias, residual)


def local_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`conv2d` with a weight for each output position. PyTorch has no such function.

    Output (y, x) is that of `conv2d(input, weight[y, x], ...)`.

    Args:
        weight: (H_out, W_out, C_out, C_in / groups, kH, kW). It is read in place if its input
            channels lie next to each other, as in `faltung.nn.LocallyConnected2d`, and is
            otherwise copied.
        bias: (C_out,), or (C_out, H_out, W_out).
        algorithm: "auto", "implicit_gemm" or "torch".

    The other arguments, the result's shape and the errors are those of `conv2d`. Channels-last
    inputs are the fastest.

    >>> x, w = torch.randn(2, 3, 8, 9), torch.randn(8, 9, 16, 3, 3, 3)
    >>> local_conv2d(x, w, torch.randn(16, 8, 9), padding=1, activation="relu").shape
    torch.Size([2, 16, 8, 9])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((Pass.FPROP, 2, *options, *_LOCAL), input, weight, bias, residual)


def local_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`local_conv2d` for input (N, C_in, D, H, W).

    `weight` is (D_out, H_out, W_out, C_out, C_in / groups, kD, kH, kW).

    >>> local_conv3d(torch.randn(1, 2, 4, 4, 4), torch.randn(2, 2, 2, 5, 2, 3, 3, 3)).shape
    torch.Size([1, 5, 2, 2, 2])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((Pass.FPROP, 3, *options, *_LOCAL), input, weight, bias, residual)
