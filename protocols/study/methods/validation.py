"""The steps of a private validation, and what they are asked with.

A row lies in one band of each ranking, and in some cells of the outcome. That table is never
released. Surveys give its two margins, and the other steps a few weighted sums of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.limits import MAX_CLASSES
from protocols.outcomes import outcome_kind
from protocols.outcomes.scoring import Subject, scoring_of
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category, Number
from protocols.records.outcome import Outcome
from protocols.study.request import Asked, Content, Request
from protocols.study.settings import Settings
from protocols.study.steps import ClippedStep, Step

Array = TypeVar("Array", Floats, Ints)

ROWS_EACH = np.array([1, 2, 3, 5, 8, 16, 32])
"""A survey counts patients by the first of these that their rows do not exceed, or else the last."""


class ValidationStep(ClippedStep):
    """It scores the study's own student on the held-out patients, or else `--validate` on all.

    Attributes:
        student: The SHA-256 of an earlier student, by which the coordinator knows it again.
    """

    numpy_only: ClassVar[bool] = True
    subject: Subject
    student: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    rankings: PositiveInt = Field(le=2 * MAX_CLASSES)
    bands: int = Field(ge=2, le=100)
    cells: PositiveInt = Field(le=200)

    @property
    def held_out(self) -> bool:
        return self.subject == "own"

    @property
    def weighted(self) -> tuple[int, ...]:
        """The shape of a request's `weights`."""
        return self.shape

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        scoring, column = scoring_of(outcome_kind(outcome)), self.subject == "column"
        fits = (
            self.held_out == (not settings.method.validate)
            and (self.rankings, self.cells) == (scoring.rankings(self.subject), scoring.cells)
            and (not column or [type(each) for each in encoding.columns] == [Number])
        )
        return [] if fits else ["The plan's validation does not fit the outcome or the settings."]


class Survey(ValidationStep):
    """For each ranking, the separate counts that `split` sets apart."""

    kind: Literal["survey"] = "survey"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rankings, self.bands + self.cells + len(ROWS_EACH) + 2

    @property
    def description(self) -> str:
        return self._described("counts by score, by outcome and by rows a patient, for validation")

    def split(self, values: Array) -> list[Array]:
        """Return views: by band, by cell, by `ROWS_EACH`, of fractional scores, of missing ones."""
        return np.split(values, np.cumsum([self.bands, self.cells, len(ROWS_EACH), 1]), axis=-1)


class ValidationSums(ValidationStep):
    """For each ranking and group, so many `sums` of a weight for each row's band and cells."""

    kind: Literal["validation"] = "validation"
    sums: PositiveInt = Field(le=400)
    aimed: bool = False
    """Whether the weights are the derivatives of the headline measures, or else smooth curves."""
    group: Category | None = None
    by_hospital: bool = False

    @property
    def title(self) -> str:
        return "validation by hospital" if self.by_hospital else "validation"

    @property
    def shape(self) -> tuple[int, ...]:
        groups = len(self.group.categories) + 1 if self.group else 1
        return self.rankings, groups, self.sums

    @property
    def weighted(self) -> tuple[int, ...]:
        return self.rankings, self.bands, self.cells, self.sums

    @property
    def stands_alone(self) -> bool:
        return self.by_hospital

    @property
    def description(self) -> str:
        by = f" by {self.group.name!r}" if self.group else ""
        alone = ", which name the hospital and carry its whole noise" if self.by_hospital else ""
        return self._described(f"outcome counts weighted by score{by}, for {self.title}{alone}")

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        found = super().problems(settings, outcome, encoding, earlier)
        if self.by_hospital and not settings.method.by_hospital:
            found.append("The plan names each hospital's results, but `by_hospital` is not set.")
        return found


@dataclass(frozen=True)
class ValidationRequest(Asked):
    """What either step is asked with.

    Attributes:
        student: The weights of the model that gives the scores, unless a column does.
        public: The numbers that the outcome's `Scoring` needs.
        edges: (rankings, bands − 1), between the bands.
        weights: What a row's counts are multiplied by.
        bound: A row has a weight of 1 / `bound`, or less if its patient has more rows than that.
    """

    student: Content
    public: Floats
    edges: Floats
    weights: Floats
    bound: float

    @classmethod
    def read(cls, request: Request, step: ValidationStep, parameters: int) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        return cls(
            request.section("student"),
            request.floats("public", parameters).astype(float),
            request.floats("edges", step.rankings, step.bands - 1).astype(float),
            request.floats("weights", *step.weighted).astype(float),
            max(float(request.floats("bound")), 1),
        )
