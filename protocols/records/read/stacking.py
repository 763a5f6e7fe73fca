"""Putting a table together from its pieces."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.records.read.numbers import NumberTypes, as_spelt_floats


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table under another. A column that is categorical in the first stays so."""
    whole = pd.concat(tables, ignore_index=True)
    lost = [n for n, kind in tables[0].dtypes.items() if kind == "category" != whole[n].dtype]
    return whole.astype(dict.fromkeys(lost, "category")) if lost else whole


class Stack:
    """Pieces with the same columns. Floats among the `numbers` go straight to their final place.

    Args:
        pieces: About how many will come. Room is reserved for them, and doubled if more do.
        room: The most bytes to reserve at first.
    """

    def __init__(self, numbers: NumberTypes, *, pieces: float, room: int) -> None:
        self.rows, self.bytes, self.names = 0, 0, list[str]()
        self._numbers, self._expected, self._room = numbers, pieces, room
        self._floats: dict[str, Floats] = {}
        self._pieces: dict[str, list[pd.Series]] = {}
        self._chunks: list[pd.DataFrame] = []

    def add(self, chunk: pd.DataFrame) -> None:
        columns, self.names = dict(chunk.items()), self.names or list(chunk.columns)
        self.bytes += sum(column.nbytes for column in columns.values())
        if self._numbers:
            for name, column in columns.items():
                self._add_column(str(name), column)
        else:
            self._chunks.append(chunk)
        self.rows += len(chunk)

    def table(self) -> pd.DataFrame:
        if not self._numbers:
            return stacked(self._chunks)
        return pd.DataFrame({name: self._column(name) for name in self.names}, copy=False)

    def _add_column(self, name: str, column: pd.Series) -> None:
        if name in self._numbers and column.dtype.kind == "f" and name not in self._pieces:
            end, held = self.rows + len(column), self._floats.get(name, np.zeros(0))
            if end > len(held):
                pieces = 2 if self.rows else max(1, min(self._expected, self._room / self.bytes))
                size = math.ceil(end * pieces)
                self._floats[name] = np.empty(size, self._numbers[name].to_pandas_dtype())
                self._floats[name][: self.rows] = held[: self.rows]
            self._floats[name][self.rows : end] = column.to_numpy()
            return
        if name in self._floats:  # This piece holds a word, which a message will want to quote.
            self._pieces[name] = [pd.Series(self._floats.pop(name)[: self.rows], name=name)]
        narrowest = (
            pd.to_numeric(column, downcast="integer") if column.dtype.kind == "i" else column
        )
        self._pieces.setdefault(name, []).append(narrowest)

    def _column(self, name: str) -> Floats | pd.Series:
        if name in self._floats:
            self._floats[name].resize(self.rows, refcheck=False)
            return self._floats.pop(name)
        pieces = self._pieces.pop(name)
        if name in self._numbers:
            pieces = [as_spelt_floats(each, self._numbers[name]) for each in pieces]
        return stacked([each.to_frame() for each in pieces])[name]
