"""The stage that scores a model privately: the study's own on held-out patients, or `--validate`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning, Taught
from aggregator.methods.stage import Released, Stage
from aggregator.validated import STUDENT, earlier_student, student_digest
from learners.encoder import Encoder
from learners.model import Model
from learners.specs import LINEAR
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.outcomes.scoring import Subject
from protocols.study.methods.validation import (
    Survey,
    ValidationRequest,
    ValidationStep,
    ValidationSums,
)
from protocols.study.steps import Counts, Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.quality.quality import Quality, group_names
from student.validation import validator_of
from student.validation.bands import BANDS
from student.validation.fit import CURVES, ValidationFit
from student.validation.validator import Predictor, Validator

SURVEY_SIGNAL = 600  # A survey's share for two cells: the square of this, over patients × μ
SURVEY_SHARES = 0.04, 0.1
# Of what the surveys leave. These are ratios among the steps that the study has.
SMOOTH, AIMED, BY_GROUP, BY_HOSPITAL = 0.5, 0.5, 1.0, 2.0


class Validation(Stage):
    """See `student.validation.fit`. Groups and hospitals each have smooth sums of their own."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        method, own = facts.settings.method, validator_of(facts.task)
        patients = sum(facts.sizes) * (1 if method.validate else method.validation)
        if not own and (method.validate or method.by_hospital):
            raise InputError("--validate and --by-hospital do not serve a plug-in outcome.")
        if method.by_hospital and not (patients and method.mechanism in ("laplace", "skellam")):
            raise InputError(
                "--by-hospital scores the student on each hospital's held-out patients. Hold some "
                "out, as with --validation 0.2, and let the hospitals add the noise."
            )
        if not (own and patients):
            return []
        column = method.validate not in (None, STUDENT)
        subject: Subject = "column" if column else "earlier" if method.validate else "own"
        common: dict[str, Any] = {
            "subject": subject,
            "rankings": own.scoring.rankings(subject),
            "bands": BANDS,
            "cells": own.scoring.cells,
            "noise": facts.noise,
            "norm": 2 if facts.delta else 1,
        }
        if method.validate == STUDENT:
            common["student"] = student_digest(earlier_student(facts.settings))
        smooth = ValidationSums(
            **common, sums=CURVES * own.shapes(np.ones(common["cells"])).shape[1]
        )
        sums = [(smooth, SMOOTH), (ValidationSums(**common, sums=own.aims, aimed=True), AIMED)]
        for group in facts.groups:
            sums.append((smooth.model_copy(update={"group": group}), BY_GROUP / len(facts.groups)))
        if method.by_hospital:
            sums.append((smooth.model_copy(update={"by_hospital": True}), BY_HOSPITAL))
        needed = math.sqrt(common["cells"] / 2) * (SURVEY_SIGNAL / (patients * facts.mu)) ** 2
        each = float(np.clip(needed, *SURVEY_SHARES))
        surveys = [(Survey(**common), each)] * (3 if column else 2)
        scale = (1 - each * len(surveys)) / sum(share for _, share in sums)
        planned = [*surveys, *((step, scale * share) for step, share in sums)]
        return [(facts.copied(step), share) for step, share in planned]

    def run(self, learning: Learning, released: Released) -> None:
        study = learning.study
        if any(step.held_out for step in study.steps(Counts).values()):
            learning.warnings.append(
                "An earlier release planned this study's validation, which is no longer asked for. "
                "Score the student in a new study, with --validate."
            )
        first, own = next(iter(study.steps(Survey).values()), None), validator_of(learning.task)
        if not (first and own):
            return
        if first.subject == "earlier":
            _take_student(learning, first)
        asking = _Asking(learning, released, first, own)
        if asking.surveys() and (everyone := asking.everyone()):
            predictor = asking.fit.predictor()
            qualities = own.qualities(asking.fit.tables, predictor)
            learning.validation += _named(qualities, "", everyone)
            asking.groups(predictor)
            if study.method.validate:
                learning.counted = everyone.request.absent, asking.fit.patients()
                _recalibrate(learning, asking.fit, predictor, qualities)
        elif study.method.validate:
            raise InputError("A release that the validation needs was lost, so it has no results.")

    def sentence(self, study: Study) -> str:
        if not study.steps(Survey):
            return ""
        return (
            "For validation, the hospitals released noisy counts of scores and of outcomes, and sums "
            "of outcomes weighted by the score. The measures come from the log-linear table that "
            "best explains those."
        )


