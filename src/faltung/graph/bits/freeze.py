"""`faltung.binary.freeze`. It lives here since `binary` lies below the graphs."""

import re
from collections.abc import Callable
from typing import Any

from faltung.errors import ArgumentError
from faltung.graph.bits.rewriting import Rewriter
from faltung.graph.frozen import Frozen, freeze_with
from faltung.graph.methods import Options

_INSTEAD_OF_ASSIGNING = (
    "To run it in bits, replace `self.weight.data = binarize(...)` in `forward` by "
    "`weight = binarize(...)`, and pass that to `F.conv2d` or `F.linear`"
)


def freeze(
    model: Callable[..., Any], *example_inputs: Any, cuda_graph: bool = False, **named_inputs: Any
) -> Frozen:
    """`faltung.freeze`, which also packs binary layers that were written in plain torch.

    Those are convolutions and linear layers whose weights are ±1 times a scale for each filter, and
    whose input is a sign, however that is spelled. An exact 0 then counts as +1, where `torch.sign`
    gives 0. Print the result to see which layers were left in floats, and why.

    Args:
        model: as for `faltung.freeze`.
        example_inputs, named_inputs: arguments for `model`, best of real data. Each sign is checked
            on them, and stays in floats if it is often 0.
        cuda_graph: as for `faltung.freeze`.

    Raises:
        ArgumentError: as `faltung.freeze` does, and so if `forward` assigns `self.weight.data`.

    >>> class Layer(torch.nn.Linear):
    ...     def forward(self, x):
    ...         return torch.nn.functional.linear(x.sign(), self.weight.sign())
    >>> freeze(torch.nn.Sequential(Layer(64, 10)), torch.randn(2, 64))
    Frozen Sequential, for 2x64
      0  binary linear  binary
    """
    try:
        return freeze_with(Options(cuda_graph, Rewriter()), model, example_inputs, named_inputs)
    except ArgumentError as error:
        if not re.search(r"changes its own \S*weight", str(error)):
            raise
        raise ArgumentError(f"{error}. {_INSTEAD_OF_ASSIGNING}") from None
