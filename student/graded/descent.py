"""The linear student of several classes of images: momentum descent on the votes.

Image features are nearly white and of one length, so the votes need no aiming. Between rounds the
student also learns from the pool, as its own guesses spread over similar images. The noisier the
votes, and the more the pool is like the hospitals' images, the more it leans on that.
"""

import math

import numpy as np
from scipy import special

from learners.linear.fixed_point import snapped_weights
from learners.neighbours import NeighbourGraph
from protocols.arrays import Floats
from protocols.study.methods.graded import GradedRequest, Queries
from student.tuning import Tuning

CONSTANT = 0.1  # the constant's length beside a row of features of length 1
LATER_CURVATURE = 0.1  # A softmax's largest curvature falls from 1 / classes to about this.


class Descent:
    """`learn` relies only on the releases, so a journal of them can be replayed.

    Args:
        pool: (rows, features), as the hospitals encode theirs.
        centre: The hospitals' mean features, as far as they are known.
        baseline: (classes, 2), the released share of rows outside and inside each class.
        first_logits: The logits of a student that knows only those.
        rows: About how many rows the hospitals learn from.
        rounds: How many are planned.
    """

    def __init__(
        self,
        pool: Floats,
        centre: Floats,
        tuning: Tuning,
        *,
        baseline: Floats,
        first_logits: Floats,
        rows: float,
        rounds: int,
    ) -> None:
        self._baseline, self._rows, self._rounds, self._tuning = baseline, rows, rounds, tuning
        scale = 1 / math.sqrt(np.square(pool - centre).sum(axis=1).mean() + 1e-6)
        # The two rows of a diagonal map from a constant and the features to the student's axes.
        self._axes = np.stack(
            [np.r_[CONSTANT, -scale * centre], np.r_[0, np.full(len(centre), scale)]]
        )
        design = np.column_stack([np.ones(len(pool)), pool]) * self._axes[1] + self._axes[0]
        self._design, self._graph = design.astype(np.float32), NeighbourGraph(pool)
        spread = np.linalg.eigvalsh(np.atleast_2d(np.cov(self._design[:, 1:], rowvar=False)))[-1]
        largest = max(spread, CONSTANT**2)
        curvature = float(largest) * max(1 / len(baseline) / LATER_CURVATURE, 1)
        self._longest_step = tuning.descent_step / curvature
        # A pool whose mean is not the hospitals' has other classes, or other shares of them.
        shift = np.square(self._design[:, 1:].mean(axis=0)).sum()
        self._trust = 1 / (1 + float(shift / tuning.tolerated_shift) ** 2)
        self._weights = np.outer(first_logits, np.eye(1, design.shape[1]) / CONSTANT)
        self._velocity = np.zeros_like(self._weights)

    @property
    def weights(self) -> Floats:
        """(classes, 1 + features), with the intercept first."""
        lifted = self._weights * self._axes[1]
        lifted[:, 0] = self._weights @ self._axes[0]
        return np.asarray(lifted)

    @property
    def logits(self) -> Floats:
        """(rows, classes), on the pool."""
        return np.asarray(self._design @ self._weights.T)

    def request(self) -> GradedRequest:
        queries = snapped_weights(self._axes / self._tuning.residual_clip).astype(np.float32)
        return GradedRequest(self.weights, {}, self._baseline, Queries(queries, diagonal=True))

    def learn(self, sums: Floats, variance: float, coverage: float) -> None:
        """Take a step along (classes, 1 + features) noisy `sums`, from that `coverage` of the rows."""
        rows, tuning = self._rows * coverage, self._tuning
        votes, noise = sums / rows, math.sqrt(variance) / rows
        quiet_step = tuning.logit_noise * (1 - tuning.momentum) / (noise * math.sqrt(self._rounds))
        first = not self._velocity.any()
        self._velocity = tuning.momentum * self._velocity + votes
        self._weights = self._weights + min(self._longest_step, quiet_step) * self._velocity
        if not first:
            weight = min(len(sums) * noise**2 / tuning.even_variance, tuning.most_pool_weight)
            step = self._trust * weight * self._longest_step
            self._weights = self._self_trained(self._weights, step)

    def _self_trained(self, weights: Floats, step: float) -> Floats:
        """Step towards the pool's smoothed and sharpened guesses, kept to the released shares."""

        def probabilities() -> Floats:
            return np.asarray(special.softmax(self._design @ weights.T.astype(np.float32), axis=1))

        targets = _summing_to_one(self._graph.smoothed(probabilities(), *self._tuning.walk) ** 2)
        targets = _summing_to_one(targets * self._baseline[:, 1] / (targets.mean(axis=0) + 1e-9))
        for _ in range(self._tuning.self_training_steps):
            errors = (targets - probabilities()).astype(np.float32)
            weights = weights + step * (errors.T @ self._design) / len(errors)
        return weights


def _summing_to_one(rows: Floats) -> Floats:
    return np.asarray(rows / rows.sum(axis=1, keepdims=True))
