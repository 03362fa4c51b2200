"""A whole fused layer as one differentiable operator, for graphs to hold.

`faltung::fused_layer` is defined by other operators. A trace of it has `faltung::fused_pass` for
each pass that our kernels run, and torch's operators, which Inductor fuses, for all the rest.
"""

from faltung.conv.fused.layer import Layer
from faltung.conv.fused.passes import pointwise_microseconds
from faltung.conv.fused.pooling import pooled

__all__ = ["Layer", "pointwise_microseconds", "pooled"]
