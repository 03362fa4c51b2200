"""A last pass of Inductor's, which gathers the casts of weights and of gradients in few launches.

It takes only casts that would have had a kernel to themselves: those between the graph's edge and
an operator that Inductor does not write.
"""

import collections
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from faltung import casts
from faltung.graph import nodes
from faltung.runtime import disk_cache, inductor, machines
from faltung.runtime.layout import Operand

_CAST = torch.ops.prims.convert_element_type.default
_EXTERNAL = ("convolution", "convolution_backward", "mm", "addmm")
_VIEWS = ("permute", "view", "reshape", "squeeze", "unsqueeze")
_FEWEST = 3
# Sources and targets of a launch exist together, so this bounds what it adds to the peak memory.
_MOST_ELEMENTS = 2**23


class _Cast(NamedTuple):
    source: Node
    target: Node

    @property
    def layouts(self) -> tuple[Operand, Operand]:
        return Operand.of(nodes.traced(self.source)), Operand.of(nodes.traced(self.target))


class Pass:
    def __call__(self, graph: Graph) -> None:
        inductor.introduce()
        kinds: dict[Any, list[_Cast]] = collections.defaultdict(list)
        for cast in filter(None, map(_cast_to, graph.nodes)):
            source, target = cast.layouts
            kinds[cast.source.op, source.device, source.dtype, target.dtype].append(cast)
        for alike in kinds.values():
            for batch in _batches(alike):
                if len(batch) >= _FEWEST:
                    _replace(graph, batch)

    def uuid(self) -> str:
        """Inductor's caches ask each pass for one."""
        return disk_cache.fingerprint("graph/compiled/batched_casts.py", "casts/*.py")


def _cast_to(target: Node) -> _Cast | None:
    """A cast, and any change of format beside it."""
    source, is_cast = target, False
    while (source.target is _CAST and not is_cast) or nodes.operation(source) == "clone":
        if source is not target and len(source.users) > 1:
            return None
        source, is_cast = source.all_input_nodes[0], is_cast or source.target is _CAST
    if source.op == "placeholder":
        is_alone = all(map(_reads_from_memory, target.users))
    else:
        is_alone = _is_in_memory(source) and all(user.op == "output" for user in target.users)
    if not (is_cast and is_alone and nodes.traced_tensors(source) and nodes.traced_tensors(target)):
        return None
    old, new = (cast := _Cast(source, target)).layouts
    is_static = all(isinstance(number, int) for number in (*old.shape, *old.strides))
    is_small = is_static and math.prod(old.shape) <= _MOST_ELEMENTS // _FEWEST
    can = is_small and machines.has_gpu_kernels(old.device) and casts.can_cast(old, new)
    return cast if can else None


def _is_external(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "faltung" or nodes.operation(node) in _EXTERNAL


def _reads_from_memory(node: Node) -> bool:
    if nodes.operation(node) in _VIEWS:
        return all(map(_reads_from_memory, node.users))
    return node.op == "output" or _is_external(node)


def _is_in_memory(node: Node) -> bool:
    if nodes.operation(node) in _VIEWS or node.target is operator.getitem:
        return _is_in_memory(node.all_input_nodes[0])
    return _is_external(node)


def _batches(alike: list[_Cast]) -> Iterator[list[_Cast]]:
    batch, elements = list[_Cast](), 0
    for cast in alike:
        size = nodes.traced(cast.target).numel()
        if len(batch) == casts.MOST_TENSORS or elements + size > _MOST_ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch.append(cast)
        elements += size
    yield batch


def _replace(graph: Graph, batch: list[_Cast]) -> None:
    """Inputs are cast where the first was, and results where the last was."""
    sources, form = [cast.source for cast in batch], casts.form([cast.layouts for cast in batch])
    with graph.inserting_before(batch[0 if sources[0].op == "placeholder" else -1].target):
        call = graph.call_function(torch.ops.faltung.casts.default, (sources, form))
        picks = [graph.call_function(operator.getitem, (call, n)) for n in range(len(batch))]
    call.meta["val"] = [nodes.traced(cast.target) for cast in batch]
    call.meta["eager_input_vals"] = ((list(map(nodes.traced, sources)), form), {})
    for (source, old), pick in zip(batch, picks, strict=True):
        old.replace_all_uses_with(pick, propagate_meta=True)
        while old is not source:
            old, erased = old.all_input_nodes[0], old
            graph.erase_node(erased)
