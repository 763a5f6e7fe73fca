"""How a hospital answers the steps of graded votes. Each patient is a teacher."""

from collections.abc import Callable

import numpy as np

from learners.encoder import Encoder
from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.linear.queries import QueryProducts, uploader
from learners.specs import LINEAR
from learners.teachers.graded import clipped_sum, clipped_table
from protocols.arrays import Floats, Ints, Matrix
from protocols.study.methods.graded import (
    GradedRequest,
    GradedVotes,
    HistogramRequest,
    Histograms,
    Means,
    Queries,
)
from protocols.study.request import Refusal, RefusedError, Request
from student.tasks import task_of
from teacher_node.work import Context, Result, Work, checked_encoder, checked_expansion, prepare

Residuals = Callable[[Floats, Ints], Floats]
"""Returns (rows, heads) from some rows' design matrix, and their places in the cohort."""


@prepare.register
def graded_votes(step: GradedVotes, request: Request, context: Context) -> Work:
    study, encoder = context.study, checked_encoder(request, context)
    task, features = task_of(study.outcome), encoder.architecture(LINEAR, study.outcome).features
    asked = GradedRequest.read(request, step, features=features, cells=task.cells)
    expansion = checked_expansion(asked.expansion, features, most_added=step.added)
    if asked.student.shape[1] != 1 + features + expansion.size:
        raise RefusedError(Refusal.MALFORMED)
    student, baseline = snapped_weights(asked.student).T, asked.baseline.astype(float)

    def residuals(design: Floats, rows: Ints) -> Floats:
        return task.residuals(design @ student, context.cohort.truth[rows], baseline)

    return _votes(step, context, encoder, expansion, residuals, asked.queries)


@prepare.register
def means(step: Means, request: Request, context: Context) -> Work:
    encoder, size = checked_encoder(request, context), step.features + 1
    if step.features != encoder.architecture(LINEAR, context.study.outcome).features:
        raise RefusedError(Refusal.MALFORMED)
    queries = Queries.read(request, size, size, diagonal=True)
    return _votes(
        step, context, encoder, Expansion(), lambda _, rows: np.ones((len(rows), 1)), queries
    )


@prepare.register
def histograms(step: Histograms, request: Request, context: Context) -> Work:
    encoding, cohort = context.study.encoding, context.cohort
    asked = HistogramRequest.read(request, step, encoding)

    def work() -> Result:
        rows, weights = cohort.asked(step), np.zeros(step.shape)
        weights[: len(asked.weights)] = asked.weights
        column, row, bins = asked.counted(cohort.cells.numbers(asked.columns.tolist(), rows))
        patient, cell = cohort.patient[rows[row]], column * step.bins + bins
        return Result(
            clipped_table(patient, cell, weights.flat[cell], weights.size, norm=step.norm)
        )

    return work


def _votes(
    step: GradedVotes | Means,
    context: Context,
    encoder: Encoder,
    expansion: Expansion,
    residuals: Residuals,
    queries: Queries,
) -> Work:
    """Return the work of summing residuals times the features' products with each query."""
    cohort, upload = context.cohort, uploader(context.device)
    products = QueryProducts(snapped_weights(queries.matrix), upload, diagonal=queries.diagonal)
    (heads, width), asked = step.shape, queries.matrix.shape[1]

    def work() -> Result:
        features, taught = cohort.features(encoder), cohort.asked(step)

        def factors(rows: Ints) -> tuple[Matrix, Matrix]:
            design = expansion.design(features[rows])
            return upload(residuals(design, rows)), products(upload(design))

        total = np.zeros((heads, width), np.int64)
        total[:, :asked] = clipped_sum(
            factors, taught, cohort.patient[taught], (heads, asked), norm=step.norm
        )
        return Result(total)

    return work
