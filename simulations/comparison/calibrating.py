"""Every arm's calibration is the student's: a curve through the outcome's counts by band of score."""

from dataclasses import dataclass, replace
from functools import cached_property

from aggregator.learning import Learning, Taught
from aggregator.methods.counting import Calibrating, Prevalence
from aggregator.methods.stage import Released, Stage
from aggregator.pool import Pool
from aggregator.rounds import run_rounds
from learners.model import Model
from protocols.arrays import Floats
from protocols.privacy.releases import Release
from protocols.study.steps import Counts
from protocols.study.study import Study
from simulations.comparison.direct import DirectSums
from simulations.comparison.trial import EncodedRecords, Trial
from student.calibration import Calibration
from student.tasks.tables import exact_table


def exact_calibration(
    part: EncodedRecords, scores: Floats, degrees_of_freedom: float = 0
) -> Calibration:
    """Return it from counts without noise. That many weights were fitted to these records."""
    counts = part.task.kind.banded_counts(part.targets, scores, part.baseline)
    banded = replace(
        exact_table(counts, scores), baseline=part.baseline, degrees_of_freedom=degrees_of_freedom
    )
    return part.task.calibrate(scores, [part.counts, banded], fitted=True)


@dataclass(frozen=True)
class NoisyCounts:
    """The counts that the study's own student gets, for another private model.

    If `trusted`, one party adds the noise. Otherwise the hospitals do, under the secure sum.
    """

    trial: Trial
    study: Study
    pool: Pool
    trusted: bool = True

    @property
    def releases(self) -> tuple[Release, ...]:
        """What the model's training must leave budget for."""
        steps = self.study.steps(Counts).values()
        return tuple(step.release for step in steps if not step.held_out)

    @cached_property
    def baseline(self) -> Floats:
        found = self._run().baseline
        return self.trial.task.kind.flat_baseline() if found is None else found

    def calibration(self, model: Model, degrees_of_freedom: float = 0) -> Calibration:
        taught = replace(Taught.scored_on(self.pool, model), degrees_of_freedom=degrees_of_freedom)

        class Trained(Stage):
            def run(self, learning: Learning, released: Released) -> None:
                learning.taught = taught

        return self._run(Trained(), Calibrating()).calibration

    def _run(self, *stages: Stage) -> Learning:
        """The prevalence has the same noise each time, so it is one release."""
        sums = DirectSums(self.trial, self.study, trusted=self.trusted)
        return run_rounds(self.study, self.pool, sums, stages=(Prevalence(), *stages))
