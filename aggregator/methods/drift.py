"""The features' means in each period of follow-up, released before the rounds if rows have entries."""

from collections.abc import Callable

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released
from protocols.arrays import Floats
from protocols.outcomes.survival import Survival
from protocols.study.methods.hazards import PERIODS, MeansOverTime
from protocols.study.totals import Payload
from student.drift import Drift
from student.graded.repair import CONSTANT, means_queries

COVERED = 0.999  # the share of the events that the periods hold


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
