"""A convolution whose stride is its filter, as a matrix product.

Its windows neither overlap nor leave gaps, so they are the rows of a matrix, and the layer is a 1x1
convolution of those. Transposed, it is a 1x1 convolution that gives a patch for each position.
Either way one copy moves values between channels and positions, which Inductor usually fuses.
"""

import math

from torch import Tensor
from torch.fx import Graph, Node

from faltung.conv import ConvOptions
from faltung.fusion.stages import Epilogue, Prologue
from faltung.graph import nodes
from faltung.graph.patterns import editing, feature_maps
from faltung.graph.patterns.layer import Layer
from faltung.runtime.layout import Shape

_CAUTION = 0.9  # A restated layer takes in fewer of its neighbours, so it must promise this share.


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not ((layer := Layer.of(node)) and _has_patches(layer)):
            continue
        is_transposed, taps = layer.options.output_padding is not None, layer.options.stride
        product = _to_patches(layer, node) if is_transposed else _of_patches(layer, node)
        copy = feature_maps.copy_microseconds(node if is_transposed else layer.input)
        if product.microseconds + copy < _CAUTION * layer.microseconds:
            result = product.insert(node)
            result = editing.emit(node, _spread, result, taps) if is_transposed else result
            editing.replace(node, result)


def _has_patches(layer: Layer) -> bool:
    options, weight = layer.options, nodes.traced(layer.weight)
    return (
        all(isinstance(size, int) for size in weight.shape)
        and options.stride == weight.shape[2:]
        and math.prod(options.stride) > 1
        and {options.groups, *options.dilation} == {1}
        and not any((*map(any, options.padding), *(options.output_padding or ())))
        and (layer.prologue, layer.epilogue._replace(bias=None)) == (Prologue(), Epilogue())
        and bool(layer.channels_last)
    )


def _of_patches(layer: Layer, node: Node) -> Layer:
    taps = layer.options.stride
    input, weight = (editing.emit(node, _gathered, each, taps) for each in layer[:2])
    return layer._replace(input=input, weight=weight, options=_pointwise(len(taps)))


def _to_patches(layer: Layer, node: Node) -> Layer:
    taps, bias = layer.options.stride, layer.epilogue.bias
    gathered = editing.emit(node, _gathered, layer.weight, taps)
    weight = editing.emit(node, lambda w: w.transpose(0, 1).contiguous(), gathered)
    bias = bias and editing.emit(node, lambda b: b.repeat(math.prod(taps)), bias)
    options = _pointwise(len(taps))
    return layer._replace(weight=weight, options=options, epilogue=Epilogue(bias=bias))


def _pointwise(dims: int) -> ConvOptions:
    return ConvOptions((1,) * dims, ((0, 0),) * dims, (1,) * dims, groups=1)


def _gathered(maps: Tensor, taps: Shape) -> Tensor:
    """Each patch as one position, whose channels are in the order (taps, channels)."""
    pixels, dims = maps.movedim(1, -1), len(taps)
    for axis, count in reversed([*enumerate(taps, start=1)]):
        patches = pixels.shape[axis] // count  # No window reads the remainder.
        pixels = pixels.narrow(axis, 0, patches * count).unflatten(axis, (patches, count))
    pixels = pixels.permute(0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2), -1)
    return pixels.flatten(dims + 1).movedim(-1, 1)


def _spread(maps: Tensor, taps: Shape) -> Tensor:
    """The inverse of `_gathered`."""
    pixels, dims = maps.movedim(1, -1).unflatten(-1, (*taps, -1)), len(taps)
    pixels = pixels.permute(0, *(n for axis in range(1, dims + 1) for n in (axis, axis + dims)), -1)
    for axis in range(1, dims + 1):
        pixels = pixels.flatten(axis, axis + 1)
    return pixels.movedim(-1, 1)
