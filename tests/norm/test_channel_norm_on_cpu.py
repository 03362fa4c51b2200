"""The CPU's kernel for norms over a pixel's channels, against float64."""

import pytest
import torch

from faltung.channel_norm import ChannelNorm
from faltung.fusion.activations import Activation
from faltung.runtime.layout import Operand

NORMS = {
    "layer": ChannelNorm(True, 1e-5, torch.float32, activation=Activation("gelu")),
    "rms": ChannelNorm(False, 1e-5, torch.float32),
    "unit length": ChannelNorm(False, 1e-12, torch.float32, is_unit_length=True),
}


@pytest.mark.parametrize("channels", [1, 3, 16, 37, 4096])
@pytest.mark.parametrize("name", NORMS)
def test_each_row_depends_only_on_itself(name, channels):
    x, (scale, shift) = torch.randn(9, channels), torch.randn(2, channels)
    x[2], x[4, 0], x[6, -1] = 0, torch.nan, torch.nan
    result = NORMS[name].build(Operand.at(x))(x, scale, shift)
    expected = NORMS[name]._replace(dtype=torch.float64).in_torch(x.double(), scale, shift)
    torch.testing.assert_close(result.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)
