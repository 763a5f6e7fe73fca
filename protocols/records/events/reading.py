"""Streaming tables of events into hourly means."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.limits import check_limit, memory_bytes
from protocols.records.cells import distinct, identifiers, numbers_or_truths, unread
from protocols.records.events.layout import Layout, Unread, laid_out, unread_faults
from protocols.records.events.settings import Conversion, EventSettings
from protocols.records.events.stays import Stays
from protocols.records.events.tables import EventTable, event_tables
from protocols.records.faults import Fault, raise_faults, report
from protocols.records.hourly import LARGEST_VALUE, VARIABLE_BITS, Hourly, packed, slot
from protocols.records.read.clock import Clock
from protocols.records.read.file_format import FileFormat
from protocols.records.read.headers import column, folded, matching
from protocols.records.read.times import BLANK, OFFSET, parse_times, stated_unit

WEEK_SECONDS = 7 * 86_400
PEAK_BYTES_AN_EVENT = 80  # with room for the rest of the program


def read_events(
    sources: Sequence[EventTable | Path | pd.DataFrame],
    records: pd.DataFrame,
    settings: EventSettings,
    *,
    record: str,
    patient: str | None = None,
    static: Sequence[str] = (),
    source: str = "the records",
    faults: list[Fault] | None = None,
) -> tuple[Hourly, list[str]]:
    """Each record's hourly means, and notes on what was left out, for the data's owner alone.

    An event that cannot be placed is left out, and its record is reported to `faults`.

    Example:
        >>> stays = pd.DataFrame({"stay": [7]})
        >>> events = pd.DataFrame({"stay": 7, "hours": [0.1, 0.9, 30], "pulse": [60, 80, 200]})
        >>> read_events([events], stays, EventSettings(), record="stay")[0].means
        array([70.], dtype=float32)
    """
    reader, static = _Reader(settings, len(records)), [*static, *records.columns]
    stays: dict[tuple[str, str, str | None], Stays] = {}
    found: list[Fault] = []
    unfit: Unread = []
    for given in sources:
        tables = (
            [given]
            if isinstance(given, EventTable)
            else event_tables(given, FileFormat(), id_column=record)
        )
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
            found += reader.faults(table.name)
    if unfit:
        found += unread_faults(unfit, identifiers(column(records, record, source)))
    if faults is None:
        raise_faults(found)
    else:
        faults += found
    hourly = reader.hourly(len(records))
    return hourly, reader.notes(hourly, source)


class _Reader:
    """Keeps twelve bytes for each event inside a window, and counts the others."""

    def __init__(self, settings: EventSettings, records: int) -> None:
        self.settings, self.variable_of = settings, settings.variable_of
        self.conversions = {folded(code): each for code, each in settings.convert.items()}
        self.missing = settings.not_measured
        self.variables: dict[str, int] = {}
        self.codes: dict[str, tuple[int, float, float]] = {}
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

    def add(
        self, chunk: pd.DataFrame, table: EventTable, layout: Layout, clock: Clock, stays: Stays
    ) -> None:
        if layout.time is None:
            self._add_untimed(chunk, layout, stays, table.name)
            return
        unread: list[Fault] = []
        times = parse_times(chunk[layout.time], clock, table.name, unread)
        faulty = np.any([np.zeros(len(chunk), bool), *(each.rows for each in unread)], axis=0)
        if table.untimed == "blank" and (blank := (times.kinds == BLANK) & ~faulty).any():
            self._add_untimed(chunk[blank], layout, stays, table.name)
            chunk, times, faulty = chunk[~blank], times[~blank], faulty[~blank]
        settings, unplaced = self.settings, list[Fault]()
        matched, early, inside = np.zeros((3, len(chunk)), bool)
        for rows, record in stays.pairs(chunk, table.name):
            own, seen = times[rows], len(unplaced)
            seconds = stays.seconds(record, own, table.name, unplaced)
            for marked in (faulty[rows], *(each.rows for each in unplaced[seen:])):
                self.faulty[record[marked]] = True
            if not stated_unit(layout.time, clock):
                late = np.where(np.abs(own.seconds) > WEEK_SECONDS, 1, -1) * (own.kinds == OFFSET)
                self.past_a_week += np.bincount(record, late, self.records)
                self.unitless = layout.time
            hour = np.floor(np.round(seconds - 3600 * settings.opens, 3) / 3600)
            kept = (hour >= -settings.lookback) & (hour < settings.window)
            matched[rows] = inside[rows[kept]] = early[rows[hour < -settings.lookback]] = True
            self._keep(chunk.iloc[rows[kept]], layout, record[kept], hour[kept].astype(np.int64))
        self.problem = self.problem or next((each.text for each in unread + unplaced), "")
        timed = matched & ~np.isnan(times.seconds)
        reasons = {
            "belong to no record here": ~matched,
            "have no time": matched & ~timed,
            "come before the window and its look-back": early & ~inside,
            "come after the window": timed & ~early & ~inside,
        }
        self.rows.update({reason: int(rows.sum()) for reason, rows in reasons.items()})

    def faults(self, source: str) -> list[Fault]:
        """Return the faults of the table that was just added, by record, and begin another."""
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
            self._keep(chunk.iloc[rows], layout, record, np.zeros(len(rows), np.int64))
        self.rows["belong to no record here"] += int((~matched).sum())

    def _keep(self, events: pd.DataFrame, layout: Layout, record: Ints, hour: Ints) -> None:
        slots = slot(hour) - slot(-self.settings.lookback)
        for at, variable, value in self._measurements(events, layout):
            self.keys.append(packed(record[at], variable, slots[at]))
            self.values.append(value.clip(-LARGEST_VALUE, LARGEST_VALUE).astype(np.float32))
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
                values = self._numbers(events[name])
                rows = np.flatnonzero(~np.isnan(values))
                yield rows, np.full(len(rows), variable), values[rows] * multiply + add
        if layout.variable:
            codes = distinct(events[layout.variable], keep_zeros=bool(layout.prefix))
            unnamed = np.array([not code for code in codes.spellings])
            self.rows["name no variable"] += int(codes.counts[unnamed].sum())
            named = [self._code(code and layout.prefix + code) for code in codes.spellings]
            variables, multiply, add = np.array(named).T
            rows = np.flatnonzero((variables >= 0)[codes.places])
            code, values = codes.places[rows], np.full(len(rows), np.nan)
            if layout.value:
                values = self._numbers(events[layout.value].iloc[rows])
            yield rows, variables.astype(np.int64)[code], values * multiply[code] + add[code]

    def _numbers(self, cells: pd.Series) -> Floats:
        values = numbers_or_truths(cells, self.missing)
        if not pd.api.types.is_numeric_dtype(cells.dtype):
            for spelling, count in unread(cells, values, self.missing).items():
                self.unread[spelling if len(self.unread) < 1000 else "…"] += count
        return values

    def _code(self, spelling: str) -> tuple[int, float, float]:
        """The number of a code's variable, or -1 if it is not wanted, and its conversion."""
        if spelling not in self.codes:
            settings, code = self.settings, folded(spelling)
            name = self.variable_of.get(code, code)
            wanted = name and matching([name], settings.variables or ["*"])
            number = self.variables.setdefault(name, len(self.variables))
            check_limit(len(self.variables), 1 << VARIABLE_BITS, "distinct event codes")
            if not wanted or matching([name, code], settings.ignore_variables):
                number = -1
            conversion = self.conversions.get(code) or Conversion()
            self.codes[spelling] = number, conversion.multiply, conversion.add
        return self.codes[spelling]
