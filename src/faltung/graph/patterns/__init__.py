"""Rewrites of a graph of ATen operators, one to a file, which `compile` and `freeze` share.

Each leaves as it is whatever it is not sure of, or what the cost model says would not pay. It may
change the strides of any tensor, since its caller restores those that can be seen.
"""

from collections.abc import Iterable
from typing import Protocol

from torch.fx import Graph

from faltung.graph.patterns import (
    activations,
    channel_norms,
    channel_sums,
    concatenation,
    convolutions,
    editing,
    epilogues,
    excitation,
    identities,
    interpolation,
    layout,
    layout_edges,
    norms,
    padding,
    patches,
    shortcuts,
    swish,
    upsampling,
)


class Pattern(Protocol):
    """What a pattern's file defines."""

    def rewrite(self, graph: Graph) -> None: ...


PATTERNS: tuple[Pattern, ...] = (
    identities,
    swish,
    layout,
    padding,
    upsampling,
    patches,
    epilogues,
    shortcuts,
    concatenation,
    norms,
    channel_norms,
    channel_sums,
    excitation,
    activations,
    convolutions,
    layout_edges,
    interpolation,
)


def rewrite(graph: Graph, patterns: Iterable[Pattern] = PATTERNS) -> None:
    for pattern in patterns:
        pattern.rewrite(graph)
        editing.remove_unused(graph)
