"""Batches of row indices, and inputs that are made as their rows are asked for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from protocols.arrays import Floats, Ints, Rows

#: A table's features are made a column at a time, which in fewer rows costs more than the cells do.
LEAST_ROWS_AT_ONCE = 2**10
MAX_HELD_BYTES, VALUES_AT_ONCE = 2**30, 2**22


def batches(rows: int, size: int) -> Iterator[Ints]:
    """Split range(rows) into consecutive batches of at most `size`."""
    for first in range(0, rows, size):
        yield np.arange(first, min(first + size, rows))


def as_slice(rows: Ints) -> Ints | slice:
    """Return consecutive rows as a slice, which selects them without a copy. Others stay as given."""
    unbroken = len(rows) and rows[0] >= 0 and (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if unbroken else rows


@dataclass(frozen=True)
class LazyRows:
    """`Rows` that `convert` makes, when they are asked for, from the same rows of each source."""

    convert: Callable[..., Floats]
    sources: tuple[Any, ...]
    row_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    def __len__(self) -> int:
        return len(self.sources[0])

    def __getitem__(self, rows: Ints, /) -> Floats:
        return self.convert(*(each[rows] for each in self.sources))

    def held(self, room_for: int = 0) -> Rows:
        """Return them as one float32 array, unless they, or `room_for` such rows, are too large."""
        if 4 * max(len(self), room_for) * math.prod(self.row_shape) > MAX_HELD_BYTES:
            return self
        whole = np.empty(self.shape, np.float32)
        for rows in batches(
            len(self), math.ceil(VALUES_AT_ONCE / max(1, math.prod(self.row_shape)))
        ):
            whole[rows] = self[rows]
        return whole


class Subset(LazyRows):
    """A lazy view of `inputs[rows]`."""

    def __init__(self, inputs: Rows, rows: Ints) -> None:
        super().__init__(inputs.__getitem__, (rows,), inputs.shape[1:])

    @classmethod
    def of(cls, inputs: Rows, rows: Ints) -> Rows:
        """Select `rows`: at once from an array, which can then move to a device whole, or lazily."""
        return inputs[rows] if isinstance(inputs, np.ndarray) else cls(inputs, rows)
