"""A stack of restricted Boltzmann machines, and its file. docs/rbm.md has the format."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from faltung import options
from faltung.errors import ArgumentError
from faltung.rbm import examples, fitting, next_view, passes
from faltung.rbm.completer import Completer
from faltung.rbm.examples import UNKNOWN, Examples
from faltung.rbm.fitting import Learner, Progress, Run, Stage
from faltung.rbm.geometry import UNIT_CUBE, Camera, Placement
from faltung.rbm.layers import RBM, ConvRBM, LabelledRBM, Layer
from faltung.rbm.learners import (
    ClassifierLearner,
    CompletionLearner,
    LayerLearner,
    WakeSleepLearner,
)
from faltung.rbm.next_view import NextView
from faltung.rbm.passes import BATCH
from faltung.rbm.training import Schedule, check_pair
from faltung.runtime.layout import Shape
from faltung.runtime.tensor_files import Format, PathLike

_FORMAT = Format("faltung.rbm", 2, "DeepBeliefNet.save", "network", holds_only_floats=True)
_KINDS = {kind.__name__: kind for kind in (RBM, ConvRBM, LabelledRBM)}
_PARTICLES = 9
_ROUNDS = 5  # On ModelNet, completions are best after three to five, and then drift.


class Completion(NamedTuple):
    """What `DeepBeliefNet.complete` returns.

    Attributes:
        voxels: probabilities in the shape of the input, whose known units are unchanged.
        posterior: the probability of each class, (N, classes). Without classes, it is (N, 0).

    >>> net = DeepBeliefNet([LabelledRBM(2, 3, 8)])
    >>> voxels, posterior = net.complete(torch.tensor([[1, 0, -1]]))
    >>> voxels[0, :2], posterior.shape
    (tensor([1., 0.]), torch.Size([1, 2]))
    """

    voxels: Tensor
    posterior: Tensor


class Matches(NamedTuple):
    """What `DeepBeliefNet.retrieve` returns: a row for each query, with the nearest match first.

    Attributes:
        indices: into the gallery, (queries, count). A smaller gallery gives fewer columns.
        distances: Euclidean, between the features, in the same shape.

    >>> net, gallery = DeepBeliefNet([RBM(4, 8), RBM(8, 2)]), torch.eye(4)
    >>> net.retrieve(gallery[2:], gallery, count=1).indices.tolist()
    [[2], [3]]
    """

    indices: Tensor
    distances: Tensor


class DeepBeliefNet(nn.Module):
    """Layers that each model the hidden units of the one below.

    With a `LabelledRBM` on top, the network also classifies. Data are tensors or NumPy arrays of
    values from 0 to 1, on any device. Results are on the network's.

    Args:
        layers: from the bottom up.
        schedules: how each layer learns.
        class_names: what labels may be given as, and are saved with the network.

    Raises:
        ArgumentError: if a layer does not take what the one below gives, a `LabelledRBM` is not on
            top, or there is not a schedule for each layer and a different name for each class.

    >>> net = DeepBeliefNet([ConvRBM(1, 4, (8, 8), 3), LabelledRBM(2, 4 * 6 * 6, 20)])
    >>> images, labels = torch.rand(10, 8, 8), torch.arange(10) % 2
    >>> net.fit(images, labels).predict(images).shape
    torch.Size([10])
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        schedules: Sequence[Schedule] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.schedules = [Schedule()] * len(layers) if schedules is None else list(schedules)
        _check_stack(layers, self.schedules)
        self.layers = nn.ModuleList(layers)
        self.classifier: nn.Sequential | None = None
        self.completer: Completer | None = None
        classes = layers[-1].classes if isinstance(layers[-1], LabelledRBM) else 0
        self.class_names = tuple(map(str, range(classes) if class_names is None else class_names))
        if not len(set(self.class_names)) == len(self.class_names) == classes:
            raise ArgumentError(f"class_names must be {classes} different names, not {class_names}")

    def fit(
        self,
        data: Any,
        labels: Any = None,
        *,
        batch_size: int = 32,
        generator: Generator | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Trains the layers one after another, by their schedules. This undoes all tuning.

        Args:
            data: (N, *visible_shape) of the lowest layer. A single channel needs no axis.
            labels: N indices or names of classes, if the network has classes.
            batch_size: the samples in a step.
            generator: seeds the order of the samples and all draws.
            checkpoint: a file to keep the run in, every `checkpoint_seconds` and after each layer.
                If it exists, the run goes on from there, to the weights of an unbroken one.
            progress: is called after every step.

        Raises:
            ArgumentError: if the data or the labels do not fit the network, the checkpoint is
                damaged or of another run, or training diverges.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.fit(torch.eye(4), [0, 0, 1, 1]) is net
        True
        """
        given, stack, stages = self._examples(data, labels), self._stack, []
        for depth, schedule in enumerate(self.schedules, 1):
            start = functools.partial(LayerLearner, stack[:depth], schedule, given)
            stages.append(Stage(f"layer {depth}", schedule.epochs, repr(schedule), start))
        run = Run(batch_size, generator, checkpoint, checkpoint_seconds, progress)
        fitting.train(self.layers, stages, given, run)
        self.classifier = self.completer = None
        return self

    def fine_tune(
        self,
        data: Any,
        labels: Any,
        *,
        epochs: int = 10,
        rate: float = 0.003,
        batch_size: int = 32,
        generator: Generator | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Trains `classifier`, a copy of the stack with a softmax layer in place of the top.

        `predict` then uses that, while `sample` and `complete` keep the layers. Adam makes `epochs`
        passes over the data, at a `rate` that falls to 0. The other arguments and the errors are
        those of `fit`. A float16 network is refused too.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.fine_tune(torch.eye(4), [0, 0, 1, 1], epochs=1).classifier[-1]
        Linear(in_features=3, out_features=2, bias=True)
        """
        classifier, given = self._new_classifier(), self._examples(data, labels)
        run = Run(batch_size, generator, checkpoint, checkpoint_seconds, progress)
        _tune("fine-tuning", classifier, ClassifierLearner, epochs, rate, given, run)
        self.classifier = classifier
        return self

    def tune_completion(
        self,
        data: Any,
        labels: Any = None,
        *,
        hidden: Any = None,
        epochs: int = 80,
        rate: float = 0.003,
        batch_size: int = 32,
        generator: Generator | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Trains `completer`, an unrolled copy of the stack, to fill in cuts and shadows.

        All that takes unknown units then uses that, and a second call goes on from it. The other
        arguments and the errors are those of `fine_tune`.

        Args:
            hidden: is true at the units of a sample that will be unknown, if those are always the
                same. The network then learns to fill in only those, and gets worse at others.
            rate: Adam's at the start, but at most 6 over a unit's number of weights. It falls to 0.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.tune_completion(torch.eye(4), [0, 0, 1, 1], epochs=1).completer is None
        False
        """
        completer = (copy.deepcopy(self.completer) or Completer(self._stack)).requires_grad_()
        given = self._examples(data, labels)
        if hidden is not None:
            hidden = examples.mask("hidden", hidden, self._shape).to(given.units.device)
        learner = functools.partial(CompletionLearner, hidden=hidden)
        run = Run(batch_size, generator, checkpoint, checkpoint_seconds, progress)
        _tune("completion", completer, learner, epochs, rate, given, run, hidden)
        self.completer = completer
        return self

    def wake_sleep(
        self,
        data: Any,
        labels: Any = None,
        *,
        epochs: int = 10,
        rate: float = 1e-4,
        batch_size: int = 32,
        generator: Generator | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Tunes all layers together as a generative model, after `fit`.

        `rate` is for the layers below the top, which keeps its own. `classifier` and `completer`
        stay as they are. It makes `epochs` passes over the data. The other arguments and the errors
        are those of `fit`.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.wake_sleep(torch.eye(4), [0, 0, 1, 1], epochs=1) is net
        True
        """
        layers, given = copy.deepcopy(self.layers), self._examples(data, labels)
        learner = functools.partial(WakeSleepLearner, top=self.schedules[-1])
        run = Run(batch_size, generator, checkpoint, checkpoint_seconds, progress)
        _tune("wake-sleep", layers, learner, epochs, rate, given, run)
        self.layers.load_state_dict(layers.state_dict())
        return self

    def predict(self, data: Any, *, generator: Generator | None = None) -> Tensor:
        """The index of the likeliest class of each sample, (N,).

        The arguments and the errors are those of `predict_proba`.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.predict(torch.eye(4)).shape
        torch.Size([4])
        """
        return self.predict_proba(data, generator=generator).argmax(1)

    @torch.no_grad()
    def predict_proba(self, data: Any, *, generator: Generator | None = None) -> Tensor:
        """The probability of each class, (N, classes): by free energy, or by `classifier`.

        Args:
            data: as for `fit`. A sample with units of -1, for unknown, gets the posterior of
                `complete`.
            generator: makes the draws for such samples.

        Raises:
            ArgumentError: if `data` has other shapes or values, or the network has no classes.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.predict_proba(torch.tensor([[1, 0, 0, 1], [1, 0, -1, -1]])).shape
        torch.Size([2, 2])
        """
        top = self._labelled_top()
        units = examples.units("data", data, self._shape, may_be_unknown=True)
        is_partial = torch.cat([(x.float() < 0).flatten(1).any(1) for x in units.split(BATCH)])
        score = top.scores if self.classifier is None else self.classifier[-1]
        features = self._features(units[~is_partial] if is_partial.any() else units)
        probabilities = torch.cat([score(x) for x in features.split(BATCH)]).softmax(1)
        if not is_partial.any():
            return probabilities
        parts = units[is_partial].split(BATCH // _PARTICLES)
        both = torch.cat([probabilities, *(self._posterior(x, generator) for x in parts)])
        return both[is_partial.argsort(stable=True).argsort().to(both.device)]

    @torch.no_grad()
    def features(self, data: Any) -> Tensor:
        """The activations below the top layer, (N, features): those of `classifier`, if any.

        Raises:
            ArgumentError: if `data` is not as for `fit`.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.features(torch.eye(4)).shape
        torch.Size([4, 3])
        """
        return self._features(examples.units("data", data, self._shape))

    @torch.no_grad()
    def retrieve(self, queries: Any, gallery: Any, count: int = 5) -> Matches:
        """For each query, the `count` samples of `gallery` with the nearest `features`.

        `Matches` has the shapes of the result, and an example.

        Raises:
            ArgumentError: if `queries` or `gallery` is not as the data of `fit`, or `count` is 0.
        """
        count = options.integer("count", count, least=1)
        ours, theirs = (
            self._features(examples.units(name, given, self._shape)).double()
            for name, given in (("queries", queries), ("gallery", gallery))
        )
        distances, indices = torch.cdist(ours, theirs).topk(min(count, len(theirs)), largest=False)
        return Matches(indices, distances.float())

    @torch.no_grad()
    def sample(
        self,
        label: int | str | None = None,
        count: int = 1,
        *,
        steps: int | None = None,
        mean_field: bool = False,
        all_layers: bool = False,
        repulsion: float = 6,
        generator: Generator | None = None,
    ) -> Tensor:
        """The probabilities of `count` new samples of a class, after Gibbs steps on top.

        Args:
            label: the index or the name of a class, if the network has classes.
            count: the samples. Each has the shape of the lowest layer's visible units.
            steps: 2,000 by default, or 100 with `all_layers`.
            mean_field: leaves the top's features as probabilities between steps, as in its training
                data. That is no exact chain, but it keeps to the class more often.
            all_layers: starts from random voxels, and passes down and up between the steps.
            repulsion: how hard each chain is pushed from where it has lately been, until its last
                20 steps. With 0, the chain is plain Gibbs sampling, and samples grow alike.
            generator: makes the draws.

        Raises:
            ArgumentError: if `label` is unknown or lacking, or a number is out of range.

        >>> net = DeepBeliefNet([RBM(4, 3), LabelledRBM(2, 3, 8)])
        >>> net.sample(1, count=5, steps=3).shape
        torch.Size([5, 4])
        """
        steps = (100 if all_layers else 2000) if steps is None else steps
        count, steps = options.integer("count", count, 0), options.integer("steps", steps, 1)
        chain = passes.Chain(
            steps, mean_field, all_layers, options.number("repulsion", repulsion, 0)
        )
        weight = self._stack[-1].weight
        labels = weight.new_zeros(count, len(self.class_names))
        if (index := self._labels("label", None if label is None else [label], 1)) is not None:
            labels[:, int(index)] = 1
        parts = labels.split(BATCH) if all_layers else [labels]
        units = torch.cat([passes.sample(self._stack, x, chain, generator) for x in parts])
        return units.reshape(count, *self._shape)

    @torch.no_grad()
    def complete(
        self,
        partial: Any,
        *,
        particles: int = _PARTICLES,
        rounds: int = _ROUNDS,
        generator: Generator | None = None,
    ) -> Completion:
        """Fills in the units of a batch that are -1, for unknown. The others are never changed.

        `Completion` has the shapes of the result, and an example.

        Args:
            partial: as the data of `fit`, but with such units.
            particles: how many completions of each sample are averaged.
            rounds: the passes up and down that each takes, with a Gibbs step on top. With a
                `completer`, each takes one pass through that instead.
            generator: makes the draws.

        Raises:
            ArgumentError: if `partial` has other shapes or values, or a number is less than 1.
        """
        particles = options.integer("particles", particles, least=1)
        rounds = options.integer("rounds", rounds, least=1)
        units = examples.units("partial", partial, self._shape, may_be_unknown=True)
        done = []
        for part in units.split(max(BATCH // particles, 1)):
            known = part.to(self._stack[0].weight)
            guess, posterior = (x.mean(1) for x in self._draw(known, particles, rounds, generator))
            done.append((torch.where(known == UNKNOWN, guess, known), posterior))
        voxels, posterior = map(torch.cat, zip(*done, strict=True))
        return Completion(voxels.reshape(np.shape(partial)), posterior)

    @torch.no_grad()
    def next_best_view(
        self,
        partial: Any,
        cameras: Sequence[Camera] | None = None,
        placement: Placement = UNIT_CUBE,
        *,
        particles: int = 50,
        hypotheses: int = 5,
        generator: Generator | None = None,
    ) -> NextView:
        """The camera whose view of a grid of 30³ should lower the entropy of its class most.

        `particles` completions are reduced to `hypotheses` by k-means. Each is rendered from each
        camera and merged with `partial`, and all those grids are classified in one batch.
        `NextView` has an example.

        Args:
            partial: one grid, (30, 30, 30), with -1 where it is unknown.
            cameras: the candidates. By default eight orbit the grid, 45° apart and 30° up.
            placement: where the grid lies among the cameras.
            generator: makes the draws.

        Raises:
            ArgumentError: if the network has no classes or is not for grids of 30³, `partial` is
                not one such grid, or there is no camera.
        """
        like = self._labelled_top().weight
        particles = options.integer("particles", particles, least=1)
        hypotheses = options.integer("hypotheses", hypotheses, least=1)
        grid = next_view.one_grid(partial, self._shape).to(like)
        cameras = next_view.ring(placement) if cameras is None else cameras
        guesses = self._draw(grid[None, None], particles, _ROUNDS, generator)[0][0, :, 0]

        def classify(grids: Tensor) -> Tensor:
            return self._posterior(grids[:, None], generator)

        return next_view.choose(grid, guesses, hypotheses, cameras, placement, classify)

    def save(self, path: PathLike) -> None:
        """Writes the network, with its schedules and class names, for `rbm.load`.

        `load` has an example.

        Raises:
            ArgumentError: if `path` cannot be written.
        """
        layers = [
            {"kind": _kind(layer), **layer._arguments(), "schedule": dataclasses.asdict(schedule)}
            for layer, schedule in zip(self._stack, self.schedules, strict=True)
        ]
        header = {"layers": layers, "class_names": self.class_names}
        _FORMAT.write(path, self.state_dict(), header, version=1 if self.completer is None else 2)

    @property
    def _stack(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    @property
    def _shape(self) -> Shape:
        """Of one sample."""
        return _feature_shape(self._stack[0])

    def _features(self, units: Tensor) -> Tensor:
        below: Any = self._stack[:-1] if self.classifier is None else self.classifier[:-2]
        parts, like = units.split(BATCH), self._stack[0].weight
        return torch.cat([passes.upward(below, x.to(like)).flatten(1) for x in parts])

    def _draw(
        self, partial: Tensor, particles: int, rounds: int, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        if self.completer is None:
            return passes.complete(self._stack, partial, particles, rounds, generator)
        return self.completer.draw(partial, particles, generator)

    def _posterior(self, partial: Tensor, generator: Generator | None) -> Tensor:
        partial = partial.to(self._stack[0].weight)
        if self.completer is None:
            return self._draw(partial, _PARTICLES, _ROUNDS, generator)[1].mean(1)
        return self.completer.encode(partial)[1].softmax(1)

    def _labelled_top(self) -> LabelledRBM:
        if not isinstance(top := self.layers[-1], LabelledRBM):
            raise ArgumentError("this network has no classes; a LabelledRBM on top would give some")
        return top

    def _labels(self, name: str, given: Any, count: int) -> Tensor | None:
        if given is None:
            if self.class_names:
                raise ArgumentError(f"{name} must be given, since the network has classes")
            return None
        device = self._labelled_top().weight.device
        return examples.labels(name, given, count, self.class_names).to(device)

    def _examples(self, data: Any, labels: Any) -> Examples:
        units = examples.units("data", data, self._shape)
        if not len(units):
            raise ArgumentError("data must have at least one sample")
        indices = self._labels("labels", labels, len(units))
        return Examples(units.to(self._stack[0].weight.device), indices)

    def _new_classifier(self) -> nn.Sequential:
        top = self._labelled_top()
        softmax = nn.Linear(top.features, top.classes, device="meta", dtype=top.weight.dtype)
        for parameter in softmax.to_empty(device=top.weight.device).parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(*copy.deepcopy(self._stack[:-1]), nn.Flatten(), softmax)


def load(path: PathLike) -> DeepBeliefNet:
    """The network that `DeepBeliefNet.save` wrote, on the CPU and in the type that it had.

    It has its schedules, class names and tuned copies. Nothing is unpickled.

    Args:
        path: a file of format version 1 or 2.

    Raises:
        ArgumentError: if the file is damaged, foreign or too new.
        FileNotFoundError: if there is none.

    >>> import pathlib, tempfile
    >>> net = DeepBeliefNet([LabelledRBM(2, 3, 8)], class_names=["chair", "table"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     net.save(path := pathlib.Path(folder, "net.safetensors"))
    ...     load(path).class_names
    ('chair', 'table')
    """
    tensors, header = _FORMAT.read(path)
    try:
        schedules = [Schedule(**layer.pop("schedule")) for layer in header["layers"]]
        with torch.device("meta"):  # The header may claim any size.
            layers = [_KINDS[layer.pop("kind")](**layer) for layer in header["layers"]]
            net = DeepBeliefNet(layers, schedules, header["class_names"] or ())
            if any(name.startswith("classifier.") for name in tensors):
                net.classifier = net._new_classifier()
            if any(name.startswith("completer.") for name in tensors):
                net.completer = Completer(layers)
        net.load_state_dict(tensors, assign=True)
    except (LookupError, TypeError, AttributeError, RuntimeError):
        raise _FORMAT.damaged(path) from None
    return net


def _tune(
    name: str,
    model: nn.Module,
    learner: Callable[..., Learner],
    epochs: int,
    rate: float,
    given: Examples,
    run: Run,
    *others: Tensor | None,
) -> None:
    """One stage that goes on from the weights of `model`. A checkpoint fits those and `others`."""
    epochs, rate = options.integer("epochs", epochs, 1), options.number("rate", rate, 0)
    start = functools.partial(learner, model, rate=rate, examples=given)
    settings = fitting.fingerprint(rate, [*model.parameters(), *others])
    fitting.train(model, [Stage(name, epochs, settings, start)], given, run)


def _kind(layer: Layer) -> str:
    return next(kind.__name__ for kind in type(layer).__mro__ if kind in _KINDS.values())


def _feature_shape(layer: Layer) -> Shape:
    return (layer.features,) if isinstance(layer, LabelledRBM) else layer.visible_shape


def _check_stack(layers: Sequence[Layer], schedules: Sequence[Schedule]) -> None:
    if not len(layers) or len(schedules) != len(layers):
        raise ArgumentError(
            f"a network needs layers, and a schedule for each; it got {len(layers)} layers and "
            f"{len(schedules)} schedules"
        )
    for layer, schedule in zip(layers, schedules, strict=True):
        check_pair(layer, schedule)
    for depth, (below, above) in enumerate(itertools.pairwise(layers), 1):
        if isinstance(below, LabelledRBM):
            raise ArgumentError(f"only the top may be a LabelledRBM, not layer {depth}")
        given, taken = below.hidden_shape, _feature_shape(above)
        if taken not in (given, (math.prod(given),)):
            raise ArgumentError(f"layer {depth} gives {given}, and layer {depth + 1} takes {taken}")
