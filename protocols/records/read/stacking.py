"""Putting a table together from its pieces. No cell is changed by the cells that it joins."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.arrays import Ints
from protocols.records import cells

#: A column with more distinct cells is not packed. Each piece is hashed along with them all.
MAX_PACKED = 1 << 17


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
        self._packing = pack
        self._distinct: list[pa.Array] = []
        self._places: list[Ints] = []
        self._pieces: list[pd.Series] = []

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (*self._distinct, *self._places, *self._pieces))

    def add(self, piece: pd.Series) -> None:
        if self._packing and not self._fits(piece):
            self._packing, self._pieces = False, [self._packed()] if self._places else []
            self._distinct, self._places = [], []
        if not self._packing:
            self._pieces.append(piece)
            return
        # Cells are numbered in the order of their first sight, so the known ones keep their places.
        known = sum(map(len, self._distinct))
        both = pa.chunked_array([*self._distinct, *pa.chunked_array(pa.array(piece.array)).chunks])
        encoded = both.dictionary_encode(null_encoding="encode").chunks
        self._distinct = [encoded[-1].dictionary]
        places = np.concatenate([chunk.indices.to_numpy() for chunk in encoded])[known:]
        self._places.append(places.astype(np.min_scalar_type(len(self._distinct[0]))))

    def whole(self) -> pd.Series:
        if not self._packing:
            return _joined(self._pieces)
        packed = self._packed()
        return packed if 2 * len(self._distinct[0]) <= len(packed) else cells.unpacked(packed)

    def _fits(self, piece: pd.Series) -> bool:
        kind = getattr(piece.dtype, "pyarrow_dtype", None)
        if self._distinct:
            return bool(kind == self._distinct[0].type and len(self._distinct[0]) <= MAX_PACKED)
        return kind in (pa.string(), pa.large_string(), pa.int64(), pa.float64())

    def _packed(self) -> pd.Series:
        distinct = pd.Series(pd.arrays.ArrowExtensionArray(self._distinct[0]))
        if distinct.dtype.kind == "f":  # To pandas, NaN is no category, and 0 and -0 are one.
            distinct = distinct.where((distinct == distinct).fillna(False)) + 0.0
        places, categories = pd.factorize(distinct)
        codes = places.astype(np.min_scalar_type(-len(places) - 1))[np.concatenate(self._places)]
        dtype = cells.Packed(categories)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), copy=False)
