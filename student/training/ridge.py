"""Ridge regression that picks its own penalty, for spreading noisy votes over the pool."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from learners.model import Model
from protocols.arrays import Floats

PENALTIES = np.logspace(-4, 3, 29)  # times the mean eigenvalue


@dataclass(frozen=True)
class Ridge:
    """Features, decomposed once so that any targets fit quickly."""

    mean: Floats
    scores: Floats
    axes: Floats
    spreads: Floats

    @classmethod
    def of(cls, features: Floats) -> Self:
        mean = features.mean(axis=0, dtype=np.float64)
        centred = features - mean
        spreads, axes = np.linalg.eigh(centred.T @ centred)
        return cls(mean, centred @ axes, axes, spreads.clip(0))

    def fit(self, targets: Floats, penalty: float | None = None) -> Floats:
        """A row for each target, with the intercept first.

        The default penalty is the best by generalised cross-validation (Golub, Heath, Wahba 1979).
        """
        centred = targets - targets.mean(axis=0)
        moments, unit = self.scores.T @ centred, self.spreads.mean() + 1e-12

        def error(penalty: float) -> float:
            total = self.spreads + penalty * unit
            explained = np.square(moments).sum(axis=1) @ ((2 - self.spreads / total) / total)
            degrees_of_freedom = max(len(targets) - 1 - (self.spreads / total).sum(), 1e-3)
            return float((np.square(centred).sum() - explained) / degrees_of_freedom**2)

        penalty = penalty or min(PENALTIES, key=error)
        weights = self.axes @ (moments / (self.spreads + penalty * unit)[:, None])
        return np.column_stack([targets.mean(axis=0) - self.mean @ weights, weights.T])


def applied(rows: Floats, features: Floats) -> Floats:
    return np.asarray(features @ rows[:, 1:].T + rows[:, 0])


def nearest_linear(base: Model, features: Floats, correction: Floats) -> Model:
    """Return the linear model nearest to `base` with a (rows, outputs) `correction` to its logits."""
    added = Ridge.of(base.expansion.design(features)[:, 1:]).fit(correction)
    return Model.linear(base.architecture, base.rows + added, base.expansion)
