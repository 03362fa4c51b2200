"""A batch, instance or group norm in a graph, and operators for the stages that replace it.

Like torch's norms, these operators do not declare that they update running statistics.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from faltung import norm
from faltung.conv import fused
from faltung.graph import nodes
from faltung.graph.patterns import editing
from faltung.norm import Kind, Norm

_KINDS = {"batch_norm": Kind.BATCH, "instance_norm": Kind.INSTANCE, "group_norm": Kind.GROUP}
_VECTORS = ("weight", "bias", "running_mean", "running_var")


class NormCall(NamedTuple):
    norm: Norm
    input: Node
    vectors: tuple[Any, ...]  # a node or None for each of `_VECTORS`

    @classmethod
    def of(cls, node: Node | None) -> "NormCall | None":
        """If the node is a norm of a feature map that is not empty."""
        if node is None or not (kind := _KINDS.get(nodes.operation(node))):
            return None
        given = nodes.arguments(node)
        numbers = (given.get("num_groups", 1), given.get("momentum", 0.0), given["eps"])
        shape = nodes.example_sizes(nodes.traced(given["input"]).shape)
        if len(shape) < 3 or 0 in shape or any(isinstance(number, Node) for number in numbers):
            return None
        uses_input_stats = kind == Kind.GROUP or nodes.takes_statistics(node)
        found = Norm(kind, numbers[0], uses_input_stats, *numbers[1:])
        return cls(found, editing.uncast(given["input"]), tuple(map(given.get, _VECTORS)))

    @property
    def shares_running_statistics(self) -> bool:
        return any(each is not None and len(each.users) > 1 for each in self.vectors[2:])

    def running_coefficients(self, before: Node) -> Any:
        dims = nodes.traced(self.input).dim()
        return editing.emit(
            before, lambda *given: norm.running_coefficients(self.norm, dims, *given), *self.vectors
        )


_OPTIONAL = ", ".join(f"Tensor? {name}" for name in _VECTORS)


@editing.graph_operator(f"(Tensor input, {_OPTIONAL}, Tensor? residual, str norm) -> Tensor")
def whole_norm(*arguments: Any) -> Tensor:
    return norm.fused(Norm.parse(arguments[-1]), *arguments[:-1])


@editing.graph_operator("(Tensor input) -> (Tensor, Tensor)")
def moments(input: Tensor) -> tuple[Tensor, Tensor]:
    return norm.moments(input)


@editing.graph_operator(
    f"(Tensor mean, Tensor squares, SymInt positions, {_OPTIONAL}, str norm) "
    "-> (Tensor, Tensor, Tensor)"
)
def coefficients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(norm.coefficients(Norm.parse(arguments[-1]), *arguments[:-1]))


@editing.graph_operator(
    "(Tensor input, Tensor mean, Tensor scale, Tensor shift, Tensor? residual, str norm) -> Tensor"
)
def normalize(*arguments: Any) -> Tensor:
    given = Norm.parse(arguments[-1])
    return norm.normalize(*arguments[:-1], given.activation, given.dtype)  # type: ignore[call-arg]


@editing.graph_operator(
    "(Tensor input, Tensor mean, Tensor scale, Tensor shift, str norm) -> Tensor"
)
def pooled(input: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, text: str) -> Tensor:
    return fused.pooled(input, mean, scale, shift, Norm.parse(text).activation)
