"""Measures of risk scores against times to an event, some of which are censored.

Each comes with its terms: every record's share of the sampling error, for `Estimate.of`. At a tied
time, an event comes before a censoring.
"""

import numpy as np

from protocols.arrays import Bools, Floats, Ints
from student.quality.metrics import BANDS


def concordance(time: Floats, event: Bools, score: Floats) -> tuple[float, Floats]:
    """Return Harrell's C: how often, of two records, the one with the earlier event scores higher."""
    order = 2 * np.unique(time, return_inverse=True)[1] + ~event
    rank, anyone = np.unique(score, return_inverse=True)[1], np.ones(len(time), bool)
    back, down = order.max() - order, rank.max() - rank
    agree = event * _dominated(back, rank, anyone) + _dominated(order, down, event)
    differ = event * _dominated(back, down, anyone) + _dominated(order, rank, event)
    pairs = event * np.searchsorted(np.sort(back), back)
    pairs += np.searchsorted(np.sort(order[event]), order)
    lift = (agree - differ).sum() / max(pairs.sum(), 1)
    return (1 + lift) / 2, (agree - differ - lift * pairs) / max(pairs.sum(), 1)


def censoring_weights(time: Floats, event: Bools, horizon: float) -> Floats:
    """Return one over each record's chance of being followed to its event or to the `horizon`.

    A record that was censored sooner gets 0. The weighted share with an event by the horizon is the
    Kaplan-Meier estimate.
    """
    times, at = np.unique(np.minimum(time, horizon), return_inverse=True)
    lost = ~event & (time < horizon)
    leaving = np.bincount(at, lost)
    staying = len(time) - np.cumsum(np.bincount(at))
    followed = np.cumprod(np.r_[1, 1 - leaving / (leaving + staying).clip(1)])[: len(times)]
    return np.asarray(~lost / followed[at])


def weighted_auroc(case: Bools, score: Floats, weights: Floats) -> tuple[float, Floats]:
    """Return the AUROC. Under `censoring_weights`, it is Uno's time-dependent one."""
    rank = np.unique(score, return_inverse=True)[1]
    cases, controls = (weights * own / weights[own].sum() for own in (case, ~case))
    above, below = (np.bincount(rank, own) for own in (cases, controls))
    beaten, beaten_by = np.cumsum(below) - below / 2, 1 - np.cumsum(above) + above / 2
    auroc = float(above @ beaten)
    return auroc, cases * (beaten[rank] - auroc) + controls * (beaten_by[rank] - auroc)


def weighted_mean(values: Floats | Bools, weights: Floats) -> tuple[float, Floats]:
    mean = float(weights @ values / weights.sum())
    return mean, weights * (values - mean) / weights.sum()


def risk_tenths(
    time: Floats, event: Bools, horizon: float, risk: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the mean risk, the Kaplan-Meier risk and the size of each tenth of the risks."""
    edges = np.quantile(risk, np.arange(1, BANDS) / BANDS)
    band, tenths = np.searchsorted(edges, risk), []
    for own in (band == each for each in np.unique(band)):
        weights = censoring_weights(time[own], event[own], horizon)
        observed = weights @ (event[own] & (time[own] <= horizon)) / own.sum()
        tenths.append((risk[own].mean(), observed, own.sum()))
    predicted, observed, sizes = np.array(tenths).T
    return predicted, observed, sizes


def _dominated(first: Ints, second: Ints, among: Bools) -> Ints:
    """Count, for each record, those `among` them that are lower on both of two ranks."""
    counts, span = np.zeros(len(first), np.int64), first.max() + 1
    for bit in range(int(second.max()).bit_length()):  # the highest in which `second` differs
        prefix = second >> bit
        keys, own = np.sort((prefix * span + first)[among]), prefix % 2 == 1
        start = (prefix[own] - 1) * span
        counts[own] += np.searchsorted(keys, start + first[own]) - np.searchsorted(keys, start)
    return counts
