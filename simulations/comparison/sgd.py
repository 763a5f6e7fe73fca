"""One party's DP-SGD. A linear model trains in NumPy, so that a search is quick and needs no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse, special

from learners.architecture import Weights
from learners.model import Model
from learners.settings import OptimizerSettings, PrivateTraining, private_optimizer
from protocols.arrays import Floats, Ints
from protocols.privacy.accounting import gaussian_budget
from protocols.privacy.noise import Entropy, gradient_noise, poisson_sample
from simulations.comparison.features import Features, Whitening
from simulations.comparison.fitted import GradientFit
from simulations.comparison.search import Factors
from simulations.comparison.trial import EncodedRecords, Trial

# A linear model's defaults, which were chosen on other splits than those in docs/results.md.
STEPS, SAMPLING_RATE, AVERAGED = 200, 0.1, 0.75
ADDED, DAMPING = 2.0, 5.0
CLIPPED_RESIDUAL = 0.8  # at which a typical record's gradient is clipped
LOGIT_NOISE = 0.8  # the deviation that all the steps' noise would add to a logit, if none decayed
PENALTY = 2.0  # in multiples of the prior's precision
LONGEST_STEP = 0.5  # as a share of Newton's

Local = Callable[[Weights | None, Entropy], Weights]
"""A party's training, from the given weights or else from the model's first ones."""


class Recipe(NamedTuple):
    """A training, apart from its noise."""

    steps: int
    sampling_rate: float
    clip: float
    optimizer: OptimizerSettings


class Learner(ABC):
    """A kind of model, on one trial's training records."""

    rounds: ClassVar[int]
    """How many rounds of federated averaging suit it."""

    @abstractmethod
    def recipe(self, patients: float, epsilon: float, factors: Factors) -> Recipe:
        """Return the defaults times `factors`, for noise like that on so many patients at ε."""

    @abstractmethod
    def local(self, rows: Ints | slice, patient: Ints, training: PrivateTraining) -> Local:
        """Return the training of the party with these rows, whose patients are numbered from 0."""

    @abstractmethod
    def model(self, weights: Weights) -> Model: ...

    def scores(self, model: Model, part: EncodedRecords) -> Floats:
        return part.scores(model)

    def degrees_of_freedom(self, recipe: Recipe) -> float:
        """Return how many weights the training fits in effect, or 0 if that is unknown."""
        return 0

    def gradient_fit(self, model: Model, clip: float) -> GradientFit | None:
        return None


@dataclass(frozen=True)
class LinearLearner(Learner):
    """SGD with weight decay and averaged iterates, in coordinates that are whitened on the pool."""

    features: Features
    baseline: Floats
    whitening: Whitening
    rounds = 100

    def recipe(self, patients: float, epsilon: float, factors: Factors) -> Recipe:
        """The noise adds (steps × rate) × clip × norm / (patients × μ) to the deviation of a logit."""
        norm, delta = math.sqrt(self.whitening.squares.sum()), self.features.trial.study.delta
        steps, sampling_rate = _schedule(STEPS, SAMPLING_RATE, factors)
        clip, mu = factors.clip * CLIPPED_RESIDUAL * norm, gaussian_budget(epsilon, delta)
        rate = LOGIT_NOISE * patients * mu / (steps * clip * norm)
        decay = factors.penalty * PENALTY / patients
        stiffest = self._curvature + decay * self.whitening.precisions.max()
        rate = factors.learning_rate * min(rate, LONGEST_STEP / stiffest)
        sgd = OptimizerSettings(
            algorithm="sgd", learning_rate=rate, momentum=0, weight_decay=decay, averaged=AVERAGED
        )
        return Recipe(steps, sampling_rate, clip, sgd)

    def local(self, rows: Ints | slice, patient: Ints, training: PrivateTraining) -> Local:
        train, release, optimizer = self.features.trial.train, training.release, training.optimizer
        kind, x, targets = train.task.kind, self._coordinates[rows], train.targets[rows]
        members = sparse.csr_array((np.ones(len(x)), (patient, np.arange(len(x)))))
        single, norms = members.shape[0] == len(x), np.linalg.norm(x, axis=1)
        decay = optimizer.weight_decay * self.whitening.precisions[:, None]

        def clipped_sum(weights: Floats, sampled: Ints) -> Floats:
            own = members if single else members[sampled]
            batch = sampled if single else own.indices
            inputs = x[batch]
            logits = (inputs @ weights.astype(np.float32)).astype(float)
            residuals = kind.residuals(logits, targets[batch], self.baseline).astype(np.float32)
            if single:
                lengths = np.linalg.norm(residuals, axis=1) * norms[batch]
            else:
                lengths = _patient_norms(residuals, inputs, own.indptr)
            residuals *= (release.clip / np.maximum(lengths, release.clip))[:, None]
            return np.asarray(inputs.T @ residuals)

        def descend(start: Weights | None, entropy: Entropy) -> Weights:
            weights = (
                start["w"] if start else np.eye(x.shape[1], 1) * kind.first_logits(self.baseline)
            )
            sampling, noise = entropy.stream("sampling"), entropy.stream("noise")
            kept, mean = max(1, round(optimizer.averaged * release.steps)), np.zeros(weights.shape)
            for left in range(release.steps, 0, -1):
                total = clipped_sum(weights, poisson_sample(release, members.shape[0], sampling))
                total = total + gradient_noise(release, weights.shape, noise)
                step = total / training.expected_batch - decay * weights
                weights = weights + optimizer.learning_rate * step
                if left <= kept:
                    mean += weights / kept
            return {"w": mean}

        return descend

    def model(self, weights: Weights) -> Model:
        return self.features.model(self.whitening.basis @ weights["w"])

    def scores(self, model: Model, part: EncodedRecords) -> Floats:
        return self.features.scores(model, part)

    def degrees_of_freedom(self, recipe: Recipe) -> float:
        """Descent covers the share 1 − exp(−time × curvature) of the way along each axis."""
        sgd, data = recipe.optimizer, self._curvature * self.whitening.squares
        time = recipe.steps * sgd.learning_rate * (1 - sgd.averaged / 2)
        curvature = data + sgd.weight_decay * self.whitening.precisions
        return float(np.sum(time * data * special.exprel(-time * curvature)))

    def gradient_fit(self, model: Model, clip: float) -> GradientFit:
        return GradientFit(self.features, model, self.whitening.basis / clip)

    @property
    def _coordinates(self) -> Floats:
        return self.features.train_in(self.whitening.basis)

    @cached_property
    def _curvature(self) -> float:
        kind = self.features.trial.task.kind
        return float(kind.curvature(kind.first_logits(self.baseline)[None], self.baseline).max())


