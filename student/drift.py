"""How the features of those at risk drift over time, where rows come at risk after the start.

Votes are residuals against the cohort's hazard. If a drug is begun during follow-up, that hazard
falls as more take it, and hides part of the drug's effect. Breslow's baseline divides it by the mean
hazard ratio of those at risk. By the trapezoid rule, the log of that mean is the logit at a point
midway between the mean features of those at risk and of those with an event.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy  # which loads `interpolate` only for a study that uses it
from scipy import linalg, special

from protocols.arrays import Bools, Floats
from protocols.outcomes.survival import Survival

RIDGE = 1e-3  # as a share of a feature's variance of 1
USUAL_DRIFT = 0.5  # the prior deviation of a feature's mean in one period
FALSE_ALARM = 0.01  # the chance that a steady feature is taken to drift
CLIPPING_ERROR = 0.07  # in a period's log hazard, since early events' votes are clipped more
MOST_EXPLAINED = 0.75  # by time, of the variance in any direction


@dataclass(frozen=True)
class Drift:
    """The features' means in each of a few periods.

    Attributes:
        means: (periods, features), less those over all periods.
        variances: (periods,), of the noise in each of those.
        shares: (periods,), of the events.
        clear: (features,), which of them drift by more than the noise.
    """

    means: Floats
    variances: Floats
    shares: Floats
    clear: Bools

    @classmethod
    def of(cls, sums: Floats, sizes: Floats, variance: float) -> Self:
        """Return it from (periods, features) `sums` with this noise, and the periods' `sizes`."""
        variances = variance / sizes[:, None] ** 2
        means = sums / sizes[:, None] - sums.sum(axis=0) / sizes.sum()
        clear = (means**2 / variances).sum(axis=0) > special.chdtri(len(sizes) - 1, FALSE_ALARM)
        shrinkage = 1 / (1 + variances / USUAL_DRIFT**2)
        return cls(shrinkage * means, (shrinkage * variances)[:, 0], sizes / sizes.sum(), clear)

    def tilts(self, features: Floats) -> Floats:
        """Return (periods, rows): the weights that give a function of these rows its drift."""
        return _regressed(features, self.means)

    def by_band(self, events: Floats, levels: Floats) -> Floats:
        """Return (periods, ...) `levels` at each of the bands of time, which have these `events`."""
        line = scipy.interpolate.make_interp_spline(_middles(self.shares), levels, k=1)
        return np.asarray(line(_middles(events)))

    def baseline(self, kind: Survival, cohort: Floats, levels: Floats) -> Floats:
        """Return Breslow's, from the `cohort`'s baseline and the logits' (periods, heads) drift."""
        table = kind.life_table(cohort)
        ratios = np.exp(self.by_band(cohort[0, : kind.bands], levels)).T
        return kind.baseline_of(replace(table, hazards=table.hazards / ratios))

    def absorbed(self, features: Floats, values: Floats) -> Floats:
        """Return the part of some (rows, k) functions of the features that the baseline follows.

        It tells nothing of their effects, as in a partial likelihood.
        """
        tilts = _regressed(features, self.means * self.clear * np.sqrt(self.shares)[:, None])
        axes, lengths, _ = np.linalg.svd(tilts.T, full_matrices=False)
        explained = (len(features) * lengths**2).clip(max=MOST_EXPLAINED)
        return np.asarray(axes * explained @ (axes.T @ values))

    def errors(self, features: Floats, logits: Floats) -> Floats:
        """Return (periods, rows): the changes in the logits that mimic each period's baseline error.

        Its count of events is about as noisy as a feature's mean.
        """
        deviations = np.sqrt(self.variances * (1 + logits.var()) + CLIPPING_ERROR**2)
        sums = self.means * self.clear * (self.shares * deviations)[:, None]
        return len(features) * _regressed(features, sums)


def _regressed(features: Floats, means: Floats) -> Floats:
    """Return the least weights on the rows that sum to 0, and whose sums of features are `means`."""
    x = features - features.mean(axis=0, dtype=float)
    gram = x.T @ x + RIDGE * len(x) * np.eye(x.shape[1])
    return np.asarray(x @ linalg.solve(gram, means.T, assume_a="pos")).T


def _middles(weights: Floats) -> Floats:
    """Return the share of the weights that lies before the middle of each."""
    return np.asarray((weights.cumsum() - weights / 2) / weights.sum())
