"""The constant tensors of a file's graphs. Each is stored once, and signs at one bit each."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from faltung.graph import strides
from faltung.graph.saved import values
from faltung.graph.saved.values import Decoder, Json, Unsupported
from faltung.runtime import memory


def store(weight: Tensor, tensors: dict[str, Tensor], is_signs: bool) -> Json:
    """Puts its data into `tensors`, under a name that follows from that."""
    if weight.layout != torch.strided or weight.is_quantized or weight.dtype == torch.complex128:
        raise Unsupported(f"a weight of {weight.layout} and {weight.dtype}")
    # `contiguous()` would leave a single element its stride, with which it has no view as bytes.
    data = (
        torch.empty(weight.shape, dtype=weight.dtype, device="cpu").copy_(weight.detach()).view(-1)
    )
    if is_signs:
        data = torch.from_numpy(np.packbits((data > 0).numpy(), bitorder="little"))
    digest = hashlib.sha256(data.view(torch.uint8).numpy().data).hexdigest()
    tensors[name := f"{data.dtype}.{digest[:32]}".removeprefix("torch.")] = data
    order = memory.axis_order(weight.shape, weight.stride())
    if weight.is_contiguous():
        order = tuple(range(weight.dim()))
    kind = [list(weight.shape), list(order), weight.dtype, weight.device]
    return {"signs" if is_signs else "weight": name, "kind": values.encode(kind, {})}


def load(entry: Json, tensors: Mapping[str, Tensor], decode: Decoder) -> Tensor:
    shape, order, dtype, device = decode(entry["kind"])
    if "signs" in entry:
        bits = np.unpackbits(tensors[entry["signs"]].numpy(), bitorder="little")
        data = torch.from_numpy(bits[: math.prod(shape)]).to(dtype) * 2 - 1
    else:
        data = tensors[entry["weight"]]
    return strides.in_order(data.view(shape).to(device, dtype), order)
