"""One validation from its first survey to its last sum: what to ask next, and what it shows.

1. Surveys narrow the bands to where the scores lie, and count the outcome's cells.
2. Smooth sums relate the two, and give a first table.
3. Aimed sums weight each row by its influence on the headline measures in that table. That
   corrects the first table's errors in them to first order, as a one-step estimator does.
"""

from dataclasses import replace

import numpy as np

from protocols.arrays import Floats
from protocols.outcomes.kind import ENOUGH_TO_JUDGE
from protocols.study.methods.validation import ROWS_EACH, Survey
from student.calibration import Calibration
from student.quality.estimate import Estimate
from student.quality.quality import Quality
from student.quality.risk_table import RiskTable
from student.validation.bands import ANY_LOGIT, ANY_NUMBER, CLEAR, Bands
from student.validation.table import ScoreTable, Sums, fitted_table
from student.validation.validator import Predictor, Validator

CURVES = 6
MAX_CUTOFFS = 25
# A survey's weights: of the bands, the cells, the patients by their rows, and the two flags
FIRST_SURVEY, LATER_SURVEY = (1, 0.5, 0.7, 0.3, 1), (1, 1, 0, 0, 0)
# Prior deviations, in the logarithm of a count
MARGIN = 0.7  # of a band or a cell, about its survey
TAIL_SIZE, TAILS_FROM = 1.0, 1.5  # of a whole tail, for each normal score beyond the second
LEVEL = 1.0  # of a feature, about the survey
SLOPE = 1.5  # of a feature, for each standard deviation of the score
BEND = 0.3  # of a feature along the j-th cosine, times j
GROUP_SIZE, GROUP_MIX, GROUP_BAND = 2.0, 0.8, 0.2  # a group's own, about everyone's
BENDS = 10
HEADROOM = 1.02  # Weights leave a row this far inside its bound, so that rounding clips nobody.
AUROC_NOISE = 1.5  # the deviation of a usual AUROC, in that of a survey's count over the rows
ATTENDER_BIAS = 0.5  # of an AUROC, for the share of the rows that the bound takes away
LEAST_RISK = 1e-4
ROW_CORRELATION = 0.3  # of one patient's rows' influence on a measure, which errs high


