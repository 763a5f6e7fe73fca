"""Each row's graded votes for a linear student: its residuals, times its products with the queries."""

from collections.abc import Callable

import numpy as np

from learners.encoder import Encoder
from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.linear.queries import QueryProducts, uploader
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints, Matrix
from protocols.outcomes import outcome_kind
from protocols.study.methods.graded import GradedRequest, GradedVotes, Means, Queries
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, require
from teacher_node.kernel.parts import Products
from teacher_node.kernel.work import Context, Work

Residuals = Callable[[Floats, Ints], Floats]
"""Returns (rows, heads) from some rows' design matrix, and their places in the cohort."""


def graded_votes(step: GradedVotes, request: Request, context: Context) -> Work:
    outcome, encoder = context.study.outcome, checked_encoder(request, context)
    kind, features = outcome_kind(outcome), encoder.architecture(LINEAR, outcome).features
    asked = GradedRequest.read(request, step, features=features, cells=kind.cells)
    arrays = asked.expansion.values()
    require(all(each.dtype == np.float32 and np.isfinite(each).all() for each in arrays))
    expansion = Expansion.from_arrays(asked.expansion)
    require(expansion.fits(features) and asked.student.shape[1] == 1 + features + expansion.size)
    student, baseline = snapped_weights(asked.student).T, asked.baseline.astype(float)

    def residuals(design: Floats, rows: Ints) -> Floats:
        return kind.residuals(design @ student, context.cohort.truth[rows], baseline)

    return _votes(context, encoder, expansion, residuals, asked.queries)


def means(step: Means, request: Request, context: Context) -> Work:
    encoder, size = checked_encoder(request, context), step.features + 1
    require(step.features == encoder.architecture(LINEAR, context.study.outcome).features)
    queries = Queries.read(request, size, size, diagonal=True)
    return _votes(context, encoder, Expansion(), lambda _, rows: np.ones((len(rows), 1)), queries)


def _votes(
    context: Context, encoder: Encoder, expansion: Expansion, residuals: Residuals, queries: Queries
) -> Work:
    upload = uploader(context.device)
    products = QueryProducts(snapped_weights(queries.matrix), upload, diagonal=queries.diagonal)

    def work() -> Products:
        features = context.cohort.features(encoder)

        def factors(rows: Ints) -> tuple[Matrix, Matrix]:
            design = expansion.design(features[rows])
            return upload(residuals(design, rows)), products(upload(design))

        return Products(factors)

    return work
