"""The oracle itself, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer

from faltung.conv import reference
from faltung.conv.problem import Pass


@pytest.mark.parametrize("border", ["zeros", "reflect", "replicate", "circular"])
def test_passes_match_torch(border):
    layer = Layer((11, 12), (3, 4), (2, 1), ((1, 2), (3, 0)), (1, 2), inputs=2, outputs=3)
    layer.border, layer.dtype = border, torch.float64
    input, weight = (tensor.requires_grad_() for tensor in layer.tensors("cpu")[:2])
    padded = F.pad(input, (3, 0, 1, 2), "constant" if border == "zeros" else border)
    output = F.conv2d(padded, weight, None, layer.stride, 0, layer.dilation, layer.groups)
    gradient = torch.randn_like(output)
    expected = (output, *torch.autograd.grad(output, (input, weight), gradient))
    operands = ((input, weight), (gradient, weight), (input, gradient))
    for pass_, pair, wanted in zip(Pass, operands, expected, strict=True):
        torch.testing.assert_close(reference.compute(pass_, layer.geometry, *pair), wanted)


def test_error_is_relative_and_nan_passes_no_limit():
    expected = torch.tensor([3.0, 4.0], dtype=torch.float64)
    assert reference.error(torch.tensor([3.0, 4.5]), expected) == pytest.approx(0.1)
    assert not reference.error(torch.tensor([3.0, torch.nan]), expected) <= 1e9
