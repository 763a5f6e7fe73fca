"""Inference for a number: a calibrated mean and 90% range, from histograms of the errors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy  # which loads `ndimage` only for a study that uses it
from scipy import special

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, Targets
from protocols.outcomes.number import CELLS, HUBER, Number, error_counts
from protocols.outcomes.number import ERROR_MIDDLES as MIDDLES
from student.calibration import Calibration
from student.counts import CountTable
from student.quality.estimate import Estimate, Limits, renoised, variance_by_patient
from student.quality.metrics import tenths
from student.quality.quality import Measure, Quality, calibration_figures
from student.quality.signals import VarianceSignal
from student.tasks.errors import Errors, fitted_lines, interactions, occupied
from student.tasks.tables import Statistic, exact_table, quartiles
from student.tasks.task import Evidence, OutcomeModel, Outputs, Task

LOOSE = 3.0  # Effects widen the calibration's priors by this much, since shrinkage would bias them.
WIDTH_ERROR = 0.05  # how much of the errors' width a row's mean may be off by
STEPS = 50  # within a cell of the histogram, at which a quartile may lie
SPIKE = 3  # times the density of a valley between two
GUESSED_ROWS = 10_000
WITHIN_BAND = (np.arange(20) + 0.5) / 20  # the quantiles of a band's scores that stand for it
LEAST_TO_JUDGE, LEAST_TO_RECALIBRATE = 2 * ENOUGH_TO_JUDGE, 4 * ENOUGH_TO_JUDGE  # rows

R2 = Measure(
    "r2",
    "R²",
    "The share of the outcome's variance that is explained: 0 is a guess and 1 is perfect.",
    chance=0,
    limits=(-math.inf, 1),
)
MAE = Measure(
    "mae",
    "MAE",
    "The mean absolute error, in the outcome's unit. Lower is better.",
    limits=(0, math.inf),
)
COVERAGE = Measure(
    "range_coverage",
    "Coverage of the 90% range",
    "The share of outcomes within the predicted range. It should be 0.9.",
    limits=(0, 1),
)


class Scored(NamedTuple):
    """Entries to judge a student on: labelled records, or the cells of a noisy table.

    Attributes:
        rows: How many rows each stands for.
        bins: Its point on the calibration curve.
        inside: The share of its rows whose `truth` lies in their predicted range.
        within: The variance of its rows' predictions about `predicted`.
        variance: Returns that of a sum of `rows`, given the weight of each.
    """

    rows: Floats
    bins: Ints
    truth: Floats
    predicted: Floats
    inside: Floats
    within: Floats | float
    variance: Callable[[Floats], float]

    def mean(self, values: Floats, limits: Limits) -> Estimate:
        value = float(np.average(values, weights=self.rows))
        return Estimate.normal(value, self.variance((values - value) / self.rows.sum()), limits)

    def unexplained(self) -> tuple[float, Floats]:
        """Return one less R², and its derivatives by `rows`."""
        errors = (self.truth - self.predicted) ** 2
        spreads = (self.truth - np.average(self.truth, weights=self.rows)) ** 2 + self.within
        total = max(float(self.rows @ spreads), 1e-12)
        left = float(self.rows @ errors) / total
        return left, (errors - left * spreads) / total

    def r2(self) -> Estimate:
        left, derivatives = self.unexplained()
        return Estimate.normal(1 - left, self.variance(derivatives), R2.limits)


class NumberTask(Task):
    """`Calibration.baseline` holds the centre and the scale, and then four rows of equal length:
    rising scores, and the prediction, `lower` and `upper` at each."""

    Kind = Number
    kind: Number
    measures = (R2, MAE, COVERAGE)
    signal = VarianceSignal()
    effect = "the prediction, in standard deviations of the outcome"
    effect_name = "difference"

    def baseline(self, overall: CountTable) -> Floats:
        counts = overall.counts.sum(axis=1)[0]
        counts = (counts * occupied(counts, overall.variance[0])).clip(1e-9)
        return np.asarray(counts[None] / counts.sum())

    def describe(
        self, tables: Sequence[CountTable], generator: np.random.Generator
    ) -> list[Statistic]:
        table, knots = tables[0], self.kind.knots
        if table.edges.size:  # The histogram was lost, or is of other hospitals.
            found, landing = Errors.read(table), self._landing(table)
            both = found.counts, renoised(found.counts, found.noise, generator)
            counts, again = (np.tensordot(each, landing, 2) for each in both)
        else:
            ((counts,),), (noise,) = table.counts, table.variance
            near = scipy.ndimage.binary_dilation(
                scipy.ndimage.binary_fill_holes(occupied(counts, noise)), iterations=2
            )
            counts, again = counts * near, renoised(counts * near, noise * near, generator)
        edges = np.r_[knots[0], (knots[:-1] + knots[1:]) / 2, knots[-1]]
        even = np.interp(np.linspace(0, CELLS, STEPS * CELLS), np.arange(CELLS + 1), edges)
        # What a bound's cell holds beyond the density next to it lies at the bound itself.
        for end, inner, bound in ((0, 1, even), (-1, -2, even[::-1])):
            usual = max(counts[inner], 0) * np.diff(edges)[end] / np.diff(edges)[inner]
            bound[: round(STEPS * max(1 - usual / max(counts[end], 1), 0))] = knots[end]
        smooth = quartiles(counts, again, edges[1:-1], even, slack=0.3)
        density = counts / np.diff(edges)
        return [e._replace(estimate=_at_a_spike(e.estimate, knots, density)) for e in smooth]

    def calibrate(
        self, scores: Floats, tables: Sequence[CountTable], *, fitted: bool
    ) -> Calibration:
        if tables and (sent := tables[-1].baseline) is not None:
            return self._fitted(scores, tables[-1], *self.kind.units(sent))
        baseline = self.baseline(tables[0]) if tables else self.kind.flat_baseline()
        units = self.kind.units(baseline)
        scores = np.resize(scores, (max(len(scores), GUESSED_ROWS), 1))
        guessed = self.kind.sample(scores, baseline, np.random.default_rng(0))
        if tables:
            guessed += units[0] - guessed.mean()
        return self._fitted_on(guessed, scores, *units)

    def recalibrate(
        self, targets: Targets, scores: Floats, calibration: Calibration
    ) -> Calibration:
        if len(targets) < LEAST_TO_RECALIBRATE:
            raise InputError(f"Recalibration needs at least {LEAST_TO_RECALIBRATE} records.")
        scale = max(calibration.baseline[1], float(targets.std()) / HUBER)
        return self._fitted_on(targets, scores, targets.mean() - scale * scores.mean(), scale)

    def outputs(self, scores: Sequence[Floats], calibration: Calibration) -> Outputs:
        knots, *lines = np.reshape(calibration.baseline[2:], (4, -1))
        named = zip(("prediction", "lower", "upper"), lines, strict=True)
        return {
            name: np.clip(np.interp(scores[0], knots, line), self.kind.low, self.kind.high)
            for name, line in named
        }

    def evaluate(
        self, targets: Targets, outputs: Outputs, patients: Ints, calibration: Calibration | None
    ) -> list[Quality]:
        truth, (predicted, lower, upper) = targets[:, 0], outputs.values()
        if len(truth) < LEAST_TO_JUDGE or not truth.var():
            return [Quality(head=self.outcome.heads[0], rows=len(truth))]
        inside = 1.0 * ((lower <= truth) & (truth <= upper))
        variance = partial(variance_by_patient, patients=patients)
        scored = Scored(
            np.ones(len(truth)), tenths(predicted), truth, predicted, inside, 0, variance
        )
        return [self.quality(scored)]

    def outcome_model(self, evidence: Evidence) -> OutcomeModel:
        """Errors have the shape of their histogram, and grow with the score as the range does.

        Clipped votes say little of the rows with the widest errors. Where columns multiply the
        number, those are the rows on which they act most, so the model has their interactions too.
        """
        (centre, scale), table = self.kind.units(evidence.baseline), evidence.tables[-1]
        found, scores = Errors.read(table), evidence.scores
        knots, *lines = fitted_lines(scores[:, None], table, found, looseness=LOOSE)
        means, lower, upper = (np.interp(scores, knots, line) for line in lines)
        widths = (upper - lower).clip(1e-9)
        widths /= np.exp(np.log(widths).mean())
        offsets = interactions(means, widths, evidence.additive)
        # Noise can hide a long tail, and that part of the mean scales every effect.
        deviation = found.hidden * (means - means.mean()) + WIDTH_ERROR * (widths - widths.mean())
        offsets += evidence.deviate * deviation
        errors, chances = (each[found.shares > 1e-5] for each in (MIDDLES, found.shares))
        errors = offsets[:, None] + np.outer(widths, errors - chances @ errors)
        chances = np.broadcast_to(chances, errors.shape)
        return lambda logits, _: (centre + scale * (logits[:, None] + errors), chances)

    def effect_sizes(self, changes: Floats, calibration: Calibration) -> Floats:
        return changes * calibration.baseline[1]

    def outcome_text(self, label: str) -> str:
        return f"“{label}” (a number from {self.kind.low:g} to {self.kind.high:g})"

    def operating_point(self, calibration: Calibration) -> str:
        return (
            f"The student predicts the mean, from {self.kind.low:g} to {self.kind.high:g}, and a "
            "range that holds 90% of the outcomes."
        )

    def headline(self, overall: Sequence[Quality]) -> str:
        figures = overall[0].flat()
        return (
            f"the student's R² is {overall[0].estimates[R2.key]:.3f}, its mean absolute error is "
            f"{figures[MAE.key]:.3g}, and its 90% range holds {figures[COVERAGE.key]:.0%}."
        )

    def _landing(self, table: CountTable) -> Floats:
        """Return (bands, errors, cells): where the rows of each count lie in the number's histogram.

        Between the bands' edges, and beyond them, scores are taken to be normal.
        """
        assert table.baseline is not None
        (centre, scale), (edges,) = self.kind.units(table.baseline), table.edges
        sizes = Errors.read(table).counts.sum(axis=1).clip(1)
        through = np.r_[0, sizes.cumsum()] / sizes.sum()
        normal = special.ndtri(through[1:-1])
        spread = np.ptp(edges) / max(np.ptp(normal), 1e-9)
        levels = special.ndtri(through[:-1, None] + np.outer(np.diff(through), WITHIN_BAND))
        scores = np.interp(levels, normal, edges) + spread * (
            levels - levels.clip(*normal[[0, -1]])
        )
        values = centre + scale * (scores[:, None] + MIDDLES[:, None])
        counts = self.kind.counts(values.clip(self.kind.low, self.kind.high).reshape(-1, 1))
        return np.asarray(counts.reshape(*values.shape, CELLS).mean(axis=2))

    def quality(self, scored: Scored) -> Quality:
        rows, truth, predicted = scored.rows, scored.truth, scored.predicted
        bounds = self.kind.low, self.kind.high
        return Quality(
            head=self.outcome.heads[0],
            rows=round(rows.sum()),
            observed=scored.mean(truth, bounds),
            measures={
                "R2": scored.r2(),
                "MAE": scored.mean(np.abs(truth - predicted), MAE.limits),
                "Range coverage": scored.mean(scored.inside, COVERAGE.limits),
            },
            **calibration_figures(scored.bins, rows, rows * predicted, rows * truth, bounds),
        )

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


def _at_a_spike(quartile: Estimate, knots: Floats, density: Floats) -> Estimate:
    """Return it with an interval out to the next knots, if the histogram has a valley nearby.

    A row is shared between the knots around it, so one common value, as on a scale, can lie anywhere
    between them.
    """
    at = int(np.abs(knots - quartile.value).argmin())
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    valleys = SPIKE * density < peaks
    if quartile.low == quartile.high or not valleys[max(at - 2, 0) : at + 3].any():
        return quartile
    low, high = (float(f"{each:.4g}") for each in knots.take([at - 1, at + 1], mode="clip"))
    return Estimate(value=quartile.value, low=min(low, quartile.low), high=max(high, quartile.high))
