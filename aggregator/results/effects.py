"""effects.csv: each column's adjusted effect, with a 95% interval. It costs no further privacy."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from aggregator.learning import Learning
from aggregator.methods.graded_rounds import asked_in
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.limits import MAX_EFFECT_FEATURES
from protocols.records.encode.table import Category
from protocols.study.methods.graded import GradedVotes
from student.counts import CountTable, rows_in
from student.effects.correlations import Correction
from student.effects.estimating import Contrasts, Fit
from student.effects.moves import Move, category_moves, declared_moves, number_moves
from student.effects.population import Population, encoded
from student.effects.terms import Terms
from student.effects.twins import twins
from student.effects.votes import Round, Votes
from student.marginals import LEVELS
from student.tasks.tables import pooled_table
from student.tasks.task import Evidence, OutcomeModel

COLUMNS = ["column", "from", "to", "estimate", "lower", "upper", "note"]
LEAST_ROUNDS = 3
WIDEST = math.log(10)  # half an interval, in the logits
MAX_PRIOR_SHARE = 0.1  # of an effect's prior variance, that may be left
TOO_NOISY = "Cannot be estimated: too few patients for this budget, or other columns say the same."
UNLINKED = (
    "Cannot be estimated: patients have more rows at the hospitals than in the pool. Give the pool "
    "whole patients, with their ids."
)
UNLIKE_VISITS = 1.5  # times the pool's rows a patient
ONE_VALUE = "Cannot be estimated: the pool or the cohort has too few different values."
TOO_WIDE = (
    f"Cannot be estimated: the columns make over {MAX_EFFECT_FEATURES:,} features. Choose some with "
    "--features."
)
TWINS = "Cannot be estimated: the same fact is in {}. Leave one of the columns out with --ignore."
FIXED_BY_HOSPITAL = (
    "Cannot be estimated: effects are within hospitals, and this hardly varies within any."
)
MOSTLY_BY_HOSPITAL = "This varies little within hospitals, so its effect may lean towards none."
MOSTLY_BETWEEN, ALL_BETWEEN = 0.75, 0.9  # of a column's variance
CHANGING = "The hazard ratio changes over time, so this is an average."
BEYOND = "This reaches beyond the values that the patients are known to have."

REDRAWS = 8


def effects_table(learning: Learning) -> pd.DataFrame | None:
    """Return a row for each move, with a note in place of the figures that cannot be had.

    A study without columns, or without a pool, has no table.
    """
    columns, pool = learning.pool.encoder.encoding.columns, learning.pool.values
    scores = learning.study.encoding.scores
    if not (columns[len(scores) :] and len(pool)):
        return None
    if len(learning.study.encoding.names) > MAX_EFFECT_FEATURES:
        names = [column.name for column in columns if column.name not in scores]
        blank = pd.DataFrame({"column": names, "from": "", "to": "", "note": TOO_WIDE})
        return blank.reindex(columns=COLUMNS)
    asked = asked_moves(learning)
    count = sum(map(len, asked))
    figures, alike = np.full((count, 3), np.nan), [list[str]()] * count
    try:
        _check_study(learning)
        found, freedom = _adjusted_contrasts(learning, asked)
    except InputError as why:
        notes = [f"Cannot be estimated: {why}."] * count
    else:
        half = special.stdtrit(freedom, 0.975) * np.sqrt(found.variances)
        known = (half < WIDEST) & (found.variances < MAX_PRIOR_SHARE * found.prior_variances)
        ends = found.values[known, None] + half[known, None] * [0, -1, 1]
        figures[known] = learning.task.effect_sizes(ends, learning.calibration)
        overall, visits = pooled_table(learning.count_tables), np.bincount(learning.pool.patients)
        least = rows_in(overall.counts[:, 0]) - 3 * math.sqrt(rows_in(overall.variance))
        unlinked = least > UNLIKE_VISITS * learning.study.patients * visits.mean()
        notes = ["" if each else UNLINKED if unlinked else TOO_NOISY for each in known]
        alike = twins(columns, pool, asked)
    rows, results = [], zip(figures, notes, alike, strict=True)
    for at, (column, own) in enumerate(zip(columns, asked, strict=True)):
        between = between_hospitals(learning, at)
        for move, (three, reason, others) in zip(own, results, strict=False):
            note = " ".join(filter(None, [reason, move.note])) if move.estimable else move.note
            if not note and learning.trends and column.name in learning.trends.changing:
                note = CHANGING
            if not reason and between > MOSTLY_BETWEEN:
                note = f"{note} {MOSTLY_BY_HOSPITAL}".strip()
            refusal = inestimable(others, between)
            note = refusal or note
            shown = three if move.estimable and not refusal else np.full(3, np.nan)
            rows.append(
                (column.name, move.start, move.end, *(float(f"{x:.5g}") for x in shown), note)
            )
        if not own:
            rows.append((column.name, "", "", np.nan, np.nan, np.nan, ONE_VALUE))
    # A score was fitted to the same patients, so its own effect would be overstated.
    return pd.DataFrame([row for row in rows if row[0] not in scores], columns=COLUMNS)


def inestimable(same: list[str], between: float) -> str:
    """Return why a column has no effect of its own, from its twins and its `between_hospitals`."""
    if between > ALL_BETWEEN:
        return FIXED_BY_HOSPITAL
    return TWINS.format(" and ".join(map(repr, same))) if same else ""


def between_hospitals(learning: Learning, place: int) -> float:
    """Return the share of a column's variance that lies between hospitals, or 0 if it is unknown."""
    hospitals, counted, pool = learning.baselines, learning.cohort_shares, learning.pool
    if not (hospitals and counted and place in counted.columns):
        return 0
    means = hospitals.means[:, pool.encoder.encoding.blocks[place]]
    if not means.any():
        return 0
    cohort = counted.matched(place, pool.marginal(place))
    overall = encoded(cohort, cohort.quantiles(LEVELS)).var(axis=0).sum()
    return float(
        (hospitals.sizes @ (means - hospitals.sizes @ means) ** 2).sum() / max(overall, 1e-9)
    )


