"""Writing CSV in which users' text stays text, in a spreadsheet too."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from protocols.records.cells import PLAIN_NUMBER

_FORMULA = r"^\s*[=+\-@]\s*\S|^[\t\r]"


def write_csv(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    """Frames with the same columns, one after another. A name that ends in .gz is compressed."""
    with pa.output_stream(path) as stream:
        for place, chunk in enumerate(chunks):
            names = [str(name) for name in chunk.columns]
            if place == 0:
                header = io.StringIO()
                csv.writer(header, lineterminator="\n").writerow(_inert(pa.array(names)).tolist())
                stream.write(header.getvalue().encode())
            columns = [_column(cells) for _, cells in chunk.items()]
            quoted = any(_is_text(cells) and _has(cells, '",\r\n') for cells in columns)
            options = arrow_csv.WriteOptions(
                include_header=False, quoting_style="needed" if quoted else "none"
            )
            arrow_csv.write_csv(pa.table(columns, names=names), stream, options)


def beside(table: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """A table with columns added. One of its own with the same name is kept as `<name>_given`."""
    renamed = {name: f"{name}_given" for name in table.columns if name in added.columns}
    return pd.concat([table.rename(columns=renamed).reset_index(drop=True), added], axis="columns")


def _column(cells: pd.Series) -> pa.Array:
    mixed = cells.dtype == object or isinstance(cells.dtype, pd.CategoricalDtype)
    array = pa.array(cells.astype("str") if mixed else cells)
    return _inert(array) if _is_text(array) else array


def _inert(text: pa.Array) -> pa.Array:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    if not _may_have(text, "-=+@\t\r"):
        return text
    formula = pc.match_substring_regex(text, _FORMULA)
    if pc.all(pc.match_substring_regex(text.filter(formula), PLAIN_NUMBER), min_count=0).as_py():
        return text
    formula = pc.and_not(formula, pc.match_substring_regex(text, PLAIN_NUMBER))
    return pc.if_else(formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def _has(text: pa.Array, marks: str) -> bool:
    """Whether any cell holds one of these ASCII `marks`."""
    return _may_have(text, marks) and pc.any(pc.match_substring_regex(text, f"[{marks}]")).as_py()


def _may_have(text: pa.Array, marks: str) -> bool:
    """Most columns' bytes show at once that no cell holds any of these ASCII `marks`."""
    stored = b"".join(each.buffers()[2] or b"" for each in pa.chunked_array(text).chunks)
    return any(mark in stored for mark in marks.encode())
