"""Histograms of what a student leaves unexplained of a number, and their reading under noise.

Errors are in standard deviations of the number.
"""

import math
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

CLEAR, FAINT = 3.5, 1.0  # a count's size, in deviations of its noise
RUN = 5
IMBALANCE = 0.05  # how far from 0 the mean of Huber's residuals may be, once a student is fitted
# The prior of a sinh-arcsinh curve (Jones and Pewsey 2009): its place, log width, skew and log tails.
USUAL_SHAPE, SHAPE_DEVIATIONS = np.array([0, -0.3, 0, 0]), np.array([0.3, 1, 0.3, 0.25])
MISFIT = 0.2  # how far a bin may be from the curve, as a share of its count
HIDDEN = 20.0  # the share of an effect that a long tail may hide, for each unit of blur
THIN = 0.005  # of the rows, in each tail of the curve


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
    """

    counts: Floats
    noise: Floats
    shares: Floats
    shape: Floats
    blur: float

    @classmethod
    def read(cls, table: CountTable) -> Self:
        counts, noise = table.counts[0], table.variance[0]
        pooled, variance = counts.sum(axis=0), len(counts) * noise
        rows = max(pooled.sum(), math.sqrt(variance.sum()))
        deviations = np.sqrt(variance + np.abs(pooled) + (MISFIT * pooled) ** 2)

        def expected(free: Floats) -> Floats:
            return np.asarray(rows * np.exp(free[-1]) * np.diff(_curve(free[:-1], EDGES)))

        def misfit(free: Floats) -> Floats:
            prior = (free[:-1] - USUAL_SHAPE) / SHAPE_DEVIATIONS
            counted = expected(free)
            balance = counted @ MIDDLES.clip(-HUBER, HUBER) / counted.sum() / IMBALANCE
            misses = (pooled - counted) / deviations
            return np.concatenate([misses, prior, [balance, free[-1] / 0.5]])

        starts = (np.array([0, width, 0, 0, 0]) for width in (-0.3, -2))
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


def _curve(shape: Floats, errors: Floats) -> Floats:
    """Return the sinh-arcsinh distribution function."""
    bent = np.arcsinh((errors - shape[0]) / np.exp(shape[1])) / np.exp(shape[3]) - shape[2]
    return np.asarray(special.ndtr(np.sinh(bent.clip(-20, 20))))
