"""cohort.csv: a paper's Table 1, from noisy counts of the patients whom the teachers learnt from."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from aggregator.describing import CohortShares
from aggregator.learning import Learning
from aggregator.results.populations import StatedPopulation
from protocols.records.encode.table import Category
from student.marginals import Marginal, category_name
from student.quality.estimate import RESAMPLES, Estimate, resampled_estimate
from student.tasks.tables import Statistic, quartiles

COLUMNS = ["column", "statistic", "value", "estimate", "lower", "upper"]


def cohort_table(learning: Learning, stated: StatedPopulation) -> pd.DataFrame | None:
    """Return the patients, the outcome and each described column, unless nothing was counted.

    If any row lacks some hospitals, a last column names them, and each set has its own size.
    """
    study, counted, generator = learning.study, learning.cohort_shares, np.random.default_rng(0)
    found: list[tuple[str, Statistic, tuple[int, ...]]] = []

    def add_size(size: Estimate, absent: tuple[int, ...]) -> None:
        found.append(("", Statistic(f"{study.unit}s", "", size.rounded()), absent))

    if stated.size:
        add_size(stated.size, stated.absent)
    if tables := learning.count_tables:
        described = learning.task.describe(tables, generator)
        found += [(study.label, each, stated.absent) for each in described]
    if counted:
        if counted.absent != stated.absent:
            add_size(counted.size, counted.absent)
        for at, marginal in enumerate(map(learning.pool.marginal, counted.columns)):
            own = column_statistics(marginal, counted, at, generator)
            found += [(marginal.column.name, each, counted.absent) for each in own]
    rows = [
        (name, own.name, own.value, *(float(f"{x:.7g}") for _, x in own.estimate))
        for name, own, _ in found
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    if any(absent for *_, absent in found):
        names = ([study.hospitals[place].name for place in absent] for *_, absent in found)
        table["without"] = ["; ".join(each) for each in names]
    return table if rows else None


def column_statistics(
    marginal: Marginal, counted: CohortShares, at: int, generator: np.random.Generator
) -> Iterator[Statistic]:
    """Yield the lines of the column that was counted in place `at`."""
    column, cuts, shares = marginal.column, counted.cuts[at], counted.shares[at]
    again = counted.redrawn(at, RESAMPLES, generator)
    last = resampled_estimate(shares[-1], again[:, -1])
    if not counted.possible[at, -1]:
        high = Estimate.normal(max(counted.last[at], 0), counted.variance).high
        last = Estimate(value=0, low=0, high=high)
    if not isinstance(column, Category):
        # Between two cuts, the hospitals' values are taken to lie as the pool's do.
        slack = 0.1 + (len(cuts) / max(marginal.rows, 1)) ** 0.5
        yield from quartiles(shares[:-1], again[:, :-1], cuts[:-1], marginal.values[:-1], slack)
        yield Statistic("missing", "", last)
        return
    for cell in np.flatnonzero(counted.possible[at, :-1]):
        place = int(cuts[cell])
        name = "" if column.categories[place : place + 1] == ("",) else category_name(column, place)
        share = resampled_estimate(shares[cell], again[:, cell])
        yield Statistic("share" if name else "missing", name, share)
    if counted.possible[at, -1]:
        yield Statistic("share", "any other", last)
