"""Each row's part of the steps that estimate the exposure's effect."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import LARGEST, snap_features, snapped_weights
from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind, outcome_kind
from protocols.study.cohort_counts import CELLS, CohortCounts
from protocols.study.methods.exposure import (
    LOGIT_BINS,
    ArmCohort,
    ArmLogits,
    ArmOutcomes,
    ExposureGradients,
    ExposureInformation,
    ExposureRequest,
    ExposureScore,
    ExposureStep,
    at_logits,
)
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, require
from teacher_node.handlers.counting import cohort_counts
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.parts import Products, Table
from teacher_node.kernel.work import Context, Work

QUERY_STEPS = 2**14  # The squares of a thousand such values add up exactly.
SECANT = 0.1  # the change in the logit, either way, over which a residual's slope is taken


class Rows(NamedTuple):
    """Some rows under the two fits. `residuals` gives r with their logits shifted, weighted.

    `drifted` gives the part of e · r that is due to e's mean at each time.
    """

    arm: Ints
    share: Floats
    residuals: Callable[[float], Floats]
    drifted: Callable[[float], Floats]
    unexplained: Floats
    curvature: Floats
    queries: Floats

    @property
    def directions(self) -> Floats:
        """The queries, shortened to a norm of at most 1. No label bears on that, so it biases no fit."""
        norms = np.sqrt(np.square(self.queries).sum(axis=1))
        return np.asarray(self.queries / np.maximum(norms, 1)[:, None])


def arm_outcomes(step: ArmOutcomes, request: Request, context: Context) -> Work:
    cohort, kind = context.cohort, outcome_kind(context.study.outcome)
    require(step.cells == len(kind.outcome.heads) * kind.cells)

    def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
        arm, share = _arms(step, cohort, rows)
        cells = arm[:, None] * step.cells + np.arange(step.cells)
        counts = kind.counts(cohort.truth[rows]).reshape(cells.shape) / kind.largest_norm
        return np.arange(len(rows))[:, None], cells, counts * _outcome_share(kind, share)[:, None]

    return lambda: Table(entries)


def arm_cohort(step: ArmCohort, request: Request, context: Context) -> Work:
    everyone = cohort_counts(CohortCounts(columns=step.columns), request, context)

    def work() -> Table:
        table = everyone()
        assert isinstance(table, Table)

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            (row, cell, value), (arm, share) = (
                table.entries(rows),
                _arms(step, context.cohort, rows),
            )
            return row, cell + arm[row] * step.columns * CELLS, np.where(share[row] > 0, value, 0)

        return Table(entries)

    return work


def arm_logits(step: ArmLogits, request: Request, context: Context) -> Work:
    _, fitted = _fitted(step, step.queries, request, context)
    edges = np.linspace(-1, 1, LOGIT_BINS + 1)[1:-1]

    def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
        own = fitted(rows)
        cells = own.arm * LOGIT_BINS + np.searchsorted(edges, own.queries[:, 0])
        return np.arange(len(rows)), cells, own.share

    return lambda: Table(entries)


def information(step: ExposureInformation, request: Request, context: Context) -> Work:
    _, fitted = _fitted(step, step.queries, request, context)

    def factors(rows: Ints) -> tuple[Floats, Floats]:
        own = fitted(rows)
        return own.directions * (own.share * own.curvature)[:, None], own.queries

    return lambda: Products(factors)


def gradients(step: ExposureGradients, request: Request, context: Context) -> Work:
    asked, fitted = _fitted(step, step.queries, request, context)

    def factors(rows: Ints) -> tuple[Floats, Floats]:
        own = fitted(rows)
        both = np.column_stack([own.residuals(0), own.share * own.curvature * own.unexplained])
        return both * asked.scales[:2], own.directions

    return lambda: Products(factors)


def score(step: ExposureScore, request: Request, context: Context) -> Work:
    asked, fitted = _fitted(step, step.queries, request, context)

    def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
        """The kernel passes all of a patient's rows together."""
        own, patient = fitted(rows), np.unique(context.cohort.patient[rows], return_inverse=True)[1]
        unexplained = own.unexplained / asked.limits[1]
        bounded = unexplained.clip(-1, 1)
        scores, below, above = (
            bounded * own.residuals(shift) - own.drifted(shift) for shift in (0, -SECANT, SECANT)
        )
        scores = _snapped(scores)
        squares = scores * np.bincount(patient, scores)[patient]
        values = np.column_stack([scores, squares, unexplained * (below - above) / (2 * SECANT)])
        return np.arange(len(rows))[:, None], np.arange(values.shape[1]), values * asked.scales

    return lambda: Table(entries)


def _arms(step: ExposureStep, cohort: Cohort, rows: Ints) -> tuple[Ints, Floats]:
    """Return whether each row is exposed, and its share of its patient, or 0 if in neither arm."""
    values = cohort.cells.values(step.column, rows)
    shares = np.isin(values, step.arms) / np.bincount(cohort.patient)[cohort.patient[rows]]
    return (values == step.arms[1]).astype(int), shares


def _outcome_share(kind: OutcomeKind, share: Floats) -> Floats:
    """Return the weight of each row's outcome, from its `share` of its patient."""
    return np.asarray(np.sign(share)) if kind.splits_patients else share


def _fitted(
    step: ExposureStep, queries: int, request: Request, context: Context
) -> tuple[ExposureRequest, Callable[[Ints], Rows]]:
    """Return the request's content, and what applies it to some rows. Every sum in that is exact."""
    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    kind, size = outcome_kind(study.outcome).single, study.encoding.size
    assert kind  # The plan was checked.
    shape = len(study.hospitals), queries
    asked = ExposureRequest.read(
        request, study.encoding, column=step.column, cells=kind.cells, shape=shape
    )
    arrays = asked.expansion.values()
    require(all(each.dtype == np.float32 and np.isfinite(each).all() for each in arrays))
    expansion = Expansion.from_arrays(asked.expansion)
    require(expansion.fits(size) and len(asked.student) == 1 + size + expansion.size)
    student, weights, offsets = map(snapped_weights, (asked.student, asked.weights, asked.offsets))
    block, fixed = study.encoding.blocks[step.column], snap_features(asked.fixed.copy())

    def fitted(rows: Ints) -> Rows:
        (arm, share), features = _arms(step, cohort, rows), np.array(cohort.features(encoder)[rows])
        features[:, block] = fixed
        design = expansion.design(features)
        terms = np.column_stack([design[:, : 1 + size], snap_features(design @ student), arm])
        values = _snapped(terms @ weights + offsets[context.place(rows)])
        truth = cohort.truth[rows]

        def bounded(found: Floats) -> Floats:
            limited = np.nan_to_num(found[:, 0] / asked.limits[0]).clip(-1, 1)
            return np.asarray(limited * _outcome_share(kind, share))

        def residuals(shift: float) -> Floats:
            return bounded(kind.residuals(values[:, :1] + shift, truth, asked.baseline))

        def drifted(shift: float) -> Floats:
            logits, means = values[:, :1] + shift, asked.drift / asked.limits[1]
            return bounded(kind.weighted_over_time(logits, truth, asked.baseline, means))

        curvature = at_logits(asked.curvature, values[:, 0])
        return Rows(arm, share, residuals, drifted, values[:, 1], curvature, values[:, 2:])

    return asked, fitted


def _snapped(values: Floats) -> Floats:
    return np.asarray(np.rint(values.clip(-LARGEST, LARGEST) * QUERY_STEPS) / QUERY_STEPS)
