"""What analysts infer of an outcome: its calibration, measures, forecast and wording."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.outcomes import OutcomeKind, Targets
from student.calibration import Calibration
from student.counts import CountTable, equal_edges, rows_in
from student.quality.quality import Measure, Quality
from student.quality.signals import Signal
from student.tasks.tables import Statistic

MAX_NAMED = 30

Outputs = dict[str, Floats]
"""The numeric columns that `predict` writes, by name."""

OutcomeModel = Callable[[Floats, Floats], tuple[Targets, Floats]]
"""From one head's (rows,) logits, and the same less their intercept, it returns the outcomes that
each row may have: (rows, outcomes, …) targets, and their (rows, outcomes) chances."""


class Evidence(NamedTuple):
    """What an `OutcomeModel` is made from.

    Attributes:
        tables: The overall counts, and those by band.
        baseline: What the rounds were sent.
        scores: (rows,), the student's on the rows that the model will be asked about.
        others: (rows, heads − 1), the same for any further heads.
        additive: Returns the nearest additive function of the columns to (rows,) values.
        deviate: By how many standard deviations to vary whatever the counts cannot settle.
    """

    tables: Sequence[CountTable]
    baseline: Floats
    scores: Floats
    others: Floats
    additive: Callable[[Floats], Floats]
    deviate: float = 0


class Task(ABC):
    """The half of an outcome that works from releases and from one's own labelled records.

    It holds the half that hospitals run as `kind`. A subclass gives `Kind`, `measures`, `signal`,
    `outputs` and `evaluate`. All else is optional.
    """

    Kind: ClassVar[type[OutcomeKind]]
    measures: ClassVar[tuple[Measure, ...]]
    """What `compare` reports. The first is the headline: it has a `chance`, and higher is better."""
    signal: ClassVar[Signal]
    """How `plan` forecasts the headline measure."""
    linear_name: ClassVar[str] = "linear"
    """What the linear model is called when it predicts this outcome."""
    effect: ClassVar[str] = "the score"
    """What a score measures, for reports."""
    effect_name: ClassVar[str] = ""
    """How a move from one value of a column to another is stated. It needs an `outcome_model`."""

    def __init__(self, kind: OutcomeKind) -> None:
        self.kind, self.outcome = kind, kind.outcome

    @property
    def chance(self) -> float:
        """What a guess scores on the headline measure."""
        return self.measures[0].chance or 0.0

    @property
    def labels(self) -> NDArray[Any]:
        """The outcome's classes, as whole numbers or booleans if they all are."""
        names = self.outcome.classes
        if set(names) == {"False", "True"}:
            return np.array([name == "True" for name in names])
        whole = all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names)
        return np.array(names).astype(int if whole else object)

    # Counts

    @property
    def least_prevalence_share(self) -> float:
        """The share of the budget that the overall counts need, if it is more than usual."""
        return 0

    def count_weights(self, baseline: Floats | None, *, repeated: bool) -> tuple[Floats, Floats]:
        """Return how precisely each cell is needed, and the counts of the largest usual row.

        Both are (heads, cells). `repeated` says that a patient may have several rows.
        """
        ones = np.ones((len(self.outcome.heads), self.kind.cells))
        return ones, ones * np.eye(1, self.kind.cells)

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, each kept a noise's width above 0."""
        counts = np.maximum(overall.counts.sum(axis=1), np.sqrt(overall.variance) + 0.5)
        return np.asarray(counts / rows_in(counts))

    def trend(self, banded: CountTable) -> float | None:
        """Return by how many standard errors the outcome rises from band to band, if known."""
        return None

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """Return the outcome's lines of the cohort table, from the counts that `calibrate` takes."""
        return []

    def numbers_at_risk(self, table: CountTable) -> list[Statistic]:
        """Return the lines that go under a curve by arm, if the outcome has one."""
        return []

    # Calibration and prediction

    def calibration_edges(self, scores: Floats, bands: int, baseline: Floats) -> Floats:
        """Return (heads, bands − 1): where to cut typical records' `scores` for calibration."""
        return equal_edges(scores, bands)

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        """Return the calibration under which typical records' `scores` explain the counts.

        Args:
            tables: The overall counts, and then those by band, as far as they were released.
            fitted: The scores were fitted to the loss, so they are about right as they are.
        """
        return Calibration.none(scores.shape[1])

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        """Return the calibration that fits labelled records best.

        Raises:
            InputError: If there are too few, or the outcome has no calibration.
        """
        raise InputError(f"A student of the outcome {self.kind.name!r} cannot be recalibrated.")

    @abstractmethod
    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> Outputs:
        """Return the numeric columns of `predictions`, from each head's scores.

        Export calls it with symbolic columns, so it may only apply elementwise functions to them.
        """

    def predictions(self, scores: Floats, calibration: Calibration) -> pd.DataFrame:
        """Return the columns that the command `predict` writes."""
        return pd.DataFrame(self.outputs(list(scores.T), calibration))

    def predicted(self, scores: Floats, calibration: Calibration) -> NDArray[Any]:
        """Return what `Student.predict` does."""
        return next(iter(self.outputs(list(scores.T), calibration).values()))

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        """Return (rows, times): the chance of not having had the event by each time."""
        raise InputError("Only a student of a time to an event has a survival curve.")

    # Quality

    @abstractmethod
    def evaluate(
        self, targets: Targets, outputs: Outputs, patients: Ints, calibration: Calibration | None
    ) -> list[Quality]:
        """Return each head's quality on labelled records, with a figure for each of `measures`.

        `patients` numbers each row's patient. `calibration` is that behind the `outputs`, unless
        they come from several models.
        """

    def score(self, targets: Targets, outputs: Outputs) -> dict[str, float]:
        """Return `measures` by their keys, without intervals, or nothing for too few records."""
        quality = self.evaluate(targets, outputs, np.arange(len(targets)), None)[-1]
        figures = quality.flat()
        return {each.key: figures[each.key] for each in self.measures} if quality.judged else {}

    # Effects

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Return how outcomes truly follow from one head's logits, for estimating effects.

        Raises:
            InputError: With the reason, if the counts allow no effects.
        """
        raise NotImplementedError("A task that has an `effect_name` needs an outcome model.")

    def effect_sizes(self, changes: Floats, calibration: Calibration) -> Floats:
        """Return changes in the logits as `effect_name` states them."""
        return np.exp(changes)

    # Wording

    def model_text(self, name: str) -> str:
        """Return what the model of that `name` is called when it predicts this outcome."""
        return self.linear_name if name == LINEAR else name

    def outcome_text(self, label: str) -> str:
        """Return the end of the sentence "The model predicts …"."""
        return f"“{label}”"

    def operating_point(self, calibration: Calibration) -> str:
        """Return how a prediction is reached from the scores, in words."""
        return "The student sets no threshold."

    def headline(self, overall: Sequence[Quality]) -> str:
        """Return the end of the sentence "On these records, …", for qualities that were judged."""
        measure = self.measures[0]
        return f"the student's {measure.name} is {overall[-1].estimates[measure.key]:.3f}."
