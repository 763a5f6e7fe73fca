"""Reading a table from a file, a sheet, a database or a folder.

A workbook and a database are addressed like folders: `book.xlsx/Sheet2`, `cdm.duckdb/person`.
A table outside a database's main schema is `warehouse.duckdb/cdm.person`, and `warehouse.duckdb/cdm`
is all of that schema.
"""

import csv
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import pandas as pd
import pyarrow as pa

from protocols.catalogue import Catalogue
from protocols.errors import InputError
from protocols.limits import MAX_ROWS, memory_bytes
from protocols.records.read import grids, meds
from protocols.records.read.file_format import FileFormat, table_name
from protocols.records.read.headers import distinct_names, folded, is_key, second_header
from protocols.records.read.stacking import GrowingColumn
from protocols.threads import prefetched, threaded_map

WORKBOOKS, DATABASES = (".xlsx", ".xlsm"), (".duckdb", ".ddb", ".db")
STATISTICAL = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
READERS = Catalogue[Callable[[Path, FileFormat], Iterator[pa.Table]]](
    dict.fromkeys((".csv", ".tsv", ".psv"), "protocols.records.read.grids:read_delimited")
    | dict.fromkeys((".parquet", ".pq"), "protocols.records.read.typed:read_parquet")
    | dict.fromkeys(STATISTICAL, "protocols.records.read.statistical:read_statistical")
)
CONTAINERS = Catalogue[ModuleType](
    dict.fromkeys(WORKBOOKS, "protocols.records.read.grids")
    | dict.fromkeys(DATABASES, "protocols.records.read.typed")
)
"""Files that hold several tables. Each module has `table_names` and `read_named`."""
UNREAD_SUFFIXES = (
    ".xls",
    ".xlsb",
    ".ods",
    ".zip",
    ".json",
    ".rds",
    ".rdata",
    ".rda",
    ".sqlite",
    ".feather",
    ".arrow",
    ".pkl",
)
MERGED_ROWS = 1 << 17


class NoRowsError(InputError):
    """A table is empty."""


def read_table(
    path: Path,
    saved_as: FileFormat | None = None,
    *,
    id_column: str | None = None,
    pack: bool = False,
) -> pd.DataFrame:
    """The whole table. One that is too large is refused as soon as that shows.

    With `pack`, columns with few distinct cells come `Packed`.
    """
    columns: dict[str, GrowingColumn] = {}
    rows, room = 0, memory_bytes() // 4
    for chunk in read_chunks(path, saved_as, id_column=id_column):
        columns = columns or {name: GrowingColumn(pack=pack) for name in chunk.columns}
        if set(chunk.columns) != set(columns):
            raise InputError(
                f"The files in {path} have different columns, so they are not one table. Name one "
                "of them, and the others with --join, --code-list or --events."
            )
        pieces = [(column, chunk[name]) for name, column in columns.items()]
        threaded_map(lambda pair: pair[0].add(pair[1]), pieces)
        rows += len(chunk)
        if rows > MAX_ROWS or sum(each.bytes for each in columns.values()) > room:
            most = (
                f"{MAX_ROWS:,}" if rows > MAX_ROWS else f"{rows:,}, at this width on this machine"
            )
            raise InputError(
                f"{path} has too many rows; the limit is {most}. Export only the cohort's rows and "
                "the columns that you need. Measurements over time belong in --events."
            )
    return pd.DataFrame({name: columns.pop(name).whole() for name in list(columns)}, copy=False)


def read_chunks(
    path: Path, saved_as: FileFormat | None = None, *, id_column: str | None = None
) -> Iterator[pd.DataFrame]:
    """The table in pieces of bounded size, in order.

    A folder's files are read one after another. In one that has no column of ids, `id_column` is
    added, with the file's name in every row.
    """
    paths, id_column = (tables_in(path), id_column) if path.is_dir() else ([path], None)
    return prefetched(read_files(paths, saved_as, id_column=id_column, source=path))


def read_files(
    paths: Sequence[Path],
    saved_as: FileFormat | None,
    *,
    id_column: str | None = None,
    source: Path,
) -> Iterator[pd.DataFrame]:
    """As `read_chunks`. Small files with the same columns share a piece."""
    waiting: list[pa.Table] = []
    rows, any_rows = 0, False
    for path in paths:
        for table in _pieces(path, saved_as or FileFormat(), id_column):
            if waiting and not table.schema.equals(waiting[0].schema):
                yield _frame(waiting)
                waiting, rows = [], 0
            waiting.append(table)
            rows, any_rows = rows + len(table), True
            if rows >= MERGED_ROWS or len(paths) == 1:
                yield _frame(waiting)
                waiting, rows = [], 0
    if waiting:
        yield _frame(waiting)
    if not any_rows:
        raise NoRowsError(f"{source} has no rows.")


