"""The additive model whose effects are reported: each column's terms, and what moves do to them.

A number may act through its own value, through its level in the encoding, or by a curve near those.
The prior is wide on the overall slope, and as unsure of the shape as the slope is steep.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from protocols.arrays import Floats
from protocols.records.encode.table import Category, Number
from student.effects.moves import Move as Move

WIDE = 3.0  # a prior deviation that says next to nothing
BEND = 0.5
SHAPES = (1.0, 0.3)  # prior deviations of value less level, and of an S-curve, over the slope
LEAST_SLOPE = 0.05
QUARTILE = 0.675


@dataclass(frozen=True)
class Terms:
    """The model on a population.

    Attributes:
        design: (rows, terms): a constant, and then each column's centred terms.
        contrasts: (moves, terms), what each move changes.
        root: The upper Cholesky factor of the design's Gram matrix, with a little ridge.
        first: The coefficients that come closest to the student.
        deviations: The prior deviation of each coefficient, about 0.
    """

    design: Floats
    contrasts: Floats
    root: Floats
    first: Floats
    deviations: Floats

    @classmethod
    def of(
        cls,
        columns: Sequence[Number | Category],
        values: Floats,
        asked: Sequence[Sequence[Move]],
        student: Floats,
    ) -> Self:
        """Return it from (rows, columns) `values`, each column's moves, and the student's logits."""
        blocks, contrasts, rows = [np.ones((len(values), 1))], [np.zeros((0, 1))], len(values)
        for column, own, wanted in zip(columns, values.T, asked, strict=True):
            ends = np.ravel([move.values for move in wanted])
            terms = (
                _flags(column, own, ends)
                if isinstance(column, Category)
                else _curves(own, ends, column)
            )
            blocks.append(terms[:rows] - terms[:rows].mean(axis=0))
            contrasts.append(terms[rows + 1 :: 2] - terms[rows::2])
        design, starts = np.hstack(blocks), np.cumsum([each.shape[1] for each in blocks])
        gram = design.T @ design + 0.003 * rows * np.diag(np.arange(starts[-1]) > 0)
        root, deviations = linalg.cholesky(gram), np.full(starts[-1], WIDE)
        first = linalg.cho_solve((root, False), student @ design)
        for column, at in zip(columns, starts, strict=False):
            if isinstance(column, Number):
                slope = abs(first[at]) + LEAST_SLOPE
                deviations[at + 1 : at + 4] = *(slope * each for each in SHAPES), BEND
        return cls(design, linalg.block_diag(*contrasts), root, first, deviations)

    def additive(self, values: Floats) -> Floats:
        """Return the model's closest fit to (rows,) `values`."""
        return np.asarray(self.design @ linalg.cho_solve((self.root, False), values @ self.design))


def _flags(column: Category, values: Floats, ends: Floats) -> Floats:
    """Return a flag for each category but the commonest. Unlisted ones without a move share one."""
    own = np.union1d(np.arange(len(column.categories)), np.r_[ends, column.flags])
    places = np.r_[values, ends]
    places = np.searchsorted(own, np.where(np.isin(places, own), places, column.flags))
    others = np.delete(np.arange(len(own)), np.bincount(places).argmax())
    return np.asarray(places[:, None] == others, float)


def _curves(values: Floats, ends: Floats, column: Number) -> Floats:
    """Return the slope's term, those of the two shapes and the bend, and any flag for a gap."""
    rows, both = len(values), np.r_[values, ends]
    absent = np.isnan(both)
    known = np.flatnonzero(~absent[:rows])

    def standard(term: Floats) -> Floats:
        spread = term[known].std() if len(known) else 0
        return np.where(absent, 0, (term - term[known].mean()) / spread) if spread else 0 * absent

    limits = np.quantile(values[known], [0.001, 0.999]) if len(known) else ends
    value = standard(both.clip(min([*limits, *ends], default=0), max([*limits, *ends], default=0)))
    level = standard(np.asarray(np.interp(both, column.knots, column.levels)))
    curve = standard(level.clip(-QUARTILE, QUARTILE)) - level
    bend = np.where(absent, 0, np.abs(level) - 0.8)
    return np.column_stack(
        [(value + level) / 2, (value - level) / 2, curve, bend, *[absent] * column.gap]
    )
