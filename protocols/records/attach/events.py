"""Giving each of several tables of records its own events."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.cells import identifiers
from protocols.records.events.layout import first_of
from protocols.records.events.reading import read_events
from protocols.records.events.settings import AGE, STARTS, EventSettings
from protocols.records.events.tables import EventTable, event_tables
from protocols.records.faults import Fault
from protocols.records.read import meds
from protocols.records.read.headers import folded, names_a_record
from protocols.records.read.joins import files_beside
from protocols.records.records import Records
from protocols.records.settings import Reading, Sources


def with_events(
    tables: Sequence[Records],
    paths: Sequence[Path | None],
    timed: Sequence[Path | pd.DataFrame],
    reading: Reading,
    sources: Sources,
    *,
    private: Sequence[bool],
    observer: Observer,
    faults: Sequence[list[Fault]],
) -> list[Records]:
    """Each table with the hourly means of its `timed` events and code lists, and its own `faults`.

    A file is read once for all the tables that it serves. Any file may hold any table's events,
    unless tables share ids. Then each takes those in the folder of its path, or else one file
    each, in order. MEDS gives each record an age, and its splits say who stays in a `private` table.
    """
    if reading.kind not in (None, "events"):
        raise InputError("This study has no time series. Leave out --events and --code-list.")
    if any(records.pictures or records.arrays for records in tables):
        raise InputError("A study reads events or images or arrays, not both. Leave one out.")
    settings, patient = reading.series, reading.patient
    if not (record := settings.record or patient):
        raise InputError(
            "Name the column that joins events to records, with --record or --patient."
        )
    given, listed = _once([*timed, *sources.code_lists]), len(_once(timed))
    files = [
        event_tables(
            each,
            sources,
            id_column=record,
            patient=patient,
            zone=settings.timezone,
            code_list=at >= listed,
        )
        for at, each in enumerate(given)
    ]
    own_files = files_beside(paths, given)
    static = [str(name) for each in tables for name in each.table.columns]
    keys = [_keys(each, settings, record, patient, files) for each in tables]
    joins: dict[tuple[str, ...], tuple[list[int], Sequence[int]]] = {}
    if not (shared := _shared_id(keys, record) if tables[1:] else None):
        for at, own in enumerate(keys):
            joins.setdefault(tuple(own.columns), ([], range(len(files))))[0].append(at)
    elif all(own_files) and sum(map(len, own_files)) == len(files):  # Each file is one table's.
        joins = {(str(at),): ([at], own) for at, own in enumerate(own_files)}
    elif len(files) == len(tables):
        observer.notice("Tables share ids, so each takes one file of events, in the order given.")
        joins = {(str(at),): ([at], [at]) for at in range(len(files))}
    else:
        raise InputError(
            f"{record} {shared!r} occurs in more than one table, so its events cannot be placed. "
            "Make the ids distinct, keep each table in a folder with its own events, or give "
            f"--events {len(tables)} times: once for each table of records in order, then for the "
            "pool and the test set."
        )
    joined = list(tables)
    for places, chosen in joins.values():
        stays = pd.concat([keys[at] for at in places], ignore_index=True)
        standard = [given[at] for at in chosen if any(table.meds for table in files[at])]
        ages = np.full(len(stays), np.nan) if standard and reading.qualified else None
        hourly, notes, found = read_events(
            [table for at in chosen for table in files[at]],
            stays,
            settings,
            record=record,
            patient=patient if patient in stays else None,
            static=static,
            source=" and ".join(tables[at].source for at in places)
            if not places[3:]
            else "the records",
            qualified=reading.qualified,
            ages=ages,
        )
        for note in notes:
            observer.notice(note)
        ends = np.cumsum([len(tables[at]) for at in places])
        for at, end in zip(places, ends, strict=True):
            rows = np.arange(end - len(tables[at]), end)
            joined[at] = replace(tables[at], hourly=hourly[rows] if places[1:] else hourly)
            faults[at].extend(fault[rows] for fault in found)
            if ages is not None and not tables[at].has(AGE):
                joined[at] = joined[at].with_columns(
                    {AGE: pd.Series(ages[rows], tables[at].table.index)}
                )
            if private[at] and standard:
                kept = _in_the_splits(joined[at], patient or record, standard, sources, observer)
                joined[at], faults[at][:] = joined[at].take(kept), [f[kept] for f in faults[at]]
    return joined


def _in_the_splits(
    records: Records,
    patient: str,
    datasets: Sequence[Path | pd.DataFrame],
    sources: Sources,
    observer: Observer,
) -> Ints:
    """Return the rows of the subjects whom the splits of these MEDS datasets leave to learn from."""
    ids = identifiers(records.column(first_of(records.table, [meds.SUBJECT]) or patient))
    others = (meds.left_out(each, sources.splits) for each in datasets if isinstance(each, Path))
    kept = np.flatnonzero(~ids.isin(set().union(*others)))
    if len(kept) < len(records):
        observer.notice(
            f"{records.source}: left out {len(records) - len(kept):,} rows whose MEDS split is "
            + (
                f"not {' or '.join(sources.splits)}."
                if sources.splits
                else "held_out. --split chooses others."
            )
        )
    return kept


def _once(files: Sequence[Path | pd.DataFrame]) -> list[Path | pd.DataFrame]:
    """Without a second mention of a path, whose events would count twice."""
    return list({e.resolve() if isinstance(e, Path) else id(e): e for e in files}.values())


def _keys(
    records: Records,
    settings: EventSettings,
    record: str,
    patient: str | None,
    files: Sequence[Sequence[EventTable]],
) -> pd.DataFrame:
    """The columns that place an event, as text, so that tables of any format can be stacked."""
    start = settings.start or first_of(records.table, STARTS)
    tables = [table for each in files for table in each]
    stays = [name for table in tables for name in table.own.on]
    if any(table.code_list for table in tables):
        stays += filter(names_a_record, records.table.columns)
    wanted = filter(None, (record, patient if records.has(patient) else None, start, *stays))
    names = {folded(name): name for name in reversed(list(wanted))}.values()
    return pd.DataFrame({name: identifiers(records.column(name)) for name in names})


def _shared_id(keys: Sequence[pd.DataFrame], record: str) -> str | None:
    ids = pd.concat([each[record].drop_duplicates() for each in keys])
    return next(iter(ids[ids.duplicated() & (ids != "")]), None)
