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
from faltung.runtime.layout import Operand, in_format
from faltung.runtime.torch_compat import foreach_add

_Phases = tuple[Tensor, Tensor]  # from the data, and from the chain
_FAST_RETENTION = 0.95
_EARLY, _LATE = 0.25, 0.75  # shares of training


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How one layer learns, in a `Trainer` or a `DeepBeliefNet`.

    Args:
        epochs: passes over the data.
        rate: the learning rate.
        method: "cd" starts the negative chain from the data. "pcd" goes on where it last stood.
            "fast_pcd" also runs it on parameters that overshoot, so that it mixes sooner.
        gibbs_steps: the k of CD-k.
        decay: of the weights.
        early_momentum: holds for the first quarter of training.
        momentum: holds from then on.
        late_rate_factor: multiplies `rate` in the last quarter.
        sparsity: the wanted mean of the hidden units.
        sparsity_cost: how hard the hidden bias is pulled towards that mean.
        masked: leaves out the positions of a `ConvRBM` whose window of data is empty.

    Raises:
        ArgumentError: for an unknown method, a negative number, no Gibbs step, or a momentum or
            sparsity over 1.

    >>> Schedule(150, 0.003, method="fast_pcd", momentum=0.5).gibbs_steps
    1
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
    visible_bias = in_format(layer.visible_bias[None], True)[0]
    return Parameters(in_format(layer.weight, True), layer.hidden_bias, visible_bias)


class Trainer:
    """Updates `layer` in place, a batch at a time. Make it once the layer is on its device.

    Args:
        layer: an `RBM`, a `ConvRBM` or a `LabelledRBM`.
        schedule: how it learns, by default as `Schedule()`. The caller counts the epochs.

    Raises:
        ArgumentError: if either has another type, or the schedule is `masked` for a dense layer.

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
        """Learns from a batch. It never waits for the device, if `generator` is on it.

        Args:
            visible: (N, *visible_shape), with values from 0 to 1.
            done: the share of training that lies behind, which sets the rate and the momentum.
            generator: draws the units.

        Returns:
            The mean square difference of the batch from the negative phase, of shape ().

        Raises:
            ArgumentError: if `visible` has another shape, or is not on the layer's device.
        """
        layer = self.layer
        visible = layer._checked("visible", visible, layer.visible_shape)
        if not len(visible):
            return visible.new_zeros(())
        visible, slow = in_format(visible, True), _channels_last(layer)
        hidden = layer._up(visible, slow)
        negative, negative_hidden = self._run_chain(slow, hidden, generator)
        return self._update((visible, negative), (hidden, negative_hidden), slow.weight, done)

    def state_dict(self) -> dict[str, Tensor]:
        """What the next step depends on, apart from the layer."""
        state = {"chain": self._chain}
        for kind, parameters in (("velocity", self._velocity), ("fast", self._fast)):
            if parameters is not None:
                state |= {f"{kind}.{name}": value for name, value in parameters._asdict().items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Goes on from the `state_dict` of a trainer for the same kind of layer and schedule."""
        self._chain = self._chain.new_empty(state["chain"].shape)
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def _run_chain(
        self, parameters: Parameters, hidden: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The negative phase: visible units, and the probabilities of the hidden ones."""
        layer, count = self.layer, len(hidden)
        if self._fast is not None:
            parameters = Parameters(*foreach_add(list(parameters), list(self._fast)))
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

    def _update(self, visible: _Phases, hidden: _Phases, weight: Tensor, done: float) -> Tensor:
        """Moves the layer towards the first phase, and away from the second."""
        layer, schedule = self.layer, self.schedule
        rate = schedule.rate * (schedule.late_rate_factor if done >= _LATE else 1)
        momentum = schedule.early_momentum if done < _EARLY else schedule.momentum
        moves = self._moves(weight, rate, visible, hidden)
        misses = (visible[0] - visible[1]).movedim(1, -1)
        positions = layer.hidden_shape[1:]
        side = math.prod(positions) ** (1 / len(positions)) if positions else 1
        visible_move = misses.mean(0).movedim(-1, 0).mul_(rate / side)

        # Torch's `_foreach` kernels would leave most of a GPU idle on tensors of these sizes.
        for parameter, velocity, move in zip(
            layer._slow, self._velocity, (*moves, visible_move), strict=True
        ):
            parameter.add_(torch.add(move, velocity, alpha=momentum, out=velocity))
        for fast, velocity in zip(self._fast or (), self._velocity, strict=False):
            torch.add(velocity, fast, alpha=_FAST_RETENTION, out=fast)
        return (torch.linalg.vector_norm(misses) / math.sqrt(misses.numel())).square()

    def _moves(
        self, weight: Tensor, rate: float, visible: _Phases, hidden: _Phases
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the weight and of the hidden bias, times `rate`."""
        layer, schedule, count = self.layer, self.schedule, len(visible[0])
        windows = count * math.prod(layer.hidden_shape[1:])
        dtype = torch.promote_types(weight.dtype, torch.float32)  # `windows` may be past float16
        mask: Tensor | float = 1.0
        kept: Tensor | float = 1.0  # the share of windows that count
        scale: Tensor | float = rate
        if schedule.masked and isinstance(layer, ConvRBM):
            mask = layer._sees_data(visible[0]).to(dtype)
            kept = mask.mean()
            scale = torch.where(kept > 0, rate / kept, rate)

        # Both phases in one batch, the second negated, so that one product gives their difference.
        shape = (2 * count, *layer.hidden_shape)
        like = Operand.of(hidden[0])._replace(dtype=dtype)
        signed = like.dense(like.is_channels_last, shape).empty()
        torch.mul(hidden[0], mask, out=signed[:count])
        torch.mul(hidden[1], -mask, out=signed[count:])
        move = layer._correlate(torch.cat(visible).to(dtype), signed)
        move.sub_(weight, alpha=schedule.decay * windows).mul_(scale / windows)

        by_sample = signed.reshape(2, count, len(weight), -1).mean(-1)
        mean, negated_chain_mean = by_sample.mean(1)
        excess = mean - schedule.sparsity * kept  # Windows that are left out count as on target.
        return move, (mean + negated_chain_mean - schedule.sparsity_cost * excess) * scale
