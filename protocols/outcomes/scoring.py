"""What a hospital works out of each row for a private validation: its rankings, and its cells.

A ranking is a number by which rows are put in bands, usually a head's score. A row's cells say what
became of it, more finely than the outcome's own counts, and are never negative. Both follow from
that row and from a few `public` numbers, to the last bit.
"""

from functools import cached_property

import numpy as np
from scipy import special

from protocols.arrays import Floats
from protocols.outcomes.kind import OutcomeKind, Targets
from protocols.outcomes.number import Number
from protocols.outcomes.survival import Survival

BEND_WIDTH = 3.0
ERROR_KNOTS = np.sinh(np.linspace(-6.5, 6.5, 81)) / np.sinh(6.5)  # as shares of the bounds' span
LATE_BANDS = (5, 10, 25, 200)  # in multiples of the longest horizon, since Harrell's C has none


class Scoring:
    """Each head ranks the rows, and the cells are the outcome's counts."""

    parameters = 0
    """How many `public` numbers it needs."""

    def __init__(self, kind: OutcomeKind) -> None:
        self.kind = kind

    @property
    def rankings(self) -> int:
        return len(self.kind.outcome.heads)

    @property
    def cells(self) -> int:
        return self.kind.cells

    def ranked(self, scores: Floats, public: Floats) -> Floats:
        """Return (rows, rankings), from a student's scores."""
        return scores

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        """Return (rows, rankings, cells). If all rankings have the same, one may stand for them."""
        return self.kind.counts(targets)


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

    With competing events, a risk depends on both heads. The rankings are then the log odds of the
    risk by each horizon, and after those the heads' own scores. The public numbers are each head's
    calibration curve, and its cumulative hazards.
    """

    kind: Survival

    def __init__(self, kind: Survival) -> None:
        super().__init__(kind)
        outcome, causes = kind.outcome, len(kind.outcome.heads)
        ends = sorted({*kind.edges[1:], *(kind.horizons[-1] * np.array(LATE_BANDS))})
        parameters = outcome.parameters | {"bands": tuple(map(float, ends))}
        self.life = Survival(outcome.model_copy(update={"parameters": parameters}))
        self.parameters = causes * (4 + kind.bands) if outcome.competing else 0

    @property
    def rankings(self) -> int:
        return len(self.kind.horizons) + 2 if self.kind.outcome.competing else 1

    @property
    def cells(self) -> int:
        return (len(self.kind.outcome.heads) + 1) * self.life.bands + 1

    def ranked(self, scores: Floats, public: Floats) -> Floats:
        if not self.kind.outcome.competing:
            return scores
        (centre, intercept, slope, bend), hazards = np.split(public.reshape(-1, 2), [4])
        risks = self.kind.incidence(bent_line(scores - centre, intercept, slope, bend), hazards.T)
        by_horizon = risks[:, np.searchsorted(self.kind.edges[1:], self.kind.horizons)]
        return np.hstack([special.logit(by_horizon.clip(1e-9, 1 - 1e-9)), scores])

    def counts(self, targets: Targets, ranked: Floats, public: Floats) -> Floats:
        life, counts = self.life, self.life.counts(targets)
        events = counts[..., : life.bands].reshape(len(targets), -1)
        if life.entry:
            rest = np.column_stack([life.at_risk(counts).max(axis=1), counts[:, 0, -1]])
        else:
            rest = counts[:, 0, life.censoring] * ~events.any(axis=1, keepdims=True)
        return np.hstack([events, rest])[:, None]


def scoring_of(kind: OutcomeKind) -> Scoring:
    if isinstance(kind, Survival):
        return SurvivalScoring(kind)
    return NumberScoring(kind) if isinstance(kind, Number) else Scoring(kind)


def bent_line(centred: Floats, intercept: Floats, slope: Floats, bend: Floats) -> Floats:
    """Return a calibration curve: a line whose slope changes by twice `bend`, from end to end."""
    scaled = slope * centred
    bent: Floats = intercept + scaled - bend * (np.hypot(scaled, BEND_WIDTH) - BEND_WIDTH)
    return bent
