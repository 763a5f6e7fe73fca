"""Which columns of a very large table a simulation can hold as floats instead of text."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from aggregator.planning.features import feature_columns
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.encode.column_types import ColumnSetting, infer_type
from protocols.records.read.files import read_chunks, stored_bytes
from protocols.records.read.headers import matching
from protocols.records.read.numbers import NumberTypes
from protocols.study.settings import Settings

LARGE_BYTES = 1 << 25
ROWS_EXAMINED = 2_000
LEAST_VALUES = 24
#: Seven digits are plenty for numbers up to so many interquartile ranges from zero.
FLOAT32_RANGES = 1_000


def measurements(paths: Iterable[Path], settings: Settings) -> NumberTypes:
    """Return the columns that the first rows show to be measurements, if the files are large.

    A column that a formula, a join or a grouping might read is never among them.
    """
    paths, files, cohort = list(paths), settings.files, settings.cohort
    if sum(map(stored_bytes, paths)) < LARGE_BYTES or paths[0].suffix == ".npz":
        return {}
    if files.join or files.events or files.code_lists or cohort.from_events:
        return {}
    opening = next(read_chunks(paths[0], files))
    opening = opening.iloc[:: 1 + len(opening) // ROWS_EXAMINED]
    names = feature_columns(list(opening.columns), settings, images=False)
    spelt = [*cohort.formula_columns, *settings.method.groups, cohort.first_stay or ""]
    kinds = {
        name: _float_type(name, opening[name], settings.data.setting(name))
        for name in names
        if name in opening.columns and not matching([name], spelt)
    }
    return {name: kind for name, kind in kinds.items() if kind}


def _float_type(name: str, column: pd.Series, setting: ColumnSetting) -> pa.DataType | None:
    values = cells.numbers(column)
    if len(np.unique(values := values[~np.isnan(values)])) >= LEAST_VALUES:
        with suppress(InputError):  # The pool will show the same fault, and say so.
            if infer_type(name, column, setting, Observer()) == "number":
                low, high = np.quantile(values, [0.25, 0.75])
                far = max(-low, high) > FLOAT32_RANGES * (high - low) > 0
                codes = cells.numbers(pd.Series(setting.missing, dtype="str"))
                with np.errstate(over="ignore"):  # Float32 has no 99.9, and no 99999999.
                    coded = not np.array_equal(codes.astype(np.float32), codes, equal_nan=True)
                return pa.float64() if far or coded else pa.float32()
    return None
