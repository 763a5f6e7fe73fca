"""Holding a large table's numbers as floats, which take less room and time than their spellings."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.arrays import Floats
from protocols.records import cells

NumberTypes = Mapping[str, pa.DataType]
"""The float type for each of some columns that nothing will read as anything but numbers."""


def as_floats(column: pa.ChunkedArray, kind: pa.DataType) -> Floats | None:
    """Return a column's numbers, with NaN for a gap, unless it holds a word."""
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        own = pd.Series(pd.arrays.ArrowExtensionArray(column), copy=False)
        if cells.unread(own, values := cells.compact_numbers(own)):
            return None
        column = pa.chunked_array([values])
    floats: Floats = (column if column.type == kind else column.cast(kind, safe=False)).to_numpy()
    return floats


def as_spelt_floats(column: pd.Series, kind: pa.DataType) -> pd.Series:
    """Return a column as text. Its numbers are just what `as_floats` gives where no word occurs."""
    values = cells.numbers(column).astype(kind.to_pandas_dtype()).astype(float)
    return column.astype("str").where(np.isnan(values), values.astype(str))
