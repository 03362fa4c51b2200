"""A batch, instance or group norm, with the residual and the activation after it.

    convolution ──► + bias ──► norm ──► + residual ──► activation ──► convolution

The first convolution may gather the norm's moments, and the second may apply its coefficients, so
that the norm's result is never stored. The bias only moves the mean, so it needs no pass either.
What the convolutions do not take goes to the norm family.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.fusion.stages import Prologue, Statistics, per_channel
from faltung.graph import nodes
from faltung.graph.patterns import editing, norm_calls, producers, steps
from faltung.graph.patterns.norm_calls import NormCall
from faltung.graph.patterns.takers import Takers

# Microseconds for the further small kernels of a norm in stages, in each direction.
STAGING_MICROSECONDS = 6.0


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.users and (call := NormCall.of(node)):
            _rewrite(node, call)


def _rewrite(node: Node, call: NormCall) -> None:
    call, residual, end = _with_what_follows(node, call)
    takers = Takers.of(end) if residual is None else None
    taking = _gain_of_taking(call, end, takers) if takers else 0.0
    if not call.norm.uses_input_stats:  # Inductor does well with what is only pointwise.
        if takers and taking > 0:
            _give(takers, call, call.running_coefficients(node))
            editing.erase_from(node)
        return
    gathering, biasing = _gains_of_the_producer(call.input, node)
    overhead = STAGING_MICROSECONDS * (1 + editing.needs_gradient(node))
    if sum(max(gain, 0) for gain in (taking, gathering, biasing)) <= overhead:
        whole = (call.input, *call.vectors, residual, call.norm.text)
        place = node if residual is None else end  # A shared norm's updates keep their order.
        editing.replace(end, editing.emit(place, norm_calls.whole_norm, *whole))
    else:
        x, bias = producers.without_bias(call.input) if biasing > 0 else (call.input, None)
        if gathering > 0:
            x, *moments = producers.with_statistics(x, Statistics.CHANNELS)
        else:
            moments = editing.emit(node, norm_calls.moments, x)
        table = editing.emit(node, _coefficients, call.norm.text, x, bias, *moments, *call.vectors)
        if takers and taking > 0:
            _give(takers, call._replace(input=x), table)
        else:
            residual = x if residual is call.input else residual
            applied = editing.emit(end, norm_calls.normalize, x, *table, residual, call.norm.text)
            editing.replace(end, applied)
    editing.erase_from(node)


def _with_what_follows(node: Node, call: NormCall) -> tuple[NormCall, Node | None, Node]:
    """The call with its activation and its result's type, its residual, and the last node."""
    end = steps.after_casts(node)
    # The update moves to the end, where it might follow that of the residual's own norm.
    residual = None if call.shares_running_statistics else steps.residual(end)
    if residual is not None:
        (end,), residual = end.users, editing.uncast(residual)
    if activation := steps.activation(user := nodes.only_user(end)):
        call, end = call._replace(norm=call.norm._replace(activation=activation)), user or end
    last = steps.after_casts(end)
    if residual is None or nodes.traced(residual).dtype == nodes.traced(last).dtype:
        end = last
    return call._replace(norm=call.norm._replace(dtype=nodes.traced(end).dtype)), residual, end


def _gain_of_taking(call: NormCall, end: Node, takers: Takers) -> float:
    x = nodes.traced(call.input)
    samples = x.shape[0] if call.norm.is_per_sample else 1
    table = x.new_empty(samples, x.shape[1], *[1] * (x.dim() - 2), dtype=torch.float32)
    prologue = Prologue(table, table, shift=table, activation=call.norm.activation)
    # Forward, the norm and each gate read and write a feature map. Backward, the sums read two. A
    # gate has two for its own sum, and one more pass, which the norm family cannot take in.
    times = 2 + 2 * bool(takers.gates)
    times += editing.needs_gradient(end) * (2 + 4 * bool(takers.gates))
    return takers.gain(call.input, prologue) + steps.microseconds(end, times)


def _gains_of_the_producer(x: Node, node: Node) -> tuple[float, float]:
    """If it gathered the moments, and if it left its bias to the norm."""
    is_alone = steps.after_casts(x).users.keys() == {node}
    gathering = producers.gain_of_statistics(x, Statistics.CHANNELS)
    return gathering, producers.cost_of_bias(x) if is_alone else 0.0


def _coefficients(text: str, x: Tensor, bias: Any, mean: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    squares, *vectors = rest
    positions = math.prod(x.shape[2:])
    bias = None if bias is None else per_channel(bias, x.dim() - 2)
    mean = mean if bias is None else mean + bias
    mean, scale, shift = norm_calls.coefficients(mean, squares, positions, *vectors, text)
    return mean if bias is None else mean - bias, scale, shift


def _give(takers: Takers, call: NormCall, table: Any) -> None:
    mean, scale, shift = table
    takers.take(call.input, Prologue(mean, scale, shift=shift, activation=call.norm.activation))
    for pool in takers.pools:
        means = editing.emit(pool, norm_calls.pooled, call.input, *table, call.norm.text)
        editing.replace(pool, steps.pooled(pool, means))
