"""Each row's graded votes for a linear student: its residuals, times its products with the queries."""

from collections.abc import Callable

import numpy as np

from learners.encoder import Encoder
from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snap_features, snapped_weights
from learners.linear.queries import QueryProducts, uploader
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints, Matrix
from protocols.outcomes import outcome_kind
from protocols.study.methods.graded import (
    ColumnProducts,
    GradedRequest,
    GradedVotes,
    Means,
    Queries,
)
from protocols.study.methods.hospitals import HospitalResiduals, ResidualsRequest
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, require
from teacher_node.kernel.parts import Products, Table
from teacher_node.kernel.work import Context, Work

Residuals = Callable[[Floats, Ints], Floats]
"""Returns (rows, heads) from some rows' design matrix, and their places in the cohort."""


def graded_votes(step: GradedVotes, request: Request, context: Context) -> Work:
    outcome, encoder = context.study.outcome, checked_encoder(request, context)
    kind, features = outcome_kind(outcome), encoder.architecture(LINEAR, outcome).features
    asked = GradedRequest.read(
        request, step, features=features, cells=kind.cells, hospitals=len(context.study.hospitals)
    )
    arrays = asked.expansion.values()
    require(all(each.dtype == np.float32 and np.isfinite(each).all() for each in arrays))
    expansion = Expansion.from_arrays(asked.expansion)
    require(expansion.fits(features) and asked.student.shape[1] == 1 + features + expansion.size)
    student, baseline = snapped_weights(asked.student).T, asked.baseline.astype(float)
    offsets = None if asked.offsets is None else snapped_weights(asked.offsets)
    means = None if asked.means is None else snap_features(asked.means.T.copy())

    def residuals(design: Floats, rows: Ints) -> Floats:
        """The design is centred in place, so the queries read it within the hospital too."""
        place = context.place(rows)
        if means is not None:
            design[:, 1 : 1 + features] -= means.take(place, axis=1).T
        logits = design @ student + (0 if offsets is None else offsets[place])
        return kind.residuals(logits, context.cohort.truth[rows], baseline)

    return votes_along(context, encoder, expansion, residuals, asked.queries)


def means(step: Means, request: Request, context: Context) -> Work:
    encoder, size = checked_encoder(request, context), step.features + 1
    require(step.features == encoder.architecture(LINEAR, context.study.outcome).features)
    queries = Queries.read(request, size, size, diagonal=True)
    return votes_along(
        context, encoder, Expansion(), lambda _, rows: context.cohort.shares[rows, None], queries
    )


def column_products(step: ColumnProducts, request: Request, context: Context) -> Work:
    encoder = checked_encoder(request, context)
    size = 1 + encoder.architecture(LINEAR, context.study.outcome).features
    queries = snapped_weights(request.floats("queries", size, step.columns))

    def work() -> Products:
        features = context.cohort.features(encoder)

        def factors(rows: Ints) -> tuple[Floats, Floats]:
            scores = Expansion().design(features[rows]) @ queries
            return scores * context.cohort.shares[rows, None], scores

        return Products(factors)

    return work


def hospital_residuals(step: HospitalResiduals, request: Request, context: Context) -> Work:
    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    kind, size = outcome_kind(study.outcome), encoder.architecture(LINEAR, study.outcome).features
    require(step.heads == len(study.outcome.heads))
    asked = ResidualsRequest.read(
        request, step, features=size, cells=kind.cells, hospitals=len(study.hospitals)
    )
    student, levels = snapped_weights(asked.student).T, asked.first + asked.offsets

    def work() -> Table:
        features = cohort.features(encoder)

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            logits = Expansion().design(features[rows]) @ student
            low, high, own = (
                kind.residuals(each, cohort.truth[rows], asked.baseline) / asked.limits[0]
                for each in (
                    *(logits + shift for shift in asked.shifts),
                    np.broadcast_to(levels[context.place(rows)], logits.shape),
                )
            )
            scores = ((logits - asked.first) / asked.limits[1]).clip(-1, 1)
            records, extreme = cohort.shares[rows, None], kind.extreme(cohort.truth[rows])[:, None]
            parts = np.broadcast_arrays(records, low, high, own * scores, extreme)
            values = np.stack(parts, axis=2).clip(-1, 1)
            cells = np.arange(values[0].size).reshape(step.shape)
            return np.arange(len(rows))[:, None, None], cells, values * asked.weights

        return Table(entries)

    return work


def votes_along(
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
