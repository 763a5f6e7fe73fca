"""The OMOP Common Data Model, version 5, as people, their periods and long tables of events."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.read.file_format import FileFormat, TableFormat
from protocols.records.read.files import NoRowsError, read_files
from protocols.records.read.headers import column, find, is_key, words

Tables = Mapping[str, Sequence[Path]]

PERSON, DEATH = "person_id", "death"
PERIOD = ("observation_period_start_date", "observation_period_end_date")
#: Each clinical table's concept column, and its date column. With "time" added, that is the
#: optional column of timestamps.
DOMAINS = {
    "condition_occurrence": ("condition_concept_id", "condition_start_date"),
    "drug_exposure": ("drug_concept_id", "drug_exposure_start_date"),
    "procedure_occurrence": ("procedure_concept_id", "procedure_date"),
    "device_exposure": ("device_concept_id", "device_exposure_start_date"),
    "measurement": ("measurement_concept_id", "measurement_date"),
    "observation": ("observation_concept_id", "observation_date"),
    "specimen": ("specimen_concept_id", "specimen_date"),
    "visit_occurrence": ("visit_concept_id", "visit_start_date"),
    "visit_detail": ("visit_detail_concept_id", "visit_detail_start_date"),
    DEATH: (None, "death_date"),
}
#: The tables that are read, each with a column that no other table has.
TELLING_COLUMNS = {name: date for name, (_, date) in DOMAINS.items()} | {
    "person": "year_of_birth",
    "observation_period": PERIOD[0],
    "concept_ancestor": "ancestor_concept_id",
}
RESULT_COLUMNS = (
    *("value_as_concept_id", "value_as_string", "value_source_value"),
    *("unit_concept_id", "unit_source_value"),
)
#: What events of these tables call their `visit_occurrence_id`.
VISIT_COLUMNS = {"visit_occurrence": "visit", "visit_detail": "part_of_visit"}
DEMOGRAPHICS = ("gender_concept_id", "race_concept_id", "ethnicity_concept_id")
BIRTH = ("year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime")
FORMAT = TableFormat(event_time="time", event_variable="code", event_value="value")
_STALE = {"backup", "bak", "old", "copy", "tmp", "temp"}
_ISO_DAY = r"\d{4}-\d\d-\d\d"


def tables_by_name(paths: Sequence[Path]) -> Tables:
    """Return the files of each table, if they are a CDM.

    A table's name may be anywhere in that of a file or a folder, as in `cdm_person-0001.csv.gz`.
    """
    tables: dict[str, list[Path]] = {}
    root = Path(os.path.commonpath(paths)) if paths else Path()
    for path in paths:
        if name := _table_in(path.relative_to(root).parts):
            tables.setdefault(name, []).append(path)
    if absent := {"person", "observation_period"} - tables.keys():
        if len(absent) == 1 and tables.keys() & {"condition_occurrence", "drug_exposure"}:
            raise InputError(f"{root} has no table {absent.pop()}, which every OMOP CDM needs.")
        return {}
    schemas = sorted({path.name.rpartition(".")[0] or "main" for path in tables["person"]})
    if root.is_file() and schemas[1:]:
        raise InputError(
            f"{root} has a CDM in each of the schemas {schemas}. Name the one to read, as in "
            f"{str(root / schemas[0])!r}."
        )
    return tables


def notice_misnamed(
    paths: Sequence[Path], tables: Tables, saved_as: FileFormat, observer: Observer
) -> None:
    """Tell of each file that has a clinical table's columns, but is not among the `tables`."""
    for path in sorted(set(paths).difference(*tables.values())):
        with suppress(InputError, StopIteration):
            first = next(read_files([path], saved_as, source=path))
            for name in (name for name, (_, date) in DOMAINS.items() if find(first, date)):
                observer.notice(f"{path} looks like {name}, but is not named so, and is not read.")


def events(
    tables: Tables, saved_as: FileFormat, id_column: str, *, zoned: bool
) -> dict[str, Callable[[], Iterator[pd.DataFrame]]]:
    """Return a stream for each clinical table. An event's code is its concept id, or "death".

    A CDM's dates name no zone. Unless theirs is known, as `zoned` says, timestamps lose their own.
    """
    return {
        str(tables[name][0]): partial(_events, tables, name, saved_as, id_column, zoned=zoned)
        for name in DOMAINS
        if name in tables
    }


def columns_of(
    tables: Tables,
    name: str,
    wanted: Sequence[str],
    saved_as: FileFormat,
    optional: Collection[str] = (),
) -> pd.DataFrame:
    """Return some columns of one table. Those that are `optional` may be blank throughout."""
    source = str(tables[name][0])
    parts = [
        pd.DataFrame(
            {
                each: column(chunk, each, source)
                for each in wanted
                if each not in optional or find(chunk, each)
            }
        )
        for chunk in _chunks(tables, name, saved_as)
    ]
    if not parts:
        raise InputError(f"{source} has no rows of the table {name}, which every CDM needs.")
    return pd.concat(parts, ignore_index=True).reindex(columns=list(wanted))


