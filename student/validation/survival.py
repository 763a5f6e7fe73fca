"""Private validation of a time to an event. The measures are those of `SurvivalTask.evaluate`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy  # which loads `linalg` only for a study that uses it

from protocols.arrays import Floats
from protocols.outcomes.life_table import TINY, band_hazards
from protocols.outcomes.scoring import SurvivalScoring
from student.quality.estimate import Estimate
from student.quality.quality import Quality, calibration_figures
from student.tasks.survival import SurvivalTask
from student.validation.bands import POINTS, believed, shrunk
from student.validation.classes import band_auroc, judged_risks
from student.validation.table import ScoreTable
from student.validation.validator import Predictor, Validator

# Against the event's: of competing events, and under delayed entry of time at risk and of patients
COMPETING_WEIGHT, AT_RISK_WEIGHT, PATIENTS_WEIGHT = 0.6, 0.6, 0.3
EVENT_COSINES, OTHER_COSINES = (1, 0.6), (1, 0.7, 0.4)  # the sizes of the trends in time
AUROC_WEIGHT = 1.0  # of all the horizons together, against Harrell's C


class Life(NamedTuple):
    """(…, score bands, time bands) counts of each cause's events, and of the rows at risk."""

    events: Floats
    competing: Floats
    at_risk: Floats
    patients: Floats


