"""Text files and workbooks: grids of cells, with a header somewhere near the top. Cells stay text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from protocols.errors import InputError
from protocols.limits import MAX_COLUMNS, check_limit
from protocols.records.cells import PLAIN_NUMBER
from protocols.records.read.file_format import FileFormat

OPENING_ROWS = 30
OPENING_CHARACTERS = 1 << 20
BLOCK_BYTES, BLOCKS_A_PIECE = 1 << 20, 16  # A row may be as long as a block.
COLUMNS_FOR_A_BLOCK = 256  # Each column of each block has a fixed cost, so wider ones are larger.
BLOCK_CELLS = 1 << 20
_SIGN = r"^\s*[-+<>]?"
_DECIMAL_COMMA = _SIGN + r"(\d*|\d{1,3}(\.\d{3})+),\d+([eE].\d+)?\s*$"
_SURE_DECIMAL_COMMA = re.compile(_SIGN + r"\d+,\d\d?\s*$")
_GROUPED = {
    ".": _SIGN + r"[1-9]\d{0,2}(\.\d{3})+\s*$",
    ",": _SIGN + r"\d{1,3}(,\d{3})+(\.\d+)?\s*$",
}


class _Opening(NamedTuple):
    """A file's first rows under one delimiter, and the line on which each begins."""

    delimiter: str
    rows: list[list[str]]
    lines: list[int]

    @property
    def width(self) -> int:
        widths = Counter(len(row) for row in reversed(self.rows) if row)
        return widths.most_common(1)[0][0] if widths else 0

    @property
    def fit(self) -> tuple[bool, int, int]:
        """Greatest for the delimiter that splits the most rows alike, the header among them."""
        width = self.width
        odd = sum(len(row) != width for row in self.rows if "".join(row).strip())
        return width > 1, -odd, width


def read_delimited(path: Path, saved_as: FileFormat) -> Iterator[pa.Table]:
    """Stream a CSV file. An empty cell is null."""
    with io.TextIOWrapper(pa.input_stream(path), saved_as.encoding, newline="") as file:
        text = file.read(OPENING_CHARACTERS).lstrip("\ufeff")
    if not text.strip():
        return
    if text[:100].count("\0") > len(text[:100]) / 3:  # UTF-16 without its mark
        raise UnicodeError
    marks = (saved_as.delimiter or ",;\t|").replace("\\t", "\t")
    opening = max((_split(text, mark) for mark in marks), key=lambda each: each.fit)
    if not opening.rows:
        raise InputError(f"{path} has no header: its first line is too long to be one.")
    delimiter, header = opening.delimiter, _header_row(opening.rows)
    names, skipped = _names(opening.rows[header], path), opening.lines[header + 1]
    for row in opening.rows[: header + 1]:
        _check_quotes(pa.array(row, pa.string()), delimiter, len(names), path)
    if next(islice(io.StringIO(text, newline=""), skipped, None), None) is None:
        return
    decimal = saved_as.decimal or ("," if delimiter == ";" else None)
    in_doubt = not saved_as.decimal and (
        delimiter == ";" or any(map(_SURE_DECIMAL_COMMA.match, chain(*opening.rows)))
    )
    for piece in _pieces(path, saved_as.encoding, delimiter, len(names), skipped):
        for cells in piece.columns:
            _check_quotes(cells, delimiter, len(names), path)
        table = _table(piece.columns, names)
        if in_doubt:
            _check_points(table, path)
        if decimal:
            respelt = [_with_points(cells, decimal, not in_doubt) for cells in table.columns]
            table = pa.table(respelt, names=table.column_names)
        yield table


