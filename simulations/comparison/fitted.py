"""A trained arm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from learners.model import Model
from protocols.arrays import Floats
from simulations.audits.influence import Influence, logistic_influence
from simulations.comparison.features import Features
from simulations.comparison.trial import EncodedRecords
from student.calibration import Calibration


class GradientFit(NamedTuple):
    """A linear model that was fitted to its patients' gradients, so that their influence is known.

    Each gradient g on the design was scaled down until ‖g @ `clipping`‖ ≤ 1, if it was clipped.
    """

    features: Features
    model: Model
    clipping: Floats | None = None

    def influence(self, tested: EncodedRecords) -> Influence:
        """Return it for a yes-or-no outcome.

        Early stopping and priors shrink each arm in their own ways. The pooled model's penalties
        stand in for them all, so that arms differ only by their weights and their clipping.
        """
        features, train = self.features, self.features.trial.train
        row = self.model.rows[1] - self.model.rows[0]
        coordinates = np.linalg.inv(features.smooth_basis())
        return logistic_influence(
            row[1:],
            row[0],
            train=features.train[:, 1:],
            train_outcome=train.outcome,
            test=features.design(tested)[:, 1:],
            test_outcome=tested.outcome,
            penalty=coordinates.T * features.pooled[1] @ coordinates,
            clip=self.clipping,
            patients=train.patients,
        )


@dataclass(frozen=True)
class Fitted:
    """For any records it gives (rows, heads) `scores`, and the `outputs` that `predict` would write.

    `epsilon` is what it spent, and `hospitals` holds each one's own model, if they have them.
    """

    scores: Callable[[EncodedRecords], Floats]
    outputs: Callable[[EncodedRecords], pd.DataFrame]
    epsilon: float = math.inf
    gradient_fit: GradientFit | None = None
    hospitals: dict[str, "Fitted"] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        scores: Callable[[EncodedRecords], Floats],
        calibration: Calibration | None = None,
        **facts: Any,
    ) -> "Fitted":
        """Return it from its scores. Without a `calibration`, they are taken as they are."""

        def outputs(part: EncodedRecords) -> pd.DataFrame:
            own = scores(part).astype(float)
            curves = calibration or Calibration.none(own.shape[1])
            return pd.DataFrame(part.task.outputs(list(own.T), curves))

        return cls(scores, outputs, **facts)

    def risk(self, part: EncodedRecords) -> Floats:
        """Return each head's probability, for an outcome with classes."""
        return part.risks(self.outputs(part))
