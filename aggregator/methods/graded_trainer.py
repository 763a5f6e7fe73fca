"""Graded votes at the aggregator: survey the columns, repair the pool, and fit round by round."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property, singledispatchmethod

import numpy as np
import pandas as pd

from aggregator.methods.method import Start, Trainer
from learners.linear.fixed_point import snap_features
from learners.model import Model, head_scores
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.records.encode.fitting import fit_levels
from protocols.study.methods.graded import (
    GradedRequest,
    GradedVotes,
    HistogramRequest,
    Histograms,
    Means,
    Queries,
)
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload
from protocols.threads import one_blas_thread
from student.graded import survey
from student.graded.fit import GradedFit
from student.graded.repair import Design, Shift, means_queries
from student.tasks import task_of

MAX_POOL_ROWS = 6_000
MAX_SURPRISE = 50.0
MAX_REMAINING = 1.0


def most_coordinates(heads: int) -> int:
    """Return how many features a student may have before it is fitted on principal axes."""
    return min(800, round((1.3e9 / heads) ** (1 / 3)))


def _stayed_surprised(surprises: Sequence[float]) -> bool:
    """The fit widens its forecasts after each surprise, so the last round alone can seem ordinary."""
    later = surprises[len(surprises) // 2 :]
    return bool(later) and max(later[-1], statistics.median_low(later)) > MAX_SURPRISE


class GradedTrainer(Trainer):
    fits_the_loss = True

    def __init__(self, start: Start) -> None:
        assert start.baseline is not None
        self._start, self._study, self._pool = start, start.study, start.pool
        self._task, self._baseline = task_of(start.study.outcome), start.baseline
        self._architecture = start.pool.encoder.architecture(LINEAR, start.study.outcome)
        self._coarse: NoisyTotal | None = None
        self._surveyed: dict[int, survey.Distribution] = {}
        self._shift = Shift.none(self._architecture.features)

    @singledispatchmethod
    def request(self, step: Step, place: int) -> Payload:
        raise NotImplementedError(step.kind)

    @request.register
    def _histograms(self, step: Histograms, place: int) -> Payload:
        if not step.fine:
            return Payload(survey.coarse_request(self._study.encoding, step).content())
        if not (coarse := self._coarse):
            return Payload(HistogramRequest.empty(step).content())
        asked, deviation = self._histogram_request(coarse), math.sqrt(coarse.variance)
        rows = self._start.rows * coarse.coverage
        return Payload(survey.fine_request(asked, coarse.values, deviation, rows, step).content())

    @request.register
    def _means(self, step: Means, place: int) -> Payload:
        return Payload({"queries": means_queries(self._features).matrix})

    @request.register
    def _round(self, step: GradedVotes, place: int) -> Payload:
        study = self._study
        to_come = [each for each in study.plan[place:] if isinstance(each, GradedVotes)]
        variances = [
            each.variance(len(study.hospitals), study.honest_hospitals) for each in to_come
        ]
        with one_blas_thread():
            return Payload(self.fit.request(step, variances).content())

    def update(self, total: NoisyTotal) -> None:
        step = total.step
        if isinstance(step, GradedVotes):
            asked = self._graded_request(total)
            with one_blas_thread():
                self.fit.learn(asked, total.values, total.variance, total.coverage, step.sample)
        elif isinstance(step, Means):
            size = step.features + 1
            queries = Queries.read(total.request, size, size, diagonal=True)
            self._shift = Shift.read(
                queries, total.values[0], total.variance, self._features, self._patients
            )
        elif isinstance(step, Histograms) and step.fine:
            self._refit_knots(total)
        else:
            self._coarse = total

    def student(self) -> Model:
        return Model.linear(self._architecture, self.fit.weights, self.fit.design.expansion)

    def typical_scores(self) -> Floats:
        return head_scores(self.fit.logits, multi_label=self._task.separate_outputs)

    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        heads = self._study.outcome.heads
        margins = total.values.T[
            np.flatnonzero(self._graded_request(total).queries.full.any(axis=0))
        ]
        columns = {
            "question": "graded",
            "about": np.tile(heads, len(margins)),
            "pool_row": pd.array([None] * margins.size, "Int64"),
            "label": np.where(margins.ravel() > 0, "higher", "lower"),
            "margin": margins.ravel().round(3),
        }
        return pd.DataFrame(columns)

    def queries(self, rounds: Sequence[NoisyTotal]) -> pd.DataFrame:
        names = self._pool.encoder.encoding.names
        unnamed = range(len(names), self._architecture.features)
        names = ["intercept", *names, *(f"image feature {at - len(names) + 1}" for at in unnamed)]
        names += self.student().expansion.names(names[1:])
        asked = [self._graded_request(each).queries.full for each in rounds]
        padded = [np.pad(m[:, m.any(axis=0)].T, ((0, 0), (0, len(names) - len(m)))) for m in asked]
        table = pd.DataFrame(np.concatenate(padded))
        return (
            table.set_axis(names, axis=1)
            if len(set(names)) == len(names)
            else table.rename(columns=str)
        )

    def degrees_of_freedom(self) -> Floats | float:
        return np.array([head.freedom for head in self.fit.heads])

    def learnt_something(self) -> bool:
        return any(head.shows_signal() for head in self.fit.heads)

    def warnings(self) -> list[str]:
        found, heads, columns = [], self.fit.heads, self._study.encoding.columns
        if any(_stayed_surprised(head.surprises) for head in heads):
            found.append(
                "The last rounds' votes disagree with the earlier ones by far more than their noise. "
                "A hospital's records may be misread, or the pool far from them. Do not use the "
                "student before scoring it on labelled records."
            )
        elif np.median([head.remaining for head in heads]) > MAX_REMAINING:
            found.append("The student was still moving at the last round. More --rounds may help.")
        if self._surveyed:
            named = ", ".join(repr(columns[at].name) for at in sorted(self._surveyed)[:8])
            found.append(
                f"The hospitals hold values that the pool lacks in {named}"
                f"{', and more' * (len(self._surveyed) > 8)}. Their ranges were learnt from noisy "
                "histograms. If they are measurements, check that the units are the same."
            )
        return found

    @cached_property
    def fit(self) -> GradedFit:
        """The student's posterior, begun once the pool has been repaired."""
        features = self._shift.applied(self._features, self._pool.encoder.encoding)
        patients, heads = self._patients, len(self._study.outcome.heads)
        # The prevalence counted no more than a bounded weight of each patient.
        visits, bound = np.bincount(patients), self._study.data.most_rows or 1
        return GradedFit(
            self._task,
            self._pool.encoder.encoding,
            Design.of(features, self._shift, most=most_coordinates(heads)),
            pool=features,
            shift=self._shift.mean,
            patients=patients,
            baseline=self._baseline,
            rows=self._start.rows * visits.sum() / np.minimum(visits, bound).sum(),
        )

    @cached_property
    def pool_rows(self) -> Ints:
        """The pool's rows that are used: all of them, or whole patients spread over it."""
        patients = self._pool.patients
        return np.flatnonzero(patients % math.ceil(len(patients) / MAX_POOL_ROWS) == 0)

    @cached_property
    def _patients(self) -> Ints:
        return pd.factorize(self._pool.patients[self.pool_rows])[0]

    @cached_property
    def _features(self) -> Floats:
        """The pool's features, with each surveyed column made to look like the hospitals'."""
        features, encoding = self._pool.inputs(LINEAR)[self.pool_rows], self._pool.encoder.encoding
        if self._surveyed and (records := self._pool.records):
            table, generator = (
                encoding.select(encoding.table(records), ""),
                np.random.default_rng(0),
            )
            for at, distribution in self._surveyed.items():
                column = encoding.columns[at]
                own = column.parsed(table[column.name])[0][self.pool_rows].astype(float)
                made = column.encode(pd.Series(distribution.stand_ins(own, generator)))
                features[:, encoding.blocks[at]] = np.column_stack(made)
        return snap_features(features)

    def _refit_knots(self, total: NoisyTotal) -> None:
        asked, rows = self._histogram_request(total), self._start.rows * total.coverage
        found = survey.distributions(asked, total.values, math.sqrt(total.variance), rows)
        fitted = {at: fit_levels(each.quantiles) for at, each in found.items()}
        self._surveyed = {at: found[at] for at, knots in fitted.items() if knots}
        self._pool.refit({str(at): np.stack(knots) for at, knots in fitted.items() if knots})

    def _histogram_request(self, total: NoisyTotal) -> HistogramRequest:
        assert isinstance(total.step, Histograms)
        return HistogramRequest.read(total.request, total.step, self._study.encoding)

    def _graded_request(self, total: NoisyTotal) -> GradedRequest:
        assert isinstance(total.step, GradedVotes)
        features = self._architecture.features
        return GradedRequest.read(
            total.request, total.step, features=features, cells=self._task.cells
        )
