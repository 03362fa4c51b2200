"""One layer's learning rule: contrastive divergence, and its persistent and fast forms."""

import dataclasses
import functools
import math

import torch
from torch import Generator, Tensor

from faltung import options
from faltung.errors import ArgumentError, one_of
from faltung.rbm.layers import ConvRBM, Layer, Parameters
from faltung.rbm.sampling import sample_bernoulli
from faltung.runtime.layout import in_format

_FAST_RETENTION = 0.95
_EARLY, _LATE = 0.25, 0.75  # shares of training


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How one layer learns.

    Args:
        epochs: passes over the data.
        rate: the learning rate.
        method: "cd" starts the negative chain from the data. "pcd" goes on where it last stood.
            "fast_pcd" also runs it on parameters that overshoot, so that it mixes sooner.
        gibbs_steps: the k of CD-k.
        decay: of the weights.
        early_momentum: holds for the first quarter of training, and `momentum` from then on.
        late_rate_factor: multiplies `rate` in the last quarter.
        sparsity: the wanted mean of the hidden units, which pulls with `sparsity_cost`.
        masked: leaves out the positions of a `ConvRBM` whose window of data is empty.
    """

    epochs: int = 10
    rate: float = 0.01
    _: dataclasses.KW_ONLY
    method: str = "cd"
    gibbs_steps: int = 1
    decay: float = 1e-5
    early_momentum: float = 0.5
    momentum: float = 0.9
    late_rate_factor: float = 1.0
    sparsity: float = 0.0
    sparsity_cost: float = 0.0
    masked: bool = False

    def __post_init__(self) -> None:
        one_of("method", self.method, ("cd", "pcd", "fast_pcd"))
        # Plain values, so that NumPy's numbers can be saved too.
        keep = functools.partial(object.__setattr__, self)
        keep("epochs", options.integer("epochs", self.epochs, least=0))
        keep("gibbs_steps", options.integer("gibbs_steps", self.gibbs_steps, least=1))
        keep("masked", bool(self.masked))
        for name in ("rate", "decay", "late_rate_factor", "sparsity_cost"):
            keep(name, options.number(name, getattr(self, name), least=0))
        for name in ("early_momentum", "momentum", "sparsity"):
            keep(name, options.number(name, getattr(self, name), least=0, most=1))


def check_pair(layer: Layer, schedule: Schedule) -> None:
    if not isinstance(layer, Layer):
        raise ArgumentError(f"a layer must be an RBM, ConvRBM or LabelledRBM, not {type(layer)}")
    if not isinstance(schedule, Schedule):
        raise ArgumentError(f"a schedule must be a Schedule, not {type(schedule)}")
    if schedule.masked and not isinstance(layer, ConvRBM):
        raise ArgumentError(f"masked=True needs a ConvRBM, not a {type(layer).__name__}")


def _channels_last(layer: Layer) -> Parameters:
    """One copy of the weight serves all passes of a step, each of which would make its own."""
    return layer._slow._replace(weight=in_format(layer.weight, True))


class Trainer:
    """Updates `layer` in place, a batch at a time. Make it once the layer is on its device.

    >>> trainer = Trainer(ConvRBM(1, 8, (28, 28), 5), Schedule(method="pcd"))
    >>> trainer.step(torch.rand(32, 1, 28, 28)).shape
    torch.Size([])
    """

    def __init__(self, layer: Layer, schedule: Schedule | None = None) -> None:
        self.layer, self.schedule = layer, Schedule() if schedule is None else schedule
        check_pair(layer, self.schedule)
        self._velocity = Parameters(*map(torch.zeros_like, _channels_last(layer)))
        is_fast = self.schedule.method == "fast_pcd"
        self._fast = Parameters(*map(torch.zeros_like, self._velocity)) if is_fast else None
        self._chain = layer.weight.new_empty(0, *layer.hidden_shape)

    @torch.no_grad()
    def step(
        self, visible: Tensor, done: float = 0.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Learns from a batch, and gives the mean square of its difference from the negative one.

        `done` is the share of training that lies behind, which sets rate and momentum. A step never
        waits for the device, if `generator` is on it.
        """
        layer, schedule = self.layer, self.schedule
        visible = layer._checked("visible", visible, layer.visible_shape)
        if not len(visible):
            return visible.new_zeros(())
        visible, slow = in_format(visible, True), _channels_last(layer)
        hidden = layer._up(visible, slow)
        dreamt, dreamt_hidden = self._run_chain(slow, hidden, generator)
        gradients = self._gradients(slow, visible, hidden, dreamt, dreamt_hidden)

        rate = schedule.rate * (schedule.late_rate_factor if done >= _LATE else 1)
        velocity = list(self._velocity)
        torch._foreach_mul_(
            velocity, schedule.early_momentum if done < _EARLY else schedule.momentum
        )
        torch._foreach_add_(velocity, list(gradients), alpha=rate)
        torch._foreach_add_(list(layer._slow), velocity)
        if self._fast is not None:
            torch._foreach_mul_(list(self._fast), _FAST_RETENTION)
            torch._foreach_add_(list(self._fast), velocity)
        return torch.nn.functional.mse_loss(dreamt, visible)

    def state_dict(self) -> dict[str, Tensor]:
        """What the next step depends on, apart from the layer."""
        state = {"chain": self._chain}
        for kind, parameters in (("velocity", self._velocity), ("fast", self._fast)):
            if parameters is not None:
                state |= {f"{kind}.{name}": value for name, value in parameters._asdict().items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._chain = self._chain.new_empty(state["chain"].shape)
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def _run_chain(
        self, parameters: Parameters, hidden: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The negative phase: visible units, and the probabilities of the hidden ones."""
        layer, count = self.layer, len(hidden)
        if self._fast is not None:
            parameters = Parameters(*torch._foreach_add(list(parameters), list(self._fast)))
        if self.schedule.method == "cd":
            for _ in range(self.schedule.gibbs_steps):
                visible = layer._down(sample_bernoulli(hidden, generator), parameters)
                hidden = layer._up(visible, parameters)
            return visible, hidden
        if count > len(self._chain):
            newcomers = sample_bernoulli(hidden[len(self._chain) :], generator)
            self._chain = torch.cat([self._chain, newcomers])
        for _ in range(self.schedule.gibbs_steps):
            visible = layer._sample_visible(layer._down(self._chain[:count], parameters), generator)
            hidden = layer._up(visible, parameters)
            self._chain[:count] = sample_bernoulli(hidden, generator)
        return visible, hidden

    def _gradients(
        self,
        slow: Parameters,
        visible: Tensor,
        hidden: Tensor,
        dreamt: Tensor,
        dreamt_hidden: Tensor,
    ) -> Parameters:
        layer, schedule = self.layer, self.schedule
        positions = layer.hidden_shape[1:]
        windows = len(visible) * math.prod(positions)
        # Both phases in one batch, the second negated, so that one product gives their difference.
        signed = torch.cat([hidden, dreamt_hidden])
        phases = signed.unflatten(0, (2, len(visible)))
        phases[1].neg_()
        kept: Tensor | float = 1.0  # the share of windows that count
        scale: Tensor | float = 1.0
        if schedule.masked and isinstance(layer, ConvRBM):
            mask = layer._sees_data(visible)
            phases.mul_(mask)
            kept = mask.mean(dtype=visible.dtype)
            scale = torch.where(kept > 0, 1 / kept, 1)

        weight = layer._correlate(torch.cat([visible, dreamt]), signed)
        weight.sub_(slow.weight, alpha=schedule.decay * windows).mul_(scale / windows)
        mean, negated_dreamt_mean = phases.mean((1, *range(3, phases.dim())))
        excess = mean - schedule.sparsity * kept  # Windows that are left out count as on target.
        hidden_bias = (mean + negated_dreamt_mean - schedule.sparsity_cost * excess) * scale
        side = math.prod(positions) ** (1 / len(positions)) if positions else 1
        return Parameters(weight, hidden_bias, (visible - dreamt).mean(0) / side)
