"""Made-up records like the hospitals', on which to work out what their votes should be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from protocols.arrays import Floats, Ints
from protocols.records.encode.table import CATEGORY_SCALE, Category
from student.marginals import Marginal

ROWS = 3_000
SMOOTHING_ROWS = 15  # a pool this small would be replaced by a normal copula altogether
LEAST_VARIANCE = 0.03  # of the scores, in any direction
COLLINEAR = 0.12
CORRELATION_ERROR = 0.03  # the variance of a correlation, for each unit of mismatch in the margins


@dataclass(frozen=True)
class Population:
    """It has the pool's correlations, and the hospitals' distribution in each column.

    Attributes:
        levels: (rows, columns), each value's rank in its column's marginal, from 0 to 1.
        patients: Each row's patient, numbered from 0.
        effective_size: How many of the hospitals' own records would stand in for them as well.
    """

    marginals: Sequence[Marginal]
    levels: Floats
    patients: Ints
    effective_size: float

    @classmethod
    def of(
        cls,
        pool: Floats,
        patients: Ints,
        marginals: Sequence[Marginal],
        *,
        mismatch: float,
        generator: np.random.Generator,
    ) -> Self:
        """Return it from the `pool`'s (rows, columns) `parsed` values, and its rows' `patients`.

        `mismatch` is the mean χ² distance between its columns and the hospitals' `marginals`.
        """
        own = np.flatnonzero(patients % math.ceil(len(pool) / ROWS) == 0)
        size, repeats = len(own), max(1, ROWS // len(own))
        owners = pd.factorize(patients[own])[0]
        owners = (owners + (owners.max() + 1) * np.arange(repeats)[:, None]).ravel()
        scores = np.tile(special.ndtri(_levels(pool[own], generator)), (repeats, 1))
        if repeats > 4:  # A small pool is blurred along its own correlations, and a little across.
            along, across = min(SMOOTHING_ROWS / size, 0.6), min((pool.shape[1] / size) ** 2, 0.3)
            blur = generator.normal(size=(len(scores), size)) @ scores[:size] / math.sqrt(size)
            scores = math.sqrt(1 - along - across) * scores + math.sqrt(along) * blur
            scores += math.sqrt(across) * generator.normal(size=scores.shape)
        effective_size = 1 / (1 / len(np.unique(patients[own])) + CORRELATION_ERROR * mismatch)
        return cls(marginals, _levels(scores, generator), owners, effective_size)

    @cached_property
    def scores(self) -> Floats:
        """(rows, columns): the normal score of each value's rank in its column."""
        return np.asarray(special.ndtri(self.levels))

    @cached_property
    def values(self) -> Floats:
        """(rows, columns), `parsed`."""
        pairs = zip(self.marginals, self.levels.T, strict=True)
        return np.array([marginal.quantiles(own) for marginal, own in pairs]).T

    @cached_property
    def features(self) -> Floats:
        """(rows, features), the values' encoding."""
        return np.hstack(
            [encoded(*each) for each in zip(self.marginals, self.values.T, strict=True)]
        )

    def correlations(self, columns: Ints) -> Floats:
        return np.atleast_2d(np.corrcoef(self.scores[:, columns].T))

    def correlated(self, columns: Ints, change: Floats) -> Self:
        """Return it with a `change` to some columns' correlations, and the rest moved along."""
        own = self.scores[:, columns]
        before = self.correlations(columns)
        # A correction can overshoot, so it may not make columns nearly collinear.
        least = min(np.linalg.eigvalsh(before)[0], COLLINEAR)
        moved = own @ (_power(before, -0.5) @ _power(before + change, 0.5, least)) - own
        scores = self.scores + moved @ (_power(before, -1) @ (own.T @ self.scores)) / len(own)
        return replace(self, levels=_levels(scores, np.random.default_rng(0)))


def _power(correlations: Floats, power: float, least: float = 0) -> Floats:
    values, vectors = np.linalg.eigh(correlations)
    return np.asarray(vectors * values.clip(max(least, LEAST_VARIANCE)) ** power @ vectors.T)


def _levels(values: Floats, generator: np.random.Generator) -> Floats:
    """Return ranks down each column, from 0 to 1. Ties are broken at random, and NaN comes last."""
    levels, even = np.empty(values.shape[::-1]), (np.arange(len(values)) + 0.5) / len(values)
    for own, column in zip(levels, values.T, strict=True):
        shuffled = generator.permutation(len(values))
        own[shuffled[np.argsort(column[shuffled], kind="stable")]] = even
    return levels.T


def encoded(marginal: Marginal, values: Floats) -> Floats:
    if isinstance(column := marginal.column, Category):
        return np.asarray(CATEGORY_SCALE * (values[:, None] == np.arange(len(column.kinds))))
    return np.column_stack(column.encode(pd.Series(values)))
