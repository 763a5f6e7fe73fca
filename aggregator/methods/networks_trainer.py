"""Graded votes for a network at the aggregator: the rounds that correct a linear student."""

import math

import numpy as np
import pandas as pd

from aggregator.methods.method import Start, Trainer
from learners.model import Model
from learners.specs import LINEAR, model_spec
from protocols.batches import Subset
from protocols.study.methods.networks import CHECKS, NetworkVotes
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload
from student.graded.network_fit import NetworkFit
from student.tasks import task_of
from student.training.ridge import nearest_linear

RADIUS = 0.1  # a step's length in the Fisher metric
FULL_SIGNAL = (
    10_000  # patients over the noise of all rounds together. With less, steps are shorter.
)
MAX_POOL_ROWS = 6_000


class NetworkTrainer(Trainer):
    def __init__(self, start: Start, base: Model) -> None:
        assert start.baseline is not None
        self._study, self._pool, self._base = start.study, start.pool.inputs, base
        outcome = start.study.outcome
        self._fit = NetworkFit(
            task_of(outcome),
            start.pool.encoder.architecture(start.study.method.teacher_model, outcome),
            base,
            pool=self._pool,
            baseline=start.baseline,
            device=start.study.running.device,
        )

    def request(self, step: Step, place: int) -> Payload:
        return Payload(self._fit.request().content())

    def update(self, total: NoisyTotal) -> None:
        """Steps shorten over the second half of the rounds."""
        places = [at for at, step in enumerate(self._study.plan) if isinstance(step, NetworkVotes)]
        signal = total.coverage * self._study.patients * math.sqrt(len(places) / total.variance)
        to_come = sum(at > total.request.release for at in places) / len(places)
        radius = RADIUS * math.sqrt(min(1, signal / FULL_SIGNAL)) * min(1, 2 * to_come)
        self._fit.learn(total.request, total.values, total.variance, radius=radius)

    def student(self) -> Model:
        """Return the corrected student. A linear one takes the part of the correction that it can."""
        model, size = self._fit.student(), len(self._pool(LINEAR))
        if not model_spec(self._study.student_model).linear:
            return model
        if not model.share:
            return self._base
        rows = np.arange(0, size, math.ceil(size / MAX_POOL_ROWS))
        inputs = Subset.of(self._pool(model.architecture.name), rows)
        correction = model.share * model.logits(inputs, self._study.running.device)
        return nearest_linear(self._base, self._pool(LINEAR)[rows], correction)

    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        margin = total.values[-CHECKS]
        columns = {
            "question": "network",
            "about": "",
            "pool_row": pd.array([None], "Int64"),
            "label": "higher" if margin > 0 else "lower",
            "margin": round(margin, 3),
        }
        return pd.DataFrame(columns)

    def learnt_something(self) -> bool:
        return self._fit.student().share > 0

    def warnings(self) -> list[str]:
        return [
            f"The votes do not show that the {self._study.method.teacher_model} network adds anything "
            "to the linear student, so the student leaves its correction out."
        ] * (not self.learnt_something())
