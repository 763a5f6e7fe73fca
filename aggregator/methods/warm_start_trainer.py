"""Rank votes from teachers that each learnt a correction to the same linear student.

Each query's reference is drawn evenly from ±`SPAN`. So the share of teachers above it is an unbiased
measure of their mean correction, and how evenly they split shows how far they disagree. The student
takes as much of the mean as their disagreement cannot explain.
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from aggregator.methods.ensemble_trainer import EnsembleTrainer
from aggregator.methods.method import Start
from learners.model import BASE, Model, head_logits, head_scores, output_errors
from learners.specs import StackedSpec
from protocols.arrays import Floats
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.request import nested
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload
from student.training.fitting import prior_model
from student.training.ridge import Ridge, applied, nearest_linear

SPAN = 1.0  # in log odds
DOUBT = 1.5  # times the variance that chance alone would give the teachers' mean correction


class WarmTrainer(EnsembleTrainer):
    def __init__(self, start: Start, base: Model) -> None:
        super().__init__(start)
        self._base, nothing = base, np.zeros_like(self._prior)
        self._models = replace(self._models, prior=nothing)
        self._unmoved = head_scores(nothing[None], multi_label=self._teacher.multi_label)
        self._moves: Floats = np.zeros((0, self._unmoved.shape[1]))
        self._chance: list[float] = []

    def request(self, step: Step, place: int) -> Payload:
        base = nested(BASE, self._base.weights)
        if not isinstance(step, Votes):
            return Payload(self._optimizer(averaged=1).content | base)
        rows, plain = self._used[self._choose(step.queries)], self._study.method.teachers == "plain"
        start = self._models.head_start(self._teacher) if plain else None
        asked = VotesRequest(
            self._pool(self._teacher.name)[rows],
            start=start.weights if start else {},
            reference=self._unmoved + self._generator.uniform(-SPAN, SPAN, step.shape[:2]),
        )
        return Payload(asked.content() | (base if plain else {}), rows)

    def update(self, total: NoisyTotal) -> None:
        if not isinstance(total.step, Votes) or total.pool_rows is None:
            return
        voters = max(float(total.values.sum(axis=2).mean()), 1)
        leads = np.diff(total.values, axis=2)[..., 0] / voters
        # What the references alone explain is known, so it need not be left as noise.
        references = total.request.content["reference"] - self._unmoved
        moves = SPAN * leads + references * np.mean(-SPAN * leads * references) * 3 / SPAN**2
        self._asked = np.r_[self._asked, np.searchsorted(self._used, total.pool_rows)]
        self._moves = np.r_[self._moves, moves]
        # Two teachers fall on opposite sides of a reference as often as they are far apart.
        split = 1 - np.square(leads).mean() + 2 * total.variance / voters**2
        teachers = max(2, round(self._study.teachers * total.coverage))
        apart = SPAN * max(split, 0) * teachers / (teachers - 1)
        self._chance.append(
            math.pi / 4 * apart**2 / teachers if self._study.teachers > 1 else np.inf
        )

    def student(self) -> Model:
        correction, student = self._correction(), self._student
        size = float(correction.std())
        if student.spec.linear or not isinstance(student.spec, StackedSpec):
            return nearest_linear(self._base, self._features, correction) if size else self._base
        if not size:
            return prior_model(student, self._models.prior, {}).correcting(self._base, 0)
        network = self._models.taught(student, correction / size, np.ones(len(correction)))
        return network.correcting(self._base, size)

    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        table = super().labels(total)
        return table.astype(dict.fromkeys(table.filter(like="count_"), "Int64"))

    def warnings(self) -> list[str]:
        return []

    def _correction(self) -> Floats:
        """Return (pool rows, outputs): what to add to the linear student's logits."""
        outputs, heads = self._teacher.outputs, self._moves.shape[1]
        if not self._chance:
            return np.zeros((len(self._features), outputs))
        moves = applied(Ridge.of(self._features[self._asked]).fit(self._moves), self._features)
        # Clipping makes all teachers shift and stretch the scores alike. That is calibration's job.
        logits = head_logits(self._base.logits(self._features), heads)
        for own, scores in zip(moves.T, logits.T, strict=True):
            design = np.column_stack([np.ones(len(scores)), scores])
            own -= design @ np.linalg.lstsq(design, own)[0]
        kept = max(0, 1 - DOUBT * np.mean(self._chance) / (moves.var() + 1e-12))
        return np.asarray(kept * output_errors(moves, outputs) / (1 + (outputs > heads)))
