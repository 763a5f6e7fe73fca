"""Fitting a baseline hazard, and a curve of the student's score, to noisy life tables."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from protocols.arrays import Floats
from student.calibration import Calibration
from student.counts import CountTable, band_of
from student.least_squares import least_squares
from student.tasks.life_table import TimeBands, believed, hazard_ratios, totals

HAZARD_DRIFT = 0.7  # the prior deviation of the log hazard from one band to the next
# The prior of a calibration: its log slope, its bend, and the slope's change after the horizons.
USUAL_CURVE, CURVE_DEVIATIONS = np.array([0.1, 0, 0]), np.array([0.2, 0.2, 0.15])
MAX_TYPICAL = 1_000


def fitted_hazards(
    time: TimeBands, last: int, scores: Floats, tables: Sequence[CountTable]
) -> Calibration:
    """Return the hazards and the curve under which typical `scores` best explain the counts.

    `last` is the band that ends at the longest horizon.
    """
    scores = np.quantile(scores, (np.arange(size := min(len(scores), MAX_TYPICAL)) + 0.5) / size)
    bands, widths, centre = time.size, np.diff(time.edges), float(scores.mean())
    late = np.arange(bands) > last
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
    events, at_risk = counts[:, :bands], time.at_risk(counts).clip(0)
    used = members.any(axis=1, keepdims=True) * (time.at_risk(noise) > 0)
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
        variance += noise[:, :bands] * (1 - 2 * share) + share**2 * time.at_risk(noise)
        free = least_squares(partial(misfit, deviations=np.sqrt(variance)), free, limit=15)
    return calibration(free)
