"""Inference for a time to an event: a baseline hazard, and risks by each horizon."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, Targets
from protocols.outcomes.life_table import LARGEST_LOG_RATIO, incidence
from protocols.outcomes.survival import Survival, time_text
from student.calibration import Calibration
from student.counts import CountTable, equal_edges
from student.quality import metrics
from student.quality.estimate import Estimate
from student.quality.quality import Quality, calibration_figures, enough
from student.quality.risk_table import RecordRisks, RiskTable
from student.quality.signals import ConcordanceSignal
from student.tasks import curves
from student.tasks.classes import AUROC, BRIER, CALIBRATION_ERROR
from student.tasks.life_table import (
    LifeCounts,
    ending,
    fitted_hazards,
    typical_rows,
)
from student.tasks.tables import Statistic, exact_table, pooled_table
from student.tasks.task import Evidence, OutcomeModel, Outputs, Task

# Of those cells in a table of counts, where an event's is 1.
EDGE_WEIGHT, PATIENTS_WEIGHT = 0.5, 0.3
TYPICAL_ROWS = 200


class SurvivalTask(Task):
    """`Calibration.baseline` holds each head's cumulative hazard at the end of each band of time."""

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

    @property
    def least_prevalence_share(self) -> float:
        """Early hazards rest on the few who have entered, and competing events halve a table's use."""
        return 0.08 if self.kind.entry else 0.03 if self.outcome.competing else 0

    def count_weights(self, baseline: Floats | None, *, repeated: bool) -> tuple[Floats, Floats]:
        """A hazard depends less on the rows at risk than on the events, if a row adds to both."""
        kind, (weights, largest) = self.kind, super().count_weights(baseline, repeated=repeated)
        if kind.entry or self.outcome.competing:
            weights[:, kind.censoring], weights[:, kind.censoring.stop :] = (
                EDGE_WEIGHT,
                PATIENTS_WEIGHT,
            )
            at_an_edge = kind.ending_in(np.zeros(1, int))
            at_an_edge[:, 1] = kind.edges[1]
            largest = kind.counts(at_an_edge)[0]
        return weights, largest

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, under a hazard that is positive and changes gradually."""
        counts = LifeCounts.of(self.kind, [overall]).totals
        hazards = np.diff(curves.smoothed_hazards(self.kind, [overall]), prepend=0)
        return self.kind.baseline_of(replace(self.kind.life_table(counts), hazards=hazards))

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """The share with each event, and the curves at the ends of the time bands."""
        lines = curves.event_shares, curves.curve_points
        return [each for own in lines for each in own(self.kind, tables, generator)]

    def numbers_at_risk(self, table: CountTable) -> list[Statistic]:
        return list(curves.numbers_at_risk(self.kind, table))

    def calibration_edges(self, scores: Floats, bands: int, baseline: Floats) -> Floats:
        """Bands are narrower where the events are, for there the counts say most."""
        return equal_edges(scores, bands, np.sqrt(self.kind.curvature(scores, baseline)) + 1e-9)

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if not tables:
            raise InputError("Every count of the events was lost, so the student has no risks.")
        return fitted_hazards(self.kind, scores, tables)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if self.kind.ended(self.kind.follow_up(targets))[:, 0].sum() < ENOUGH_TO_JUDGE:
            raise InputError(f"Recalibration needs at least {ENOUGH_TO_JUDGE} events.")
        return self.calibrate(
            scores, [exact_table(self.kind.counts(targets), scores)], fitted=False
        )

    def hazards(self, calibration: Calibration) -> Floats:
        """Return the (heads, bands) cumulative hazards at a logit of 0."""
        return np.reshape(calibration.baseline, (-1, self.kind.bands))

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> Outputs:
        risks = self._risks(scores, calibration, self.hazards(calibration))
        return {
            f"risk_{time_text(horizon)}": risks[at]
            for horizon, at in zip(self.kind.horizons, self._at_horizons, strict=True)
        }

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        edges = self.kind.edges
        if not ((times >= 0) & (times <= edges[-1])).all():
            raise InputError(f"The student's survival curve runs from 0 to {edges[-1]:g}.")
        grid = np.union1d(times, edges)
        hazards = np.array([np.interp(grid, edges, [0, *own]) for own in self.hazards(calibration)])
        risks = np.column_stack(self._risks(list(scores.T), calibration, hazards))
        return np.asarray(1 - risks[:, np.searchsorted(grid, times)])

    def evaluate(
        self, targets: Targets, outputs: Outputs, patients: Ints, calibration: Calibration | None
    ) -> list[Quality]:
        rows = self.kind.follow_up(self.kind.of_patients(targets, patients))
        ended, sizes, found = rows.event | rows.competing, rows.share, []
        # Wolbers et al. 2009: whoever has a competing event never has the event itself.
        until = np.where(rows.competing, np.inf, rows.time)
        for horizon, risk in zip(self.kind.horizons, outputs.values(), strict=True):
            case = rows.event & (rows.time <= horizon)
            weights = metrics.censoring_weights(rows.time, ended, horizon, rows.entry)
            if not enough(np.array([case.sum(), np.count_nonzero(weights[~case])])):
                found.append(Quality(head=self.head(horizon), rows=len(risk)))
                continue
            # Each tenth has its own weights here, which makes its rate its Aalen-Johansen estimate.
            tenth, observed = metrics.tenths(risk), case.astype(float)
            for own in (tenth == each for each in range(tenth.max() + 1)):
                observed[own] *= sizes[own].mean() * metrics.censoring_weights(
                    rows.time[own], ended[own], horizon, rows.entry[own]
                )
            figures = calibration_figures(tenth, sizes, sizes * risk, observed)
            table = RecordRisks.of(risk, case, patients, weights * sizes.mean())
            c_index = Estimate.of(
                *metrics.concordance(until, rows.event, risk, rows.entry), patients
            )
            found.append(self.quality(horizon, len(risk), table, c_index, **figures))
        return found

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Competing events follow the student's own scores."""
        kind, overall = self.kind, self.baseline(pooled_table(evidence.tables))
        events = overall[0, : kind.bands]
        if events @ ending(kind, overall[0]) > events.sum() / 2:
            raise InputError(
                "the time bands are too coarse for the follow-up, or their counts too noisy. Use a "
                "shorter horizon, or a larger ε"
            )
        cohort, others = kind.life_table(overall), evidence.others
        if kind.entry:  # The rounds have measured a row's own baseline.
            cohort = kind.life_table(evidence.baseline)
        entered, entry = kind.entered(cohort, len(others), np.random.default_rng(0))
        ends = np.arange(overall.shape[0] * kind.bands + kind.bands + 1)
        targets = kind.ending_in(np.tile(ends, (len(others), 1)), entry[:, None])

        def model(logits: Floats, centred: Floats) -> tuple[Targets, Floats]:
            table = entered
            if not kind.entry:
                typical = typical_rows(np.column_stack([centred, others]), TYPICAL_ROWS)
                table = cohort.own(typical, np.full(len(typical), 1 / len(typical)))
            return targets, kind.chances(table, np.column_stack([logits, others]))

        return model

    def outcome_text(self, label: str) -> str:
        when, (event, *others) = self._times(self.kind.horizons), self.outcome.heads
        entry = f", among those at risk from “{self.kind.entry}” on" if self.kind.entry else ""
        if not others:
            return f"the time to “{label}” (its risk by {when}){entry}"
        return (
            f"the time to “{label}” = {event} (its cumulative incidence by {when}, from "
            f"cause-specific hazards of it and of competing events){entry}"
        )

    def operating_point(self, calibration: Calibration) -> str:
        text = f"The student gives the risk of the event by {self._times(self.kind.horizons)}"
        if self.outcome.competing:
            text += ", before any competing event"
        if start := np.count_nonzero(self.hazards(calibration)[0] == 0):
            text += f", for someone free of it at {time_text(self.kind.edges[start])}"
        if self.kind.entry:
            text += ", if the record's values stay as they are"
        return f"{text}. It sets no threshold."

    def headline(self, overall: Sequence[Quality]) -> str:
        last = overall[-1]
        when = [each for each in self.kind.horizons if self.head(each) == last.head]
        return (
            f"the student's Harrell's C is {last.estimates['c_index']:.3f}, and its risks of the event "
            f"by {self._times(when)} are off by {last.calibration_error:.3f} on average."
        )

    def _risks(
        self, scores: Sequence[Floats], calibration: Calibration, hazards: Floats
    ) -> list[Floats]:
        logits = (calibration.curve(head, own) for head, own in enumerate(scores))
        return incidence([np.exp(np.minimum(each, LARGEST_LOG_RATIO)) for each in logits], hazards)

    def quality(
        self, horizon: float, rows: int, risks: RiskTable, c_index: Estimate, **figures: Any
    ) -> Quality:
        measures = {
            "C index": c_index,
            "Brier score": risks.brier_score(),
        }
        return Quality.of_risks(self.head(horizon), rows, risks, measures=measures, **figures)

    @property
    def _at_horizons(self) -> list[int]:
        """The band that ends at each horizon."""
        return list(map(self.kind.edges[1:].tolist().index, self.kind.horizons))

    def _times(self, horizons: Sequence[float]) -> str:
        return f"“{self.kind.duration}” = {' and '.join(map(time_text, horizons))}"

    def head(self, horizon: float) -> str:
        return f"event by {time_text(horizon)}"