def descendants(
    concepts: Collection[str], tables: Tables, saved_as: FileFormat, observer: Observer
) -> dict[str, set[str]]:
    """Return each concept with all below it in the vocabulary: an ingredient's products, say."""
    found = {each: {each} for each in concepts}
    for chunk in _chunks(tables, "concept_ancestor", saved_as):
        above = cells.identifiers(column(chunk, "ancestor_concept_id", "concept_ancestor"))
        rows = above.isin(found)
        below = cells.identifiers(column(chunk[rows], "descendant_concept_id", "concept_ancestor"))
        for ancestor, descendant in zip(above[rows], below, strict=True):
            found[ancestor].add(descendant)
    if "concept_ancestor" not in tables:
        observer.notice("There is no table concept_ancestor, so concepts match only themselves.")
    return found


def _table_in(parts: Sequence[str]) -> str | None:
    """Return the table that a path's `parts` name: exactly, or else among other words."""
    pieces = (piece for part in parts for piece in part.casefold().split("."))
    if _STALE.intersection(word for part in parts for word in words(part)):
        return None
    if exact := next((piece for piece in pieces if piece in TELLING_COLUMNS), None):
        return exact
    spaced = [f"_{'_'.join(words(part))}_" for part in parts]
    named = (name for name in TELLING_COLUMNS if any(f"_{name}_" in each for each in spaced))
    return max(named, key=len, default=None)


def _chunks(tables: Tables, name: str, saved_as: FileFormat) -> Iterator[pd.DataFrame]:
    """Yield a table's rows. Many of a CDM's tables are empty.

    Of several files with its name, those of other tables, such as `measurement_ext`, are passed over.
    """
    paths, strays, rows = tables.get(name, ()), list[pd.DataFrame](), 0
    try:
        for chunk in read_files(paths, saved_as, source=Path()):
            if find(chunk, TELLING_COLUMNS[name]):
                rows += len(chunk)
                yield chunk
            elif len(chunk) > 1 or TELLING_COLUMNS[name] not in map(_folded, chunk.iloc[0]):
                # The exception is an empty table, whose header was loaded as a row.
                strays = [chunk[:0]]
                if not any(map(is_key, chunk.columns)):  # a part that has no header
                    column(chunk, TELLING_COLUMNS[name], f"A file of the table {name}")
    except NoRowsError:
        return
    if strays and not rows and any(name in path.name.casefold().split(".") for path in paths):
        column(strays[0], TELLING_COLUMNS[name], str(paths[0]))


def _folded(cell: object) -> str:
    return str(cell).casefold()


def _events(
    tables: Tables, name: str, saved_as: FileFormat, id_column: str, *, zoned: bool
) -> Iterator[pd.DataFrame]:
    (concept, date), source = DOMAINS[name], str(tables[name][0])
    optional = {each: each for each in RESULT_COLUMNS} | {"value": "value_as_number"}
    if name in VISIT_COLUMNS:
        optional[VISIT_COLUMNS[name]] = "visit_occurrence_id"
    for chunk in _chunks(tables, name, saved_as):
        table = pd.DataFrame(
            {
                "time": _moments(chunk, date, zoned=zoned),
                "code": column(chunk, concept, source) if concept else DEATH,
                "value": np.nan,
            }
            | {new: chunk[own] for new, old in optional.items() if (own := find(chunk, old))}
            | {id_column: column(chunk, PERSON, source)}
        )
        yield table[~cells.is_one_of(table["code"], ["0"])]  # 0 is "no matching concept"


def _moments(chunk: pd.DataFrame, date: str, *, zoned: bool) -> pd.Series:
    """Return each row's timestamp as text, or its date if it has none on that day.

    The date is the field that the CDM requires, so it decides where the two disagree.
    """
    days = as_text(column(chunk, date, ""), zoned=False)
    if not (exact := find(chunk, f"{date}time")):
        return days
    stamps = as_text(chunk[exact], zoned=zoned)
    comparable = days.str.match(_ISO_DAY) & stamps.str.match(_ISO_DAY)
    elsewhen = comparable & (days.str[:10] != stamps.str[:10])
    usable = stamps.str.len() >= len("2020-01-01")
    if zoned:  # In UTC, an evening may be the next day. Midnight still stands for the date alone.
        elsewhen = comparable & stamps.str.contains(r"[ T]00:00(?::00[.0]*)?(?:$|[-+Z ])")
    return stamps.where(usable & ~elsewhen, days)


def as_text(times: pd.Series, *, zoned: bool) -> pd.Series:
    """Return dates or timestamps as text. Unless `zoned`, a zone's name or offset is cut off."""
    cast = pa.array(cells.unpacked(times).array) if times.dtype != object else cells.as_text(times)
    text = pd.Series(pd.array(cast.cast(pa.string()), dtype="str"), times.index).fillna("")
    zone = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
    return text if zoned else text.str.replace(zone, r"\1", regex=True)
