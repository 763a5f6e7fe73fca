"""A time to an event, with censoring: proportional hazards over public bands of time.

A record's targets are whether the event happened, and when it or the censoring did. Its counts are
a 1 in the band of its event, or else a 1 shared between the two band edges around its censoring.
Summed, they are a life table.
"""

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
from student.quality import censored, metrics
from student.quality.quality import MIN_PER_CLASS, Estimate, Quality
from student.quality.risk_table import CALIBRATION_BINS, BandRisks, RecordRisks
from student.quality.validation import redrawn, renoised, resampled_estimate
from student.tasks.tables import Statistic, exact_table, pooled_table
from student.tasks.task import OutcomeModel, Targets, Task

BAND_ENDS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)  # in multiples of the longest horizon
NEAR_A_HORIZON = 0.2  # in log time
HAZARD_DRIFT = 0.7  # the prior deviation of the log hazard from one band to the next
# The prior of a calibration: its log slope, its bend, and the slope's change after the horizons.
USUAL_CURVE, CURVE_DEVIATIONS = np.array([0.1, 0, 0]), np.array([0.2, 0.2, 0.15])
LARGEST_LOG_RATIO = 12.0
MAX_TYPICAL = 1_000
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
        self.edges = np.array([0, *outcome.parameters.get("bands", ())], float)
        if outcome.multi_label:
            raise InputError("A time to an event has one event, and no list of findings.")
        whole = len(outcome.classes) == 2 and len(outcome.columns) == 1 and self.horizons
        if not (whole and np.diff(self.edges).min(initial=1) > 0 and self._at_horizons):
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
        elif event.sum() >= MIN_PER_CLASS and not (event * (time <= self.edges[-1])).any():
            found.append(f"every event is long after the horizon. Is {name!r} in the same unit?")
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets[:, :1] > 0)

    def summary(self, targets: Targets) -> str:
        median = np.median(targets[:, 1]) if len(targets) else 0
        return f"{super().summary(targets)} Median {self.outcome.columns[0]!r}: {median:g}."

    @property
    def cells(self) -> int:
        return 2 * len(self.edges) - 1

    def counts(self, targets: Targets) -> Floats:
        event, band, along = self._placed(targets)
        counts, rows = np.zeros((len(targets), self.cells)), np.arange(len(targets))
        counts[rows, band] = event
        counts[rows, self._bands + band] = ~event * (1 - along)
        counts[rows, self._bands + band + 1] = ~event * along
        return counts[:, None]

    def baseline(self, overall: CountTable) -> Floats:
        """Return the mean counts of a row, under a hazard that is positive and changes gradually."""
        hazards = np.array(self._fitted(np.zeros(1), overall).baseline)
        counts, noise = _totals([overall])
        counts = (counts * _occupied(counts, noise)).clip(0)
        return self._chances(np.zeros(1), np.diff(hazards, prepend=0), self._losses(counts))

    def first_logits(self, baseline: Floats) -> Floats:
        return np.zeros(1)

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """An event is known only by its band, so ties and durations of 0 are nothing special."""
        event, band, along = self._placed(targets)
        hazards, ratio = self._hazards(baseline[0]), _ratios(logits[:, 0])
        before, within = (np.cumsum(hazards) - hazards)[band] * ratio, hazards[band] * ratio
        return (np.where(event, 1 / special.exprel(within), -along * within) - before)[:, None]

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        chances = self._chances(logits[:, 0], self._hazards(baseline[0]), self._losses(baseline[0]))
        return np.asarray(chances[:, : self._bands].sum(axis=1, keepdims=True))

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        chances = self._chances(logits[:, 0], self._hazards(baseline[0]), self._losses(baseline[0]))
        drawn = (chances.cumsum(axis=1)[:, :-1] < generator.random((len(logits), 1))).sum(axis=1)
        return np.asarray(self._cell_targets[drawn])

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if not tables:
            raise InputError("Every count of the events was lost, so the student has no risks.")
        return self._fitted(scores[:, 0], *tables)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if self._placed(targets)[0].sum() < MIN_PER_CLASS:
            raise InputError(f"Recalibration needs at least {MIN_PER_CLASS} events.")
        return self._fitted(scores[:, 0], exact_table(self.counts(targets), scores))

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> dict[str, Floats]:
        ratio = np.exp(np.minimum(calibration.curve(0, scores[0]), LARGEST_LOG_RATIO))
        return {
            f"risk_{_plain(horizon)}": 1 - np.exp(-calibration.baseline[at] * ratio)
            for horizon, at in zip(self.horizons, self._at_horizons, strict=True)
        }

    def survival(self, scores: Floats, calibration: Calibration, times: Floats) -> Floats:
        if not ((times >= 0) & (times <= self.edges[-1])).all():
            raise InputError(f"The student's survival curve runs from 0 to {self.edges[-1]:g}.")
        cumulative = np.interp(times, self.edges, [0, *calibration.baseline])
        return np.asarray(
            np.exp(-np.outer(_ratios(calibration.curve(0, scores[:, 0])), cumulative))
        )

    def operating_point(self, calibration: Calibration) -> str:
        return (
            f"The student gives the risk of the event by the time that {self.outcome.columns[0]!r} "
            f"reaches {' and '.join(map(_plain, self.horizons))}. It sets no threshold."
        )

    def outcome_model(
        self, tables: Sequence[CountTable], baseline: Floats, scores: Floats
    ) -> OutcomeModel:
        """Those at most risk leave first, so a record's own hazard rises faster than the cohort's."""
        (overall,) = self.baseline(pooled_table(tables))
        events = overall[: self._bands]
        if events @ self._ending(overall) > events.sum() / 2:
            raise InputError(
                "the time bands are too coarse for the follow-up. Use a shorter horizon"
            )
        targets = np.broadcast_to(self._cell_targets, (len(scores), self.cells, 2))
        spared, grid = np.exp(-self._hazards(overall).cumsum()), np.linspace(-16, 10, 131)

        def model(logits: Floats, centred: Floats) -> tuple[Targets, Floats]:
            typical = np.quantile(centred, (np.arange(200) + 0.5) / 200)
            cohort = -np.log(np.exp(-np.exp(grid[:, None] + typical)).mean(axis=1).clip(1e-300))
            own = np.exp(np.interp(np.log(-np.log(spared)), np.log(cohort.clip(1e-300)), grid))
            return targets, self._chances(logits, np.diff(own, prepend=0), self._losses(overall))

        return model

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        """The share with an event in the time bands, and the Kaplan-Meier curve at their ends."""
        (counts, noise), bands = _totals(tables), self._bands
        both = counts, renoised(counts, noise, generator)
        shares = (each[..., :bands].sum(axis=-1) / each.sum(axis=-1).clip(1) for each in both)
        found = [Statistic("share", self._head(self.edges[-1]), resampled_estimate(*shares))]
        curve, others = (
            np.cumprod(1 - each[..., :bands] / self._at_risk(each).clip(1), axis=-1)
            for each in (counts, redrawn(counts, noise, generator))
        )
        curve = scipy.optimize.isotonic_regression(curve, increasing=False).x
        followed = self._at_risk(counts) > MIN_PER_CLASS + 3 * np.sqrt(self._at_risk(noise))
        followed &= ~self._ending(counts)
        for at in np.flatnonzero(np.logical_and.accumulate(followed)):
            point = resampled_estimate(curve[at], others[:, at])
            found.append(Statistic("survival", _plain(self.edges[at + 1]), point))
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
                predicted, observed, sizes = _risk_tenths(time, event, horizon, risk)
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
        counts = counts * _occupied(counts.sum(axis=0), len(counts) * noise)
        tables = counts, redrawn(counts, noise * counts.any(axis=0), generator)
        rows, in_pool = (
            max(0, round(counts.sum())),
            np.bincount(band, minlength=len(counts)).clip(1),
        )
        risks, found = self.outputs([scores[:, 0]], calibration).values(), []
        for horizon, last, risk in zip(self.horizons, self._at_horizons, risks, strict=True):
            predicted = np.bincount(band, risk, len(counts)) / in_pool
            (cases, controls), again = (self._status(each, last) for each in tables)
            least = MIN_PER_CLASS + 2 * math.sqrt(len(counts) * noise[: last + 1].sum())
            if min(counts[:, : last + 1].sum(), self._at_risk(counts)[:, last].sum()) < least:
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
                        C_INDEX: resampled_estimate(*map(self._concordance, tables)),
                        BRIER: resampled_estimate(*briers),
                    },
                    risks=BandRisks.of(risk, band, *both),
                )
            )
        return found

    def headline(self, overall: Sequence[Quality]) -> str:
        last = overall[-1]
        return (
            f"the student's Harrell's C is {last.measures[C_INDEX]:.3f}, and its risks of the "
            f"{last.head} are off by {last.calibration_error:.3f} on average."
        )

    def beats_chance(self, quality: Quality) -> bool:
        return quality.measures[C_INDEX].low > 0.5

    @property
    def _bands(self) -> int:
        return len(self.edges) - 1

    @property
    def _at_horizons(self) -> list[int]:
        """The band that ends at each horizon, or none if some horizon ends no band."""
        ends = self.edges[1:].tolist()
        return list(map(ends.index, self.horizons)) if set(self.horizons) <= set(ends) else []

    @property
    def _cell_targets(self) -> Targets:
        """(cells, 2): the targets of a row whose counts are all in one cell."""
        return np.column_stack(
            [np.arange(self.cells) < self._bands, np.r_[self.edges[1:], self.edges]]
        )

    def _head(self, horizon: float) -> str:
        return f"event by {_plain(horizon)}"

    def _placed(self, targets: Targets) -> tuple[Bools, Ints, Floats]:
        """Return each row's event, its band and how far along that it is. Later events are censored."""
        time = np.minimum(targets[:, 1], self.edges[-1])
        band = np.searchsorted(self.edges[1:-1], time)
        along = (time - self.edges[band]) / np.diff(self.edges)[band]
        return (targets[:, 0] > 0) & (targets[:, 1] <= self.edges[-1]), band, along

    def _at_risk(self, counts: Floats) -> Floats:
        """Return (..., bands) rows at risk, from (..., cells) counts."""
        leaving = counts[..., : self._bands] + counts[..., self._bands + 1 :]
        return np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]

    def _hazards(self, counts: Floats) -> Floats:
        """Return each band's cumulative hazard, from (cells,) counts."""
        share = counts[: self._bands] / self._at_risk(counts).clip(1e-12)
        return np.asarray(-np.log1p(-share.clip(0, 0.999)))

    def _losses(self, counts: Floats) -> Floats:
        """Return (..., bands): of the rows that reach a band, the share censored at its start."""
        lost = counts[..., self._bands : -1]
        return np.asarray(lost / (lost + self._at_risk(counts)).clip(1e-12)).clip(0, 1)

    def _ending(self, counts: Floats) -> Bools:
        """Return the bands in which follow-up ends: most rows without an event do not get through."""
        through = self._at_risk(counts) - counts[: self._bands]
        return np.asarray(counts[self._bands : -1] > 1.5 * through)

    def _chances(self, logits: Floats, hazards: Floats, losses: Floats) -> Floats:
        """Return (rows, cells): each row's chance of ending in each cell."""
        spared = np.exp(-np.outer(_ratios(logits), hazards))
        reaching = np.cumprod(np.pad(spared * (1 - losses), ((0, 0), (1, 0)), constant_values=1), 1)
        return np.hstack([reaching[:, :-1] * (1 - losses) * (1 - spared), reaching * [*losses, 1]])

    def _fitted(self, scores: Floats, *tables: CountTable) -> Calibration:
        """Return the hazards and the curve under which typical `scores` best explain the counts."""
        scores = np.quantile(
            scores, (np.arange(size := min(len(scores), MAX_TYPICAL)) + 0.5) / size
        )
        bands, widths, centre = self._bands, np.diff(self.edges), float(scores.mean())
        late = np.arange(bands) > self._at_horizons[-1]
        members = np.vstack(
            [
                band_of(scores[:, None], each.edges)[:, 0]
                == np.arange(each.counts.shape[1])[:, None]
                for each in tables
            ]
        )
        counts = np.vstack([each.counts[0] for each in tables])
        noise = np.vstack([np.broadcast_to(each.variance, each.counts[0].shape) for each in tables])
        occupied = _occupied(*_totals(tables))
        counts, noise = counts * occupied, noise * occupied
        events, at_risk = counts[:, :bands], self._at_risk(counts).clip(0)
        used = members.any(axis=1, keepdims=True) * (self._at_risk(noise) > 0)
        crude = (max(events.sum(), 1)) / max((at_risk * widths).sum(), widths[0])

        def calibration(free: Floats) -> Calibration:
            return Calibration(
                centre=(centre,),
                intercept=(0,),
                slope=(math.exp(free[bands]),),
                bend=(0.9 * math.tanh(free[bands + 1]),),
                threshold=(0.5,),
                baseline=np.cumsum(crude * widths * np.exp(free[:bands])).tolist(),
            )

        def shares(free: Floats) -> Floats:
            """Return, for each band of scores and of time, the share at risk who have the event."""
            logits = np.outer(calibration(free).curve(0, scores), 1 + late * free[-1])
            within = _ratios(logits) * crude * widths * np.exp(free[:bands])
            alive = np.exp(within - np.cumsum(within, axis=1)) + 1e-12
            return np.asarray(members @ (alive * -np.expm1(-within)) / (members @ alive + 1e-30))

        def misfit(free: Floats, deviations: Floats) -> Floats:
            errors = used * (events - at_risk * shares(free)) / deviations
            drift, curve = np.diff(free[:bands]) / HAZARD_DRIFT, free[bands:] - USUAL_CURVE
            return np.asarray(np.r_[errors.ravel(), drift, curve / CURVE_DEVIATIONS, free[0] / 5])

        free = np.r_[np.zeros(bands), USUAL_CURVE]
        for _ in range(3):
            share = shares(free)
            variance = len(tables) * at_risk * share * (1 - share) + 0.1
            variance += noise[:, :bands] * (1 - 2 * share) + share**2 * self._at_risk(noise)
            free = scipy.optimize.least_squares(
                misfit, free, args=(np.sqrt(variance),), bounds=(-15, 15), ftol=1e-4
            ).x
        return calibration(free)

    def _status(self, counts: Floats, last: int) -> tuple[Floats, Floats]:
        """Return each score band's rows with and without an event by the end of a band of time.

        `counts` is (..., score bands, cells). Events are weighted up for censoring.
        """
        followed = np.cumprod(1 - self._losses(counts.sum(axis=-2)), axis=-1).clip(0.01)
        cases = (counts[..., : last + 1] / followed[..., None, : last + 1]).sum(axis=-1)
        return cases, counts.sum(axis=-1) - cases

    def _concordance(self, counts: Floats) -> Floats:
        """Return Harrell's C from (..., score bands, cells). Events in one band are not compared."""
        events = counts[..., : self._bands]
        later = self._at_risk(counts) - events
        agree = (events * (np.cumsum(later, axis=-2) - later / 2)).sum(axis=(-1, -2))
        return np.asarray(agree / (events.sum(axis=-2) * later.sum(axis=-2)).sum(axis=-1).clip(1))


