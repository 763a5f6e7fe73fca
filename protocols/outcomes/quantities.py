"""An outcome's columns of numbers: a duration, an entry time, or a label that is a number."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.outcomes.kind import OutcomeKind
from protocols.records import cells
from protocols.records.faults import Fault
from protocols.records.read.clock import SECONDS, Clock
from protocols.records.read.times import LOCAL, OFFSET, Times, parse_times
from protocols.records.records import Records

ANY_DATE = Clock(dates="day-first")
# A code is so many times as frequent as each of its nearest values, and in this share of the rows.
TOWERING, NEIGHBOURS, LEAST_CODED = 8, 10, 0.005
CODES = (*cells.SENTINELS, 777, 888, 997, 998, 7777, 8888, 9997, 9998, 999_999)


class NumericKind(OutcomeKind):
    """An outcome with columns of numbers, which are checked for dates, words and codes."""

    def number_columns(self, label: str) -> Sequence[str]:
        return [label]

    def faults(self, records: Records, label: str) -> list[Fault]:
        found = [each for name in self.number_columns(label) for each in dates_in(records, name)]
        if found or self.read(records, label)[0].any():
            return found
        nobody = np.zeros(len(records), bool)  # With no label at all, a doubt says why.
        reasons = [*self._words(records, label).values(), *self.doubts(records, label)]
        return [Fault(f"{records.source}: {why}", nobody) for why in reasons[:1]]

    def mistakes(
        self, records: Records, label: str, features: Sequence[str], patient: str | None
    ) -> dict[str, str]:
        return self._words(records, label) | {
            name: f"Column {name!r} holds {code:g} far more often than any value near it. If that "
            f"means unknown, use --missing '{name}={code:g}'. If not, use --confirm {name!r}."
            for name in self.number_columns(label)
            for code in unknown_codes(
                quantities(records.column(name))[self.read(records, label)[0]]
            )
        }

    def _words(self, records: Records, label: str) -> dict[str, str]:
        """Such rows are seldom left out at random: '1,221' and '365+' are the longest times."""
        return {
            name: f"Column {name!r} holds {word!r}, which is not a number, so its row would be left "
            "out. Correct it, list it with --missing, name the decimal mark with --decimal, or for "
            "a value label of SAS, Stata or SPSS use --no-value-labels."
            for name in self.number_columns(label)
            for word in words_in(records.column(name))[:1]
        }


def quantities(column: pd.Series) -> Floats:
    """Return each cell's number, or its days if it is a span of time, or else NaN."""
    values = cells.numbers(column)
    if (times := _times(column, values)) is not None:
        spans = np.where(times.kinds == OFFSET, times.seconds / SECONDS["days"], np.nan)
        values[np.isnan(values)] = spans
    return values


def words_in(column: pd.Series) -> list[str]:
    """Return the spellings that are neither a quantity nor a gap."""
    return list(cells.unread(column, quantities(column)))


def unknown_codes(values: Floats) -> list[float]:
    """Return the usual codes for "unknown" that lie far from the other values, or tower over them."""
    values = values[~np.isnan(values)]
    different, counts = np.unique(values, return_counts=True)
    found = cells.sentinels(values)
    for at in np.flatnonzero(np.isin(different, CODES) & (len(different) > NEIGHBOURS)):
        near = np.argsort(np.abs(different - different[at]))[1 : 1 + NEIGHBOURS]
        if counts[at] > max(TOWERING * counts[near].max(), LEAST_CODED * len(values)):
            found.append(float(different[at]))
    return found


def dates_in(records: Records, name: str) -> list[Fault]:
    """Return a fault if the column holds dates, which say nothing until they have an origin."""
    values = cells.numbers(column := records.column(name))
    if (times := _times(column, values)) is None or not (times.kinds >= LOCAL).any():
        return []
    rows = np.isnan(values)
    rows[rows] = times.kinds >= LOCAL
    text = (
        f"{records.source}: {name!r} holds dates, such as {column[rows].iloc[0]}. Give the time "
        f"from the start instead, as with --derive 'days = days({name} - START)', where "
        "START is the column of the first date."
    )
    return [Fault(text, rows)]


def _times(column: pd.Series, values: Floats) -> Times | None:
    """Return the cells that gave no number as times, unless all of them are gaps."""
    unread = np.isnan(values)
    if column.dtype.kind in "fiub" or not unread.any():
        return None
    return parse_times(column[unread], ANY_DATE, "", [])
