"""The network of Wu et al., "3D ShapeNets" (CVPR 2015)."""

import dataclasses
import math
from collections.abc import Sequence

from torch import Generator

from faltung import options
from faltung.rbm.geometry import SIDE
from faltung.rbm.layers import RBM, ConvRBM, LabelledRBM, Layer
from faltung.rbm.network import DeepBeliefNet
from faltung.rbm.training import Schedule
from faltung.runtime.layout import Shape

_CONVOLUTIONS = ((48, 6, 2), (160, 5, 2), (512, 4, 1))  # filters, taps, stride
_FEATURES, _TOP_UNITS = 1200, 4000
_SCHEDULES = (
    Schedule(15, 0.01, sparsity=0.01, sparsity_cost=0.001, masked=True),
    Schedule(30, 0.01, sparsity=0.02, sparsity_cost=0.002),
    Schedule(50, 0.01),
    Schedule(80, 0.003),
    Schedule(150, 0.003, method="fast_pcd", momentum=0.5, late_rate_factor=0.5),
)


def shapenets(
    num_classes: int,
    *,
    class_names: Sequence[str] | None = None,
    width: float = 1.0,
    duration: float = 1.0,
    generator: Generator | None = None,
) -> DeepBeliefNet:
    """The network of Wu et al., "3D ShapeNets", for grids of 30³, untrained.

    Args:
        num_classes: how many labels the top layer has.
        class_names: one for each class. By default they are "0", "1" and so on.
        width: multiplies every layer's filters or units. It is from 0.01 to 4.
        duration: multiplies every layer's epochs. It is from 0 to 1000.
        generator: draws the first weights.

    Raises:
        ArgumentError: if a number is out of range, or the names do not match the classes.

    >>> [layer.hidden_shape for layer in shapenets(10).layers]
    [(48, 13, 13, 13), (160, 5, 5, 5), (512, 2, 2, 2), (1200,), (4000,)]
    """
    classes = options.integer("num_classes", num_classes, least=1)
    width = options.number("width", width, least=0.01, most=4)
    duration = options.number("duration", duration, least=0, most=1000)

    def scaled(units: int) -> int:
        return math.ceil(units * width)

    layers: list[Layer] = []
    shape: Shape = (1, SIDE, SIDE, SIDE)
    for filters, taps, stride in _CONVOLUTIONS:
        layers.append(
            ConvRBM(shape[0], scaled(filters), shape[1:], taps, stride, generator=generator)
        )
        shape = layers[-1].hidden_shape
    layers += [
        RBM(math.prod(shape), scaled(_FEATURES), generator=generator),
        LabelledRBM(classes, scaled(_FEATURES), scaled(_TOP_UNITS), generator=generator),
    ]
    schedules = [dataclasses.replace(s, epochs=math.ceil(s.epochs * duration)) for s in _SCHEDULES]
    return DeepBeliefNet(layers, schedules, class_names)
