"""Correcting the pool's correlations by what the votes show of the hospitals'.

From one round to the next the student moves, and the votes change by that move times the
hospitals' covariance. So the rounds' differences tell of the correlations between the strongest
columns, whatever the true effects are. The prior is heavy-tailed: most of a pool's correlations
are about right, and a few may be far out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from protocols.arrays import Floats, Ints
from student.effects.estimating import Equations
from student.effects.population import LEAST_VARIANCE, Population
from student.effects.votes import Votes

MAX_COLUMNS = 12
FREEDOM = 2  # of the Student's t prior on a correlation's error
FIRST_DEVIATION = 0.2
REWEIGHTINGS = 12
SCALE_ERROR = 0.1  # of a round's expected votes as a whole, which rest on the outcome's model
MODEL_ROWS = 500  # Apart from its correlations, the population is as good as this many records.
MISJUDGED = 0.5  # the error of a correction, as a share of it
NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class Correction:
    """The likeliest `change` to the correlations of some `columns`' scores.

    `covariance` is that of its error, over the upper triangle and the diagonal.
    """

    columns: Ints
    change: Floats
    covariance: Floats

    @classmethod
    def of(cls, votes: Votes, fit: Equations) -> Self:
        population, scores = votes.population, votes.population.scores
        gram = scores.T @ scores + LEAST_VARIANCE * len(scores) * np.eye(scores.shape[1])
        strengths = np.abs(np.linalg.solve(gram, scores.T @ votes.student))
        columns = np.argsort(-strengths)[:MAX_COLUMNS]
        information, pull = _likelihood(votes, fit, _tilts(population, columns))
        variances = np.full(len(pull), FIRST_DEVIATION**2)
        for _ in range(REWEIGHTINGS):
            covariance = np.linalg.inv(information + np.diag(1 / variances))
            errors = covariance @ pull
            squares = errors**2 + covariance.diagonal()
            variances = (FREEDOM / population.worth + squares) / (FREEDOM + 1)
        change = np.zeros((len(columns),) * 2)
        change[np.triu_indices(len(columns))] = errors
        change = np.triu(change, 1)
        return cls(columns, change + change.T, covariance + np.diag(np.square(MISJUDGED * errors)))

    @property
    def matters(self) -> bool:
        return bool(np.abs(self.change).max() > NEGLIGIBLE)

    def errors(self, population: Population) -> Floats:
        """Return (rows, k): independent errors that the log weights of its rows may still have."""
        values, vectors = np.linalg.eigh(self.covariance)
        return np.asarray(_tilts(population, self.columns) @ (vectors * np.sqrt(values.clip(0))))


def _tilts(population: Population, columns: Ints) -> Floats:
    """Return (rows, k): the derivative of a normal log density by each entry of its covariance."""
    first, second = np.triu_indices(len(columns))
    precision = np.linalg.inv(population.correlations(columns) + 1e-3 * np.eye(len(columns)))
    whitened = population.scores[:, columns] @ precision
    tilts = whitened[:, first] * whitened[:, second] / (1 + (first == second))
    return np.asarray(tilts - tilts.mean(axis=0), np.float32)


def _likelihood(votes: Votes, fit: Equations, tilts: Floats) -> tuple[Floats, Floats]:
    """Return the information and the score for tilting the population along (rows, k) `tilts`.

    A gradient that all rounds share is left free, so a wrong effect cannot pass for a tilt.
    """
    x, size, means, gains = votes.design, votes.design.shape[1], fit.means, fit.gains
    noises = votes.noise + votes.doubt(means) / MODEL_ROWS
    tilts = np.column_stack([np.ones(len(x), np.float32), tilts])
    gram = np.zeros((size + tilts.shape[1],) * 2)
    for each, m, own, gain, noise in zip(
        votes.rounds, votes.queries, means, gains, noises, strict=True
    ):
        responses = m.T @ (x.T @ (tilts * np.float32(each.rows / len(x) * own[:, None])))
        expected = responses[:, 0].astype(float)
        table = np.column_stack([gain * m.T, responses[:, 1:], each.sums[: m.shape[1]] - expected])
        along = expected @ table
        gram += (table.T @ table) / noise
        gram -= np.outer(along, along) / (noise * (noise / SCALE_ERROR**2 + expected @ expected))
    shared = gram[:size, :size] + 1e-6 * gram[:size, :size].trace() / size * np.eye(size)
    left = gram[size:, size:] - gram[size:, :size] @ np.linalg.solve(shared, gram[:size, size:])
    return left[:-1, :-1], left[:-1, -1]