@dataclass(frozen=True)
class NetworkLearner(Learner):
    """DP-Adam in the engine that trains DP-SGD teachers."""

    trial: Trial
    baseline: Floats
    rounds = 20  # Adam starts afresh in each.

    def recipe(self, patients: float, epsilon: float, factors: Factors) -> Recipe:
        architecture, study = self.trial.architecture, self.trial.study
        epochs, steps, _, clip, _, least = architecture.spec.private_defaults(architecture)
        if least:
            steps = min(steps, max(epochs, epochs * study.patients // least))
        adam = private_optimizer(
            architecture, patients=round(patients), epsilon=epsilon, delta=study.delta
        )
        adam = adam.model_copy(update={"learning_rate": factors.learning_rate * adam.learning_rate})
        return Recipe(*_schedule(steps, epochs / steps, factors), factors.clip * clip, adam)

    def local(self, rows: Ints | slice, patient: Ints, training: PrivateTraining) -> Local:
        from learners.devices import choose_device
        from learners.training import train

        architecture, kind, whole = self.trial.architecture, self.trial.task.kind, self.trial.train
        whole.inputs(architecture.name)  # Each party then takes its rows of these.
        part, link = whole if isinstance(rows, slice) else whole.take(rows), architecture.link

        def residuals(rows: Ints, logits: Floats) -> Floats:
            heads = link.head_logits(logits.astype(float))
            return link.output_errors(kind.residuals(heads, part.targets[rows], self.baseline))

        examples = replace(part.examples(), residuals=None if kind.has_classes else residuals)
        training = training.model_copy(update={"physical_batch": architecture.physical_batch})
        device = choose_device(self.trial.study.running.device)
        return lambda start, entropy: train(
            architecture, examples, training, device=device, start=start, entropy=entropy
        )

    def model(self, weights: Weights) -> Model:
        return Model(self.trial.architecture, weights)


def _schedule(steps: int, sampling_rate: float, factors: Factors) -> tuple[int, float]:
    """Return the steps and the sampling rate, at other multiples of the epochs and the batch."""
    rate = min(1, factors.batch * sampling_rate)
    return max(1, round(factors.epochs * steps * sampling_rate / rate)), rate


def _patient_norms(residuals: Floats, inputs: Floats, ends: Ints) -> Floats:
    """Return, for each row, the norm of its patient's gradient. `ends` cut the rows by patient."""
    rows, squares = np.arange(len(inputs)), np.zeros(len(ends) - 1)
    for head in residuals.T:
        summing = sparse.csr_array((head, rows, ends), shape=(len(squares), len(rows)))
        squares += np.square(summing @ inputs).sum(axis=1)
    return np.repeat(np.sqrt(squares), np.diff(ends))
