"""The one way from files to a study's records, in two stages.

First this machine loads its files under its own settings: it reads, joins and maps them. That may
refuse, and never loses a row in silence. Then the study views them: it attaches events, images or
arrays, derives columns and selects the cohort. The view is a total function of one patient's rows. It
raises only for what a header shows, or for ids that do not tell patients apart, and reports anything
else as a `Fault`. The study's `Encoding` then turns the records into features.

Joins, events, images and formulas are imported only for a study that has them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Ints
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.attach.arrays import with_arrays
from protocols.records.cells import check_unrounded
from protocols.records.check.rows import check_first_row, without_totals
from protocols.records.faults import Fault, raise_faults
from protocols.records.mapping import in_study_terms, with_gaps
from protocols.records.read.headers import find, folded
from protocols.records.records import Records, Source
from protocols.records.settings import LocalColumn, Reading, Sources

Role = Literal["hospital", "pool", "test", "new"]
Events = Path | str | pd.DataFrame | Sequence[Path | str | pd.DataFrame]

#: An image's place in its archive. It is added after the view, and never at a hospital.
NUMBER = "image_number"
ARCHIVE_PARTS = {"hospital": "train", "pool": "val", "test": "test", "new": "test"}


class Table(NamedTuple):
    """A table to load. `name` stands for a DataFrame in messages.

    An archive of images in parts gives the part that suits the `role`, or all if `whole`.
    """

    given: Source
    role: Role
    name: str = "The table"
    whole: bool = False

    @property
    def path(self) -> Path | None:
        return Path(self.given) if isinstance(self.given, str | Path) else None


class View(NamedTuple):
    """The `whole` table as a study sees it, the rows `kept` for its cohort, and their `faults`."""

    whole: Records
    kept: Bools
    faults: list[Fault]

    def take(self, rows: Ints) -> "View":
        return View(self.whole.take(rows), self.kept[rows], [each[rows] for each in self.faults])

    @property
    def cohort(self) -> Records:
        if self.kept.all():
            return self.whole
        return replace(self.whole.take(np.flatnonzero(self.kept)), unfiltered=self.whole)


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
    """Return each table's cohort, for someone who holds all the records and so stops at any fault.

    The arguments are those of `view_tables`.
    """
    views = view_tables(tables, reading, sources, observer=observer, columns=columns, events=events)
    raise_faults(fault for view in views for fault in view.faults)
    loaded = []
    for view, table in zip(views, tables, strict=True):
        # In a drafted study, a hospital with nobody in the cohort takes part like any other.
        if not view.kept.any() and not (table.role == "hospital" and reading.kind):
            raise InputError(
                f"{view.whole.source}: the cohort rules leave out all {len(view.whole):,} stays. "
                "None is left. Check the rules, and their units."
            )
        if _is_archive(table) and not view.whole.has(NUMBER):
            numbers = pd.Series(np.arange(len(view.whole)))
            view = view._replace(whole=view.whole.with_columns({NUMBER: numbers}))
        loaded.append(view.cohort)
    return loaded


def view_tables(
    tables: Sequence[Table],
    reading: Reading,
    sources: Sources | None = None,
    *,
    observer: Observer | None = None,
    columns: Mapping[str, LocalColumn] | None = None,
    events: Events | None = None,
) -> list[View]:
    """Load each table, and return the study's view of it.

    `sources` and `columns` describe this machine's files, and `events` stands in for those of
    `sources`. A hospital's and a test set's rows are filtered by the cohort rules; a pool's and new
    ones are all kept. What the `observer` hears has exact counts, and is for the data's owner alone.
    """
    sources, observer, columns = sources or Sources(), observer or Observer(), columns or {}
    if sources.local:
        reading = reading.model_copy(update={"series": reading.series.as_spelt(sources.local)})
    parts, patient = [], _own_name(reading.patient, columns)
    faults: list[list[Fault]] = [[] for _ in tables]
    for at, table in enumerate(_without_bare_arrays(tables, reading)):
        records = _read(table, reading, sources, patient, observer, faults[at])
        if sources.join:
            from protocols.records.read.joins import join_tables, own_joins

            joined = join_tables(
                records.table,
                own_joins([each.path for each in tables], sources.join)[at],
                sources,
                patient=patient,
                private=table.role == "hospital",
                source=records.source,
                observer=observer,
            )
            records = replace(records, table=joined)
        if patient and records.has(patient) and table.role != "new":
            check_unrounded(records.column(patient), records.source)
        records = in_study_terms(records, columns)
        if not records.attachments and reading.kind in (None, "images"):
            from protocols.records.attach.images import with_images

            folder = sources.image_folder or (table.path.parent if table.path else Path())
            records = with_images(records, folder, reading, faults[at])
        parts.append(records)
    parts = _with_events(parts, tables, reading, sources, events, observer, faults)
    if reading.kind in (None, "arrays"):
        parts = [each if each.attachments else with_arrays(each, reading) for each in parts]
    return [
        _view(records, table.role, reading, observer, own)
        for records, table, own in zip(parts, tables, faults, strict=True)
    ]


def in_terms_of(records: Records, reading: Reading, columns: Mapping[str, LocalColumn]) -> Records:
    """New records that are already loaded, with the mappings and the derived columns applied."""
    return _view(in_study_terms(records, columns), "new", reading, Observer(), []).whole


def _is_archive(table: Table) -> bool:
    return isinstance(table.given, np.ndarray) or str(table.path).lower().endswith(".npz")


def _without_bare_arrays(tables: Sequence[Table], reading: Reading) -> Iterator[Table]:
    """A NumPy array holds images, unless the study or another table has arrays."""
    beside = any(isinstance(each.given, Records) and each.given.arrays for each in tables)
    for table in tables:
        if isinstance(table.given, np.ndarray) and (beside or reading.kind == "arrays"):
            yield table._replace(given=Records.of_arrays({"arrays": table.given}, table.name))
        else:
            yield table


def _own_name(name: str | None, columns: Mapping[str, LocalColumn]) -> str | None:
    """What this machine's files call one of the study's columns."""
    return {folded(key): own.source for key, own in columns.items()}.get(folded(name)) or name


def _read(
    table: Table,
    reading: Reading,
    sources: Sources,
    patient: str | None,
    observer: Observer,
    faults: list[Fault],
) -> Records:
    """Return the table under its own column names."""
    if isinstance(table.given, Records):
        return table.given
    if reading.cohort.from_events:
        from protocols.records.timeline import timeline_records

        if table.path is None:
            raise InputError("This study makes its records from events. Give their file or folder.")
        return timeline_records(
            table.path,
            reading,
            sources,
            patient=patient or "",
            label=(reading.label or "outcome") if table.role in ("hospital", "test") else None,
            observer=observer,
            faults=faults,
        )
    records = Records.load(
        table.given,
        name=table.name,
        saved_as=sources,
        part=None if table.whole else ARCHIVE_PARTS[table.role],
        id_column=patient,
        pack=table.role == "hospital",
    )
    check_first_row(records)
    return without_totals(records, patient, observer)


def _with_events(
    parts: list[Records],
    tables: Sequence[Table],
    reading: Reading,
    sources: Sources,
    events: Events | None,
    observer: Observer,
    faults: Sequence[list[Fault]],
) -> list[Records]:
    given = [events] if isinstance(events, Path | str | pd.DataFrame) else events or sources.events
    timed = [Path(each) if isinstance(each, str) else each for each in given]
    if reading.cohort.from_events:
        timed = [*filter(None, (table.path for table in tables)), *timed]
    if not (timed or sources.code_lists):
        return parts
    from protocols.records.attach.events import with_events

    paths, private = [t.path for t in tables], [t.role == "hospital" for t in tables]
    return with_events(
        parts, paths, timed, reading, sources, private=private, observer=observer, faults=faults
    )


def _view(
    records: Records, role: Role, reading: Reading, observer: Observer, faults: list[Fault]
) -> View:
    """Derive the study's columns, and apply its cohort rules.

    Formulas and rules see a code for missing as blank, and so does the outcome. Other columns stay
    as they are, so that a study cannot hide one from the hospital's checks. Ids are never blanked.
    """
    label, rules, patient = reading.label or "", reading.cohort, reading.patient
    ids = patient and find(records.table, patient)
    missing = {
        n: own for n, own in reading.missing.items() if not ids or find(records.table, n) != ids
    }
    known, kept, note = with_gaps(records, missing), np.ones(len(records), bool), None
    if rules.derive or rules.select:
        from protocols.records.select.members import applicable, members, with_derived

        known = with_derived(
            known, rules, reading.series, observer, faults, partial=role != "hospital"
        )
        if role == "test" and (rules := applicable(rules, known, patient)) != reading.cohort:
            observer.notice(
                f"{records.source} lacks the columns of some cohort rules; they are skipped."
            )
        if role in ("hospital", "test"):
            made = {name: own for name, own in missing.items() if not records.has(name)}
            kept, note = members(
                with_gaps(known, made),
                rules,
                reading.series,
                patient=patient,
                observer=observer,
                faults=faults,
            )
    if role == "pool" and known.has(label) and not records.has(label):
        raise InputError(
            f"{records.source} holds {', '.join(rules.sources(label))}, from which the label "
            "follows. The pool is not protected, so it must be unlabeled: remove the outcome."
        )
    ruled = {folded(name) for name in [*rules.formula_columns, *rules.outcome_columns]}
    changed = [*rules.derive, *(n for n in missing if n == label or folded(n) not in ruled)]
    whole = records.with_columns({name: known.column(name) for name in changed if known.has(name)})
    if note:
        observer.notice(note)
    return View(whole, kept, faults)
