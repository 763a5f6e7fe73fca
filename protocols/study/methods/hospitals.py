"""The step in which each hospital gives its own residuals, for its baseline and for the screening."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, PositiveInt

from protocols.arrays import Floats
from protocols.limits import MAX_CLASSES
from protocols.study.request import Asked, Request
from protocols.study.steps import SampledStep

COUNT, LOW, HIGH, AGREEMENT, EXTREME = range(5)
"""The entries for each head: a constant, the residuals at two shifts of the student's logit, the
product of its score with the residual at the hospital's own level, and whether the label is extreme."""


class HospitalResiduals(SampledStep):
    """Each hospital's own sums, under the whole noise. They tell no more than a slot in a sum would."""

    kind: Literal["hospital residuals"] = "hospital residuals"
    what: Literal["baselines", "screening"]
    heads: PositiveInt = Field(le=MAX_CLASSES)

    @property
    def title(self) -> str:
        return self.what

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, EXTREME + 1

    @property
    def stands_alone(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return self._described(
            f"this hospital's own sums of residuals, for the {self.what}. The coordinator learns its "
            "size, its level of the outcome and how well its labels agree with the student, and the "
            "other hospitals are sent that level"
        )


@dataclass(frozen=True)
class ResidualsRequest(Asked):
    """What it is asked with. A row's score is its logit under `student`, less `first`.

    Attributes:
        student: (heads, 1 + features), with the intercept first.
        baseline: (heads, cells), the released mean of the outcome's counts.
        first: (heads,), the logit of a typical row.
        offsets: (hospitals, heads), each hospital's own level, relative to `first`.
        shifts: What is added to the logits for the `LOW` and `HIGH` residuals.
        limits: The largest residual and the largest score. Each is scaled to lie within ±1.
        weights: What each entry is then multiplied by.
    """

    student: Floats
    baseline: Floats
    first: Floats
    offsets: Floats
    shifts: Floats
    limits: Floats
    weights: Floats

    @classmethod
    def read(
        cls, request: Request, step: HospitalResiduals, *, features: int, cells: int, hospitals: int
    ) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        shapes = {
            "student": (step.heads, 1 + features),
            "baseline": (step.heads, cells),
            "first": (step.heads,),
            "offsets": (hospitals, step.heads),
            "shifts": (2,),
            "limits": (2,),
            "weights": step.shape[1:],
        }
        return cls(*(request.floats(name, *shape).astype(float) for name, shape in shapes.items()))
