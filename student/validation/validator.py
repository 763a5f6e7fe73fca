"""The analyst's half of an outcome's private validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from protocols.arrays import Floats, Ints
from protocols.outcomes.scoring import scoring_of
from student.calibration import Calibration
from student.quality.quality import Quality
from student.tasks import Task
from student.tasks.tables import exact_table
from student.validation.bands import POINTS
from student.validation.table import ScoreTable

TYPICAL_ROWS = 4_000
RECALIBRATING_WEIGHT = 0.5  # of a ranking that serves nothing else


class Recalibrated(NamedTuple):
    """A column as a model: `levels` at its `knots`, which each head's weight turns into a score."""

    knots: Floats
    levels: Floats
    weights: Floats

    def scores(self, values: Floats) -> Floats:
        return np.outer(np.interp(values, self.knots, self.levels), self.weights)


@dataclass(frozen=True)
class Predictor:
    """How predictions follow from the value by which a row is ranked.

    Attributes:
        column: Set if the value is a column's, and not a student's.
        stated: The column is itself the prediction, such as a risk.
    """

    calibration: Calibration
    column: Recalibrated | None = None
    stated: bool = False

    def scores(self, table: ScoreTable) -> Floats:
        """Return (points, heads). Of a student's, only the head that ranks the table is known."""
        values = table.points.ravel()
        if self.column:
            return self.column.scores(values)
        return np.tile(values[:, None], len(self.calibration.centre))


class Validator:
    """It says which sums are worth releasing, and reads a `ScoreTable` for each ranking.

    Attributes:
        aims: How many headline measures each ranking has.
        link: From a risk to a score, if the predictions are risks.
        extremes: (rows, cells), the counts of rows that are as large as any.
        emphasis: (cells,), how precisely a survey needs each.
        sampling: See `ScoreTable`.
    """

    aims: int
    link: Callable[[Floats], Floats] | None = None

    def __init__(self, task: Task) -> None:
        self.task, self.scoring = task, scoring_of(task.kind)
        self.extremes: Floats = np.eye(self.scoring.cells)
        self.sampling = np.eye(self.scoring.cells)
        self.emphasis = np.ones(self.scoring.cells)

    def public(self, calibration: Calibration | None) -> Floats:
        """Return the numbers that the `scoring` needs, from a student's calibration or for a column."""
        if not (calibration and self.scoring.combines):
            return np.zeros(self.scoring.parameters)
        curves = calibration.centre, calibration.intercept, calibration.slope, calibration.bend
        hazards = np.reshape(calibration.baseline, (self.scoring.heads, -1)).T
        return np.vstack([curves, hazards]).ravel()

    def largest(self, powers: Floats, totals: Floats) -> float:
        """Return a usual row's largest power of its norm, from those of the (rankings, extremes)."""
        return float(powers.max(axis=1).sum())

    def totals(self, counts: Floats, noise: Floats) -> Floats:
        """Return a first guess at the (cells,) counts, from a survey. A cell that has 0 stays empty."""
        return np.maximum(counts, noise / 2)

    def shapes(self, totals: Floats) -> Floats:
        """Return (cells, shapes): how the logarithms of the cells may change along the score."""
        return np.eye(len(totals))

    def features(self, totals: Floats) -> Floats:
        """Return (cells, features): what must be released of the outcome along the score."""
        return self.emphasis[:, None] * self.shapes(totals)

    def importance(self, rankings: int) -> Floats:
        """Return (rankings,): how precisely each is needed."""
        return np.where(np.arange(rankings) < self.scoring.judged, 1, RECALIBRATING_WEIGHT)

    def derivatives(self, at: int, table: ScoreTable, predictor: Callable[[], Predictor]) -> Floats:
        """Return (bands, cells, aims): of the headline measures, each scaled by its importance.

        `predictor` is slow for a column, and measures of ranking do without it.
        """
        raise NotImplementedError

    def stated(self, table: ScoreTable, predictor: Predictor) -> Floats | None:
        """Return the risks at a table's points, if rows are ranked by those themselves."""
        if predictor.column:
            return table.points if predictor.stated else None
        return np.asarray(special.expit(table.points)) if self.scoring.combines else None

    def unjudged(self, rows: int) -> list[Quality]:
        return [Quality(head=head, rows=rows) for head in self.task.outcome.heads]

    def rows(self, counts: Floats) -> Floats:
        """Return (…,) rows from (…, cells) counts."""
        return np.asarray(counts.sum(axis=-1))

    def qualities(self, tables: Sequence[ScoreTable], predictor: Predictor) -> list[Quality]:
        raise NotImplementedError

    def column_model(self, table: ScoreTable, knots: Floats, scale: Floats) -> Recalibrated:
        """Return a first model of a column, whose values at the `knots` act as `scale` does."""
        sizes, values = self.rows(table.counts), np.interp(table.points, knots, scale).mean(axis=1)
        centre = np.average(values, weights=sizes)
        spread = np.sqrt(np.average((values - centre) ** 2, weights=sizes)) + 1e-12
        slopes = self.slopes(table, (values - centre) / spread)
        return Recalibrated(knots, ((scale - centre) / spread).clip(-8, 8), slopes)

    def slopes(self, table: ScoreTable, values: Floats) -> Floats:
        """Return (heads,): about how much each head's score rises with (bands,) standard values."""
        raise NotImplementedError

    def recalibrated(self, tables: Sequence[ScoreTable], predictor: Predictor) -> Calibration:
        """Return the calibration that fits the tables."""
        scores, counts = self._typical(tables, predictor)
        return self.task.calibrate(scores, [exact_table(counts, scores)], fitted=False)

    def head_counts(self, counts: Floats, head: int) -> Floats:
        """Return (bands, cells) in the outcome's own cells."""
        return counts

    def _typical(self, tables: Sequence[ScoreTable], predictor: Predictor) -> tuple[Floats, Floats]:
        """Return typical rows' (rows, heads) scores, and the (rows, heads, cells) that each stands for.

        The last tables are ranked by the heads' own scores, unless a column's one serves them all.
        """
        heads, scores, counts = len(self.task.outcome.heads), [], []
        for head, table in enumerate((list(tables) * heads)[-heads:]):
            point = evenly_drawn(self.rows(table.counts).repeat(POINTS), TYPICAL_ROWS)
            band = point // POINTS
            scores.append(predictor.scores(table)[point, head])
            counts.append(
                self.head_counts(table.counts, head)[band] / np.bincount(band)[band, None]
            )
        return np.column_stack(scores), np.stack(counts, axis=1)


def evenly_drawn(sizes: Floats, count: int) -> Ints:
    """Return so many places, each about as often as its share of the sizes says."""
    return np.searchsorted(sizes.cumsum() / sizes.sum(), (np.arange(count) + 0.5) / count)