class SurvivalValidator(Validator):
    task: SurvivalTask
    scoring: SurvivalScoring
    link = staticmethod(lambda risk: np.log(-np.log1p(-risk)))

    def __init__(self, task: SurvivalTask) -> None:
        super().__init__(task)
        self.kind, life, self._causes = task.kind, self.scoring.life, len(task.outcome.heads)
        self._lasts = np.searchsorted(life.edges[1:], self.kind.horizons).tolist()
        self._rest = slice(self._causes * life.bands, self.scoring.cells)
        starts = [*life.bands * np.arange(self._causes + 1), *[-1] * bool(self.kind.entry)]
        self._runs = list(map(slice, starts, [*starts[1:], None]))  # of cells that differ in time
        self.aims = 2 if self.kind.outcome.competing else 1 + len(self._lasts)
        if self.kind.entry:
            ends = life.ending_in(np.arange(self.scoring.cells))
            self.extremes = self.scoring.counts(ends, ends, ends)[:, 0]
            self.emphasis[self._rest] = AT_RISK_WEIGHT / np.sqrt(life.bands)
            self.sampling[self._rest, self._rest] = 1  # The same patients are at risk band by band.

    def totals(self, counts: Floats, noise: Floats) -> Floats:
        """Events are few, so theirs are shrunk towards a constant hazard among the rows at risk."""
        totals = np.concatenate([believed(counts[run], noise[run]) for run in self._runs])
        at_risk = self._life(totals).at_risk
        time = at_risk * np.diff(self.scoring.life.edges) * (at_risk > 0.01 * at_risk.max())
        for run in self._runs[: self._causes]:
            events = max(counts[run] @ (time > 0), noise[run].max())
            expected = events * np.sqrt(time) / np.sqrt(time).sum()
            totals[run] = shrunk(counts[run], expected, noise[run], 0.5)
        return totals

    def shapes(self, totals: Floats) -> Floats:
        """A cause has its events, a trend in their time, and their period between the horizons."""
        periods = np.searchsorted(self._lasts, np.arange(self.scoring.life.bands))
        when, runs = np.eye(len(self._lasts) + 1)[periods], [totals[run] for run in self._runs]
        blocks = [np.hstack([_cosines(own, EVENT_COSINES), when]) for own in runs[: self._causes]]
        blocks.append(_cosines(runs[self._causes], OTHER_COSINES))
        if self.kind.entry:
            blocks.append(np.ones((1, 1)))
        return np.asarray(scipy.linalg.block_diag(*blocks))

    def features(self, totals: Floats) -> Floats:
        """Under delayed entry a row has many cells of time at risk, which share one weight."""
        features, runs = self.shapes(totals), self._runs
        for run in runs:
            features[run] /= np.linalg.norm(features[run], axis=1).max()
        if self.kind.outcome.competing:
            features[runs[1]] *= COMPETING_WEIGHT
        if self.kind.entry:
            features[runs[-2]] *= AT_RISK_WEIGHT * totals[runs[-2], None] / totals[runs[-2]].sum()
            features[-1] *= PATIENTS_WEIGHT
        return features

    def derivatives(self, at: int, table: ScoreTable, predictor: Callable[[], Predictor]) -> Floats:
        lasts = self._lasts[at : at + 1] if self.kind.outcome.competing else self._lasts

        def measures(counts: Floats) -> Floats:
            aurocs = np.concatenate([band_auroc(self._status(last, counts)) for last in lasts], -1)
            return np.concatenate([self._concordance(counts), aurocs], axis=-1)

        importance = np.r_[1, np.full(len(lasts), AUROC_WEIGHT / len(lasts))]
        return np.asarray(table.derivatives(measures) * importance)

    def unjudged(self, rows: int) -> list[Quality]:
        return [Quality(head=self.task.head(each), rows=rows) for each in self.kind.horizons]

    def rows(self, counts: Floats) -> Floats:
        return counts[..., -1] if self.kind.entry else super().rows(counts)

    def slopes(self, table: ScoreTable, values: Floats) -> Floats:
        """One Newton step of Cox's partial likelihood, from 0."""
        life = self._life(table.counts)
        shares = life.at_risk / life.at_risk.sum(axis=0).clip(TINY)
        centred = values[:, None] - values @ shares
        variances = (shares * centred**2).sum(axis=0)
        causes = (life.events, life.competing)[: self._causes]
        return np.array([(own * centred).sum() / (own @ variances + TINY).sum() for own in causes])

    def qualities(self, tables: Sequence[ScoreTable], predictor: Predictor) -> list[Quality]:
        found = self.unjudged(round(self.rows(tables[0].counts).sum()))
        c_indices = [
            Estimate.normal(
                self._concordance(each.counts)[0],
                each.variance(each.derivatives(self._concordance)),
            )
            for each in tables[: len(found)]
        ]
        for at, (horizon, last) in enumerate(zip(self.kind.horizons, self._lasts, strict=True)):
            table, status = tables[min(at, len(tables) - 1)], partial(self._status, last)
            if not (judged := judged_risks(table, self._risk(at, table, predictor), status)):
                continue
            (risks, figures), sizes = judged, self.rows(table.counts)
            # Each bin has its own weights for censoring here, as in its own Aalen-Johansen estimate.
            bins, cases = risks.bins()[::POINTS], np.zeros(len(sizes))
            for own in (bins == each for each in np.unique(bins)):
                cases[own] = status(table.counts[own])[: own.sum()]
            predicted = sizes * risks.known(risks.risk)[::POINTS]
            figures |= calibration_figures(bins, sizes, predicted, cases)
            c_index = c_indices[min(at, len(tables) - 1)]
            found[at] = self.task.quality(horizon, found[at].rows, risks, c_index, **figures)
        return found

    def head_counts(self, counts: Floats, head: int) -> Floats:
        life, starts = self._life(counts), np.searchsorted(self.scoring.life.edges, self.kind.edges)
        events, others = (life.competing, life.events) if head else (life.events, life.competing)
        events, others = (np.add.reduceat(own, starts, axis=1)[:, :-1] for own in (events, others))
        at_risk = life.at_risk[:, starts[:-1]] - others / 2
        entered = life.patients * (not self.kind.entry)
        censored = np.hstack([entered, at_risk - events]) - np.pad(at_risk, ((0, 0), (0, 1)))
        return np.hstack([events, censored, *[life.patients] * bool(self.kind.entry)])

    def _risk(self, at: int, table: ScoreTable, predictor: Predictor) -> Floats:
        if (stated := self.stated(table, predictor)) is not None:
            return stated
        outputs = self.task.outputs(list(predictor.scores(table).T), predictor.calibration)
        return list(outputs.values())[at]

    def _life(self, counts: Floats) -> Life:
        """A row is at risk throughout the band of its event."""
        bands, rest = self.scoring.life.bands, counts[..., self._rest]
        events = counts[..., :bands]
        competing = counts[..., bands : 2 * bands] if self._causes > 1 else np.zeros_like(events)
        at_risk = rest[..., :-1]
        if not self.kind.entry:
            at_risk = np.cumsum((events + competing + rest[..., 1:])[..., ::-1], axis=-1)[..., ::-1]
        at_risk = np.maximum(at_risk, events + competing)
        return Life(events, competing, at_risk, self.rows(counts)[..., None])

    def _status(self, last: int, counts: Floats) -> Floats:
        """Return each band's cases and then controls by the end of a band of time.

        Each is weighted by one over the chance of being followed that far.
        """
        life = self._life(counts)
        events, competing, at_risk = (own[..., : last + 1] for own in life[:3])
        ended, total = events + competing, at_risk.sum(axis=-2, keepdims=True).clip(TINY)
        through = (1 - ended.sum(axis=-2, keepdims=True) / total).clip(TINY)
        weights = life.patients.sum(axis=-2, keepdims=True) * through.cumprod(-1) / through / total
        controls = (at_risk - ended)[..., -1] * weights[..., -1] + (competing * weights).sum(-1)
        return np.concatenate([(events * weights).sum(axis=-1), controls + TINY], axis=-1)

    def _concordance(self, counts: Floats) -> Floats:
        """Return Harrell's C. A row with a competing event never has the event itself.

        Two events in one band of time are a pair too. Under constant hazards there, the chance that
        one comes first is a half, plus about a twelfth of the difference in cumulative hazard.
        """
        events, competing, at_risk, _ = self._life(counts)
        others = at_risk - events / 2 + competing.cumsum(axis=-1) - competing
        hazards = band_hazards(events / at_risk.clip(TINY)).clip(max=2)
        others_lift, events_lift = (
            2 * own.cumsum(axis=-2) - own - own.sum(axis=-2, keepdims=True)
            for own in (others, events)
        )
        lift = (events * (others_lift + hazards * events_lift / 6)).sum(axis=(-2, -1))
        pairs = (events.sum(axis=-2) * others.sum(axis=-2)).sum(axis=-1)
        return np.asarray((1 + lift / pairs.clip(TINY))[..., None] / 2)


def _cosines(totals: Floats, sizes: Sequence[float]) -> Floats:
    """Return (cells, sizes): cosines of each cell's rank among the rows, from the constant on."""
    ranks = (totals.cumsum() - totals / 2) / totals.sum()
    return np.asarray(sizes * np.cos(np.pi * np.outer(ranks, np.arange(len(sizes)))))
