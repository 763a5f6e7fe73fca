"""The stages that count patients: the prevalence, the cohort table and calibration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.describing import CohortShares, cohort_request
from aggregator.learning import Learning, Taught, UnprovenWarning
from aggregator.methods.stage import Released, Stage
from protocols.arrays import Floats
from protocols.study.cohort_counts import MAX_DESCRIBED, CohortCounts
from protocols.study.steps import Counts, CountsRequest, Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.calibration import implied_counts
from student.counts import CountTable, equal_edges, matched_to_bands, rows_in
from student.tasks.tables import exact_table

CLEAR_TREND = 2.0  # standard errors
# A trend is suspect if it is so many standard errors below this share of what the student implies.
SHORTFALL, LEAST_KEPT = 3.0, 0.85
CHANGED_REACH = 1.4  # A hospital that joined late may lie in the pool's tails, unsurveyed.
IMPLIED_ROWS = 20_000


class Prevalence(Stage):
    """Overall counts of the outcome give the baseline, and how many rows there are."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        if facts.settings.method.recipe:
            return []
        # A histogram or a life table spreads the patients thin, so a small study gives it more.
        tuning, signal = facts.tuning, facts.patients * facts.mu
        needed = (facts.task.kind.cells - 2) * (tuning.cell_signal / signal) ** 2
        needed = max(needed, facts.task.least_prevalence_share)
        return [
            (_counts(facts, what="prevalence"), float(np.clip(needed, *tuning.prevalence_shares)))
        ]

    def run(self, learning: Learning, released: Released) -> None:
        task = learning.task
        for total in _released(learning, released, "prevalence"):
            table = _table(total)
            # The count is believed as far as it stands clear of its noise.
            counted = rows_in(table.counts.sum(axis=1)) / total.coverage
            noise = np.sqrt(2 * rows_in(table.variance)) / total.coverage
            learning.rows = max(counted, min(learning.rows, counted + 2 * noise), noise, 1)
            learning.baseline = task.baseline(table)
            learning.count_tables.append(_with_unasked(table, total))
        if learning.baseline is None and learning.study.steps(Counts, "prevalence"):
            learning.baseline = task.kind.flat_baseline()  # The release was lost.


class CohortTable(Stage):
    """Counts of patients by the values of some columns give Table 1."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        columns = min(len(facts.encoding.columns) - len(facts.encoding.scores), MAX_DESCRIBED)
        # With a δ of 0, a small share would buy no usable table.
        if facts.settings.method.recipe or not (facts.delta and columns):
            return []
        return [(facts.copied(CohortCounts(columns=columns)), facts.tuning.cohort_share)]

    def run(self, learning: Learning, released: Released) -> None:
        study, pool = learning.study, learning.pool

        def request(step: CohortCounts, place: int) -> Payload:
            student, sets = learning.student, {each.request.absent for each in learning.rounds}
            asked = cohort_request(
                study,
                pool,
                step,
                student.model,
                student.scores,
                student.pool_rows,
                reach=CHANGED_REACH if len(sets) > 1 else 1,
            )
            return Payload(asked.content())

        for total in released(study.steps(CohortCounts), request):
            learning.cohort_shares = CohortShares.read(total, pool)


class Calibrating(Stage):
    """Counts by band of the student's score calibrate it, and show whether it beats chance.

    It leaves in `count_tables` only those of one set of hospitals: the latest.
    """

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        """It gets as much budget as holds its noise to the tuning's `calibration_noise`."""
        if facts.settings.method.recipe:
            return []
        tuning = facts.tuning
        signal = facts.patients * facts.mu / (facts.settings.data.most_rows or 1)
        bands = int(
            np.clip(round((signal / tuning.band_signal) ** (1 / 3)), *tuning.calibration_bands)
        )
        needed = 2 * bands * (1 + facts.heads / 10) / (tuning.calibration_noise * signal) ** 2
        sample = min(1, round(tuning.sample_growth * min(step.share_asked for step in earlier), 3))
        step = _counts(facts, what="calibration", bands=bands, sample=sample)
        return [(step, float(np.clip(needed, *tuning.calibration_shares)))]

    def run(self, learning: Learning, released: Released) -> None:
        task, student = learning.task, learning.student
        scores, tables, trend, banded = student.scores, learning.count_tables, None, None
        learning.taught = _on_counted_patients(learning)
        for total in _released(learning, released, "calibration"):
            banded = _table(total)
            scores, trend = matched_scores(learning, banded), task.trend(banded)
            same = [each for each in tables if each.absent == banded.absent]
            tables = [*same, _with_unasked(banded, total)]
        implied = []
        if banded is None and tables and learning.includes_left_out(tables[0].absent):
            tables, implied = [], _implied_tables(learning)
        learning.count_tables = tables = [
            replace(table, degrees_of_freedom=student.degrees_of_freedom + learning.token_freedom)
            for table in tables
        ]
        learning.calibration = task.calibrate(scores, tables or implied, fitted=student.fitted)
        promised = None
        if banded and student.fitted and task.kind.has_classes:
            promised = task.trend(implied_counts(student.scores, banded))
        learning.warnings += _chance_warnings(trend, promised, student.shows_signal)
        if banded is None and learning.study.steps(Counts, "calibration"):
            risks = "are right only on average" if tables else "rest on the votes alone"
            learning.warnings.append(
                f"The study ended before calibration. The student's risks {risks}: "
                "recalibrate it with `fedpate evaluate --recalibrate`."
            )

    def sentence(self, study: Study) -> str:
        if not study.steps(Counts, "calibration"):
            return ""
        return "The model was calibrated on noisy counts of the outcome."


