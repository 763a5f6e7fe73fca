"""Graded votes at the aggregator: survey the columns, repair the pool, and fit round by round."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from aggregator.learning import Learning, Taught
from aggregator.methods.hazards import measure_drift
from aggregator.methods.hospitals import Hospitals
from aggregator.methods.stage import Released
from aggregator.pool import Pool
from learners.linear.fixed_point import snap_features
from learners.model import Model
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
from protocols.study.methods.hazards import HazardResiduals
from protocols.study.methods.hospitals import HospitalResiduals
from protocols.study.request import Request
from protocols.study.totals import NoisyTotal, Payload
from protocols.threads import one_blas_thread
from student.graded import survey
from student.graded.descent import Descent
from student.graded.fit import GradedFit
from student.graded.pool_fit import PoolFit
from student.graded.repair import Shift, mean_shift, means_queries, shifted
from student.graded.wide_fit import WideFit
from student.tuning import Tuning

MAX_NAMED = 8


@dataclass(frozen=True)
class Repaired:
    """Whole patients from the pool, and how the hospitals' patients differ from them.

    Attributes:
        rows: Their rows in the pool.
        patients: The patient of each row, numbered from 0.
        features: Their features, with each surveyed column made to look like the hospitals'.
        surveyed: The places of those columns.
    """

    rows: Ints
    patients: Ints
    features: Floats
    shift: Shift
    surveyed: list[int]


def repair_pool(learning: Learning, released: Released) -> Repaired:
    """Refit the columns whose range the pool lacks, and find the hospitals' means."""
    pool, surveyed = learning.pool, _survey(learning, released)
    every = math.ceil(len(pool.patients) / learning.tuning.most_pool_rows)
    rows = np.flatnonzero(pool.patients % every == 0)
    patients, features = pd.factorize(pool.patients[rows])[0], _features(pool, rows, surveyed)
    shift = Shift(np.zeros(features.shape[1]), 0, np.zeros(features.shape[1], bool))
    for total in released(
        learning.study.steps(Means, "means"),
        lambda step, place: Payload({"queries": means_queries(features).matrix}),
    ):
        size = total.step.features + 1
        queries = Queries.read(total.request, size, size, diagonal=True)
        shift = mean_shift(
            total.values[0], total.variance, queries, features, patients, learning.tuning
        )
    return Repaired(rows, patients, features, shift, sorted(surveyed))


