"""The steps that estimate one column's effect, and what their requests hold.

A row's *terms* are a constant, its features, the student's logit with the exposure held fixed, and
whether it is exposed. A *function* is a weight for each term, and an offset for each hospital.
In every step a patient has a weight of 1, shared equally among their rows. Rows of start and stop
times are pieces of one outcome, so their counts and residuals add up instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from protocols.arrays import Floats
from protocols.outcomes import outcome_kind
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category
from protocols.records.outcome import Outcome
from protocols.records.read.headers import matching
from protocols.study.cohort_counts import CELLS, MAX_DESCRIBED
from protocols.study.methods.graded import MAX_ADDED_FEATURES
from protocols.study.request import Asked, Content, Refusal, RefusedError, Request
from protocols.study.settings import Settings
from protocols.study.steps import ClippedStep, Step

MAX_ADJUSTED = 1_000  # features
LOGITS = np.linspace(-12, 12, 385)
"""Where a request tabulates the weight of a row."""
LOGIT_BINS = 14
SCORE, SQUARE, SLOPE = range(3)


class ExposureStep(ClippedStep):
    """It reads the rows whose category in the encoding's `column` is one of the two `arms`.

    The arms are places among that column's categories: the unexposed, and then the exposed.
    """

    numpy_only: ClassVar[bool] = True
    column: NonNegativeInt
    arms: tuple[NonNegativeInt, NonNegativeInt]
    norm: Literal[2] = 2

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        column = encoding.columns[self.column] if self.column < len(encoding.columns) else None
        fits = isinstance(column, Category) and max(self.arms) < len(column.categories)
        named = column and matching([column.name], filter(None, [settings.method.exposure]))
        if fits and named and outcome_kind(outcome).single and not encoding.images:
            return []
        return ["The plan's exposure does not fit `exposure`, the encoding or the outcome."]


class ArmOutcomes(ExposureStep):
    """The outcome's counts in each arm, head after head, over the largest norm that they have."""

    kind: Literal["outcomes by arm"] = "outcomes by arm"
    cells: PositiveInt = Field(le=200)

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.cells

    @property
    def description(self) -> str:
        return self._described("outcome counts in each arm of the exposure")


class ArmCohort(ExposureStep):
    """`CohortCounts` in each arm."""

    kind: Literal["cohort by arm"] = "cohort by arm"
    columns: PositiveInt = Field(le=MAX_DESCRIBED)

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.columns, CELLS

    @property
    def description(self) -> str:
        return self._described(
            f"counts of patients in each arm, by the values of {self.columns} columns"
        )


class ArmLogits(ExposureStep):
    """Counts in each arm, in equal bins of one query's values from −1 to 1."""

    kind: Literal["logits by arm"] = "logits by arm"
    queries: ClassVar[int] = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, LOGIT_BINS

    @property
    def description(self) -> str:
        return self._described("counts of patients in each arm, by their predicted outcome")


class ExposureInformation(ExposureStep):
    """The sum of w · u ⊗ z. Here z holds a row's queries, u = z / max(1, |z|), and w is its weight."""

    kind: Literal["exposure information"] = "exposure information"
    what: Literal["covariance", "newton"]
    queries: PositiveInt = Field(le=MAX_ADJUSTED + 2)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.queries, self.queries

    @property
    def description(self) -> str:
        return self._described(f"sums of products of {self.queries:,} combinations of features")


class ExposureGradients(ExposureStep):
    """The sum of (r, w · e) ⊗ u, where r and e are the residuals of the outcome and the exposure."""

    kind: Literal["exposure gradients"] = "exposure gradients"
    what: Literal["levels", "gradients", "newton"]
    queries: PositiveInt = Field(le=MAX_ADJUSTED + 2)

    @property
    def title(self) -> str:
        return "exposure levels by hospital" if self.stands_alone else self.kind

    @property
    def stands_alone(self) -> bool:
        return self.what == "levels"

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.queries

    @property
    def description(self) -> str:
        if self.stands_alone:
            return self._described(
                "this hospital's own sums of residuals. The coordinator learns its levels of the "
                "outcome and of the exposure, and the other hospitals are sent them"
            )
        return self._described(
            f"the gradients of the outcome's and the exposure's fits on {self.queries:,} queries"
        )

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        found = super().problems(settings, outcome, encoding, earlier)
        if self.stands_alone and self.queries != 1:
            found.append("The plan asks each hospital for more than its levels of the exposure.")
        return found


class ExposureScore(ExposureStep):
    """The sums of each patient's `SCORE` e · r, of its `SQUARE`, and of its `SLOPE` in the effect."""

    kind: Literal["exposure score"] = "exposure score"
    queries: ClassVar[int] = 0
    by_hospital: bool = False

    @property
    def title(self) -> str:
        return f"{self.kind} by hospital" if self.by_hospital else self.kind

    @property
    def stands_alone(self) -> bool:
        return self.by_hospital

    @property
    def shape(self) -> tuple[int, ...]:
        return (SLOPE + 1,)

    @property
    def description(self) -> str:
        own = ". The coordinator learns the effect at this hospital" if self.by_hospital else ""
        return self._described(f"the score of the exposure's effect{own}")


@dataclass(frozen=True)
class ExposureRequest(Asked):
    """The two fits so far, and the queries.

    Attributes:
        student: The linear student's weights, with the intercept first.
        expansion: The arrays of the features that it has added, if any.
        fixed: The values at which the exposure's own features are held.
        baseline: (1, cells), which the outcome's residuals are taken against.
        weights: (terms, 2 + queries). The functions are the logit, e and then the queries.
        offsets: (hospitals, 2 + queries).
        curvature: A row's weight w, at each of `LOGITS`.
        drift: (cells,). If rows have entries, it starts with the mean of e in each band of time.
        limits: The largest r and, in a score, the largest e. Each is divided by its limit.
        scales: What multiplies r and w · e in a gradient, or the three entries of a score.
    """

    student: Floats
    expansion: Content
    fixed: Floats
    baseline: Floats
    weights: Floats
    offsets: Floats
    curvature: Floats
    drift: Floats
    limits: Floats
    scales: Floats

    @classmethod
    def read(
        cls,
        request: Request,
        encoding: Encoding,
        *,
        column: int,
        cells: int,
        shape: tuple[int, int],
    ) -> Self:
        """Return the content for a `shape` of (hospitals, queries), or refuse the request."""
        (hospitals, queries), features = shape, encoding.size
        shapes: dict[str, tuple[int | range, ...]] = {
            "student": (range(features + 1, features + MAX_ADDED_FEATURES + 2),),
            "fixed": (len(encoding.columns[column].kinds),),
            "baseline": (1, cells),
            "weights": (features + 3, 2 + queries),
            "offsets": (hospitals, 2 + queries),
            "curvature": LOGITS.shape,
            "drift": (cells,),
            "limits": (2,),
            "scales": (3,),
        }
        arrays = {name: request.floats(name, *own).astype(float) for name, own in shapes.items()}
        if not (arrays["limits"] > 0).all():
            raise RefusedError(Refusal.MALFORMED)
        return cls(expansion=request.section("expansion"), **arrays)


def at_logits(table: Floats, logits: Floats) -> Floats:
    """Return the entry of a `table` over `LOGITS` that is nearest to each logit."""
    return np.asarray(table[np.searchsorted((LOGITS[1:] + LOGITS[:-1]) / 2, logits)])
