"""What tasks make of tables of counts: exact ones, several releases in one, and quartiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.outcomes.kind import band_of
from student.counts import CountTable, equal_edges
from student.quality.estimate import Estimate

EXACT_BANDS = 10
QUARTILES = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}


class Statistic(NamedTuple):
    """A line of the cohort table. `value` is the category or the time that it is about, if any."""

    name: str
    value: str
    estimate: Estimate


def exact_table(counts: Floats, scores: Floats) -> CountTable:
    """Return the sums of (rows, heads, cells) `counts`, by tenth of each head's `scores`."""
    edges, (_, heads, cells) = equal_edges(scores, EXACT_BANDS), counts.shape
    sums = np.zeros((heads, EXACT_BANDS, cells))
    np.add.at(sums, (np.arange(heads), band_of(scores, edges)), counts)
    return CountTable(sums, np.full((heads, cells), 1e-6), edges)


def band_means(scores: Floats, table: CountTable, values: Floats) -> Floats:
    """Return the mean of `values` over the typical records in each of the table's bands."""
    band, bands = band_of(scores, table.edges)[:, 0], table.counts.shape[1]
    return np.asarray(np.bincount(band, values, bands) / np.bincount(band, minlength=bands).clip(1))


def pooled_table(tables: Sequence[CountTable]) -> CountTable:
    """Return one band that averages the tables' totals, each weighted by its precision."""
    precisions = np.array([1 / (each.variance * each.counts.shape[1]) for each in tables])
    totals = np.average([each.counts.sum(axis=1) for each in tables], axis=0, weights=precisions)
    return CountTable(totals[:, None], 1 / precisions.sum(axis=0), np.zeros((len(totals), 0)))


def quartiles(
    counts: Floats, redrawn: Floats, edges: Floats, typical: Floats, slack: float
) -> list[Statistic]:
    """Return the quartiles of a noisy histogram.

    Args:
        counts: (bins,). A bin includes its upper edge.
        redrawn: (draws, bins), the counts with their noise drawn again.
        edges: (bins − 1,), between the bins.
        typical: Rising values, which show how a bin's own are spread over it.
        slack: The share of a bin by which they may be wrong.
    """
    tables = np.vstack([counts, redrawn])
    through = tables.cumsum(axis=1) / tables.sum(axis=1, keepdims=True).clip(1e-9)
    # Noise makes the running total fall in places. This is midway between its two envelopes.
    falling = np.minimum.accumulate(through[:, ::-1], axis=1)[:, ::-1]
    through = np.pad((np.maximum.accumulate(through, axis=1) + falling) / 2, ((0, 0), (1, 0)))
    starts = np.r_[0, np.searchsorted(typical.astype(edges.dtype), edges, "right"), len(typical)]
    found = []
    for name, level in QUARTILES.items():
        bins = ((level - through[:, :-1]) / np.diff(through).clip(1e-12)).clip(0, 1).sum(axis=1)
        low, high = np.quantile(bins[1:], [0.025, 0.975])
        ends = bins[0], max(low - slack, np.floor(low)), min(high + slack, np.ceil(high))
        places = np.ceil(np.interp(ends, np.arange(len(starts)), starts)).astype(int) - 1
        three = [float(f"{each:.4g}") for each in typical[places.clip(0)]]
        found.append(Statistic(name, "", Estimate(value=three[0], low=min(three), high=max(three))))
    return found
