"""Rows that are no patient's: a spreadsheet's total, and a second header."""

import numpy as np
import pandas as pd

from protocols.arrays import Bools
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.read.headers import find, looks_like_id, second_header
from protocols.records.records import Records

_TOTAL = r"(?i)\s*((grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale|average|mean)\b[^0-9]*"


def without_totals(records: Records, patient: str | None, observer: Observer) -> Records:
    """Leave out rows whose id is a word such as Total. Each row is judged by its own cell.

    Without ids, such a row shows only by its place at the end, so it is refused instead.
    """
    if records.table.empty:  # An archive may hold nothing but images.
        return records
    table, first = records.table, str(records.table.columns[0])
    ids = (find(table, patient) if patient else None) or (first if looks_like_id(first) else None)
    if ids and (totals := _is_total(table[ids])).any():
        observer.notice(f"{records.source}: left out the row {table[ids][totals].iloc[0]!r}.")
        records = records.take(np.flatnonzero(~totals))
    if len(table := records.table) > 2:
        last = table.iloc[-1:, :8]
        name = next((n for n in last if cells.identifiers(last[n]).iloc[0]), first)
        if _is_total(last[name]).all() and _is_total(table[name]).sum() == 1:
            raise InputError(
                f"{records.source} ends in a row {last[name].iloc[0]!r}, which is no patient's. "
                "Remove it."
            )
    return records


def check_first_row(records: Records) -> None:
    """Refuse a row of labels or units under the header."""
    if words := second_header(records.table):
        raise InputError(
            f"{records.source}: the row under the header holds {', '.join(map(repr, words[:8]))} "
            "where the others hold numbers. If it is a row of labels or units, use --second-header."
        )


def _is_total(column: pd.Series) -> Bools:
    column = cells.unpacked(column)
    if pd.api.types.is_numeric_dtype(column.dtype) or cells.all_digits(cells.as_text(column)):
        return np.zeros(len(column), bool)
    return cells.matches(cells.as_text(column), _TOTAL)
