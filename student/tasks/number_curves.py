"""How a number's mean and spread follow the student's score, from histograms of errors by band.

Everything is in standard deviations of the number, about its centre.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from protocols.arrays import Floats
from protocols.outcomes.number import ERROR_MIDDLES as MIDDLES
from student.counts import CountTable
from student.least_squares import least_squares
from student.tasks.errors import Errors
from student.tasks.tables import band_means

CURVE_DEVIATIONS = np.array([0.15, 0.25, 0.4])  # of the mean error, its log slope and its growth
TAIL_DEVIATIONS = np.array([0.2, 0.5])  # of a tail's log length, and of its growth
CAUTION = 3.0  # how much longer a tail is guessed, for each unit of a histogram's blur
SHARPNESS = 6.0  # of the floor under a tail's length
RANGE = (0.05, 0.95)
KNOTS = np.linspace(-4, 4, 17)  # of the calibration, in standard deviations of the score
LEAST_WIDTH = 0.15  # of a row's errors, relative to the usual


def fitted_lines(
    scores: Floats, table: CountTable, found: Errors, *, looseness: float = 1
) -> Floats:
    """Return (4, knots): rising scores, and the mean and the ends of the 90% range at each.

    They are smooth curves through each band's mean error and its two tails. `looseness` widens
    their priors.
    """
    counts, noise, pooled, middle = found.counts, found.noise, found.shares, scores.mean()
    sizes, centred = counts.sum(axis=1).clip(1), scores[:, 0] - middle
    spread, errors = max(float(centred.std()), 1e-3), MIDDLES - pooled @ MIDDLES
    middles = band_means(scores, table, centred)

    # Only a skewed outcome's mean parts much from its robust fit.
    prior = looseness * CURVE_DEVIATIONS * (0.3 + 0.7 * found.skew)

    def mean_error(curve: Floats, at: Floats) -> Floats:
        """It keeps the prediction rising, and lets it grow as a skewed outcome's mean does."""
        growth = curve[2] * at.clip(-2.5 * spread, 2.5 * spread)
        return np.asarray(curve[0] + np.exp(curve[1]) * at * special.exprel(growth) - at)

    def mean_misfit(curve: Floats) -> Floats:
        expected = band_means(scores, table, mean_error(curve, centred))
        variance = sizes * (pooled @ errors**2) + noise @ errors**2 + 1e-6
        misses = (counts @ MIDDLES - counts.sum(axis=1) * expected) / np.sqrt(variance)
        return np.concatenate([misses, curve / prior])

    curve = least_squares(mean_misfit, np.zeros(3))

    def tail(level: float) -> Floats:
        """Return, at the knots, the error that a share `level` of the rows stay below."""
        first = found.quantile(level) - float(pooled @ MIDDLES)
        first = math.copysign(max(abs(first), 0.01) * (1 + CAUTION * found.blur), level - 0.5)
        signs = found.below(first + pooled @ MIDDLES) - level
        deviations = np.sqrt(sizes * level * (1 - level) + noise @ signs**2)

        def error(width: Floats, at: Floats) -> Floats:
            """The tail's length is linear in the mean, as when columns multiply the number."""
            mean = mean_error(curve, at)
            length = np.logaddexp(0, SHARPNESS * (1 + width[1] * (at + mean))) / SHARPNESS
            return np.asarray(mean + first * np.exp(width[0]) * length)

        def misfit(width: Floats) -> Floats:
            misses = (counts * (found.below(error(width, middles)) - level)).sum(axis=1)
            return np.concatenate([misses / deviations, width / (looseness * TAIL_DEVIATIONS)])

        return error(least_squares(misfit, np.zeros(2)), spread * KNOTS)

    knots = middle + spread * KNOTS
    mean, lower, upper = knots + np.array([mean_error(curve, spread * KNOTS), *map(tail, RANGE)])
    return np.array([knots, np.maximum.accumulate(mean), lower, np.maximum.accumulate(upper)])


def interactions(means: Floats, widths: Floats, additive: Callable[[Floats], Floats]) -> Floats:
    """Return the part of each row's true mean that is not `additive` in the columns.

    The predicted `means` have some of it, but shrunk. If columns multiply the number, the rest
    follows from how its errors' `widths` grow with its mean. That is believed as far as the
    predictions show the same pattern.
    """
    centred = means - means.mean()
    seen = centred - additive(centred)
    growth = centred @ widths / (centred @ centred + 1e-9) / widths.mean()
    if abs(growth) < 1e-3:
        return np.asarray(seen)
    logs = np.log((1 + growth * centred).clip(LEAST_WIDTH))
    product = np.exp(additive(logs)) / growth
    implied = product - additive(product)
    share = np.clip(seen @ implied / (implied @ implied + 1e-12), 0, 1)
    return np.asarray(seen + (1 - share) * min(2 * share, 1) * implied)
