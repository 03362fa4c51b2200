"""A frozen graph on a CPU as few plans: each run of nodes that our kernels compute becomes one.

A plan is one call from Python and one parallel region. The feature maps inside it lie in an arena
that is kept from call to call, so a warm call allocates only its results.
"""

import operator

import torch
from torch import Tensor, fx
from torch.fx import Node

from faltung.graph import layouts, nodes
from faltung.graph.plans import layers, operators
from faltung.graph.plans.joined import Joined
from faltung.runtime import machines
from faltung.runtime.memory import Arenas

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def join(module: fx.GraphModule, arenas: Arenas) -> None:
    """Afterwards its `meta["joined"]` has the names of the operators that our kernels replace."""
    graph, module.meta["joined"] = module.graph, []
    has_kernels = isinstance(machines.describe(torch.device("cpu")), machines.Cpu)
    if not has_kernels or any(map(layouts.sees_strides, graph.nodes)):
        return
    run: dict[Node, None] = {}
    for node in list(graph.nodes):
        if nodes.is_constant(node):
            continue
        if _has_a_plan(module, node, run):
            run[node] = None
        elif run.keys() & node.all_input_nodes:
            if any(each.op == "call_module" for each in run):
                _replace(module, [*run], arenas)
            run = {}
    graph.eliminate_dead_code(nodes.must_stay)


def _has_a_plan(module: fx.GraphModule, node: Node, run: dict[Node, None]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in run and isinstance(node.args[1], int)
    if _is_size(node):
        return bool(run.keys() & node.all_input_nodes)
    given = [each for each in node.all_input_nodes if not _is_size(each)]
    if not (given and all(map(_is_float32, [node, *given]))):
        return False
    if not all(isinstance(nodes.traced(each), Tensor) for each in given):
        return False
    return (layers.rule(module, node) or operators.rule(node)) is not None


def _is_size(node: Node) -> bool:
    """Other numbers may change with every call, and each value would need a plan."""
    if node.target in _ARITHMETIC:
        return all(map(_is_size, node.all_input_nodes))
    return nodes.operation(node) == "sym_size"


def _is_float32(node: Node) -> bool:
    kinds = {(each.dtype, each.layout, each.is_cpu) for each in nodes.traced_tensors(node)}
    return kinds == {(torch.float32, torch.strided, True)}


def _replace(module: fx.GraphModule, run: list[Node], arenas: Arenas) -> None:
    inside = set(run)
    read = dict.fromkeys(each for node in run for each in node.all_input_nodes)
    inputs = [node for node in read if node not in inside and not nodes.is_constant(node)]
    outputs = [node for node in run if node.users.keys() - inside]
    name = f"joined_{run[-1].name}"
    module.add_module(name, Joined(module, inputs, run, outputs, arenas))
    with module.graph.inserting_before(run[-1].next):
        call = module.graph.call_module(name, tuple(inputs))
        for index, old in enumerate(outputs):
            new = module.graph.call_function(operator.getitem, (call, index))
            new.meta["val"] = nodes.traced(old)
            old.replace_all_uses_with(new, lambda user: user not in inside)
    module.meta["joined"] += nodes.working_operators(run)
    for node in reversed(run):
        module.graph.erase_node(node)
