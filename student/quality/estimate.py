"""A figure with its interval."""

import math
from typing import Self

import numpy as np

from protocols.arrays import Floats, Ints
from protocols.frozen import Frozen

Z95 = 1.96
RESAMPLES = 1_000

Limits = tuple[float, float]


class Estimate(Frozen):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def normal(cls, value: float, variance: float, limits: Limits = (0, 1)) -> Self:
        """Return it within `limits`, with a normal interval."""
        half = Z95 * math.sqrt(variance)
        middle, low, high = np.clip([value, value - half, value + half], *limits)
        return cls(value=middle, low=low, high=high)

    @classmethod
    def of(cls, value: float, terms: Floats, patients: Ints, limits: Limits = (0, 1)) -> Self:
        """Return it from each record's share of the sampling error, and each record's patient."""
        return cls.normal(value, variance_by_patient(terms, patients), limits)

    def rounded(self) -> Self:
        """Return it in whole numbers, as a count is given."""
        return type(self)(value=round(self.value), low=round(self.low), high=round(self.high))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def variance_by_patient(terms: Floats, patients: Ints) -> float:
    """Return an estimate's variance, from its terms. One patient's records are not independent."""
    return float(np.sum(np.bincount(patients, weights=terms) ** 2))


def redrawn(counts: Floats, noise: Floats, generator: np.random.Generator) -> Floats:
    """Return many tables like `counts`, with both the rows in each cell and its `noise` redrawn."""
    expected = counts.clip(0)
    sampling = generator.poisson(expected, (RESAMPLES, *counts.shape)) - expected
    return np.asarray(renoised(counts, noise, generator) + sampling)


def renoised(counts: Floats, noise: Floats, generator: np.random.Generator) -> Floats:
    """Return many tables like `counts`, of the same rows under other draws of the `noise`."""
    return np.asarray(counts + generator.normal(0, np.sqrt(noise), (RESAMPLES, *counts.shape)))


def resampled_estimate(value: Floats | float, resampled: Floats) -> Estimate:
    """Return a figure from 0 to 1, with the interval of its `resampled` values, and of itself."""
    middle, low, high = np.clip([value, *np.nanquantile(resampled, [0.025, 0.975])], 0, 1)
    return Estimate(value=middle, low=min(low, middle), high=max(high, middle))
