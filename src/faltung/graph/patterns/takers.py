"""Finding the convolutions that could compute a feature map for themselves, in their prologues."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from faltung.fusion.stages import Prologue
from faltung.graph import affine, nodes
from faltung.graph.patterns import steps
from faltung.graph.patterns.layer import Layer

_LEAST_GAIN = 0.5  # microseconds, so that a stage which no kernel would fuse stays where it is


class Takers(NamedTuple):
    """All users of a feature map: convolutions, perhaps behind a gate, and pools for such gates."""

    layers: list[Node]
    gates: dict[Node, Node]  # for the layers that have one
    pools: list[Node]

    @classmethod
    def of(cls, node: Node) -> "Takers | None":
        found = cls([], {}, [user for user in node.users if steps.is_pool(user)])
        for user in (user for user in node.users if user not in found.pools):
            gate = _gate_of(node, user)
            source = steps.after_casts(user) if gate else node
            for each in source.users if gate else [user]:
                if not _reads_plainly(each, source):
                    return None
                found.layers.append(each)
                found.gates.update({each: gate} if gate else {})
        are_apart = not set(found.gates.values()) & set(found.layers)
        return found if found.layers and are_apart and (found.gates or not found.pools) else None

    def gain(self, input: Node, prologue: Prologue) -> float:
        """The microseconds by which the layers would be faster, which is mostly negative.

        The prologue may hold tensors for nodes that do not exist yet.
        """
        total = -_LEAST_GAIN
        for node in self.layers:
            total += Layer.at(node).microseconds - self._with(node, input, prologue).microseconds
        return total

    def take(self, input: Node, prologue: Prologue) -> None:
        for node in self.layers:
            self._with(node, input, prologue).replace(node)

    def _with(self, node: Node, input: Node, prologue: Prologue) -> Layer:
        layer, prologue = Layer.at(node), prologue._replace(gate=self.gates.get(node))
        channels_last = layer.traced.forward_pass().request.channels_last
        return layer._replace(input=input, prologue=prologue, channels_last=channels_last)


def _reads_plainly(user: Node, source: Node) -> bool:
    """Whether it is a layer without a prologue, and has `source` only for its input."""
    if not (layer := Layer.of(user)) or layer.prologue != Prologue():
        return False
    return layer.input is source and layer.flat()[0].count(source) == 1


def _gate_of(source: Node, user: Node) -> Node | None:
    """The other factor, if the user multiplies `source` by one for each sample and channel."""
    if nodes.operation(user) != "mul" or len(user.all_input_nodes) != 2:
        return None
    (gate,) = (each for each in user.all_input_nodes if each is not source)
    value, own = nodes.traced(gate), nodes.traced(source)
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.device == own.device):
        return None
    is_gate = nodes.example_sizes(value.shape)[2:] == (1,) * (own.dim() - 2) and own.dim() > 2
    is_gate = is_gate and value.dim() == own.dim() and affine.keeps_its_kind(source, user)
    return gate if is_gate else None
