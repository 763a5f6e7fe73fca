"""The linear student of a table that has too many features for the filter's dense algebra.

Each query is one feature. The pool's leading principal axes U take up what the features share, so
that the scores Uᵀx and the remainders x − U Uᵀx are nearly uncorrelated. Each of those has a weight,
under a prior that learns how sparse they are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from learners.linear.fixed_point import snapped_weights
from protocols.arrays import Floats
from protocols.study.methods.graded import GradedRequest, GradedVotes, Queries
from student.graded.aiming import Rehearsal
from student.graded.pool_fit import PoolFit
from student.graded.repair import LEAST_VARIANCE, TINY
from student.graded.sparse_posterior import REACH, SparsePosterior, aimed_shares

CONSTANT_QUERY = 0.15  # beside the features' products, whose norm is about 1
LEAST_LEFT = 0.1  # of the variance, that is taken to lie off the strong axes
USUAL_CLIP = 0.5  # of residuals times such products, which the aiming assumes


@dataclass(frozen=True)
class Uncorrelated:
    """A diagonal covariance."""

    variances: Floats
    reach: Floats

    def __matmul__(self, weights: Floats) -> Floats:
        return self.variances * weights


class WideFit(PoolFit):
    """Each head's weights are on the axes' scores, and then on the features' remainders."""

    heads: list[SparsePosterior]

    def _start(self) -> None:
        self._mean = self._pool.mean(axis=0, dtype=float)
        centred = self._pool - self._mean.astype(np.float32)
        self._design = np.column_stack([np.ones(len(centred), np.float32), centred])
        variances = centred.var(axis=0, dtype=float)
        usual = max(variances.mean(), LEAST_VARIANCE)
        self._axes, spreads = leading_axes(centred, self._tuning.wide_axes)
        self._variances = variances + self._tuning.least_inflation * usual
        # A remainder keeps the whole variance of its feature, since the axes have their errors.
        own = np.r_[spreads, self._variances]
        self._covariance = Uncorrelated(own, REACH / np.sqrt(own.clip(usual / 4)))
        kinds = [kind for column in self._encoding.columns for kind in column.kinds]
        kinds = ["axis"] * len(spreads) + kinds + ["other"] * (len(variances) - len(kinds))
        groups = pd.factorize(pd.Series(kinds))[0]
        explained = np.bincount(groups, own) / own.sum()
        self._intercepts = np.array(self._kind.first_logits(self._baseline), float)
        self.heads = [SparsePosterior(self._covariance, groups, explained) for _ in self._baseline]

    @property
    def weights(self) -> Floats:
        slopes = self._slopes
        return np.column_stack([self._intercepts - slopes @ self._mean, slopes])

    @property
    def logits(self) -> Floats:
        weights = np.column_stack([self._intercepts, self._slopes]).astype(np.float32)
        return np.asarray(self._design @ weights.T, float)

    def request(self, step: GradedVotes, variances: Sequence[float]) -> GradedRequest:
        curvatures, residuals = self._rehearsed_outcomes()
        rows, remainders = step.sample * self._rows, slice(self._axes.shape[1], None)
        information = rows * curvatures.mean()
        aimed = aimed_shares(
            self.heads,
            remainders,
            information=(information / USUAL_CLIP) ** 2 * sum(1 / each for each in variances),
            sampling=1 / information,
        )
        even = self._tuning.wide_even_share
        shares = (1 - even) * aimed + even * self._variances / self._variances.sum()
        scales = np.r_[CONSTANT_QUERY, np.sqrt(shares / self._variances)]
        noise = len(scales) * len(self.heads) * variances[0] / rows
        scales /= self._rehearsal(residuals, scales, self._clip_stride).clip(noise, self._tuning)
        matrix = np.stack([scales * np.r_[1, -self._mean], np.r_[0, scales[1:]]])
        queries = Queries(snapped_weights(matrix).astype(np.float32), diagonal=True)
        return GradedRequest(self.weights, {}, self._baseline, queries)

    def learn(
        self, asked: GradedRequest, sums: Floats, variance: float, coverage: float, sample: float
    ) -> None:
        scales = np.r_[asked.queries.matrix[0, 0], asked.queries.matrix[1, 1:]].astype(float)
        curvatures, residuals = self._rehearsed_outcomes()
        rehearsal, rows = self._rehearsal(residuals, scales), coverage * self._rows
        sums = sums - rows * self._tuning.bias_removed * rehearsal.bias
        gains = rows * rehearsal.gain * np.outer(curvatures.mean(axis=0), scales)
        before = self.logits
        for head, own, gain, curvature in zip(self.heads, sums, gains, curvatures.T, strict=True):
            gradient, noise = own[1:] / gain[1:], variance / gain[1:] ** 2
            along, sampling = gradient @ self._axes, 1 / (self._rows * curvature.mean())
            unasked = (1 / sample - 1) * sampling * self._covariance.variances
            head.learn(
                np.r_[along, gradient - self._axes @ along],
                np.r_[noise @ np.square(self._axes), noise] + unasked,
                sampling,
            )
        # The intercept's step is shrunk by its noise, and allows for what the others' have done.
        moves = sums[:, 0] * gains[:, 0] / (gains[:, 0] ** 2 + variance)
        moves -= np.average(self.logits - before, axis=0, weights=curvatures)
        self._intercepts += moves.clip(-1, 1)
        self._rounds += 1

    @property
    def _slopes(self) -> Floats:
        """(heads, features)."""
        weights = np.array([head.weights for head in self.heads])
        on_scores, on_remainders = np.split(weights, [self._axes.shape[1]], axis=1)
        return np.asarray(on_remainders + (on_scores - on_remainders @ self._axes) @ self._axes.T)

    def _rehearsal(self, residuals: Floats, scales: Floats, every: int = 1) -> Rehearsal:
        rows, patients = self._one_in(every)
        products = self._design[rows] * scales.astype(np.float32)
        return Rehearsal(residuals[:, rows], products, patients)


def leading_axes(centred: Floats, most: int) -> tuple[Floats, Floats]:
    """Return the (features, axes) that stand clear of chance, and new records' variance along each.

    With γ features a row, and in units of the mean variance that the strong axes leave, chance
    gives no axis more than (1 + √γ)². A spike s shows as (1 + s) (1 + γ / s), along an axis on
    which new records have the variance 1 + (s² − γ) / (s + γ). This is the spiked covariance model.
    """
    from sklearn.utils.extmath import randomized_svd  # It is slow to import.

    _, values, axes = randomized_svd(centred, most, n_iter=3, random_state=0)
    variances, gamma = values.astype(float) ** 2 / len(centred), centred.shape[1] / len(centred)
    edge, usual = (1 + math.sqrt(gamma)) ** 2, float(centred.var(axis=0).mean()) + TINY
    taken = variances[variances > edge * usual].sum() / centred.shape[1]
    unit = max(usual - taken, LEAST_LEFT * usual)
    seen = variances / unit
    clear = seen > edge
    half = (seen[clear] - 1 - gamma) / 2
    spikes = half + np.sqrt((half**2 - gamma).clip(0))
    return axes[clear].T.astype(float), unit * (1 + (spikes**2 - gamma) / (spikes + gamma))
