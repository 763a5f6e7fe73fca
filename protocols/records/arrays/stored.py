"""Arrays as they are stored: in memory, in a .npz, or in a table's columns of lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.records.images.pictures import Pictures, Pixels

#: What stands for a cell that is blank, and for one that is no array of numbers.
BLANK, MISFIT = np.full((), np.nan, np.float32), np.zeros(0, np.float32)


@dataclass(frozen=True)
class Arrays(Pictures):
    """One array a record. Those in a store have one shape. `names` are the columns they came from."""

    names: tuple[str, ...] = ()

    @classmethod
    def checked(cls, values: Pixels, source: str) -> Self:
        """Return the records along the first axis of `values`."""
        if values.ndim < 2 or values.dtype.kind not in "buif" or not values.size:
            raise InputError(
                f"{source}: the arrays must be numbers of one shape, with the records along the "
                f"first axis, not {values.dtype} of shape {values.shape}."
            )
        return cls.of(values)

    @classmethod
    def of_columns(cls, columns: dict[str, pd.Series]) -> Self:
        """Return each row's lists as one array, with a first axis for the columns if there are several.

        No cell can make it fail, or change what another row holds.
        """
        rows = [_stacked(cells) for cells in zip(*map(cell_arrays, columns.values()), strict=True)]
        store, shapes = pd.factorize(pd.Series([row.shape for row in rows], dtype=object))
        place = pd.Series(store).groupby(store).cumcount().to_numpy()
        stores = tuple(
            np.stack([rows[at] for at in np.flatnonzero(store == number)])
            for number in range(len(shapes))
        )
        return cls(stores, store, place, tuple({} for _ in stores), tuple(columns))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return replace(super().joined(parts), names=parts[0].names)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of the arrays in each store. That of blank cells is ()."""
        return [np.shape(store)[1:] for store in self.stores]  # type: ignore[arg-type]


def cell_arrays(column: pd.Series) -> Iterator[Floats]:
    """Yield each cell's numbers, or `BLANK`, or `MISFIT`."""
    cells, shape = column.array, None
    if isinstance(column.dtype, pd.ArrowDtype):
        stored = pa.chunked_array(pa.array(cells)).combine_chunks()
        if isinstance(stored.type, pa.FixedShapeTensorType):
            stored, shape = stored.storage, stored.type.shape
        cells = stored.to_numpy(zero_copy_only=False)
    for cell, blank in zip(cells, column.isna(), strict=True):
        try:
            values = BLANK if blank else _numbers(cell)
        except (ValueError, TypeError, OverflowError):
            values = MISFIT
        if not (blank or values.ndim):
            values = MISFIT
        yield values.reshape(shape) if shape and values.ndim else values


@np.errstate(over="ignore")
def _numbers(cell: Any) -> Floats:
    """Arrow gives a list of lists as an array of objects."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        cell = [_numbers(each) for each in cell]
    if isinstance(cell, str | bytes):
        raise TypeError("Text is no number.")
    return np.asarray(cell, np.float32)


def _stacked(cells: Sequence[Floats]) -> Floats:
    """A blank cell among others is a channel of gaps. Cells of unlike shapes go end to end."""
    shapes = {cell.shape for cell in cells if cell.ndim}
    if len(cells) == 1 or not shapes:
        return cells[0]
    if len(shapes) > 1:
        return np.concatenate([cell.ravel() for cell in cells])
    return np.stack(np.broadcast_arrays(*cells))
