"""From a ranking to risks, by noisy outcome counts in bands of the student's score."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import scipy  # which loads `optimize` only for a curve that is fitted to exact labels
from scipy import special

from protocols.arrays import Floats, Ints
from protocols.frozen import Frozen
from protocols.outcomes.kind import band_of
from protocols.outcomes.scoring import bent_line
from student.counts import CountTable
from student.least_squares import least_squares

# The prior of a curve: its intercept about the prevalence, its log slope, and its bend before tanh.
# Risk usually rises more slowly at the top of a linear score than at the bottom.
USUAL_CURVE = np.array([0.0, 0.0, 0.35])
CURVE_DEVIATIONS = np.array([3.0, 0.7, 0.25])
# The same for scores that were fitted as log odds.
FITTED_CURVE = np.array([0.0, 0.08, 0.3])
FITTED_DEVIATIONS = np.array([3.0, 0.15, 0.2])


class Calibration(Frozen):
    """For each head, with u = slope × (score − centre), the log odds of the risk are

        intercept + u − bend × (√(u² + 9) − 3),

    which rises with the score, since the bend is between −1 and 1.

    `threshold` is the operating point. It is the head's prevalence, at which flagging a record
    gains as much sensitivity as it costs specificity, however rare the outcome.

    `baseline` holds whatever else a task needs to turn a score into a prediction.
    """

    centre: tuple[float, ...]
    intercept: tuple[float, ...]
    slope: tuple[float, ...]
    bend: tuple[float, ...]
    threshold: tuple[float, ...]
    baseline: tuple[float, ...] = ()

    @classmethod
    def of(cls, curves: Floats, scores: Floats) -> Self:
        """From a fitted curve for each head, and the scores of typical records."""
        centre, (intercept, slope, bend) = scores.mean(axis=0), _unpacked(curves.T)
        threshold = special.expit(bent_line(scores - centre, intercept, slope, bend)).mean(axis=0)
        return cls(
            centre=centre.tolist(),
            intercept=intercept.tolist(),
            slope=slope.tolist(),
            bend=bend.tolist(),
            threshold=threshold.clip(1e-6).tolist(),
        )

    @classmethod
    def none(cls, heads: int) -> Self:
        """Scores as they are, and the most likely class as the prediction."""
        return cls.of(np.zeros((heads, 3)), np.zeros((1, heads)))

    def curve(self, head: int, scores: Floats) -> Floats:
        """Return one head's calibrated scores, such as log odds. It can be exported."""
        curve = (np.array(each[head]) for each in (self.intercept, self.slope, self.bend))
        return bent_line(scores - self.centre[head], *curve)

    def risks(self, scores: Floats) -> Floats:
        curve = map(np.array, (self.intercept, self.slope, self.bend))
        return np.asarray(special.expit(bent_line(scores - np.array(self.centre), *curve)))


def calibrate(scores: Floats, table: CountTable, *, fitted: bool) -> Calibration:
    """Return the curves under which typical records' `scores` best explain the noisy counts."""
    prior = (FITTED_CURVE, FITTED_DEVIATIONS) if fitted else (USUAL_CURVE, CURVE_DEVIATIONS)
    bands = band_of(scores, table.edges)
    degrees = np.broadcast_to(table.degrees_of_freedom, scores.shape[1])
    heads = zip(scores.T, bands.T, table.counts, table.variance, degrees, strict=True)
    return Calibration.of(np.array([_curve(*head, *prior) for head in heads]), scores)


def calibrate_on(scores: Floats, truth: Floats) -> Calibration:
    """The likeliest curves, given outcomes or risks that are known record by record."""

    def fit(centred: Floats, outcome: Floats) -> Floats:
        def loss(curve: Floats) -> float:
            logits = bent_line(centred, *_unpacked(curve))
            prior = np.square((curve - USUAL_CURVE) / CURVE_DEVIATIONS).sum() / 2
            return float((np.logaddexp(0, logits) - outcome * logits).sum() + prior) / len(logits)

        return np.asarray(scipy.optimize.minimize(loss, USUAL_CURVE, bounds=[(-20, 20)] * 3).x)

    pairs = zip((scores - scores.mean(axis=0)).T.astype(float), truth.T, strict=True)
    return Calibration.of(np.array([fit(*pair) for pair in pairs]), scores)


