"""The stage that makes up a pool, for a study that may send no pool record."""

from collections.abc import Sequence

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released, Stage
from protocols.study.steps import Moments, Step
from protocols.study.study import Study
from protocols.study.totals import Payload
from student.training.synthetic_pool import synthetic_pool, vague_pool


class SyntheticPool(Stage):
    """Records drawn from the hospitals' noisy moments stand in for the pool from here on."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        if facts.settings.method.queries != "synthetic":
            return []
        step = facts.copied(Moments(features=facts.features, noise=facts.noise))
        return [(step, facts.tuning.moments_share)]

    def run(self, learning: Learning, released: Released) -> None:
        if not (steps := learning.study.steps(Moments)):
            return
        pool, bounds = learning.pool, learning.study.encoding.bounds
        pool.synthetic = vague_pool(bounds)  # Even if the moments are lost, no real record is sent.
        for total in released(steps, lambda step, place: Payload()):
            pool.synthetic = synthetic_pool(
                total.values, total.variance, bounds, learning.generator
            )

    def sentence(self, study: Study) -> str:
        if not study.steps(Moments):
            return ""
        return "Queries were made from the predictors' noisy means and covariances."