def _counts(facts: Facts, **fields: Any) -> Step:
    norm = {} if facts.delta else {"norm": 1}
    return facts.copied(Counts(heads=facts.heads, cells=facts.task.kind.cells, **fields | norm))


def _released(learning: Learning, released: Released, what: str) -> Iterator[NoisyTotal[Counts]]:
    return released(
        learning.study.steps(Counts, what),
        lambda step, place: Payload(_request(learning, step).content()),
    )


def _request(learning: Learning, step: Counts) -> CountsRequest:
    task, bound = learning.task, learning.study.data.most_rows or 1
    baseline = learning.baseline if learning.count_tables else None  # but not a guess
    weights, largest = task.count_weights(baseline, repeated=bound > 1)
    weights = weights / (bound * np.linalg.norm((weights * largest).ravel(), step.norm))
    if step.bands == 1:
        return CountsRequest(weights, np.zeros((step.heads, 0)), {})
    student = learning.student
    if baseline is None:
        edges = equal_edges(student.scores, step.bands)
    else:
        edges = task.calibration_edges(student.scores, step.bands, baseline)
    known = task.kind.flat_baseline() if learning.baseline is None else learning.baseline
    return CountsRequest(weights, edges, student.model.weights, known)


def _table(total: NoisyTotal[Counts]) -> CountTable:
    asked = CountsRequest.read(total.request, total.step)
    weights = asked.weights.astype(float)
    counts = total.values[:, 0] / weights[:, None]
    baseline = None if asked.baseline is None else asked.baseline.astype(float)
    variance, absent = total.variance / weights**2, total.request.absent
    return CountTable(counts, variance, asked.edges, baseline=baseline, absent=absent)


def _with_unasked(table: CountTable, total: NoisyTotal[Counts]) -> CountTable:
    """Return the table for all of its hospitals' patients, if it counted a sample of them."""
    asked = total.step.share_asked
    variance = table.variance + np.abs(table.counts).mean(axis=1) * (1 - asked)
    return replace(table, counts=table.counts / asked, variance=variance / asked**2)


def _on_counted_patients(learning: Learning) -> Taught:
    """Return the student, with scores that are typical of the hospitals in the cohort counts.

    Its own are of those that were there at first. The pool's records can stand in for other
    hospitals', unless they are withheld, or lack some column's range.
    """
    student, pool, shares = learning.student, learning.pool, learning.cohort_shares
    if not shares or all(each.request.absent == shares.absent for each in learning.rounds[:1]):
        return student
    if pool.synthetic is not None or pool.encoder.encoding != learning.study.encoding:
        return student
    rows = shares.typical_rows(pool)
    return replace(
        student,
        scores=Taught.scored_on(pool, student.model).scores[rows],
        pool_rows=rows,
        features=None,
    )


def _implied_tables(learning: Learning) -> list[CountTable]:
    """Return counts under which a fitted student's scores are right as they are.

    Only an outcome without classes needs them: its scores are relative to the baseline.
    """
    kind, baseline = learning.task.kind, learning.baseline
    if kind.has_classes or baseline is None:
        return []
    scores = np.resize(learning.student.scores, (IMPLIED_ROWS, len(baseline)))
    targets = kind.sample(scores, baseline, np.random.default_rng(0))
    table = exact_table(kind.banded_counts(targets, scores, baseline), scores)
    return [replace(table, baseline=baseline)]


def matched_scores(learning: Learning, table: CountTable) -> Floats:
    """Return the student's scores, spread as the counts by band show the hospitals' to be."""
    matched = []
    heads = zip(learning.student.scores.T, table.edges, table.counts, table.variance, strict=True)
    for scores, edges, counts, variance in heads:
        sizes = np.array([rows_in(band[None]) for band in counts])
        matched.append(matched_to_bands(scores, edges, sizes, math.sqrt(rows_in(variance[None]))))
    return np.column_stack(matched)


def _chance_warnings(
    trend: float | None, promised: float | None, votes_show_signal: bool | None
) -> list[str]:
    """`trend` is by how many standard errors the outcome rises from band to band, if known.

    `promised` is what it would be if the student's own risks were right.
    """
    advice = "Do not use it before scoring it on labelled records."
    shown = votes_show_signal
    if shown is None:
        shown = trend is None or trend >= CLEAR_TREND
    if trend is not None and trend < -CLEAR_TREND:
        found = "The hospitals' noisy counts show a student worse than chance."
    elif not shown:
        found = "The noisy releases do not show that the student is better than chance."
    elif trend is not None and promised and trend < LEAST_KEPT * promised - SHORTFALL:
        return [
            "The hospitals' noisy counts rise far less with the student's score than its own risks "
            f"imply, so some hospital's votes may have been wrong. {advice}"
        ]
    else:
        return []
    return [UnprovenWarning(f"{found} {advice}")]
