"""The kinds of stage in training a network: one layer, wake-sleep, and backpropagation."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from faltung.errors import ArgumentError
from faltung.rbm import occlusion
from faltung.rbm.completer import Completer
from faltung.rbm.examples import UNKNOWN, Examples
from faltung.rbm.fitting import under
from faltung.rbm.layers import LabelledRBM, Layer
from faltung.rbm.passes import BATCH, prior, upward
from faltung.rbm.training import Schedule, Trainer

_MOST_CACHED_BYTES = 4 << 30
_LEAST_MEAN = 1e-3  # that a unit is taken to have, since 0 and 1 have no finite log-odds
_CLASS_COST, _OVERLAP_COST = 0.01, 0.2  # beside the mean cross-entropy of a unit
# Adam moves all weights of a unit by about its rate, and since their inputs are all positive, these
# moves add up. On ModelNet, 8 learnt well and 25 undid the layer-wise training.
_MOST_LOGIT_MOVE = 6


class LayerLearner(Trainer):
    """Trains the last of `layers` on the probabilities of those below."""

    checkpoint_version = 1

    @torch.no_grad()
    def __init__(self, layers: Sequence[Layer], schedule: Schedule, examples: Examples) -> None:
        super().__init__(layers[-1], schedule)
        self._below, (self._units, self._labels) = layers[:-1], examples
        if not self._below:
            _start_at_the_mean(self.layer, self._units)
            return
        shape = (len(self._units), *self._below[-1].hidden_shape)
        if math.prod(shape) * self.layer.weight.itemsize <= _MOST_CACHED_BYTES:
            cached = self.layer.weight.new_empty(shape)
            for part, units in zip(cached.split(BATCH), self._units.split(BATCH), strict=True):
                part.copy_(upward(self._below, units))
            self._below, self._units = (), cached

    @torch.no_grad()
    def learn(self, rows: Tensor, done: float, generator: Generator) -> Tensor:
        visible = upward(self._below, self._units[rows])
        if isinstance(self.layer, LabelledRBM) and self._labels is not None:
            visible = self.layer.join(self._labels[rows], visible)
        return self.step(visible, done, generator=generator)


def _start_at_the_mean(layer: Layer, units: Tensor) -> None:
    """Sets an untrained visible bias to the log-odds of each unit in the data.

    From zero, a unit that few filters reach would stay near 0.5, and samples would have walls.
    """
    if not layer.visible_bias.any():
        total = torch.zeros(units.shape[1:], dtype=torch.float32, device=units.device)
        for part in units.split(BATCH):
            total += part.sum(0, dtype=torch.float32)
        # In a `LabelledRBM`, the label's units come first.
        layer.visible_bias[-len(total) :] = (total / len(units)).logit(_LEAST_MEAN)


class WakeSleepLearner:
    """Trains all layers at once, with tied weights, against what the top's chain dreams."""

    checkpoint_version = 2

    def __init__(
        self, layers: Sequence[Layer], top: Schedule, rate: float, examples: Examples
    ) -> None:
        self._units, self._labels = examples
        persistent = dataclasses.replace(top, method="fast_pcd")
        schedules = [*[Schedule(rate=rate)] * (len(layers) - 1), persistent]
        self._trainers = list(map(Trainer, layers, schedules))

    @torch.no_grad()
    def learn(self, rows: Tensor, done: float, generator: Generator) -> Tensor:
        *below, top = self._trainers
        wake = [self._units[rows].to(top.layer.weight)]
        for trainer in below:
            wake.append(trainer.layer.up(wake[-1]))
        visible = wake[-1]
        if isinstance(top.layer, LabelledRBM) and self._labels is not None:
            visible = top.layer.join(self._labels[rows], visible)
        loss = top.step(visible, done, generator=generator)
        hidden = top.layer.down(top._chain[: len(rows)])[:, -len(prior(top.layer)) :]
        for trainer, pair in reversed([*zip(below, itertools.pairwise(wake), strict=True)]):
            hidden = hidden.reshape_as(pair[1])
            negative, weight = trainer.layer.down(hidden), trainer.layer.weight
            phases = (pair[0].reshape_as(negative), negative), (pair[1], hidden)
            loss, hidden = trainer._update(*phases, weight, done), negative
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        by_index = enumerate(trainer.state_dict() for trainer in self._trainers)
        return {f"{index}.{name}": x for index, state in by_index for name, x in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for index, trainer in enumerate(self._trainers):
            trainer.load_state_dict(under(f"{index}.", state))


class _AdamLearner(abc.ABC):
    """Backpropagation, with rates that fall to 0."""

    def __init__(self, model: nn.Module, rate: Callable[[Tensor], float]) -> None:
        self._dtype = next(model.parameters()).dtype
        if self._dtype == torch.float16:  # Adam's epsilon would round to 0.
            raise ArgumentError("a float16 network cannot be tuned by Adam; call its float() first")
        groups = [{"params": [each], "peak": rate(each)} for each in model.parameters()]
        self._optimizer = torch.optim.Adam(groups)

    @abc.abstractmethod
    def _loss(self, rows: Tensor, generator: Generator) -> Tensor: ...

    @torch.enable_grad()
    def learn(self, rows: Tensor, done: float, generator: Generator) -> Tensor:
        loss = self._loss(rows, generator)
        loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * (1 - done)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def state_dict(self) -> dict[str, Tensor]:
        by_index = self._optimizer.state_dict()["state"].items()
        return {f"{index}.{name}": x for index, state in by_index for name, x in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        nested = self._optimizer.state_dict()
        for key, tensor in state.items():
            index, name = key.split(".")
            nested["state"].setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(nested)


class ClassifierLearner(_AdamLearner):
    """Cross-entropy of the class."""

    checkpoint_version = 1

    def __init__(self, classifier: nn.Module, rate: float, examples: Examples) -> None:
        assert examples.labels is not None
        super().__init__(classifier, lambda _: rate)
        self._classifier, self._units, self._labels = classifier, examples.units, examples.labels

    def _loss(self, rows: Tensor, generator: Generator) -> Tensor:
        logits = self._classifier(self._units[rows].to(self._dtype))
        return F.cross_entropy(logits, self._labels[rows])


class CompletionLearner(_AdamLearner):
    """Hides a part of each example, and learns that part and the class from the rest."""

    checkpoint_version = 2

    def __init__(
        self, completer: Completer, hidden: Tensor | None, rate: float, examples: Examples
    ) -> None:
        super().__init__(completer, lambda each: min(rate, _MOST_LOGIT_MOVE / each[0].numel()))
        self._completer, self._hidden, (self._units, self._labels) = completer, hidden, examples

    def _loss(self, rows: Tensor, generator: Generator) -> Tensor:
        completer, units = self._completer, self._units[rows].to(self._dtype)
        is_hidden = occlusion.hide(units, generator) if self._hidden is None else self._hidden
        levels, scores = completer.encode(units.masked_fill(is_hidden, UNKNOWN))
        labels, loss = scores, scores.new_zeros(())
        if self._labels is not None:
            labels = F.one_hot(self._labels[rows], scores.shape[1]).to(scores)
            loss = _CLASS_COST * F.cross_entropy(scores, labels)
        decoded = completer.decode(completer.top_units(labels, levels), levels)
        guess, truth = ((each * is_hidden).flatten(1).float() for each in (decoded, units))
        # Cross-entropy alone would leave out the thin parts, whose place is in doubt.
        both = (guess * truth).sum(1)
        overlap = (both + 1) / ((guess + truth).sum(1) - both + 1)
        return loss + F.binary_cross_entropy(guess, truth) + _OVERLAP_COST * (1 - overlap.mean())
