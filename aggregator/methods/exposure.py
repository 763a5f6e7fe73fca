"""The stage that spends part of the budget on the effect of one column, `--exposure`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from aggregator.budget import Facts, Shared
from aggregator.describing import CohortShares, cohort_request
from aggregator.learning import ExposureFindings, Learning
from aggregator.methods.stage import Released, Stage
from protocols.arrays import Bools
from protocols.errors import InputError, raise_problems
from protocols.outcomes import OutcomeKind
from protocols.outcomes.survival import Survival
from protocols.records import cells
from protocols.records.encode.table import Category
from protocols.records.read.headers import matching
from protocols.study.cohort_counts import MAX_DESCRIBED, CohortCounts
from protocols.study.methods.exposure import (
    MAX_ADJUSTED,
    ArmCohort,
    ArmLogits,
    ArmOutcomes,
    ExposureGradients,
    ExposureInformation,
    ExposureRequest,
    ExposureScore,
    ExposureStep,
)
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.counts import CountTable
from student.effects.moves import declared_moves
from student.exposure import estimates
from student.exposure.estimates import Score
from student.exposure.fit import DIRECTIONS, ExposureFit, Noisy, Start

# Shares of the whole budget
OUTCOMES, COHORT, COVARIANCE, LOGITS, SCORE, OWN_SCORES = 0.025, 0.02, 0.04, 0.01, 0.22, 0.025
LEVELS, GRADIENTS = (0.01, 0.01, 0.02), (0.03, 0.045, 0.065)
NEWTON_GRADIENTS, NEWTON_HESSIANS = (0.015, 0.03, 0.06), (0.004, 0.007, 0.011)

MOST_MASKED = 1e8  # entries of the covariance, times the pairs of hospitals that mask each
MOST_COVARIANCE = 400  # features, beyond which its release would be little but noise
LEAST_ADJUSTED = 0.8
SMALL_HOSPITALS = (
    "Many patients are at hospitals too small for their own rates to be measured at this ε. The "
    "exposure's effect is only partly adjusted for the hospital, and its interval may miss."
)

FitStep = ArmLogits | ExposureInformation | ExposureGradients | ExposureScore


class Exposure(Stage):
    """It refits the outcome from the student on, fits the exposure, and releases their score."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        if not facts.settings.method.exposure:
            return []
        raise_problems(_problems(facts))
        place, arms = _arms(facts)
        several, width = len(facts.sizes) > 1, facts.features + 1
        planned: Shared = []

        def add(kind: type[ExposureStep], share: float, **fields: Any) -> None:
            step = kind(column=place, arms=arms, noise=facts.noise, **fields)
            planned.append((facts.copied(step), share))

        add(ArmOutcomes, OUTCOMES, cells=facts.heads * facts.task.kind.cells)
        described = len(facts.encoding.columns) - len(facts.encoding.scores)
        add(ArmCohort, COHORT, columns=min(described, MAX_DESCRIBED))
        if width <= MOST_COVARIANCE and (width * len(facts.sizes)) ** 2 <= MOST_MASKED:
            add(ExposureInformation, COVARIANCE, queries=width + 1, what="covariance")
        for done, share in enumerate(GRADIENTS):
            if done == len(GRADIENTS) - 1:
                add(ArmLogits, LOGITS)
            if several:
                add(ExposureGradients, LEVELS[done], queries=1, what="levels")
            add(ExposureGradients, share, queries=width, what="gradients")
            add(ExposureInformation, NEWTON_HESSIANS[done], queries=DIRECTIONS, what="newton")
            add(ExposureGradients, NEWTON_GRADIENTS[done], queries=DIRECTIONS, what="newton")
        add(ExposureScore, SCORE)
        if several:
            add(ExposureScore, OWN_SCORES, by_hospital=True)
        return planned

    def run(self, learning: Learning, released: Released) -> None:
        study = learning.study
        if not (steps := study.steps(ExposureStep)) or not learning.taught:
            return
        first = next(iter(steps.values()))
        learning.exposure = found = ExposureFindings(first.column, first.arms)
        _count_arms(learning, released, found)
        fit = ExposureFit(_single(learning), _start(learning, found))
        fitting = {at: step for at, step in steps.items() if isinstance(step, FitStep)}
        hessian, score = None, None
        for total in released(fitting, lambda step, place: Payload(_request(fit, step).content())):
            step, noisy = total.step, Noisy(total.values, total.variance, total.coverage)
            asked = ExposureRequest.read(
                total.request,
                study.encoding,
                column=step.column,
                cells=learning.task.kind.cells,
                shape=(len(study.hospitals), step.queries),
            )
            match step:
                case ExposureInformation(what="covariance"):
                    fit.learn_covariance(asked, noisy)
                case ExposureGradients(what="levels"):
                    fit.learn_levels(asked, noisy, _present(study, total))
                case ExposureGradients(what="gradients"):
                    fit.learn_gradients(asked, noisy)
                case ExposureInformation():
                    hessian = total.request.release + 1, noisy
                case ExposureGradients() if hessian and hessian[0] == total.request.release:
                    fit.learn_newton(asked, noisy, hessian[1])
                case ArmLogits():
                    fit.learn_logits(asked, noisy)
                case ExposureScore(by_hospital=False):
                    units = fit.score_units(asked)
                    sums, noise = total.values * units, total.variance * units**2
                    score = Score.of(fit.effect, sums, noise, fit.dispersion)
                    found.adjusted, found.absent = (
                        score.effect(fit.error_variance),
                        total.request.absent,
                    )
                    _standardise(learning, fit, found)
                case ExposureScore() if score and found.adjusted:
                    _compare_hospitals(study, fit, score, asked, total, found)
        if found.adjusted and len(study.hospitals) > 1 and fit.adjusted < LEAST_ADJUSTED:
            learning.warnings.append(SMALL_HOSPITALS)

    def sentence(self, study: Study) -> str:
        if not study.steps(ExposureStep):
            return ""
        return (
            f"The effect of “{study.method.exposure}” was estimated from further noisy sums, by a "
            "score that is orthogonal to the other columns and to an intercept for each hospital. "
            "Its interval includes the noise."
        )


