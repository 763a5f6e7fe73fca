"""Each row's part in the counts of tokens, and in the votes on them. Both stay sparse."""

import numpy as np
from scipy import sparse

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.specs import LINEAR
from learners.tokens import TokenInputs, limited, query_products, vector_width
from protocols.arrays import Floats, Ints
from protocols.outcomes import outcome_kind
from protocols.study.methods.tokens import TokenCounts, TokenRequest, TokenStudent, TokenVotes
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder
from teacher_node.kernel.parts import Table
from teacher_node.kernel.work import Context, Work


def token_counts(step: TokenCounts, request: Request, context: Context) -> Work:
    tokens = context.study.encoding.tokens
    assert tokens  # The step's `problems` see to that.
    asked = TokenRequest.read(request, tokens, buckets=step.buckets, dense=1, axes=1)
    queries = asked.queries.repeat(step.checks)

    def work() -> Table:
        inputs = TokenInputs.of(context.cohort.records, tokens, context.device)

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            ones, bag = np.ones((len(rows), 1)), inputs.among(asked.buckets, rows, step.checks)
            products, _ = query_products(ones * asked.axes, bag, queries)
            return _entries(ones * asked.scale, products, step.shape[1])

        return Table(entries)

    return work


def token_votes(step: TokenVotes, request: Request, context: Context) -> Work:
    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    kind, tokens = outcome_kind(study.outcome), study.encoding.tokens
    assert tokens
    dense = 1 + encoder.architecture(LINEAR, study.outcome).features + vector_width(tokens)
    asked = TokenRequest.read(request, tokens, buckets=step.buckets, dense=dense, axes=step.axes)
    sent = TokenStudent.read(
        request, heads=step.heads, weights=dense + len(asked.buckets), cells=kind.cells
    )
    student, axes = snapped_weights(sent.student).T, snapped_weights(asked.axes)

    def work() -> Table:
        inputs = TokenInputs.of(cohort.records, tokens, context.device)
        features = cohort.features(encoder)

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            design = np.hstack([Expansion().design(features[rows]), inputs.vectors[rows]])
            bag = inputs.among(asked.buckets, rows)
            logits = design @ student[:dense] + bag @ student[dense:]
            residuals = kind.residuals(logits, cohort.truth[rows], sent.baseline)
            products, _ = query_products(design @ axes, bag, asked.queries)
            return _entries(
                asked.scale * limited(residuals, sent.limit[0]), products, step.shape[1]
            )

        return Table(entries)

    return work


def _entries(left: Floats, right: sparse.csr_array, width: int) -> tuple[Ints, Ints, Floats]:
    """Return each row's outer product, for a table that has `width` cells for each head."""
    row = np.repeat(np.arange(len(left)), np.diff(right.indptr))
    cells = right.indices[:, None] + width * np.arange(left.shape[1])
    return row[:, None], cells, left[row] * right.data[:, None]
