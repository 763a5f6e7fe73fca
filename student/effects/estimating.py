"""Fitting the additive model to the released votes, by indirect inference.

The student is shrunk, and its votes are clipped, so its weights are biased. Instead, this finds the
coefficients under which a population like the hospitals' would have cast the votes that were
released, clipping and all. Their covariance is a sandwich of four errors: the sampling of patients,
the privacy noise on the votes, that on the outcome's counts, and the population's own.

A good student is close to the truth, and the population only has to explain the difference. So a
poor pool widens the intervals, but hardly moves them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from learners.linear.expansion import Expansion
from protocols.arrays import Floats
from protocols.study.methods.graded import GradedRequest
from student.effects.population import Population
from student.effects.terms import Terms
from student.tasks.task import OutcomeModel, Task

NEWTON_STEPS = 3
LONGEST_STEP = 0.7  # in root mean square change of the logits
SEARCH_VARIANCE = 0.5  # of the logits, about the student's, while the equations are not yet linear
NUDGE = 0.02


@dataclass(frozen=True)
class Round:
    """A round's request, its (queries,) noisy `sums` and their variance, and the rows that voted."""

    asked: GradedRequest
    sums: Floats
    variance: float
    rows: float


@dataclass(frozen=True)
class Contrasts:
    """Each move's change in the logits, its variance, and the variance that the prior alone gives."""

    values: Floats
    variances: Floats
    prior_variances: Floats


class Votes:
    """The rounds, as the population would have voted in them."""

    def __init__(self, task: Task, rounds: Sequence[Round], population: Population) -> None:
        self.task, self.population = task, population
        last = Expansion.from_arrays(rounds[-1].asked.expansion)
        self.design = last.design(population.features).astype(np.float32)
        size = self.design.shape[1]
        plain = size - last.size
        self.rounds = [each for each in rounds if each.asked.student.shape[1] in (plain, size)]
        self.queries = [_padded(each.asked.queries.full, size) for each in self.rounds]
        students = np.hstack([_padded(each.asked.student.T, size) for each in self.rounds])
        self.logits = (self.design @ students).T.astype(float)
        self.squares = np.array([_squared_lengths(self.design, m) for m in self.queries], float)

    def moments(self, targets: Floats, chances: Floats) -> tuple[Floats, Floats]:
        """Return the (rounds, rows) mean and mean square of a row's residual, once it is clipped.

        A row has each of its (outcomes, …) `targets` with its (outcomes,) `chances`.
        """
        flat, patients = targets.reshape(chances.size, -1), self.population.patients
        means, squares = np.empty((2, *self.logits.shape))
        for at, each in enumerate(self.rounds):
            logits = np.repeat(self.logits[at], chances.shape[1])[:, None]
            residuals = self.task.residuals(logits, flat, each.asked.baseline.astype(float))
            residuals = residuals.reshape(chances.shape)
            lengths = residuals**2 * self.squares[at, :, None]
            usual = (lengths * chances).sum(axis=1)
            lengths += (np.bincount(patients, usual)[patients] - usual)[:, None]  # the other rows'
            residuals /= np.sqrt(lengths.clip(1))
            weighted = residuals * chances
            means[at], squares[at] = weighted.sum(axis=1), (weighted * residuals).sum(axis=1)
        return means, squares


def fit_contrasts(
    votes: Votes, terms: Terms, model: OutcomeModel, redrawn: Sequence[OutcomeModel]
) -> Contrasts:
    """Return the moves' effects. `redrawn` is the `model` under other draws of the counts' noise."""
    z, coefficients = terms.design, terms.first.copy()
    size, prior = len(coefficients), 1 / terms.deviations**2
    search = np.maximum(prior, np.r_[0, np.full(size - 1, size / SEARCH_VARIANCE)])
    for _ in range(NEWTON_STEPS):
        equations = _Equations(votes, z, coefficients, model)
        pull = equations.misses - search * (coefficients - terms.first)
        step = linalg.solve(equations.jacobian + np.diag(search), pull)
        length = np.sqrt(np.square(z @ step).mean())
        coefficients += step / max(1, length / LONGEST_STEP)
        if length < 5 * NUDGE:
            coefficients -= step
            break
    else:
        equations = _Equations(votes, z, coefficients, model)
    inverse = linalg.inv(equations.jacobian + np.diag(prior))
    coefficients += inverse @ (equations.misses - prior * coefficients)
    loadings = terms.contrasts @ inverse
    return Contrasts(
        terms.contrasts @ coefficients,
        equations.variances(loadings, redrawn) + loadings**2 @ prior,
        terms.contrasts**2 @ terms.deviations**2,
    )


