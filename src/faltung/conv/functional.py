"""The public convolution functions."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module

from faltung.conv.dispatch import call
from faltung.conv.problem import Pass

Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

_FPROP, _DGRAD, _WGRAD = Pass
_SHARED = (False, False, None)  # the fields of `Arguments` from `is_local` on


def conv1d(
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
    """`conv2d` for input (N, C_in, L) and weight (C_out, C_in / groups, kL).

    Equals `activation(torch.nn.functional.conv1d(...) + residual)`. A causal convolution pads only
    before the sequence:

    >>> x, w = torch.randn(2, 16, 100), torch.randn(16, 1, 4)
    >>> conv1d(x, w, padding=[(3, 0)], groups=16, activation="silu").shape
    torch.Size([2, 16, 100])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((_FPROP, 1, *options, *_SHARED), input, weight, bias, residual)


def conv2d(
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
    """`activation(torch.nn.functional.conv2d(...) + residual)`, by the fastest algorithm.

    Args:
        input: (N, C_in, H, W) or (C_in, H, W), with any strides.
        weight: (C_out, C_in / groups, kH, kW).
        bias: (C_out,).
        stride, dilation: an int, or one for each axis.
        padding: an int; an int or a `(before, after)` pair for each axis; "valid"; or "same",
            which gives `ceil(size / stride)` outputs and puts an odd element after.
        groups: how many independent blocks the channels form.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        residual: added before the activation; it broadcasts to the output.
        activation: None; "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "mish",
            "gelu", "gelu_tanh", "hardsigmoid" or "hardswish"; or torch's module for one of those,
            such as `torch.nn.LeakyReLU(0.2)`.
        algorithm: "auto", "depthwise", "direct", "fft", "implicit_gemm", "winograd" or "torch". A
            named one runs or raises; it never falls back.

    Returns:
        (N, C_out, H_out, W_out), channels last if `input` is. With the padding's two amounts,
            `H_out = (H + before + after - dilation * (kH - 1) - 1) // stride + 1`.

    Raises:
        ArgumentError: before anything runs, if an argument cannot be used.

    >>> x, w = torch.randn(2, 16, 28, 28), torch.randn(16, 1, 7, 7)
    >>> conv2d(x, w, padding="same", groups=16, residual=x, activation="relu").shape
    torch.Size([2, 16, 28, 28])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((_FPROP, 2, *options, *_SHARED), input, weight, bias, residual)


def conv3d(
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
    """`conv2d` for input (N, C_in, D, H, W) and weight (C_out, C_in / groups, kD, kH, kW).

    Equals `activation(torch.nn.functional.conv3d(...) + residual)`.

    >>> conv3d(torch.randn(1, 4, 8, 9, 10), torch.randn(4, 1, 3, 3, 3), groups=4).shape
    torch.Size([1, 4, 6, 7, 8])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, activation, 0, None)
    return call((_FPROP, 3, *options, *_SHARED), input, weight, bias, residual)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`conv_transpose2d` for input (N, C_in, L) and weight (C_in, C_out / groups, kL).

    Equals `activation(torch.nn.functional.conv_transpose1d(...) + residual)`.

    >>> conv_transpose1d(torch.randn(1, 4, 10), torch.randn(4, 1, 2), stride=2, groups=4).shape
    torch.Size([1, 4, 20])
    """
    options = (stride, padding, dilation, groups, algorithm, "zeros", activation, output_padding)
    return call((_DGRAD, 1, *options, None, *_SHARED), input, weight, bias, residual)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`activation(torch.nn.functional.conv_transpose2d(...) + residual)`.

    This is the transpose of `conv2d`, and has its arguments and errors, with these differences.

    Args:
        weight: (C_in, C_out / groups, kH, kW).
        padding: is cut from the output. "same" leaves `size * stride` outputs.
        output_padding: is added after the output. It must be less than stride or dilation.

    Returns:
        (N, C_out, H_out, W_out), where `H_out` is
            `(H - 1) * stride + dilation * (kH - 1) + 1 - before - after + output_padding`.

    >>> x, w = torch.randn(1, 8, 14, 14), torch.randn(8, 1, 4, 4)
    >>> conv_transpose2d(x, w, stride=2, padding=1, groups=8).shape
    torch.Size([1, 8, 28, 28])
    """
    options = (stride, padding, dilation, groups, algorithm, "zeros", activation, output_padding)
    return call((_DGRAD, 2, *options, None, *_SHARED), input, weight, bias, residual)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    residual: Tensor | None = None,
    activation: str | Module | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`conv_transpose2d` for input (N, C_in, D, H, W), weight (C_in, C_out / groups, kD, kH, kW).

    Equals `activation(torch.nn.functional.conv_transpose3d(...) + residual)`.

    >>> conv_transpose3d(torch.randn(1, 4, 5, 6, 7), torch.randn(4, 1, 2, 2, 2), groups=4).shape
    torch.Size([1, 4, 6, 7, 8])
    """
    options = (stride, padding, dilation, groups, algorithm, "zeros", activation, output_padding)
    return call((_DGRAD, 3, *options, None, *_SHARED), input, weight, bias, residual)


def conv1d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """The gradient of `conv1d`'s weight, as `torch.nn.grad.conv1d_weight`. See `conv2d_weight`.

    >>> conv1d_weight(torch.randn(2, 4, 10), (4, 1, 3), torch.randn(2, 4, 8), groups=4).shape
    torch.Size([4, 1, 3])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, None, 0, weight_size)
    return call((_WGRAD, 1, *options, *_SHARED), input, grad_output, None, None)


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """The gradient of `conv2d`'s weight, as `torch.nn.grad.conv2d_weight`.

    Args:
        weight_size: (C_out, C_in / groups, kH, kW), which is the result's shape.
        grad_output: the gradient of the output, (N, C_out, H_out, W_out).

    The other arguments, and the errors, are those of the `conv2d` call.

    >>> x, grad_output = torch.randn(2, 8, 14, 14), torch.randn(2, 8, 14, 14)
    >>> conv2d_weight(x, (8, 1, 3, 3), grad_output, padding=1, groups=8).shape
    torch.Size([8, 1, 3, 3])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, None, 0, weight_size)
    return call((_WGRAD, 2, *options, *_SHARED), input, grad_output, None, None)


def conv3d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """The gradient of `conv3d`'s weight, as `torch.nn.grad.conv3d_weight`. See `conv2d_weight`.

    >>> x = torch.randn(1, 4, 6, 6, 6)
    >>> conv3d_weight(x, (4, 1, 3, 3, 3), torch.randn_like(x), padding=1, groups=4).shape
    torch.Size([4, 1, 3, 3, 3])
    """
    options = (stride, padding, dilation, groups, algorithm, padding_mode, None, 0, weight_size)
    return call((_WGRAD, 3, *options, *_SHARED), input, grad_output, None, None)