def _totals(tables: Sequence[CountTable]) -> tuple[Floats, Floats]:
    """Return the (cells,) counts of all the tables together, and their noise."""
    overall = pooled_table(tables)
    return overall.counts[0, 0], overall.variance[0]


def _occupied(counts: Floats, noise: Floats) -> Bools:
    """Return which (cells,) to believe: not those after the last clear one, nor faint censoring."""
    bands = len(counts) // 2
    clear = counts > np.minimum(2 * np.sqrt(noise), counts.max() - 1e-9)
    reached = max(np.r_[np.arange(bands) + 1, np.arange(bands + 1)][clear].max(initial=1), 1)
    return np.asarray(np.r_[np.arange(bands) < reached, clear[bands:]])


def _risk_tenths(
    time: Floats, event: Bools, horizon: float, risk: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the mean risk, the Kaplan-Meier risk and the size of each tenth of the risks."""
    edges = np.quantile(risk, np.arange(1, metrics.BANDS) / metrics.BANDS)
    band, tenths = np.searchsorted(edges, risk), []
    for own in (band == each for each in np.unique(band)):
        weights = censored.censoring_weights(time[own], event[own], horizon)
        observed = weights @ (event[own] & (time[own] <= horizon)) / own.sum()
        tenths.append((risk[own].mean(), observed, own.sum()))
    predicted, observed, sizes = np.array(tenths).T
    return predicted, observed, sizes


def _ratios(logits: Floats) -> Floats:
    """Return hazard ratios. Unlike numpy's, SciPy's exponential treats every entry alike."""
    limited = logits.clip(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
    return np.asarray(special.exp2(limited * math.log2(math.e)))


def _plain(number: float) -> str:
    return np.format_float_positional(number, trim="-")
