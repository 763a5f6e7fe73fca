"""Graded votes on several classes of images, whose student has too many weights for a filter."""

import math
from functools import cached_property

from aggregator.budget import Facts
from aggregator.methods.graded_trainer import GradedTrainer
from learners.model import Model, head_scores
from protocols.arrays import Floats
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.study.methods.graded import GradedVotes
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.graded.descent import Descent
from student.tasks import task_of

IMAGE_ROUNDS = 16
MIN_PATIENTS = 200  # for one head, at a signal-to-noise ratio μ of 1


def descends(encoding: Encoding, outcome: Outcome) -> bool:
    """Return whether these are images of several classes."""
    return (
        bool(encoding.images) and len(outcome.heads) > 1 and not task_of(outcome).separate_outputs
    )


def too_few_images(facts: Facts) -> list[str]:
    """Return a warning if the noise will drown even classes that are easy to tell apart."""
    needed = float(f"{MIN_PATIENTS * math.sqrt(facts.heads) / facts.mu:.2g}")
    return [
        f"The data is too small for this budget. At ε = {facts.epsilon:g}, even images that are easy "
        f"to tell apart need about {needed:,.0f} patients, and there are about {facts.patients:,}. "
        "Do not use the student before scoring it on labelled records."
    ] * (facts.patients < needed)


class ImageTrainer(GradedTrainer):
    """The steps before the rounds are those of tables. The rounds are a `Descent`."""

    fits_the_loss = False  # Clipped residuals and self-training both overstate the odds.

    @staticmethod
    def suits(study: Study) -> bool:
        """Return whether the study `descends`, with a query for every feature in every round."""
        rounds = (step for step in study.plan if isinstance(step, GradedVotes))
        return descends(study.encoding, study.outcome) and all(step.diagonal for step in rounds)

    def request(self, step: Step, place: int) -> Payload:  # type: ignore[override]
        if isinstance(step, GradedVotes):
            return Payload(self._descent.request().content())
        return super().request(step, place)

    def update(self, total: NoisyTotal) -> None:
        if isinstance(total.step, GradedVotes):
            self._descent.learn(total.values, total.variance, total.coverage)
        else:
            super().update(total)

    def student(self) -> Model:
        return Model.linear(self._architecture, self._descent.weights)

    def typical_scores(self) -> Floats:
        return head_scores(self._descent.logits, multi_label=False)

    def degrees_of_freedom(self) -> float:
        return 0.0

    def learnt_something(self) -> bool | None:  # type: ignore[override]
        return None

    def warnings(self) -> list[str]:
        return []

    @cached_property
    def _descent(self) -> Descent:
        return Descent(
            self._features,
            self._features.mean(axis=0) + self._shift.mean,
            baseline=self._baseline,
            first_logits=self._task.first_logits(self._baseline),
            rows=self._start.rows,
            rounds=sum(isinstance(step, GradedVotes) for step in self._study.plan),
        )
