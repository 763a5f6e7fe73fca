"""The `Task` interface: all that depends on the kind of outcome."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.settings import Settings
from student.calibration import Calibration
from student.counts import CountTable, equal_edges
from student.quality.quality import Quality
from student.tasks.tables import Statistic

Targets = NDArray[Any]
"""What a task reads of the labels: a matrix with a row for each record."""

OutcomeModel = Callable[[Floats, Floats], tuple[Targets, Floats]]
"""From one head's (rows,) logits, and the same less their intercept, it returns the outcomes that
each row may have: (rows, outcomes, …) targets, and their (rows, outcomes) chances."""


class Evidence(NamedTuple):
    """What an `OutcomeModel` is made from.

    Attributes:
        tables: The overall counts, and those by band.
        baseline: What the rounds were sent.
        scores: (rows,), the student's on the rows that the model will be asked about.
        additive: Returns the nearest additive function of the columns to (rows,) values.
        deviate: By how many standard deviations to vary whatever the counts cannot settle.
    """

    tables: Sequence[CountTable]
    baseline: Floats
    scores: Floats
    additive: Callable[[Floats], Floats]
    deviate: float = 0


MAX_NAMED = 30
TASKS: dict[str, type["Task"]] = {}


class Task(ABC):
    """A kind of outcome. A subclass that sets `name` can be part of a study.

    A model gives `logits`, and later `scores`, each (rows, heads). A `baseline` is the released
    mean of `counts` over the hospitals' rows, (heads, cells). Hospitals run `read`, `counts`,
    `banded_counts` and `residuals` on private records, so there each row's result must depend on
    that row alone, down to its last bit, and no value may raise an error.
    """

    name: ClassVar[str]
    has_classes: ClassVar[bool] = False
    """Whether a record has classes, which the ensemble and models other than the linear one need."""
    effect: ClassVar[str] = "the score"
    """What a score measures, for reports."""
    effect_name: ClassVar[str] = ""
    """How a move from one value of a column to another is stated."""
    compared: ClassVar[dict[str, str]] = {}
    """Without classes, what `compare` reports: keys of `Quality.flat`, with their names. The first
    is the headline, on which higher is better."""
    chance: ClassVar[float] = 0.5
    """What a guess scores on the headline measure."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @classmethod
    @abstractmethod
    def declare(cls, settings: Settings, pool: Records | None) -> Outcome | None:
        """Return the outcome, from public facts, or None if the settings ask for another task."""

    @classmethod
    def takes_numbers(cls, settings: Settings) -> bool:
        """Return whether the settings ask for it with a label that is a number, and has no classes."""
        return False

    @property
    def separate_outputs(self) -> bool:
        """Whether a model's outputs stand alone, rather than share one softmax."""
        return True

    # The label

    @abstractmethod
    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        """Return which rows have a label, and every row's targets."""

    def doubts(self, records: Records, label: str) -> list[str]:
        """Return what looks wrong in a hospital's own labels. It stays at the hospital."""
        return []

    @abstractmethod
    def events(self, targets: Targets) -> Bools:
        """Return (rows, heads): a yes-or-no view of the targets, for finding columns that leak."""

    def summary(self, targets: Targets) -> str:
        """Return what a hospital's own labels are like, for its approval screen."""
        rates = self.events(targets).sum(axis=0) / max(len(targets), 1)
        named = (
            f"{rate:.1%} {head!r}" for head, rate in zip(self.outcome.heads, rates, strict=True)
        )
        return f"Event rate: {', '.join(named)}."

    def outcome_text(self, label: str) -> str:
        """Return the end of the sentence "The model predicts …"."""
        return f"“{label}” ({', '.join(self.outcome.classes[:MAX_NAMED])})"

    def model_text(self, name: str) -> str:
        """Return what the model of that `name` is called when it predicts this outcome."""
        return name if self.has_classes else "linear"

    # Counts

    @property
    @abstractmethod
    def cells(self) -> int:
        """How many counts a row gives for each head."""

    @abstractmethod
    def counts(self, targets: Targets) -> Floats:
        """Return (rows, heads, cells): what each row adds to a table, from 0 to 1 in all."""

    def banded_counts(self, targets: Targets, scores: Floats, baseline: Floats) -> Floats:
        """Return what each row adds to a table by band of the student's `scores`."""
        return self.counts(targets)

    def rows(self, counts: Floats) -> float:
        """Return how many rows lie behind (heads, cells) sums of `counts`."""
        return float(counts.sum(axis=1).mean())

    def count_weights(self, baseline: Floats | None, *, repeated: bool) -> tuple[Floats, Floats]:
        """Return how precisely each cell is needed, and the counts of the largest usual row.

        Both are (heads, cells). `repeated` says that a patient may have several rows.
        """
        ones = np.ones((len(self.outcome.heads), self.cells))
        return ones, ones * np.eye(1, self.cells)

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, each kept a noise's width above 0."""
        counts = np.maximum(overall.counts.sum(axis=1), np.sqrt(overall.variance) + 0.5)
        return np.asarray(counts / self.rows(counts))

    def flat_baseline(self) -> Floats:
        """Return the baseline of a study that knows nothing of the outcome's frequency."""
        counts = np.ones((len(self.outcome.heads), self.cells))
        return counts / self.rows(counts)

    # The loss

    @abstractmethod
    def first_logits(self, baseline: Floats) -> Floats:
        """Return each head's logit for a student that knows only the baseline."""

    @abstractmethod
    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """Return (rows, heads): the derivative of each row's log likelihood by its logits."""

    @abstractmethod
    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        """Return (rows, heads): the expected second derivative of the loss."""

    @abstractmethod
    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        """Return targets drawn as the model expects them."""

    # Calibration and prediction

    def calibration_edges(self, scores: Floats, bands: int, baseline: Floats) -> Floats:
        """Return (heads, bands − 1): where to cut typical records' `scores` for calibration."""
        return equal_edges(scores, bands)

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        """Return the calibration under which typical records' `scores` explain the counts.

        Args:
            tables: The overall counts, and then those by band if they were released. A study
                that released neither gives none.
            fitted: The scores were fitted to the loss, so they are about right as they are.
        """
        return Calibration.none(scores.shape[1])

    def trend(self, banded: CountTable) -> float | None:
        """Return by how many standard errors the outcome rises from band to band, if known."""
        return None

    @abstractmethod
    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> dict[str, Floats]:
        """Return the numeric columns of `predictions`, from each head's scores.

        Export calls it with symbolic columns, so it may only apply elementwise functions to them.
        """

    def predictions(self, scores: Floats, calibration: Calibration) -> pd.DataFrame:
        """Return the columns that `predict` writes."""
        return pd.DataFrame(self.outputs(list(scores.T), calibration))

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        """Return (rows, times): the chance of no event by each time."""
        raise InputError("Only a student of a time to an event has a survival curve.")

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        """Return the calibration that fits labelled records best."""
        raise InputError(f"A student of the task {self.name!r} cannot be recalibrated.")

    def operating_point(self, calibration: Calibration) -> str:
        """Return how a prediction is reached from the scores, in words."""
        return ""

    # Effects and the cohort table

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Return how outcomes truly follow from one head's logits, for estimating effects.

        Raises:
            InputError: With the reason, if the counts allow no effects.
        """
        raise NotImplementedError("A task that has an `effect_name` needs an outcome model.")

    def effect_sizes(self, changes: Floats, calibration: Calibration) -> Floats:
        """Return changes in the logits as `effect_name` states them."""
        return np.exp(changes)

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """Return the outcome's lines of the cohort table, from the counts that `calibrate` takes."""
        return []

    # Quality

    @abstractmethod
    def evaluate(
        self, targets: Targets, scores: Floats, calibration: Calibration, patients: Ints
    ) -> list[Quality]:
        """Return each head's quality on labelled records. `patients` numbers each row's patient."""

    def validate(
        self,
        table: CountTable,
        scores: Floats,
        calibration: Calibration,
        generator: np.random.Generator,
    ) -> list[Quality]:
        """Return each head's quality, from held-out counts and typical records' `scores`."""
        return []

    def headline(self, overall: Sequence[Quality]) -> str:
        """Return the end of the sentence "On these records, …", for qualities that were judged."""
        found = [f"{name} is {value:.3f}" for name, value in overall[0].measures.items()]
        return f"the student's {', and its '.join(found[:2])}."

    def beats_chance(self, quality: Quality) -> bool:
        """Return whether a quality that was judged is clearly better than a guess."""
        return True


def declare_outcome(settings: Settings, pool: Records | None) -> Outcome:
    """Return the outcome of the task that takes these settings. Later tasks are asked first."""
    found = (task.declare(settings, pool) for task in reversed(TASKS.values()))
    return next(outcome for outcome in found if outcome)


def label_is_a_number(settings: Settings) -> bool:
    return any(task.takes_numbers(settings) for task in TASKS.values())


def task_of(outcome: Outcome) -> Task:
    if outcome.task not in TASKS:
        raise InputError(
            f"There is no task named {outcome.task!r}. Import the code that defines it."
        )
    return TASKS[outcome.task](outcome)
