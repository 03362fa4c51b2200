"""A run of a graph's nodes as a module, which makes a plan for each layout of its inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node, map_arg

from faltung.graph import nodes
from faltung.graph.hooks import Unhooked
from faltung.graph.plans import layers, operators
from faltung.graph.plans.builder import Builder, Empty
from faltung.runtime import cache, executor, machines, modes
from faltung.runtime.layout import Operand
from faltung.runtime.memory import Arenas
from faltung.runtime.plan import Buffer
from faltung.runtime.routes import Routes

_CPU = torch.device("cpu")
# Routes are found by tensors, and a run that starts from a constant may be given only sizes.
_NO_TENSORS = (torch.ones(1, device=_CPU),)


class Joined(Unhooked):
    """It takes tensors and sizes, and gives a sequence of them."""

    def __init__(
        self,
        whole: fx.GraphModule,
        inputs: list[Node],
        run: list[Node],
        outputs: list[Node],
        arenas: Arenas,
    ) -> None:
        super().__init__()
        graph, root, self._rules = fx.Graph(), dict[str, Any](), dict[str, Callable[..., Any]]()
        copies = {node: graph.placeholder(node.name) for node in inputs}

        def copy_of(node: Node) -> Node:
            if node not in copies:
                root[name := f"constant_{node.name}"] = nodes.evaluate(node)
                copies[node] = graph.get_attr(name)
            return copies[node]

        for node in run:
            copies[node] = graph.node_copy(node, copy_of)
            if node.op == "call_module":
                root[str(node.target)] = whole.get_submodule(str(node.target))
            if rule := layers.rule(whole, node) or operators.rule(node):
                self._rules[copies[node].name] = rule
        graph.output(tuple(map(copy_of, outputs)))
        self.one_by_one, self._arenas, self._routes = fx.GraphModule(root, graph), arenas, Routes()
        readers = {user for node in outputs for user in node.users} - {*run}
        is_last = all(reader.op == "output" for reader in readers)
        self._is_lone = is_last and len(graph.find_nodes(op="call_module")) == 1
        self._by_layouts = cache.Cache[Callable[..., Any]]()

    def forward(self, *given: Any) -> Any:
        tensors = tuple([each for each in given if isinstance(each, Tensor)]) or _NO_TENSORS
        sizes = tuple([each for each in given if not isinstance(each, Tensor)])
        if (run := self._routes.find(sizes, tensors)) is None:
            run = self._route(given) if modes.are_plain(*tensors) else self.one_by_one.forward
            self._routes.add(sizes, tensors, run, is_ours=True)
        return run(*given)

    def _route(self, given: tuple[Any, ...]) -> Callable[..., Any]:
        """Routes also differ in torch's modes, as a check and a call do, but plans need not."""
        layouts = tuple(Operand.of(each) if isinstance(each, Tensor) else each for each in given)
        key = (layouts, cache.switches())
        return self._by_layouts.get(key) or self._by_layouts.keep(key, self._build(layouts))

    def _build(self, layouts: tuple[Any, ...]) -> Callable[..., Any]:
        machine = machines.describe(_CPU)
        if cache.is_disabled() or not isinstance(machine, machines.Cpu):
            return self.one_by_one.forward
        named = {f"input_{index}": each for index, each in enumerate(layouts)}
        arguments = {name: x if isinstance(x, Operand) else None for name, x in named.items()}
        values = [Buffer(name, each) if arguments[name] else each for name, each in named.items()]
        builder = Builder(machine, self._is_lone)
        try:
            results = self._plan(builder, values)
        except Empty:
            return self.one_by_one.forward
        constants = {name: Operand.of(tensor) for name, tensor in builder.constants.items()}
        buffers = [each for each in results if isinstance(each, Buffer)]
        run = executor.build(builder.plan, constants | arguments, buffers, _CPU, None, self._arenas)
        run = functools.partial(run, *builder.constants.values())
        tensors = run if len(buffers) > 1 else lambda *given: (run(*given),)
        return tensors if buffers == results else functools.partial(_with_sizes, results, tensors)

    def _plan(self, builder: Builder, inputs: list[Any]) -> list[Any]:
        """Gives the buffers and sizes of the results."""
        *steps, output = self.one_by_one.graph.nodes
        values = dict(zip(steps, map(builder.checked, inputs), strict=False))
        for node in steps[len(inputs) :]:
            if node.op == "get_attr":
                values[node] = builder.constant(getattr(self.one_by_one, str(node.target)))
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if rule := self._rules.get(node.name):
                value = builder.checked(rule(builder, *args, **kwargs))
            else:
                value = operators.number_or_item(node, *args)
            readers = [user for user in node.users if nodes.operation(user) != "sym_size"]
            values[node] = value if len(readers) == 1 else builder.stored(value)
        return [builder.result(values[node]) for node in output.args[0]]


def _with_sizes(results: list[Any], run: Callable[..., Any], *given: Any) -> list[Any]:
    tensors = iter(run(*given))
    return [next(tensors) if isinstance(each, Buffer) else each for each in results]
