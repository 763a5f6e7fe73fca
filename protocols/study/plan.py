"""The plan: every release, with its size and noise, fixed before any record is read."""

from functools import lru_cache
from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from protocols.catalogue import Catalogue
from protocols.privacy import accounting
from protocols.privacy.releases import Release
from protocols.study.steps import Step

STEPS = Catalogue[type[Step]](
    {
        "counts": "protocols.study.steps:Counts",
        "cohort": "protocols.study.cohort_counts:CohortCounts",
        "moments": "protocols.study.steps:Moments",
        "histograms": "protocols.study.methods.graded:Histograms",
        "means": "protocols.study.methods.graded:Means",
        "column products": "protocols.study.methods.graded:ColumnProducts",
        "hospital residuals": "protocols.study.methods.hospitals:HospitalResiduals",
        "means over time": "protocols.study.methods.hazards:MeansOverTime",
        "hazard residuals": "protocols.study.methods.hazards:HazardResiduals",
        "token counts": "protocols.study.methods.tokens:TokenCounts",
        "token votes": "protocols.study.methods.tokens:TokenVotes",
        "graded votes": "protocols.study.methods.graded:GradedVotes",
        "outcomes by arm": "protocols.study.methods.exposure:ArmOutcomes",
        "cohort by arm": "protocols.study.methods.exposure:ArmCohort",
        "logits by arm": "protocols.study.methods.exposure:ArmLogits",
        "exposure information": "protocols.study.methods.exposure:ExposureInformation",
        "exposure gradients": "protocols.study.methods.exposure:ExposureGradients",
        "exposure score": "protocols.study.methods.exposure:ExposureScore",
        "network votes": "protocols.study.methods.networks:NetworkVotes",
        "training": "protocols.study.methods.ensemble:Training",
        "votes": "protocols.study.methods.ensemble:Votes",
        "survey": "protocols.study.methods.validation:Survey",
        "validation": "protocols.study.methods.validation:ValidationSums",
    }
)
"""Every kind of step that a plan may hold."""


def _known_step(given: object) -> Step:
    fields = dict(given) if isinstance(given, Step | dict) else {}
    if (kind := str(fields.get("kind"))) not in STEPS:
        raise ValueError(f"there is no step of kind {kind!r}")
    return STEPS[kind].model_validate(fields)


Plan = tuple[Annotated[SerializeAsAny[Step], BeforeValidator(_known_step)], ...]


def held_out_releases(plan: Plan) -> list[Release]:
    return [step.release for step in plan if step.held_out]


def bounds(plan: Plan) -> list[list[Release]]:
    """Return lists of releases, each of which alone bounds the cost to a patient not held out.

    The votes of DP-SGD teachers are post-processing of their training, so either may be charged.
    """
    steps = [step for step in plan if not step.held_out]
    lists = [[step.release for step in steps if not step.trains_teachers]]
    if any(step.trains_teachers for step in steps):
        lists.append([step.release for step in steps if not step.polls_teachers])
    return lists


@lru_cache
def cost(plan: Plan, delta: float, hospitals: int = 1) -> float:
    """Return the plan's ε for a patient whom `hospitals` hospitals hold.

    At each, a patient is either held out or not, so the dearest such split is the cost.
    """
    held_out = held_out_releases(plan)

    def split(times: int) -> float:
        held = accounting.at_hospitals(held_out, times)
        return min(
            accounting.epsilon(held + accounting.at_hospitals(bound, hospitals - times), delta)
            for bound in bounds(plan)
        )

    return max(map(split, range(hospitals + 1 if held_out else 1)))
