"""Noisy histograms of a number's errors by band of the score, and the mean and range that they show.

Everything is in standard deviations of the number, about its centre.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # which loads `ndimage` only for a study that uses it
from scipy import special

from protocols.arrays import Bools, Floats
from protocols.outcomes.number import ERROR_EDGES as EDGES
from protocols.outcomes.number import ERROR_MIDDLES as MIDDLES
from protocols.outcomes.number import HUBER
from student.counts import CountTable
from student.least_squares import least_squares
from student.tasks.tables import band_means

CLEAR, FAINT = 3.5, 1.0  # a count's size, in deviations of its noise
RUN = 5
IMBALANCE = 0.05  # how far from 0 the mean of Huber's residuals may be, once a student is fitted
# The prior of a sinh-arcsinh curve (Jones and Pewsey 2009): its place, log width, skew and log tails.
USUAL_SHAPE, SHAPE_DEVIATIONS = np.array([0, -0.3, 0, 0]), np.array([0.3, 1, 0.3, 0.25])
MISFIT = 0.2  # how far a bin may be from the curve, as a share of its count
HIDDEN = 20.0  # the share of an effect that a long tail may hide, for each unit of blur
THIN = 0.005  # of the rows, in each tail of the curve
CURVE_DEVIATIONS = np.array([0.15, 0.25, 0.4])  # of the mean error, its log slope and its growth
TAIL_DEVIATIONS = np.array([0.2, 0.5])  # of a tail's log length, and of its growth
CAUTION = 3.0  # how much longer a tail is guessed, for each unit of a histogram's blur
SHARPNESS = 6.0  # of the floor under a tail's length
RANGE = (0.05, 0.95)
KNOTS = np.linspace(-4, 4, 17)  # of the calibration, in standard deviations of the score
LEAST_WIDTH = 0.15  # of a row's errors, relative to the usual


def occupied(counts: Floats, noise: Floats) -> Bools:
    """Return the cells that stand clear of their noise, and the fainter ones that adjoin them.

    Failing any, it is the clearest run of cells. Where all is noise, any cell may be occupied.
    """
    sizes = counts / np.sqrt(noise)
    if not (clear := sizes >= CLEAR).any():
        runs = np.convolve(sizes, np.ones(RUN), "same") / math.sqrt(RUN)
        clear = (np.abs(np.arange(len(runs)) - runs.argmax()) <= RUN // 2) | (
            runs.max() < CLEAR - 1
        )
    return np.asarray(scipy.ndimage.binary_propagation(clear, mask=clear | (sizes > FAINT)))


@dataclass(frozen=True)
class Errors:
    """A released histogram of errors, with a smooth curve that fills in for what noise hides.

    Attributes:
        counts: (bands, cells). The curve stands in for bins too faint to read.
        noise: (cells,), the variance on each of `counts`.
        shares: (cells,), of all the bands together, moved towards the curve as noise calls for.
        shape: The curve's parameters.
        blur: The noise on a bin, as a share of all the rows.
        offset: The usual error, where the counts are of other patients than the student fits.
    """

    counts: Floats
    noise: Floats
    shares: Floats
    shape: Floats
    blur: float
    offset: float

    @classmethod
    def read(cls, table: CountTable) -> Self:
        counts, noise = table.counts[0], table.variance[0]
        pooled, variance = counts.sum(axis=0), len(counts) * noise
        rows = max(pooled.sum(), math.sqrt(variance.sum()))
        deviations = np.sqrt(variance + np.abs(pooled) + (MISFIT * pooled) ** 2)

        offset = _clear_offset(pooled, variance)
        usual = USUAL_SHAPE + np.array([offset, 0, 0, 0])

        def expected(free: Floats) -> Floats:
            return np.asarray(rows * np.exp(free[-1]) * np.diff(_curve(free[:-1], EDGES)))

        def misfit(free: Floats) -> Floats:
            prior = (free[:-1] - usual) / SHAPE_DEVIATIONS
            counted = expected(free)
            balance = (counted @ MIDDLES.clip(-HUBER, HUBER) / counted.sum() - offset) / IMBALANCE
            misses = (pooled - counted) / deviations
            return np.concatenate([misses, prior, [balance, free[-1] / 0.5]])

        starts = (np.array([offset, width, 0, 0, 0]) for width in (-0.3, -2))
        fits = (least_squares(misfit, each, limit=6) for each in starts)
        free = min(fits, key=lambda fit: np.square(misfit(fit)).sum())
        smooth, through = expected(free), _curve(free[:-1], EDGES)
        seen = scipy.ndimage.binary_fill_holes(
            occupied(pooled, variance) & (pooled.max() > CLEAR * np.sqrt(variance))
        )
        kept = seen | ((through[1:] > THIN) & (through[:-1] < 1 - THIN))
        prior_variance = np.maximum(MISFIT * smooth, seen * pooled.clip(0) / 2) ** 2
        shares = (smooth + prior_variance / (prior_variance + variance) * (pooled - smooth)).clip(
            1e-9
        )
        filled = np.outer(counts @ kept, shares / (shares @ kept))
        return cls(
            np.where(kept, counts, filled),
            noise * kept,
            shares / shares.sum(),
            free[:-1],
            math.sqrt(variance.mean()) / rows,
            offset,
        )

    @property
    def skew(self) -> float:
        """From 0 for symmetric errors to 1 for those as skewed as an exponential's, or more."""
        errors = MIDDLES - self.shares @ MIDDLES
        return min(float(abs(self.shares @ errors**3) / (self.shares @ errors**2) ** 1.5) / 2, 1)

    @property
    def hidden(self) -> float:
        """The relative error of a difference in means, from a tail that the noise may hide."""
        return min(HIDDEN * self.blur, 0.5) * self.skew

    def below(self, errors: Floats) -> Floats:
        """Return (…, cells): the share of each bin that lies below each of some errors."""
        errors = np.asarray(errors)[..., None].clip(EDGES[:-1], EDGES[1:])
        ends, at = (_curve(self.shape, each) + 1e-4 * each for each in (EDGES, errors))
        return np.asarray((at - ends[:-1]) / np.diff(ends))

    def quantile(self, level: float) -> float:
        return float(np.interp(level, np.r_[0, self.shares.cumsum()], EDGES))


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
        return np.concatenate([misses, (curve - np.array([found.offset, 0, 0])) / prior])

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


def _clear_offset(counts: Floats, noise: Floats) -> float:
    """Return the mean of Huber's residuals, as far as it stands clear of a fitted student's."""
    counts, noise = (each * occupied(counts, noise) for each in (counts, noise))
    residuals, rows = MIDDLES.clip(-HUBER, HUBER), max(counts.sum(), 1)
    mean = counts @ residuals / rows
    variance = noise @ (residuals - mean) ** 2 / rows**2 + IMBALANCE**2
    return float(mean * max(0, 1 - CLEAR * variance / (mean**2 + 1e-12)))


def _curve(shape: Floats, errors: Floats) -> Floats:
    """Return the sinh-arcsinh distribution function."""
    bent = np.arcsinh((errors - shape[0]) / np.exp(shape[1])) / np.exp(shape[3]) - shape[2]
    return np.asarray(special.ndtr(np.sinh(bent.clip(-20, 20))))
