"""What is publicly known of each column's values at the hospitals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from protocols.arrays import Floats
from protocols.records.encode.table import Category, Number
from protocols.study.cohort_counts import CELLS, cells_of

LEVELS = (np.arange(2_000) + 0.5) / 2_000
CUT_LEVELS = special.ndtr([-1.75, -1.1, -0.6, -0.2, 0.2, 0.6, 1.1, 1.75])
MIN_MEASURED = 10
FEW_VALUES = 12
LEAST_RATIO = 0.05  # of a cell's share in the pool, that noisy counts can lower it to


@dataclass(frozen=True)
class Marginal:
    """One column's distribution, as rising `parsed` `values` with `weights` that add up to 1.

    `rows` is how many records it rests on. Every value that the column can take has some weight.
    """

    column: Number | Category
    values: Floats
    weights: Floats
    rows: int

    @classmethod
    def of(cls, column: Number | Category, seen: Floats) -> Self:
        """Return it from the `parsed` values of the pool, or from the encoding if there are none."""
        if isinstance(column, Category):
            flags = len(column.kinds) + 1
            weights = np.bincount(seen.astype(int), minlength=flags) + 0.01 / flags
            return cls(column, np.arange(flags, dtype=float), weights / weights.sum(), len(seen))
        known = np.sort(seen[~np.isnan(seen)])
        if column.measured is None or len(known) < MIN_MEASURED:  # The knots are not the pool's.
            values = np.interp(special.ndtri(LEVELS), column.levels, column.knots)
        elif len(np.unique(known)) <= min(FEW_VALUES, len(known) / 4):
            values = np.quantile(known, LEVELS, method="inverted_cdf")
        else:  # Tails go on beyond the pool's extremes, as far as they are from their neighbours.
            ends = np.r_[2 * known[0] - known[3], known, 2 * known[-1] - known[-4]]
            values = np.quantile(ends.clip(0 if known[0] >= 0 else None), LEVELS)
        missing = (len(seen) - len(known) + 0.01) / (len(seen) + 1) if len(known) else 0.01
        weights = np.r_[np.full(len(values), (1 - missing) / len(values)), missing]
        return cls(column, np.r_[values, np.nan], weights, len(known))

    @property
    def cuts(self) -> Floats:
        """Where to count it: a number at its quantiles, a category at its commonest values."""
        if isinstance(self.column, Number):
            return np.asarray(np.r_[np.quantile(self.values[:-1], CUT_LEVELS, method="lower"), 0])
        order = np.argsort(-self.weights[: len(self.column.categories)], kind="stable")
        return np.asarray(np.r_[np.sort(order[: CELLS - 1]), np.full(CELLS, -1)][: CELLS - 1])

    def shares(self, cuts: Floats) -> Floats:
        """Return its share in each cell. A cell that nothing can fall in has exactly 0."""
        return np.bincount(cells_of(self.column, self.values, cuts), self.weights, CELLS).astype(
            float
        )

    def matched(self, cuts: Floats, shares: Floats, noise: float) -> Self:
        """Return it moved towards the hospitals' `shares`, as far as they stand clear of `noise`."""
        own = self.shares(cuts)
        difference = np.where(own > 0, shares - own, 0)
        explained = noise * int(np.count_nonzero(own)) / float(difference @ difference + 1e-12)
        ratios = (own + max(0, 1 - explained) * difference).clip(LEAST_RATIO * own) / own.clip(
            1e-12
        )
        weights = self.weights * ratios[cells_of(self.column, self.values, cuts)]
        return type(self)(self.column, self.values, weights / weights.sum(), self.rows)

    def quantiles(self, levels: Floats) -> Floats:
        at = np.searchsorted(np.cumsum(self.weights), levels)
        return np.asarray(self.values[at.clip(max=len(self.values) - 1)])
