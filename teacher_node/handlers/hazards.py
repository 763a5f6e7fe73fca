"""Each row's martingale residuals under the calibrated student."""

import numpy as np

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.outcomes.survival import Survival
from protocols.study.methods.hazards import HazardRequest, HazardResiduals
from protocols.study.request import Request
from teacher_node.handlers.checks import checked_encoder, checked_student, require
from teacher_node.handlers.counting import student_scores
from teacher_node.kernel.parts import Table
from teacher_node.kernel.work import Context, Work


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
