"""How a hospital works out each patient's part of a step. The kernel bounds and sums the parts."""

from collections.abc import Iterable

from protocols.catalogue import Catalogue
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import Step
from teacher_node.kernel.work import Context, Handler, Work

HANDLERS = Catalogue[Handler](
    {
        "counts": "teacher_node.handlers.counting:counts",
        "cohort": "teacher_node.handlers.counting:cohort_counts",
        "moments": "teacher_node.handlers.counting:moments",
        "histograms": "teacher_node.handlers.counting:histograms",
        "means": "teacher_node.handlers.graded:means",
        "column products": "teacher_node.handlers.graded:column_products",
        "hospital residuals": "teacher_node.handlers.graded:hospital_residuals",
        "means over time": "teacher_node.handlers.hazards:means_over_time",
        "hazard residuals": "teacher_node.handlers.hazards:hazard_residuals",
        "token counts": "teacher_node.handlers.tokens:token_counts",
        "token votes": "teacher_node.handlers.tokens:token_votes",
        "graded votes": "teacher_node.handlers.graded:graded_votes",
        "outcomes by arm": "teacher_node.handlers.exposure:arm_outcomes",
        "cohort by arm": "teacher_node.handlers.exposure:arm_cohort",
        "logits by arm": "teacher_node.handlers.exposure:arm_logits",
        "exposure information": "teacher_node.handlers.exposure:information",
        "exposure gradients": "teacher_node.handlers.exposure:gradients",
        "exposure score": "teacher_node.handlers.exposure:score",
        "network votes": "teacher_node.handlers.networks:network_votes",
        "training": "teacher_node.handlers.ensemble:training",
        "votes": "teacher_node.handlers.ensemble:votes",
        "survey": "teacher_node.handlers.validation:survey",
        "validation": "teacher_node.handlers.validation:validation_sums",
    }
)


def import_handlers(plan: Iterable[Step]) -> None:
    """Import a plan's handlers now. A service may wait for days, and be upgraded meanwhile."""
    for step in plan:
        HANDLERS.get(step.kind)


def handle(step: Step, request: Request, context: Context) -> Work:
    """Return the work for a step, or refuse a request that does not fit it."""
    if step.kind not in HANDLERS:
        raise RefusedError(Refusal.NOT_PLANNED)
    return HANDLERS[step.kind](step, request, context)
