"""A number between public bounds: a robust linear fit, then a calibrated mean and 90% range.

The overall counts are a histogram of the number, which gives its centre and scale. Scores are in
those units. Counts by band of the score are histograms of what the score leaves unexplained.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import scipy  # which loads `ndimage` only for a study that uses it

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records import cells
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.settings import Settings
from student.calibration import Calibration
from student.counts import CountTable
from student.quality.quality import MIN_PER_CLASS, Estimate, Quality
from student.quality.validation import redrawn, renoised, resampled_estimate
from student.tasks.errors import CELLS, HUBER, MIDDLES, Errors, error_counts, occupied
from student.tasks.number_curves import fitted_lines, interactions
from student.tasks.tables import Statistic, band_means, exact_table, quartiles
from student.tasks.task import Evidence, OutcomeModel, Targets, Task

FINEST, CROWDING = 0.0005, 0.12  # how closely, and how much, the histogram's knots gather near 0
LEAST_UNEXPLAINED = 0.05
LOOSE = 3.0  # Effects widen the calibration's priors by this much, since shrinkage would bias them.
WIDTH_DOUBT = 0.05  # how much of the errors' width a row's mean may be off by
R2, MAE, COVERAGE = "R2", "MAE", "Range coverage"


class Quantity(Task):
    """`Calibration.baseline` holds the centre and the scale, and then four rows of equal length:
    rising scores, and the prediction, `lower` and `upper` at each."""

    name = "number"
    effect = "the prediction, in standard deviations of the outcome"
    effect_name = "difference"
    compared: ClassVar = {"r2": "R²", "mae": MAE, "range_coverage": "Coverage of the 90% range"}
    chance = 0
    cells = CELLS

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        bounds = outcome.parameters.get("bounds", ())
        if len(outcome.classes) != 1 or len(bounds) != 2 or not bounds[0] < bounds[1]:
            raise InputError("A numeric outcome needs one name, and two rising bounds.")
        self.low, self.high = bounds

    @classmethod
    def takes_numbers(cls, settings: Settings) -> bool:
        return bool(settings.data.bounds)

    @classmethod
    def declare(cls, settings: Settings, pool: Records | None) -> Outcome | None:
        if not (bounds := settings.data.bounds):
            return None
        return Outcome(classes=(settings.label,), task=cls.name, parameters={"bounds": bounds})

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        values = cells.numbers(records.column(label))
        return ~np.isnan(values), np.nan_to_num(values).clip(self.low, self.high)[:, None]

    def doubts(self, records: Records, label: str) -> list[str]:
        values, found = cells.numbers(records.column(label)), []
        if words := cells.unread(records.column(label), values):
            found.append(f"{label!r} holds {next(iter(words))!r}, which is not a number.")
        if (outside := values[(values < self.low) | (values > self.high)]).size:
            found.append(
                f"{label!r} is outside its bounds in {outside.size:,} rows, such as {outside[0]:g}. "
                f"They count as the nearest bound. If that value means unknown, use --missing "
                f"'{label}={outside[0]:g}'."
            )
        known = values[~np.isnan(values)]
        if known.size >= MIN_PER_CLASS:
            spacing = np.interp(known.mean(), self._knots[:-1], np.diff(self._knots))
            if 2 * known.std() < spacing:
                found.append(f"the bounds are far wider than {label!r} varies. Tighter ones help.")
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets > np.median(targets))

    def summary(self, targets: Targets) -> str:
        low, median, high = np.quantile(targets, [0.25, 0.5, 0.75]) if len(targets) else (0, 0, 0)
        return f"The label has a median of {median:g}, and quartiles of {low:g} and {high:g}."

    def outcome_text(self, label: str) -> str:
        return f"“{label}” (a number from {self.low:g} to {self.high:g})"

    def counts(self, targets: Targets) -> Floats:
        """A row is shared between the two knots around it, so that the histogram keeps its mean."""
        knots, values, rows = self._knots, targets[:, 0], np.arange(len(targets))
        below = np.searchsorted(knots[1:-1], values)
        along = (values - knots[below]) / np.diff(knots)[below]
        counts = np.zeros((len(targets), 1, CELLS))
        counts[rows, 0, below], counts[rows, 0, below + 1] = 1 - along, along
        return counts

    def banded_counts(self, targets: Targets, scores: Floats, baseline: Floats) -> Floats:
        centre, scale = self._units(baseline)
        return error_counts((targets - centre) / scale - scores)

    def baseline(self, overall: CountTable) -> Floats:
        counts = overall.counts.sum(axis=1)[0]
        counts = (counts * occupied(counts, overall.variance[0])).clip(1e-9)
        return np.asarray(counts[None] / counts.sum())

    def first_logits(self, baseline: Floats) -> Floats:
        return np.zeros(1)

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """Huber's, which a long tail cannot swamp. Calibration restores the mean that they miss."""
        centre, scale = self._units(baseline)
        return np.asarray(((targets - centre) / scale - logits).clip(-HUBER, HUBER))

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        return np.ones_like(logits)

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        (centre, scale), chances = self._units(baseline), baseline[0] / baseline.sum()
        errors = generator.choice(self._knots, logits.shape, p=chances) - centre
        unexplained = max(1 - float(logits.var()), LEAST_UNEXPLAINED)
        return np.asarray(centre + scale * logits + errors * math.sqrt(unexplained))

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        overall = [each for each in tables if not each.edges.size]
        baseline = self.baseline(overall[0]) if overall else self.flat_baseline()
        units = self._units(baseline)
        if len(tables) > len(overall):
            return self._fitted(scores, tables[-1], *units)
        guessed = self.sample(scores, baseline, np.random.default_rng(0))
        return self._fitted_on(guessed, scores, *units)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if len(targets) < 4 * MIN_PER_CLASS:
            raise InputError(f"Recalibration needs at least {4 * MIN_PER_CLASS} records.")
        scale = max(calibration.baseline[1], float(targets.std()) / HUBER)
        return self._fitted_on(targets, scores, targets.mean() - scale * scores.mean(), scale)

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> dict[str, Floats]:
        knots, *lines = np.reshape(calibration.baseline[2:], (4, -1))
        named = zip(("prediction", "lower", "upper"), lines, strict=True)
        return {
            name: np.clip(np.interp(scores[0], knots, line), self.low, self.high)
            for name, line in named
        }

    def operating_point(self, calibration: Calibration) -> str:
        return (
            f"The student predicts the mean, from {self.low:g} to {self.high:g}, and a range that "
            "holds 90% of the outcomes."
        )

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Errors have the shape of their histogram, and grow with the score as the range does.

        Clipped votes say little of the rows with the widest errors. Where columns multiply the
        number, those are the rows on which they act most, so the model has their interactions too.
        """
        (centre, scale), table = self._units(evidence.baseline), evidence.tables[-1]
        found, scores = Errors.read(table), evidence.scores
        knots, *lines = fitted_lines(scores[:, None], table, found, looseness=LOOSE)
        means, lower, upper = (np.interp(scores, knots, line) for line in lines)
        widths = (upper - lower).clip(1e-9)
        widths /= np.exp(np.log(widths).mean())
        offsets = interactions(means, widths, evidence.additive)
        # Noise can hide a long tail, and that part of the mean scales every effect.
        doubt = found.hidden * (means - means.mean()) + WIDTH_DOUBT * (widths - widths.mean())
        offsets += evidence.deviate * doubt
        errors, chances = (each[found.shares > 1e-5] for each in (MIDDLES, found.shares))
        errors = offsets[:, None] + np.outer(widths, errors - chances @ errors)
        chances = np.broadcast_to(chances, errors.shape)
        return lambda logits, _: (centre + scale * (logits[:, None] + errors), chances)

    def effect_sizes(self, changes: Floats, calibration: Calibration) -> Floats:
        return changes * calibration.baseline[1]

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        if tables[0].edges.size:  # The histogram was lost.
            return []
        ((counts,),), (noise,), knots = tables[0].counts, tables[0].variance, self._knots
        near = scipy.ndimage.binary_dilation(
            scipy.ndimage.binary_fill_holes(occupied(counts, noise)), iterations=2
        )
        edges = np.r_[knots[0], (knots[:-1] + knots[1:]) / 2, knots[-1]]
        even = np.interp(np.linspace(0, CELLS, 50 * CELLS), np.arange(CELLS + 1), edges)
        again = renoised(counts * near, noise * near, generator)
        return quartiles(counts * near, again, edges[1:-1], even, slack=0.3)

    def evaluate(
        self, targets: Targets, scores: Floats, calibration: Calibration, patients: Ints
    ) -> list[Quality]:
        truth, (head,), rows = targets[:, 0], self.outcome.heads, len(targets)
        if rows < 2 * MIN_PER_CLASS or not truth.var():
            return [Quality(head=head, rows=rows)]
        predicted, lower, upper = self.outputs([scores[:, 0]], calibration).values()

        def mean(values: Floats | Bools, limits: tuple[float, float]) -> Estimate:
            return Estimate.of(values.mean(), (values - values.mean()) / rows, patients, limits)

        errors, spreads = (truth - predicted) ** 2, (truth - truth.mean()) ** 2
        left = errors.sum() / spreads.sum()
        terms = (errors - left * spreads) / spreads.sum()
        tenths = np.array_split(np.argsort(predicted, kind="stable"), 10)
        curve = np.array([(predicted[own].mean(), truth[own].mean()) for own in tenths])
        quality = Quality(
            head=head,
            rows=rows,
            predicted=predicted.mean(),
            observed=mean(truth, (self.low, self.high)),
            calibration_error=np.abs(np.diff(curve)).mean(),
            curve=curve.tolist(),
            measures={
                R2: Estimate.of(1 - left, terms, patients, (-math.inf, 1)),
                MAE: mean(np.abs(truth - predicted), (0, math.inf)),
                COVERAGE: mean((lower <= truth) & (truth <= upper), (0, 1)),
            },
        )
        return [quality]

    def validate(
        self,
        table: CountTable,
        scores: Floats,
        calibration: Calibration,
        generator: np.random.Generator,
    ) -> list[Quality]:
        (head,), (centre, scale) = self.outcome.heads, calibration.baseline[:2]
        found = Errors.read(table)
        # A long tail can hide in the next bins, so the intervals carry their noise too.
        counts, noise = found.counts, scipy.ndimage.maximum_filter1d(found.noise, 5)
        rows, middles = max(0, round(counts.sum())), band_means(scores, table, scores[:, 0])
        if rows < 2 * MIN_PER_CLASS + 6 * math.sqrt(len(counts) * noise.sum()):
            return [Quality(head=head, rows=rows)]
        outputs = self.outputs([scores[:, 0]], calibration).values()
        predicted, lower, upper = (band_means(scores, table, each) for each in outputs)
        truth = centre + scale * (middles[:, None] + MIDDLES)
        below = found.below((np.array([lower, upper]) - centre) / scale - middles)
        # A band's rows differ in their scores too, and the student explains that part.
        within = scale**2 * (band_means(scores, table, scores[:, 0] ** 2) - middles**2)

        def means(values: Floats) -> list[Floats]:
            return [(each * values).sum((-1, -2)) / each.sum((-1, -2)) for each in tables]

        tables, errors = (counts, redrawn(counts, noise, generator)), truth - predicted[:, None]
        moments = zip(
            means(errors**2), means(truth), means(truth**2 + within[:, None]), strict=True
        )
        explained = [1 - error / (square - mean**2).clip(1e-12) for error, mean, square in moments]
        sizes = counts.sum(axis=1).clip(1)
        observed = ((counts * truth).sum(axis=1) / sizes).clip(self.low, self.high)
        quality = Quality(
            head=head,
            rows=rows,
            predicted=np.average(predicted, weights=sizes),
            observed=resampled_estimate(*means(truth), limits=(self.low, self.high)),
            calibration_error=np.average(np.abs(predicted - observed), weights=sizes),
            curve=np.column_stack([predicted, observed]).tolist(),
            measures={
                R2: resampled_estimate(*explained, limits=(-math.inf, 1)),
                MAE: resampled_estimate(*means(np.abs(errors)), limits=(0, math.inf)),
                COVERAGE: resampled_estimate(*means(below[1] - below[0])),
            },
        )
        return [quality]

    def headline(self, overall: Sequence[Quality]) -> str:
        measures = overall[0].measures
        return (
            f"the student's R² is {measures[R2]:.3f}, its mean absolute error is "
            f"{measures[MAE].value:.3g}, and its 90% range holds {measures[COVERAGE].value:.0%}."
        )

    def beats_chance(self, quality: Quality) -> bool:
        return quality.measures[R2].low > 0

    @property
    def _knots(self) -> Floats:
        """The histogram's. They gather near 0, or the bound nearest to it, as skewed numbers do."""
        span, anchor = self.high - self.low, np.clip(0, self.low, self.high)
        offsets = np.sinh(np.linspace(-1, 1, 2_001) * np.arcsinh(1 / FINEST)) * FINEST
        values = np.unique((anchor + span * offsets).clip(self.low, self.high))
        warped = (values - anchor) / span + CROWDING * np.arcsinh((values - anchor) / span / FINEST)
        return np.asarray(np.interp(np.linspace(warped[0], warped[-1], CELLS), warped, values))

    def _units(self, baseline: Floats) -> tuple[float, float]:
        """Return the mean and the standard deviation of the histogram, or a knot's share of it."""
        knots, shares = self._knots, baseline[0] / baseline.sum()
        centre = shares @ knots
        finest = np.interp(centre, knots[:-1], np.diff(knots)) / 4
        return float(centre), float(np.fmax(np.sqrt(shares @ (knots - centre) ** 2), finest))

    def _fitted_on(
        self, targets: Targets, scores: Floats, centre: float, scale: float
    ) -> Calibration:
        table = exact_table(error_counts((targets - centre) / scale - scores), scores)
        return self._fitted(scores, table, centre, scale)

    def _fitted(
        self, scores: Floats, table: CountTable, centre: float, scale: float
    ) -> Calibration:
        lines = fitted_lines(scores, table, Errors.read(table))
        lines[1:] = centre + scale * lines[1:]
        return Calibration.none(1).model_copy(
            update={"baseline": (centre, scale, *lines.ravel().tolist())}
        )