def fit_by_filter(learning: Learning, released: Released, repaired: Repaired) -> Taught:
    """Return the posterior mean of the student's weights, after every round."""
    study, encoder, tuning = learning.study, learning.pool.encoder, learning.tuning
    assert learning.baseline is not None
    # The prevalence counted no more than a bounded weight of each patient.
    visits, bound = np.bincount(repaired.patients), study.data.most_rows or 1
    baseline, hospitals = learning.baseline, Hospitals(learning, released, repaired.features)
    features = None
    if study.method.exposure or study.steps(HazardResiduals):
        features = shifted(repaired.features, repaired.shift, encoder.encoding)
    baseline_for = measure_drift(
        learning, released, repaired.features if features is None else features
    )

    rounds = study.steps(GradedVotes)
    wide = repaired.features.shape[1] > tuning.most_coordinates
    wide &= all(step.diagonal for step in rounds.values())

    def afresh() -> PoolFit:
        with one_blas_thread():
            return (WideFit if wide else GradedFit)(
                learning.task.kind,
                encoder.encoding,
                tuning,
                pool=repaired.features,
                shift=repaired.shift,
                patients=repaired.patients,
                baseline=baseline,
                rows=learning.rows * visits.sum() / np.minimum(visits, bound).sum(),
            )

    def request(step: GradedVotes, place: int) -> GradedRequest:
        variances = [
            each.variance(len(study.hospitals), study.honest_hospitals)
            for at, each in study.steps(GradedVotes).items()
            if at >= place
        ]
        with one_blas_thread():
            asked = fit.request(step, variances)
            own = baseline_for(fit.logits)
        return replace(asked, baseline=own, offsets=baselines.offsets, means=baselines.means)

    def learn(steps: dict[int, GradedVotes]) -> None:
        fit.set_offsets(baselines)
        for asked, total in _rounds(learning, released, steps, request):
            with one_blas_thread():
                fit.learn(asked, total.values, total.variance, total.coverage, total.step.sample)

    fit = afresh()
    screening = min(study.steps(HospitalResiduals, "screening"), default=len(study.plan))
    baselines = hospitals.baselines(fit.logits)
    learn({place: step for place, step in rounds.items() if place < screening})
    hospitals.screen(released, fit.weights[:, : 1 + repaired.features.shape[1]], fit.logits)
    if learning.left_out:  # The first rounds hold its votes.
        fit = afresh()
    learning.baselines = baselines = hospitals.baselines(fit.logits)
    learn({place: step for place, step in rounds.items() if place > screening})
    weights, learning.own_baseline = fit.weights, baseline_for(fit.logits)
    weights[:, 0] += (typical := baselines.intercept(weights[:, 1 : 1 + baselines.means.shape[1]]))
    learning.warnings += hospitals.warnings()
    learning.warnings += _fit_warnings(fit, tuning) + _survey_warnings(learning, repaired.surveyed)
    architecture = encoder.architecture(LINEAR, study.outcome)
    # Of two classes, the first has no weights.
    logits = np.pad(fit.logits + typical, ((0, 0), (architecture.outputs - len(fit.heads), 0)))
    return Taught(
        Model.linear(architecture, weights, fit.expansion),
        architecture.link.head_scores(logits),
        repaired.rows,
        fitted=True,
        degrees_of_freedom=np.array([head.degrees_of_freedom for head in fit.heads]),
        shows_signal=any(h.log_bayes_factor() > tuning.least_log_bayes_factor for h in fit.heads),
        features=features,
    )


def fit_by_descent(learning: Learning, released: Released, repaired: Repaired) -> Taught:
    """Return a student of several classes of images, which has too many weights for a filter.

    Its scores do not count as fitted: clipped residuals and self-training both overstate the odds.
    """
    study = learning.study
    assert learning.baseline is not None
    descent = Descent(
        repaired.features,
        repaired.features.mean(axis=0) + repaired.shift.mean,
        learning.tuning,
        baseline=learning.baseline,
        first_logits=learning.task.kind.first_logits(learning.baseline),
        rows=learning.rows,
        rounds=len(study.steps(GradedVotes)),
    )
    for _, total in _rounds(
        learning, released, study.steps(GradedVotes), lambda step, place: descent.request()
    ):
        descent.learn(total.values, total.variance, total.coverage)
    model = Model.linear(learning.pool.encoder.architecture(LINEAR, study.outcome), descent.weights)
    return Taught(model, model.architecture.link.head_scores(descent.logits), repaired.rows)


def query_table(learning: Learning, student: Model) -> pd.DataFrame:
    """Return a row for each query that has a label, with a column for each of the student's weights."""
    names = learning.pool.encoder.encoding.names
    unnamed = range(1, student.architecture.features - len(names) + 1)
    names = [*names, *(f"image feature {at}" for at in unnamed)]
    names = ["intercept", *names, *student.expansion.names(names)]
    steps = learning.study.steps(GradedVotes)
    asked = [
        asked_in(learning, total.request, step).queries
        for total in learning.rounds
        if (step := steps.get(total.request.release))
    ]
    ends = np.cumsum([len(queries.used) for queries in asked])
    columns = np.zeros((len(names), ends[-1]), np.float32)
    for queries, own in zip(asked, np.split(columns, ends[:-1], axis=1), strict=True):
        full = queries.full
        own[: len(full)] = full[:, queries.used]
    table = pd.DataFrame(columns.T, copy=False)
    return (
        table.set_axis(names, axis=1)
        if len(set(names)) == len(names)
        else table.rename(columns=str)
    )


