"""Sharing the budget among a study's steps, from public facts alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from learners.architecture import Architecture
from learners.encoder import Encoder
from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.privacy.accounting import gaussian_budget, least_noise
from protocols.privacy.releases import Mechanism
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category
from protocols.study.cohort_counts import MAX_DESCRIBED, CohortCounts
from protocols.study.settings import MethodSettings, Settings
from protocols.study.steps import ClippedStep, Counts, Moments, Step
from student.tasks import Task
from student.tuning import Tuning

PREVALENCE_SHARES = (0.01, 0.1)
CELL_SIGNAL = 10
COHORT_SHARE = 0.01
CALIBRATION_SHARES = (0.01, 0.07)
CALIBRATION_BANDS = (3, 7)
CALIBRATION_NOISE = 0.002  # the error in risk that is worth no more budget
BY_HOSPITAL_SHARE = 0.6  # of the held-out patients' budget
MOMENTS_SHARE = 0.12
NOISE_DRAWS = 160_000  # for one release, over all hospitals
MAX_WEIGHT = 100
WEIGHT_IF_UNKNOWN = 3
LEFT_OUT_DIFFER_BY = 0.15  # in risk: how unlike the others the rows that lose weight may be
ROWS_ALIKE = 0.1  # the mean cosine between what two of a patient's rows add to a table

Shared = list[tuple[Step, float]]
"""Steps, each with its share of the budget."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that a plan may follow from. `settings` must state δ.

    Attributes:
        sizes: Each hospital's declared patients.
        pool_rows: How many records the pool has.
        visits: The rows of each patient in the pool, if it tells.
        groups: The groupings for private validation.
    """

    settings: Settings
    task: Task
    encoding: Encoding
    sizes: Sequence[int]
    pool_rows: int
    visits: Ints | None = None
    groups: Sequence[Category] = ()
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def epsilon(self) -> float:
        return self.settings.privacy.epsilon

    @property
    def delta(self) -> float:
        assert self.settings.privacy.delta is not None
        return self.settings.privacy.delta

    @property
    def mu(self) -> float:
        """The budget as one release's ratio of sensitivity to noise. Rough if δ is 0."""
        return gaussian_budget(self.epsilon, self.delta) if self.delta else self.epsilon / 12

    @property
    def patients(self) -> int:
        """How many the teachers learn from."""
        return max(1, round(sum(self.sizes) * (1 - self.settings.method.validation)))

    @property
    def heads(self) -> int:
        return len(self.task.outcome.heads)

    @property
    def teacher(self) -> Architecture:
        model = self.settings.method.teacher_model
        return Encoder(self.encoding).architecture(model, self.task.outcome)

    @property
    def noise(self) -> Mechanism:
        gaussian = self.settings.method.mechanism in ("skellam", "gnmax")
        return "skellam" if gaussian else "discrete_laplace"

    def with_method(self, method: MethodSettings) -> Self:
        return replace(self, settings=self.settings.model_copy(update={"method": method}))

    def copied(self, step: ClippedStep) -> ClippedStep:
        """Return the step with as many copies as are useful, and cheap to noise and to mask."""
        if step.noise == "skellam" or not self.delta:
            return step
        hospitals = len(self.sizes)
        affordable = NOISE_DRAWS / (step.size * hospitals * (1 + hospitals / 50))
        return step.model_copy(update={"copies": min(max(2, math.isqrt(int(affordable))), 8) ** 2})


def opening_steps(facts: Facts) -> Shared:
    """Return the steps before any vote: moments in place of a pool, and the prevalence."""
    steps: Shared = []
    if facts.settings.method.queries == "synthetic":
        moments = Moments(features=facts.teacher.features, noise=facts.noise)
        steps.append((facts.copied(moments), MOMENTS_SHARE))
    # A histogram or a life table spreads the patients thin, so a small study gives it more.
    needed = CELL_SIGNAL**2 * (facts.task.cells - 2) / (facts.patients * facts.mu) ** 2
    share = float(np.clip(needed, *PREVALENCE_SHARES))
    return [*steps, (_counts(facts, what="prevalence"), share)]


