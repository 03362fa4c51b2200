"""Nearest upsampling and then a convolution, as one transposed convolution.

After upsampling by 2, a window of three taps covers only two values of the input:

    upsampled   a a b b c c
    even          u v w         u·a + (v + w)·b
    odd             u v w       (u + v)·b + w·c

That is a transposed layer with stride 2 and the filter (w, v + w, u + v, u). It takes 2/3 of the
products along each axis, and the upsampled feature map is never stored.
"""

import functools
import operator
import re

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.stages import Prologue, widened
from faltung.graph import nodes
from faltung.graph.patterns import editing, feature_maps
from faltung.graph.patterns.feature_maps import Uncast
from faltung.graph.patterns.layer import Layer
from faltung.graph.patterns.steps import scale_factors
from faltung.runtime.layout import Shape

# Torch finds each output's source in float32, which is exact up to this factor and this length.
_LARGEST_FACTOR, _LONGEST = 16, 2**22
_NEAREST = re.compile(r"_?upsample_nearest(_exact)?\dd")


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if (layer := Layer.of(node)) and _is_plain(layer) and (new := _transposed(layer, node)):
            copy = feature_maps.copy_microseconds(layer.input) / 2  # It reads much less.
            if new.microseconds < layer.microseconds + copy:
                editing.replace(node, new.insert(node))


def _is_plain(layer: Layer) -> bool:
    options = layer.options
    return (
        options.output_padding is None
        and options.padding_mode == "zeros"
        and layer.prologue == Prologue()
        and {*options.stride, *options.dilation} == {1}
        and all(isinstance(size, int) for size in nodes.traced(layer.weight).shape)
    )


def _transposed(layer: Layer, node: Node) -> Layer | None:
    uncast, options = Uncast.of(layer.input), layer.options
    axes = zip(nodes.traced(layer.weight).shape[2:], options.padding, strict=True)
    cropped = tuple((taps - 1 - before, taps - 1 - after) for taps, (before, after) in axes)
    if not (factors := _factors(uncast.node)) or min(map(min, cropped)) < 0:
        return None
    # Under autocast, summing the float32 weight rounds each tap only once.
    dtype, weight = nodes.traced(layer.weight).dtype, editing.before_rounding(layer.weight)
    extra = (0,) * len(factors)
    return layer._replace(
        input=uncast.skipping(node),
        weight=editing.emit(node, _summed, weight, factors, options.groups, dtype),
        options=options._replace(stride=factors, padding=cropped, output_padding=extra),
    )


def _factors(node: Node) -> Shape | None:
    """How often it repeats each value along each axis, if that is all that it does."""
    if not _NEAREST.fullmatch(nodes.operation(node)):
        return None
    source = node.all_input_nodes[0]
    old, new = nodes.traced(source).shape[2:], nodes.traced(node).shape[2:]
    examples = zip(*map(nodes.example_sizes, (old, new)), strict=True)
    factors = tuple(after // before for before, after in examples)
    scales = scale_factors(node)
    if any(scale is not None for scale in scales):
        is_whole = [*scales] == [*factors]
    else:  # Sizes are compared as text, since a test of symbols would narrow the graph's range.
        is_whole = [str(size * n) for size, n in zip(old, factors, strict=True)] == [*map(str, new)]
    is_exact = max(nodes.example_sizes(new)) <= _LONGEST and max(factors) <= _LARGEST_FACTOR
    return factors if is_whole and is_exact and max(factors) > 1 else None


def _summed(weight: Tensor, factors: Shape, groups: int, dtype: torch.dtype) -> Tensor:
    """The transposed layer's weight: the flipped filter, convolved with a box of ones."""
    weight = widened(weight)
    weight = weight.flip([*range(2, weight.dim())])
    for axis, factor in enumerate(reversed(factors)):
        shifts = (F.pad(weight, (0, 0) * axis + (n, factor - 1 - n)) for n in range(factor))
        weight = functools.reduce(operator.add, shifts)
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).to(dtype)
