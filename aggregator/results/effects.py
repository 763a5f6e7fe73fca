"""effects.csv: each column's adjusted effect, with a 95% interval. It costs no further privacy."""

import math

import numpy as np
import pandas as pd
from scipy import special

from aggregator.learning import Learning
from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.study.methods.graded import GradedRequest, GradedVotes
from student.counts import CountTable, rows_in
from student.effects.correlations import Correction
from student.effects.estimating import Contrasts, Fit
from student.effects.population import Population
from student.effects.terms import Move, Terms, moves
from student.effects.votes import Round, Votes
from student.marginals import Marginal
from student.tasks.tables import pooled_table
from student.tasks.task import Evidence

COLUMNS = ["column", "from", "to", "estimate", "lower", "upper", "note"]
MAX_FEATURES = 1_000
LEAST_ROUNDS = 3
REDRAWS = 8
WIDEST = math.log(10)  # half an interval, in the logits
MAX_PRIOR_SHARE = 0.1  # of an effect's prior variance, that may be left
TOO_NOISY = "Cannot be estimated: too few patients for this budget, or other columns say the same."
ONE_VALUE = "Cannot be estimated: the pool has too few different values."


def effects_table(learning: Learning) -> pd.DataFrame | None:
    """Return a row for each move, with a note in place of the figures that cannot be had.

    A study without columns, or without a pool, has no table.
    """
    columns, pool = learning.pool.encoder.encoding.columns, learning.pool.values
    if not (columns and len(pool)):
        return None
    shown = list(pool.T)
    if learning.pool.synthetic is not None:  # The table must not quote a pool that is not shared.
        shown = [Marginal.of(column, np.zeros(0)).values for column in columns]
    asked = [moves(*each) for each in zip(columns, shown, strict=True)]
    count = sum(map(len, asked))
    figures = np.full((count, 3), np.nan)
    try:
        _check_study(learning)
        found, freedom = _contrasts(learning, asked)
    except InputError as why:
        notes = [f"Cannot be estimated: {why}."] * count
    else:
        half = special.stdtrit(freedom, 0.975) * np.sqrt(found.variances)
        known = (half < WIDEST) & (found.variances < MAX_PRIOR_SHARE * found.prior_variances)
        ends = found.values[known, None] + half[known, None] * [0, -1, 1]
        figures[known] = learning.task.effect_sizes(ends, learning.calibration)
        notes = ["" if each else TOO_NOISY for each in known]
    rows, results = [], zip(figures, notes, strict=True)
    for column, own in zip(columns, asked, strict=True):
        for move, (three, note) in zip(own, results, strict=False):
            rows.append(
                (column.name, move.start, move.end, *(float(f"{x:.5g}") for x in three), note)
            )
        if not own:
            rows.append((column.name, "", "", np.nan, np.nan, np.nan, ONE_VALUE))
    return pd.DataFrame(rows, columns=COLUMNS)


def _check_study(learning: Learning) -> None:
    """Raise the reason, if the study can have no effects at all."""
    study, rounds = learning.study, [each.request.release for each in learning.rounds]
    found = {
        "this kind of outcome has no measure of effect": not learning.task.effect_name,
        "the outcome has several classes or findings. Pick one with --positive": (
            len(study.outcome.heads) > 1
        ),
        "effects cannot be adjusted for images": study.encoding.images,
        "only the default method, graded votes for the linear student, gives effects": not (
            set(rounds) <= study.steps(GradedVotes).keys()
        ),
        f"effects need {LEAST_ROUNDS} rounds or more": len(rounds) < LEAST_ROUNDS,
        "the counts of outcomes were lost": len(learning.count_tables) < 2,
        f"the columns make over {MAX_FEATURES:,} features. Choose some with --features": (
            len(study.encoding.names) > MAX_FEATURES
        ),
    }
    for why, met in found.items():
        if met:
            raise InputError(why)


def _contrasts(learning: Learning, asked: list[list[Move]]) -> tuple[Contrasts, float]:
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
        step = learning.study.steps(GradedVotes)[total.request.release]
        request = GradedRequest.read(
            total.request, step, features=len(encoding.names), cells=task.kind.cells
        )
        rounds.append(Round(request, total.values[0], total.variance, rows * total.coverage))
    baseline = rounds[-1].asked.baseline.astype(float)

    def fitted(population: Population) -> tuple[Votes, Evidence, Fit]:
        votes = Votes(task.kind, rounds, population)
        terms = Terms.of(encoding.columns, population.values, asked, votes.student)
        evidence = Evidence(tables, baseline, votes.student, terms.additive)
        return votes, evidence, Fit(votes, terms, task.outcome_model(evidence))

    votes, evidence, fit = fitted(population)
    if (correction := Correction.of(votes, fit.equations)).matters:
        population = population.correlated(correction.columns, correction.change)
        votes, evidence, fit = fitted(population)
    redrawn = [
        task.outcome_model(
            evidence._replace(
                tables=[_renoised(each, generator) for each in tables], deviate=(-1) ** draw
            )
        )
        for draw in range(REDRAWS)
    ]
    return fit.contrasts(redrawn, correction.errors(population)), max(population.worth / 2, 4)


def _rows(learning: Learning, visits: Ints) -> float:
    """Return about how many rows vote. Counts bound each patient's weight, and votes do not."""
    study, overall = learning.study, pooled_table(learning.count_tables)
    declared = study.patients * (1 - study.method.validation) * visits.mean()
    bounded = visits.sum() / np.minimum(visits, study.data.most_rows or 1).sum()
    counted = rows_in(overall.counts[:, 0]) * bounded
    noise = rows_in(overall.variance)
    trust = 1 / (1 + noise / (0.1 * declared) ** 2)
    return max(float(declared + trust * (counted - declared)), 1)


def _renoised(table: CountTable, generator: np.random.Generator) -> CountTable:
    noise = generator.normal(size=table.counts.shape) * np.sqrt(table.variance)[:, None]
    return CountTable(table.counts + noise, table.variance, table.edges)
