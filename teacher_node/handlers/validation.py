"""Each row's part of a private validation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats, Ints
from protocols.outcomes import outcome_kind
from protocols.outcomes.kind import band_of
from protocols.outcomes.scoring import scoring_of
from protocols.study.methods.validation import (
    ROWS_EACH,
    Survey,
    ValidationRequest,
    ValidationStep,
    ValidationSums,
)
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, checked_student
from teacher_node.handlers.counting import student_scores
from teacher_node.kernel.parts import Table
from teacher_node.kernel.work import Context, Work


class Placed(NamedTuple):
    """Where some rows lie. The first three have an axis for the rankings, after that of the rows.

    Attributes:
        counts: A row's cells, under its weight. They are 0 unless it is `scored`.
        visits: How many rows its patient has.
        records: How many outcomes its patient has: as many, or 1 if the rows are pieces of one.
    """

    ranked: Floats
    band: Ints
    counts: Floats
    scored: Bools
    visits: Ints
    records: Ints


def survey(step: Survey, request: Request, context: Context) -> Work:
    asked, placing = _placing(step, request, context)
    places = np.arange(asked.weights.size).reshape(step.shape)
    bands, cells, rows_each, fractional, unscored = step.split(places)

    def work() -> Table:
        placed = placing()

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            own = placed(rows)
            records, scored = own.records[:, None, None], own.scored[:, None, None]
            patient = 1 / own.visits[:, None, None]  # A patient's rows share a count of 1.
            weight = patient * records / np.maximum(records, asked.bound)
            parts = (
                (bands[:, :1] + own.band[..., None], scored * weight),
                (cells, own.counts),
                (rows_each[:, :1] + np.searchsorted(ROWS_EACH[:-1], records), scored * patient),
                (fractional, patient * (own.ranked % 1 > 0)[..., None]),
                (unscored, patient * ~scored),
            )
            cell, value = map(
                np.dstack, zip(*(np.broadcast_arrays(*p) for p in parts), strict=True)
            )
            return np.arange(len(rows))[:, None, None], cell, value * asked.weights.ravel()[cell]

        return Table(entries)

    return work


def validation_sums(step: ValidationSums, request: Request, context: Context) -> Work:
    (asked, placing), cohort = _placing(step, request, context), context.cohort
    places = np.arange(np.prod(step.shape)).reshape(step.shape)

    def work() -> Table:
        placed, group = placing(), np.zeros(len(cohort), int)
        if step.group:
            group[:] = cohort.groups[step.group]

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            own = placed(rows)
            row, ranking, cell = filled = np.nonzero(own.counts)
            weights = asked.weights[ranking, own.band[row, ranking], cell]
            values = own.counts[filled][:, None] * weights
            return row[:, None], places[ranking, group[rows[row]]], values

        return Table(entries)

    return work


def _placing(
    step: ValidationStep, request: Request, context: Context
) -> tuple[ValidationRequest, Callable[[], Callable[[Ints], Placed]]]:
    """Return a checked request, and the work that scores the cohort so that rows can be placed."""
    study, cohort = context.study, context.cohort
    scoring = scoring_of(outcome_kind(study.outcome))
    asked = ValidationRequest.read(request, step, scoring.parameters)
    encoder, model = checked_encoder(request, context), None
    if step.subject != "column":
        model = checked_student(asked.student, study.student_model, encoder, study.outcome)

    def work() -> Callable[[Ints], Placed]:
        rows, ranked = cohort.asked(step), np.zeros((len(cohort), step.rankings))
        if model:
            scores = student_scores(model, encoder, rows, context).astype(float)
            ranked[rows] = scoring.ranked(scores, asked.public)[:, : step.rankings]
        else:
            ranked[rows, 0] = cohort.cells.values(0, rows)
        scored = np.asarray(np.isfinite(ranked).all(axis=1))
        ranked[~scored] = 0
        visits = np.bincount(cohort.patient)[cohort.patient]
        records = np.ones_like(visits) if scoring.kind.splits_patients else visits
        weights = np.ones(step.rankings) * (scored / np.maximum(records, asked.bound))[:, None]

        def placed(rows: Ints) -> Placed:
            own = ranked[rows]
            counts = scoring.counts(cohort.truth[rows], own, asked.public) * weights[rows, :, None]
            band = band_of(own, asked.edges)
            return Placed(own, band, counts, scored[rows], visits[rows], records[rows])

        return placed

    return asked, work
