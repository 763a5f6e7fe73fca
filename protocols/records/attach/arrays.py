"""Making each record's array from a table's columns of lists."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.records.settings import Reading

OPENING_ROWS = 20
SAME_SHAPE = 0.8  # of a column's opening cells. Lists of codes have many lengths.


def with_arrays(records: Records, reading: Reading) -> Records:
    """Return the records with their arrays, if the study has those or some column shows them."""
    table, names = records.table, list(reading.arrays)
    if not names:
        ignored = matching(table.columns, reading.ignore)
        names = [str(n) for n, own in table.items() if n not in ignored and _holds_lists(own)]
    if not reading.kind:
        names = [name for name in names if _has_one_shape(table[name])]
    if not names:
        return records
    from protocols.records.arrays.stored import Arrays

    arrays = Arrays.of_columns({name: records.column(name) for name in names})
    return replace(records.without(*names), arrays=arrays)


def _holds_lists(column: pd.Series) -> bool:
    """A file's types say so. In a DataFrame of objects, only a cell can."""
    if (kind := getattr(column.dtype, "pyarrow_dtype", None)) is None:
        opening = column.dropna().head(1) if column.dtype == object else ()
        return any(isinstance(cell, list | tuple | np.ndarray) for cell in opening)
    entries = kind
    while hasattr(entries, "value_type"):
        entries = entries.value_type
    numeric = pa.types.is_floating(entries) or pa.types.is_integer(entries)
    return numeric and entries != kind and not pa.types.is_dictionary(kind)


def _has_one_shape(column: pd.Series) -> bool:
    from protocols.records.arrays.stored import cell_arrays

    opening = column.iloc[np.flatnonzero(column.notna())[:OPENING_ROWS]]
    shapes = Counter(cell.shape for cell in cell_arrays(opening) if cell.size > 1)
    return max(shapes.values(), default=0) >= SAME_SHAPE * max(1, len(opening))
