"""What follows a convolution, as its epilogue: a norm in `eval`, a residual and an activation.

The norm is folded into the weight and the bias. With Inductor's freezing that happens only once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.stages import Epilogue
from faltung.graph import nodes
from faltung.graph.patterns import editing, shortcuts, steps
from faltung.graph.patterns.layer import Layer
from faltung.graph.patterns.norm_calls import NormCall
from faltung.graph.patterns.takers import Takers
from faltung.runtime import torch_compat


class _Chain(NamedTuple):
    end: Node
    norm: NormCall | None
    epilogue: Epilogue


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        layer = Layer.of(node) if len(node.users) == 1 else None
        if layer and layer.epilogue.parts.keys() <= {"bias"}:
            plain, *longer = _chains(node, layer)
            whole = (longer or [plain])[-1]
            # The longest wins a tie: a later pattern may give the layer a kernel that adds a bias.
            best = min([*longer[::-1], plain], key=lambda chain: _estimate(layer, chain, whole))
            if best is not plain:
                _take(layer._replace(epilogue=best.epilogue), best)
                editing.erase_from(node)


def _chains(node: Node, layer: Layer) -> Iterator[_Chain]:
    """Each is one step longer than the last."""
    yield (chain := _Chain(node, None, layer.epilogue))
    norm, dtype = NormCall.of(user := nodes.only_user(node)), nodes.traced(node).dtype
    # A scaled weight could leave the narrow range of float16.
    if user and norm and not norm.norm.uses_input_stats and dtype != torch.float16:
        yield (chain := chain._replace(end=user, norm=norm))
    if (residual := steps.residual(chain.end)) and nodes.traced(residual).dtype == dtype:
        (user,) = chain.end.users
        yield (chain := _Chain(user, chain.norm, chain.epilogue._replace(residual=residual)))
    if not ((user := nodes.only_user(chain.end)) and (activation := steps.activation(user))):
        return
    # As the next layer's prologue, it needs no pass in backward either.
    if not (editing.needs_gradient(user) and (activation.needs_input or Takers.of(user))):
        yield _Chain(user, chain.norm, chain.epilogue._replace(activation=activation))


def _estimate(layer: Layer, chain: _Chain, whole: _Chain) -> float:
    """With the pass for the rest of the longest chain, and with any kernel that folds."""
    fused = layer.traced._replace(epilogue=layer._replace(epilogue=chain.epilogue).traced.epilogue)
    if chain.norm:
        bias = fused.weight.new_empty(nodes.traced(chain.end).shape[1])
        fused = fused._replace(epilogue=fused.epilogue._replace(bias=bias))
    if not chain.epilogue.parts.keys() - {"bias"} <= set(fused.forward_division.fused_parts):
        return float("inf")
    rest = whole.epilogue.parts.keys() - chain.epilogue.parts.keys()
    # cuDNN has no bias without an activation, so a norm that became one would still take a pass.
    leaves_bias = fused.forward_division.is_torchs and not shortcuts.adder_of(chain.end)
    has_pass = chain is not whole or (chain.norm is not None and leaves_bias)
    times = 2 * has_pass + ("residual" in rest)
    times += 3 * ("activation" in rest and editing.needs_gradient(whole.end))
    is_once = torch_compat.inductor_settings().freezing and not torch.is_grad_enabled()
    folding = steps.microseconds(layer.weight, 2) if chain.norm and not is_once else 0
    return fused.microseconds + steps.microseconds(chain.end, times) + folding


def _take(layer: Layer, chain: _Chain) -> None:
    if chain.norm:
        table, dtype = chain.norm.running_coefficients(chain.end), nodes.traced(layer.weight).dtype
        rounded = (layer.weight, layer.epilogue.bias)
        given = [each and editing.before_rounding(each) for each in rounded]
        weight, bias = editing.emit(chain.end, lambda *t: _folded(layer, dtype, *t), *given, *table)
        layer = layer._replace(weight=weight, epilogue=layer.epilogue._replace(bias=bias))
    editing.replace(chain.end, layer.insert(chain.end))


def _folded(
    layer: Layer, dtype: torch.dtype, weight: Tensor, bias: Any, *table: Tensor
) -> tuple[Tensor, Tensor]:
    mean, scale, shift = (each.flatten() for each in table)
    groups, taps = layer.options.groups, [1] * (weight.dim() - 2)
    if layer.options.output_padding is None:
        weight = weight * scale.reshape(-1, 1, *taps)
    else:
        grouped = weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *taps)
        weight = grouped.flatten(0, 1)
    return weight.to(dtype), ((-mean if bias is None else bias - mean) * scale + shift).to(dtype)