def tables_in(path: Path) -> list[Path]:
    """The tables in a folder and the folders below it, a workbook or a database. Else, `path`."""
    if path.is_dir():
        files = (each for each in path.rglob("[!._]*") if each.is_file())
        if not (found := sorted(each for each in files if _suffix(each) in READERS)):
            raise InputError(f"The folder {path} holds no CSV, Parquet, SAS, Stata or SPSS file.")
        return found
    if _suffix(path.parent) in DATABASES and path.parent.is_file():
        tables = tables_in(path.parent)
        schema = [
            t for t in tables if folded(t.name.rpartition(".")[0] or "main") == folded(path.name)
        ]
        return schema or [path]
    if _suffix(path) not in CONTAINERS:
        return [path]
    with _explained(path):
        path.stat()
        names = CONTAINERS[_suffix(path)].table_names(path)
    return [path / name for name in names]


def stored_files(path: Path) -> list[Path]:
    """The files on disk that reading `path` may open."""
    splits = [] if meds.root_of(path) == path.resolve() else meds.split_files(path)
    if path.is_dir():
        return sorted(filter(Path.is_file, path.rglob("*"))) + splits
    catalogs = sorted(path.parent.glob("*.sas7bcat")) if _suffix(path) == ".sas7bdat" else []
    return [path.parent if path.parent.is_file() else path, *catalogs, *splits]


def _suffix(path: Path) -> str:
    return path.name.removeprefix(table_name(path)).lower().removesuffix(".gz")


def _pieces(path: Path, saved_as: FileFormat, id_column: str | None) -> Iterator[pa.Table]:
    """One file's rows, under the names that `saved_as` gives its columns."""
    names, renames = None, saved_as.of(path).columns
    with _explained(path):
        for table in _stored_pieces(path, saved_as):
            if names is None and len(table):
                names = _renamed(table.column_names, renames, path)
                if saved_as.second_header and second_header(_frame([table.rename_columns(names)])):
                    table = table.slice(1)
            if not (names and len(table)):
                continue
            table = table.rename_columns(names)
            if id_column and not any(
                is_key(name) or folded(name) == folded(id_column) for name in names
            ):
                table = table.append_column(id_column, pa.repeat(table_name(path), len(table)))
            yield table


def _stored_pieces(path: Path, saved_as: FileFormat) -> Iterator[pa.Table]:
    whole = path.parent if path.parent.is_file() else path
    if (suffix := _suffix(whole)) in UNREAD_SUFFIXES:
        raise InputError(f"{path} is a {suffix} file. Save it as CSV, Parquet or .xlsx.")
    if suffix not in CONTAINERS:
        return READERS.get(suffix, grids.read_delimited)(path, saved_as)
    names = [each.name for each in tables_in(whole)]
    chosen = names if whole == path else [n for n in names if folded(n) == folded(path.name)]
    chosen = chosen or [n for n in names if folded(n.rpartition(".")[2]) == folded(path.name)]
    if not names:
        return iter(())
    if len(chosen) != 1:
        raise InputError(
            f"{whole} has the {'sheets' if suffix in WORKBOOKS else 'tables'} {names[:40]}. Name "
            f"the one to read, as in {str(whole / names[0])!r}."
        )
    pieces: Iterator[pa.Table] = CONTAINERS[suffix].read_named(whole, chosen[0], saved_as)
    return pieces


def _renamed(names: Sequence[str], columns: dict[str, str], path: Path) -> list[str]:
    wanted = {folded(own): name for name, own in columns.items()}
    if absent := wanted.keys() - set(map(folded, names)):
        raise InputError(f"{path} has no column {min(absent)!r}, which [files.tables] names.")
    return distinct_names([wanted.get(folded(name), name) for name in names])


def _frame(tables: Sequence[pa.Table]) -> pd.DataFrame:
    table = tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()
    frame: pd.DataFrame = table.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind),
        ignore_metadata=True,
        use_threads=False,  # They may be busy with the next piece, and there is little to copy.
    )
    return frame


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, LookupError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        if isinstance(error, UnicodeError) or "invalid utf8" in str(error).lower():
            raise InputError(
                f"{path} is not in the expected text encoding. Save it as UTF-8, or name its "
                "encoding, for example --encoding cp1252 or --encoding utf-16."
            ) from None
        if "straddl" in str(error):  # Arrow's word for a row that is longer than its block
            raise InputError(
                f"{path} has a row of over {grids.BLOCK_BYTES >> 20} MB. Is a quotation mark open? "
                "If the row is truly that long, save the table as Parquet."
            ) from None
        raise InputError(f"{path} cannot be read as a table: {error}") from None
