"""Squeeze-and-excite: its pool from the statistics of the convolution before, and its gate as the
prologue of the one after. Behind a norm that takes statistics, norms.py has done both.
"""

from torch.fx import Graph

from faltung.fusion.stages import Prologue, Statistics
from faltung.graph.patterns import editing, producers, steps
from faltung.graph.patterns.takers import Takers


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (steps.is_pool(node) and node.users):
            continue
        x = node.all_input_nodes[0]
        if (takers := Takers.of(x)) and takers.gates:
            gating = steps.microseconds(x, 2 + 4 * editing.needs_gradient(x))
            if takers.gain(x, Prologue()) + gating > 0:
                takers.take(x, Prologue())
        if producers.gain_of_statistics(x, Statistics.CHANNELS) > 0:
            _, mean, _ = producers.with_statistics(x, Statistics.CHANNELS)
            editing.replace(node, steps.pooled(node, mean))
