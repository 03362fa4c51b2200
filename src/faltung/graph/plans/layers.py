"""The rules for the layers of ours that a frozen graph has, as in operators.py."""

import functools
import math
from typing import Any

from torch import fx
from torch.fx import Node

from faltung import norm
from faltung.conv import PreparedConv
from faltung.graph.channel_norms import ChannelNormLayer
from faltung.graph.linear import Linear
from faltung.graph.norm_layers import NormLayer
from faltung.graph.plans import tiles
from faltung.graph.plans.builder import Builder, Pending
from faltung.graph.plans.copies import view
from faltung.graph.plans.operators import Rule
from faltung.runtime.plan import Buffer


def rule(module: fx.GraphModule, node: Node) -> Rule | None:
    layer = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    rules = {
        PreparedConv: _convolve,
        Linear: _linear,
        NormLayer: _norm,
        ChannelNormLayer: _rows_norm,
    }
    found: Any = next((each for kind, each in rules.items() if isinstance(layer, kind)), None)
    return found and functools.partial(found, layer)


def _convolve(layer: PreparedConv, builder: Builder, input: Any, *others: Any) -> Any:
    residual, *terms = [*map(builder.stored, others)] or [None]
    return _after(input, input.layout, layer, builder, residual, *terms)


def _after(input: Any, image: Any, layer: PreparedConv, builder: Builder, *others: Any) -> Any:
    """`image` is the layout in which the layer sees its input."""
    problem = layer.problem(image, *(each and each.layout for each in others))
    if builder.is_lone and not image.is_channels_last:
        # No layer would gain from channels last, and the caller would get a copy turned back.
        problem = problem.with_layouts(problem.source, problem.result.dense(channels_last=False))
    algorithm = layer.algorithm(problem, True)
    stage = tiles.Stage(layer, problem, algorithm, others)
    is_pending = isinstance(input, Pending) and not input.stored
    earlier = input.content if is_pending and isinstance(input.content, tiles.Chain) else None
    if earlier and earlier.takes(stage):
        chain = earlier._replace(stages=(*earlier.stages, stage))
    else:
        chain = tiles.Chain(builder.stored(input).view(image), (stage,))
    if problem.epilogue.statistics is None:
        store = functools.partial(tiles.plan, builder)
        return builder.checked(Pending(problem.result, chain, store))
    results = [Buffer.new(each.name, each.layout) for each in problem.results]
    tiles.plan(builder, chain, *results)
    return results


def _linear(layer: Linear, builder: Builder, input: Any) -> Pending:
    *outer, inputs = input.layout.shape
    rows = input if input.layout.is_contiguous else builder.dense(input, False)
    image = input.layout.dense(True, (1, inputs, math.prod(outer), 1))
    result = _after(rows, image, layer.convolution, builder, None)
    shape = (*outer, result.layout.shape[1])
    result.layout = image._replace(shape=shape).in_order(tuple(range(len(shape))))
    return result


def _norm(layer: NormLayer, builder: Builder, *given: Any) -> Any:
    name, text, detail, tensors = layer.as_pass(*map(builder.stored, given))
    steps, results = norm.plan(name, norm.Norm.parse(text), detail, *tensors)
    places: Any = {each.name: Buffer.new(each.name, each.layout) for each in results}
    builder.add(steps, places)
    first, *others = places.values()
    return first if name in ("forward", "apply") else [first, *others]


def _rows_norm(layer: ChannelNormLayer, builder: Builder, input: Any) -> Buffer:
    rows = builder.dense(view(builder, input, "movedim", layer.axis, -1), channels_last=False)
    result, vectors = Buffer.new("normalized", rows.layout), (layer.scale, layer.shift)
    builder.plan.append(layer.norm.launch(rows, *map(builder.constant, vectors), result))
    return view(builder, result, "movedim", -1, layer.axis)
