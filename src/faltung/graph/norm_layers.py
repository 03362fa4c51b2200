"""The patterns' operators for norms, as modules that go straight to their kernels."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from faltung import norm
from faltung.fusion.activations import IDENTITY
from faltung.graph import nodes
from faltung.graph.hooks import Unhooked
from faltung.graph.patterns import norm_calls
from faltung.norm import Norm
from faltung.runtime import cache


class NormLayer(Unhooked):
    """It takes the arguments of its operator, which costs the host several times as much."""

    def __init__(self, operator: Any, steps: list[str]) -> None:
        super().__init__()
        self._operator, self.steps, self.algorithms = operator, steps, {"own kernel": None}

    def forward(self, *given: Any) -> Any:
        if cache.is_disabled():
            return self._operator(*given)
        name, text, detail, tensors = self.as_pass(*given)
        results = norm.launch(name, *tensors, text, detail)
        return results[0] if name == "forward" else results

    def as_pass(self, *given: Any) -> tuple[str, str, tuple[int, ...], tuple[Any, ...]]:
        """The name of the norm family's pass, the norm's text, the detail, and the tensors."""
        if self._operator is norm_calls.moments:
            return "moments", _PLAIN, (), given
        if self._operator is norm_calls.coefficients:
            return "coefficients", given[-1], given[2:3], (*given[:2], *given[3:-1])
        name = "forward" if self._operator is norm_calls.whole_norm else "apply"
        return name, given[-1], (), given[:-1]


def moments(input: Tensor) -> tuple[Tensor, Tensor]:
    return norm.launch("moments", input, _PLAIN, ())


_PLAIN = Norm().text


def layer_for(node: Node) -> NormLayer | None:
    """Only one that gives a feature map has steps to show."""
    whole, stages = (
        (norm_calls.whole_norm, norm_calls.normalize),
        (norm_calls.moments, norm_calls.coefficients),
    )
    tensors = [t for each in node.all_input_nodes for t in nodes.traced_tensors(each)]
    if node.target not in whole + stages or not norm.has_kernels(*tensors):
        return None
    if node.target in stages:
        return NormLayer(node.target, [])
    *_, residual, text = node.args
    given = Norm.parse(str(text))
    steps = [f"{given.kind} norm", *["residual"] * (residual is not None)]
    return NormLayer(node.target, steps + [given.activation.name] * (given.activation != IDENTITY))
