"""The arithmetic from parsed cells to features, on all of a table's columns at once.

Features are scaled so that each deserves the same prior weight: a column's level has variance 1,
and its bend, which is less likely to matter, has less.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from protocols.arrays import Floats, Ints
from protocols.batches import as_slice
from protocols.knots import Knots
from protocols.records.cells import Lookup

if TYPE_CHECKING:
    from protocols.records.encode.table import Category, Number

Stored = Floats | Ints | Lookup

BEND_SCALE = 0.65
BEND_CENTRE = 0.8
GAP_SCALE = 0.7
CATEGORY_SCALE = 1.5


@dataclass(frozen=True)
class Parsed:
    """All that features are made from, whatever the knots: see each kind of column's `parsed`."""

    length: int
    columns: Sequence[Sequence[Stored]]

    def values(self, place: int, rows: Ints) -> Floats:
        """Return some rows' numbers in the column at `place`, or the places of their categories."""
        return np.asarray(self.columns[place][0][rows], float)

    def numbers(self, places: Sequence[int], rows: Ints) -> Floats:
        """Return float64 (columns, rows): the `values` of several columns."""
        return self._block(places, rows, 0, float)

    def flags(self, places: Sequence[int], rows: Ints) -> Ints:
        """Return (columns, rows): which of its column's flags each row raises, if any."""
        return self._block(places, rows, -1, int)

    def _block(self, places: Sequence[int], rows: Ints, part: int, kind: type) -> np.ndarray:
        chosen = as_slice(rows)
        block: np.ndarray = np.empty((len(places), len(rows)), kind)
        for at, place in enumerate(places):  # One at a time, so that each reuses the last's memory.
            block[at] = self.columns[place][part][chosen]
        return block


class FeatureMap:
    """Some columns' encoding, as arrays. A row's features depend on that row alone."""

    def __init__(self, columns: Sequence["Number | Category"]) -> None:
        ends = np.cumsum([0, *(len(column.kinds) for column in columns)])
        self.size = int(ends[-1])
        numbers = {at: column for at, column in enumerate(columns) if column.type == "number"}
        self.numbers, self.knots = list(numbers), Knots([each.knots for each in numbers.values()])
        levels = np.array([level for each in numbers.values() for level in each.levels])
        with np.errstate(all="ignore"):  # From one column's last knot to the next's is no segment.
            self._slopes = np.diff(levels) / np.diff(self.knots.flat)
            self._intercepts = levels[:-1] - self._slopes * self.knots.flat[:-1]
        bends = np.array([each.bend for each in numbers.values()], bool)
        self._first, self._bent = ends[self.numbers], np.flatnonzero(bends)
        self._gapped = np.flatnonzero([each.gap for each in numbers.values()])
        self._gaps = (self._first + 1 + bends)[self._gapped]
        self._flagged = [at for at, column in enumerate(columns) if column.flags]
        self._flags = np.array([columns[at].flags for at in self._flagged], int)[:, None]
        self._first_flags = ends[1:][self._flagged, None] - self._flags

    def __call__(self, cells: Parsed, rows: Ints) -> Floats:
        """Return float32 (rows, features), in column-major order."""
        features = np.zeros((self.size + 1, len(rows)), np.float32)  # The last takes "no flag".
        if self.numbers:
            self._fill_numbers(features, cells.numbers(self.numbers, rows))
        if self._flagged:
            flags = cells.flags(self._flagged, rows)
            raised = (flags >= 0) & (flags < self._flags)
            places = np.where(raised, self._first_flags + flags, self.size)
            features.ravel()[places * len(rows) + np.arange(len(rows))] = CATEGORY_SCALE
        return features[:-1].T

    def _fill_numbers(self, features: Floats, values: Floats) -> None:
        absent, segments = np.isnan(values), self.knots.locate(values)
        values *= self._slopes.take(segments, mode="wrap")
        values += self._intercepts.take(segments, mode="wrap")
        # Clearing every bit of a NaN makes it 0, without a branch for each cell.
        kept = absent.astype(np.int32) - 1
        features.view(np.int32)[self._first] = values.astype(np.float32).view(np.int32) & kept
        bends = np.abs(values, out=values)
        bends -= BEND_CENTRE
        bends *= BEND_SCALE
        kept &= bends.astype(np.float32).view(np.int32)
        features.view(np.int32)[self._first[self._bent] + 1] = kept[self._bent]
        features[self._gaps] = np.float32(GAP_SCALE) * absent[self._gapped]