def _survey(learning: Learning, released: Released) -> dict[int, survey.Distribution]:
    """Return the hospitals' distribution of each column whose range the pool lacks, and refit those."""
    encoding = learning.study.encoding
    coarse: NoisyTotal[Histograms] | None = None

    def read(total: NoisyTotal[Histograms]) -> tuple[HistogramRequest, Floats, float, float]:
        asked = HistogramRequest.read(total.request, total.step, encoding)
        return asked, total.values, math.sqrt(total.variance), learning.rows * total.coverage

    def request(step: Histograms, place: int) -> Payload:
        if not step.fine:
            return Payload(survey.coarse_request(encoding, step).content())
        if not coarse:
            return Payload(HistogramRequest.empty(step).content())
        return Payload(survey.fine_request(*read(coarse), step, learning.tuning).content())

    found: dict[int, survey.Distribution] = {}
    for total in released(learning.study.steps(Histograms), request):
        if total.step.fine:
            found = survey.distributions(*read(total))
        else:
            coarse = total
    fitted = {at: knots for at, each in found.items() if (knots := fit_levels(each.quantiles))}
    learning.pool.refit({str(at): np.stack(knots) for at, knots in fitted.items()})
    return {at: found[at] for at in fitted}


def _features(pool: Pool, rows: Ints, surveyed: dict[int, survey.Distribution]) -> Floats:
    features, encoding = pool.inputs(LINEAR)[rows], pool.encoder.encoding
    generator = np.random.default_rng(0)
    for at, distribution in surveyed.items():
        values = pd.Series(distribution.stand_ins(pool.values[rows, at], generator))
        features[:, encoding.blocks[at]] = np.column_stack(encoding.columns[at].encode(values))
    return snap_features(features)


def _rounds(
    learning: Learning,
    released: Released,
    steps: dict[int, GradedVotes],
    request: Callable[[GradedVotes, int], GradedRequest],
) -> Iterator[tuple[GradedRequest, NoisyTotal[GradedVotes]]]:
    """Yield each round that is released, with what was asked, and record its labels."""
    for total in released(steps, lambda step, place: Payload(request(step, place).content())):
        asked = asked_in(learning, total.request, total.step)
        margins = total.values.T[asked.queries.used]
        labels = {
            "question": "graded",
            "about": np.tile(learning.study.outcome.heads, len(margins)),
            "pool_row": pd.array([None] * margins.size, "Int64"),
            "label": np.where(margins.ravel() > 0, "higher", "lower"),
            "margin": margins.ravel().round(3),
        }
        learning.add_round(total, pd.DataFrame(labels))
        yield asked, total


def asked_in(learning: Learning, request: Request, step: GradedVotes) -> GradedRequest:
    """Return what a round's request held."""
    features = learning.pool.encoder.architecture(LINEAR, learning.study.outcome).features
    return GradedRequest.read(
        request,
        step,
        features=features,
        cells=learning.task.kind.cells,
        hospitals=len(learning.study.hospitals),
    )


def _fit_warnings(fit: PoolFit, tuning: Tuning) -> list[str]:
    if any(_late_surprise(head.surprises) > tuning.most_surprise for head in fit.heads):
        return [
            "The last rounds' votes disagree with the earlier ones by far more than their noise. "
            "A hospital's records may be misread, or the pool far from them. Do not use the "
            "student before scoring it on labelled records."
        ]
    if np.median([head.step_taken for head in fit.heads]) < 1 / 2:
        return ["The student was still moving at the last round. More --rounds may help."]
    return []


def _late_surprise(surprises: Sequence[float]) -> float:
    """Return the last round's, or the later half's median: the fit widens its forecasts after each."""
    later = surprises[len(surprises) // 2 :] or [0.0]
    return max(later[-1], statistics.median_low(later))


def _survey_warnings(learning: Learning, surveyed: list[int]) -> list[str]:
    if not surveyed:
        return []
    names = [repr(learning.study.encoding.columns[at].name) for at in surveyed[:MAX_NAMED]]
    if len(surveyed) > MAX_NAMED:
        names.append("and more")
    return [
        f"The hospitals hold values that the pool lacks in {', '.join(names)}. Their ranges were "
        "learnt from noisy histograms. If they are measurements, check that the units are the same."
    ]