class ValidationFit:
    """Give it each release in the plan's order. Any may be lost.

    Args:
        calibration: The student's, or None for a column.
        repeated: Whether a patient may have several outcomes.

    Attributes:
        bands: For each ranking, as last surveyed.
        bound: The most rows that count in full for one patient. Sums are in units of so many rows.
        unscored: The share of the patients that clearly has no score.
        tables: For each ranking, of everyone. There are none until the smooth sums are in.
    """

    def __init__(
        self,
        validator: Validator,
        survey: Survey,
        calibration: Calibration | None,
        *,
        repeated: bool,
    ) -> None:
        self.validator, self._calibration = validator, calibration
        self._survey, rankings = survey, survey.rankings
        self.public, self._repeated = validator.public(calibration), repeated
        edges = (ANY_LOGIT if calibration else ANY_NUMBER).astype(np.float32).astype(float)
        self.bands = [Bands(edges, np.zeros(len(edges) + 1))] * rankings
        self.bound, self.unscored, self._design_effect = 1, 0.0, 1.0
        self._rows_each = 1.0
        self._surveyed = False
        self._cells: list[tuple[Floats, Floats]] = []  # each survey's, with their precision
        self.tables: list[ScoreTable] = []
        self._totals = np.ones((rankings, validator.scoring.cells))
        self._margins: list[list[Sums]] = [[] for _ in self.bands]
        self._sums: list[list[Sums]] = [[] for _ in self.bands]

    # What to ask

    def next_bands(self) -> list[Bands]:
        """Return the bands of the next survey."""
        return [each.regridded() for each in self.bands] if self._surveyed else self.bands

    def survey_weights(self) -> Floats:
        step, own = self._survey, self.validator
        weights = np.zeros(step.shape)
        parts = LATER_SURVEY if self._surveyed else FIRST_SURVEY
        for view, part in zip(step.split(weights), parts, strict=True):
            view[:] = part * own.importance(len(weights))[:, None]
        bands, cells, rows_each, fractional, unscored = step.split(weights)
        cells *= own.emphasis
        rows_each[1:] = fractional[1:] = unscored[1:] = 0
        norm = step.norm
        powers = own.largest(((cells[:, None] * own.extremes) ** norm).sum(axis=2), self._totals)
        powers += sum((each[:, 0] ** norm).sum() for each in (bands, rows_each, fractional))
        return np.asarray(weights / (HEADROOM * powers ** (1 / norm)))

    def smooth_weights(self) -> Floats:
        """Return (rankings, bands, cells, sums): curves along the score, times the cells' features."""
        own, weights = self.validator, []
        for bands, totals in zip(self.bands, self._totals, strict=True):
            product = np.einsum("bi,cj->bcij", bands.curves(CURVES), own.features(totals))
            weights.append(product.reshape(*product.shape[:2], -1))
        return self._bounded(np.array(weights) * own.importance(len(weights))[:, None, None, None])

    def aimed_weights(self, variance: float) -> Floats:
        """Return the measures' derivatives, cut where the noise saved outweighs the rows' loss."""
        weights = []
        for at, table in enumerate(self.tables[: self.validator.scoring.judged]):
            found = self.validator.derivatives(at, table, self.predictor)
            found = found * (table.means > 0)[..., None]
            norms = np.linalg.norm(found, axis=2).clip(1e-300)
            limits = norms.max() * np.logspace(-3, 0, 60)
            lost = np.square((norms - limits[:, None, None]).clip(0)) * table.counts
            noise = variance * self.bound**2 * self.validator.scoring.judged * limits**2
            limit = limits[(lost.sum(axis=(1, 2)) + noise).argmin()]
            weights.append(found / np.maximum(norms, limit)[..., None])
        weights += [0 * weights[0]] * (len(self.tables) - len(weights))
        return self._bounded(np.array(weights))

    def _bounded(self, weights: Floats) -> Floats:
        """Return the weights, scaled so that no usual row is clipped."""
        own, norm = self.validator, self._survey.norm
        powers = (np.abs(own.extremes @ weights) ** norm).sum(axis=3).max(axis=1)
        largest = max(own.largest(powers, self._totals), 1e-12) ** (1 / norm)
        return np.asarray(weights / (HEADROOM * largest))

    # What the releases show

    def add_survey(self, weights: Floats, values: Floats, variance: float) -> None:
        step, units = self._survey, self.bound / weights.clip(1e-9)
        counts, noise = step.split(values * units), step.split(np.sqrt(variance) * units)
        self.bands = [
            each.surveyed(own, deviations[0])
            for each, own, deviations in zip(self.next_bands(), counts[0], noise[0], strict=True)
        ]
        bands, cells = np.eye(step.bands)[:, None], np.eye(step.cells)[None]
        by_band = bands * self.validator.rows(cells)[..., None]
        by_cell = np.broadcast_to(cells, (step.bands, step.cells, step.cells))
        self._cells.append((counts[1], noise[1] ** -2))
        precision = np.sum([own for _, own in self._cells], axis=0)
        totals = np.asarray(sum(own * more for own, more in self._cells) / precision)
        deviations = precision**-0.5
        for at in range(step.rankings):
            self._totals[at] = self.validator.totals(totals[at], deviations[at])
            self._margins[at] = [
                Sums(by_band, counts[0][at], noise[0][at] ** 2),
                Sums(by_cell, totals[at], deviations[at] ** 2),
            ]
        if not self._surveyed:
            self._surveyed = True
            self._first_survey([own[0] for own in counts], [own[0, 0] for own in noise], variance)

    def _first_survey(self, counts: list[Floats], noise: list[float], variance: float) -> None:
        """Learn how many patients there are, how many rows each has, and what a column holds."""
        _, _, by_rows, (fractional,), (unscored,) = counts
        clear = np.r_[True, self._repeated & (by_rows[1:] > 3 * noise[2])]
        by_rows = (by_rows * clear).clip(0) + 1e-9
        patients = float(by_rows.sum())
        if unscored > CLEAR * noise[4]:
            self.unscored = unscored / (unscored + patients)
        if not self._calibration:
            whole = bool(fractional < min(3 * noise[3], patients / 2))
            (bands,) = self.bands
            self.bands = [replace(bands, whole=True) if whole else bands.as_risks(noise[0])]
        # A higher bound means more noise, and a lower one takes weight from frequent attenders.
        visits = np.r_[1, (ROWS_EACH[1:] + ROWS_EACH[:-1] + 1) / 2]
        kept = np.minimum(visits, ROWS_EACH[:, None]) * by_rows
        lost, rows = 1 - kept.sum(axis=1) / kept[-1].sum(), kept[-1].sum()
        deviations = AUROC_NOISE * np.sqrt(variance) * ROWS_EACH / rows
        best = np.hypot(ATTENDER_BIAS * lost, deviations).argmin()
        self.bound, self._rows_each = int(ROWS_EACH[best]), kept[best].sum() / patients
        if self.bound > 1:
            self._cells.clear()
        cluster = np.average(visits.clip(max=self.bound), weights=kept[best])
        self._design_effect = 1 + ROW_CORRELATION * (cluster - 1)

    def forget_margins(self) -> None:
        """Keep the surveys as no more than a first guess, since they are of other hospitals."""
        self._margins = [[] for _ in self.bands]

    def add_sums(self, weights: Floats, values: Floats, variance: float) -> None:
        """Add everyone's (rankings, sums) values, and fit the tables again."""
        self.tables = []
        for at, (bands, totals) in enumerate(zip(self.bands, self._totals, strict=True)):
            self._sums[at].append(
                Sums(weights[at], self.bound * values[at], self.bound**2 * variance)
            )
            ones = np.ones((len(bands.sizes), 1)), np.ones((len(totals), 1))
            tails = (np.outer(bands.normal_scores, [-1, 1]) - TAILS_FROM).clip(0)
            terms = [
                (np.hstack([MARGIN * np.eye(len(tails)), TAIL_SIZE * tails]), ones[1]),
                (ones[0], MARGIN * np.eye(len(totals))),
                (np.hstack([LEVEL * ones[0], self._trends(bands)]), self.validator.shapes(totals)),
            ]
            base = np.outer(bands.shares, totals)
            self.tables.append(self._fitted(at, [*self._margins[at], *self._sums[at]], base, terms))

    def group_share(self, weights: Floats, values: Floats, variance: float) -> Estimate:
        """Return a group's share of everyone's rows, from its own (rankings, sums) values."""
        pairs = zip(self.tables, weights, strict=True)
        expected = np.array([np.tensordot(table.means, own) for table, own in pairs]) / self.bound
        information = np.square(expected).sum()
        return Estimate.normal((expected * values).sum() / information, variance / information)

    def group_qualities(
        self, weights: Floats, values: Floats, variance: float, predictor: Predictor
    ) -> list[Quality]:
        """Return the qualities of one group or hospital, from its own (rankings, sums) values."""
        share = self.group_share(weights, values, variance).value
        values, variance = self.bound * values, self.bound**2 * variance
        everyone = float(self.validator.rows(self.tables[0].counts).sum())
        if share * everyone < ENOUGH_TO_JUDGE or np.square(values).mean() < 2 * variance:
            return self.validator.unjudged(max(round(share * everyone), 0))
        tables = []
        for at, (table, bands) in enumerate(zip(self.tables, self.bands, strict=True)):
            level, features = (
                np.ones((len(bands.sizes), 1)),
                self.validator.shapes(self._totals[at]),
            )
            mix = [GROUP_SIZE * level, 2 * self._trends(bands), GROUP_BAND * np.eye(len(level))]
            terms = [
                (np.hstack(mix), np.ones((len(features), 1))),
                (np.hstack([GROUP_MIX * level, self._trends(bands) / 2]), features),
            ]
            own = Sums(weights[at], values[at], variance)
            tables.append(self._fitted(at, [own], share * table.means, terms))
        return self.validator.qualities(tables, predictor)

    def patients(self) -> Estimate:
        """Return how many have a score, with the interval of the noise alone."""
        table, each = self.tables[0], self._rows_each
        weights = self.validator.rows(np.eye(table.counts.shape[1])) + 0 * table.counts
        noise = replace(table, sampling=0 * table.sampling).variance(weights / each)
        return Estimate.normal(float((weights * table.counts).sum() / each), noise, (0, np.inf))

    def predictor(self) -> Predictor:
        """Return what is judged. A column of points has no predictions but its recalibrated ones."""
        if self._calibration:
            return Predictor(self._calibration)
        own, (bands,), (table,) = self.validator, self.bands, self.tables
        ends = bands.ends.astype(np.float32)
        if not np.ptp(ends):  # Every score is the same, and a line needs two knots.
            ends[-1] += max(abs(ends[-1]), 1e-3)
        scale = knots = np.unique(ends).astype(float)
        stated = not own.link or bands.risks
        if own.link and stated:
            scale = own.link(knots.clip(LEAST_RISK, 1 - LEAST_RISK))
        heads = len(own.task.outcome.heads)
        first = Predictor(Calibration.none(heads), own.column_model(table, knots, scale))
        calibration = own.recalibrated(self.tables, first)
        return replace(first, calibration=calibration, stated=stated)

    def cutoffs(self, risks: RiskTable) -> dict[float, float]:
        """Return round values of a column among its middle 99% of rows, each with its risk."""
        (bands,) = self.bands
        points, sizes = bands.points.ravel(), risks.cases + risks.controls
        levels = np.linspace(0.005, 0.995, 199) if bands.whole else np.arange(1, 10) / 10
        values = np.unique(np.quantile(points, levels, weights=sizes, method="inverted_cdf"))
        values = values[:: 1 + len(values) // MAX_CUTOFFS]
        if not bands.whole:
            values = values.round(2 - int(np.floor(np.log10(np.ptp(values) + 1e-12))))
        order = np.argsort(points)
        found = np.interp(values, points[order], risks.risk[order])
        return dict(zip(values.tolist(), found.tolist(), strict=True))

    def _trends(self, bands: Bands) -> Floats:
        """Return (bands, functions): the ways in which a count may change along the score.

        It changes mostly with a logit where there is one, and else with the normal score.
        """
        normal, link = bands.normal_scores, self.validator.link
        logits = bands.points if self._calibration else normal[:, None]
        if link and bands.risks:
            logits = link(bands.points.clip(LEAST_RISK, 1 - LEAST_RISK))
        centred = logits.mean(axis=1) - bands.shares @ logits.mean(axis=1)
        standard = (centred / np.sqrt(bands.shares @ centred**2 + 1e-12)).clip(-5, 5)
        bends = bands.cosines(BENDS + 1)[:, 1:] / np.arange(1, BENDS + 1)
        others = np.column_stack([normal, (normal**2 - 1) / 4, bends])
        return np.column_stack([SLOPE * standard, BEND * others])

    def _fitted(
        self, at: int, sums: list[Sums], base: Floats, terms: list[tuple[Floats, Floats]]
    ) -> ScoreTable:
        sampling = self._design_effect * self.validator.sampling
        return fitted_table(sums, self.bands[at].points, base, terms, sampling)
