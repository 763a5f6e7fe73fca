"""What a hospital knows of an outcome: its options, its columns, and each row's loss and counts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from protocols.arrays import Bools, Floats, Ints
from protocols.records.faults import Fault
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.sections import Section

Targets = NDArray[Any]
"""What is read of the labels: a matrix with a row for each record."""

ENOUGH_TO_JUDGE = 10  # rows or events, before anything is said of them


class OutcomeKind(ABC):
    """The half of an outcome that hospitals run. A `Task` holds it, and adds what analysts infer.

    A model gives `logits`, and later `scores`, each (rows, heads). A `baseline` is the released
    mean of `counts` over the hospitals' rows, (heads, cells). Hospitals run `read`, `counts`,
    `banded_counts` and `residuals` on private records, so there each row's result must depend on
    that row alone, down to its last bit, and no value may raise an error.
    """

    name: ClassVar[str]
    """What a stored `Outcome` calls it, as its `task`."""
    Options: ClassVar[type[Section]]
    """All the options that it takes. Each is a key under `[data]`, a keyword and a flag, and has a
    default. A `ColumnName` among them names a column of the outcome, which is never a feature."""
    switch: ClassVar[str] = ""
    """The option that asks for this kind of outcome. With none given, the label has classes."""
    meaning: ClassVar[str] = "the outcome is of another kind"
    """What the switch says, for messages."""
    censored: ClassVar[bool] = False
    """Whether a patient who is lost to follow-up still has a label."""
    has_classes: ClassVar[bool] = False
    """Whether a record has classes, which the ensemble needs."""
    known_at_the_start: ClassVar[tuple[str, ...]] = ()
    """The options whose columns say nothing of the label, so that a pool may hold them."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @classmethod
    def of(cls, outcome: Outcome) -> "OutcomeKind":
        """Return the object for a stored outcome. A family of kinds chooses its member here."""
        return cls(outcome)

    @classmethod
    @abstractmethod
    def declare(cls, label: str, options: Any) -> Outcome:
        """Return the outcome that its `Options` describe, with every public number that it needs."""

    def options(self) -> dict[str, Any]:
        """Return `Options` that `declare` an outcome like this one, for validating its student."""
        return {}

    # The columns

    @abstractmethod
    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        """Return which rows have a label, and every row's targets. An unreadable label is none."""

    @property
    def splits_patients(self) -> bool:
        """Whether a patient's rows are pieces of one outcome, so that they add up to one record."""
        return False

    def of_patients(self, targets: Targets, patient: Ints) -> Targets:
        """Return the targets, with whatever a row needs to know of its own patient's other rows."""
        return targets

    def faults(self, records: Records, label: str) -> list[Fault]:
        """Return the labels that contradict the study, and that `read` therefore takes for none.

        One patient can cause one, so a hospital must not refuse a study for it.
        """
        return []

    def mistakes(
        self, records: Records, label: str, features: Sequence[str], patient: str | None
    ) -> dict[str, str]:
        """Return what would make the result wrong, by the column whose `--confirm` overrules it.

        A simulation stops at a mistake, and a hospital is warned of it.
        """
        return {}

    def doubts(self, records: Records, label: str) -> list[str]:
        """Return what else looks wrong in the labels. Like `faults`, it stays at the hospital."""
        return []

    @abstractmethod
    def events(self, targets: Targets) -> Bools:
        """Return (rows, heads): a yes-or-no view of the targets, for finding columns that leak."""

    def informative(self, targets: Targets, shares: Floats) -> float:
        """Return the `shares` of the rows that a model could learn from, such as the rarer class.

        A hospital may refuse a study by it, so rows whose shares add up to 1 move it by at most 1.
        """
        commonest = (
            np.bincount(np.unique(column, return_inverse=True)[1], shares, 1).max()
            for column in targets.T
        )
        return float(shares.sum() - min(commonest))

    def summary(self, targets: Targets) -> str:
        """Return what a hospital's own labels are like, for its approval screen."""
        rates = self.events(targets).sum(axis=0) / max(len(targets), 1)
        named = (
            f"{rate:.1%} {head!r}" for head, rate in zip(self.outcome.heads, rates, strict=True)
        )
        return f"Event rate: {', '.join(named)}."

    # The counts

    @property
    @abstractmethod
    def cells(self) -> int:
        """How many counts a row gives for each head."""

    @abstractmethod
    def counts(self, targets: Targets) -> Floats:
        """Return (rows, heads, cells): what each row adds to a table, which is 1 for each head."""

    def extreme(self, targets: Targets) -> Floats:
        """Return (rows,): 1 at an end of the range, where an outcome in another unit would lie."""
        return np.zeros(len(targets))

    @property
    def largest_norm(self) -> float:
        """The L2 norm of the largest usual record's counts."""
        return math.sqrt(len(self.outcome.heads))

    def banded_counts(self, targets: Targets, scores: Floats, baseline: Floats) -> Floats:
        """Return what each row adds to a table by band of the student's `scores`."""
        return self.counts(targets)

    def flat_baseline(self) -> Floats:
        """Return the baseline of a study that knows nothing of the outcome's frequency."""
        return np.full((len(self.outcome.heads), self.cells), 1 / self.cells)

    # The loss

    def first_logits(self, baseline: Floats) -> Floats:
        """Return each head's logit for a student that knows only the baseline."""
        return np.zeros(len(self.outcome.heads))

    @abstractmethod
    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """Return (rows, heads): the derivative of each row's log likelihood by its logits."""

    @abstractmethod
    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        """Return (rows, heads): the expected second derivative of the loss."""

    @abstractmethod
    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        """Return targets drawn as the model expects them."""

    # For effects and `--exposure`. All are optional.

    @property
    def single(self) -> "OutcomeKind | None":
        """The first head as an outcome of its own, on the same targets, if effects are about that."""
        return self if len(self.outcome.heads) == 1 else None

    @property
    def cell_targets(self) -> Targets | None:
        """The targets of a row whose counts are all in one cell, for each cell of a single head."""
        return None

    def own_baseline(self, baseline: Floats, logits: Floats, weights: Floats) -> Floats:
        """Return the baseline under which rows with these logits and weights give the cohort's."""
        return baseline

    def weighted_over_time(
        self, logits: Floats, targets: Targets, baseline: Floats, weights: Floats
    ) -> Floats:
        """Return the residuals under a weight for each band of time, or 0 if rows have no entry."""
        return np.zeros_like(logits)

    def risk_curves(self, baseline: Floats) -> dict[str, Callable[[Floats], Floats]]:
        """Return each risk that the outcome has, by its name, as a function of (rows,) logits."""
        return {}


def band_of(scores: Floats, edges: Floats) -> Ints:
    """Return each row's band for each head, whether or not the edges are in order."""
    return np.column_stack(
        [np.searchsorted(np.sort(e), s) for e, s in zip(edges, scores.T, strict=True)]
    )
