"""A time to an event's own releases: how those at risk drift, and checks of the student's hazards."""

from collections.abc import Callable, Sequence

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.counting import matched_scores
from aggregator.methods.products import affordable_columns, column_scores
from aggregator.methods.stage import Released, Stage
from learners.specs import LINEAR
from protocols.arrays import Floats
from protocols.outcomes.survival import Survival
from protocols.study.methods.hazards import PERIODS, HazardRequest, HazardResiduals, MeansOverTime
from protocols.study.request import nested
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import Payload
from student.drift import Drift
from student.graded.repair import CONSTANT, means_queries
from student.tasks.life_table import LifeCounts
from student.tasks.residuals import Residuals

COVERED = 0.999  # the share of the events that the periods hold


class HazardChecks(Stage):
    """Observed less expected events correct the calibration, and test for proportional hazards."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        if not (isinstance(facts.task.kind, Survival) and facts.delta) or facts.encoding.images:
            return []
        linear = facts.settings.method.student_model in (None, LINEAR)
        # It asks the same patients as the calibration did.
        step = HazardResiduals(
            heads=facts.heads,
            columns=affordable_columns(facts) if linear else 0,
            noise=facts.noise,
            sample=earlier[-1].share_asked,
        )
        needed = (facts.tuning.residuals_signal / (facts.patients * facts.mu)) ** 2
        return [(facts.copied(step), float(np.clip(needed, *facts.tuning.residuals_shares)))]

    def run(self, learning: Learning, released: Released) -> None:
        kind, tables, student = learning.task.kind, learning.count_tables, learning.student
        if not (tables and isinstance(kind, Survival)):
            return
        if not (counts := LifeCounts.overall(kind, tables)).shows_events:
            learning.warnings.append(
                "There are too few events for this budget: their count is lost in the noise, so the "
                "student's risks may be far off. Recalibrate it with `fedpate evaluate --recalibrate`."
            )
        if not (steps := learning.study.steps(HazardResiduals)):
            return
        if (features := student.features) is None:
            features = learning.pool.inputs(LINEAR)[student.pool_rows]
        scores = matched_scores(learning, tables[-1])
        residuals = Residuals(learning.calibration, scores, features, counts)

        def request(step: HazardResiduals, place: int) -> Payload:
            columns, directions = column_scores(learning, features, step.columns)
            asked = residuals.request(directions, learning.study.data.most_rows or 1)
            model = nested("student", student.model.weights)
            return Payload(asked.content() | model | {"columns": columns})

        for total in released(steps, request):
            if total.request.absent != tables[-1].absent:
                continue  # These are other patients than the student is calibrated to.
            sent, share = total.request, total.step.sample
            asked = HazardRequest.read(sent, total.step, bands=kind.bands, features=len(features.T))
            sums, variance = total.values / share, total.variance / share**2
            degrees_of_freedom = np.ravel(student.degrees_of_freedom)[0]
            learning.calibration = residuals.corrected(asked, sums, variance, degrees_of_freedom)
            names = [learning.study.encoding.columns[at].name for at in sent.content["columns"]]
            learning.trends = residuals.trends(asked, sums, variance, share, names)

    def sentence(self, study: Study) -> str:
        if not study.steps(HazardResiduals):
            return ""
        return (
            "Noisy sums of martingale residuals refined that, and tested for proportional hazards by "
            "comparing late follow-up with early."
        )


def drift_step(facts: Facts, sample: float) -> Shared:
    """Return the step and its share of the stage, if the outcome has entry times."""
    if not (isinstance(kind := facts.task.kind, Survival) and kind.entry):
        return []
    step = MeansOverTime(features=facts.features, noise=facts.noise, sample=sample)
    return [(facts.copied(step), facts.tuning.drift_share)]


def measure_drift(
    learning: Learning, released: Released, features: Floats
) -> Callable[[Floats], Floats]:
    """Return what gives a student's baseline, from its logits on these rows of `features`."""
    kind, cohort = learning.task.kind, learning.baseline
    assert cohort is not None
    if not (isinstance(kind, Survival) and kind.entry):
        return lambda logits: cohort
    through, queries = cohort[0, : kind.bands].cumsum(), means_queries(features).matrix
    last = np.searchsorted(through / through[-1], np.linspace(0, COVERED, PERIODS + 1)[1:])
    asked = {"queries": queries, "ends": kind.edges[1 + last], "hazards": kind.hazards(cohort)}
    payload = Payload({name: each.astype(np.float32) for name, each in asked.items()})
    for total in released(learning.study.steps(MeansOverTime), lambda step, place: payload):
        sizes = total.values[:, 0].clip(np.sqrt(total.variance)) / CONSTANT * queries[1, 1]
        learning.drift = Drift.of(total.values[:, 1:], sizes, total.variance)
    if (drift := learning.drift) is None:
        return lambda logits: cohort
    tilts = drift.tilts(features)
    return lambda logits: drift.baseline(kind, cohort, tilts @ logits)
