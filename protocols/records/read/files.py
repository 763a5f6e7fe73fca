"""Reading a table from a file, a sheet, a database or a folder.

A workbook and a database are addressed like folders: `book.xlsx/Sheet2`, `cdm.duckdb/person`.
"""

import csv
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa

from protocols.errors import InputError
from protocols.limits import MAX_ROWS, memory_bytes
from protocols.records.read import grids, typed
from protocols.records.read.blocks import BLOCK_BYTES
from protocols.records.read.file_format import FileFormat, table_name
from protocols.records.read.headers import distinct_names, folded, is_key, second_header
from protocols.records.read.numbers import NumberTypes, as_floats
from protocols.records.read.stacking import Stack
from protocols.threads import prefetched

WORKBOOKS, DATABASES = (".xlsx", ".xlsm"), (".duckdb", ".ddb", ".db")
READERS: dict[str, Callable[[Path, FileFormat, NumberTypes], Iterator[pa.Table]]] = {
    **dict.fromkeys((".parquet", ".pq"), typed.read_parquet),
    **dict.fromkeys(typed.STATISTICAL_READERS, typed.read_statistical),
    **dict.fromkeys((".csv", ".tsv", ".psv"), grids.read_delimited),
}
UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".zip", ".json", ".rds", ".rdata", ".sqlite")
MERGED_ROWS = 1 << 17


class NoRowsError(InputError):
    """A table is empty."""


def read_table(
    path: Path,
    saved_as: FileFormat | None = None,
    *,
    id_column: str | None = None,
    numbers: NumberTypes | None = None,
) -> pd.DataFrame:
    """The whole table. One that is too large is refused as soon as that shows."""
    room = memory_bytes() // 4
    stack = Stack(
        numbers or {}, pieces=stored_bytes(path) / BLOCK_BYTES if numbers else 1, room=room
    )
    for chunk in read_chunks(path, saved_as, id_column=id_column, numbers=numbers):
        if stack.rows and set(chunk.columns) != set(stack.names):
            raise InputError(
                f"The files in {path} have different columns, so they are not one table. Name one "
                "of them, and the others with --join, --code-list or --events."
            )
        stack.add(chunk)
        if (rows := stack.rows) > MAX_ROWS or stack.bytes > room:
            most = (
                f"{MAX_ROWS:,}" if rows > MAX_ROWS else f"{rows:,}, at this width on this machine"
            )
            raise InputError(
                f"{path} has too many rows; the limit is {most}. Export only the cohort's rows and "
                "the columns that you need. Measurements over time belong in --events."
            )
    return stack.table()


def read_chunks(
    path: Path,
    saved_as: FileFormat | None = None,
    *,
    id_column: str | None = None,
    numbers: NumberTypes | None = None,
) -> Iterator[pd.DataFrame]:
    """The table in pieces of bounded size, in order.

    A folder's files are read one after another. In one that has no column of ids, `id_column` is
    added, with the file's name in every row. The `numbers` come as floats, in each piece in which
    they hold no word.
    """
    paths, id_column = (tables_in(path), id_column) if path.is_dir() else ([path], None)
    return read_files(paths, saved_as, id_column=id_column, numbers=numbers, source=path)


def read_files(
    paths: Sequence[Path],
    saved_as: FileFormat | None,
    *,
    id_column: str | None = None,
    numbers: NumberTypes | None = None,
    source: Path,
) -> Iterator[pd.DataFrame]:
    """As `read_chunks`. Small files with the same columns share a piece."""
    waiting: list[pa.Table] = []
    rows, any_rows = 0, False
    for path in paths:
        pieces = _pieces(path, saved_as or FileFormat(), id_column, numbers or {})
        for table in prefetched(pieces) if numbers else pieces:
            if waiting and not table.schema.equals(waiting[0].schema):
                yield _frame(waiting, numbers)
                waiting, rows = [], 0
            waiting.append(table)
            rows, any_rows = rows + len(table), True
            if rows >= MERGED_ROWS or len(paths) == 1:
                yield _frame(waiting, numbers)
                waiting, rows = [], 0
    if waiting:
        yield _frame(waiting, numbers)
    if not any_rows:
        raise NoRowsError(f"{source} has no rows.")


