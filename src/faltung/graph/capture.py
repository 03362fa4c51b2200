"""A model as a graph of torch's operators, through `torch.export`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from faltung.graph import exporting, guards, nodes, outputs, refusals, symbols, writes
from faltung.graph.copying import copy_of
from faltung.graph.inputs import Inputs
from faltung.runtime import torch_compat

_FAILS = "cannot be captured by torch.export"
Axes = tuple[tuple[int, ...], ...]  # of each input tensor


class _ModelFailed(Exception):
    """Carries an error out of the export, which for some kinds would print the graph so far."""


class Capture(NamedTuple):
    """`module` takes the inputs' `operands` and gives the leaves of the output.

    No operator in it overwrites a value that anything else can see.
    """

    module: fx.GraphModule
    output_spec: outputs.Spec
    guards: list[guards.Formula]  # on the inputs' `variables`
    reads: int  # how often the model's Python asked for a tensor's values


def capture(model: nn.Module, inputs: Inputs, varying: Axes, free: Sequence[int]) -> Capture:
    """The graph is general for the sizes of the `varying` axes, and for the numbers at `free`."""
    mode, specs, numbers = exporting.CaptureMode(), list[outputs.Spec](), dict[int, Any]()

    class OnTensors(nn.Module):
        def forward(self, tensors: list[Tensor], scalars: list[Tensor]) -> Sequence[Any]:
            numbers.update(symbols.traced(inputs, free, scalars))
            args, kwargs = inputs.rebuild(tensors, numbers)
            originals = {id(numbers[index]): inputs.given_numbers[index] for index in free}
            try:
                with symbols.passing_for(originals, model), mode.active():
                    method = getattr(self.get_submodule("model"), inputs.method)
                    result = outputs.flatten(method(*args, **kwargs))
            except Exception as error:
                raise _ModelFailed(error) from None
            specs.append(result.spec)
            return result.leaves

    # A capture can leave tensors without data in a model's attributes.
    (traced := OnTensors()).model = copy_of(model, shares_weights=True)
    # Copies, or the graph would take two inputs that happen to be one tensor for the same.
    examples = [tensor.detach().clone() for tensor in inputs.tensors]
    axes = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in varying]
    try:
        with exporting.exporting(mode):
            scalars = [symbols.as_tensor(inputs.numbers[index]) for index in free]
            shapes = (axes, [None] * len(scalars))
            program = torch.export.export(traced, (examples, scalars), dynamic_shapes=shapes)
            if symbols.decide_sizes(program.graph, [*numbers.values()]):
                raise NotImplementedError("a size follows from a number")
            _bypass_dropouts(program.graph_module)
            module = _own_module(program)
            if not all(map(_overwrites_nothing_shared, module.graph.nodes)):
                # This takes three times as long as the export, so only such models pay for it.
                module = _own_module(program := _functional(program))
            assumed = _guards(module.graph, inputs, numbers)
    except _ModelFailed as failure:
        (cause,) = failure.args
        where = [f" at {line}" for line in exporting.user_lines(cause) if line]
        raise refusals.no_capture(model, "".join([_FAILS, *where[-1:]]), cause) from cause
    except Exception as error:
        raise refusals.no_capture(model, _FAILS, error) from error
    if caught := [line for e in mode.failed_reads for line in exporting.user_lines(e)[:1] if line]:
        reason = f"reads a tensor's values in {caught[0]}, and catches the error of a capture"
        raise refusals.no_capture(model, reason)
    if objection := writes.objection(program, inputs):
        raise refusals.refusal(model, objection)
    symbols.take_numbers(module, inputs, free)
    return Capture(module, specs[-1], assumed, mode.reads)


def _bypass_dropouts(module: fx.GraphModule) -> None:
    """Outside training they return their very argument, which torch 2.11 takes for a copy."""
    for node in module.graph.nodes:
        if nodes.operation(node) in nodes.DROPOUTS and not nodes.arguments(node)["train"]:
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
    module.recompile()


def _functional(program: Any) -> Any:
    """Torch misses views that no schema declares, unless it may look inside their operators."""
    views = {n.target for n in program.graph.nodes if nodes.viewed(n) and not nodes.overwrites(n)}
    known = torch.export.default_decompositions()
    hidden = {op: known[op] for op in views if op in known and not op.is_view}
    program.example_inputs = None  # Or it would test guards on numbers, whose names it lacks.
    return program.run_decompositions(hidden)


def _own_module(program: Any) -> fx.GraphModule:
    """With the weights as attributes, only the model's own outputs, and no idle operators."""
    root, graph, copies = nn.Module(), fx.Graph(), dict[fx.Node, fx.Node]()
    signature, weights = program.graph_signature, program.state_dict | program.constants
    targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    for node in program.graph.nodes:
        if node.op == "output":
            results = zip(node.args[0], signature.output_specs, strict=True)
            own = [value for value, spec in results if spec.kind.name == "USER_OUTPUT"]
            graph.output(fx.map_arg(own, copies.__getitem__))
        elif node.name in targets:
            # A parameter stays one, since `matmul` sums in another order for those.
            weight = weights[targets[node.name]]
            root.register_buffer(node.name, weight)
            copies[node] = graph.get_attr(node.name)
            copies[node].meta["val"] = nodes.traced(node)
            nodes.mark_weight(copies[node], weight.detach())
        elif nodes.operation(node) == "alias":
            copies[node] = copies[node.args[0]]
        elif nodes.operation(node) != torch_compat.ASSERT_METADATA:
            if node.op == "get_attr":
                setattr(root, node.target, getattr(program.graph_module, node.target))
            copies[node] = graph.node_copy(node, copies.__getitem__)
            nodes.mark_if_constant(copies[node])
    return fx.GraphModule(root, graph)


def _overwrites_nothing_shared(node: fx.Node) -> bool:
    if isinstance(node.target, torch_compat.HigherOrderOperator):
        return False
    if not nodes.overwrites(node):
        # A norm in training updates its statistics, though its schema does not say so.
        return not (nodes.takes_statistics(node) and nodes.arguments(node).get("running_mean"))
    written = [each.name for each in nodes.schema(node).arguments if each.is_write]
    target = node.all_input_nodes[0]
    is_fresh = nodes.schema(target) and (nodes.overwrites(target) or not nodes.viewed(target))
    # A change of shape in place, such as `unsqueeze_`, would spoil what was traced for `target`.
    keeps_shape = torch.Tag.inplace_view not in node.target.tags  # type: ignore[union-attr]
    return written == ["self"] and is_fresh and keeps_shape and len(target.users) == 1


def _guards(graph: fx.Graph, inputs: Inputs, numbers: dict[int, Any]) -> list[guards.Formula]:
    """Torch treats sizes of 0 and 1 apart, and does not always record that."""
    sizes = [
        size for node in graph.find_nodes(op="placeholder") for size in nodes.traced(node).shape
    ]
    ample = [
        ["lt", 1, ["variable", i]] for i, size in enumerate(sizes) if not isinstance(size, int)
    ]
    return ample + guards.of([*sizes, *(dict(enumerate(inputs.numbers)) | numbers).values()])
