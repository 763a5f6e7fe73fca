"""Inference for a time to an event: a baseline hazard, and risks by each horizon."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # which loads `optimize` only for a study that uses it

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, Targets, band_of
from protocols.outcomes.survival import LARGEST_LOG_RATIO, Survival, hazard_ratios, time_text
from student.calibration import Calibration
from student.counts import CountTable
from student.quality import metrics
from student.quality.estimate import Estimate, redrawn, renoised, resampled_estimate
from student.quality.quality import Quality, calibration_figures, enough
from student.quality.risk_table import BandRisks, RecordRisks, RiskTable
from student.quality.signals import ConcordanceSignal
from student.tasks.classes import AUROC, BRIER, CALIBRATION_ERROR
from student.tasks.life_table import believed, concordance, ending, fitted_hazards, status, totals
from student.tasks.tables import Statistic, exact_table, pooled_table
from student.tasks.task import Evidence, OutcomeModel, Outputs, Task


class SurvivalTask(Task):
    """`Calibration.baseline` holds the cumulative hazard at the end of each band of time."""

    Kind = Survival
    kind: Survival
    measures = (
        AUROC._replace(
            key="c_index",
            name="Harrell's C",
            meaning="How often the earlier of two events has the higher risk: 0.5 is a coin toss.",
        ),
        AUROC._replace(name="AUROC at the last horizon"),
        BRIER._replace(key="brier_score"),
        CALIBRATION_ERROR,
    )
    signal = ConcordanceSignal()
    linear_name = "proportional hazards"
    effect = "the log hazard"
    effect_name = "hazard ratio"

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, under a hazard that is positive and changes gradually."""
        hazards = np.array(fitted_hazards(self.kind, np.zeros(1), [overall]).baseline)
        counts, noise = totals([overall])
        counts = (counts * believed(counts, noise)).clip(0)
        return self.kind.chances(np.zeros(1), np.diff(hazards, prepend=0), self.kind.losses(counts))

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """The share with an event in the time bands, and the Kaplan-Meier curve at their ends."""
        (counts, noise), bands = totals(tables), self.kind.bands
        both = counts, renoised(counts, noise, generator)
        shares = (each[..., :bands].sum(axis=-1) / each.sum(axis=-1).clip(1) for each in both)
        found = [Statistic("share", self._head(self.kind.edges[-1]), resampled_estimate(*shares))]
        curve, others = (
            np.cumprod(1 - each[..., :bands] / self.kind.at_risk(each).clip(1), axis=-1)
            for each in (counts, redrawn(counts, noise, generator))
        )
        curve = scipy.optimize.isotonic_regression(curve, increasing=False).x
        followed = self.kind.at_risk(counts) > ENOUGH_TO_JUDGE + 3 * np.sqrt(
            self.kind.at_risk(noise)
        )
        followed &= ~ending(self.kind, counts)
        for at in np.flatnonzero(np.logical_and.accumulate(followed)):
            point = resampled_estimate(curve[at], others[:, at])
            found.append(Statistic("survival", time_text(self.kind.edges[at + 1]), point))
        return found

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if not tables:
            raise InputError("Every count of the events was lost, so the student has no risks.")
        return fitted_hazards(self.kind, scores[:, 0], tables)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if self.kind.placed(targets)[0].sum() < ENOUGH_TO_JUDGE:
            raise InputError(f"Recalibration needs at least {ENOUGH_TO_JUDGE} events.")
        return self.calibrate(
            scores, [exact_table(self.kind.counts(targets), scores)], fitted=False
        )

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> Outputs:
        ratio = np.exp(np.minimum(calibration.curve(0, scores[0]), LARGEST_LOG_RATIO))
        return {
            f"risk_{time_text(horizon)}": 1 - np.exp(-calibration.baseline[at] * ratio)
            for horizon, at in zip(self.kind.horizons, self._at_horizons, strict=True)
        }

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        """Return (rows, times): the chance of no event by each time."""
        if not ((times >= 0) & (times <= self.kind.edges[-1])).all():
            raise InputError(
                f"The student's survival curve runs from 0 to {self.kind.edges[-1]:g}."
            )
        cumulative = np.interp(times, self.kind.edges, [0, *calibration.baseline])
        return np.asarray(
            np.exp(-np.outer(hazard_ratios(calibration.curve(0, scores[:, 0])), cumulative))
        )

    def evaluate(
        self, targets: Targets, outputs: Outputs, patients: Ints, calibration: Calibration | None
    ) -> list[Quality]:
        event, time, risks = targets[:, 0] > 0, targets[:, 1], list(outputs.values())
        c_index, found = Estimate.of(*metrics.concordance(time, event, risks[0]), patients), []
        for horizon, risk in zip(self.kind.horizons, risks, strict=True):
            case = event & (time <= horizon)
            weights = metrics.censoring_weights(time, event, horizon)
            if not enough(np.array([case.sum(), np.count_nonzero(weights[~case])])):
                found.append(Quality(head=self._head(horizon), rows=len(time)))
                continue
            # Each tenth has its own weights here, which makes its rate its Kaplan-Meier estimate.
            tenth, observed = metrics.tenths(risk), case.astype(float)
            for own in (tenth == each for each in range(tenth.max() + 1)):
                observed[own] *= metrics.censoring_weights(time[own], event[own], horizon)
            figures = calibration_figures(tenth, np.ones(len(risk)), risk, observed)
            table = RecordRisks.of(risk, case, patients, weights)
            found.append(self._quality(horizon, len(time), table, c_index, **figures))
        return found

    def validate(
        self,
        table: CountTable,
        scores: Floats,
        calibration: Calibration,
        generator: np.random.Generator,
    ) -> list[Quality]:
        counts, noise, band = table.counts[0], table.variance[0], band_of(scores, table.edges)[:, 0]
        counts = counts * believed(counts.sum(axis=0), len(counts) * noise)
        tables = counts, redrawn(counts, noise * counts.any(axis=0), generator)
        c_index = resampled_estimate(*(concordance(self.kind, each) for each in tables))
        rows, found = max(0, round(counts.sum())), []
        risks = self.outputs([scores[:, 0]], calibration).values()
        for horizon, last, risk in zip(self.kind.horizons, self._at_horizons, risks, strict=True):
            sizes = np.array(
                [counts[:, : last + 1].sum(), self.kind.at_risk(counts)[:, last].sum()]
            )
            if enough(sizes, len(counts) * noise[: last + 1].sum()):
                banded = BandRisks.of(risk, band, *(status(self.kind, own, last) for own in tables))
                found.append(self._quality(horizon, rows, banded, c_index))
            else:
                found.append(Quality(head=self._head(horizon), rows=rows))
        return found

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Those at most risk leave first, so a record's own hazard rises faster than the cohort's."""
        (overall,) = self.baseline(pooled_table(evidence.tables))
        events = overall[: self.kind.bands]
        if events @ ending(self.kind, overall) > events.sum() / 2:
            raise InputError(
                "the time bands are too coarse for the follow-up, or their counts too noisy. Use a "
                "shorter horizon, or a larger ε"
            )
        targets = np.broadcast_to(
            self.kind.cell_targets, (len(evidence.scores), self.kind.cells, 2)
        )
        spared, grid = np.exp(-self.kind.hazards(overall).cumsum()), np.linspace(-16, 10, 131)

        def model(logits: Floats, centred: Floats) -> tuple[Targets, Floats]:
            typical = np.quantile(centred, (np.arange(200) + 0.5) / 200)
            cohort = -np.log(np.exp(-np.exp(grid[:, None] + typical)).mean(axis=1).clip(1e-300))
            own = np.exp(np.interp(np.log(-np.log(spared)), np.log(cohort.clip(1e-300)), grid))
            return targets, self.kind.chances(
                logits, np.diff(own, prepend=0), self.kind.losses(overall)
            )

        return model

    def outcome_text(self, label: str) -> str:
        return f"the time to “{label}” (its risk by {self._times(self.kind.horizons)})"

    def operating_point(self, calibration: Calibration) -> str:
        when = self._times(self.kind.horizons)
        return f"The student gives the risk of the event by {when}. It sets no threshold."

    def headline(self, overall: Sequence[Quality]) -> str:
        last = overall[-1]
        when = [each for each in self.kind.horizons if self._head(each) == last.head]
        return (
            f"the student's Harrell's C is {last.estimates['c_index']:.3f}, and its risks of the event "
            f"by {self._times(when)} are off by {last.calibration_error:.3f} on average."
        )

    def _quality(
        self, horizon: float, rows: int, risks: RiskTable, c_index: Estimate, **figures: Any
    ) -> Quality:
        measures = {
            "C index": c_index,
            "Brier score": risks.mean((1 - risks.risk) ** 2, risks.risk**2),
        }
        return Quality.of_risks(self._head(horizon), rows, risks, measures=measures, **figures)

    @property
    def _at_horizons(self) -> list[int]:
        """The band that ends at each horizon."""
        return list(map(self.kind.edges[1:].tolist().index, self.kind.horizons))

    def _times(self, horizons: Sequence[float]) -> str:
        return f"“{self.kind.duration}” = {' and '.join(map(time_text, horizons))}"

    def _head(self, horizon: float) -> str:
        return f"event by {time_text(horizon)}"
