"""The arithmetic from parsed cells to features, on all of a table's columns at once.

Features are scaled so that each deserves the same prior weight: a column's level has variance 1,
and its bend, which is less likely to matter, has less.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
        self.size, self._first = int(ends[-1]), ends[:-1].tolist()
        self._numbers = {at: each for at, each in enumerate(columns) if each.type == "number"}
        self._levels: dict[tuple[int, ...], _Levels] = {}
        self._flagged = [at for at, column in enumerate(columns) if column.flags]
        self._flags = np.array([columns[at].flags for at in self._flagged], int)[:, None]
        self._first_flags = ends[1:][self._flagged, None] - self._flags

    def __call__(self, cells: Parsed, rows: Ints) -> Floats:
        """Return float32 (rows, features), in column-major order."""
        features = np.zeros((self.size + 1, len(rows)), np.float32)  # The last takes "no flag".
        chosen, unpacked = as_slice(rows), []
        for at, column in self._numbers.items():
            if isinstance(stored := cells.columns[at][0], Lookup):
                name = column.knots, column.levels, column.bend, column.gap
                own = features[self._first[at] :][: 1 + column.bend + column.gap]
                stored.map_into(own, partial(_number_features, column), name, chosen)
            else:
                unpacked.append(at)
        if unpacked:
            self._levels_of(tuple(unpacked)).fill(features, cells.numbers(unpacked, rows))
        if self._flagged:
            flags = cells.flags(self._flagged, rows)
            raised = (flags >= 0) & (flags < self._flags)
            places = np.where(raised, self._first_flags + flags, self.size)
            features.ravel()[places * len(rows) + np.arange(len(rows))] = CATEGORY_SCALE
        return features[:-1].T

    def _levels_of(self, places: tuple[int, ...]) -> "_Levels":
        if places not in self._levels:
            columns, first = zip(
                *((self._numbers[at], self._first[at]) for at in places), strict=True
            )
            self._levels[places] = _Levels(columns, first)
        return self._levels[places]


class _Levels:
    """The level, bend and gap of some number columns, whose features begin at the `first` places."""

    def __init__(self, columns: Sequence["Number"], first: Sequence[int]) -> None:
        self._knots = Knots([each.knots for each in columns])
        levels = np.array([level for each in columns for level in each.levels])
        with np.errstate(all="ignore"):  # From one column's last knot to the next's is no segment.
            self._slopes = np.diff(levels) / np.diff(self._knots.flat)
            self._intercepts = levels[:-1] - self._slopes * self._knots.flat[:-1]
        bends = np.array([each.bend for each in columns], bool)
        self._first, self._bent = np.array(first), np.flatnonzero(bends)
        self._gapped = np.flatnonzero([each.gap for each in columns])
        self._gaps = (self._first + 1 + bends)[self._gapped]

    @np.errstate(invalid="ignore")  # R's NA is a signalling NaN.
    def fill(self, features: Floats, values: Floats) -> None:
        """Write (features, rows) from float64 (columns, rows) `values`, which are overwritten."""
        absent, segments = np.isnan(values), self._knots.locate(values)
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


def _number_features(column: "Number", values: Floats) -> Floats:
    """Return float32 (features, values), without the flags of any buckets."""
    features = np.empty((1 + column.bend + column.gap, len(values)), np.float32)
    _Levels([column], [0]).fill(features, np.array([values], float))
    return features
