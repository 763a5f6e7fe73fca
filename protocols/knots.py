"""Finding values among knots, for many piecewise-linear functions at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from protocols.arrays import Floats, Ints, unbuffered


class Knots:
    """Two or more rising knots for each of several columns.

    A segment lies between two neighbouring knots. It is numbered by its first, in the
    concatenation of all the columns' knots.
    """

    def __init__(self, knots: Sequence[ArrayLike]) -> None:
        own = [np.asarray(each, float) for each in knots]
        sizes = np.array([len(each) for each in own], int)
        self.flat: Floats = np.concatenate([np.zeros(0), *own])
        self._first = (sizes.cumsum() - sizes)[:, None]
        self.lowest = self.flat[self._first]
        self.highest = self.flat[self._first + sizes[:, None] - 1]
        inner = np.arange(1, sizes.max(initial=2) - 1)[:, None, None]
        padded = self.flat.take(self._first + inner, mode="clip")
        self._inner = np.where(inner < sizes[:, None] - 1, padded, np.inf)

    def locate(self, values: Floats) -> Ints:
        """Return the segment of each of float64 (columns, rows) `values`, and clip them in place.

        A NaN stays one, in its column's first segment.
        """
        with unbuffered():
            values.clip(self.lowest, self.highest, out=values)
            # Comparing with every knot has no branch to mispredict, so it beats a binary search.
            passed = np.zeros(values.shape, np.min_scalar_type(len(self._inner)))
            for knot in self._inner:
                passed += (values >= knot).view(np.uint8)
        segments = passed.astype(np.intp)
        segments += self._first
        return segments
