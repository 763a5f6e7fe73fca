"""What the aggregator knows as a study goes on: what to ask at each step, and what it has learnt."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import special

from aggregator.describing import CohortShares, cohort_request
from aggregator.methods import method_for
from aggregator.methods.method import Start, Trainer
from aggregator.pool import Pool
from learners.model import Model, class_probabilities
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.study.cohort_counts import CohortCounts
from protocols.study.steps import Counts, CountsRequest, Moments
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.calibration import Calibration
from student.counts import CountTable, equal_edges, matched_to_bands
from student.quality.quality import Quality, group_names
from student.tasks import task_of
from student.training.synthetic_pool import synthetic_pool, vague_pool

CLEAR_TREND = 2.0  # standard errors
UNCHECKED = "Do not use it before scoring it on labelled records."


class Learning:
    """It handles the steps that every method shares, and passes the others to the method's trainer."""

    def __init__(self, study: Study, pool: Pool) -> None:
        self.study, self.pool = study, pool
        self.method, self.task = method_for(study.method), task_of(study.outcome)
        self.rounds: list[NoisyTotal] = []
        self.cohort_shares: CohortShares | None = None
        self._counts: list[NoisyTotal] = []
        self._generator = Entropy.for_simulation(study.running.seed).stream("aggregator")
        if any(isinstance(step, Moments) for step in study.plan):
            pool.synthetic = vague_pool(study.encoding.bounds)  # The real pool is never sent.

    def request(self, place: int) -> Payload:
        """Return what to send for the step at `place` in the plan."""
        step = self.study.plan[place]
        if isinstance(step, self.method.steps):
            payload = self.trainer.request(step, place)
        elif isinstance(step, Counts):
            payload = Payload(self._counts_request(step).content())
        elif isinstance(step, CohortCounts):
            payload = Payload(cohort_request(self.study, self.pool, step, self._scores).content())
        elif isinstance(step, Moments):
            payload = Payload()
        else:
            raise InputError(
                f"--votes {self.study.method.votes} has no step of kind {step.kind!r}."
            )
        return replace(payload, content=payload.content | self.pool.content)

    def update(self, total: NoisyTotal) -> None:
        if isinstance(total.step, Counts):
            self._counts.append(total)
        elif isinstance(total.step, CohortCounts):
            self.cohort_shares = CohortShares.read(total, self.pool)
        elif isinstance(total.step, Moments):
            bounds = self.study.encoding.bounds
            self.pool.synthetic = synthetic_pool(
                total.values, total.variance, bounds, self._generator
            )
        else:
            self.trainer.update(total)
            self.rounds += [total] * total.step.is_round

    @cached_property
    def trainer(self) -> Trainer:
        """The method's trainer, begun from the prevalence."""
        rows = self.study.patients * (1 - self.study.method.validation)
        for total in self._released("prevalence"):
            (table,) = self._tables(total)
            # The count is believed as far as it stands clear of its noise.
            counted = self.task.rows(table.counts.sum(axis=1)) / total.coverage
            noise = np.sqrt(2 * self.task.rows(table.variance)) / total.coverage
            rows = max(counted, min(rows, counted + 2 * noise), noise, 1)
        baseline = self._baseline
        if baseline is None and any(step.release.what == "prevalence" for step in self.study.plan):
            baseline = self.task.flat_baseline()  # It was lost.
        return self.method.trainer(Start(self.study, self.pool, self._generator, baseline, rows))

    @cached_property
    def model(self) -> Model:
        """The trainer's model, or one of the student's kind that has learnt from it on the pool."""
        if not self.rounds:
            raise InputError("No round was finished, so there is no student to keep.")
        model, name = self._taught, self.study.student_model
        if model.architecture.name == name:
            return model
        from student.training.fitting import fit_model  # which imports torch

        risks = special.expit(model.scores_of(self.pool.inputs))
        return fit_model(
            self.pool.encoder.architecture(name, self.study.outcome),
            self.pool.inputs(name),
            class_probabilities(risks, multi_label=self.study.outcome.multi_label),
            device=self.study.running.device,
            seed=int(self._generator.integers(2**31)),
            augment=self.pool.encoder.augmentation(name),
        )

    @cached_property
    def calibration(self) -> Calibration:
        fitted = self.trainer.fits_the_loss and self.model is self._taught
        return self.task.calibrate(self._matched_scores, self.count_tables, fitted=fitted)

    @cached_property
    def count_tables(self) -> list[CountTable]:
        """The overall counts and then those by band, as far as they were released.

        Each is scaled up for any hospitals that were away, or patients who were not asked.
        """
        found = []
        for total in self._released("prevalence") + self._released("calibration"):
            (table,), part = self._tables(total), total.coverage
            freedom = self.trainer.degrees_of_freedom()
            sampling = np.abs(table.counts).mean(axis=1) * (1 - total.step.share_asked)
            variance = (table.variance + sampling) / part**2
            found.append(CountTable(table.counts / part, variance, table.edges, freedom))
        return found

    def validation(self) -> list[Quality]:
        """Return the student's quality on the held-out patients, overall and in each group."""
        found = []
        for total in self._released("validation"):
            assert isinstance(total.step, Counts)
            names = group_names(total.step.group) if total.step.group else [""]
            found += self._qualities(names, self._tables(total))
        return found

    def by_hospital(self) -> list[Quality]:
        """Return the student's quality on each hospital's held-out patients, if that was released."""
        found = []
        for total in self._released("validation by hospital"):
            names = [each.name for each in self.study.taking_part(total.request.absent)]
            tables = [self._tables(replace(total, values=own))[0] for own in total.values]
            found += self._qualities(names, tables)
        return found

    def warnings(self) -> list[str]:
        """Return what the releases show to have gone wrong, or not to have been learnt."""
        found, banded = self.trainer.warnings(), self._released("calibration")
        trend = self.task.trend(self._tables(banded[0])[0]) if banded else None
        if (learnt := self.trainer.learnt_something()) is None:
            learnt = trend is None or trend >= CLEAR_TREND
        if trend is not None and trend < -CLEAR_TREND:
            found.append(
                f"The hospitals' noisy counts show a student worse than chance. {UNCHECKED}"
            )
        elif not learnt:
            found.append(
                f"The noisy releases do not show that the student is better than chance. {UNCHECKED}"
            )
        if not banded and any(step.release.what == "calibration" for step in self.study.plan):
            found.append(
                "The study ended before calibration. The student's risks are right only on average: "
                "recalibrate it with `fedpate evaluate --recalibrate`."
            )
        return found

    @cached_property
    def _taught(self) -> Model:
        return self.trainer.student()

    @cached_property
    def _scores(self) -> Floats:
        """The student's scores on records like the hospitals'."""
        own = self.trainer.typical_scores() if self.model is self._taught else None
        if own is not None:
            return own
        return self.model.scores_of(self.pool.inputs, self.study.running.device)

    @cached_property
    def _matched_scores(self) -> Floats:
        """Those scores, spread as the calibration's counts show the hospitals' to be."""
        if not (banded := self._released("calibration")):
            return self._scores
        table, rows = self._tables(banded[0])[0], self.task.rows
        matched = [
            matched_to_bands(
                own, edges, np.array([rows(b[None]) for b in counts]), rows(noise[None]) ** 0.5
            )
            for own, edges, counts, noise in zip(
                self._scores.T, table.edges, table.counts, table.variance, strict=True
            )
        ]
        return np.column_stack(matched)

    @property
    def _baseline(self) -> Floats | None:
        overall = self._released("prevalence")
        return self.task.baseline(self._tables(overall[0])[0]) if overall else None

    def _counts_request(self, step: Counts) -> CountsRequest:
        bound, baseline = self.study.data.most_rows or 1, self._baseline
        weights, largest = self.task.count_weights(baseline, repeated=bound > 1)
        weights = weights / (bound * np.linalg.norm((weights * largest).ravel(), step.norm))
        if step.bands == 1:
            return CountsRequest(weights, np.zeros((step.heads, 0)), {})
        if step.held_out or baseline is None:
            edges = equal_edges(self._scores, step.bands)
        else:
            edges = self.task.calibration_edges(self._scores, step.bands, baseline)
        known = self.task.flat_baseline() if baseline is None else baseline
        return CountsRequest(weights, edges, self.model.weights, known)

    def _qualities(self, groups: list[str], tables: list[CountTable]) -> list[Quality]:
        return [
            each.model_copy(update={"group": name})
            for name, table in zip(groups, tables, strict=True)
            for each in self.task.validate(table, self._scores, self.calibration, self._generator)
        ]

    def _released(self, what: str) -> list[NoisyTotal]:
        return [total for total in self._counts if total.step.release.what == what]

    def _tables(self, total: NoisyTotal) -> list[CountTable]:
        """Return a table of counts for each group."""
        assert isinstance(total.step, Counts)
        asked = CountsRequest.read(total.request, total.step)
        weights = asked.weights.astype(float)
        counts = total.values.swapaxes(0, 1) / weights[:, None]
        return [CountTable(own, total.variance / weights**2, asked.edges) for own in counts]
