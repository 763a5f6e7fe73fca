"""Comparing a table with the study's encoding. What is found stays with whoever holds the table."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.limits import MIN_TO_COMPARE
from protocols.records import cells
from protocols.records.encode.column_types import (
    MAX_WORDS,
    sentinel_problem,
    unread_problem,
)
from protocols.records.encode.features import Parsed, Stored
from protocols.records.encode.table import Category, Number, TableEncoding, numeric_columns
from protocols.records.faults import CheckResult, Fault
from protocols.records.read import headers

RARE = 0.05
MOSTLY_LISTED = 0.5  # of the pool, in a column whose listed categories any hospital should have
FEW_ROWS_SLACK = 2  # widths of the pool's range, by which a few rows' median may lie outside it
MAX_ROWS_EXAMINED, ROWS_FOR_A_MEDIAN = 30_000, 1_000
MIN_KNOTS = 11  # With fewer, many of the pool's values tie, and a median may well lie at an end.
USUAL_LEVELS = 0.75  # This share of the levels' range holds about 95% of the pool.


def check_table(
    encoding: TableEncoding,
    table: pd.DataFrame,
    source: str,
    *,
    doubts: bool = True,
    parsed: Parsed | None = None,
) -> CheckResult:
    """Unreadable cells, and with `doubts`, likely unit mix-ups, unknown categories and unusual gaps.

    `parsed` saves reading the table again, if the caller has it.
    """
    table, result = table if parsed else encoding.select(table, source), CheckResult()
    for at in _worth_examining(encoding, table):
        column, found = encoding.columns[at], CheckResult()
        own = headers.column(table, column.name, source)
        if isinstance(column, Number):
            values = parsed.columns[at][0] if parsed else cells.stored_numbers(own, column.missing)
            if not column.buckets:
                found = _unread(column, own, values)
            if doubts:
                found.doubts += _number_doubts(column, own, values)
        elif doubts:
            found.doubts += _category_doubts(column, own)
        result.found += [replace(each, text=f"{source}: {each.text}") for each in found.found]
        result.doubts += [f"{source}: {text}" for text in found.doubts]
    return result


def _worth_examining(encoding: TableEncoding, table: pd.DataFrame) -> list[int]:
    """Return the columns' places, less those that hold a few numbers within the pool's range."""
    if not 0 < len(table) < MIN_TO_COMPARE:
        return list(range(len(encoding.columns)))
    names, block = numeric_columns(table)
    least, most = np.fmin.reduce(block, axis=1).tolist(), np.fmax.reduce(block, axis=1).tolist()
    ranges = dict(zip(names, zip(least, most, strict=True), strict=True))
    return [
        at
        for at, column in enumerate(encoding.columns)
        if column.type != "number"
        or (own := ranges.get(column.name)) is None
        or own[0] < column.knots[0]
        or own[1] > column.knots[-1]
    ]


def _unread(column: Number, own: pd.Series, stored: Stored) -> CheckResult:
    if isinstance(stored, cells.Lookup) and not np.isnan(stored.distinct.numbers[:-1]).any():
        return CheckResult()
    values = np.asarray(stored[:], float)
    if not (rows := cells.unread_rows(own, values, column.missing)).any():
        return CheckResult()
    unread = cells.unread(own[rows], values[rows], column.missing)
    with_digits = {text: count for text, count in unread.items() if re.search(r"\d", text)}
    stops = bool(with_digits or rows.sum() > max(MAX_WORDS * len(own), 3))
    fault = Fault(unread_problem(column.name, with_digits or unread), rows, stops=stops)
    doubt = (
        f"column {column.name!r} has words such as {next(iter(unread))!r} in {rows.sum():,} of its "
        "cells. They count as missing."
    )
    return CheckResult([fault], [] if stops else [doubt])


def _number_doubts(column: Number, own: pd.Series, stored: Stored) -> list[str]:
    values = np.asarray(stored[:: 1 + len(own) // MAX_ROWS_EXAMINED], float)
    read, found = values[~np.isnan(values)], []
    if column.open and column.measured is None:  # No pool has shown what is usual in it.
        return [sentinel_problem(column.name, value) for value in cells.sentinels(read)]
    if column.open and len(own) >= MIN_TO_COMPARE:
        found += _unlike_the_pool(column, own)
    if column.buckets:
        return found
    if len(read) and not column.open:
        found += _unusual_values(column, read)
    return found + _unusual_gaps(column, len(read) / max(len(values), 1), len(own))


def _unusual_gaps(column: Number | Category, measured: float, rows: int) -> list[str]:
    if column.measured is None or rows < MIN_TO_COMPARE or abs(measured - column.measured) <= 0.5:
        return []
    return [
        f"column {column.name!r} has a value in {measured:.0%} of rows, against "
        f"{column.measured:.0%} in the pool."
    ]


def _unlike_the_pool(column: Number, own: pd.Series) -> list[str]:
    given = cells.keyed(own, column.missing)
    if sum(map(bool, given.spellings)) <= 1 or given.counts.max() > (1 - RARE) * len(own):
        return []
    return [
        f"column {column.name!r} is empty or constant in the pool but varies here, so its range is "
        f"learnt from the hospitals. If it is known only after the outcome, --ignore it."
    ]


def _unusual_values(column: Number, values: Floats) -> list[str]:
    """A sentinel that the pool lacks, or else a median out in the tail of the pool's values."""
    low, high = column.knots[0], column.knots[-1]
    strays = [value for value in cells.sentinels(values) if not low <= value <= high]
    if low > (high - low) / 4 and (values == 0).sum() >= max(3, 0.02 * len(values)):
        strays.append(0)
    if strays:
        return [sentinel_problem(column.name, value) for value in strays]
    if len(values) < MIN_TO_COMPARE:
        slack = FEW_ROWS_SLACK * (high - low)
    else:
        slack = 0
        if len(column.knots) >= MIN_KNOTS:  # A long tail would otherwise hide a tenfold change.
            ends = (USUAL_LEVELS * np.array(column.levels)[[0, -1]]).clip(-2, 2)
            low, high = np.interp(ends, column.levels, column.knots)
    some = np.sort(values[:: 1 + len(values) // ROWS_FOR_A_MEDIAN])
    if low - slack <= some[len(some) // 2] <= high + slack:
        return []
    middle = np.median(values)
    return [
        f"column {column.name!r} has a median of {middle:g}, but the study expects {low:.3g} to "
        f"{high:.3g}. Is it in another unit?"
    ]


def unrecognised(column: Category, own: pd.Series) -> Fault | None:
    """Return the rows in categories that the study does not list, against those in listed ones.

    There is none if most of the pool is unlisted too, as with a column of codes.
    """
    keyed, listed = cells.keyed(own, column.missing), [each for each in column.categories if each]
    given = np.array([bool(key) for key in keyed.spellings], bool)
    known = given & np.isin(keyed.spellings, list(map(cells.key, listed)))
    unknown = (given & ~known)[keyed.places]
    if not (listed and unknown.any()) or (column.listed or 1) < MOSTLY_LISTED:
        return None
    text = (
        f"Hardly any value of column {column.name!r} is one of the study's, such as "
        f"{', '.join(map(repr, listed[:6]))}. It holds {keyed.spellings[keyed.places[unknown][0]]!r}. "
        f"Map such values with `codes` under [columns.{column.name}] in site.toml, unless they "
        "are truly this hospital's own."
    )
    return Fault(text, unknown, known[keyed.places], stops=False)


def _category_doubts(column: Category, own: pd.Series) -> list[str]:
    keyed, rows = cells.keyed(own, column.missing), max(len(own), 1)
    counts = dict(zip(keyed.spellings, keyed.counts.tolist(), strict=True))
    known = {"", *map(cells.key, column.categories)}
    unknown = {key: count for key, count in counts.items() if key not in known and count}
    share, usual, found = sum(unknown.values()) / rows, 1 - (column.listed or 1), []
    if unknown and share > 2 * usual + 0.05:
        found.append(
            f"{share:.0%} of column {column.name!r} is in categories that the study does not list, "
            f"such as {max(unknown, key=lambda key: unknown[key])!r}. If they are other spellings "
            f"of {', '.join(repr(each) for each in column.categories[:6] if each)}, map them."
        )
    return found + _unusual_gaps(column, 1 - counts.get("", 0) / rows, len(own))
