"""Running a model through `faltung.compile`'s patterns, without waiting for Inductor."""

import torch

from faltung.graph import compiled, nodes
from faltung.graph import patterns as all_patterns
from faltung.graph.patterns.layer import Layer, is_fused


def rewriting(model, patterns=all_patterns.PATTERNS, then="eager", **options):
    """The compiled model, and a list that gets each rewritten graph. `then` is torch's backend."""
    graphs = []

    def backend(module, inputs):
        compiled.rewrite(module, patterns)
        graphs.append(module.graph)
        return torch._dynamo.lookup_backend(then)(module, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, **options), graphs


def rewritten(model, *inputs, patterns=all_patterns.PATTERNS, **options):
    """The result, and the one rewritten graph."""
    run, graphs = rewriting(model, patterns, fullgraph=True, **options)
    return run(*inputs), graphs[-1]


def operations(graph):
    """The names of its ATen operators."""
    return [name for node in graph.nodes if (name := nodes.operation(node))]


def fused_layers(graph):
    return [Layer.of(node) for node in graph.nodes if is_fused(node)]
