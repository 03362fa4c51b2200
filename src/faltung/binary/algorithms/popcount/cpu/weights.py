"""A layer's weight, in the orders of params.py."""

import torch.nn.functional as F
from torch import Tensor

from faltung.binary.algorithms.popcount import operands
from faltung.binary.algorithms.popcount.cpu import lookups, pairs
from faltung.binary.algorithms.popcount.cpu.params import Form, Product
from faltung.binary.bits import BitTensor


def filters(form: Form, panel: int, bits: BitTensor) -> Tensor:
    if form.product == Product.LOOKUPS:
        return lookups.filters(form, panel, bits._words.flatten(1))
    if form.product == Product.FLOATS:
        items = bits.unpack().movedim(1, -1).flatten(1)
    else:
        items = pairs.paired_filters(form, bits._words.flatten(1))
    whole = F.pad(items, (0, 0, 0, form.padded_outputs - form.outputs))
    return whole.unflatten(0, (-1, panel)).mT.contiguous()


def tap_sums(form: Form, bits: BitTensor) -> Tensor:
    return F.pad(operands.tap_sums(bits), (0, form.padded_outputs - form.outputs))
