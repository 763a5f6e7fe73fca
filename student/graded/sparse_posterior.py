"""One head's weights for many features, under a prior that learns how sparse they are.

Each round gives g ≈ C (w* − w), where C is the features' covariance, so z = g + C w estimates C w*.
The rounds' z are averaged by their precisions, which leaves an error of variance N, and

    w = (C N⁻¹ C + Λ⁻¹)⁻¹ C N⁻¹ z.

The prior is a mixture of zero and of normals, with shares for each group of features that are fitted
by EM (adaptive shrinkage: Stephens 2017). The diagonal Λ stands in for it: it shrinks each weight
as the mixture would, given the others.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special
from scipy.sparse import linalg

from protocols.arrays import Floats, Ints
from protocols.search import first_true

#: The mixture's deviations, in units of the first guess, and its first shares, worth some features.
SCALES = np.array([0, 0.25, 0.5, 1, 2, 4, 8, 16])
FIRST_SHARES, PRIOR_FEATURES = np.array([0.4, 0.2, 0.15, 0.15, 0.07, 0.024, 0.005, 0.001]), 10
RARITY_POWER = 0.15  # A weight's prior deviation goes as its feature's variance to minus this.
EM_STEPS, PASSES, SOLVER_STEPS, PROBES = 5, 2, 12, 8
LONGEST_STEP = 1.0  # in the logits, as a root mean square
REACH = 1.5  # in the logits of a record that has a token, or lies one deviation along an axis
SECANT_DEVIATIONS = 2
MISFIT_EVIDENCE = 0.005  # the log Bayes factor that a variance 15% too low makes up for a feature


class Covariance(Protocol):
    """The features' covariance C, which need only multiply a vector."""

    @property
    def variances(self) -> Floats: ...

    @property
    def reach(self) -> Floats:
        """The most that each weight may move in a round, and its largest prior deviation."""

    def __matmul__(self, weights: Floats) -> Floats: ...


class Observation(NamedTuple):
    """A round's `gradient` over the curvature, with its noise's `variances`, at some `weights`."""

    gradient: Floats
    variances: Floats
    weights: Floats


