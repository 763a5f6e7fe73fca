"""A student made in two parts: graded votes fit a linear one, and later steps correct it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import pandas as pd

from aggregator.methods.graded import GradedVoting
from aggregator.methods.graded_trainer import GradedTrainer
from aggregator.methods.method import Start, Trainer
from learners.model import Model
from protocols.arrays import Floats, Rows
from protocols.batches import Subset
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload


class CorrectedTrainer(Trainer):
    """`corrector` makes the trainer of the later steps, given the linear student."""

    def __init__(self, start: Start, corrector: Callable[[Start, Model], Trainer]) -> None:
        self._start, self._make_corrector = start, corrector
        linear = GradedVoting().trainer(start)
        assert isinstance(linear, GradedTrainer)
        self._linear = linear
        self.fits_the_loss = self._linear.fits_the_loss

    def request(self, step: Step, place: int) -> Payload:
        return self._part(step).request(step, place)

    def update(self, total: NoisyTotal) -> None:
        self._part(total.step).update(total)

    def student(self) -> Model:
        return self._student

    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        return self._part(total.step).labels(total)

    def queries(self, rounds: Sequence[NoisyTotal]) -> pd.DataFrame | None:
        linear = [each for each in rounds if isinstance(each.step, GradedVoting.steps)]
        return self._linear.queries(linear) if linear else None

    def typical_scores(self) -> Floats:
        def inputs(name: str) -> Rows:
            return Subset.of(self._start.pool.inputs(name), self._linear.pool_rows)

        corrected = self._student.scores_of(inputs, self._start.study.running.device)
        return self._linear.typical_scores() + corrected - self._linear.student().scores_of(inputs)

    def learnt_something(self) -> bool | None:
        return self._corrector.learnt_something() or self._linear.learnt_something()

    def warnings(self) -> list[str]:
        return self._linear.warnings() + self._corrector.warnings()

    def _part(self, step: Step) -> Trainer:
        return self._linear if isinstance(step, GradedVoting.steps) else self._corrector

    @cached_property
    def _corrector(self) -> Trainer:
        return self._make_corrector(self._start, self._linear.student())

    @cached_property
    def _student(self) -> Model:
        return self._corrector.student()
