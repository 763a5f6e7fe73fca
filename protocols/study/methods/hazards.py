"""A time to an event's own releases: mean features over time, and the student's residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from protocols.arrays import Floats
from protocols.limits import MAX_FEATURES
from protocols.outcomes import Targets
from protocols.outcomes.life_table import hazard_ratios
from protocols.outcomes.status import CENSORED
from protocols.outcomes.survival import Survival
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.study.request import Asked, Request
from protocols.study.settings import Settings
from protocols.study.steps import SampledStep, Step

KNOTS, CURVE_POINTS, PERIODS = 4, 64, 4


class MeansOverTime(SampledStep):
    """For each period, the sums of a constant and of each feature, over the rows at risk in it."""

    kind: Literal["means over time"] = "means over time"
    features: PositiveInt = Field(le=2 * MAX_FEATURES)

    @property
    def shape(self) -> tuple[int, ...]:
        return PERIODS, self.features + 1

    @property
    def description(self) -> str:
        return self._described(
            f"the sums of {self.features:,} features in {PERIODS} periods of follow-up"
        )

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        return (
            [] if outcome.task == Survival.name else ["The plan's periods need a time to an event."]
        )


class HazardResiduals(SampledStep):
    """Observed less expected events: by level of risk, and late less early along some columns.

    By risk, a row adds how far its follow-up moved its risk by the last horizon: to 1 with the event,
    to 0 with a competing one, and else to what is left. Under a right model that has a mean of 0.
    """

    kind: Literal["hazard residuals"] = "hazard residuals"
    heads: PositiveInt = Field(le=2)
    columns: NonNegativeInt = Field(le=100)

    @property
    def shape(self) -> tuple[int, ...]:
        return (KNOTS + 1 + self.columns,)

    @property
    def description(self) -> str:
        return self._described(
            f"observed less expected events, by risk and over time along {self.columns} columns"
        )

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        fits = outcome.task == Survival.name and self.heads == len(outcome.heads)
        return [] if fits else ["The plan's residuals do not fit the outcome."]


@dataclass(frozen=True)
class HazardRequest(Asked):
    """The calibrated student, and the sums that are wanted of it.

    Attributes:
        scores, logits: (heads, points), on each head's curve from the one to the other.
        hazards: (heads, bands), cumulative over each band, at a logit of 0.
        knots: Of the event's logit. A row is shared between the two around it.
        ends, signs: Of the early and the late period.
        queries: (1 + features, columns), which give each column's value.
        weights: Of the sums by risk, and of those over time.
    """

    scores: Floats
    logits: Floats
    hazards: Floats
    knots: Floats
    ends: Floats
    signs: Floats
    queries: Floats
    weights: Floats

    @classmethod
    def read(cls, request: Request, step: HazardResiduals, *, bands: int, features: int) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        shapes = {
            "scores": (step.heads, CURVE_POINTS),
            "logits": (step.heads, CURVE_POINTS),
            "hazards": (step.heads, bands),
            "knots": (KNOTS,),
            "queries": (1 + features, step.columns),
        } | dict.fromkeys(("ends", "signs", "weights"), (2,))
        return cls(
            **{name: request.floats(name, *shape).astype(float) for name, shape in shapes.items()}
        )

    def entries(self, kind: Survival, targets: Targets, scores: Floats, values: Floats) -> Floats:
        """Return what each row adds, from its (rows, heads) `scores` and (rows, columns) `values`."""
        logits = np.column_stack(list(map(np.interp, scores.T, self.scores, self.logits)))
        rows = kind.until(targets, kind.horizons[-1])
        start, end = (
            kind.risk_from(logits, self.hazards, each) for each in (rows.entry, rows.time)
        )
        surprise = np.where(rows.status == CENSORED, end, rows.event) - start
        early, whole = (
            kind.martingale(logits, kind.until(targets, time), self.hazards)[:, :1]
            for time in self.ends
        )
        trend = self.signs[0] * early + self.signs[1] * (whole - early)
        by_risk = surprise[:, None] * self.risk_weights(logits, start)
        return np.hstack([by_risk, trend * self.trend_weights(kind, logits, values)])

    def risk_weights(self, logits: Floats, risks: Floats) -> Floats:
        """Return (rows, knots): what the change in a row's risk is multiplied by."""
        shares = np.column_stack([np.interp(logits[:, 0], self.knots, at) for at in np.eye(KNOTS)])
        return np.asarray(self.weights[0] * shares / np.maximum(risks, 1 - risks)[:, None])

    def trend_weights(self, kind: Survival, logits: Floats, values: Floats) -> Floats:
        """Return (rows, 1 + columns): the same for its trend, by its risk and then each column.

        Dividing by the largest residual that the row could have keeps the mean at 0. A clip would not.
        """
        risk = np.interp(logits[:, 0], self.knots, np.linspace(-1, 1, KNOTS))
        hazard = np.interp(self.ends[1], kind.edges, [0, *self.hazards[0].cumsum()])
        largest = (hazard * hazard_ratios(logits[:, :1])).clip(1)
        return np.asarray(self.weights[1] * np.column_stack([risk, values.clip(-1, 1)]) / largest)