def asked_moves(learning: Learning) -> list[list[Move]]:
    """Return each column's moves: those of `--contrast`, or else between the cohort's own values."""
    study, columns = learning.study, learning.pool.encoder.encoding.columns
    declared = declared_moves(study.method.contrasts, columns, study.cohort.require)
    return [_moves(learning, at, declared.get(at, [])) for at in range(len(columns))]


def _moves(learning: Learning, place: int, declared: list[Move]) -> list[Move]:
    pool, counted = learning.pool, learning.cohort_shares
    shared = pool.shared_marginal(place)  # The table must not quote a pool that is not shared.
    column, cohort = shared.column, counted.matched(place, shared) if counted else shared
    if isinstance(column, Category):
        unlisted, one = (
            counted.unlisted(place, column, pool.marginal(place)) if counted else ({}, False)
        )
        own = category_moves(column, cohort, unlisted, rest_is_one=one)
        return [*declared, *(each for each in own if each.note or not declared)]
    low, high = cohort.values[[0, -2]]
    if declared:
        return [
            each
            if low <= min(each.values) and max(each.values) <= high
            else replace(each, note=BEYOND)
            for each in declared
        ]
    if column.open:
        return []
    # The histograms give a flag's range only roughly.
    seen = np.unique(pool.values[~np.isnan(pool.values[:, place]), place])
    flag = len(seen) and set(seen) <= {0, 1} and (round(low), round(high)) == (0, 1)
    return [Move("0", "1", (0, 1))] if flag else number_moves(cohort)


def _check_study(learning: Learning) -> None:
    """Raise the reason, if the study can have no effects at all."""
    study, rounds = learning.study, [each.request.release for each in learning.rounds]
    found = {
        "this kind of outcome has no measure of effect": not learning.task.effect_name,
        "the outcome has several classes or findings. Pick one with --positive": (
            not learning.task.kind.single
        ),
        "effects cannot be adjusted for images": study.encoding.images,
        "only the default method, graded votes for the linear student, gives effects": not (
            set(rounds) <= study.steps(GradedVotes).keys()
        ),
        f"effects need {LEAST_ROUNDS} rounds or more": len(rounds) < LEAST_ROUNDS,
        "the counts of outcomes were lost": not any(
            each.edges.size for each in learning.count_tables
        ),
    }
    for why, met in found.items():
        if met:
            raise InputError(why)


