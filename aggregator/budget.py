"""Sharing the budget among a study's steps, from public facts alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from learners.architecture import Architecture
from learners.encoder import Encoder
from learners.specs import LINEAR
from protocols.arrays import Ints
from protocols.privacy.accounting import gaussian_budget, least_noise
from protocols.privacy.releases import Mechanism
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category
from protocols.study.settings import Settings
from protocols.study.steps import ClippedStep, Step
from student.tasks import Task
from student.tuning import Tuning

MAX_WEIGHT = 100
MASKED_HOSPITALS = 50  # with whom a hospital's masks cost as much as its noise
LEAST_COPIES = 4
RISK_NOISE = 2.5  # the deviation of a table's level of risk, in that of one count over the rows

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
    def features(self) -> int:
        """How many the linear student reads."""
        return Encoder(self.encoding).architecture(LINEAR, self.task.outcome).features

    @property
    def teacher(self) -> Architecture:
        model = self.settings.method.teacher_model
        return Encoder(self.encoding).architecture(model, self.task.outcome)

    @property
    def noise(self) -> Mechanism:
        gaussian = self.settings.method.mechanism in ("skellam", "gnmax")
        return "skellam" if gaussian else "discrete_laplace"

    def copied(self, step: ClippedStep) -> ClippedStep:
        """Return the step with as many copies as are useful, and cheap to noise and to mask."""
        if step.noise == "skellam" or not self.delta:
            return step
        hospitals = len(self.sizes)
        draws = step.size * hospitals * (1 + hospitals / MASKED_HOSPITALS)
        affordable = max(int(self.tuning.most_noise_draws / draws), LEAST_COPIES)
        copies = math.isqrt(min(affordable, self.tuning.most_copies)) ** 2
        return step.model_copy(update={"copies": copies})


def noised(steps: Shared, facts: Facts) -> list[Step]:
    """Return the steps with the least noise at which together they cost the study's ε."""
    if not steps:
        return []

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
    be sicker. This is the bound with the least expected error in the level of risk. Most of a
    patient's rows fall in one cell, so their weights add up in full.
    """
    tuning = facts.tuning
    if not facts.settings.data.patient or facts.task.kind.splits_patients:
        return 1
    if facts.visits is None:
        return tuning.default_rows
    visits, patients = np.unique_counts(facts.visits)
    bounds, rows = np.arange(1, MAX_WEIGHT + 1), visits * patients
    lost = (1 - bounds[:, None] / visits).clip(0) @ rows / rows.sum()
    total = facts.patients * facts.visits.mean()
    noise = RISK_NOISE * bounds / (facts.mu * math.sqrt(max(tuning.calibration_shares)) * total)
    return int(bounds[np.hypot(tuning.attender_risk * lost, noise).argmin()])