class _Equations:
    """One estimating equation a term, at some `coefficients`: the votes less their expectation.

    Rounds count by their precision, and features by generalised least squares.
    """

    def __init__(self, votes: Votes, z: Floats, coefficients: Floats, model: OutcomeModel) -> None:
        self._votes, self._logits = votes, z @ coefficients
        self._centred = centred = self._logits - coefficients[0]
        x, worth = votes.design, votes.population.worth
        self._means, squares = votes.moments(*model(self._logits, centred))
        slopes = (votes.moments(*model(self._logits + NUDGE, centred))[0] - self._means) / NUDGE
        self._rows = rows = np.array([each.rows for each in votes.rounds])
        self._noise = np.array([each.variance for each in votes.rounds])
        # A round whose student was far off relies on the population more, so it counts for less.
        queries = np.array([each.shape[1] for each in votes.queries])
        doubt = rows**2 * (self._means**2 * votes.squares).mean(axis=1) / queries / worth
        gains = (slopes * votes.squares).sum(axis=1).clip(1e-9) / votes.squares.sum(axis=1)
        self._weights = gains / gains[-1] * rows / rows.max() / (self._noise + doubt)
        precision = sum(
            np.float32(weight * gain / gains[-1] * own / rows.max()) * (m @ m.T)
            for weight, gain, own, m in zip(self._weights, gains, rows, votes.queries, strict=True)
        )
        # For the Jacobian and the sampling error, the rounds are taken as one average round.
        shares = self._weights * gains * votes.squares.mean(axis=1)
        self._blend = shares / shares.sum() * gains[-1] / gains
        self._spread = (self._blend @ np.sqrt((squares - self._means**2).clip(0))) ** 2
        self._each = rows.max() / len(x)
        response = self._each * (x.T @ (z * (self._blend @ slopes)[:, None]).astype(np.float32))
        scaled = x * np.sqrt(self._each * self._spread, dtype=np.float32)[:, None]
        system = np.eye(x.shape[1]) + (scaled.T @ scaled).astype(float) @ precision
        self._mixing = linalg.solve(system, response)
        self._instruments = precision @ self._mixing
        # What a unit of each round's mean gradient adds to each equation.
        mixing = self._mixing.astype(np.float32)
        self._projections = np.stack([m @ (m.T @ mixing) for m in votes.queries])
        released = sum(
            weight * (m @ each.sums[: m.shape[1]])
            for weight, m, each in zip(self._weights, votes.queries, votes.rounds, strict=True)
        )
        self.misses: Floats = released @ self._mixing - self._pooled(self._means)
        # A baseline hazard is inferred from how widely the logits are spread.
        wider = votes.moments(*model(self._logits, centred * (1 + NUDGE)))[0]
        self._by_spread = self._pooled(wider - self._means) / NUDGE
        spreading = centred @ z / max(centred @ centred, 1e-9)
        self.jacobian: Floats = self._instruments.T @ response + np.outer(
            self._by_spread, spreading
        )

    def variances(self, loadings: Floats, redrawn: Sequence[OutcomeModel]) -> Floats:
        """Return the variance of each of (moves, terms) `loadings` @ `misses`."""
        votes, worth = self._votes, self._votes.population.worth
        influence = np.square(votes.design @ (self._instruments @ loadings.T).astype(np.float32))
        # Nothing tells how alike a patient's outcomes are, so they are taken to be the same.
        visits = np.bincount(votes.population.patients)[votes.population.patients]
        sampling = self._each * (self._spread * visits) @ influence
        mixed = (self._mixing @ loadings.T).astype(np.float32)
        privacy = sum(
            weight**2 * noise * np.square(m.T @ mixed).sum(axis=0)
            for weight, noise, m in zip(self._weights, self._noise, votes.queries, strict=True)
        )
        misfit = (self._blend @ self._means) ** 2 + self._blend**2 @ self._means**2
        population = self._rows.max() * self._each * misfit @ influence
        population += (loadings @ self._by_spread) ** 2 / 2
        others = (votes.moments(*each(self._logits, self._centred))[0] for each in redrawn)
        counts = [(loadings @ self._pooled(each - self._means)) ** 2 for each in others]
        total = sampling + privacy + population / worth + sum(counts) / max(len(counts), 1)
        return np.asarray(total)

    def _pooled(self, means: Floats) -> Floats:
        """Return each equation's expected value, from (rounds, rows) `means` of clipped residuals."""
        totals = (self._weights * self._rows / means.shape[1])[:, None] * means
        gradients = totals.astype(np.float32) @ self._votes.design
        return np.tensordot(gradients, self._projections, 2).astype(float)


def _squared_lengths(design: Floats, queries: Floats) -> Floats:
    """Return each row's in the space of the `queries`, skipping the features that none reads."""
    used = np.flatnonzero(queries.any(axis=1))
    products = design[:, : used.max(initial=0) + 1] @ queries[: used.max(initial=0) + 1]
    return np.asarray(np.einsum("ij,ij->i", products, products))


def _padded(matrix: Floats, size: int) -> Floats:
    return np.pad(matrix, ((0, size - len(matrix)), (0, 0)))