def tables_in(path: Path) -> list[Path]:
    """The tables in a folder and the folders below it, a workbook or a database. Else, `path`."""
    if path.is_dir():
        files = (each for each in path.rglob("[!._]*") if each.is_file())
        if not (found := sorted(each for each in files if _suffix(each) in READERS)):
            raise InputError(f"The folder {path} holds no CSV, Parquet, SAS, Stata or SPSS file.")
        return found
    if _suffix(path) not in WORKBOOKS + DATABASES:
        return [path]
    with _explained(path):
        path.stat()
        names = (grids.sheet_names if _suffix(path) in WORKBOOKS else typed.database_tables)(path)
    return [path / name for name in names]


def stored_files(path: Path) -> list[Path]:
    """The files on disk that reading `path` may open."""
    if path.is_dir():
        return sorted(filter(Path.is_file, path.rglob("*")))
    catalogs = sorted(path.parent.glob("*.sas7bcat")) if _suffix(path) == ".sas7bdat" else []
    return [path.parent if path.parent.is_file() else path, *catalogs]


def stored_bytes(path: Path) -> int:
    return sum(each.stat().st_size for each in stored_files(path) if each.is_file())


def _suffix(path: Path) -> str:
    return path.name.removeprefix(table_name(path)).lower().removesuffix(".gz")


def _pieces(
    path: Path, saved_as: FileFormat, id_column: str | None, numbers: NumberTypes
) -> Iterator[pa.Table]:
    """One file's rows, under the names that `saved_as` gives its columns."""
    names, renames = None, saved_as.of(path).columns
    with _explained(path):
        for table in _stored_pieces(path, saved_as, {} if renames else numbers):
            if names is None and len(table):
                names = _renamed(table.column_names, renames, path)
                if saved_as.second_header and second_header(
                    _frame([table.rename_columns(names)], None)
                ):
                    table = table.slice(1)
            if not (names and len(table)):
                continue
            table = table.rename_columns(names)
            if id_column and not any(
                is_key(name) or folded(name) == folded(id_column) for name in names
            ):
                table = table.append_column(id_column, pa.repeat(table_name(path), len(table)))
            yield table


def _stored_pieces(path: Path, saved_as: FileFormat, numbers: NumberTypes) -> Iterator[pa.Table]:
    whole = path.parent if path.parent.is_file() else path
    if (suffix := _suffix(whole)) in UNREAD_SUFFIXES:
        raise InputError(f"{path} is a {suffix} file. Save it as CSV, Parquet or .xlsx.")
    if suffix not in WORKBOOKS + DATABASES:
        return READERS.get(suffix, grids.read_delimited)(path, saved_as, numbers)
    names = [each.name for each in tables_in(whole)]
    chosen = names if whole == path else [n for n in names if folded(n) == folded(path.name)]
    if not names:
        return iter(())
    if len(chosen) != 1:
        raise InputError(
            f"{whole} has the {'sheets' if suffix in WORKBOOKS else 'tables'} {names[:40]}. Name "
            f"the one to read, as in {str(whole / names[0])!r}."
        )
    return (grids.read_sheet if suffix in WORKBOOKS else typed.read_database_table)(whole, *chosen)


def _renamed(names: Sequence[str], columns: dict[str, str], path: Path) -> list[str]:
    wanted = {folded(own): name for name, own in columns.items()}
    if absent := wanted.keys() - set(map(folded, names)):
        raise InputError(f"{path} has no column {min(absent)!r}, which [files.tables] names.")
    return distinct_names([wanted.get(folded(name), name) for name in names])


def _frame(tables: Sequence[pa.Table], numbers: NumberTypes | None) -> pd.DataFrame:
    table = tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()
    floats = {
        name: values
        for name in table.column_names
        if numbers and name in numbers
        if (values := as_floats(table[name], numbers[name])) is not None
    }
    frame: pd.DataFrame = table.drop_columns(list(floats)).to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind),
        ignore_metadata=True,
        use_threads=False,  # They may be busy with the next piece, and there is little to copy.
    )
    if not floats:
        return frame
    columns = {name: floats[name] if name in floats else frame[name] for name in table.column_names}
    return pd.DataFrame(columns, copy=False)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, LookupError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise InputError(
                f"{path} is not in the expected text encoding. Save it as UTF-8, or name its "
                "encoding, for example --encoding cp1252 or --encoding utf-16."
            ) from None
        raise InputError(f"{path} cannot be read as a table: {error}") from None
