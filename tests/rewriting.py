"""Running a model through `faltung.compile`'s patterns, without waiting for Inductor."""

import contextlib
import copy
from unittest import mock

import torch

from faltung.conv.fused import passes
from faltung.graph import compiled, nodes
from faltung.graph import patterns as all_patterns
from faltung.graph.patterns import steps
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


@contextlib.contextmanager
def fusing_everything():
    """As if one kernel fused every stage at no cost. The planner's plain passes then run them."""

    def divide(problem):
        return passes.Division(0.0, "any", True, tuple(problem.epilogue.parts))

    with mock.patch.object(passes, "divide", divide), passes_are_dear():
        yield


def passes_are_dear():
    """Every pattern then pays, and leaves to the graph the stages that no kernel fuses."""
    real = steps.microseconds
    return mock.patch.object(steps, "microseconds", lambda node, times: 1e6 * real(node, times))


def step(model, *inputs, run=None):
    """The output, every gradient and the buffers after one step, by name."""
    inputs = [x.detach().clone().requires_grad_(torch.is_grad_enabled()) for x in inputs]
    found = {"output": (output := (model if run is None else run)(*inputs))}
    if output.requires_grad:
        sources = dict(model.named_parameters()) | {f"input {n}": x for n, x in enumerate(inputs)}
        sources = {name: each for name, each in sources.items() if each.requires_grad}
        seeded = torch.Generator().manual_seed(1)
        weights = torch.randn(output.shape, generator=seeded).to(output.device)
        gradients = torch.autograd.grad((output * weights).sum(), list(sources.values()))
        found |= dict(zip(sources, gradients, strict=True))
    return found | {name: buffer.clone() for name, buffer in model.named_buffers()}


def errors(found, exact):
    """Relative to each tensor's norm, or to the greatest of all for one that is nearly 0."""
    assert found.keys() == exact.keys()
    norms = {name: tensor.double().norm().item() for name, tensor in exact.items()}
    floor = 1e-2 * max(norms.values())
    return {
        name: (found[name].double() - exact[name]).norm().item() / max(norms[name], floor)
        for name in exact
    }


def check(model, *inputs, limit=2e-5, **options):
    """Holds a step of the rewritten model to one in float64, and gives the last graph."""
    exact = step(copy.deepcopy(model).double(), *(x.double() for x in inputs))
    eager = step(copy.deepcopy(model), *inputs)
    run, graphs = rewriting(model, **{"fullgraph": True} | options)
    found = step(model, *inputs, run=run)
    wrong = {name: error for name, error in errors(found, exact).items() if not error < limit}
    assert not wrong, wrong
    assert found["output"].dtype == eager["output"].dtype
    assert found["output"].stride() == eager["output"].stride()
    return graphs[-1]
