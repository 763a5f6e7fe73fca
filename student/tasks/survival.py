"""A time to an event, with censoring: proportional hazards over public bands of time."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import scipy  # which loads `optimize` only for a study that uses it
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records import cells
from protocols.records.check.mistakes import banded_auroc
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.settings import Settings
from student.calibration import Calibration
from student.counts import CountTable, band_of
from student.quality import censored
from student.quality.quality import MIN_PER_CLASS, Estimate, Quality
from student.quality.risk_table import CALIBRATION_BINS, BandRisks, RecordRisks
from student.quality.validation import redrawn, renoised, resampled_estimate
from student.tasks.hazard_curves import fitted_hazards
from student.tasks.life_table import LARGEST_LOG_RATIO, TimeBands, believed, hazard_ratios, totals
from student.tasks.tables import Statistic, exact_table, pooled_table
from student.tasks.task import Evidence, OutcomeModel, Targets, Task

BAND_ENDS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)  # in multiples of the longest horizon
NEAR_A_HORIZON = 0.2  # in log time
C_INDEX, BRIER = "C index", "Brier score"


class Survival(Task):
    """The score is the log of a record's hazard, relative to the baseline's."""

    name = "survival"
    effect = "the log hazard"
    effect_name = "hazard ratio"
    compared: ClassVar = {
        "c_index": "Harrell's C",
        "auroc": "AUROC at the last horizon",
        "brier_score": "Brier score",
        "calibration_error": "Calibration error",
    }

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.horizons = outcome.parameters.get("horizons", ())
        self.bands = TimeBands(np.array([0, *outcome.parameters.get("bands", ())], float))
        if outcome.multi_label:
            raise InputError("A time to an event has one event, and no list of findings.")
        whole = len(outcome.classes) == 2 and len(outcome.columns) == 1 and self.horizons
        if not (whole and np.diff(self.bands.edges).min(initial=1) > 0 and self._at_horizons):
            raise InputError("A time to an event needs a duration, and bands that end at horizons.")

    @classmethod
    def declare(cls, settings: Settings, pool: Records | None) -> Outcome | None:
        data = settings.data
        if not data.duration:
            return None
        event = Outcome.declare(
            data.classes, label=settings.label, positive=data.positive, separator=None
        )
        if not event.binary:
            raise InputError(
                f"With --duration, the label says whether the event happened, but "
                f"{settings.label!r} has {len(event.classes)} values. Name the event with "
                "--positive, and every other value counts as censored."
            )
        horizons = sorted(set(data.horizons))
        ends = [float(f"{horizons[-1] * each:.6g}") for each in BAND_ENDS]
        ends = [
            end for end in ends if np.abs(np.log(horizons) - np.log(end)).min() > NEAR_A_HORIZON
        ]
        parameters = {"horizons": tuple(horizons), "bands": tuple(sorted([*ends, *horizons]))}
        return event.model_copy(
            update={"task": cls.name, "columns": (data.duration,), "parameters": parameters}
        )

    @property
    def separate_outputs(self) -> bool:
        return False

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        labelled, event = self.outcome.read(records.column(label), records.source)
        time = cells.numbers(records.column(self.outcome.columns[0]))
        return labelled & (time >= 0), np.column_stack([event, np.nan_to_num(time)])

    def doubts(self, records: Records, label: str) -> list[str]:
        (name,), (labelled, targets) = self.outcome.columns, self.read(records, label)
        found, (event, time) = [], targets[labelled].T
        if unusable := (self.outcome.read(records.column(label), "")[0] & ~labelled).sum():
            found.append(f"{name!r} is blank, negative or not a number in {unusable:,} rows.")
        if len(time) and not (time >= self.horizons[-1]).any():
            found.append(
                f"nobody is followed as far as the horizon of {_plain(self.horizons[-1])}, since "
                f"{name!r} is at most {time.max():g}. Are they in the same unit?"
            )
        elif event.sum() >= MIN_PER_CLASS and not (event * (time <= self.bands.edges[-1])).any():
            found.append(f"every event is long after the horizon. Is {name!r} in the same unit?")
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets[:, :1] > 0)

    def summary(self, targets: Targets) -> str:
        median = np.median(targets[:, 1]) if len(targets) else 0
        return f"{super().summary(targets)} Median {self.outcome.columns[0]!r}: {median:g}."

    def outcome_text(self, label: str) -> str:
        return f"the time to “{label}” (its risk by {self._times(self.horizons)})"

    def model_text(self, name: str) -> str:
        return "proportional hazards"

    @property
    def cells(self) -> int:
        return self.bands.cells

    def counts(self, targets: Targets) -> Floats:
        return self.bands.counts(targets)[:, None]

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, under a hazard that is positive and changes gradually."""
        hazards = np.array(self._fitted(np.zeros(1), overall).baseline)
        counts, noise = totals([overall])
        counts = (counts * believed(counts, noise)).clip(0)
        return self.bands.chances(
            np.zeros(1), np.diff(hazards, prepend=0), self.bands.losses(counts)
        )

    def first_logits(self, baseline: Floats) -> Floats:
        return np.zeros(1)

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """An event is known only by its band, so ties and durations of 0 are nothing special."""
        event, band, along = self.bands.placed(targets)
        hazards, ratio = self.bands.hazards(baseline[0]), hazard_ratios(logits[:, 0])
        before, within = (np.cumsum(hazards) - hazards)[band] * ratio, hazards[band] * ratio
        return (np.where(event, 1 / special.exprel(within), -along * within) - before)[:, None]

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        chances = self._chances(logits, baseline)
        return np.asarray(chances[:, : self.bands.size].sum(axis=1, keepdims=True))

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        chances = self._chances(logits, baseline)
        drawn = (chances.cumsum(axis=1)[:, :-1] < generator.random((len(logits), 1))).sum(axis=1)
        return np.asarray(self.bands.cell_targets[drawn])

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if not tables:
            raise InputError("Every count of the events was lost, so the student has no risks.")
        return self._fitted(scores[:, 0], *tables)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if self.bands.placed(targets)[0].sum() < MIN_PER_CLASS:
            raise InputError(f"Recalibration needs at least {MIN_PER_CLASS} events.")
        return self._fitted(scores[:, 0], exact_table(self.counts(targets), scores))

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> dict[str, Floats]:
        ratio = np.exp(np.minimum(calibration.curve(0, scores[0]), LARGEST_LOG_RATIO))
        return {
            f"risk_{_plain(horizon)}": 1 - np.exp(-calibration.baseline[at] * ratio)
            for horizon, at in zip(self.horizons, self._at_horizons, strict=True)
        }

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        if not ((times >= 0) & (times <= self.bands.edges[-1])).all():
            raise InputError(
                f"The student's survival curve runs from 0 to {self.bands.edges[-1]:g}."
            )
        cumulative = np.interp(times, self.bands.edges, [0, *calibration.baseline])
        return np.asarray(
            np.exp(-np.outer(hazard_ratios(calibration.curve(0, scores[:, 0])), cumulative))
        )

    def operating_point(self, calibration: Calibration) -> str:
        when = self._times(self.horizons)
        return f"The student gives the risk of the event by {when}. It sets no threshold."

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Those at most risk leave first, so a record's own hazard rises faster than the cohort's."""
        (overall,) = self.baseline(pooled_table(evidence.tables))
        events = overall[: self.bands.size]
        if events @ self.bands.ending(overall) > events.sum() / 2:
            raise InputError(
                "the time bands are too coarse for the follow-up, or their counts too noisy. Use a "
                "shorter horizon, or a larger ε"
            )
        targets = np.broadcast_to(self.bands.cell_targets, (len(evidence.scores), self.cells, 2))
        spared, grid = np.exp(-self.bands.hazards(overall).cumsum()), np.linspace(-16, 10, 131)

        def model(logits: Floats, centred: Floats) -> tuple[Targets, Floats]:
            typical = np.quantile(centred, (np.arange(200) + 0.5) / 200)
            cohort = -np.log(np.exp(-np.exp(grid[:, None] + typical)).mean(axis=1).clip(1e-300))
            own = np.exp(np.interp(np.log(-np.log(spared)), np.log(cohort.clip(1e-300)), grid))
            return targets, self.bands.chances(
                logits, np.diff(own, prepend=0), self.bands.losses(overall)
            )

        return model

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """The share with an event in the time bands, and the Kaplan-Meier curve at their ends."""
        (counts, noise), bands = totals(tables), self.bands.size
        both = counts, renoised(counts, noise, generator)
        shares = (each[..., :bands].sum(axis=-1) / each.sum(axis=-1).clip(1) for each in both)
        found = [Statistic("share", self._head(self.bands.edges[-1]), resampled_estimate(*shares))]
        curve, others = (
            np.cumprod(1 - each[..., :bands] / self.bands.at_risk(each).clip(1), axis=-1)
            for each in (counts, redrawn(counts, noise, generator))
        )
        curve = scipy.optimize.isotonic_regression(curve, increasing=False).x
        followed = self.bands.at_risk(counts) > MIN_PER_CLASS + 3 * np.sqrt(
            self.bands.at_risk(noise)
        )
        followed &= ~self.bands.ending(counts)
        for at in np.flatnonzero(np.logical_and.accumulate(followed)):
            point = resampled_estimate(curve[at], others[:, at])
            found.append(Statistic("survival", _plain(self.bands.edges[at + 1]), point))
        return found

    def evaluate(
        self, targets: Targets, scores: Floats, calibration: Calibration, patients: Ints
    ) -> list[Quality]:
        event, time, found = targets[:, 0] > 0, targets[:, 1], []
        c_index = Estimate.of(*censored.concordance(time, event, scores[:, 0]), patients)
        risks = self.outputs([scores[:, 0]], calibration).values()
        for horizon, risk in zip(self.horizons, risks, strict=True):
            case = event & (time <= horizon)
            weights = censored.censoring_weights(time, event, horizon)
            quality = Quality(head=self._head(horizon), rows=len(time))
            if min(case.sum(), np.count_nonzero(weights[~case])) >= MIN_PER_CLASS:
                predicted, observed, sizes = censored.risk_tenths(time, event, horizon, risk)
                brier = Estimate.of(*censored.weighted_mean((case - risk) ** 2, weights), patients)
                quality = Quality(
                    head=quality.head,
                    rows=quality.rows,
                    auroc=Estimate.of(*censored.weighted_auroc(case, risk, weights), patients),
                    predicted=risk.mean(),
                    observed=Estimate.of(*censored.weighted_mean(case, weights), patients),
                    calibration_error=np.average(np.abs(predicted - observed), weights=sizes),
                    curve=np.column_stack([predicted, observed]).tolist(),
                    measures={C_INDEX: c_index, BRIER: brier},
                    risks=RecordRisks.of(risk, case, patients, weights),
                )
            found.append(quality)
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
        rows, in_pool = (
            max(0, round(counts.sum())),
            np.bincount(band, minlength=len(counts)).clip(1),
        )
        risks, found = self.outputs([scores[:, 0]], calibration).values(), []
        for horizon, last, risk in zip(self.horizons, self._at_horizons, risks, strict=True):
            predicted = np.bincount(band, risk, len(counts)) / in_pool
            (cases, controls), again = (self.bands.status(each, last) for each in tables)
            least = MIN_PER_CLASS + 2 * math.sqrt(len(counts) * noise[: last + 1].sum())
            if min(counts[:, : last + 1].sum(), self.bands.at_risk(counts)[:, last].sum()) < least:
                found.append(Quality(head=self._head(horizon), rows=rows))
                continue
            both, sizes = ((cases, controls), again), cases + controls
            bins = np.array_split(np.arange(len(counts)), min(CALIBRATION_BINS, len(counts)))
            binned = np.array(
                [[sizes[b].sum(), sizes[b] @ predicted[b], cases[b].sum()] for b in bins]
            )
            briers = (
                (yes @ (1 - predicted) ** 2 + no @ predicted**2) / (yes + no).sum(axis=-1)
                for yes, no in both
            )
            found.append(
                Quality(
                    head=self._head(horizon),
                    rows=rows,
                    auroc=resampled_estimate(*(banded_auroc(*each) for each in both)),
                    predicted=float(np.clip(sizes @ predicted / sizes.sum(), 0, 1)),
                    observed=resampled_estimate(*(y.sum(-1) / (y + n).sum(-1) for y, n in both)),
                    calibration_error=np.abs(binned[:, 1] - binned[:, 2]).sum() / sizes.sum(),
                    curve=(binned[:, 1:] / binned[:, :1].clip(1)).clip(0, 1).tolist(),
                    measures={
                        C_INDEX: resampled_estimate(*map(self.bands.concordance, tables)),
                        BRIER: resampled_estimate(*briers),
                    },
                    risks=BandRisks.of(risk, band, *both),
                )
            )
        return found

    def headline(self, overall: Sequence[Quality]) -> str:
        last = overall[-1]
        when = [each for each in self.horizons if self._head(each) == last.head]
        return (
            f"the student's Harrell's C is {last.measures[C_INDEX]:.3f}, and its risks of the event "
            f"by {self._times(when)} are off by {last.calibration_error:.3f} on average."
        )

    def beats_chance(self, quality: Quality) -> bool:
        return quality.measures[C_INDEX].low > 0.5

    @property
    def _at_horizons(self) -> list[int]:
        """The band that ends at each horizon, or none if some horizon ends no band."""
        ends = self.bands.edges[1:].tolist()
        return list(map(ends.index, self.horizons)) if set(self.horizons) <= set(ends) else []

    def _times(self, horizons: Sequence[float]) -> str:
        return f"“{self.outcome.columns[0]}” = {' and '.join(map(_plain, horizons))}"

    def _head(self, horizon: float) -> str:
        return f"event by {_plain(horizon)}"

    def _chances(self, logits: Floats, baseline: Floats) -> Floats:
        bands, (counts,) = self.bands, baseline
        return bands.chances(logits[:, 0], bands.hazards(counts), bands.losses(counts))

    def _fitted(self, scores: Floats, *tables: CountTable) -> Calibration:
        return fitted_hazards(self.bands, self._at_horizons[-1], scores, tables)


def _plain(number: float) -> str:
    return np.format_float_positional(number, trim="-")
