"""The table of rows by band and cell that best explains a few noisy sums of it.

The counts are Poisson, with means

    m = base × exp(X β),   β ~ N(0, I),

where X's columns are products of a function of the band and one of the cell. The releases are
y = W' counts + noise. Gauss-Newton steps find β's posterior mode, in the form that solves for one
weight for each sum (Rasmussen and Williams 2006, section 2.1.2). No count is negative, so every
figure that should fall as a threshold rises does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats

MAX_STEPS = 40
LONGEST_STEP = 2.0  # in the logarithm of any count
TOLERANCE = 2e-3  # the root mean square of a step, over the rows
LEAST_KEPT = 1e-3  # of a count's mean
NUDGE = 1e-4  # rows, over which any measure is linear
NUDGED_AT_ONCE = 64


class Sums(NamedTuple):
    """Noisy (sums,) `values` of the counts under (bands, cells, sums) `weights`."""

    weights: Floats
    values: Floats
    variance: Floats | float


@dataclass(frozen=True)
class ScoreTable:
    """Rows by band of one ranking and by cell of the outcome.

    Attributes:
        points: (bands, points), scores that stand for equal parts of each band.
        counts, means: (bands, cells), the rows themselves, and the smooth table behind them.
        design: (bands × cells, parameters), X.
        explained: (sums, bands × cells), whose square is what the sums take from the prior variance.
        sampling: (cells, cells), the covariance of a band's counts over their Poisson deviations.
    """

    points: Floats
    counts: Floats
    means: Floats
    design: Floats
    explained: Floats
    sampling: Floats

    def derivatives(self, measure: Callable[[Floats], Floats]) -> Floats:
        """Return (bands, cells, figures), of a measure from (…, bands, cells) to (…, figures)."""
        found = np.zeros((self.counts.size, len(middle := measure(self.counts))))
        possible = np.flatnonzero(self.means)
        for places in np.array_split(possible, 1 + len(possible) // NUDGED_AT_ONCE):
            nudged = np.tile(self.counts.ravel(), (len(places), 1))
            nudged[np.arange(len(places)), places] += NUDGE
            found[places] = (measure(nudged.reshape(-1, *self.counts.shape)) - middle) / NUDGE
        return found.reshape(*self.counts.shape, -1)

    def covariance(self, weights: Floats) -> Floats:
        """Return that of the counts' sums under (bands, cells, figures) weights.

        It has the noise, what was not released, and the sampling of the patients.
        """
        flat, means = weights.reshape(self.counts.size, -1), self.means.reshape(-1, 1)
        smooth, explained = self.design.T @ (means * flat), self.explained @ flat
        posterior = smooth.T @ smooth + flat.T @ (means * flat) - explained.T @ explained
        scaled = weights * np.sqrt(self.counts)[..., None]
        return np.asarray(
            posterior + np.tensordot(scaled, self.sampling @ scaled, ([0, 1], [0, 1]))
        )

    def variance(self, weights: Floats) -> float:
        """Return that of one sum."""
        return float(self.covariance(weights.reshape(*self.counts.shape, 1))[0, 0])


def fitted_table(
    sums: Sequence[Sums],
    points: Floats,
    base: Floats,
    terms: Sequence[tuple[Floats, Floats]],
    sampling: Floats,
) -> ScoreTable:
    """Return the table. Each of `terms` has some functions of the band, and some of the cell."""
    design, shape = np.hstack([np.kron(*pair) for pair in terms]), base.shape
    weights = np.dstack([each.weights for each in sums]).reshape(base.size, -1)
    values = np.concatenate([each.values for each in sums])
    noise = np.concatenate([np.broadcast_to(each.variance, len(each.values)) for each in sums])
    beta = last = np.zeros(design.shape[1])
    possible, damping = base.ravel() > 0, 1.0
    for _ in range(MAX_STEPS):
        means = base.ravel() * np.exp(design @ beta)
        weighted, misses = weights.T * means, values - means @ weights
        jacobian, given_beta = weighted @ design, weighted @ weights + np.diag(noise)
        covariance = jacobian @ jacobian.T + given_beta
        step = jacobian.T @ np.linalg.solve(covariance, misses + jacobian @ beta) - beta
        change = design @ step
        if np.average(change**2, weights=means) < TOLERANCE**2:
            break
        # Steps that turn back are shortened, which ends the swings that negative sums can cause.
        damping = damping / 2 if step @ last < 0 else min(1.5 * damping, 1)
        last = step * min(LONGEST_STEP / np.abs(change[possible]).max(), damping)
        beta = beta + last
    counts = means * (1 + weights @ np.linalg.solve(given_beta, misses)).clip(LEAST_KEPT)
    explained = np.linalg.solve(
        np.linalg.cholesky(covariance), jacobian @ design.T * means + weighted
    )
    return ScoreTable(
        points, counts.reshape(shape), means.reshape(shape), design, explained, sampling
    )