def _adjusted_contrasts(learning: Learning, asked: list[list[Move]]) -> tuple[Contrasts, float]:
    """Return the effects in the logits, and the degrees of freedom that the pool leaves them."""
    task, pool, tables = learning.task, learning.pool, learning.count_tables
    encoding, generator = pool.encoder.encoding, np.random.default_rng(0)
    marginals, distances = [pool.marginal(at) for at in range(pool.values.shape[1])], []
    if counted := learning.cohort_shares:
        for at, cuts, shares in zip(counted.columns, counted.cuts, counted.shares, strict=True):
            before = marginals[at].shares(cuts)
            marginals[at] = marginals[at].matched(cuts, shares, counted.variance)
            after = marginals[at].shares(cuts)
            distances.append((2 * (after - before) ** 2 / (after + before + 1e-9)).sum())
    population = Population.of(
        pool.values,
        pool.real_patients,
        marginals,
        mismatch=float(np.mean(distances or [0])),
        generator=generator,
    )
    rows, rounds = _rows(learning, np.bincount(population.patients)), []
    largest = max(total.step.share_asked for total in learning.rounds)
    # Smaller samples of the same patients would add a sampling error of their own.
    for total in (each for each in learning.rounds if each.step.share_asked == largest):
        present = {each.name for each in learning.study.taking_part(total.request.absent)}
        if present & learning.left_out:
            continue
        step = learning.study.steps(GradedVotes)[total.request.release]
        request = asked_in(learning, total.request, step)
        rounds.append(Round(request, total.values[0], total.variance, rows * total.coverage))
    if not rounds:
        raise InputError("every round holds the votes of a hospital that failed the screening")
    baselines = learning.baselines
    assert baselines
    baseline = rounds[-1].asked.baseline.astype(float)

    tilts: Floats = np.zeros((len(population.patients), 0))
    if learning.products:
        correction = Correction.of(population, learning.products, rows)
        population = population.correlated(correction.columns, correction.change)
        tilts = correction.errors(population)
    votes = Votes(task.kind, rounds, population, baselines)
    scores = votes.student + votes.case_mix
    terms = Terms.of(encoding.columns, population.values, asked, scores)
    evidence = Evidence(tables, baseline, scores, votes.others, terms.additive)
    within = votes.within(terms.design)
    if drift := learning.drift:  # Each round's baseline has followed its student.
        within = within - drift.absorbed(population.features, within)
        votes.offsets += drift.absorbed(population.features, votes.student)
    fit = Fit(votes, replace(terms, design=within), model := task.outcome_model(evidence))
    if drift:
        errors = drift.errors(population.features, votes.student)
        redrawn = [_shifted(model, each * math.sqrt(len(errors))) for each in errors]
    else:
        redrawn = [
            task.outcome_model(
                evidence._replace(
                    tables=[_renoised(each, generator) for each in tables], deviate=(-1) ** draw
                )
            )
            for draw in range(REDRAWS)
        ]
    return fit.contrasts(redrawn, tilts), max(population.effective_size / 2, 4)


def _rows(learning: Learning, visits: Ints) -> float:
    """Return about how many rows vote. Counts bound each patient's weight, and votes do not."""
    study, overall = learning.study, pooled_table(learning.count_tables)
    declared = study.patients * (1 - study.method.validation) * visits.mean()
    bounded = visits.sum() / np.minimum(visits, study.data.most_rows or 1).sum()
    present = study.taking_part(learning.count_tables[-1].absent)
    share = sum(each.patients for each in present) / study.patients
    counted = rows_in(overall.counts[:, 0]) * bounded / share
    noise = rows_in(overall.variance) / share**2
    trust = 1 / (1 + noise / (0.1 * declared) ** 2)
    return max(float(declared + trust * (counted - declared)), 1)


def _renoised(table: CountTable, generator: np.random.Generator) -> CountTable:
    noise = generator.normal(size=table.counts.shape) * np.sqrt(table.variance)[:, None]
    return CountTable(table.counts + noise, table.variance, table.edges)


def _shifted(model: OutcomeModel, change: Floats) -> OutcomeModel:
    return lambda logits, centred: model(logits + change, centred)
