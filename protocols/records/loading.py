"""The one way from files to a study's records: read, map to the study's terms, and select.

The study's `Encoding` then turns the records into features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.cells import check_unrounded, distinct
from protocols.records.check.rows import check_first_row, without_totals
from protocols.records.events.joining import record_column, with_events
from protocols.records.events.tables import event_tables
from protocols.records.images.pictures import ImageFiles, Pictures, image_column
from protocols.records.mapping import in_study_terms, with_gaps
from protocols.records.outcome import Outcome
from protocols.records.read.headers import find, folded, matching
from protocols.records.read.joins import join_tables
from protocols.records.read.numbers import NumberTypes
from protocols.records.records import Records, Source
from protocols.records.select.timeline import timeline_records
from protocols.records.settings import LocalColumn, Reading, Sources

Role = Literal["hospital", "pool", "test", "new"]
Events = Path | str | pd.DataFrame | Sequence[Path | str | pd.DataFrame]

ARCHIVE_PARTS = {"hospital": "train", "pool": "val", "test": "test", "new": "test"}


class Table(NamedTuple):
    """A table to load. `name` stands for a DataFrame in messages.

    An archive of images in parts gives the part that suits the `role`, or all if `whole`.
    """

    given: Source
    role: Role
    name: str = "The table"
    whole: bool = False
    numbers: NumberTypes | None = None

    @property
    def path(self) -> Path | None:
        return Path(self.given) if isinstance(self.given, str | Path) else None


def load_records(
    given: Source,
    reading: Reading,
    *,
    role: Role,
    name: str = "The table",
    sources: Sources | None = None,
    observer: Observer | None = None,
    columns: Mapping[str, LocalColumn] | None = None,
    events: Events | None = None,
) -> Records:
    """`load_tables` for one table."""
    return load_tables(
        [Table(given, role, name)],
        reading,
        sources,
        observer=observer,
        columns=columns,
        events=events,
    )[0]


def load_tables(
    tables: Sequence[Table],
    reading: Reading,
    sources: Sources | None = None,
    *,
    observer: Observer | None = None,
    columns: Mapping[str, LocalColumn] | None = None,
    events: Events | None = None,
) -> list[Records]:
    """Each table as a study reads it.

    `sources` and `columns` describe this machine's files, and `events` stands in for those of
    `sources`. A hospital's and a test set's rows are filtered by the cohort rules; a pool's and new
    ones are all kept. What the `observer` hears has exact counts, and is for the data's owner alone.
    """
    sources, observer, columns = sources or Sources(), observer or Observer(), columns or {}
    reading = reading.model_copy(update={"series": reading.series.as_spelt(sources.local)})
    parts = []
    for table, joins in zip(tables, _joins(tables, sources.join), strict=True):
        own = sources.model_copy(update={"join": joins})
        records = _read(table, reading, own, _own_name(reading.patient, columns), observer)
        parts.append(_with_images(in_study_terms(records, columns), table, reading, sources))
    parts = _with_events(parts, tables, reading, sources, events, observer)
    return [
        _in_cohort(_derived(records, table.role, reading, observer), table.role, reading, observer)
        for records, table in zip(parts, tables, strict=True)
    ]


def in_terms_of(records: Records, reading: Reading, columns: Mapping[str, LocalColumn]) -> Records:
    """New records that are already loaded, with the mappings and the derived columns applied."""
    return _derived(in_study_terms(records, columns), "new", reading, Observer())


def _own_name(name: str | None, columns: Mapping[str, LocalColumn]) -> str | None:
    """What this machine's files call one of the study's columns."""
    return {folded(key): own.source for key, own in columns.items()}.get(folded(name)) or name


def _beside(tables: Sequence[Table], files: Sequence[object]) -> list[list[int]]:
    """For each table, which files lie in its folder, and in no other table's folder below that."""
    folders = [table.path and table.path.resolve().parent for table in tables]
    homes = [
        next((folder for folder in file.resolve().parents if folder in folders), None)
        if isinstance(file, Path)
        else None
        for file in files
    ]
    return [[at for at, home in enumerate(homes) if home and home == own] for own in folders]


def _joins(tables: Sequence[Table], files: Sequence[Path]) -> list[Sequence[Path]]:
    """A table with files in its own folder does not take those in another table's."""
    beside = _beside(tables, files)
    placed = {at for own in beside for at in own}
    return [
        [file for at, file in enumerate(files) if not own or at in own or at not in placed]
        for own in beside
    ]


def _read(
    table: Table, reading: Reading, sources: Sources, patient: str | None, observer: Observer
) -> Records:
    """The table under its own column names, with the tables that are joined to it."""
    if isinstance(table.given, Records):
        records = table.given
    elif reading.cohort.from_events:
        if table.path is None:
            raise InputError("This study makes its records from events. Give their file or folder.")
        records = timeline_records(
            table.path,
            reading.cohort,
            reading.series,
            sources,
            patient=patient or "",
            label=(reading.label or "outcome") if table.role in ("hospital", "test") else None,
            censored=reading.censored,
            observer=observer,
        )
    else:
        part = None if table.whole else ARCHIVE_PARTS[table.role]
        records = Records.load(
            table.given,
            name=table.name,
            saved_as=sources,
            part=part,
            id_column=patient,
            numbers=table.numbers,
        )
        check_first_row(records)
        records = without_totals(records, patient, observer)
    if sources.join:
        joined = join_tables(
            records.table,
            sources.join,
            sources,
            patient=patient,
            private=table.role == "hospital",
            source=records.source,
            observer=observer,
        )
        records = replace(records, table=joined)
    if patient and records.has(patient) and table.role != "new":
        check_unrounded(records.column(patient), records.source)
    return records


