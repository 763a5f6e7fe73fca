"""Files whose columns have types: Parquet, DuckDB, SAS, Stata and SPSS."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from protocols.errors import InputError
from protocols.limits import MAX_ROWS, check_limit
from protocols.records import cells
from protocols.records.read.file_format import FileFormat

BATCH_ROWS = 1 << 17
STATISTICAL_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


def read_parquet(path: Path, _: FileFormat) -> Iterator[pa.Table]:
    from pyarrow import parquet

    file = parquet.ParquetFile(path, pre_buffer=False)
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
    categorical = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    names = [name for name in file.schema_arrow.names if name != "__index_level_0__"]
    for batch in file.iter_batches(BATCH_ROWS, columns=names):
        # Parquet keeps a categorical of text as such, but one of numbers only in pandas's notes.
        columns = [
            pc.dictionary_encode(own) if name in categorical else _without_decimals(own)
            for name, own in zip(names, batch.columns, strict=True)
        ]
        yield pa.table(columns, names)


def database_tables(path: Path) -> list[str]:
    with _database(path) as database:
        return [name for (name,) in database.execute("SHOW TABLES").fetchall()]


def read_database_table(path: Path, name: str) -> Iterator[pa.Table]:
    """`name` is one of `database_tables`. No other text ever reaches the database."""
    quoted = name.replace('"', '""')
    with _database(path) as database:
        for batch in database.sql(f'FROM "{quoted}"').to_arrow_reader(BATCH_ROWS):
            yield pa.table(list(map(_without_decimals, batch.columns)), batch.schema.names)


def read_statistical(path: Path, saved_as: FileFormat) -> Iterator[pa.Table]:
    """Values that the file declares missing are blank, and labelled ones become their labels."""
    import pyreadstat

    read = getattr(pyreadstat, STATISTICAL_READERS[path.suffix.lower()])
    options = {} if saved_as.encoding == "utf-8" else {"encoding": saved_as.encoding}
    path.stat()  # The library's own error for an absent file is not the usual one.
    try:
        rows = read(str(path), metadataonly=True, **options)[1].number_rows
        check_limit(rows or 0, MAX_ROWS, f"rows in {path}")
        table, described = read(str(path), **options)
        sets = described.value_labels
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
            if path.suffix.lower() == ".sas7bdat" and catalog.exists():
                sets |= pyreadstat.read_sas7bcat(str(catalog), **options)[1].value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from None
    for name, set_name in described.variable_to_label.items():
        if saved_as.value_labels and (labels := sets.get(set_name)):
            table[name] = _labelled(table[name], labels)
    yield pa.Table.from_pandas(table, preserve_index=False)


def _labelled(column: pd.Series, labels: dict[object, str]) -> pd.Series:
    codes = cells.distinct(pd.Series(list(labels), dtype=object))
    named = {
        codes.spellings[at]: text for at, text in zip(codes.places, labels.values(), strict=True)
    }
    return cells.respelt(column, lambda spelling: named.get(spelling, spelling))


def _without_decimals(column: pa.Array) -> pa.Array:
    """Fixed-point numbers as their shortest exact text, since a float could round an id."""
    if not pa.types.is_decimal(column.type):
        return column
    text = pc.replace_substring_regex(pc.cast(column, pa.string()), r"^0E.*", "0")
    return pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")


@contextmanager
def _database(path: Path) -> Iterator[Any]:
    import duckdb

    try:
        config: dict[str, Any] = {"enable_external_access": False}
        with duckdb.connect(str(path), read_only=True, config=config) as database:
            yield database
    except duckdb.Error as error:
        raise InputError(f"{path} cannot be read as a DuckDB database: {error}") from None