class SparsePosterior:
    """Each feature is in one of `groups`, which is first taken to explain `explained` of the logits.

    Attributes:
        weights: The posterior mean.
        squares: The posterior mean of each weight's square.
        shrinkage: What is kept of each weight's own estimate. The sum is the degrees of freedom.
        evidence: Each weight's log Bayes factor against 0.
        step_taken, surprises: As a `Posterior` has them.
    """

    def __init__(self, covariance: Covariance, groups: Ints, explained: Floats) -> None:
        self._covariance, self._groups, variances = covariance, groups, covariance.variances
        guess = variances ** (-2 * RARITY_POWER)
        guess *= explained[groups] / np.bincount(groups, guess * variances)[groups]
        self._components = np.minimum(guess[:, None] * SCALES**2, covariance.reach[:, None] ** 2)
        self._shares = np.tile(FIRST_SHARES, (len(explained), 1))
        self.squares = self._prior = self._components @ FIRST_SHARES
        self.weights = self.shrinkage = self.evidence = np.zeros(len(groups))
        self.step_taken, self.surprises = 1.0, list[float]()
        self._seen: list[Observation] = []
        self._secants = np.zeros((0, len(groups)))

    @property
    def precisions(self) -> Floats:
        """What the rounds so far have bought of each weight, per unit of its feature's variance."""
        bought = sum((1 / each.variances for each in self._seen), np.zeros(len(self.weights)))
        return np.asarray(self._covariance.variances * bought)

    @property
    def signals(self) -> Floats:
        """The variance that each feature is expected to give the logits."""
        return np.asarray(self._covariance.variances * self.squares)

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.shrinkage.sum())

    def log_bayes_factor(self, first: int = 0) -> float:
        """Return the evidence that the features from the `first` on matter, less any misfit's."""
        return float((self.evidence[first:] - MISFIT_EVIDENCE).sum())

    def learn(self, gradient: Floats, variances: Floats, sampling: float) -> None:
        """Take a step. `sampling` is one over the patients' total curvature."""
        before, sampled = self.weights, sampling * self._covariance.variances
        if self._seen:
            self._correct_curvature(gradient, variances, sampled)
            target, errors = self._averaged(sampled)
            innovation = gradient + self._times(before) - target
            self.surprises.append(float(np.mean(innovation**2 / (variances + errors))))
        self._seen.append(Observation(gradient, variances, before))
        probes = np.random.default_rng(len(self._seen)).choice([-1, 1], (PROBES, len(before)))
        for _ in range(PASSES):
            target, errors = self._averaged(sampled)
            # The diagonal of C N⁻¹ C, with Hutchinson's estimate of what other features add to it
            own, diagonal = probes / np.sqrt(errors), self._covariance.variances
            others = np.mean([np.square(self._times(e) - diagonal * e) for e in own], axis=0)
            alone = 1 / (diagonal**2 / errors + others)
            self._solve(target, errors, alone)
            self._refit_prior(self.weights * (1 + alone / self._prior), alone)
        self._solve(target, errors, alone)
        step = (self.weights - before).clip(-self._covariance.reach, self._covariance.reach)
        self.step_taken = max(1, (step @ self._times(step)) / LONGEST_STEP**2) ** -0.5
        self.weights = before + self.step_taken * step

    def _times(self, weights: Floats) -> Floats:
        return np.asarray(self._covariance @ weights + self._secants @ weights @ self._secants)

    def _correct_curvature(self, gradient: Floats, variances: Floats, sampled: Floats) -> None:
        """Add curvature along the last step, if the new gradient clearly points back along it."""
        step = self.weights - self._seen[-1].weights
        change = self._times(step)
        weighted = change / (variances + sampled)
        backward = -weighted @ gradient - SECANT_DEVIATIONS * np.sqrt(weighted**2 @ variances)
        if backward > 0:
            excess = backward / (weighted @ change)
            self._secants = np.vstack([self._secants, change * np.sqrt(excess / (step @ change))])

    def _averaged(self, sampled: Floats) -> tuple[Floats, Floats]:
        """Return z and N. A round counts for less as the weights move away from those it had."""
        precisions, targets = [], []
        for each in self._seen:
            moved = self.weights - each.weights
            precisions.append(1 / (each.variances + sampled * (moved @ self._times(moved))))
            targets.append(each.gradient + self._times(each.weights))
        return np.average(targets, 0, precisions), 1 / np.sum(precisions, axis=0) + sampled

    def _solve(self, target: Floats, errors: Floats, alone: Floats) -> None:
        """Take a few steps of conjugate gradients, from the present weights."""
        shape, diagonal = (len(target), len(target)), 1 / alone + 1 / self._prior
        system, preconditioner = (
            linalg.LinearOperator(shape, each, dtype=float)
            for each in (
                lambda w: self._times(self._times(w) / errors) + w / self._prior,
                lambda residual: residual / diagonal,
            )
        )
        right = self._times(target / errors)
        self.weights, _ = linalg.cg(
            system, right, self.weights, maxiter=SOLVER_STEPS, M=preconditioner
        )

    def _refit_prior(self, estimates: Floats, variances: Floats) -> None:
        """Fit the mixture to each weight's own unshrunk estimate, and set Λ to shrink as it does."""
        totals = self._components + variances[:, None]
        log_likelihoods = -(estimates[:, None] ** 2 / totals + np.log(totals)) / 2
        likelihoods = special.softmax(log_likelihoods, axis=1)
        for _ in range(EM_STEPS):
            chances = likelihoods * self._shares[self._groups]
            chances /= chances.sum(axis=1, keepdims=True)
            counts = np.array([np.bincount(self._groups, c, len(self._shares)) for c in chances.T])
            self._shares = counts.T + PRIOR_FEATURES * FIRST_SHARES
            self._shares /= self._shares.sum(axis=1, keepdims=True)
        kept = self._components / totals
        self.shrinkage = (chances * kept).sum(axis=1).clip(1e-12, 1 - 1e-9)
        squares = np.square(kept * estimates[:, None]) + kept * variances[:, None]
        self.squares = (chances * squares).sum(axis=1)
        self._prior = variances * self.shrinkage / (1 - self.shrinkage)
        mixed = special.logsumexp(log_likelihoods, axis=1, b=self._shares[self._groups])
        self.evidence = mixed - log_likelihoods[:, 0]


def aimed_shares(
    heads: Sequence[SparsePosterior],
    asked: slice,
    *,
    useful: Floats | float = 1,
    information: float,
    sampling: float,
) -> Floats:
    """Return each `asked` feature's share of a row's squared length, by water-filling.

    A weight of expected signal s and precision p spares the loss s² / (s + `sampling` + 1 / p). The
    shares make its derivative equal for all that get any.

    Args:
        useful: The part of each feature's mean square that tells of its weight.
        information: The precision that the rounds to come can buy in all.
    """
    signals = np.mean([head.signals[asked] for head in heads], axis=0)
    bought = np.mean([head.precisions[asked] for head in heads], axis=0)

    def shares(level: float) -> Floats:
        wanted = (np.exp(level) * signals * np.sqrt(useful) - 1) / (signals + sampling)
        return np.asarray((wanted - bought).clip(0) / useful / information)

    aimed = shares(first_true(lambda level: shares(level).sum() >= 1, -20, 60))
    return np.asarray(aimed / aimed.sum())
