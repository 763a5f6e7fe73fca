"""How a hospital answers the steps that every method uses."""

import math

import numpy as np

from learners.encoder import Encoder
from learners.model import Model, head_scores
from learners.teachers.graded import clipped_sum, clipped_table
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from protocols.study.cohort_counts import CohortCounts, CohortRequest, cells_of
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import CLIP, Counts, CountsRequest, Moments
from student.counts import band_of
from student.tasks import task_of
from student.training.synthetic_pool import moment_rows
from teacher_node.work import Context, Result, Work, checked_encoder, checked_student, prepare


@prepare.register
def counts(step: Counts, request: Request, context: Context) -> Work:
    study, cohort, task = context.study, context.cohort, task_of(context.study.outcome)
    asked, encoder, model = (
        CountsRequest.read(request, step),
        checked_encoder(request, context),
        None,
    )
    if step.cells != task.cells:
        raise RefusedError(Refusal.MALFORMED)
    if step.bands > 1:
        model = checked_student(asked.student, study.student_model, encoder, study.outcome)

    def work() -> Result:
        rows = cohort.asked(step)
        band: Ints = np.zeros((len(rows), step.heads), int)
        added = task.counts(cohort.truth[rows])
        if model and asked.baseline is not None:
            with np.errstate(all="ignore"):
                scores = _scores(model, encoder, rows, context)
                band = band_of(scores, asked.edges)
                added = task.banded_counts(cohort.truth[rows], scores, asked.baseline.astype(float))
        group: Ints = np.zeros(len(rows), int)
        if step.group:
            group = step.group.places(cohort.records.column(step.group.name))[rows]
        first = np.ravel_multi_index((np.arange(step.heads), group[:, None], band, 0), step.shape)
        return Result(
            clipped_table(
                cohort.patient[rows, None, None],
                first[..., None] + np.arange(step.cells),
                added * asked.weights,
                math.prod(step.shape),
                norm=step.norm,
            )
        )

    return work


@prepare.register
def cohort_counts(step: CohortCounts, request: Request, context: Context) -> Work:
    encoding, cohort = context.study.encoding, context.cohort
    asked = CohortRequest.read(request, step, encoding)

    def work() -> Result:
        rows = cohort.asked(step)
        # A patient's cells in a column add up to at most CLIP / √columns, whatever they are.
        weights = math.isqrt(CLIP**2 // step.columns) // np.bincount(cohort.patient)[cohort.patient]
        total = np.zeros(step.shape, np.int64)
        for own, place, cuts in zip(total, asked.columns, asked.cuts, strict=True):
            column = encoding.columns[place]
            cells = cells_of(column, cohort.cells.values(place, rows), cuts)
            own += np.bincount(cells, weights[rows], len(own)).astype(np.int64)
        return Result(total)

    return work


@prepare.register
def moments(step: Moments, request: Request, context: Context) -> Work:
    cohort, bounds = context.cohort, context.study.encoding.bounds

    def work() -> Result:
        features, rows, size = cohort.inputs(), cohort.one_row_each(), step.features + 1

        def factors(own: Ints) -> tuple[Floats, Floats]:
            scaled = moment_rows(features[own], bounds)
            return scaled, scaled.copy()

        return Result(
            clipped_sum(factors, rows, cohort.patient[rows], (size, size), norm=step.norm)
        )

    return work


def _scores(model: Model, encoder: Encoder, rows: Ints, context: Context) -> Floats:
    """Return each row's scores, from that row alone. A linear model's are exact sums."""

    def logits(part: Model) -> Floats:
        if part.is_linear:
            return part.logits(Subset(context.cohort.features(encoder), rows))
        kind, inputs = part.architecture, context.cohort.inputs(part.architecture.name, encoder)
        from learners.devices import choose_device
        from learners.prediction import separate_logits, turns

        # A patient's rows take neighbouring places, so that they share a batch.
        keys = context.cohort.teacher(2**32)[rows] + turns(context.cohort.patient[rows])
        device = choose_device(context.device)
        return separate_logits(kind, part.weights, Subset.of(inputs, rows), keys, device=device)

    return head_scores(model.combined(logits), multi_label=model.architecture.multi_label)
