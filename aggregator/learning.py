"""What the aggregator knows as a study goes on. Each stage adds to it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from aggregator.describing import CohortShares
from aggregator.pool import Pool
from learners.model import Model
from protocols.arrays import Floats, Ints, Rows
from protocols.batches import Subset
from protocols.errors import InputError
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal
from student.baselines import Baselines
from student.calibration import Calibration
from student.counts import CountTable
from student.drift import Drift
from student.effects.correlations import Products
from student.quality.estimate import Estimate
from student.quality.quality import Quality
from student.tasks import Task
from student.tasks.residuals import Trends
from student.tuning import Tuning


class UnprovenWarning(str):
    """A warning that the releases do not vouch for the student. Labelled records can settle it."""


@dataclass(frozen=True)
class Taught:
    """A model that votes have taught, and what its calibration needs to know of it.

    Attributes:
        scores: (rows, heads), on records like the hospitals'.
        pool_rows: The pool's records that those were made from.
        fitted: The scores were fitted to the loss, so they are about right as they are.
        degrees_of_freedom: Each head's effective number of weights, by which counts flatter it.
        shows_signal: Whether the votes show that the features matter at all, if they can tell.
        features: (rows, features), those records as the linear student reads them, if they are known.
    """

    model: Model
    scores: Floats
    pool_rows: Ints
    fitted: bool = False
    degrees_of_freedom: Floats | float = 0.0
    shows_signal: bool | None = None
    features: Floats | None = None

    @classmethod
    def scored_on(cls, pool: Pool, model: Model) -> Self:
        """Return it for a model whose scores on the pool must do for the hospitals'."""
        scores = model.scores_of(pool.inputs, pool.encoder.device)
        return cls(model, scores, np.arange(len(scores)))

    def corrected(self, pool: Pool, model: Model) -> Self:
        """Return it with a `model` that adds a correction to this one."""

        def inputs(name: str) -> Rows:
            return Subset.of(pool.inputs(name), self.pool_rows)

        change = model.scores_of(inputs, pool.encoder.device) - self.model.scores_of(inputs)
        return replace(self, model=model, scores=self.scores + change, degrees_of_freedom=0.0)


@dataclass
class ExposureFindings:
    """What was released for `--exposure`. An effect is a change in the logit, or None if unknown.

    Attributes:
        column, arms: The exposure's place in the encoding, and those of its two categories.
        outcomes, shares: The outcome's counts and the columns' shares, in each arm.
        between: The standard deviation of the effect between hospitals.
        differences: The adjusted difference in each of the outcome's risks, by its name.
        absent, counted_without: The hospitals that `adjusted` lacks, and that `outcomes` lack.
    """

    column: int
    arms: tuple[int, int]
    outcomes: list[CountTable] = field(default_factory=list)
    shares: list[CohortShares] = field(default_factory=list)
    crude: Estimate | None = None
    adjusted: Estimate | None = None
    between: Estimate | None = None
    differences: dict[str, Estimate] = field(default_factory=dict)
    absent: tuple[int, ...] = ()
    counted_without: tuple[int, ...] = ()


@dataclass
class Learning:
    """Everything that has been inferred from the releases so far.

    Attributes:
        rows: About how many rows the teachers have, with each patient's weight bounded.
        baseline: (heads, cells), the released mean of the outcome's counts, if the plan has them.
        own_baseline: What the linear student's residuals are taken against, after its rounds.
        drift: How the features of those at risk change over time, if rows have entries.
        baselines: How the hospitals differ, if the method adjusts for that.
        products: The hospitals' sums of products of the strongest columns.
        tokens: The codes and words that matter most.
        token_freedom: Each head's effective number of weights in the tokens' score.
        left_out: The hospitals that failed the screening, and are asked no more.
        taught: The latest model.
        rounds: The rounds of votes that were released.
        labels: For each of those, its rows of labels.csv from `question` on, indexed by query.
        queries: Returns the queries of those rows, unless they are pool records.
        count_tables: The overall counts and then those by band, as far as they were released.
            Each is scaled up for any hospitals that were away, or patients who were not asked.
        trends: How hazard ratios change over time.
        validation: The student's quality in a private validation, overall and in each group.
        by_hospital: The same at each hospital.
        counted: With `--validate`, the hospitals that were away, and the others' patients.
        cutoffs: If it named a column of points: some of their values, each with its fitted risk.
        warnings: What the releases show to have gone wrong, or not to have been learnt.
    """

    study: Study
    task: Task
    pool: Pool
    tuning: Tuning
    generator: np.random.Generator
    rows: float
    calibration: Calibration
    baseline: Floats | None = None
    own_baseline: Floats | None = None
    drift: Drift | None = None
    baselines: Baselines | None = None
    products: Products | None = None
    tokens: pd.DataFrame | None = None
    token_freedom: Floats | float = 0.0
    left_out: set[str] = field(default_factory=set)
    taught: Taught | None = None
    rounds: list[NoisyTotal[Step]] = field(default_factory=list)
    labels: list[pd.DataFrame] = field(default_factory=list)
    queries: Callable[[], pd.DataFrame | None] = lambda: None
    count_tables: list[CountTable] = field(default_factory=list)
    cohort_shares: CohortShares | None = None
    exposure: ExposureFindings | None = None
    trends: Trends | None = None
    validation: list[Quality] = field(default_factory=list)
    by_hospital: list[Quality] = field(default_factory=list)
    counted: tuple[tuple[int, ...], Estimate] | None = None
    cutoffs: dict[float, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add_round(self, total: NoisyTotal[Step], labels: pd.DataFrame) -> None:
        self.rounds.append(total)
        self.labels.append(labels)

    def includes_left_out(self, absent: Collection[int]) -> bool:
        """Return whether a release without these hospitals holds one that failed the screening."""
        return any(each.name in self.left_out for each in self.study.taking_part(absent))

    @property
    def student(self) -> Taught:
        """The latest model, for a stage that cannot go on without one."""
        if self.taught is None:
            raise InputError("No round was finished, so there is no student to keep.")
        return self.taught

    @property
    def model(self) -> Model:
        return self.student.model
