"""Offsets and timestamps. Each cell is parsed on its own, under a `Clock` fixed beforehand."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from protocols.arrays import Bools, Floats, Ints
from protocols.records.cells import MISSING, as_text, numbers, respelt, unpacked
from protocols.records.faults import Ambiguous, Fault, report
from protocols.records.read.clock import SECONDS
from protocols.records.read.clock import Clock as Clock

BLANK, OFFSET, LOCAL, ZONED = range(4)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_UNIT_WORDS = {
    "seconds": {"sec", "secs", "second", "seconds"},
    "minutes": {"min", "mins", "minute", "minutes"},
    "hours": {"hr", "hrs", "hour", "hours"},
    "days": {"day", "days"},
}
_NO_TIME = sorted({*MISSING, "inf", "-inf"})
_ZONED_SECONDS = (-6.2e10, 2.53e11)  # the years 5 to 9987
_ELAPSED = (
    r"^(?:(?P<before>-?)(?P<days>\d{1,6}) days?,? ?)?"  # as Python and pandas write durations
    r"(?:(?P<sign>[-+]?)(?P<hour>\d{1,6}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?)?$"
)
_STAMP = (
    r"^(?P<a>\d{1,4}|[a-z]{3,9})(?P<mark>[-/. ]*)(?P<b>\d{1,2}|[a-z]{3,9})[-/., ]+(?P<c>\d{1,4})"
    r"(?:[t ,:]+(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?"
    r"(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|(?P<sign>[-+])(?P<ahead>\d\d):?(?P<more>\d\d)?)?)?$"
)


@dataclass(frozen=True)
class Times:
    """A column of times. `kinds` says what each is: BLANK, an OFFSET, or a LOCAL or ZONED timestamp.

    `seconds` counts from the start of the stay for an offset, and from 1970 for a timestamp.
    """

    seconds: Floats
    kinds: Ints

    def __getitem__(self, rows: Ints | Bools) -> "Times":
        return Times(self.seconds[rows], self.kinds[rows])

    def since(self, start: "Times", names: str, faults: list[Fault] | None = None) -> Floats:
        """Seconds after `start`, or NaN. An offset already counts from a start that is a date."""
        counted = (self.kinds == OFFSET) & (start.kinds != OFFSET)
        clash = (self.kinds != start.kinds) & (self.kinds >= LOCAL) & (start.kinds != BLANK)
        report(
            faults,
            f"{names}: a date cannot be counted from a number. Name the records' column of "
            "admission dates with --start.",
            clash & (start.kinds == OFFSET),
        )
        report(
            faults,
            f"{names}: some times name their time zone and others do not. Give the zone of "
            "those that do not, for example --timezone Europe/London.",
            clash & (start.kinds != OFFSET),
        )
        seconds = np.round(self.seconds - np.where(counted, 0, start.seconds), 3)
        return np.where(clash, np.nan, seconds)


def parse_times(
    cells: pd.Series, clock: Clock, source: str, faults: list[Fault] | None = None
) -> Times:
    """A column's times. A cell that is not a time is blank, and is reported to `faults`."""
    cells = unpacked(cells)
    unit = SECONDS[stated_unit(str(cells.name), clock) or "hours"]
    pattern = "%" in (clock.dates or "")
    mixed = cells.dtype == object or isinstance(cells.dtype, pd.CategoricalDtype)
    typed = None if mixed else pa.array(cells)
    if typed is not None and pa.types.is_temporal(typed.type):
        found = _typed(typed)
    elif pd.api.types.is_any_real_numeric_dtype(cells.dtype) and not pattern:
        found = _known(numbers(cells) * unit, OFFSET)
    else:
        text = pc.cast(as_text(cells), pa.string())
        careful = pattern or mixed  # a formula can make any mix of spellings
        quick = None if careful else _uniform(pc.if_else(pc.equal(text, ""), None, text), unit)
        found = quick or _spelt(text, unit, clock, f"Column {cells.name!r} of {source}", faults)
    return in_zone(found, clock.timezone)


def as_column(times: Times) -> pd.Series:
    """Return times as text that `parse_times` reads back, each in its own kind."""
    column = pd.Series("", range(len(times.kinds)), dtype="str")
    spans = pd.Series(np.round(1e3 * times.seconds.clip(-1e10, 1e10)).astype("m8[ms]"))
    stamps = pd.Series(np.round(1e3 * times.seconds.clip(*_ZONED_SECONDS)).astype("M8[ms]"))
    for kind, own in ((OFFSET, spans), (LOCAL, stamps), (ZONED, stamps.dt.tz_localize("UTC"))):
        column = column.mask(rows := times.kinds == kind, respelt(own.where(rows), str))
    return column


