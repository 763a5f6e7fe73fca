"""What a hospital works out of each row for a private validation: its rankings, and its cells.

A ranking is a number by which rows are put in bands, usually a head's score. A row's cells say what
became of it, more finely than the outcome's own counts, and are never negative. Both follow from
that row and from a few `public` numbers, to the last bit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy import special

from protocols.arrays import Floats
from protocols.outcomes.classes import SeveralClasses
from protocols.outcomes.kind import OutcomeKind, Targets

if TYPE_CHECKING:
    from protocols.outcomes.number import Number
    from protocols.outcomes.survival import Survival

Subject = Literal["own", "earlier", "column"]
"""What is validated: the study's own student, an earlier one, or the encoding's one column."""

BEND_WIDTH = 3.0
ERROR_KNOTS = np.sinh(np.linspace(-6.5, 6.5, 81)) / np.sinh(6.5)  # as shares of the bounds' span
LATE_BANDS = (5, 10, 25, 200)  # in multiples of the longest horizon, since Harrell's C has none
EVE = 0.999  # of a horizon. The band from then on holds just those who are followed to it.


class Scoring:
    """Each head ranks the rows, and the cells are the outcome's counts."""

    parameters = 0
    """How many `public` numbers it needs."""
    combines = False
    """Whether a prediction depends on several heads. Rows are then ranked by the log odds of each
    prediction, and after those by the heads' own scores, which only a recalibration needs. The
    public numbers begin with the heads' calibration curves."""

    def __init__(self, kind: OutcomeKind) -> None:
        self.kind, self.heads = kind, len(kind.outcome.heads)

    @property
    def judged(self) -> int:
        """How many rankings there are by which a student is judged."""
        return self.heads

    def rankings(self, subject: Subject) -> int:
        if subject == "column":
            return 1
        return self.judged + (self.heads if self.combines and subject == "earlier" else 0)

    @property
    def cells(self) -> int:
        return self.kind.cells

    def ranked(self, scores: Floats, public: Floats) -> Floats:
        """Return (rows, rankings), from a student's scores."""
        if not self.combines:
            return scores
        (centre, *curves), rest = np.split(public.reshape(-1, self.heads), [4])
        risks = self.risks(bent_line(scores - centre, *curves), rest)
        return np.hstack([special.logit(risks.clip(1e-9, 1 - 1e-9)), scores])

    def risks(self, logits: Floats, public: Floats) -> Floats:
        """Return the (rows, judged) predictions that it `combines`, from calibrated logits."""
        raise NotImplementedError

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        """Return (rows, rankings, cells). If all rankings have the same, one may stand for them."""
        return self.kind.counts(targets)


class SeveralClassScoring(Scoring):
    kind: SeveralClasses
    combines = True

    def __init__(self, kind: SeveralClasses) -> None:
        super().__init__(kind)
        self.parameters = 4 * self.heads

    def risks(self, logits: Floats, public: Floats) -> Floats:
        return self.kind.probabilities(special.expit(logits))

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        return np.tile(self.kind.counts(targets), (1, 2, 1))[:, : ranked.shape[1]]


class NumberScoring(Scoring):
    """A row is shared between the two `knots` around its error, which keeps the mean error.

    The public numbers are the intercept and slope of the `line` from which errors are measured.
    """

    kind: Number
    parameters = 2

    @property
    def cells(self) -> int:
        return len(ERROR_KNOTS)

    @cached_property
    def knots(self) -> Floats:
        return np.asarray((self.kind.high - self.kind.low) * ERROR_KNOTS)

    def line(self, ranked: Floats, public: Floats) -> Floats:
        return np.asarray((public[0] + public[1] * ranked).clip(self.kind.low, self.kind.high))

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        errors, rows = (targets - self.line(ranked, public))[:, 0], np.arange(len(targets))
        below = np.searchsorted(self.knots[1:-1], errors)
        along = (errors - self.knots[below]) / np.diff(self.knots)[below]
        counts = np.zeros((len(targets), 1, self.cells))
        counts[rows, 0, below], counts[rows, 0, below + 1] = 1 - along, along
        return counts


class SurvivalScoring(Scoring):
    """The cells are each cause's events in each band of `life`, and then the censoring at each edge.

    With delayed entry, the time at risk in each band and a count of the patients replace the
    censoring. A patient's rows then add up to one follow-up, however their score changes.

    With competing events, the risk by each horizon combines both heads, under their public
    cumulative hazards.
    """

    kind: Survival

    def __init__(self, kind: Survival) -> None:
        super().__init__(kind)
        outcome, self.combines = kind.outcome, kind.outcome.competing
        late = kind.horizons[-1] * np.array(LATE_BANDS)
        ends = sorted({*kind.edges[1:], *late, *(EVE * np.array(kind.horizons))})
        parameters = outcome.parameters | {"bands": tuple(map(float, ends))}
        self.life = type(kind)(outcome.model_copy(update={"parameters": parameters}))
        self.parameters = self.heads * (4 + kind.bands) if self.combines else 0

    @property
    def judged(self) -> int:
        return len(self.kind.horizons) if self.combines else 1

    @property
    def cells(self) -> int:
        return (self.heads + 1) * self.life.bands + 1

    def risks(self, logits: Floats, public: Floats) -> Floats:
        at_horizons = np.searchsorted(self.kind.edges[1:], self.kind.horizons)
        return self.kind.incidence(logits, public.T)[:, at_horizons]

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        life, counts = self.life, self.life.counts(targets)
        events = counts[..., : life.bands].reshape(len(targets), -1)
        if life.entry:
            rest = np.column_stack([life.at_risk(counts).max(axis=1), counts[:, 0, -1]])
        else:
            rest = counts[:, 0, life.censoring] * ~events.any(axis=1, keepdims=True)
        return np.hstack([events, rest])[:, None]


def scoring_of(kind: OutcomeKind) -> Scoring:
    if isinstance(kind, SeveralClasses):
        return SeveralClassScoring(kind)
    by_name: dict[str, Callable[[Any], Scoring]] = {
        "survival": SurvivalScoring,
        "number": NumberScoring,
    }
    return by_name.get(kind.name, Scoring)(kind)


def bent_line(centred: Floats, intercept: Floats, slope: Floats, bend: Floats) -> Floats:
    """Return a calibration curve: a line whose slope changes by twice `bend`, from end to end."""
    scaled = slope * centred
    bent: Floats = intercept + scaled - bend * (np.hypot(scaled, BEND_WIDTH) - BEND_WIDTH)
    return bent
