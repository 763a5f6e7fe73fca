"""Streaming tables of events into hourly means."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.limits import check_limit, memory_bytes
from protocols.records import cells
from protocols.records.events.codes import (
    RESULT,
    UNIT,
    Naming,
    paired,
    results_of,
    units_of,
    values_of,
)
from protocols.records.events.layout import Layout, Unread, laid_out, unread_faults
from protocols.records.events.settings import EventSettings
from protocols.records.events.stays import Stays, age_in_years
from protocols.records.events.tables import EventTable
from protocols.records.faults import Fault, report
from protocols.records.hourly import HOUR_BITS, LARGEST_VALUE, VARIABLE_BITS, Hourly, packed, slot
from protocols.records.read import meds
from protocols.records.read.clock import SECONDS, Clock
from protocols.records.read.headers import column, folded, matching
from protocols.records.read.times import BLANK, LOCAL, OFFSET, in_zone, parse_times, stated_unit

DAY = SECONDS["days"]
DATE_ALONE = r"[^:]{1,11}"  # how a cell without a time of day is spelt
UNDECIDED = "have no time of day, on the day that the window closes"
PEAK_BYTES_AN_EVENT = 80  # with room for the rest of the program


def read_events(
    tables: Sequence[EventTable],
    records: pd.DataFrame,
    settings: EventSettings,
    *,
    record: str,
    patient: str | None = None,
    static: Sequence[str] = (),
    source: str = "the records",
    qualified: bool = True,
    ages: Floats | None = None,
) -> tuple[Hourly, list[str], list[Fault]]:
    """Return each record's hourly means, and notes and faults that are for the data's owner alone.

    An event that cannot be placed is left out, and is a fault of its record. Variables are
    `qualified` by their results and units. MEDS's births are written to `ages`.
    """
    reader = _Reader(settings, len(records), ages, qualified=qualified)
    static = [*static, *records.columns]
    stays: dict[tuple[str, str, str | None], Stays] = {}
    found: list[Fault] = []
    unfit: Unread = []
    for table in tables:
        for chunk, layout, own in laid_out(
            table, static, settings, record=record, patient=patient, unread=unfit
        ):
            if (ids := (layout.record, layout.joins, layout.patient)) not in stays:
                stays[ids] = Stays(records, layout, settings, patient=patient, source=source)
                blank = stays[ids].blank
                text = f"{blank.sum():,} rows of {source} have no {layout.joins!r}."
                report(found, f"{text} Fill in every id.", blank)
            reader.add(chunk, table, layout, own, stays[ids])
        found += reader.end_table(table.name)
    if unfit:
        found += unread_faults(unfit, cells.identifiers(column(records, record, source)))
    hourly = reader.hourly(len(records))
    return hourly, reader.notes(hourly, source), found


class _Reader:
    """Keeps twelve bytes for each event inside a window, and counts the others."""

    def __init__(
        self, settings: EventSettings, records: int, ages: Floats | None, *, qualified: bool
    ) -> None:
        self.settings, self.naming, self.missing = settings, Naming(settings), settings.not_measured
        self.ages, self.qualified = ages, qualified
        self.variables: dict[str, int] = {}
        self.codes: dict[tuple[str, str], tuple[int, float, float]] = {}
        self.keys: list[Ints] = [np.empty(0, np.int64)]
        self.values: list[Floats] = [np.empty(0, np.float32)]
        self.room = memory_bytes() // PEAK_BYTES_AN_EVENT
        self.rows: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()
        self.records = records
        self._new_table()

    def _new_table(self) -> None:
        self.problem, self.faulty = "", np.zeros(self.records, bool)
        # Each record's offsets of no stated unit that are past a week as hours, less its others
        self.unitless, self.past_a_week = "", np.zeros(self.records)
        # Events at the last midnight of their window, and the series that have other times of day
        self.doubtful: list[tuple[Ints, Floats]] = []
        self.clocked: list[Ints] = [np.empty(0, np.int64)]

    def add(
        self, chunk: pd.DataFrame, table: EventTable, layout: Layout, clock: Clock, stays: Stays
    ) -> None:
        if layout.time is None:
            self._add_untimed(chunk, layout, stays, table.name)
            return
        unread: list[Fault] = []
        unzoned = clock.model_copy(update={"timezone": None})
        times = parse_times(chunk[layout.time], unzoned, table.name, unread)
        faulty = np.any([np.zeros(len(chunk), bool), *(each.rows for each in unread)], axis=0)
        if table.meds and (blank := (times.kinds == BLANK) & ~faulty).any():
            self._add_untimed(chunk[blank], layout, stays, table.name)
            chunk, times, faulty = chunk[~blank], times[~blank], faulty[~blank]
        midnight = (times.kinds >= LOCAL) & (times.seconds % DAY == 0)
        times, settings, unplaced = in_zone(times, clock.timezone), self.settings, list[Fault]()
        matched, early, inside, undecided, born = np.zeros((5, len(chunk)), bool)
        if table.meds and layout.variable and self.ages is not None:
            born = cells.is_one_of(chunk[layout.variable], [meds.BIRTH])
        for rows, record in stays.pairs(chunk, table.name):
            own, seen = times[rows], len(unplaced)
            seconds = stays.seconds(record, own, table.name, unplaced)
            for marked in (faulty[rows], *(each.rows for each in unplaced[seen:])):
                self.faulty[record[marked]] = True
            if not stated_unit(layout.time, clock):
                late = np.where(np.abs(own.seconds) > 7 * DAY, 1, -1) * (own.kinds == OFFSET)
                self.past_a_week += np.bincount(record, late, self.records)
                self.unitless = layout.time
            left = np.round(3600 * settings.closes - seconds, 3)
            if self.ages is not None:
                births, lived = born[rows], left if stays.starts.predicted else -seconds
                np.fmax.at(self.ages, record[births], age_in_years(lived[births]))
            hour = np.floor(np.round(seconds - 3600 * settings.opens, 3) / 3600)
            closing = (left == 0) & (table.meds and stays.starts.predicted)
            hour[closing] = settings.window - 1
            kept = (hour >= -settings.lookback) & (hour < settings.window) & ~born[rows]
            # An event that is dated by day alone may have come after a window that closes that day.
            doubtful = kept & midnight[rows] & (left < DAY) & ~closing
            dated = doubtful.copy()
            if doubtful.any() and not table.cdm:
                spelt = cells.as_text(chunk[layout.time].iloc[rows[doubtful]])
                dated[doubtful] = cells.matches(spelt, DATE_ALONE)
            kept &= ~dated
            matched[rows] = inside[rows[kept]] = early[rows[hour < -settings.lookback]] = True
            undecided[rows[dated]] = True
            clocked = (own.kinds >= LOCAL) & ~midnight[rows]
            events, hours = chunk.iloc[rows[kept]], hour[kept].astype(np.int64)
            self._keep(events, layout, record[kept], hours, doubtful[kept], clocked[kept])
        self.problem = self.problem or next((each.text for each in unread + unplaced), "")
        timed = matched & ~np.isnan(times.seconds)
        left_out = timed & ~inside & ~born
        reasons = {
            "belong to no record here": ~matched,
            "have no time": matched & ~timed,
            "come before the window and its look-back": left_out & early,
            UNDECIDED: left_out & ~early & undecided,
            "come after the window": left_out & ~early & ~undecided,
        }
        self.rows.update({reason: int(rows.sum()) for reason, rows in reasons.items()})

    def end_table(self, source: str) -> list[Fault]:
        """Return the faults of the table that was just added, by record, and begin another.

        Midnight is a real time of day only where the record's same variable has other times too.
        """
        if self.doubtful:
            keys, values = map(np.concatenate, zip(*self.doubtful, strict=True))
            real = np.isin(keys >> HOUR_BITS, np.concatenate(self.clocked))
            self.keys.append(keys[real])
            self.values.append(values[real])
            self.rows[UNDECIDED] += int((~real).sum())
        found = [Fault(self.problem, self.faulty)] if self.problem else []
        if (late := self.past_a_week).any():
            text = (
                f"{source}: read as hours, most times in column {self.unitless!r} would be over a "
                "week into the stay. Say what they count with --time-unit minutes, seconds or hours."
            )
            found.append(Fault(text, late > 0, late < 0, stops=bool(late.sum() > 0)))
        self._new_table()
        return found

    def hourly(self, records: int) -> Hourly:
        keys, self.keys = np.concatenate(self.keys), []
        values, self.values = np.concatenate(self.values), []
        return Hourly.of(records, list(self.variables), keys, values)

    def notes(self, hourly: Hourly, source: str) -> list[str]:
        left_out = [f"{rows:,} {reason}" for reason, rows in self.rows.items() if rows]
        notes = [f"Rows of events left out: {'; '.join(left_out)}."] if left_out else []
        if not len(hourly.keys):
            notes.append(
                f"No event falls in the window of any row of {source}, from hour "
                f"{self.settings.opens:g} to {self.settings.closes:g}. Check that the ids match, "
                "and the unit and the start of the times."
            )
        elif empty := int((hourly.sizes == 0).sum()):
            notes.append(f"{empty:,} of {len(hourly):,} rows of {source} have no events.")
        if self.unread:
            examples = ", ".join(repr(text) for text, _ in self.unread.most_common(3))
            notes.append(f"{self.unread.total():,} values are not numbers, such as {examples}.")
        return notes

    def _add_untimed(self, chunk: pd.DataFrame, layout: Layout, stays: Stays, source: str) -> None:
        """Facts that are known from the start go in the window's first hour."""
        matched = np.zeros(len(chunk), bool)
        for rows, record in stays.pairs(chunk, source):
            matched[rows] = True
            none = np.zeros(len(rows), bool)
            self._keep(chunk.iloc[rows], layout, record, none.astype(np.int64), none, none)
        self.rows["belong to no record here"] += int((~matched).sum())

    def _keep(
        self,
        events: pd.DataFrame,
        layout: Layout,
        record: Ints,
        hour: Ints,
        doubtful: Bools,
        clocked: Bools,
    ) -> None:
        slots = slot(hour) - slot(-self.settings.lookback)
        for at, variable, value in self._measurements(events, layout):
            keys = packed(record[at], variable, slots[at])
            values = value.clip(-LARGEST_VALUE, LARGEST_VALUE).astype(np.float32)
            self.clocked.append(pd.unique(keys[clocked[at]] >> HOUR_BITS))
            if (waiting := doubtful[at]).any():
                self.doubtful.append((keys[waiting], values[waiting]))
                keys, values = keys[~waiting], values[~waiting]
            self.keys.append(keys)
            self.values.append(values)
            self.room -= len(at)
        if self.room < 0:
            raise InputError(
                "Too many rows of events fall in the windows for this machine. Choose variables "
                "with --variables, or shorten --window or --lookback."
            )

    def _measurements(
        self, events: pd.DataFrame, layout: Layout
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Rows, their variables and their values."""
        for name in layout.wide:
            variable, multiply, add = self._code(name)
            if variable >= 0:
                values = cells.numbers_or_truths(events[name], self.missing)
                self._count_unread(events[name], values)
                rows = np.flatnonzero(~np.isnan(values))
                yield rows, np.full(len(rows), variable), values[rows] * multiply + add
        if layout.variable:
            yield from self._long_measurements(events, layout, layout.variable)

    def _long_measurements(
        self, events: pd.DataFrame, layout: Layout, column: str
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        """A row gives its number under its unit, and its result. With neither it gives its code."""
        codes = cells.distinct(events[column], keep_zeros=bool(layout.prefix))
        codes = codes.respelt(code and layout.prefix + code for code in codes.spellings)
        self.rows["name no variable"] += int(codes.counts[codes.spellings.index("")])
        if not self.qualified:
            layout = replace(layout, texts=(), units=())
        values, units = values_of(events, layout, self.missing), units_of(events, layout)
        numbered = ~np.isnan(values)
        results = cells.Distinct([""], np.zeros(len(events), np.int64))
        if self.qualified:
            results = results_of(events, layout, values, self.missing)
        # Beside a number, words only repeat it. A concept may say more.
        concept = np.array([each.isdigit() for each in results.spellings])[results.places]
        for chosen, mark, qualifiers, own in (
            (numbered, UNIT, units, values),
            (~numbered | concept, RESULT, results, np.full(len(events), np.nan)),
        ):
            pairs, places = paired(codes, qualifiers, rows := np.flatnonzero(chosen))
            named = [self._code(code, each and mark + each) for code, each in pairs]
            variables, multiply, add = np.array(named).reshape(-1, 3).T
            wanted = (variables >= 0)[places]
            rows, places = rows[wanted], places[wanted]
            if mark == RESULT and layout.value:
                self._count_unread(events[layout.value].iloc[rows], values[rows])
            yield (
                rows,
                variables.astype(np.int64)[places],
                own[rows] * multiply[places] + add[places],
            )

    def _count_unread(self, own: pd.Series, values: Floats) -> None:
        if not pd.api.types.is_numeric_dtype(own.dtype):
            for spelling, count in cells.unread(own, values, self.missing).items():
                self.unread[spelling if len(self.unread) < 1000 else "…"] += count

    def _code(self, spelling: str, qualifier: str = "") -> tuple[int, float, float]:
        """The number of a code's variable, or -1 if it is not wanted, and its conversion."""
        if (spelling, qualifier) not in self.codes:
            settings, code = self.settings, folded(spelling)
            name = self.naming.variable(code, qualifier) if code else ""
            names = [name, self.naming.variable(code)]
            wanted = name and matching(names, settings.variables or ["*"])
            number = self.variables.setdefault(name, len(self.variables))
            check_limit(len(self.variables), 1 << VARIABLE_BITS, "distinct event codes")
            if not wanted or matching([*names, code, code + qualifier], settings.ignore_variables):
                number = -1
            conversion = self.naming.conversion(code, qualifier)
            self.codes[spelling, qualifier] = number, conversion.multiply, conversion.add
        return self.codes[spelling, qualifier]
