"""Files whose columns have types: Parquet and DuckDB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protocols.errors import InputError
from protocols.records.read.clock import SECONDS
from protocols.records.read.file_format import FileFormat

BATCH_ROWS = 1 << 17


def read_parquet(path: Path, _: FileFormat) -> Iterator[pa.Table]:
    from pyarrow import parquet

    file = parquet.ParquetFile(path, pre_buffer=False)
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
    categorical = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    spans = {each.name for each in file.schema if each.converted_type == "INTERVAL"}
    names = [name for name in file.schema_arrow.names if name != "__index_level_0__"]
    for batch in file.iter_batches(BATCH_ROWS, columns=names):
        for column in batch.columns:  # Bad text must stop every study, whichever columns it reads.
            column.validate(full="string" in str(column.type))
        # Parquet keeps a categorical of text as such, but one of numbers only in pandas's notes.
        readers = dict.fromkeys(categorical, pc.dictionary_encode) | dict.fromkeys(spans, _spans)
        columns = [readers.get(name, _without_decimals)(batch[at]) for at, name in enumerate(names)]
        yield pa.table(columns, names)


def table_names(path: Path) -> dict[str, tuple[str, str]]:
    """Return the schema and name of each table and view. Outside `main`, its key has both."""
    with _database(path) as database:
        listed = "SELECT table_schema, table_name FROM information_schema.tables ORDER BY ALL"
        found = database.execute(listed).fetchall()
    return {
        name if schema == "main" else f"{schema}.{name}": (schema, name) for schema, name in found
    }


def read_named(path: Path, name: str, _: FileFormat) -> Iterator[pa.Table]:
    """`name` is one of `table_names`. No other text ever reaches the database."""
    with _database(path) as database:
        [(catalog,)] = database.execute("SELECT current_database()").fetchall()
        parts = (part.replace('"', '""') for part in (catalog, *table_names(path)[name]))
        rows = database.sql("FROM " + ".".join(f'"{part}"' for part in parts))
        for batch in rows.to_arrow_reader(BATCH_ROWS):
            yield pa.table(list(map(_plain, batch.columns)), batch.schema.names)


def _plain(column: pa.Array) -> pa.Array:
    """Return a database's column in a type that does not depend on the machine or the database."""
    if pa.types.is_interval(column.type):
        return _spans(column, "i4, i4, i8", ticks=1e9)
    if pa.types.is_timestamp(column.type) and column.type.tz:
        return column.cast(pa.timestamp(column.type.unit, "UTC"))
    return _without_decimals(column)


def _spans(column: pa.Array, layout: str = "u4, u4, u4", *, ticks: float = 1e3) -> pa.Array:
    """Return intervals of months, days and `ticks` of a second as durations. Parquet's by default."""
    parts = np.frombuffer(column.buffers()[1], layout, column.offset + len(column))[column.offset :]
    seconds = parts["f0"] / 12 * SECONDS["years"] + parts["f1"] * 86_400.0 + parts["f2"] / ticks
    micros = np.round(1e6 * seconds.clip(-1e12, 1e12)).astype("m8[us]")
    return pa.array(micros, mask=np.asarray(column.is_null()))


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
