"""Inference for a label that is one of two classes, one of several, or a list of findings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.classes import Classes, Findings, SeveralClasses, TwoClasses
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, OutcomeKind, Targets
from student import calibration as curves
from student.calibration import Calibration
from student.counts import CountTable, equal_edges
from student.quality.estimate import renoised, resampled_estimate
from student.quality.metrics import risk_scores
from student.quality.quality import Measure, Quality, enough
from student.quality.risk_table import RecordRisks
from student.quality.signals import RankSignal
from student.tasks.tables import Statistic, pooled_table
from student.tasks.task import MAX_NAMED, Evidence, OutcomeModel, Outputs, Task

LEAST_WEIGHT = 0.3  # of the commoner cell in a table, against the rarer

AUROC = Measure(
    "auroc",
    "AUROC",
    "How well patients are ranked by risk: 0.5 is a coin toss and 1 is perfect.",
    chance=0.5,
    limits=(0, 1),
)
AUPRC = Measure(
    "auprc",
    "AUPRC",
    "The positive predictive value, averaged over thresholds. Higher is better.",
    limits=(0, 1),
)
ACCURACY = Measure(
    "accuracy",
    "Accuracy",
    "How often the likelier answer is right. A rare outcome flatters it.",
    limits=(0, 1),
)
BRIER = Measure(
    "brier",
    "Brier score",
    "The squared error of the predicted risks. Lower is better.",
    limits=(0, 1),
)
CALIBRATION_ERROR = Measure(
    "calibration_error",
    "Calibration error",
    "How far predicted risks are from observed rates, on average. Lower is better.",
    limits=(0, 1),
)


class ClassTask(Task):
    """Two classes. Each head has its own curve from its score to its risk, and its own threshold."""

    Kind: ClassVar[type[OutcomeKind]] = TwoClasses
    kind: Classes
    measures = (AUROC, AUPRC, ACCURACY, BRIER, CALIBRATION_ERROR)
    signal = RankSignal()
    linear_name = "logistic"
    effect = "the log odds"
    effect_name = "odds ratio"
    rule = "a class when its probability is above"

    def count_weights(self, baseline: Floats | None, *, repeated: bool) -> tuple[Floats, Floats]:
        """A rate depends less on its commoner count, so that gets less of a patient's weight."""
        if (heads := len(self.outcome.heads)) > 1:
            present = np.arange(heads) < self.most_present(baseline)
            return np.tile([LEAST_WEIGHT, 1], (heads, 1)), self.kind.counts(present[None])[0]
        if not repeated or baseline is None:
            return np.ones((1, 2)), np.array([[0.0, 1.0]])
        weights = np.sqrt(baseline.min() / baseline).clip(LEAST_WEIGHT)
        return weights, np.eye(2)[[weights.argmax()]]

    def trend(self, banded: CountTable) -> float:
        return float(curves.trend(banded).max())

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        overall, found = pooled_table(tables), []
        for head, (counts,), noise in zip(
            self.outcome.heads, overall.counts, overall.variance, strict=True
        ):
            both = counts, renoised(counts, noise, generator)
            rates = (each[..., 1] / each.sum(axis=-1).clip(1) for each in both)
            found.append(Statistic("share", head, resampled_estimate(*rates)))
        return found

    def calibration_edges(self, scores: Floats, bands: int, baseline: Floats) -> Floats:
        """Bands are narrower where the outcome is least certain, for there the counts say most."""
        level = np.log(baseline[:, 1] / baseline[:, 0])
        risks = special.expit(scores - scores.mean(axis=0) + level)
        return equal_edges(scores, bands, np.sqrt(risks * (1 - risks)) + 1e-9)

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if not tables:
            return Calibration.none(scores.shape[1])
        # The overall counts are of the same rows, so they show part of the bands' noise.
        last = tables[-1]
        excess = last.counts.sum(axis=1, keepdims=True) - pooled_table(tables).counts
        counts = last.counts - excess / last.counts.shape[1]
        return curves.calibrate(scores, replace(last, counts=counts), fitted=fitted)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if not enough(self.kind.counts(targets).sum(axis=0)):
            raise InputError(
                f"Recalibration needs at least {ENOUGH_TO_JUDGE} records of each class."
            )
        return curves.calibrate_on(scores, targets.astype(float))

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> Outputs:
        risks = [special.expit(calibration.curve(head, own)) for head, own in enumerate(scores)]
        named = zip(self.outcome.classes, self.kind.class_columns(risks), strict=True)
        return {f"p_{name}": risk for name, risk in named}

    def probabilities(self, scores: Floats, calibration: Calibration) -> Floats:
        """Return (rows, classes), in the order of the outcome's classes."""
        return self.kind.probabilities(calibration.risks(scores))

    def chosen(self, probabilities: Floats, thresholds: Floats) -> Bools:
        """Mark each row's class: that whose probability is furthest above its (classes,) threshold."""
        best = (probabilities / thresholds.clip(1e-9)).argmax(axis=1)
        return np.asarray(best[:, None] == np.arange(len(thresholds)))

    def predicted(self, scores: Floats, calibration: Calibration) -> NDArray[Any]:
        chosen = self._operating(self.probabilities(scores, calibration), calibration)
        return np.asarray(self.labels[chosen.argmax(axis=1)])

    def predictions(self, scores: Floats, calibration: Calibration) -> pd.DataFrame:
        table = super().predictions(scores, calibration)
        named = self._named(self._operating(table.to_numpy(), calibration))
        return table.assign(prediction=pd.Series(named, dtype="str"))

    def evaluate(
        self, targets: Targets, outputs: Outputs, patients: Ints, calibration: Calibration | None
    ) -> list[Quality]:
        heads, probabilities = self.outcome.heads, np.column_stack(list(outputs.values()))
        flagged = self._operating(probabilities, calibration) if calibration else None
        found, rows = [], len(targets)
        for at, head in enumerate(heads, -len(heads)):  # Two classes' head is the last column.
            truth, point = targets[:, at], {}
            if not enough(np.array([truth.sum(), (~truth).sum()])):
                found.append(Quality(head=head, rows=rows))
                continue
            if flagged is not None:
                point["sensitivity"] = flagged[truth, at].mean()
                point["specificity"] = 1 - flagged[~truth, at].mean()
            risks = RecordRisks.of(probabilities[:, at], truth, patients)
            found.append(Quality.of_risks(head, rows, risks, **point))
        return found

    def score(self, targets: Targets, outputs: Outputs) -> dict[str, float]:
        """Several heads are scored one at a time and averaged, and their best and worst added."""
        probabilities, heads = np.column_stack(list(outputs.values())), len(self.outcome.heads)
        each = pd.DataFrame(map(risk_scores, targets.T, probabilities[:, -heads:].T))
        scores = {str(name): float(value) for name, value in each.mean().items()}
        scores["accuracy"] = self._accuracy(targets, probabilities)
        if heads > 1:
            scores |= {"best_auroc": each["auroc"].max(), "worst_auroc": each["auroc"].min()}
        return scores

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        targets = np.tile([[False], [True]], (len(evidence.scores), 1, 1))
        return lambda logits, _: (targets, special.expit(np.outer(logits, [-1, 1])))

    def outcome_text(self, label: str) -> str:
        return f"“{label}” ({', '.join(self.outcome.classes[:MAX_NAMED])})"

    def operating_point(self, calibration: Calibration) -> str:
        points = zip(self.outcome.heads, calibration.threshold, strict=True)
        listed = ", ".join(f"{threshold:.1%} for “{head}”" for head, threshold in points)
        return f"The student predicts {self.rule} {listed}."

    def headline(self, overall: Sequence[Quality]) -> str:
        if len(self.outcome.heads) > 1:
            mean = np.mean([each.auroc.value for each in overall if each.auroc])
            return f"the student's mean AUROC over the classes is {mean:.3f}."
        return (
            f"the student's AUROC is {overall[0].auroc:.3f}, and its risks are off by "
            f"{overall[0].calibration_error:.3f} on average."
        )

    def _operating(self, probabilities: Floats, calibration: Calibration) -> Bools:
        """Return what is `chosen` at the calibration's thresholds."""
        (thresholds,) = self.kind.probabilities(np.array([calibration.threshold]))
        return self.chosen(probabilities, thresholds)

    def _named(self, chosen: Bools) -> list[str]:
        return list(np.array(self.outcome.classes, object)[chosen.argmax(axis=1)])

    def _accuracy(self, targets: Targets, probabilities: Floats) -> float:
        truth = self.kind.probabilities(targets.astype(float)).argmax(axis=1)
        return float((probabilities.argmax(axis=1) == truth).mean())

    def most_present(self, baseline: Floats | None) -> int:
        """Return how many of its heads the largest usual row has."""
        return 1


class SeveralClassTask(ClassTask):
    Kind = SeveralClasses
    rule = "the class whose probability is the largest multiple of its threshold:"


class FindingsTask(ClassTask):
    """Each finding is chosen on its own."""

    Kind = Findings

    def chosen(self, probabilities: Floats, thresholds: Floats) -> Bools:
        return probabilities > thresholds

    def predicted(self, scores: Floats, calibration: Calibration) -> NDArray[Any]:
        chosen = self._operating(self.probabilities(scores, calibration), calibration)
        return chosen[:, np.argsort(self.labels)].astype(int)

    def _named(self, chosen: Bools) -> list[str]:
        findings, mark = np.array(self.outcome.classes, object), self.outcome.separator or ""
        return [mark.join(findings[row]) for row in chosen]

    def _accuracy(self, targets: Targets, probabilities: Floats) -> float:
        return float(((probabilities > 0.5) == targets).mean())

    def most_present(self, baseline: Floats | None) -> int:
        if baseline is None:
            return len(self.outcome.heads)
        return math.ceil(2 * float(baseline[:, 1].sum()) + 3)
