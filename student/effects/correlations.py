"""Correcting the pool's correlations by the hospitals' own sums of products of the strongest columns.

The prior is heavy-tailed: most of a pool's correlations are about right, and a few may be far out.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from protocols.arrays import Floats, Ints
from student.effects.population import Population

DEGREES_OF_FREEDOM = 2  # of the Student's t prior on a correlation's error
FIRST_DEVIATION = 0.3
REWEIGHTINGS = 12
MODEL_ROWS = 1_000  # Apart from its correlations, the population is as good as this many records.
MISJUDGED = 0.15  # the error of a correction, as a share of it


class Products(NamedTuple):
    """A release of the products of some `columns`' scores, which are (1 + features, k) `queries`.

    `sums` are (k, k), over all the rows, and `variance` is that of the noise on each.
    """

    columns: Ints
    queries: Floats
    sums: Floats
    variance: float


@dataclass(frozen=True)
class Correction:
    """The likeliest `change` to the correlations of some `columns`' scores.

    `covariance` is that of its error, over the upper triangle and the diagonal.
    """

    columns: Ints
    change: Floats
    covariance: Floats

    @classmethod
    def of(cls, population: Population, seen: Products, rows: float) -> Self:
        """Return the posterior mode, where the products respond linearly to the change."""
        size, tilts = len(seen.columns), _tilts(population, seen.columns)
        first, second = np.triu_indices(size)
        products = _clipped_products(population, seen.queries)
        response = products.T @ tilts / len(tilts)
        misses = (seen.sums + seen.sums.T)[first, second] / (2 * rows) - products.mean(axis=0)
        noise = seen.variance / rows**2 / np.where(first == second, 1, 2)
        noise += products.var(axis=0) / MODEL_ROWS
        information, score = response.T / noise @ response, response.T / noise @ misses
        variances = np.full(len(score), FIRST_DEVIATION**2)
        for _ in range(REWEIGHTINGS):
            covariance = np.linalg.inv(information + np.diag(1 / variances))
            errors = covariance @ score
            squares = errors**2 + covariance.diagonal()
            prior = DEGREES_OF_FREEDOM / population.effective_size
            variances = (prior + squares) / (DEGREES_OF_FREEDOM + 1)
        change = np.zeros((size, size))
        change[first, second] = np.where(first == second, 0, errors)
        return cls(seen.columns, change + change.T, covariance + np.diag((MISJUDGED * errors) ** 2))

    def errors(self, population: Population) -> Floats:
        """Return (rows, k): independent errors that the log weights of its rows may still have."""
        values, vectors = np.linalg.eigh(self.covariance)
        return np.asarray(_tilts(population, self.columns) @ (vectors * np.sqrt(values.clip(0))))


def _clipped_products(population: Population, queries: Floats) -> Floats:
    """Return the upper triangle of each row's products, clipped as its patient's would be."""
    scores, patients = queries[0] + population.features @ queries[1:], population.patients
    first, second = np.triu_indices(scores.shape[1])
    products = scores.take(first, axis=1) * scores.take(second, axis=1)
    by_patient = sparse.csr_array((np.ones(len(scores)), (patients, np.arange(len(scores)))))
    norms = np.sqrt(np.square(by_patient @ products) @ np.where(first == second, 1.0, 2.0))
    return np.asarray(products / norms.clip(1)[patients, None])


def _tilts(population: Population, columns: Ints) -> Floats:
    """Return (rows, k): the derivative of a normal log density by each entry of its covariance."""
    first, second = np.triu_indices(len(columns))
    precision = np.linalg.inv(population.correlations(columns) + 1e-3 * np.eye(len(columns)))
    whitened = population.scores[:, columns] @ precision
    tilts = whitened[:, first] * whitened[:, second] / (1 + (first == second))
    return np.asarray(tilts - tilts.mean(axis=0), np.float32)
