"""Padding ahead of a convolution as that layer's own, which needs no copy.

Where some taps then read nothing but zeros, as a causal layer's do on a video's first frame, they
are cut from the filter.
"""

import torch
from torch.fx import Graph, Node

from faltung.errors import ArgumentError
from faltung.fusion.stages import Prologue
from faltung.graph import nodes
from faltung.graph.patterns import editing, feature_maps
from faltung.graph.patterns.feature_maps import Uncast
from faltung.graph.patterns.layer import Layer
from faltung.runtime.sizes import ceil_div


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        given = Layer.of(node)
        if given and given.options.output_padding is None and given.prologue == Prologue():
            layer = given
            while wider := _with_padding(layer, node):
                layer = wider
            if (layer := _without_idle_taps(layer, node)) is not given:
                editing.replace(node, layer.insert(node))


def _with_padding(layer: Layer, node: Node) -> Layer | None:
    uncast, options = Uncast.of(layer.input), layer.options
    if not (pairs := nodes.padding(uncast.node, len(options.stride))):
        return None
    given = nodes.arguments(uncast.node)
    mode = "zeros" if given["mode"] == "constant" else given["mode"]
    pads_already = any(map(any, options.padding))
    if given["value"] or (pads_already and not mode == options.padding_mode == "zeros"):
        return None
    sums = tuple((a + c, b + d) for (a, b), (c, d) in zip(pairs, options.padding, strict=True))
    options = options._replace(padding=sums, padding_mode=mode)
    wider = layer._replace(input=uncast.skipping(node), options=options)
    try:
        least = _without_idle_taps(wider, node).microseconds
    except ArgumentError:  # A border that is wider than the feature map.
        return None
    copy = feature_maps.copy_microseconds(layer.input)
    return wider if least < layer.microseconds + copy else None


def _without_idle_taps(layer: Layer, node: Node) -> Layer:
    options, weight, padding = layer.options, layer.weight, list(layer.options.padding)
    if options.padding_mode != "zeros":
        return layer
    sizes = (nodes.traced(each).shape[2:] for each in (layer.input, node, layer.weight))
    axes = zip(*sizes, options.stride, options.dilation, options.padding, strict=True)
    for axis, (length, outputs, taps, stride, dilation, (before, after)) in enumerate(axes):
        if not all(isinstance(size, int) for size in (length, outputs, taps)):
            continue
        # The last window is the first to bring an early tap in, and the first one a late tap.
        first = max(ceil_div(before - (outputs - 1) * stride, dilation), 0)
        end = min((before + length - 1) // dilation + 1, taps)
        sides = (before - first * dilation, after - (taps - end) * dilation)
        if 0 < end - first < taps and min(sides) >= 0:
            weight = editing.emit(node, torch.narrow, weight, 2 + axis, first, end - first)
            padding[axis] = sides
    narrower = layer._replace(weight=weight, options=options._replace(padding=tuple(padding)))
    pays = weight is not layer.weight and narrower.microseconds < layer.microseconds
    return narrower if pays else layer
