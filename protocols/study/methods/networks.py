"""Graded votes for a network: the rounds that follow the linear student's, and their request."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt

from protocols.arrays import Floats
from protocols.outcomes import OutcomeKind, Targets
from protocols.study.request import Content, Request, nested
from protocols.study.steps import ClippedStep

MAX_NETWORK_WEIGHTS = 2**19
MAX_RANK = 24
CHECKS = 2
JUDGES = 8
"""One patient in this many, picked by keyed hash, judges the network and never teaches it."""

SIDES = ("left", "right", "scale")


class NetworkVotes(ClippedStep):
    """One round. A patient either votes their gradient along a query for each weight, or judges.

    A judge votes on the last two entries: the slope of their log likelihood as the network's
    correction is added to the linear student, and how far that slope has fallen once all of it is.
    """

    kind: Literal["network votes"] = "network votes"
    is_round: ClassVar[bool] = True
    weights: PositiveInt = Field(le=MAX_NETWORK_WEIGHTS)
    norm: Literal[2] = 2  # the only one that a network's gradients are clipped to

    @property
    def title(self) -> str:
        return "votes"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.weights + CHECKS,)

    @property
    def description(self) -> str:
        return self._described(
            f"each patient's graded votes on a network's {self.weights:,} weights"
        )


@dataclass(frozen=True)
class NetworkRequest:
    """What a round sends.

    Attributes:
        student: The weights of the network, and of the linear student that it corrects.
        baseline: (heads, cells), the released mean of the task's counts.
        queries: For each of the network's weight matrices, the arrays of its `Whitening`.
        judging: What a judge's two votes are multiplied by.
        replaced: The weights of any linear model that the network stands in for. The correction is
            the network's logits less this model's.
    """

    student: Content
    baseline: Floats
    queries: list[tuple[Floats, ...]]
    judging: Floats
    replaced: Content

    def content(self) -> Content:
        arrays = {"baseline": self.baseline, "judging": self.judging}
        for at, own in enumerate(self.queries):
            arrays |= nested(f"queries/{at}", dict(zip(SIDES, own, strict=True)))
        floats = {name: values.astype(np.float32) for name, values in arrays.items()}
        return floats | nested("student", self.student) | nested("replaced", self.replaced)

    @classmethod
    def read(
        cls, request: Request, *, matrices: list[tuple[int, int]], heads: int, cells: int
    ) -> Self:
        """Return the request's content, or refuse it if it does not fit a network's `matrices`."""
        ranks = range(MAX_RANK + 1)
        queries: list[tuple[Floats, ...]] = [
            (
                request.floats(f"queries/{at}/left", outputs, ranks),
                request.floats(f"queries/{at}/right", inputs, ranks),
                request.floats(f"queries/{at}/scale", inputs),
            )
            for at, (outputs, inputs) in enumerate(matrices)
        ]
        baseline = request.floats("baseline", heads, cells)
        judging, replaced = request.floats("judging", CHECKS), request.section("replaced")
        return cls(request.section("student"), baseline, queries, judging, replaced)


def judge_votes(
    kind: OutcomeKind, linear: Floats, correction: Floats, targets: Targets, baseline: Floats
) -> Floats:
    """Return (rows, heads, 2): the log likelihood's slope along `correction`, and that slope's fall.

    The slope is taken at the `linear` logits, and the fall is from there to the corrected ones.
    """
    before = kind.residuals(linear, targets, baseline)
    after = kind.residuals(linear + correction, targets, baseline)
    return np.stack([before, before - after], axis=2) * correction[..., None]
