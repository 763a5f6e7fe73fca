"""cohort.csv: a paper's Table 1, from noisy counts of the patients whom the teachers learnt from."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from aggregator.describing import CLEAR, CohortShares
from aggregator.learning import Learning
from protocols.records.encode.table import Category
from student.marginals import Marginal
from student.quality.estimate import RESAMPLES, Z95, Estimate, resampled_estimate
from student.tasks.tables import Statistic, quartiles

COLUMNS = ["column", "statistic", "value", "estimate", "lower", "upper"]


def cohort_table(learning: Learning) -> pd.DataFrame | None:
    """Return the patients, the outcome and each described column, unless nothing was counted."""
    generator, counted = np.random.default_rng(0), learning.cohort_shares
    found: list[tuple[str, Statistic]] = []
    if counted:
        ends = (counted.patients + Z95 * counted.deviation * np.array([0, -1, 1])).clip(0).round()
        size = Estimate(value=ends[0], low=ends[1], high=ends[2])
        found.append(("", Statistic(f"{learning.study.unit}s", "", size)))
    if tables := learning.count_tables:
        found += [
            (learning.study.label, each) for each in learning.task.describe(tables, generator)
        ]
    for at, place in enumerate(counted.columns if counted else ()):
        assert counted
        marginal = learning.pool.marginal(place)
        found += [(marginal.column.name, own) for own in _column(marginal, counted, at, generator)]
    rows = [
        (name, own.name, own.value, *(float(f"{x:.7g}") for _, x in own.estimate))
        for name, own in found
    ]
    return pd.DataFrame(rows, columns=COLUMNS) if rows else None


def _column(
    marginal: Marginal, counted: CohortShares, at: int, generator: np.random.Generator
) -> Iterator[Statistic]:
    column, cuts, shares = marginal.column, counted.cuts[at], counted.shares[at]
    again = counted.redrawn(at, RESAMPLES, generator)
    last = resampled_estimate(shares[-1], again[:, -1])
    if not counted.possible[at, -1]:
        last = Estimate(value=0, low=0, high=min(1, (CLEAR + 1) * counted.variance**0.5))
    if not isinstance(column, Category):
        # Between two cuts, the hospitals' values are taken to lie as the pool's do.
        slack = 0.1 + (len(cuts) / max(marginal.rows, 1)) ** 0.5
        yield from quartiles(shares[:-1], again[:, :-1], cuts[:-1], marginal.values[:-1], slack)
        yield Statistic("missing", "", last)
        return
    for cell in np.flatnonzero(cuts >= 0):
        name = column.categories[int(cuts[cell])]
        share = resampled_estimate(shares[cell], again[:, cell])
        yield Statistic("share" if name else "missing", name, share)
    if counted.possible[at, -1]:
        yield Statistic("share", "any other", last)
