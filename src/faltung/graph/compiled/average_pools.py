"""Gradients of average pools that Inductor would get wrong, in forms that it gets right.

- With `ceil_mode`, it divides a window that overhangs the padding by the whole kernel's size:
  https://github.com/pytorch/pytorch/issues/198119.
- It leaves large windows to ATen, whose CUDA kernel for channels last has misplaced the padding:
  https://github.com/pytorch/pytorch/issues/188344. Our layers give it that layout unasked.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from faltung.runtime import torch_compat

aten = torch.ops.aten
_POOLS = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
_GRADIENTS = {2: aten.avg_pool2d_backward.default, 3: aten.avg_pool3d_backward.default}
_MOST_UNROLLED_TAPS = 25  # Inductor writes its own kernel for at least these.


@functools.cache
def correct_inductor() -> None:
    """For the rest of the process, since a backward graph is compiled whenever it is first run."""
    for dims, operator in _GRADIENTS.items():
        torch_compat.decompose_for_inductor(operator, functools.partial(_gradient, dims))


def _gradient(
    dims: int,
    grad_output: Tensor,
    input: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Any:
    gradient, window = _GRADIENTS[dims], (kernel, stride, padding, ceil_mode)
    if ceil_mode and counts_padding and divisor is None:
        share_inside = _POOLS[dims](input.new_ones(1, *input.shape[-dims:]), *window)
        return gradient(grad_output * share_inside, input, *window, False, None)
    if (dims, input.dim()) == (2, 4) and any(padding) and math.prod(kernel) > _MOST_UNROLLED_TAPS:
        # Without a batch axis, no tensor is channels last.
        planes = (each.flatten(0, 1) for each in (grad_output, input.new_empty(input.shape)))
        return gradient(*planes, *window, counts_padding, divisor).view(input.shape)
    return NotImplemented