def _problems(facts: Facts) -> list[str]:
    method = facts.settings.method
    needs = {
        "noise that the hospitals add: laplace or skellam": (
            method.mechanism in ("laplace", "skellam")
        ),
        "a δ above 0": facts.delta,
        "one outcome. Pick a class or a finding with --positive": facts.task.kind.single,
        "an outcome that has a measure of effect": facts.task.effect_name,
        "a table, since effects cannot be adjusted for images": not facts.encoding.images,
        f"at most {MAX_ADJUSTED:,} features. Choose some columns with --features": (
            facts.features <= MAX_ADJUSTED
        ),
    }
    return [f"--exposure needs {what}." for what, met in needs.items() if not met]


def _arms(facts: Facts) -> tuple[int, tuple[int, int]]:
    """Return the exposure's place in the encoding, and those of its unexposed and exposed values."""
    method, columns = facts.settings.method, facts.encoding.columns
    names = [column.name for column in columns]
    if len(named := matching(names, [method.exposure or ""])) != 1:
        raise InputError(f"--exposure {method.exposure!r} must name one of the study's features.")
    name = named[0]
    if not isinstance(column := columns[place := names.index(name)], Category):
        raise InputError(
            f"--exposure compares two groups, but {name!r} is read as a number. Make a yes-or-no "
            f"column, as with --derive 'high = {name} > 0' --exposure high --ignore {name}, or list "
            "its two `categories` under [data.columns]."
        )
    if declared := declared_moves(method.contrasts, columns).get(place):
        start, end = map(int, declared[0].values)
        return place, (start, end)
    keys = {cells.key(each): at for at, each in enumerate(column.categories) if each}
    if len(keys) != 2:
        raise InputError(
            f"--exposure compares two groups, but {name!r} has the values "
            f"{list(column.categories)}. Name two, as with --contrast '{name}=FROM,TO'."
        )
    start, end = (keys[key] for key in sorted(keys))  # No comes before yes in every spelling.
    return place, (start, end)


def _single(learning: Learning) -> OutcomeKind:
    assert learning.task.kind.single
    return learning.task.kind.single


