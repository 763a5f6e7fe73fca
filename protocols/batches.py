"""Batches of row indices, and subsets of inputs that are loaded lazily."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from protocols.arrays import Floats, Ints, Rows

#: A table's features are made a column at a time, which in fewer rows costs more than the cells do.
LEAST_ROWS_AT_ONCE = 2**10


def batches(rows: int, size: int) -> Iterator[Ints]:
    """Split range(rows) into consecutive batches of at most `size`."""
    for first in range(0, rows, size):
        yield np.arange(first, min(first + size, rows))


def as_slice(rows: Ints) -> Ints | slice:
    """Return consecutive rows as a slice, which selects them without a copy. Others stay as given."""
    unbroken = len(rows) and rows[0] >= 0 and (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if unbroken else rows


@dataclass(frozen=True)
class Subset:
    """A lazy view of `inputs[rows]`."""

    inputs: Rows
    rows: Ints

    @classmethod
    def of(cls, inputs: Rows, rows: Ints) -> Rows:
        """Select `rows`: at once from an array, which can then move to a device whole, or lazily."""
        return inputs[rows] if isinstance(inputs, np.ndarray) else cls(inputs, rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.inputs.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Ints, /) -> Floats:
        return self.inputs[self.rows[rows]]
