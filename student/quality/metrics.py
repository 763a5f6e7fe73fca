"""Measures of risk scores, against outcomes or against times to an event that may be censored.

Terms are every record's share of the sampling error, for `Estimate.of`. At a tied time, an event
comes before a censoring.
"""

import numpy as np

from protocols.arrays import Bools, Floats, Ints

BANDS = 10


def weighted_auroc(rank: Ints, cases: Floats, controls: Floats) -> tuple[float, Floats, Floats]:
    """Return the AUROC, and its derivatives by each entry's weight of cases and of controls.

    The derivatives give DeLong's variance. Under `censoring_weights`, it is Uno's AUROC.
    """
    above, below = np.bincount(rank, cases), np.bincount(rank, controls)
    beaten, beaten_by = np.cumsum(below) - below / 2, above.sum() - np.cumsum(above) + above / 2
    pairs = above.sum() * below.sum()
    auroc = float(above @ beaten / pairs)
    of_cases, of_controls = beaten - auroc * below.sum(), beaten_by - auroc * above.sum()
    return auroc, of_cases[rank] / pairs, of_controls[rank] / pairs


def auroc_with_terms(truth: Bools, score: Floats) -> tuple[float, Floats]:
    """Return the AUROC and its terms. It is NaN unless both outcomes occur."""
    if truth.all() or not truth.any():
        return np.nan, np.zeros(len(truth))
    auroc, of_cases, of_controls = weighted_auroc(ranks(score), 1.0 * truth, 1.0 * ~truth)
    return auroc, np.where(truth, of_cases, of_controls)


def ranks(values: Floats | Ints) -> Ints:
    """Return each value's place among the distinct values."""
    return np.unique(values, return_inverse=True)[1]


def tenths(values: Floats) -> Ints:
    """Return each value's tenth, numbered without gaps. Equal values share one."""
    return ranks(np.searchsorted(np.quantile(values, np.arange(1, BANDS) / BANDS), values))


def risk_bands(truth: Bools, risk: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the predicted rate, the observed rate and the size of each tenth of the risks."""
    band = tenths(risk)
    records = np.bincount(band).astype(float)
    return np.bincount(band, risk) / records, np.bincount(band, truth) / records, records


def risk_scores(truth: Bools, risk: Floats) -> dict[str, float]:
    """Return the usual measures of one yes-or-no question, without intervals."""
    from sklearn.metrics import average_precision_score  # slow, and only `compare` needs it

    auroc = auroc_with_terms(truth, risk)[0]
    predicted, observed, records = risk_bands(truth, risk)
    return {
        "auroc": auroc,
        "auprc": np.nan if np.isnan(auroc) else float(average_precision_score(truth, risk)),
        "brier": float(np.mean((risk - truth) ** 2)),
        "calibration_error": float(np.average(np.abs(predicted - observed), weights=records)),
        "prevalence": float(truth.mean()),
    }


def concordance(
    time: Floats, event: Bools, score: Floats, entry: Floats | float = 0.0
) -> tuple[float, Floats]:
    """Return Harrell's C: how often, of two records, the one with the earlier event scores higher.

    A record is compared with an event only if its `entry` was earlier.
    """
    counts = _pairs(time, event, score)
    if len(late := np.flatnonzero(entry := _entries(time, entry))):
        # Its pairs until then are those of a copy that is censored at its entry.
        with_copies = _pairs(
            np.r_[time, entry[late]], np.pad(event, (0, len(late))), np.r_[score, score[late]]
        )
        counts = 2 * counts - with_copies[:, : len(time)]
        counts[:, late] -= with_copies[:, len(time) :]
    surplus, pairs = counts
    lift = surplus.sum() / max(pairs.sum(), 1)
    return (1 + lift) / 2, (surplus - lift * pairs) / max(pairs.sum(), 1)


def censoring_weights(
    time: Floats, ended: Bools, horizon: float, entry: Floats | float = 0.0
) -> Floats:
    """Return one over each record's chance of being at risk when it `ended`, or at the `horizon`.

    A record that was censored sooner, or entered later, gets 0. The weighted share with one kind of
    event by the horizon is the Aalen-Johansen estimate, or the Kaplan-Meier one if there is no other.
    """
    entry, until = _entries(time, entry), np.minimum(time, horizon)
    times, at = np.unique(until, return_inverse=True)
    waiting = np.count_nonzero(entry) - np.searchsorted(np.sort(entry[entry > 0]), times)
    at_risk = (len(time) - np.searchsorted(np.sort(until), times) - waiting).clip(1)
    ending = np.bincount(at, ended & (time <= horizon))
    free = np.cumprod(np.r_[1, 1 - ending / at_risk])[:-1]
    counted = (ended | (time >= horizon)) & (entry < horizon)
    return np.asarray(counted * (len(time) * free / at_risk)[at])


def _entries(time: Floats, entry: Floats | float) -> Floats:
    """Return them so that each record is at risk at its own time. One of 0 is before any event."""
    return np.asarray(np.minimum(entry, np.nextafter(time, 0)))


def _pairs(time: Floats, event: Bools, score: Floats) -> Ints:
    """Return (2, records): each one's concordant pairs less its discordant ones, and all its pairs."""
    order = 2 * ranks(time) + ~event
    rank, anyone = ranks(score), np.ones(len(time), bool)
    back, down = order.max() - order, rank.max() - rank
    agree = event * _dominated(back, rank, anyone) + _dominated(order, down, event)
    differ = event * _dominated(back, down, anyone) + _dominated(order, rank, event)
    pairs = event * np.searchsorted(np.sort(back), back)
    return np.array([agree - differ, pairs + np.searchsorted(np.sort(order[event]), order)])


def _dominated(first: Ints, second: Ints, among: Bools) -> Ints:
    """Count, for each record, those `among` them that are lower on both of two ranks."""
    counts, span = np.zeros(len(first), np.int64), first.max() + 1
    for bit in range(int(second.max()).bit_length()):  # the highest in which `second` differs
        prefix = second >> bit
        keys, own = np.sort((prefix * span + first)[among]), prefix % 2 == 1
        start = (prefix[own] - 1) * span
        counts[own] += np.searchsorted(keys, start + first[own]) - np.searchsorted(keys, start)
    return counts
