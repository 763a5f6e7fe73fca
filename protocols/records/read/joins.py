"""Adding the columns of other tables to the records. A joined row belongs to one patient."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.cells import check_unrounded, identifiers
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table
from protocols.records.read.headers import column, find, folded, looks_like_id, names_a_record
from protocols.records.read.stacking import stacked


def own_joins(tables: Sequence[Path | None], files: Sequence[Path]) -> list[list[Path]]:
    """Return each table's files. One with files in its own folder takes none of another table's."""
    beside = files_beside(tables, files)
    placed = {at for own in beside for at in own}
    return [
        [file for at, file in enumerate(files) if not own or at in own or at not in placed]
        for own in beside
    ]


def files_beside(tables: Sequence[Path | None], files: Sequence[object]) -> list[list[int]]:
    """For each table, which files lie in its folder, and in no other table's folder below that."""
    folders = [table and table.resolve().parent for table in tables]
    homes = [
        next((folder for folder in file.resolve().parents if folder in folders), None)
        if isinstance(file, Path)
        else None
        for file in files
    ]
    return [[at for at, home in enumerate(homes) if home and home == own] for own in folders]


def join_tables(
    records: pd.DataFrame,
    paths: Sequence[Path],
    saved_as: FileFormat,
    *,
    patient: str | None,
    private: bool,
    source: str,
    observer: Observer,
) -> pd.DataFrame:
    """Left-join each table in turn. Files with the same columns are parts of one table.

    A table has at most one row for a key. In `private` records no key may be two patients'.
    """
    parts: dict[frozenset[str], list[tuple[Path, pd.DataFrame]]] = {}
    for path in paths:
        table = read_table(path, saved_as)
        parts.setdefault(frozenset(table.columns), []).append((path, table))
    used = {}
    for same in parts.values():
        name = " and ".join(str(path) for path, _ in same)
        table = stacked([each for _, each in same])
        stated = saved_as.of(same[0][0]).on
        keys = _shared_keys(records, table, stated, patient)
        joined = _joined(records, table, keys, (source, name), observer) if keys else None
        if joined is not None:
            records, used[name] = joined, keys
            continue
        problem = (
            f"No row of {source} has its {' and '.join(keys)} in {name}. Ids must match letter for "
            "letter: 007 is not 7."
            if keys
            else f"{name} shares no column of patient or stay ids with {source}. Name the key with "
            "`on` under [files.tables], and with `columns` there if its name differs."
        )
        if private:
            raise InputError(problem)
        observer.notice(problem)  # A pool, say, may come as one table.
    for name, keys in used.items() if private else ():
        _check_one_patient(records, keys, patient, (source, name))
    return records


def _shared_keys(
    records: pd.DataFrame, table: pd.DataFrame, stated: Sequence[str], patient: str | None
) -> list[str]:
    """The columns to match on, judged by the headers alone. The patient's is one if both have it."""
    usual = [] if stated else [str(name) for name in records if names_a_record(str(name))]
    shared = [n for n in [patient, *usual] if n and find(records, n) and find(table, n)]
    return list({folded(name): name for name in [*stated, *shared]}.values())


def _key(table: pd.DataFrame, names: Sequence[str], source: str) -> pd.Series:
    """Each row's key as one text, which is empty if any part of it is."""
    parts = [identifiers(column(table, name, source)) for name in names]
    key = reduce(lambda left, right: left + ", " + right, parts)
    return key.where(np.all([part != "" for part in parts], axis=0), "")


def _joined(
    records: pd.DataFrame,
    table: pd.DataFrame,
    keys: Sequence[str],
    names: tuple[str, str],
    observer: Observer,
) -> pd.DataFrame | None:
    """The records with the table's other columns, or None if no key matches."""
    for each, source in zip((records, table), names, strict=True):
        for name in keys:
            check_unrounded(column(each, name, source), source)
    own, other = _key(records, keys, names[0]), _key(table, keys, names[1])
    on, wanted = " and ".join(keys), (other != "") & other.isin(own)
    table, other = table[wanted].reset_index(drop=True), other[wanted]
    if (repeated := other[other.duplicated()]).size:
        raise InputError(
            f"{names[1]} has several rows for {on} {repeated.iloc[0]!r}, so it cannot be joined. "
            "Give the table with the most rows a patient as the records, a list of codes with "
            "--code-list, and measurements over time with --events."
        )
    rows = pd.Index(other).get_indexer(pd.Index(own))
    if (unmatched := int((rows < 0).sum())) == len(rows) > 1:
        return None
    if unmatched:
        observer.notice(
            f"{unmatched:,} of {len(rows):,} rows of {names[0]} have no {on} in {names[1]}. Its "
            "columns are blank for them."
        )
    shared = [str(name) for name in table if find(records, str(name))]
    passed = [n for n in shared if not looks_like_id(n) and folded(n) not in map(folded, keys)]
    if passed:
        observer.notice(f"The records already have {', '.join(passed)}, so {names[1]} adds none.")
    added = table.drop(columns=shared).reindex(rows).set_axis(records.index)
    return pd.concat([records, added], axis="columns")


def _check_one_patient(
    records: pd.DataFrame, keys: Sequence[str], patient: str | None, names: tuple[str, str]
) -> None:
    key = _key(records, keys, names[0])
    owner = identifiers(column(records, patient, names[0])) if patient else records.index
    pairs = pd.DataFrame({"key": key, "owner": owner})[key != ""].drop_duplicates()
    if (shared := pairs.key[pairs.key.duplicated()]).size:
        raise InputError(
            f"In {names[0]}, {' and '.join(keys)} {shared.iloc[0]!r} is not one patient's alone, "
            f"so a row of {names[1]} would reach several patients' records. Name the patient "
            "column with --patient, and join on a patient's or a stay's id."
        )