def stated_unit(column: str, clock: Clock) -> str | None:
    """The unit of plain numbers that a column's name gives, or else the clock."""
    words = set(re.findall("[a-z]+", column.casefold()))
    return next((u for u, names in _UNIT_WORDS.items() if words & names), clock.time_unit)


def _known(seconds: Floats, kind: int | Ints) -> Times:
    known = np.isfinite(seconds)
    return Times(np.where(known, seconds, np.nan), np.where(known, kind, BLANK).astype(np.int8))


def _floats(values: pa.Array) -> Floats:
    return np.asarray(pc.cast(values, pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _typed(values: pa.Array) -> Times:
    if pa.types.is_time(values.type):  # how a spreadsheet stores 07:30 after admission
        ticks, kind = pc.cast(values, pa.time64("us"), safe=False), OFFSET
    elif pa.types.is_duration(values.type):
        ticks, kind = pc.cast(values, pa.duration("us"), safe=False), OFFSET
    else:
        zone = getattr(values.type, "tz", None)
        ticks = pc.cast(values, pa.timestamp("us", zone), safe=False)
        kind = ZONED if zone else LOCAL
    return _known(_floats(pc.cast(ticks, pa.int64())) / 1e6, kind)


def _uniform(text: pa.Array, unit: int) -> Times | None:
    """What `_spelt` gives, sooner, where all cells are plain numbers or all are ISO 8601."""
    for kind in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            pc.cast(text[:16], kind)
            cast = pc.cast(text, kind)
        except pa.ArrowInvalid:
            continue
        found = _known(_floats(cast) * unit, OFFSET) if kind == pa.float64() else _typed(cast)
        return found if (found.kinds == BLANK).sum() == text.null_count else None
    return None


def _spelt(
    text: pa.Array, unit: int, clock: Clock, where: str, faults: list[Fault] | None
) -> Times:
    text = pc.fill_null(text, "")
    spellings = pc.unique(text)
    trimmed = pc.utf8_trim_whitespace(spellings)
    tidy = pc.replace_substring_regex(pc.utf8_lower(trimmed), r"\s+", " ")
    stamps, zoned, ambiguous = _stamps(tidy, clock.dates)
    if clock.dates and "%" in clock.dates:
        given = pd.to_datetime(trimmed.to_pandas(), format=clock.dates, errors="coerce", utc=True)
        formatted = _typed(pa.array(given)).seconds
        # Whatever the format, pandas reads these two words as the present moment.
        formatted[np.asarray(pc.is_in(tidy, pa.array(["now", "today"])))] = np.nan
        if "%f" in clock.dates:  # one cell with nanoseconds would put these out of pandas's range
            formatted[np.abs(formatted) > 9.2e9] = np.nan
        zoned = np.where(np.isnan(formatted), zoned, "%z" in clock.dates.lower())
        stamps = np.where(np.isnan(formatted), stamps, formatted)
    found, rest = _known(stamps, np.where(zoned, ZONED, LOCAL)), np.isnan(stamps)
    others = tidy.filter(rest)
    elapsed = pc.extract_regex(pc.if_else(pc.equal(others, ""), None, others), _ELAPSED)
    days = np.where(_is(elapsed, "before", "-"), -1, 1) * _number(elapsed, "days")
    plain = numbers(pd.Series(others, dtype=pd.ArrowDtype(pa.string()))) * unit
    offsets = _known(np.fmin(86_400 * days + _sign(elapsed) * _time_of_day(elapsed), plain), OFFSET)
    found.seconds[rest], found.kinds[rest] = offsets.seconds, offsets.kinds
    unread = (found.kinds == BLANK) & ~np.asarray(pc.is_in(tidy, pa.array(_NO_TIME)))
    places = np.asarray(pc.index_in(text, spellings))
    causes = {
        Ambiguous: "whose day and month could be either way round. Give --dates day-first or "
        "--dates month-first.",
        Fault: f"which is not a time{f' under --dates {clock.dates}' if clock.dates else ''}. Write a "
        "number of hours or a date like 2024-03-31 14:05, or give --dates a format such as "
        "'%Y%m%d %H%M'.",
    }
    for kind, cause in causes.items():
        if (own := unread & (ambiguous if kind is Ambiguous else ~ambiguous)).any():
            example = spellings[int(own.argmax())].as_py()
            report(faults, f"{where} holds {example!r}, {cause}", own[places], kind)
    return found[places]


def _number(parts: pa.Array, name: str) -> Floats:
    """A matched group as a number: 0 if it was left out, and NaN if it is a word or unmatched."""
    text = pc.struct_field(parts, name)
    text = pc.if_else(pc.less(text, "a"), pc.binary_join_element_wise("0", text, ""), None)
    return _floats(text)


def _is(parts: pa.Array, name: str, *spellings: str) -> Bools:
    return np.asarray(pc.is_in(pc.struct_field(parts, name), pa.array(spellings)))


def _has_four_digits(parts: pa.Array, name: str) -> Bools:
    matches = pc.match_substring_regex(pc.struct_field(parts, name), r"\d{4}")
    return np.asarray(pc.fill_null(matches, False))


def _sign(parts: pa.Array) -> Ints:
    return np.where(_is(parts, "sign", "-"), -1, 1)


def _time_of_day(parts: pa.Array) -> Floats:
    return 3600 * _number(parts, "hour") + 60 * _number(parts, "minute") + _number(parts, "second")


def _month(parts: pa.Array, name: str) -> Floats:
    start = pc.utf8_slice_codeunits(pc.struct_field(parts, name), 0, 3)
    return _floats(pc.index_in(start, pa.array(MONTHS))) + 1


def _stamps(text: pa.Array, order: str | None) -> tuple[Floats, Bools, Bools]:
    """Seconds since 1970, whether a zone was named, and whether day and month are in doubt."""
    text = pc.replace_substring_regex(text, r"^(\d\d)([a-z]{3})(\d\d)", r"\1 \2 \3")  # 31MAR2024
    text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d-\d\d[t ]\d\d)($|[-+z])", r"\1:00\2")
    parts = pc.extract_regex(text, _STAMP)
    a, b, c = (_number(parts, name) for name in "abc")
    long_a, long_c = (_has_four_digits(parts, name) for name in "ac")
    year_first, month_a, month_b = (a > 31) | long_a, _month(parts, "a"), _month(parts, "b")
    in_digits = ~year_first & np.isfinite(a + b)
    if order in ("day-first", "month-first"):
        swapped, ambiguous = in_digits & (order == "month-first"), np.zeros(len(a), bool)
    else:  # dots are only ever written day first
        swapped = in_digits & (b > 12) & ~_is(parts, "mark", ".")
        ambiguous = in_digits & (a <= 12) & (b <= 12) & (a != b) & ~_is(parts, "mark", ".")
    swapped |= np.isfinite(month_a)
    year = np.where(year_first, a, c)
    in_full = np.where(year_first, long_a, long_c) | (year >= 100)
    year += np.where(in_full, 0, np.where(year < 69, 2000, 1900))
    month = np.where(swapped, np.fmin(a, month_a), np.fmin(b, month_b))
    day = np.where(year_first, c, np.where(swapped, b, a))
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]")
    first, following = (m.astype("M8[D]").astype(np.int64) for m in (months, months + 1))
    time, halved = _time_of_day(parts), _is(parts, "half", "am", "pm")
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (time <= 86_400)
    time = np.where(halved, time % 43_200 + 43_200 * _is(parts, "half", "pm"), time)
    ahead = _sign(parts) * (3600 * _number(parts, "ahead") + 60 * _number(parts, "more"))
    # Whole microseconds, rounded once, give the very float that `_typed` does.
    seconds = ((first + day - 1) * 86_400e6 + (np.round(time * 1e6) - ahead * 1e6)) / 1e6
    real &= np.isfinite(year) & ~ambiguous & ~_is(parts, "mark", "")
    return np.where(real, seconds, np.nan), ~_is(parts, "zone", ""), ambiguous


def in_zone(found: Times, zone: str | None) -> Times:
    """Place local times in a zone. An hour that a clock change repeats or skips is the later one."""
    if zone is None:
        return found
    local, seconds = found.kinds == LOCAL, found.seconds.copy()
    # pandas follows a zone's rule past 2037, where Arrow's tables end. It stops at year 9999.
    places, minutes = pd.factorize((seconds[local].clip(*_ZONED_SECONDS) // 60).astype(np.int64))
    placed = pd.DatetimeIndex((60 * minutes).astype("M8[s]")).tz_localize(
        zone, ambiguous=np.zeros(len(minutes), bool), nonexistent="shift_forward"
    )
    utc = placed.tz_convert(None).to_numpy("M8[s]").astype(np.int64)
    seconds[local] += (utc - 60 * minutes)[places]
    return _known(seconds, np.where(local, ZONED, found.kinds))