def trend(banded: CountTable) -> Floats:
    """For each head, by how many standard errors the outcome rises from band to band."""
    negatives, positives = np.moveaxis(banded.counts, 2, 0)
    sizes = (negatives + positives).clip(1)
    rate = (positives.sum(axis=1) / sizes.sum(axis=1)).clip(0.001, 0.999)[:, None]
    place = np.arange(sizes.shape[1])
    place = place - (sizes @ place / sizes.sum(axis=1))[:, None]
    variance = _variance(sizes, rate, banded.variance.T[..., None])
    rise = (place * (positives - rate * sizes)).sum(axis=1)
    return np.asarray(rise / np.sqrt((place**2 * variance).sum(axis=1)).clip(1e-9))


def implied_counts(scores: Floats, banded: CountTable) -> CountTable:
    """Return the table as it would be if typical records' `scores` were right but for their level.

    A band without a typical record keeps its counts.
    """
    counts = banded.counts.copy()
    for score, band, own in zip(scores.T, band_of(scores, banded.edges).T, counts, strict=True):
        sizes, typical = own.sum(axis=1).clip(1), np.bincount(band, minlength=len(own))
        weights, rate = (sizes / typical.clip(1))[band], own[:, 1].sum() / sizes.sum()
        mean = np.average(special.expit(score), weights=weights)
        shift = np.subtract(*special.logit(np.clip([rate, mean], 1e-3, 1 - 1e-3)))
        cases = np.bincount(band, weights * special.expit(score + shift), len(own))
        own[typical > 0] = np.column_stack([sizes - cases, cases])[typical > 0]
    return replace(banded, counts=counts)


def _curve(
    score: Floats,
    band: Ints,
    counts: Floats,
    noise: Floats,
    degrees_of_freedom: float,
    prior: Floats,
    spread: Floats,
) -> Floats:
    in_pool, centred = np.bincount(band, minlength=len(counts)), score - score.mean()
    sizes, positives = counts.sum(axis=1).clip(1), counts[:, 1]
    overall = np.clip(positives.sum() / sizes.sum(), 1e-3, 1 - 1e-3)
    curve = usual = prior + np.array([special.logit(overall), 0, 0])

    def rates(curve: Floats) -> Floats:
        risks = special.expit(bent_line(centred, *_unpacked(curve)))
        # A model seems steeper on the rows that it was fitted to: by Stein's lemma, each degree of
        # freedom adds 1 to the sum of residual times score.
        weights = risks * (1 - risks) + 1e-9
        tilt = weights * (centred - np.average(centred, weights=weights))
        risks += tilt * min(degrees_of_freedom / (sizes.sum() * (tilt * centred).mean() + 1e-9), 1)
        return np.asarray(np.bincount(band, risks, len(counts)) / in_pool.clip(1)).clip(0, 1)

    def misfit(curve: Floats, deviations: Floats) -> Floats:
        errors = (positives - sizes * rates(curve)) / deviations * (in_pool > 0)
        return np.append(errors, (curve - usual) / spread)

    for _ in range(2):
        deviations = np.sqrt(_variance(sizes, rates(curve), noise) + 1e-3)
        curve = least_squares(partial(misfit, deviations=deviations), curve)
    return np.asarray(curve)


def _unpacked(curve: Floats) -> tuple[Floats, Floats, Floats]:
    """The intercept, a positive slope and a bounded bend, from three free numbers."""
    return curve[0], np.exp(curve[1]), 0.9 * np.tanh(curve[2])


def _variance(sizes: Floats, rates: Floats, noise: Floats) -> Floats:
    """Of a band's positives less `rates` times its size: from sampling, and from both counts' noise."""
    return np.asarray(
        sizes * rates * (1 - rates) + noise[0] * rates**2 + noise[1] * (1 - rates) ** 2
    )