def _count_arms(learning: Learning, released: Released, found: ExposureFindings) -> None:
    """Add the outcome's counts and Table 1 in each arm, and the crude effect."""
    study, pool, student = learning.study, learning.pool, learning.student
    assert learning.baseline is not None
    for total in released(study.steps(ArmOutcomes), lambda step, place: Payload()):
        shape, norm = learning.baseline.shape, learning.task.kind.largest_norm
        counts, variance = norm * total.values.reshape(2, *shape), norm**2 * total.variance
        noise, no_edges = np.full(shape, variance), np.zeros((shape[0], 0))
        found.outcomes = [CountTable(own[:, None], noise, no_edges) for own in counts]
        found.crude = estimates.crude_effect(
            _single(learning), counts[:, 0], variance, learning.baseline[:1]
        )
        found.counted_without = total.request.absent

    def request(step: ArmCohort, place: int) -> Payload:
        whole = CohortCounts(columns=step.columns)
        return Payload(
            cohort_request(
                study, pool, whole, student.model, student.scores, student.pool_rows, reach=1
            ).content()
        )

    for table in released(study.steps(ArmCohort), request):
        whole = CohortCounts(columns=table.step.columns)
        found.shares = [
            CohortShares.read(NoisyTotal(whole, table.request, own, table.variance), pool)
            for own in table.values
        ]


def _start(learning: Learning, found: ExposureFindings) -> Start:
    study, pool = learning.study, learning.pool
    encoding, inputs = pool.encoder.encoding, learning.student.features
    column, hospitals = encoding.columns[found.column], learning.baselines
    assert isinstance(column, Category) and hospitals
    assert (
        learning.baseline is not None and learning.own_baseline is not None and inputs is not None
    )
    counts = np.full(2, learning.rows / 2)
    if found.outcomes:
        possible = np.abs(learning.baseline[0]) > 1e-6
        noise = math.sqrt(found.outcomes[0].variance[0] @ possible)
        counts = np.array([max(each.counts[0, 0] @ possible, noise, 1) for each in found.outcomes])
        counts *= study.patients / sum(
            each.patients for each in study.taking_part(found.counted_without)
        )
    drift = np.zeros((learning.task.kind.cells, inputs.shape[1]))
    if learning.drift and isinstance(kind := learning.task.kind, Survival):
        events = learning.baseline[0, : kind.bands]
        drift[: kind.bands] = learning.drift.by_band(events, learning.drift.means)
    values = pd.Series([column.categories[at] for at in found.arms])
    return Start(
        student=learning.model,
        weights=learning.model.rows[-len(learning.baseline)],
        pool=inputs,
        logits=learning.student.scores[:, 0],
        block=encoding.blocks[found.column],
        arms=np.column_stack(column.encode(values)),
        counts=counts,
        baseline=learning.own_baseline[:1],
        drift=drift,
        hospitals=hospitals,
    )


def _request(fit: ExposureFit, step: FitStep) -> ExposureRequest:
    match step:
        case ExposureInformation(what="covariance"):
            return fit.ask_covariance()
        case ExposureGradients(what="levels"):
            return fit.ask_levels()
        case ExposureGradients(what="gradients"):
            return fit.ask_gradients()
        case ArmLogits():
            return fit.ask_logits()
        case ExposureScore():
            return fit.ask_score(by_hospital=step.by_hospital)
    return fit.ask_newton(hessian=isinstance(step, ExposureInformation))


def _present(study: Study, total: NoisyTotal[FitStep]) -> Bools:
    return ~np.isin(np.arange(len(study.hospitals)), total.request.absent)


def _standardise(learning: Learning, fit: ExposureFit, found: ExposureFindings) -> None:
    """Add the difference in each of the outcome's risks."""
    if found.adjusted and fit.counted:
        for name, risk in learning.task.kind.risk_curves(fit.baseline).items():
            found.differences[name] = estimates.risk_difference(risk, *fit.counted, found.adjusted)


def _compare_hospitals(
    study: Study,
    fit: ExposureFit,
    score: Score,
    asked: ExposureRequest,
    total: NoisyTotal[FitStep],
    found: ExposureFindings,
) -> None:
    """Add how much the effect varies. No hospital's own figure is kept."""
    units, here = fit.score_units(asked), _present(study, total)
    shares = fit.hospital_information[here] / fit.hospital_information[here].sum()
    effects, variances = estimates.hospital_effects(
        score, total.values * units, total.variance * units**2, shares, fit.hospital_variances[here]
    )
    if len(effects) > 1:
        found.between = estimates.between_deviation(effects, variances)