def _pieces(
    path: Path, encoding: str, delimiter: str, width: int, skipped: int
) -> Iterator[pa.Table]:
    """Yield the rows after the `skipped` lines, with every column as text."""
    places = [str(place) for place in range(width)]
    with arrow_csv.open_csv(
        path,
        arrow_csv.ReadOptions(
            use_threads=False,
            skip_rows=skipped,
            column_names=places,
            block_size=BLOCK_BYTES * min(1 + width // COLUMNS_FOR_A_BLOCK, 8),
            encoding=encoding,
        ),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(f" `{delimiter}") else "skip",
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    ) as reader:
        # The blocks have no name, so they are freed before their piece is used.
        for first in reader:
            yield pa.Table.from_batches(
                [first, *islice(reader, BLOCKS_A_PIECE - 1)]
            ).combine_chunks()


def _check_quotes(cells: pa.Array, delimiter: str, width: int, path: Path) -> None:
    """Refuse a quoted cell that has swallowed rows.

    Each row that it swallows brings a line and `width - 1` delimiters. The commas of a real note
    are fewer, and have spaces after them.
    """
    characters = (chunk.buffers()[2] for chunk in pa.chunked_array(cells).chunks)
    if not any(own and np.frombuffer(own, np.uint8).min() <= ord("\r") for own in characters):
        return
    for cell in cells.filter(pc.match_substring_regex(cells, r"[\r\n]")).to_pylist():
        breaks = len(re.findall(r"[\r\n]+", cell))
        marks = cell.count(delimiter) - cell.count(f"{delimiter} ")
        if marks >= (width - 1) * max(1, breaks / 2):
            raise InputError(
                f"{path}: the quotation mark before {cell.splitlines()[0][:40]!r} is not closed "
                "on its line, so the rows after it would be lost in that cell. Close it or remove "
                "it. If the cell truly holds those lines, save the table as Parquet."
            )


def table_names(path: Path) -> list[str]:
    """A workbook's sheets that have content."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        return [sheet.title for sheet in book.worksheets if next(_filled_rows(sheet), None)]


def read_named(path: Path, name: str, saved_as: FileFormat) -> Iterator[pa.Table]:
    """Stream one sheet. Empty rows, and cells beyond the header's last, take no room."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        rows = _filled_rows(book[name])
        opening = list(islice(rows, OPENING_ROWS))
        spelt = [list(map(str, row)) for row in opening]
        header, in_doubt = _header_row(spelt), any(map(_SURE_DECIMAL_COMMA.match, chain(*spelt)))
        names, rows = _names(spelt[header], path), chain(opening[header + 1 :], rows)
        rows = (row[: len(names)] for row in rows)
        while block := list(islice(rows, 1 + BLOCK_CELLS // len(names))):
            columns = [cells[1:] for cells in zip_longest(names, *block, fillvalue="")]
            # Only text has a decimal mark. A cell that is stored as a number is never in doubt.
            texts = [_strings(c if isinstance(c, str) else None for c in own) for own in columns]
            if saved_as.decimal:
                texts = [_with_points(own, saved_as.decimal, stated=True) for own in texts]
            elif in_doubt:
                _check_points(pa.table(texts, names=names), path)
            stored = (_strings(map(str, own)) for own in columns)
            yield _table(list(map(pc.coalesce, texts, stored)), names)


def _strings(cells: Iterable[str | None]) -> pa.Array:
    return pa.array(cells, pa.string())


def _filled_rows(sheet: object) -> Iterator[list[object]]:
    sheet.reset_dimensions()  # type: ignore[attr-defined]
    for row in sheet.iter_rows(values_only=True):  # type: ignore[attr-defined]
        cells = ["" if cell is None else cell for cell in row]
        while cells and not str(cells[-1]).strip():
            cells.pop()
        if cells:
            yield cells


def _split(text: str, delimiter: str) -> _Opening:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows, lines = [], [0]
    with suppress(csv.Error):  # under a wrong delimiter, a cell can run on without end
        for row in islice(reader, OPENING_ROWS):
            rows.append(row)
            lines.append(reader.line_num)
    return _Opening(delimiter, rows, lines)


def _header_row(rows: Sequence[Sequence[str]]) -> int:
    """The first row that fills most of the table's width. Rows above it are a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return next(
        place for place, count in enumerate(filled) if 2 * count > max(filled) or not max(filled)
    )


def _names(header: Sequence[str], path: Path) -> list[str]:
    check_limit(len(header), MAX_COLUMNS, f"columns in {path}", "Export only those that you need.")
    return [name.strip() for name in header]


def _table(columns: Sequence[pa.Array], names: Sequence[str]) -> pa.Table:
    """The columns that have a name, without the rows that are empty or repeat the header."""
    named = [name for name in names if name]
    table = pa.table([cells for name, cells in zip(names, columns, strict=True) if name], named)
    for unwanted in ([""] * len(named), named):
        matches = pa.repeat(True, len(table))
        for cells, text in zip(table.columns, unwanted, strict=True):
            trimmed = pc.fill_null(pc.utf8_trim(cells, " \t\xa0\ufeff"), "")
            matches = pc.and_(matches, pc.equal(trimmed, text))
            if not pc.any(matches).as_py():
                break
        else:
            table = table.filter(pc.invert(matches))
    return table


def _first(cells: pa.Array, pattern: str) -> str | None:
    found = cells.filter(pc.match_substring_regex(cells, pattern))
    return found[0].as_py() if len(found) else None


def _check_points(table: pa.Table, path: Path) -> None:
    """Refuse a column in which every point could as well group thousands."""
    pointed = [cells.filter(pc.match_substring(cells, ".")) for cells in table.columns]
    grouped = [pc.match_substring_regex(cells, _GROUPED["."]) for cells in pointed]
    decimals = [
        _first(cells.filter(pc.invert(own)), PLAIN_NUMBER)
        for cells, own in zip(pointed, grouped, strict=True)
    ]
    doubtful = [
        (name, cells.filter(own)[0].as_py())
        for name, cells, own, decimal in zip(
            table.column_names, pointed, grouped, decimals, strict=True
        )
        if pc.any(own).as_py() and not decimal
    ]
    if doubtful and (not any(decimals) or any(_first(c, _DECIMAL_COMMA) for c in table.columns)):
        raise InputError(
            f"{path}: column {doubtful[0][0]!r} holds {doubtful[0][1]!r}, whose point could mark "
            'decimals or thousands. Say which mark is the decimal one with --decimal "," or '
            '--decimal "."'
        )


def _with_points(cells: pa.Array, decimal: str, stated: bool) -> pa.Array:
    """Respell each number on its own, with a decimal point and no grouping."""
    if stated:
        grouping = "," if decimal == "." else "."
        grouped = pc.match_substring_regex(cells, _GROUPED[grouping])
        cells = pc.if_else(grouped, pc.replace_substring(cells, grouping, ""), cells)
    if (
        decimal == "."
        or not pc.any(comma := pc.match_substring_regex(cells, _DECIMAL_COMMA)).as_py()
    ):
        return cells
    return pc.if_else(
        comma, pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."), cells
    )
