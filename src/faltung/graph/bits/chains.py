"""Finding each binary layer together with what can be fused into it.

    sign -> flatten or pad -> sums -> affine -> + residual -> prelu -> pool

The layer is a convolution or a linear one whose weight is a sign. What lies between it and the
next sign becomes a threshold, in layers.py.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from faltung.graph import affine, nodes
from faltung.graph.chains import Chain
from faltung.runtime import machines
from faltung.runtime.torch_compat import UNSAFE_VIEW

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
RESHAPES = ("flatten", "reshape", "view", UNSAFE_VIEW)


@dataclasses.dataclass(kw_only=True)
class BinaryChain(Chain):
    """Its weight has as many axes as its input."""

    has_bits: bool = False  # whether the layer takes the signs of its input, or else the floats
    options: dict[str, Any]  # of `binary.conv2d`, but for the scale, the bias and the residual


def is_sign(node: Any) -> bool:
    return isinstance(node, Node) and node.target is torch.ops.faltung.sign.default


def is_layer(node: Node) -> bool:
    return nodes.operation(node).startswith("conv") or nodes.operation(node) == "linear"


def is_binary(node: Node) -> bool:
    return is_layer(node) and is_sign(nodes.arguments(node).get("weight"))


def has_kernels(value: Tensor) -> bool:
    return value.dtype in _DTYPES and (value.is_cpu or machines.has_gpu_kernels(value.device))


def obstacle(node: Node) -> str | None:
    """Why no kernel could run a layer, even if it were binary."""
    given, result = nodes.arguments(node), nodes.traced(node)
    if nodes.operation(node) not in ("conv2d", "linear"):
        return f"there is no binary {nodes.operation(node)}"
    if given.get("groups", 1) != 1:
        return "it has groups"
    if result.dim() != nodes.traced(given["weight"]).dim():
        return "its input is not (N, C, H, W) or (N, C)"
    return None if has_kernels(result) else f"{result.dtype} on {result.device} has no kernels"


def chain_from(node: Node) -> BinaryChain | None:
    """None unless the node is a binary layer that has a kernel."""
    if not is_binary(node) or obstacle(node) or not (given := nodes.constant_arguments(node)):
        return None
    weight, bias, _ = given.pop("weight"), given.pop("bias"), given.pop("groups", 1)
    name = f"conv {weight.shape[2]}x{weight.shape[3]}" if given else "linear"
    options = {key: tuple(x) if isinstance(x, list) else x for key, x in given.items()}
    chain = BinaryChain.of(node, f"binary {name}", weight, bias, options=options)
    _take_input(chain)
    chain.steps[0] += " on floats" * (not chain.has_bits)
    chain.take_affine_steps()
    chain.take_residual()
    _take_residual_shifts(chain)
    _take_slope(chain)
    _take_pool(chain)
    return chain


def _take_input(chain: BinaryChain) -> None:
    pairs = chain.weight.dim() == 4 and nodes.padding(chain.input, 2)
    if pairs and pad_value(chain.input) in (-1, 0, 1) and not any(chain.options["padding"]):
        chain.options |= {"padding": pairs, "pad_value": pad_value(chain.input)}
        chain.input = chain.input.all_input_nodes[0]
    input = chain.input
    while is_sign(input) or (_is_flattening(input) and nodes.traced(input).dim() == 2):
        chain.has_bits |= is_sign(input)
        input = input.all_input_nodes[0]
    if chain.has_bits:
        chain.input, traced = input, nodes.traced(input)
        if traced.dim() > chain.weight.dim():  # On a feature map, a linear layer is one filter.
            chain.weight = chain.weight.view(-1, *traced.shape[1:])
    else:
        chain.has_bits = _holds_signs(chain.input)


def _is_flattening(node: Node) -> bool:
    """Of feature maps of a fixed size, to a row each."""
    if nodes.operation(node) not in RESHAPES:
        return False
    before, after = nodes.traced(node.all_input_nodes[0]), nodes.traced(node)
    is_fixed = before.dim() == 4 and all(isinstance(size, int) for size in before.shape[1:])
    return is_fixed and str(after.shape[1:]) == str(torch.Size([before.shape[1:].numel()]))


def _holds_signs(node: Node) -> bool:
    """Whether each of its values is picked from those of a sign."""
    name = nodes.operation(node)
    if name in (*RESHAPES, "max_pool2d", "pad"):
        return pad_value(node) in (None, -1, 1) and _holds_signs(node.all_input_nodes[0])
    return is_sign(node)


def pad_value(node: Node) -> Any:
    """None unless it pads with a constant."""
    given = nodes.arguments(node)
    return (given["value"] or 0) if given.get("mode") == "constant" else None


def _take_residual_shifts(chain: BinaryChain) -> None:
    """ReActNet's shortcuts end in one, for which the layer before has no place."""
    while chain.residual and (step := affine.step_into(chain.residual)) and step.name == "shift":
        theirs, own = (nodes.traced(node).shape[1:] for node in (step.input, chain.nodes[0]))
        if nodes.overwrites(chain.residual) or str(theirs) != str(own):
            return
        chain.residual, chain.affine = step.input, chain.affine.then(step.affine)


def _take_slope(chain: BinaryChain) -> None:
    if node := chain.next("relu", "leaky_relu", "prelu"):
        given = nodes.arguments(node)
        slope = given.get("weight", given.get("negative_slope", 0.0))
        if nodes.is_constant(slope):
            chain.options["slope"] = nodes.evaluate(slope)
            chain.take(node, nodes.operation(node))


def _take_pool(chain: BinaryChain) -> None:
    if not (node := chain.next("max_pool2d")):
        return
    given, size = nodes.arguments(node), nodes.traced(chain.nodes[-1]).shape[2:]
    side, *others = list(given["kernel_size"]) + list(given["stride"])
    if not isinstance(side, int) or set(others) - {side} or any(given["padding"]):
        return
    is_even = all(isinstance(length, int) and length % side == 0 for length in size)
    if set(given["dilation"]) == {1} and (given["ceil_mode"] or is_even):
        chain.options["pool"] = side
        chain.take(node, "max pool")
