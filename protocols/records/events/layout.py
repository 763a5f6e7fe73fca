"""Which column of a table of events holds what, judged by its header alone."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from protocols.errors import InputError
from protocols.records.cells import identifiers
from protocols.records.events.settings import EventSettings
from protocols.records.events.tables import EventTable
from protocols.records.faults import Fault
from protocols.records.read.headers import (
    column,
    find,
    folded,
    looks_like_codes,
    looks_like_id,
    matching,
    names_a_record,
)

Unread = list[tuple[str, pd.Series]]  # a message, and the ids of the records that it is about

# In order of preference. They cover MEDS, MIMIC, OMOP and the PhysioNet challenges.
PATIENT_IDS = ("subject_id", "patient_id", "person_id")
TIMES = (
    *("time", "hours", "hour", "hours_in", "minutes", "minute", "seconds", "days", "day"),
    *("offset", "offset_hours", "offset_minutes", "time_hours", "time_minutes", "timestamp"),
    *("charttime", "datetime", "measurement_datetime", "event_time", "date", "t"),
)
VARIABLES = ("variable", "code", "itemid", "parameter", "measurement_concept_id", "item", "name")
VALUES = ("numeric_value", "valuenum", "value_as_number", "value", "result")
CONCEPT = "value_as_concept_id"
TEXTS = ("text_value", "value_as_string", "value_source_value")
UNITS = ("unit_concept_id", "unit_source_value")


@dataclass(frozen=True)
class Layout:
    """The columns of one table of events.

    `record` ties a row to the records' column `joins`, along with `patient` if the table has one.
    A long table has a `variable` column, and a wide one a column for each of `wide`. A code list
    has no `time`, and `prefix` goes before each of its codes. Beside its `value`, a row of MEDS or
    OMOP may have a result, as a `concept` or in one of the `texts`, and one of the `units`.
    """

    record: str
    joins: str
    patient: str | None
    time: str | None
    variable: str | None = None
    value: str | None = None
    wide: tuple[str, ...] = ()
    prefix: str = ""
    concept: str | None = None
    texts: tuple[str, ...] = ()
    units: tuple[str, ...] = ()


def laid_out(
    table: EventTable,
    static: Collection[str],
    settings: EventSettings,
    *,
    record: str,
    patient: str | None,
    unread: Unread,
) -> Iterator[tuple[pd.DataFrame, Layout, EventSettings]]:
    """Each chunk with its layout, and with the settings as this table's own format amends them.

    `static` names the records' columns. A wide table's that are among them are passed over,
    unless the settings' `variables` name them. In a folder, a header may be one patient's own, so
    the ids under one that does not fit the settings go to `unread`.
    """
    stated = table.own.model_dump(exclude={"columns", "on"}, exclude_none=True)
    settings, layouts = settings.model_copy(update=stated), dict[tuple[str, ...], Layout]()
    for chunk in table.chunks():
        try:
            if (header := tuple(chunk.columns)) not in layouts:
                for name in stated.keys() - {"time_unit"}:
                    column(chunk, stated[name], table.name)
                layouts[header] = _layout(chunk, table, static, settings, record, patient)
        except InputError as error:
            if not (table.folder and (ids := find(chunk, record))):
                raise
            unread.append((str(error), identifiers(chunk[ids]).drop_duplicates()))
        else:
            yield chunk, layouts[header], settings


def _layout(
    events: pd.DataFrame,
    table: EventTable,
    static: Collection[str],
    settings: EventSettings,
    record: str,
    patient: str | None,
) -> Layout:
    joins = _joined_on(events, static, table, record, patient)
    several = patient is not None and patient != joins
    key = first_of(events, (joins,) if several else (joins, *PATIENT_IDS, "id"))
    ids = key or _named(events, joins, (), table.name) or "", joins
    owner = find(events, patient) if patient and several else None
    by_patient = joins == patient and first_of(events, (patient, *PATIENT_IDS))
    if not (owner or by_patient or table.own.on):
        _check_key(events, joins, static, table.name)
    build = _code_list if table.code_list else _timed
    layout = build(events, (*ids, owner), static, settings, table.name)
    if not (layout.variable and layout.time):
        return layout
    texts, units = (
        tuple(found for name in names if (found := find(events, name)))
        for names in (TEXTS, (*UNITS, "unit") if table.meds else UNITS)
    )
    return replace(layout, concept=find(events, CONCEPT), texts=texts, units=units)


def unread_faults(unread: Unread, ids: pd.Series | pd.Index) -> list[Fault]:
    """Return one fault of the records with these `ids`. Where chunks end depends on other patients."""
    if not unread:
        return []
    return [Fault(unread[0][0], np.asarray(ids.isin(pd.concat(own for _, own in unread))))]


def first_of(table: pd.DataFrame, names: Iterable[str | None]) -> str | None:
    return next((found for name in names if name and (found := find(table, name))), None)


def _joined_on(
    events: pd.DataFrame,
    static: Collection[str],
    table: EventTable,
    record: str,
    patient: str | None,
) -> str:
    """The records' column to match. A code list takes a stay's id if it shares one with them."""
    keys = list(table.own.on)
    if not keys and table.code_list:
        shared = (n for n in [record, *filter(names_a_record, static), patient] if n)
        keys = [name for name in shared if find(events, name)]
    stays = [name for name in keys if folded(name) != folded(patient)]
    return stays[0] if stays else (patient or record) if keys else record


def _check_key(events: pd.DataFrame, joins: str, static: Collection[str], source: str) -> None:
    """Refuse a key that passes over the ids which both tables have.

    The study names the key. A row number would deal one patient's events to many records.
    """
    shared = [name for name in static if names_a_record(name) and find(events, name)]
    if shared and find(events, joins) not in [find(events, name) for name in shared]:
        raise InputError(
            f"{source} shares the ids in {shared[0]!r} with the records, so joining on {joins!r} "
            f"could give one patient's events to others. Use --record {shared[0]!r}, or name the "
            "key with `on` under [files.tables]."
        )


def _code_list(
    events: pd.DataFrame,
    ids: tuple[str, str, str | None],
    _: Collection[str],
    settings: EventSettings,
    source: str,
) -> Layout:
    others = [str(name) for name in events if name not in ids and not names_a_record(str(name))]
    likely = [name for name in others if looks_like_codes(name) and not looks_like_id(name)]
    stated = first_of(events, [settings.event_variable])
    if len(choices := [stated] if stated else likely or others) != 1:
        raise InputError(
            f"{source}: which of {', '.join(others[:8])} holds the codes? Name it with "
            "`event_variable` under [files.tables]."
        )
    return Layout(*ids, time=None, variable=choices[0], prefix=f"{choices[0]} ")


def _timed(
    events: pd.DataFrame,
    ids: tuple[str, str, str | None],
    static: Collection[str],
    settings: EventSettings,
    source: str,
) -> Layout:
    if (time := _named(events, settings.event_time, TIMES, source)) is None:
        raise InputError(
            f"{source} has no column of times among {', '.join(events.columns[:8])}. Name it with "
            "--event-time, or for this file alone under [files.tables]. If it is a list of codes "
            "without times, give it with --code-list."
        )
    # Tables of one study may differ, so a name in the settings is tried first but not demanded.
    variable = first_of(events, (settings.event_variable, *VARIABLES))
    value = first_of(events, (settings.event_value, *VALUES))
    others = [str(name) for name in events if name not in (ids[0], ids[2], time)]
    stated = variable == find(events, settings.event_variable or "")
    if variable and (value or stated or len(others) == 1 or first_of(events, (CONCEPT, *TEXTS))):
        value = value or next(iter(matching(others, ["*result", "*value"])), None)
        return Layout(
            *ids, time, variable, value or _named(events, settings.event_value, (), source)
        )
    if matching(others, ["*name", "*label"]):
        value = value or next(iter(matching(others, ["*result", "*value"])), None)
    if value and len(others) > 1:
        raise InputError(
            f"{source} has a column {value!r}, but none that says what was measured. Name that "
            "column with --event-variable, or for this file alone under [files.tables]."
        )
    known = set(map(folded, static)) - set(map(folded, settings.variables))
    if not (wide := tuple(name for name in others if folded(name) not in known)):
        raise InputError(
            f"{source} has no measurements: each of its columns is in the records. Name those "
            "that are measurements with --variables."
        )
    return Layout(*ids, time, wide=wide)


def _named(table: pd.DataFrame, name: str | None, usual: Iterable[str], source: str) -> str | None:
    found = first_of(table, (name, *usual))
    if found is None and name:
        column(table, name, source)  # raises, with the nearest name as a hint
    return found