def _with_images(records: Records, table: Table, reading: Reading, sources: Sources) -> Records:
    if records.pictures is not None or reading.kind not in (None, "images"):
        return records
    named = reading.images.image_column
    if named is None or (reading.kind and not records.has(named)):
        ignored = matching(records.table.columns, reading.ignore)
        named = image_column(records.table.drop(columns=ignored), records.source)
    if named is None:
        return records
    folder = sources.image_folder or (table.path.parent if table.path else Path())
    return replace(
        records, pictures=Pictures.of(ImageFiles(records.column(named), folder.resolve()))
    )


def _with_events(
    parts: list[Records],
    tables: Sequence[Table],
    reading: Reading,
    sources: Sources,
    events: Events | None,
    observer: Observer,
) -> list[Records]:
    given = [events] if isinstance(events, Path | str | pd.DataFrame) else events or sources.events
    timed = [Path(each) if isinstance(each, str) else each for each in given]
    if reading.cohort.from_events:
        timed = [*filter(None, (table.path for table in tables)), *timed]
    files = _once([*timed, *sources.code_lists])
    if not files:
        return parts
    if reading.kind not in (None, "events"):
        raise InputError("This study has no time series. Leave out --events and --code-list.")
    if any(records.pictures is not None for records in parts):
        raise InputError("A study reads events or images, not both. Leave one out.")
    record, listed = record_column(reading.series, reading.patient), len(_once(timed))
    own_files = _beside(tables, files)
    if sum(map(len, own_files)) != len(files):  # some file is several tables' or nobody's
        own_files = []
    return with_events(
        parts,
        [
            event_tables(
                each, sources, id_column=record, patient=reading.patient, code_list=at >= listed
            )
            for at, each in enumerate(files)
        ],
        reading.series,
        patient=reading.patient,
        own_files=own_files,
        observer=observer,
    )


def _once(files: Sequence[Path | pd.DataFrame]) -> list[Path | pd.DataFrame]:
    """Without a second mention of a path, whose events would count twice."""
    return list({e.resolve() if isinstance(e, Path) else id(e): e for e in files}.values())


def _derived(records: Records, role: Role, reading: Reading, observer: Observer) -> Records:
    """With the derived columns, and with the outcome blank where it holds a code for missing.

    Formulas see such codes as blank too, but the columns that they read stay as they are, so that
    a study cannot blank one patient's id or hide a column from the hospital's checks.
    """
    label, rules = reading.label or "", reading.cohort
    known = with_gaps(records, reading.missing)
    known = rules.derived(known, reading.series, observer, partial=role != "hospital")
    ruled = {folded(name) for name in [*rules.formula_columns, *rules.outcome_columns]}
    outcome = [n for n in reading.missing if n == label or folded(n) not in ruled]
    changed = [n for n in [*rules.derive, *outcome] if known.has(n)]
    if ids := reading.patient and find(known.table, reading.patient):
        changed = [n for n in changed if find(known.table, n) != ids]
    derived = records.with_columns({name: known.column(name) for name in changed})
    if role == "pool" and derived.has(label) and not records.has(label):
        raise InputError(
            f"{records.source} holds {', '.join(rules.sources(label))}, from which the label "
            "follows. The pool is not protected, so it must be unlabeled: remove the outcome."
        )
    if (
        reading.outcome
        and (len(reading.outcome.classes) > 1 or reading.outcome.multi_label)
        and derived.has(label)
        and not records.has(label)
    ):
        return derived.with_columns(
            {label: _within_classes(derived.column(label), reading.outcome)}
        )
    return derived


def _within_classes(labels: pd.Series, outcome: Outcome) -> pd.Series:
    """A derived label that is none of the classes is no label. It must not be a fault."""

    def known(spelling: str) -> bool:
        try:
            return bool(outcome.read(pd.Series([spelling]), "")[0][0])
        except InputError:
            return False

    spelt = distinct(labels)
    return labels.where(np.array([known(each) for each in spelt.spellings])[spelt.places])


def _in_cohort(records: Records, role: Role, reading: Reading, observer: Observer) -> Records:
    if role in ("pool", "new"):
        return records
    rules = (
        reading.cohort if role == "hospital" else reading.cohort.within(records, reading.patient)
    )
    if rules != reading.cohort:
        observer.notice(
            f"{records.source} lacks the columns of some cohort rules; they are skipped."
        )
    rows, notes = rules.members(
        with_gaps(records, reading.missing),
        observer,
        patient=reading.patient,
        series=reading.series,
    )
    # In a drafted study, a hospital with nobody in the cohort takes part like any other.
    if not len(rows) and not (role == "hospital" and reading.kind):
        raise InputError(f"{notes[0]} None is left. Check the cohort rules, and their units.")
    for note in notes:
        observer.notice(note)
    return records if len(rows) == len(records) else replace(records.take(rows), unfiltered=records)
