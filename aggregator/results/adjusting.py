"""From the rounds' releases to each move's adjusted effect on the logits."""

import math
from dataclasses import replace

import numpy as np

from aggregator.learning import Learning
from aggregator.methods.graded_rounds import asked_in
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.study.methods.graded import GradedVotes
from student.counts import CountTable, rows_in
from student.effects.correlations import Correction
from student.effects.estimating import Contrasts, Fit
from student.effects.population import Population
from student.effects.terms import Move, Terms
from student.effects.votes import Round, Votes
from student.tasks.tables import pooled_table
from student.tasks.task import Evidence, OutcomeModel

REDRAWS = 8


def adjusted_contrasts(learning: Learning, asked: list[list[Move]]) -> tuple[Contrasts, float]:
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
