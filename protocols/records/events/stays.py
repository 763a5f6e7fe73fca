"""Which stay an event belongs to, and how far into that stay it came."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.records.cells import check_unrounded, identifiers
from protocols.records.events.layout import Layout, first_of
from protocols.records.events.settings import END, ENTRY_TIME, STARTS, EventSettings
from protocols.records.faults import Fault, report
from protocols.records.read.clock import SECONDS
from protocols.records.read.headers import column, folded
from protocols.records.read.times import BLANK, LOCAL, OFFSET, Times, parse_times

INFANCY = 2  # years


def age_in_years(seconds: Floats) -> Floats:
    """Return ages to a tenth of a year, and an infant's to under a day. None is below 0."""
    years = np.maximum(seconds, 0) / SECONDS["years"]
    return np.where(years < INFANCY, np.round(years, 3), np.round(years, 1))


class Starts:
    """When each stay began. Unless a column is named, an offset counts from 0, and a date from the
    column with a usual name for an admission or a MEDS prediction time, which makes it `predicted`."""

    def __init__(self, records: pd.DataFrame, settings: EventSettings, source: str) -> None:
        self._named, self._unread = bool(settings.start), list[Fault]()
        self._column, self.predicted = None, False
        if name := settings.start or first_of(records, STARTS):
            start = parse_times(column(records, name, source), settings, source, self._unread)
            self.predicted = folded(name) == END
            closes = 3600 * settings.closes if self.predicted else 0
            self._column = Times(start.seconds - closes, start.kinds)

    def of(self, record: Ints, times: Times, faults: list[Fault] | None) -> Times:
        """The origin of each time, which is one of that `record`'s. Its own kind decides."""
        origins = Times(np.zeros(len(record)), np.full(len(record), OFFSET))
        named = (times.kinds >= LOCAL) | self._named
        if self._column and named.any():
            own = self._column[record[named]]
            origins.seconds[named], origins.kinds[named] = own.seconds, own.kinds
            for fault in self._unread:
                report(faults, fault.text, fault.rows[record] & named)
        return origins


class Stays:
    """The records, ready to be matched with one table of events.

    Several stays may share an id, if they are one patient's and have their own start times.
    """

    def __init__(
        self,
        records: pd.DataFrame,
        layout: Layout,
        settings: EventSettings,
        *,
        patient: str | None,
        source: str,
    ) -> None:
        record = layout.joins
        self.layout, self.settings = layout, settings
        self.record, self.source, self.starts = record, source, Starts(records, settings, source)
        ids = identifiers(column(records, record, source))
        self.blank = np.asarray(ids == "")
        owners = identifiers(column(records, patient, source)) if patient else None
        if layout.patient and owners is not None:
            ids = owners + "\x1f" + ids
        if self.blank.any():  # Each gets an id that no event has.
            ids = ids.mask(self.blank, "\x1f" + pd.Series(ids.index, ids.index).astype("str"))
        group, distinct = pd.factorize(ids)
        self.ids = pd.Index(distinct, dtype=object)
        self.order = np.argsort(group, kind="stable")
        self.sizes = np.bincount(group)
        self.several = self.sizes[group] > 1
        self.firsts = np.cumsum(self.sizes) - self.sizes
        owner = np.arange(len(ids)) if owners is None else pd.factorize(owners)[0]
        shared = owner != owner[self.order[self.firsts]][group]
        if shared.any():
            raise InputError(
                f"In {source}, {record} {ids.to_numpy()[shared][0]!r} is not one patient's alone, "
                "so its events cannot be placed. Give every stay an id of its own, or name the "
                "patient column with --patient and add it to the events."
            )

    def pairs(self, events: pd.DataFrame, source: str) -> Iterator[tuple[Ints, Ints]]:
        """Rows of `events` and their records: first for each id's first stay, then its second."""
        group = self._groups(events, source)
        rows, rank = np.flatnonzero(group >= 0), 0
        while len(rows):
            yield rows, self.order[self.firsts[group[rows]] + rank]
            rank += 1
            rows = rows[self.sizes[group[rows]] > rank]

    def seconds(self, record: Ints, times: Times, source: str, faults: list[Fault]) -> Floats:
        """Return how long after the start of its `record` each event came, or NaN."""
        start = self.starts.of(record, times, faults)
        counted = (start.kinds != OFFSET) | (not self.settings.start)
        unplaced = self.several[record] & (times.kinds == OFFSET) & counted
        report(
            faults,
            f"{self.source} has several stays for one {self.record!r}, and {source} does not say "
            "which an event belongs to. Name a column of stay ids with --record, or, as for "
            "rolling windows, name each row's own start time with --start.",
            unplaced,
        )
        unknown = start.kinds == BLANK
        if self.settings.start != ENTRY_TIME:  # That is blank for those who never enter the cohort.
            report(
                faults,
                f"Some rows of {self.source} have no start time, so their window is unknown. Fill "
                "it in, or remove those rows.",
                unknown & (times.kinds != BLANK),
            )
        seconds = times.since(start, f"{source} and {self.source}", faults)
        return np.where(unplaced | unknown, np.nan, seconds)

    def _groups(self, events: pd.DataFrame, source: str) -> Ints:
        places, values = pd.factorize(events[self.layout.record], use_na_sentinel=False)
        check_unrounded(pd.Series(values, name=self.layout.record), source)
        ids = identifiers(pd.Series(values))
        if self.layout.patient:
            owner, owners = pd.factorize(events[self.layout.patient], use_na_sentinel=False)
            places, pairs = pd.factorize(owner * len(ids) + places)
            owner_ids = identifiers(pd.Series(owners)).take(pairs // len(ids))
            ids = owner_ids + "\x1f" + ids.take(pairs % len(ids)).array
        return np.asarray(self.ids.get_indexer(pd.Index(ids, dtype=object)))[places]
