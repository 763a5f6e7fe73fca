"""Putting a table together from its pieces. No cell is changed by the cells that it joins."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.arrays import Ints
from protocols.records import cells

#: A column with more distinct cells is not packed.
MAX_PACKED = 1 << 17
#: New rows are hashed along with all the distinct cells so far, so they wait until they outnumber those.
ROWS_FOR_A_KNOWN_CELL = 8
SAMPLED_CELLS = 1 << 12


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return one table under another. A column that is categorical in the first stays so."""
    columns = {name: _joined([table[name] for table in tables]) for name in tables[0].columns}
    return pd.DataFrame(columns, index=range(sum(map(len, tables))), copy=False)


def _joined(pieces: Sequence[pd.Series]) -> pd.Series:
    pieces = [cells.unpacked(each) for each in pieces]
    if len(pieces) == 1:
        return pieces[0].reset_index(drop=True)
    categorical = isinstance(pieces[0].dtype, pd.CategoricalDtype)
    if any(each.dtype != pieces[0].dtype for each in pieces) and not all(
        pd.api.types.is_numeric_dtype(each.dtype) for each in pieces
    ):
        pieces = [each.astype(object) for each in pieces]
    whole = pd.concat(pieces, ignore_index=True)
    return whole.astype("category") if categorical else whole


class GrowingColumn:
    """A column that comes in pieces. While few of its cells are distinct, it is held `Packed`."""

    def __init__(self, *, pack: bool) -> None:
        self._unpacked, self._packing = 0, pack  # the bytes of `_pieces`, which follow `_places`
        self._distinct: list[pa.Array] = []
        self._places: list[Ints] = []
        self._pieces: list[pd.Series] = []

    @property
    def bytes(self) -> int:
        return int(sum(each.nbytes for each in (*self._distinct, *self._places)) + self._unpacked)

    def add(self, piece: pd.Series) -> None:
        if self._packing and not self._fits(piece):
            self._unpack()
        self._pieces.append(piece)
        self._unpacked += piece.nbytes
        known = sum(map(len, self._distinct))
        if self._packing and sum(map(len, self._pieces)) >= ROWS_FOR_A_KNOWN_CELL * known:
            self._pack()

    def whole(self) -> pd.Series:
        if self._packing:
            self._pack()
            if 2 * len(self._distinct[0]) > sum(map(len, self._places)):
                self._unpack()
        return self._packed() if self._packing else _joined(self._pieces)

    def _pack(self) -> None:
        """Number the waiting cells in the order of first sight, so known ones keep their places."""
        if not self._pieces:
            return
        waiting = [
            own for each in self._pieces for own in pa.chunked_array(pa.array(each.array)).chunks
        ]
        known, both = sum(map(len, self._distinct)), pa.chunked_array([*self._distinct, *waiting])
        encoded = both.dictionary_encode(null_encoding="encode").chunks
        self._distinct, self._pieces, self._unpacked = [encoded[-1].dictionary], [], 0
        places = np.concatenate([chunk.indices.to_numpy() for chunk in encoded])[known:]
        self._places.append(places.astype(np.min_scalar_type(len(self._distinct[0]))))

    def _fits(self, piece: pd.Series) -> bool:
        kind = getattr(piece.dtype, "pyarrow_dtype", None)
        if self._distinct:
            return bool(kind == self._distinct[0].type and len(self._distinct[0]) <= MAX_PACKED)
        if kind not in (pa.string(), pa.large_string(), pa.int64(), pa.float64()):
            return False
        # Among n draws from d values, about n² / 2d are repeats.
        sample = pa.array(piece.array[:SAMPLED_CELLS]).drop_null()
        return 2 * MAX_PACKED * (len(sample) - len(sample.unique())) >= len(sample) ** 2

    def _unpack(self) -> None:
        pieces = [self._distinct[0].take(places) for places in self._places]
        self._pieces[:0] = [pd.Series(pd.arrays.ArrowExtensionArray(each)) for each in pieces]
        self._packing, self._distinct, self._places = False, [], []
        self._unpacked += sum(each.nbytes for each in pieces)

    def _packed(self) -> pd.Series:
        distinct = pd.Series(pd.arrays.ArrowExtensionArray(self._distinct[0]))
        if distinct.dtype.kind == "f":  # To pandas, NaN is no category, and 0 and -0 are one.
            distinct = distinct.where((distinct == distinct).fillna(False)) + 0.0
            places, categories = pd.factorize(distinct)
        else:
            given = distinct.notna().to_numpy()
            places, categories = given.cumsum() * given - 1, pd.Index(distinct.array[given])
        places = places.astype(np.min_scalar_type(-len(places) - 1))
        codes, dtype = places.take(np.concatenate(self._places)), cells.Packed(categories)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), copy=False)
