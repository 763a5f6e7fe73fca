"""Comparing a table with the study's encoding. What is found stays with whoever holds the table."""

import re
from dataclasses import dataclass, field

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
from protocols.records.encode.features import FeatureMap, Parsed
from protocols.records.encode.table import Category, Number, TableEncoding

RARE = 0.05
FEW_ROWS_SLACK = 2  # widths of the pool's range, by which a few rows' median may lie outside it
MAX_ROWS_EXAMINED, ROWS_FOR_A_MEDIAN = 30_000, 1_000
MIN_KNOTS = 11  # With fewer, many of the pool's values tie, and a median may well lie at an end.
USUAL_LEVELS = 0.75  # This share of the levels' range holds about 95% of the pool.


@dataclass
class CheckResult:
    """A fault would be misread, and stops the work. A doubt is for a person to judge."""

    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def check_table(
    encoding: TableEncoding, table: pd.DataFrame, source: str, *, doubts: bool = True
) -> CheckResult:
    """Unreadable cells, and with `doubts`, likely unit mix-ups, unknown categories and unusual gaps."""
    table, found = encoding.select(table, source), CheckResult()
    for column in encoding.columns:
        if not (doubts or _may_be_unread(column, table)):
            continue
        if isinstance(column, Number):
            measured = _check_number(column, table[column.name], found)
        else:
            measured = _check_category(column, table[column.name], found)
        usual = measured if column.measured is None else column.measured
        if len(table) >= MIN_TO_COMPARE and abs(measured - usual) > 0.5:
            found.doubts.append(
                f"column {column.name!r} has a value in {measured:.0%} of rows, against "
                f"{usual:.0%} in the pool."
            )
    return CheckResult(
        [f"{source}: {text}" for text in found.faults],
        [f"{source}: {text}" for text in found.doubts],
    )


def _may_be_unread(column: Number | Category, table: pd.DataFrame) -> bool:
    if isinstance(column, Category):
        return False
    own = table[column.name]
    return own.dtype != np.float64 or bool(np.isinf(own.to_numpy()).any())


def unremarkable(row: Parsed, features_of: FeatureMap) -> set[int]:
    """Return the places of the columns in which `check_table` would find nothing, for one row."""
    values, knots = row.numbers(features_of.numbers, np.zeros(1, int)), features_of.knots
    slack = FEW_ROWS_SLACK * (knots.highest - knots.lowest)
    odd = (values < knots.lowest - slack) | (values > knots.highest + slack)
    return set(row.plain).difference(features_of.numbers[at] for at in np.flatnonzero(odd))


def _check_number(column: Number, own: pd.Series, found: CheckResult) -> float:
    values = cells.compact_numbers(own, column.missing)
    unread = cells.unread(own, values, column.missing)
    # Faults need every cell; doubts do not.
    values = values[:: 1 + len(values) // MAX_ROWS_EXAMINED]
    read = values[~np.isnan(values)]
    if column.open:
        if len(np.unique(read)) + len(unread) > 1 and len(own) >= MIN_TO_COMPARE:
            found.doubts += _unlike_the_pool(column, own)
        if column.buckets:
            return column.measured or 0
    elif column.buckets:
        return len(read) / len(values)
    with_digits = {text: count for text, count in unread.items() if re.search(r"\d", text)}
    words = sum(unread.values())
    if with_digits or words > max(MAX_WORDS * len(own), 3):
        found.faults.append(unread_problem(column.name, with_digits or unread))
    elif unread:
        found.doubts.append(
            f"column {column.name!r} has words such as {next(iter(unread))!r} in {words:,} of its "
            "cells. They count as missing."
        )
    if len(read) and not column.open:
        found.doubts += _unusual_values(column, read)
    return len(read) / len(values)


def _unlike_the_pool(column: Number, own: pd.Series) -> list[str]:
    if cells.keyed(own, column.missing).counts.max() > (1 - RARE) * len(own):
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


def _check_category(column: Category, own: pd.Series, found: CheckResult) -> float:
    keyed = cells.keyed(own, column.missing)
    counts = dict(zip(keyed.spellings, keyed.counts.tolist(), strict=True))
    known = {"", *map(cells.key, column.categories)}
    unknown = {key: count for key, count in counts.items() if key not in known and count}
    share, usual = sum(unknown.values()) / len(own), 1 - (column.listed or 1)
    if share > 2 * usual + 0.05:
        found.doubts.append(
            f"{share:.0%} of column {column.name!r} is in categories that the study does not list, "
            f"such as {max(unknown, key=lambda key: unknown[key])!r}. If they are other spellings "
            f"of {', '.join(repr(each) for each in column.categories[:6] if each)}, map them."
        )
    return 1 - int(counts.get("", 0)) / len(own)
