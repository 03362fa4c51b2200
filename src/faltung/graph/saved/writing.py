"""Saving the graphs of a model."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.graph import comparison, refusals
from faltung.graph.checked import Graph
from faltung.graph.graphs import Graphs
from faltung.graph.inputs import Inputs
from faltung.graph.outputs import Result
from faltung.graph.randomness import OwnRandomNumbers
from faltung.graph.runs import checking
from faltung.graph.saved import calls, programs, trials, values
from faltung.graph.saved.calls import Parameters
from faltung.graph.saved.reading import FORMAT
from faltung.graph.saved.trials import Variant
from faltung.graph.saved.values import Json, Unsupported
from faltung.runtime import files
from faltung.runtime.tensor_files import PathLike

_PROPERTIES = ("config", "dtype", "device")  # for which pipelines ask


def write(graphs: Graphs, examples: list[Inputs], path: PathLike) -> None:
    files.check_writable("path", Path(path))
    model, method, tensors = graphs.model, examples[0].method, dict[str, Tensor]()
    parameters = Parameters.of(getattr(model, method))
    try:
        with checking():
            variants = trials.variants(graphs, examples)
            entries = [_entry(each, graphs, parameters, tensors) for each in variants]
    except Unsupported as error:
        remedy = "save its state_dict(), load that into the original, and freeze again"
        raise refusals.misuse(f"saved with {error} in it", remedy) from None
    weights = {(each.dtype, each.device): None for each in (*model.parameters(), *model.buffers())}
    devices = [device for _, device in weights] + [t.device for t in variants[0].example.tensors]
    header = {
        "model": type(model).__name__,
        "method": method,
        "device": str(max(devices, key=lambda device: device.type != "cpu")),
        "weights": values.encode(list(weights), {}),
        "attributes": _attributes(model, graphs.records),
        "parameters": values.encode(list(parameters), {}),
        "graphs": entries,
    }
    FORMAT.write(path, tensors, header)


def _entry(
    variant: Variant, graphs: Graphs, parameters: Parameters, tensors: dict[str, Tensor]
) -> Json:
    graph, example = graphs.rewritten(variant.graph, variant.example), variant.example
    inputs = [torch.empty(0) for _ in example.operands]
    leaves: Any = graph.module.graph.output_node().args[0]
    results = {leaf: torch.empty(0) for leaf in leaves if isinstance(leaf, fx.Node)}
    output = graph.output_spec.assemble([results.get(leaf, leaf) for leaf in leaves])
    program = programs.encode(graph.module.graph, list(results), tensors)
    places = list(map(leaves.index, results))
    _check(graph, example, json.loads(json.dumps(program)), tensors, places)
    return {
        "takes": _describe(variant, parameters),
        "arguments": values.encode(parameters.bind(*calls.marked(example, inputs)), _slots(inputs)),
        "kinds": values.encode(list(map(calls.kind_of, example.operands)), {}),
        "orders": list(map(list, example.outline.orders)),
        "takes_any_strides": variant.takes_any_strides,
        "takes_a_tensor_twice": variant.takes_a_tensor_twice,
        "keywords": variant.keywords,
        "fixed_layouts": [i for i, place in enumerate(places) if place in variant.fixed_layouts],
        "guards": variant.guards,
        "program": program,
        "output": values.encode(output, _slots(list(results.values()))),
    }


def _check(
    graph: Graph, example: Inputs, program: Json, tensors: dict[str, Tensor], places: list[int]
) -> None:
    """That the graph, as it will be read, gives those leaves of the captured one."""
    expected, module = graph.call(example), programs.decode(program, tensors, lambda device: device)
    with OwnRandomNumbers():
        results = dict(zip(places, module.forward(*example.copy().operands), strict=True))
    leaves = [results.get(place, leaf) for place, leaf in enumerate(expected.leaves)]
    errors = comparison.beyond_a_nudge(Result(leaves, expected.spec), expected)
    if not graph.is_rounding(errors, example):
        raise Unsupported("a graph that a file would change")


def _describe(variant: Variant, parameters: Parameters) -> str:
    """With a star for each size that may vary, and the type for each such number."""
    example, varying = variant.example, variant.varying
    variables = iter(enumerate(example.variables))

    def text(tensor: Tensor) -> calls.Text:
        sizes = itertools.islice(variables, tensor.dim())
        return calls.tensor_text(tensor, ["*" if i in varying else n for i, n in sizes])

    marks: list[Any] = list(map(text, example.tensors))
    marks += [calls.Text(type(n).__name__) if i in varying else n for i, n in variables]
    return calls.describe(parameters.name(*calls.marked(example, marks)))


def _slots(marks: list[Tensor]) -> dict[int, int]:
    return {id(mark): index for index, mark in enumerate(marks)}


def _attributes(model: nn.Module, records: set[str]) -> dict[str, Any]:
    """The public ones that are plain data. The `records` of its calls would be stale."""
    found = {}
    for name in (*vars(model), *_PROPERTIES):
        with contextlib.suppress(Exception):  # A property or a `to_dict` may raise anything.
            if not name.startswith("_") and name not in ("training", *records):
                found[name] = values.encode(getattr(model, name), {})
    return found
