"""How a hospital works out each patient's part of a step. The kernel bounds and sums the parts."""

from collections.abc import Callable
from typing import Any

from protocols.study.cohort_counts import CohortCounts
from protocols.study.methods.ensemble import Training, Votes
from protocols.study.methods.exposure import (
    ArmCohort,
    ArmLogits,
    ArmOutcomes,
    ExposureGradients,
    ExposureInformation,
    ExposureScore,
)
from protocols.study.methods.graded import ColumnProducts, GradedVotes, Histograms, Means
from protocols.study.methods.hazards import HazardResiduals
from protocols.study.methods.hospitals import HospitalResiduals
from protocols.study.methods.networks import NetworkVotes
from protocols.study.methods.tokens import TokenCounts, TokenVotes
from protocols.study.methods.validation import Survey, ValidationSums
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import Counts, Moments, Step
from teacher_node.handlers import (
    counting,
    ensemble,
    exposure,
    graded,
    hazards,
    networks,
    tokens,
    validation,
)
from teacher_node.kernel.work import Context, Work

HANDLERS: dict[type[Step], Callable[[Any, Request, Context], Work]] = {
    Counts: counting.counts,
    CohortCounts: counting.cohort_counts,
    Moments: counting.moments,
    Histograms: counting.histograms,
    Means: graded.means,
    ColumnProducts: graded.column_products,
    HospitalResiduals: graded.hospital_residuals,
    HazardResiduals: hazards.hazard_residuals,
    TokenCounts: tokens.token_counts,
    TokenVotes: tokens.token_votes,
    GradedVotes: graded.graded_votes,
    ArmOutcomes: exposure.arm_outcomes,
    ArmCohort: exposure.arm_cohort,
    ArmLogits: exposure.arm_logits,
    ExposureInformation: exposure.information,
    ExposureGradients: exposure.gradients,
    ExposureScore: exposure.score,
    NetworkVotes: networks.network_votes,
    Training: ensemble.training,
    Votes: ensemble.votes,
    Survey: validation.survey,
    ValidationSums: validation.validation_sums,
}


def handle(step: Step, request: Request, context: Context) -> Work:
    """Return the work for a step, or refuse a request that does not fit it."""
    if type(step) not in HANDLERS:
        raise RefusedError(Refusal.NOT_PLANNED)
    return HANDLERS[type(step)](step, request, context)
