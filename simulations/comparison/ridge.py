"""Linear models without privacy: an outcome's own loss, under ridges that the evidence chooses."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind, Targets
from student.graded.prior import Prior
from student.tuning import Tuning

INTERCEPT_PENALTY = 0.01  # which keeps it finite at a hospital where nobody has the outcome
EVIDENCE_STEPS = 6
NEWTON_STEPS, LONGEST_STEP, SHORTEST_STEP = 25, 0.5, 0.01  # as root mean squares, in the logits


def evidence_ridge(
    kind: OutcomeKind, design: Floats, targets: Targets, baseline: Floats, levels: Sequence[Ints]
) -> tuple[Floats, Floats, float]:
    """Return `ridge`'s weights, each column's penalty, and a head's degrees of freedom.

    The penalties are a student's `Prior`, fitted to the marginal likelihood. Each of three `levels`
    numbers the columns that share a scale.
    """
    gram, groups = (design.T @ design).astype(float), np.array(levels, int)
    first = np.full(len(gram), min(1, len(design) / np.trace(gram[1:, 1:]).clip(1)))
    first[0], weights = 1 / INTERCEPT_PENALTY, None
    identity = sparse.eye_array(len(gram), format="csc")
    prior = Prior(identity, first, groups, np.ones(groups.shape), Tuning().prior_counts)
    for _ in range(EVIDENCE_STEPS):
        penalties = 1 / prior.variances
        weights = ridge(kind, design, targets, baseline, penalties, weights)
        curvature = kind.curvature(_times(design, weights), baseline).mean()
        variances = np.diag(np.linalg.inv(curvature * gram + np.diag(penalties)))
        prior.fit(np.sqrt(np.square(weights).mean(axis=1)), variances)
    assert weights is not None
    return weights, penalties, float(np.sum(1 - penalties * variances))


def ridge(
    kind: OutcomeKind,
    design: Floats,
    targets: Targets,
    baseline: Floats,
    penalties: Floats,
    start: Floats | None = None,
) -> Floats:
    """Return the (columns, heads) weights that minimise the loss plus Σ `penalties` × w² / 2.

    The first column of `design` is 1, for the intercept. Each step is one of Fisher scoring, solved
    by conjugate gradients, so that thousands of columns need no Hessian.
    """
    penalties = penalties[:, None]
    centre = np.eye(len(penalties), 1) * kind.first_logits(baseline)
    weights, squares = centre if start is None else start, np.einsum("ij,ij->j", design, design)

    def hessian_times(curvature: Floats, flat: Floats) -> Floats:
        vectors = flat.reshape(centre.shape)
        return np.ravel(_times(design.T, curvature * _times(design, vectors)) + penalties * vectors)

    logits = _times(design, weights)
    for _ in range(NEWTON_STEPS):
        residuals = kind.residuals(logits, targets, baseline)
        curvature = kind.curvature(logits, baseline)
        gradient = _times(design.T, residuals) - penalties * (weights - centre)
        hessian = linalg.LinearOperator(
            (centre.size,) * 2, partial(hessian_times, curvature), dtype=float
        )
        diagonal = np.outer(squares, curvature.mean(axis=0)) + penalties
        step, _ = linalg.cg(
            hessian, gradient.ravel(), rtol=0.1, M=sparse.diags(1 / diagonal.ravel())
        )
        change = _times(design, step.reshape(centre.shape))
        length = np.sqrt(np.square(change).mean())
        share = LONGEST_STEP / max(length, LONGEST_STEP)
        weights, logits = weights + share * step.reshape(centre.shape), logits + share * change
        if length < SHORTEST_STEP:
            break
    return np.asarray(weights)


def _times(matrix: Floats, vectors: Floats) -> Floats:
    """Multiply in the matrix's own precision, so that it is not copied."""
    return np.asarray(matrix @ vectors.astype(matrix.dtype), float)
