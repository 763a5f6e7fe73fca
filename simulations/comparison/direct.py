"""A study's student, from the hospitals' noisy sums without the messages that would carry them.

A comparison runs over a hundred studies, and scores only their students. Masks cancel and ledgers
change no reply, so both are left out. Teachers vote through the hospitals' own code, and each sum
carries the noise of every hospital's share. The canary audit runs the whole protocol instead.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from aggregator.results.run import student_of
from aggregator.rounds import run_rounds
from learners.models import LINEAR
from protocols.arrays import Ints, Rows
from protocols.batches import Subset
from protocols.privacy.noise import Entropy
from protocols.study.cohort_counts import CohortCounts
from protocols.study.methods.graded import GradedVotes, Histograms, Means
from protocols.study.request import Request
from protocols.study.steps import Counts, Moments, Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.comparison.trial import Trial
from student.encoder import Encoder
from student.student import Student
from teacher_node import responder  # noqa: F401  (it registers how hospitals work out each step)
from teacher_node.cohort import Cohort
from teacher_node.work import Context, prepare

SUMS_OVER_PATIENTS = (Counts, GradedVotes, Histograms, Means, Moments)
"""Each patient's part of these is the same at any hospital, so one pass sums them all."""


def direct_student(trial: Trial, study: Study) -> Student:
    """Return a student with the distribution of the one that `federate` gives."""
    return student_of(run_rounds(study, trial.pool(study), DirectSums(trial, study)))


class DirectSums:
    """The releases that a student learns from. With `trusted`, one party adds just the full noise."""

    def __init__(self, trial: Trial, study: Study, *, trusted: bool = False) -> None:
        self._study, self._entropy = study, trial.entropy.child("direct", int(trusted))
        alike = study.encoding == trial.study.encoding
        alike &= study.method.validation == trial.study.method.validation
        self._cohorts = _shared_cohorts(trial) if alike else _Cohorts(trial, study)
        self._trained: dict[str, bytes] = {}
        self._hospitals = 1 if trusted else len(study.hospitals)

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal | None:
        step, hospitals = self._study.plan[place], self._hospitals
        if step.held_out or isinstance(step, CohortCounts):
            return None
        payload, shares = ask(), self._study.shares_among(hospitals)
        request = Request(self._study.fingerprint, place, payload.content)
        request = Request.from_bytes(request.to_bytes())
        # The noise is infinitely divisible: n shares of 1 / h each are one share of n / h.
        stream = self._entropy.stream("noise", place)
        noisy = step.noised(self._exact(step, request), shares / hospitals, stream)
        values, variance = step.estimate(noisy, hospitals, shares)
        return NoisyTotal(step, request, values, variance, payload.pool_rows, step.share_asked)

    def _exact(self, step: Step, request: Request) -> Ints:
        study, entropy = self._study, self._entropy.child("release", request.release)
        context = Context(
            study, study.hospitals[0], self._cohorts.everyone, study.running.device, entropy
        )
        if isinstance(step, SUMS_OVER_PATIENTS):
            return prepare(step, request, context)().total
        totals = []
        for hospital in study.hospitals:
            own = replace(
                context,
                hospital=hospital,
                cohort=self._cohorts.hospitals[hospital.name],
                entropy=entropy.child(hospital.name),
                trained=self._trained.get(hospital.name),
            )
            result = prepare(step, request, own)()
            totals.append(result.total)
            if result.teachers is not None:
                self._trained[hospital.name] = result.teachers
        return np.asarray(np.sum(totals, axis=0))


class _Cohorts:
    """Every hospital's patients as one cohort, which is encoded and hashed once."""

    def __init__(self, trial: Trial, study: Study) -> None:
        records, self._secret = trial.data.records, trial.entropy.child("secret")
        if column := study.data.patient:
            records = records.with_columns({column: pd.Series(trial.teachers_patients)})
        self.everyone = _Held(records, study, self._secret)
        self._rows, self._study = trial.data.rows, study

    @cached_property
    def hospitals(self) -> dict[str, Cohort]:
        return {
            name: _Slice(self.everyone, rows, self._study, self._secret)
            for name, rows in self._rows.items()
        }


@lru_cache(maxsize=1)
def _shared_cohorts(trial: Trial) -> _Cohorts:
    return _Cohorts(trial, trial.study)


class _Held(Cohort):
    """A cohort that keeps its features, since many rounds and arms read them."""

    def features(self, encoder: Encoder) -> Rows:
        return self.inputs(LINEAR, encoder)


class _Slice(_Held):
    """Some `rows` of a cohort, with the inputs and hashes that it has for them."""

    def __init__(self, whole: Cohort, rows: Ints, study: Study, secret: Entropy) -> None:
        super().__init__(whole.records.take(rows), study, secret, truth=whole.truth[rows])
        self._whole, self._rows, self._hashes = whole, rows, whole._hashes[rows]

    def inputs(self, model: str = LINEAR, encoder: Encoder | None = None) -> Rows:
        return Subset.of(self._whole.inputs(model, encoder), self._rows)
