"""Reading noisy life tables: what to believe, Harrell's C, and the hazards that explain them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.outcomes.kind import band_of
from protocols.outcomes.survival import Survival, hazard_ratios
from student.calibration import Calibration
from student.counts import CountTable
from student.least_squares import least_squares
from student.tasks.tables import pooled_table

HAZARD_DRIFT = 0.7  # the prior deviation of the log hazard from one band to the next
# The prior of a calibration: its log slope, its bend, and the slope's change after the horizons.
USUAL_CURVE, CURVE_DEVIATIONS = np.array([0.1, 0, 0]), np.array([0.2, 0.2, 0.15])
MAX_TYPICAL = 1_000


def totals(tables: Sequence[CountTable]) -> tuple[Floats, Floats]:
    """Return the (cells,) counts of all the tables together, and their noise."""
    overall = pooled_table(tables)
    return overall.counts[0, 0], overall.variance[0]


def believed(counts: Floats, noise: Floats) -> Bools:
    """Return which (cells,) to believe: not those after the last clear one, nor faint censoring."""
    bands = len(counts) // 2
    clear = counts > np.minimum(2 * np.sqrt(noise), counts.max() - 1e-9)
    reached = max(np.r_[np.arange(bands) + 1, np.arange(bands + 1)][clear].max(initial=1), 1)
    return np.asarray(np.r_[np.arange(bands) < reached, clear[bands:]])


def ending(kind: Survival, counts: Floats) -> Bools:
    """Return the bands in which follow-up ends: most rows without an event do not get through."""
    through = kind.at_risk(counts) - counts[: kind.bands]
    return np.asarray(counts[kind.bands : -1] > 1.5 * through)


def status(kind: Survival, counts: Floats, last: int) -> tuple[Floats, Floats]:
    """Return each score band's rows with and without an event by the end of a band of time.

    `counts` is (..., score bands, cells). Events are weighted up for censoring.
    """
    followed = np.cumprod(1 - kind.losses(counts.sum(axis=-2)), axis=-1).clip(0.01)
    cases = (counts[..., : last + 1] / followed[..., None, : last + 1]).sum(axis=-1)
    return cases, counts.sum(axis=-1) - cases


def concordance(kind: Survival, counts: Floats) -> Floats:
    """Return Harrell's C from (..., score bands, cells).

    Two events in one band of time are a pair too. Under constant hazards there, the chance that
    one comes first is a half, plus about a twelfth of the difference in cumulative hazard.
    """
    events, at_risk = counts[..., : kind.bands], kind.at_risk(counts)
    later, happened = at_risk - events, events.sum(axis=-2)
    across = (events * (np.cumsum(later, axis=-2) - later / 2)).sum(axis=-2)
    hazards = -np.log1p(-(events / at_risk.clip(1)).clip(0, 0.95))
    lower_less_higher = 2 * np.cumsum(events, axis=-2) - events - happened[..., None, :]
    within = happened**2 / 4 + (events * hazards * lower_less_higher).sum(axis=-2) / 12
    pairs = happened * (later.sum(axis=-2) + happened / 2)
    return np.asarray((across + within).sum(axis=-1) / pairs.sum(axis=-1).clip(1))


def fitted_hazards(kind: Survival, scores: Floats, tables: Sequence[CountTable]) -> Calibration:
    """Return the hazards and the curve under which typical `scores` best explain the counts."""
    scores = np.quantile(scores, (np.arange(size := min(len(scores), MAX_TYPICAL)) + 0.5) / size)
    bands, widths, centre = kind.bands, np.diff(kind.edges), float(scores.mean())
    late = kind.edges[1:] > kind.horizons[-1]
    members = np.vstack(
        [
            band_of(scores[:, None], each.edges)[:, 0] == np.arange(each.counts.shape[1])[:, None]
            for each in tables
        ]
    )
    counts = np.vstack([each.counts[0] for each in tables])
    noise = np.vstack([np.broadcast_to(each.variance, each.counts[0].shape) for each in tables])
    occupied = believed(*totals(tables))
    counts, noise = counts * occupied, noise * occupied
    events, at_risk = counts[:, :bands], kind.at_risk(counts).clip(0)
    used = members.any(axis=1, keepdims=True) * (kind.at_risk(noise) > 0)
    crude = (max(events.sum(), 1)) / max((at_risk * widths).sum(), widths[0])

    def calibration(free: Floats) -> Calibration:
        return Calibration(
            centre=(centre,),
            intercept=(0,),
            slope=(math.exp(free[bands]),),
            bend=(0.9 * math.tanh(free[bands + 1]),),
            threshold=(0.5,),
            baseline=np.cumsum(crude * widths * np.exp(free[:bands])).tolist(),
        )

    def shares(free: Floats) -> Floats:
        """Return, for each band of scores and of time, the share at risk who have the event."""
        logits = np.outer(calibration(free).curve(0, scores), 1 + late * free[-1])
        within = hazard_ratios(logits) * crude * widths * np.exp(free[:bands])
        alive = np.exp(within - np.cumsum(within, axis=1)) + 1e-12
        return np.asarray(members @ (alive * -np.expm1(-within)) / (members @ alive + 1e-30))

    def misfit(free: Floats, deviations: Floats) -> Floats:
        errors = used * (events - at_risk * shares(free)) / deviations
        drift, curve = np.diff(free[:bands]) / HAZARD_DRIFT, free[bands:] - USUAL_CURVE
        return np.concatenate([errors.ravel(), drift, curve / CURVE_DEVIATIONS, free[:1] / 5])

    free = np.r_[np.zeros(bands), USUAL_CURVE]
    for _ in range(3):
        share = shares(free)
        variance = len(tables) * at_risk * share * (1 - share) + 0.1
        variance += noise[:, :bands] * (1 - 2 * share) + share**2 * kind.at_risk(noise)
        free = least_squares(partial(misfit, deviations=np.sqrt(variance)), free, limit=15)
    return calibration(free)
