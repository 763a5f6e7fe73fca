"""Each row's part of a time to an event's own releases."""

import numpy as np

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.outcomes.survival import Survival
from protocols.study.methods.graded import Queries
from protocols.study.methods.hazards import PERIODS, HazardRequest, HazardResiduals, MeansOverTime
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, checked_student, require
from teacher_node.handlers.counting import student_scores
from teacher_node.handlers.graded import votes_along
from teacher_node.kernel.parts import Table
from teacher_node.kernel.work import Context, Work

MOST_HAZARD = 10  # in one band


def means_over_time(step: MeansOverTime, request: Request, context: Context) -> Work:
    study, encoder, size = context.study, checked_encoder(request, context), step.features + 1
    require(step.features == encoder.architecture(LINEAR, study.outcome).features)
    kind, queries = Survival(study.outcome), Queries.read(request, size, size, diagonal=True)
    ends = request.floats("ends", PERIODS).astype(float)
    hazards = request.floats("hazards", len(study.outcome.heads), kind.bands).astype(float)
    require(((hazards >= 0) & (hazards < MOST_HAZARD)).all() and (ends >= 0).all())

    def weights(design: Floats, rows: Ints) -> Floats:
        """Midway between a row's events and its expected ones, as the trapezoid rule has it."""
        flat, so_far = np.zeros((len(rows), len(hazards))), []
        for end in ends:
            own = kind.until(context.cohort.truth[rows], end)
            so_far.append(own.event - kind.martingale(flat, own, hazards)[:, 0] / 2)
        return np.diff(np.column_stack(so_far), prepend=0)

    return votes_along(context, encoder, Expansion(), weights, queries)


def hazard_residuals(step: HazardResiduals, request: Request, context: Context) -> Work:
    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    kind, size = Survival(study.outcome), encoder.architecture(LINEAR, study.outcome).features
    asked = HazardRequest.read(request, step, bands=kind.bands, features=size)
    # Interpolating among points that are out of order would depend on the row before.
    require(all((np.diff(each) >= 0).all() for each in (asked.scores, asked.knots)))
    require((asked.hazards >= 0).all() and (asked.ends >= 0).all())
    model = checked_student(request.section("student"), study.student_model, encoder, study.outcome)
    queries = snapped_weights(asked.queries)

    def work() -> Table:
        scores, own = np.zeros((len(cohort), step.heads)), cohort.asked(step)
        scores[own], features = (
            student_scores(model, encoder, own, context),
            cohort.features(encoder),
        )

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            values = Expansion().design(features[rows]) @ queries
            added = asked.entries(kind, cohort.truth[rows], scores[rows], values)
            return np.arange(len(rows))[:, None], np.arange(*step.shape), added

        return Table(entries)

    return work
