"""A label that is one of two classes, one of several, or a list of findings."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from learners.model import class_probabilities
from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records.outcome import CLASSES, Outcome
from protocols.records.records import Records
from protocols.study.settings import Settings
from student import calibration as curves
from student.calibration import Calibration
from student.counts import CountTable, band_of, equal_edges
from student.quality import metrics
from student.quality.quality import MIN_PER_CLASS, Estimate, Quality
from student.quality.risk_table import RecordRisks
from student.quality.validation import banded_quality, renoised, resampled_estimate
from student.tasks.tables import Statistic, pooled_table
from student.tasks.task import Evidence, OutcomeModel, Targets, Task

LEAST_WEIGHT = 0.3  # of the commoner cell in a table, against the rarer
EXP_STEPS = 2**30


class Classes(Task):
    """Each head is a yes-or-no question. Several classes share a softmax; findings do not."""

    name = CLASSES
    has_classes = True
    effect = "the log odds"
    effect_name = "odds ratio"
    cells = 2

    @classmethod
    def declare(cls, settings: Settings, pool: Records | None) -> Outcome:
        data = settings.data
        return Outcome.declare(
            data.classes, label=settings.label, positive=data.positive, separator=data.findings
        )

    @property
    def separate_outputs(self) -> bool:
        return self.outcome.multi_label

    @property
    def _softmax(self) -> bool:
        return not (self.outcome.binary or self.outcome.multi_label)

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        return self.outcome.read(records.column(label), records.source)

    def events(self, targets: Targets) -> Bools:
        return targets

    def counts(self, targets: Targets) -> Floats:
        return np.stack([~targets, targets], axis=2).astype(float)

    def count_weights(self, baseline: Floats | None, *, repeated: bool) -> tuple[Floats, Floats]:
        """A rate depends less on its commoner count, so that gets less of a patient's weight."""
        heads = len(self.outcome.heads)
        if heads == 1 and not (repeated and baseline is not None):
            return np.ones((1, 2)), np.array([[0.0, 1.0]])
        if heads == 1 and baseline is not None:
            weights = np.sqrt(baseline.min() / baseline).clip(LEAST_WEIGHT)
            return weights, np.eye(2)[[weights.argmax()]]
        findings = heads if baseline is None else math.ceil(2 * baseline[:, 1].sum() + 3)
        present = np.arange(heads) < (1 if self._softmax else findings)
        return np.tile([LEAST_WEIGHT, 1], (heads, 1)), self.counts(present[None])[0]

    def first_logits(self, baseline: Floats) -> Floats:
        if self._softmax:
            return np.asarray(np.log(baseline[:, 1]) - np.log(baseline[:, 1]).mean())
        return np.asarray(np.log(baseline[:, 1] / baseline[:, 0]))

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        return np.asarray(targets - self._risks(logits))

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        # Classes move together, which steepens each: exactly by this much when all are alike.
        risks, classes = self._risks(logits), logits.shape[1]
        return risks * (1 - risks) * (classes / (classes - 1) if self._softmax else 1)

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        if self._softmax:
            drawn = logits + generator.gumbel(size=logits.shape)
            return np.asarray(drawn == drawn.max(axis=1, keepdims=True))
        return generator.logistic(size=logits.shape) < logits

    def _risks(self, logits: Floats) -> Floats:
        """SciPy's functions treat every entry alike, and whole numbers add up in any order."""
        if not self._softmax:
            return np.asarray(special.expit(logits))
        powers = special.exp2((logits - logits.max(axis=1, keepdims=True)) * math.log2(math.e))
        powers = np.rint(EXP_STEPS * powers)
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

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
        return curves.calibrate(scores, tables[-1], fitted=fitted)

    def trend(self, banded: CountTable) -> float:
        return float(curves.trend(banded).max())

    def probabilities(self, scores: Floats, calibration: Calibration) -> Floats:
        """Return (rows, classes), in the order of the outcome's classes."""
        return class_probabilities(calibration.risks(scores), multi_label=self.outcome.multi_label)

    def chosen(self, probabilities: Floats, calibration: Calibration) -> Bools:
        """Mark the findings above their thresholds, or the class that is furthest above its own."""
        multi_label = self.outcome.multi_label
        thresholds = class_probabilities(np.array([calibration.threshold]), multi_label=multi_label)
        lift = probabilities / thresholds.clip(1e-9)
        return np.asarray(lift > 1 if multi_label else np.eye(lift.shape[1])[lift.argmax(1)] > 0)

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> dict[str, Floats]:
        risks = [special.expit(calibration.curve(head, own)) for head, own in enumerate(scores)]
        if self.outcome.binary:
            risks = [1 - risks[0], risks[0]]
        elif self._softmax:
            risks = [np.maximum(risk, 1e-12) for risk in risks]
            total = sum(risks)
            risks = [risk / total for risk in risks]
        return {f"p_{name}": risk for name, risk in zip(self.outcome.classes, risks, strict=True)}

    def predictions(self, scores: Floats, calibration: Calibration) -> pd.DataFrame:
        probabilities = self.probabilities(scores, calibration)
        chosen, classes = (
            self.chosen(probabilities, calibration),
            np.array(self.outcome.classes, object),
        )
        if self.outcome.separator:
            prediction = [self.outcome.separator.join(classes[row]) for row in chosen]
        else:
            prediction = classes[chosen.argmax(axis=1)].tolist()
        table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
        return table.assign(prediction=pd.Series(prediction, dtype="str"))

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if min(targets.sum(axis=0).min(), (~targets).sum(axis=0).min()) < MIN_PER_CLASS:
            raise InputError(f"Recalibration needs at least {MIN_PER_CLASS} records of each class.")
        return curves.calibrate_on(scores, targets.astype(float))

    def operating_point(self, calibration: Calibration) -> str:
        points = zip(self.outcome.heads, calibration.threshold, strict=True)
        listed = ", ".join(f"{threshold:.1%} for “{head}”" for head, threshold in points)
        if self._softmax:
            rule = "the class whose probability is the largest multiple of its threshold:"
        else:
            rule = "a class when its probability is above"
        return f"The student predicts {rule} {listed}."

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        targets = np.tile([[False], [True]], (len(evidence.scores), 1, 1))
        return lambda logits, _: (targets, special.expit(np.outer(logits, [-1, 1])))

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

    def evaluate(
        self, targets: Targets, scores: Floats, calibration: Calibration, patients: Ints
    ) -> list[Quality]:
        heads, probabilities = self.outcome.heads, self.probabilities(scores, calibration)
        risks = probabilities[:, -len(heads) :].T
        flagged = self.chosen(probabilities, calibration)[:, -len(heads) :].T
        own = zip(heads, targets.T, risks, flagged, strict=True)
        return [_quality(*each, patients) for each in own]

    def validate(
        self,
        table: CountTable,
        scores: Floats,
        calibration: Calibration,
        generator: np.random.Generator,
    ) -> list[Quality]:
        typical = zip(calibration.risks(scores).T, band_of(scores, table.edges).T, strict=True)
        heads = zip(self.outcome.heads, table.counts, table.variance, typical, strict=True)
        return [banded_quality(*each, generator) for each in heads]

    def headline(self, overall: Sequence[Quality]) -> str:
        if len(self.outcome.heads) > 1:
            mean = np.mean([each.auroc.value for each in overall if each.auroc])
            return f"the student's mean AUROC over the classes is {mean:.3f}."
        return (
            f"the student's AUROC is {overall[0].auroc:.3f}, and its risks are off by "
            f"{overall[0].calibration_error:.3f} on average."
        )

    def beats_chance(self, quality: Quality) -> bool:
        return bool(quality.auroc and quality.auroc.low > 0.5)


def _quality(head: str, truth: Bools, risk: Floats, flagged: Bools, patients: Ints) -> Quality:
    if min(truth.sum(), (~truth).sum()) < MIN_PER_CLASS:
        return Quality(head=head, rows=len(truth))
    predicted, observed, _ = metrics.risk_bands(truth, risk)
    return Quality(
        head=head,
        rows=len(truth),
        auroc=Estimate.of(*metrics.auroc_with_terms(truth, risk), patients),
        predicted=risk.mean(),
        observed=Estimate.of(truth.mean(), (truth - truth.mean()) / len(truth), patients),
        calibration_error=metrics.calibration_error(truth, risk),
        sensitivity=flagged[truth].mean(),
        specificity=1 - flagged[~truth].mean(),
        curve=list(zip(predicted.tolist(), observed.tolist(), strict=True)),
        risks=RecordRisks.of(risk, truth, patients),
    )