class _Asking:
    """The requests of one validation, and what is done with their totals."""

    def __init__(
        self, learning: Learning, released: Released, first: Survey, own: Validator
    ) -> None:
        self._learning, self._released, column = learning, released, first.subject == "column"
        study, self._student = learning.study, {} if column else learning.model.weights
        self.fit = ValidationFit(
            own,
            first,
            None if column else learning.calibration,
            repeated=bool(study.data.patient) and not learning.task.kind.splits_patients,
        )
        self._surveyed: tuple[int, ...] | None = None

    def surveys(self) -> bool:
        """Ask for the surveys, and return whether any came."""
        fit, learning = self.fit, self._learning

        def request(step: Survey, place: int) -> Payload:
            return self._payload([each.edges for each in fit.next_bands()], fit.survey_weights())

        for total in self._released(learning.study.steps(Survey), request):
            fit.add_survey(self._weights(total), total.values, total.variance)
            self._surveyed = total.request.absent
        if fit.unscored:
            learning.warnings.append(
                f"About {fit.unscored:.0%} of the {learning.study.unit}s have no score, and are left "
                "out of the validation."
            )
        return self._surveyed is not None

    def everyone(self) -> NoisyTotal[ValidationSums] | None:
        """Ask for everyone's sums, and return the smooth ones. Only the same hospitals' are joined."""
        smooth = None
        for total in self._sums(lambda step: not (step.aimed or step.group or step.by_hospital)):
            smooth = total
            if total.request.absent != self._surveyed:
                self.fit.forget_margins()
            self.fit.add_sums(self._weights(total), total.values[:, 0], total.variance)
        for total in self._sums(lambda step: step.aimed and smooth):
            if smooth and total.request.absent == smooth.request.absent:
                self.fit.add_sums(self._weights(total), total.values[:, 0], total.variance)
        return smooth

    def groups(self, predictor: Predictor) -> None:
        learning = self._learning
        for total in self._sums(lambda step: step.group or step.by_hospital):
            weights = self._weights(total)
            if group := total.step.group:
                names, values, found = group_names(group), total.values.swapaxes(0, 1), "validation"
                other = self.fit.group_share(weights, values[-1], total.variance)
                if other.low <= other.value / 2:  # about four deviations: it may well not exist
                    names, values = names[:-1], values[:-1]
            else:
                names = [each.name for each in learning.study.taking_part(total.request.absent)]
                values, found = total.values[:, :, 0], "by_hospital"
            for name, own in zip(names, values, strict=True):
                qualities = self.fit.group_qualities(weights, own, total.variance, predictor)
                getattr(learning, found).extend(_named(qualities, name, total))

    def _sums(
        self, wanted: Callable[[ValidationSums], object]
    ) -> Iterator[NoisyTotal[ValidationSums]]:
        fit, study = self.fit, self._learning.study

        def request(step: ValidationSums, place: int) -> Payload:
            variance = step.variance(len(study.hospitals), study.honest_hospitals)
            weights = fit.aimed_weights(variance) if step.aimed else fit.smooth_weights()
            return self._payload([each.edges for each in fit.bands], weights)

        steps = study.steps(ValidationSums).items()
        return self._released({place: step for place, step in steps if wanted(step)}, request)

    def _payload(self, edges: list[Floats], weights: Floats) -> Payload:
        fit = self.fit
        asked = ValidationRequest(self._student, fit.public, np.array(edges), weights, fit.bound)
        return Payload(asked.content())

    def _weights(self, total: NoisyTotal[ValidationStep]) -> Floats:
        return ValidationRequest.read(total.request, total.step, len(self.fit.public)).weights


def _named(qualities: list[Quality], group: str, total: NoisyTotal[Step]) -> list[Quality]:
    named = {"group": group, "absent": total.request.absent}
    return [each.model_copy(update=named) for each in qualities]


def _take_student(learning: Learning, step: ValidationStep) -> None:
    study, student = learning.study, earlier_student(learning.study)
    if student_digest(student) != step.student:
        raise InputError(
            f"The student in {study.files.student} is not the one that the study was drafted for. "
            "Put that one back."
        )
    learning.pool.encoder = Encoder(study.encoding, student.learnt, study.running.device)
    learning.calibration = student.description.calibration
    learning.taught = _untaught(student.model)


def _recalibrate(
    learning: Learning, fit: ValidationFit, predictor: Predictor, qualities: list[Quality]
) -> None:
    """Make the study's student: the earlier one or the column, calibrated to these patients."""
    judged = any(each.judged for each in qualities)
    if column := predictor.column:
        learning.pool.refit({"0": np.array([column.knots, column.levels])})
        architecture = learning.pool.encoder.architecture(LINEAR, learning.study.outcome)
        rows = np.column_stack([np.zeros_like(column.weights), column.weights])
        learning.taught = _untaught(Model.linear(architecture, rows))
        learning.calibration = predictor.calibration
        if (risks := qualities[0].risks) and not predictor.stated:
            learning.cutoffs = fit.cutoffs(risks)
        if (r2 := qualities[0].estimates.get("r2")) and r2.high < -1:
            learning.warnings.append(
                "The column is far from the outcome, so it may be in another unit. Its recalibration "
                "is then rough. Convert it with a formula."
            )
        auroc = qualities[0].estimates.get("auroc")
        if judged and column.weights[0] < 0 and not (auroc and auroc.high >= 0.5):
            learning.warnings.append(
                "Higher scores go with a lower outcome. If that is meant, turn the score round, as "
                "in --validate '-score', or '1 - survival' for a chance of no event."
            )
    elif judged:
        learning.calibration = fit.validator.recalibrated(fit.tables, predictor)
    if not judged:
        learning.warnings.append(
            "There are too few patients or events for this budget to judge the model, or to "
            "recalibrate it. Do not use this run's student."
        )


def _untaught(model: Model) -> Taught:
    return Taught(model, np.zeros((0, 0)), np.zeros(0, int))
