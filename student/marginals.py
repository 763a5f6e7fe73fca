"""What is publicly known of each column's values at the hospitals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from protocols.arrays import Bools, Floats
from protocols.observer import Observer
from protocols.records.encode.table import Category, Number
from protocols.records.read.clock import Clock
from protocols.records.read.headers import folded
from protocols.records.select.formulas import Formula
from protocols.study.cohort_counts import CELLS, cells_of

LEVELS = (np.arange(2_000) + 0.5) / 2_000
CUT_SCORES = np.array([-1.75, -1.1, -0.6, -0.2, 0.2, 0.6, 1.1, 1.75])
MIN_MEASURED = 10
FEW_VALUES = 12
TOPS = np.array([1, 100, np.inf])  # of a share, a percentage and anything else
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
            values = known[np.ceil(LEVELS * len(known)).astype(int) - 1]
        else:  # Tails go on beyond the pool's extremes, as far as they are from their neighbours.
            ends = np.r_[2 * known[0] - known[3], known, 2 * known[-1] - known[-4]]
            ends = ends.clip(0 if known[0] >= 0 else None, min(TOPS[known[-1] <= TOPS]))
            # np.quantile would partition the sorted values again for each of the levels.
            values = np.interp(LEVELS, np.linspace(0, 1, len(ends)), ends)
        if len(known) >= MIN_MEASURED and np.array_equal(known, known.round()):
            values = values.round()
        missing = (len(seen) - len(known) + 0.01) / (len(seen) + 1) if len(known) else 0.01
        weights = np.r_[np.full(len(values), (1 - missing) / len(values)), missing]
        return cls(column, np.r_[values, np.nan], weights, len(known))

    def within(self, rules: Sequence[str]) -> Self:
        """Return it without the values that the cohort's `rules` exclude, if any others are left."""
        kept = allowed(self.column, self.values, rules)
        if kept.all() or not kept[:-1].any():
            return self
        values, weights = self.values, self.weights * kept
        if isinstance(self.column, Number):
            values = np.r_[np.quantile(values[:-1][kept[:-1]], LEVELS, method="nearest"), np.nan]
            weights[:-1] = weights[:-1].mean()
        rows = round(self.rows * weights.sum())
        return type(self)(self.column, values, weights / weights.sum(), rows)

    def cuts(self, strengths: Floats, reach: float = 1) -> Floats:
        """Return where to count it: a number at its quantiles, a category at its commonest values.

        Args:
            strengths: Of the column's features. The strongest buckets get the cells that are left.
            reach: How much further than usual into a number's tails the cuts go.
        """
        if isinstance(self.column, Number):
            levels = special.ndtr(reach * CUT_SCORES)
            return np.asarray(np.r_[np.quantile(self.values[:-1], levels, method="lower"), 0])
        listed = len(self.column.categories)
        buckets = listed + np.argsort(-strengths[listed:], kind="stable")
        order = np.argsort(-self.weights[:listed], kind="stable")
        commonest = np.sort(order[: CELLS - 1 - min(len(buckets), 1)])
        return np.asarray(np.r_[commonest, buckets, np.full(CELLS, -1)][: CELLS - 1])

    def shares(self, cuts: Floats) -> Floats:
        """Return its share in each cell. A cell that nothing can fall in has exactly 0."""
        cells = cells_of(self.column, self.values, cuts)
        return np.bincount(cells, self.weights, CELLS).astype(float)

    def matched(self, cuts: Floats, shares: Floats, noise: float) -> Self:
        """Return it moved towards the hospitals' `shares`, as far as they stand clear of `noise`."""
        own = self.shares(cuts)
        difference = np.where(own > 0, shares - own, 0)
        explained = noise * int(np.count_nonzero(own)) / float(difference @ difference + 1e-12)
        moved = own + max(0, 1 - explained) * difference
        ratios = moved.clip(LEAST_RATIO * own) / own.clip(1e-12)
        weights = self.weights * ratios[cells_of(self.column, self.values, cuts)]
        return type(self)(self.column, self.values, weights / weights.sum(), self.rows)

    def quantiles(self, levels: Floats) -> Floats:
        at = np.searchsorted(np.cumsum(self.weights), levels)
        return np.asarray(self.values[at.clip(max=len(self.values) - 1)])


def allowed(column: Number | Category, values: Floats, rules: Sequence[str]) -> Bools:
    """Mark the `parsed` values that pass those of the cohort's `rules` that read this column alone.

    Nothing is known of an unlisted category, so it passes.
    """
    kept, unlisted, own = np.ones(len(values), bool), np.zeros(len(values), bool), pd.Series(values)
    if isinstance(column, Category):
        unlisted = values >= len(column.categories)
        own = own.map(dict(enumerate(column.categories)))
    for formula in map(Formula, rules):
        if set(map(folded, formula.columns)) == {folded(column.name)}:
            table = pd.DataFrame({column.name: own})
            kept &= formula.holds(table, Clock(), "The pool", Observer()) == 1
    return kept | unlisted


def category_name(column: Category, place: int) -> str:
    """Return what the category at a place is called. A bucket is called what its feature is."""
    if place < len(column.categories):
        return column.categories[place] or "missing"
    if place < column.flags:
        return f"unlisted, kind {place - len(column.categories) + 1}"
    return "any other"
