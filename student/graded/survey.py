"""Learning, from the hospitals' noisy histograms, the range of columns that the pool shows badly.

A coarse histogram counts values outside the pool's range. Columns with many of those get a fine
one, from which their knots are fitted again.
"""

import math
from dataclasses import dataclass

import numpy as np

from protocols.arrays import Floats
from protocols.records.encode.table import Number, TableEncoding
from protocols.study.methods.graded import HistogramRequest, Histograms
from student.tuning import Tuning

COARSE_BINS, FINE_BINS = 48, 24
OPEN_EDGES = np.r_[-np.geomspace(1e4, 1e-2, 8), np.geomspace(1e-3, 1e7, COARSE_BINS - 9)]
OUTER_STEPS = np.geomspace(1 / 16, 200, COARSE_BINS // 2 - 2)  # in widths of the pool's range
SLACK = 0.01  # of that range, by which a value must lie outside it
OPEN_COUNTED, OTHERS_COUNTED = 0.6, 0.02  # the usual share of a column's values in counted bins
LEAST_INSIDE = 0.1  # of the rows, taken to lie in the pool's range
FEW_COLUMNS = 20
FINE_DEVIATIONS = 2
QUANTILES = (np.arange(1_000) + 0.5) / 1_000


@dataclass(frozen=True)
class Distribution:
    """Evenly spaced `quantiles` of a column's values, and the share of rows that are `measured`."""

    quantiles: Floats
    measured: float

    def stand_ins(self, own: Floats, generator: np.random.Generator) -> Floats:
        """Return values with this distribution, in the same order of size as the pool's `own`."""
        known, jitter = ~np.isnan(own), generator.random((2, len(own)))
        count = round(self.measured * len(own))
        kept = np.lexsort([jitter[0], ~known])[:count]
        sizes = np.where(known, own, generator.choice(own[known] if known.any() else [0], len(own)))
        values = np.full(len(own), np.nan)
        ranks = ((np.arange(count) + 0.5) * len(self.quantiles) / max(count, 1)).astype(int)
        values[kept[np.lexsort([jitter[1, kept], sizes[kept]])]] = self.quantiles[ranks]
        return values


def coarse_request(encoding: TableEncoding, step: Histograms) -> HistogramRequest:
    """Ask how many values lie how far outside the pool's range."""
    numbers = [(at, each) for at, each in enumerate(encoding.columns) if isinstance(each, Number)]
    numbers = sorted(numbers, key=lambda pair: not pair[1].open)[: step.columns]
    edges, counted = np.empty((len(numbers), step.bins - 1)), np.ones((len(numbers), step.bins))
    for at, (_, column) in enumerate(numbers):
        if column.open:
            edges[at] = OPEN_EDGES
            counted[at, np.searchsorted(OPEN_EDGES, 0)] = column.bend  # zeros fill a wide table
        else:
            low, high = column.knots[0], column.knots[-1]
            below, above = low - (high - low) * OUTER_STEPS, high + (high - low) * OUTER_STEPS
            slack = (high - low) * SLACK
            edges[at] = np.r_[below[::-1], low - slack, (low + high) / 2, high + slack, above]
            counted[at, step.bins // 2 - 1 : step.bins // 2 + 1] = 0
    usual = 1 + sum(OPEN_COUNTED if c.open and c.bend else OTHERS_COUNTED for _, c in numbers)
    return HistogramRequest(np.array([at for at, _ in numbers]), edges, counted / math.sqrt(usual))


def fine_request(
    coarse: HistogramRequest,
    sums: Floats,
    deviation: float,
    rows: float,
    step: Histograms,
    tuning: Tuning,
) -> HistogramRequest:
    """Ask for the whole histogram of the columns that have the most values outside."""
    counts = _clear_counts(coarse, sums, deviation, tuning.clear_deviations)
    outside, error = counts.sum(axis=1), deviation / coarse.weights.max(initial=1e-9)
    chosen = np.argsort(-outside, kind="stable")[: step.columns]
    # Among many columns, noise alone takes a few further.
    clear = tuning.clear_outside * (1 + math.log(max(1, len(outside) / FEW_COLUMNS)) / 3)
    chosen = chosen[outside[chosen] > max(tuning.least_outside * rows, clear * error)]
    edges = np.empty((len(chosen), step.bins - 1))
    for at, column in enumerate(chosen):
        uncounted = coarse.weights[column] == 0
        mass = counts[column] + uncounted * max(rows - outside[column], LEAST_INSIDE * rows)
        edges[at] = _quantiles(
            coarse.edges[column], np.sqrt(mass), np.linspace(0, 1, len(edges[at]))
        )
    weights = np.full((len(chosen), step.bins), 1 / math.sqrt(max(1, len(chosen))))
    return HistogramRequest(coarse.columns[chosen], edges, weights)


def distributions(
    fine: HistogramRequest, sums: Floats, deviation: float, rows: float
) -> dict[int, Distribution]:
    """Return what the fine histograms show, by each column's place in the encoding."""
    counts = _clear_counts(fine, sums, deviation, FINE_DEVIATIONS)
    return {
        int(column): Distribution(_quantiles(edges, own, QUANTILES), min(1, own.sum() / rows))
        for column, edges, own in zip(fine.columns, fine.edges, counts, strict=True)
        if own.any()
    }


def _clear_counts(asked: HistogramRequest, sums: Floats, deviation: float, least: float) -> Floats:
    """Return the counts that stand `least` deviations clear of the noise, and 0 for the others."""
    sums = sums[: len(asked.columns)]
    clear = (sums > least * deviation) & (asked.weights > 0)
    return np.where(clear, sums / asked.weights.clip(1e-9), 0)


def _quantiles(edges: Floats, mass: Floats, levels: Floats) -> Floats:
    """Return quantiles of mass that lies evenly in each bin. The two outer bins have no width."""
    bounds, filled = np.r_[edges[0], edges, edges[-1]].astype(float), np.flatnonzero(mass)
    through = np.cumsum(mass[filled]) / mass.sum()
    at = np.searchsorted(through, levels).clip(max=len(filled) - 1)
    along = 1 - (through[at] - levels) * mass.sum() / mass[filled][at]
    return np.asarray(bounds[filled[at]] + along * np.diff(bounds)[filled[at]])
