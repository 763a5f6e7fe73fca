"""Private validation of a number, from its errors about a line through the predictions."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # which loads `ndimage` only for a study that uses it

from protocols.arrays import Floats
from protocols.outcomes.scoring import NumberScoring
from student.calibration import Calibration
from student.quality.quality import Quality
from student.tasks.number import LEAST_TO_JUDGE, NumberTask, Scored
from student.validation.bands import POINTS, believed
from student.validation.table import ScoreTable
from student.validation.validator import Predictor, Validator, evenly_drawn

CURVE_POINTS = 10
CENTRES, FEATURE_WEIGHTS = np.array([0, 0, 0.4, 0]), np.array([0.6, 1, 1, 0.3])  # of the shapes
FADING, FADED = 0.5, 10  # from one cell of a tail to the next, and after how many it is empty
MADE_UP_ROWS = 20_000
AIM_WEIGHTS = np.array([1, 0.5, 0.5])  # of R², the relative MAE and the coverage


class NumberValidator(Validator):
    task: NumberTask
    scoring: NumberScoring
    aims = 3

    def public(self, calibration: Calibration | None) -> Floats:
        """The line is the column itself, or the student's predictions over its middle scores."""
        self._line = np.array([0.0, 1.0])
        if calibration:
            knots, means = np.reshape(calibration.baseline[2:], (4, -1))[:2, 4:-4]
            self._line = np.polyfit(knots, means, 1)[::-1].astype(np.float32).astype(float)
        return self._line

    def totals(self, counts: Floats, noise: Floats) -> Floats:
        """A long tail may hide in the noise, so the cells beyond the last clear one only fade."""
        clear = believed(counts, noise)
        steps = scipy.ndimage.distance_transform_cdt(clear == 0)
        return np.where(clear > 0, clear, noise * FADING**steps * (steps < FADED))

    def shapes(self, totals: Floats) -> Floats:
        """The errors may move, widen and skew."""
        errors = self.scoring.knots - np.average(self.scoring.knots, weights=totals)
        scaled = np.arcsinh(errors / (np.average(np.abs(errors), weights=totals) + 1e-12)) / 2
        return np.column_stack(
            [np.ones_like(scaled), scaled, np.abs(scaled), scaled * np.abs(scaled)]
        )

    def features(self, totals: Floats) -> Floats:
        return np.asarray((self.shapes(totals) - CENTRES).clip(-1, 1) * FEATURE_WEIGHTS)

    def derivatives(self, at: int, table: ScoreTable, predictor: Callable[[], Predictor]) -> Floats:
        scored = self._scored(table, predictor())
        sizes = np.abs(scored.truth - scored.predicted)
        means = np.array([sizes / np.average(sizes, weights=scored.rows), scored.inside]).T
        means = (means - np.average(means, axis=0, weights=scored.rows)) / scored.rows.sum()
        found = np.column_stack([scored.unexplained()[1], means]) * AIM_WEIGHTS
        return np.asarray(found).reshape(*table.counts.shape, self.aims)

    def slopes(self, table: ScoreTable, values: Floats) -> Floats:
        truth, shares = self._truth(table), table.counts / table.counts.sum()
        centred = truth - (shares * truth).sum()
        return np.array([values @ (shares * centred).sum(axis=1) / self._deviation(table)])

    def qualities(self, tables: Sequence[ScoreTable], predictor: Predictor) -> list[Quality]:
        (table,), rows = tables, tables[0].counts.sum()
        noise = table.variance(np.ones_like(table.counts)) - rows
        if rows < LEAST_TO_JUDGE + 6 * np.sqrt(max(noise, 0)):
            return self.unjudged(round(rows))
        quality = self.task.quality(self._scored(table, predictor))
        if predictor.column:  # It has no range of its own.
            del quality.measures["Range coverage"]
        return [quality]

    def recalibrated(self, tables: Sequence[ScoreTable], predictor: Predictor) -> Calibration:
        """It is fitted to made-up rows that lie as the table's do."""
        (table,), calibration = tables, predictor.calibration
        band, cell = np.divmod(evenly_drawn(table.counts.ravel(), MADE_UP_ROWS), self.scoring.cells)
        point = band * POINTS + np.arange(MADE_UP_ROWS) % POINTS
        truth = (
            self.scoring.line(table.points.ravel()[point], self._line) + self.scoring.knots[cell]
        )
        if predictor.column:
            calibration = calibration.model_copy(update={"baseline": (0, self._deviation(table))})
        return self.task.recalibrate(truth[:, None], predictor.scores(table)[point], calibration)

    def _truth(self, table: ScoreTable) -> Floats:
        line = self.scoring.line(table.points, self._line).mean(axis=1, keepdims=True)
        return np.asarray(line + self.scoring.knots)

    def _deviation(self, table: ScoreTable) -> float:
        return float(np.sqrt(np.cov(self._truth(table).ravel(), aweights=table.counts.ravel())))

    def _scored(self, table: ScoreTable, predictor: Predictor) -> Scored:
        """A row that is shared between two knots is inside the range as far as it lies between."""
        outputs = self.task.outputs(list(predictor.scores(table).T), predictor.calibration)
        predicted, lower, upper = (own.reshape(table.points.shape) for own in outputs.values())
        line, widths = self.scoring.line(table.points, self._line), np.gradient(self.scoring.knots)
        ends = ((own - line)[..., None] - self.scoring.knots for own in (lower, upper))
        below, through = ((own / widths + 0.5).clip(0, 1).mean(axis=1) for own in ends)
        sizes, cells = table.counts.sum(axis=1), self.scoring.cells
        bins = ((sizes.cumsum() - sizes / 2) / sizes.sum() * CURVE_POINTS).astype(int)
        return Scored(
            rows=table.counts.ravel(),
            bins=np.unique(bins.clip(max=CURVE_POINTS - 1), return_inverse=True)[1].repeat(cells),
            truth=self._truth(table).ravel(),
            predicted=(line if predictor.stated else predicted).mean(axis=1).repeat(cells),
            inside=(through - below).ravel(),
            within=line.var(axis=1).repeat(cells),
            variance=table.variance,
        )