def closing_steps(facts: Facts) -> Shared:
    """Return the cohort table's counts, and the calibration.

    The calibration gets as much budget as holds its noise to `CALIBRATION_NOISE`. With a δ of 0, a
    small share would buy no usable cohort table.
    """
    reach = facts.patients * facts.mu / (facts.settings.data.most_rows or 1)
    bands = int(np.clip(round(reach ** (1 / 3) / 3.3), *CALIBRATION_BANDS))
    needed = 2 * bands * (1 + facts.heads / 10) / (CALIBRATION_NOISE * reach) ** 2
    share = float(np.clip(needed, *CALIBRATION_SHARES))
    steps: Shared = [(_counts(facts, what="calibration", bands=bands), share)]
    if facts.delta and (columns := min(len(facts.encoding.columns), MAX_DESCRIBED)):
        steps.insert(0, (facts.copied(CohortCounts(columns=columns)), COHORT_SHARE))
    return steps


def validation_steps(facts: Facts) -> list[Step]:
    """Return tables over the held-out patients, who are in no other release and so pay for these."""
    method, groups = facts.settings.method, facts.groups
    if method.by_hospital and not (
        method.validation and method.mechanism in ("laplace", "skellam")
    ):
        raise InputError(
            "--by-hospital scores the student on each hospital's held-out patients. Hold some out, "
            "as with --validation 0.2, and let the hospitals add the noise."
        )
    if not (patients := sum(facts.sizes) * method.validation):
        return []

    def table(what: str, share: float, parts: int, group: Category | None) -> tuple[Step, float]:
        # Coarse bands understate the AUROC, and fine ones gather more noise.
        signal = patients * facts.mu * math.sqrt(share) / (facts.settings.data.most_rows or 1)
        signal /= parts * math.sqrt(facts.heads * facts.task.cells / 2)
        bands = min(max(round(1.5 * signal ** (1 / 3)), 5), 100)
        return _counts(facts, what=what, bands=bands, group=group), share

    summed = 1 - BY_HOSPITAL_SHARE * method.by_hospital
    tables = [table("validation", summed / 2 if groups else summed, 1, None)]
    tables += [table("validation", summed / 2 / len(groups), len(g.categories), g) for g in groups]
    if method.by_hospital:
        tables.append(table("validation by hospital", BY_HOSPITAL_SHARE, len(facts.sizes), None))
    return noised(tables, facts)


def noised(steps: Shared, facts: Facts) -> list[Step]:
    """Return the steps with the least noise at which together they cost the study's ε."""

    def at(level: float) -> list[Step]:
        return [step.at_noise(level, share, pure=not facts.delta) for step, share in steps]

    return at(
        least_noise(
            lambda level: [step.release for step in at(level)],
            target=facts.epsilon,
            delta=facts.delta,
            guess=1 / (facts.mu if facts.delta else facts.epsilon),
        )
    )


def patient_weight(facts: Facts) -> int:
    """Return how many rows' weight a patient may have in a table of counts.

    A higher bound means more noise, and a lower one takes weight from frequent attenders, who may
    be sicker. This is the bound with the least expected error in the level of risk.
    """
    if not facts.settings.data.patient:
        return 1
    if facts.visits is None:
        return WEIGHT_IF_UNKNOWN
    visits, patients = np.unique_counts(facts.visits)
    bounds, rows = np.arange(1, MAX_WEIGHT + 1), visits * patients
    norms = np.sqrt(visits + ROWS_ALIKE * visits * (visits - 1))
    lost = (1 - bounds[:, None] / norms).clip(0) @ rows / rows.sum()
    total = facts.patients * facts.visits.mean()
    noise = 2.5 * bounds / (facts.mu * math.sqrt(CALIBRATION_SHARES[1]) * total)
    return int(bounds[np.hypot(LEFT_OUT_DIFFER_BY * lost, noise).argmin()])


def _counts(facts: Facts, **fields: Any) -> ClippedStep:
    norm = {} if facts.delta else {"norm": 1}
    return facts.copied(Counts(heads=facts.heads, cells=facts.task.cells, **fields | norm))
