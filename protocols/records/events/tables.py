"""The tables that events come from: files, folders, DataFrames, MEDS and the OMOP CDM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from protocols.records.read import meds, omop
from protocols.records.read.file_format import FileFormat, TableFormat
from protocols.records.read.files import read_files, tables_in

CHUNK_ROWS = 1 << 18


@dataclass(frozen=True)
class EventTable:
    """Rows of events, which `chunks` streams anew at each call.

    A `code_list` has no times. In `meds`, an event without one is known from the start, and one at
    the moment of prediction is known too. In a `cdm`, midnight stands for an unknown time of day.
    """

    name: str
    chunks: Callable[[], Iterator[pd.DataFrame]]
    own: TableFormat = field(default_factory=TableFormat)
    folder: bool = False
    code_list: bool = False
    meds: bool = False
    cdm: bool = False


def event_tables(
    given: Path | pd.DataFrame,
    saved_as: FileFormat,
    *,
    id_column: str,
    patient: str | None = None,
    zone: str | None = None,
    code_list: bool = False,
) -> list[EventTable]:
    """The tables in one source. In a folder, a file without ids has its name as `id_column`.

    OMOP's `person_id` only ever stands for the `patient` column, whatever key the study names.
    """
    if isinstance(given, pd.DataFrame):
        standard = meds.has_its_columns(list(given.columns))
        return [EventTable("the events", partial(_slices, given), meds=standard)]
    paths = tables_in(given / "data" if meds.root_of(given) == given.resolve() else given)
    if cdm := omop.tables_by_name(paths):
        streams = omop.events(cdm, saved_as, patient or omop.PERSON, zoned=bool(zone))
        return [EventTable(name, each, omop.FORMAT, cdm=True) for name, each in streams.items()]
    return [
        EventTable(
            str(source := alike[0] if len(alike) == 1 else given),
            partial(
                read_files,
                alike,
                saved_as,
                id_column=id_column if given.is_dir() else None,
                source=source,
            ),
            saved_as.of(alike[0]),
            folder=given.is_dir(),
            code_list=code_list,
            meds=not code_list and meds.is_meds(given, alike),
        )
        for alike in _by_format(paths, saved_as)
    ]


def _by_format(paths: Sequence[Path], saved_as: FileFormat) -> list[list[Path]]:
    groups: dict[int, list[Path]] = {}
    for path in paths:
        groups.setdefault(id(saved_as.of(path)), []).append(path)
    return list(groups.values())


def _slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (table.iloc[row : row + CHUNK_ROWS] for row in range(0, len(table), CHUNK_ROWS))
