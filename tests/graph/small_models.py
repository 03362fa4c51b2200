"""Models of a few layers, for tests of patterns."""

import torch
from torch import nn


class Model(nn.Module):
    """`forward` takes the model and the input. Parameters and statistics are far from 0 and 1."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            setattr(self, name, module)
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.is_floating_point() and (tensor.dim() == 1 or tensor.shape[1] == 1):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=4, outputs=4, taps=3, dims=2, **options):
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    return kind(inputs, outputs, taps, **{"padding": taps // 2} | options)


def chain(*modules):
    return Model(lambda m, x: m.all(x), all=nn.Sequential(*modules))


def maps(dims=2):
    return torch.randn(2, 4, *(6, 5, 3)[:dims]) + 1
