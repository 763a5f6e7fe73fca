"""Records as they were given, with the name by which messages refer to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from protocols.arrays import Ints
from protocols.batches import as_slice
from protocols.errors import InputError
from protocols.limits import MAX_ROWS, check_limit
from protocols.records.cells import identifiers, unpacked
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table
from protocols.records.read.headers import column, distinct_names, find, names_of, select
from protocols.records.read.stacking import stacked

if TYPE_CHECKING:
    from protocols.records.arrays.stored import Arrays
    from protocols.records.hourly import Hourly
    from protocols.records.images.pictures import Pictures


@dataclass(frozen=True)
class Records:
    """One row a record, with each one's events, image or array if the study has those."""

    table: pd.DataFrame
    source: str
    hourly: Hourly | None = None
    pictures: Pictures | None = None
    arrays: Arrays | None = None
    unfiltered: Records | None = None  # as they were before any cohort rule
    #: What was costly to work out from these records. A changed copy starts without it.
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def load(
        cls,
        given: Source,
        *,
        name: str = "The table",
        saved_as: FileFormat | None = None,
        part: str | None = None,
        id_column: str | None = None,
        pack: bool = False,
    ) -> Records:
        """From a file, a DataFrame or an array of images, for which `name` stands in messages.

        `part` picks train, val or test from a .npz that has those. In a folder, a file without
        ids has its name as `id_column`.
        """
        if isinstance(given, Records):
            return given
        if isinstance(given, np.ndarray):
            return cls.of_arrays({"images": given}, name)
        if isinstance(given, str | Path) and Path(given).suffix.lower() == ".npz":
            from protocols.records.archives import read_archive

            records = cls._holding(*read_archive(Path(given), part), str(given))
        elif isinstance(given, str | Path):
            table = read_table(Path(given), saved_as, id_column=id_column, pack=pack)
            records = cls(table, str(given))
        elif not isinstance(given, pd.DataFrame):
            raise InputError(f"{name} must be a DataFrame or a path, not {type(given).__name__}.")
        elif given.empty:
            raise InputError(f"{name} has no rows.")
        else:
            table, own = given.reset_index(drop=True), names_of(given)
            if (names := distinct_names(list(map(str, own)))) != own:
                table.columns = pd.Index(names)
            records = cls(table, name)
        check_limit(len(records), MAX_ROWS, f"rows in {records.source}")
        return records

    @classmethod
    def of_arrays(cls, given: Mapping[str, ArrayLike], source: str) -> Records:
        """From what a .npz would hold, where each array beside the main one must be a column."""
        from protocols.records.archives import from_arrays

        try:
            arrays = {name: np.asarray(each) for name, each in given.items() if each is not None}
        except ValueError:
            raise InputError(f"{source} must all have one shape. Resample or pad them.") from None
        return cls._holding(*from_arrays(arrays, source, columns=arrays), source)

    @classmethod
    def _holding(cls, table: pd.DataFrame, held: Pictures, source: str) -> Records:
        from protocols.records.arrays.stored import Arrays

        if isinstance(held, Arrays):
            return cls(table, source, arrays=held)
        return cls(table, source, pictures=held)

    @classmethod
    def joined(cls, parts: Sequence[Records], source: str) -> Records:
        """The rows of several tables, in the columns that all of them have."""
        names = [name for name in parts[0].table.columns if all(part.has(name) for part in parts)]
        tables = [select(part.table, names, part.source) for part in parts]
        attached = {
            name: first.joined([part.attachments[name] for part in parts])
            for name, first in parts[0].attachments.items()
            if all(name in part.attachments for part in parts)
        }
        return cls(stacked(tables), source, **attached)

    @property
    def attachments(self) -> dict[str, Any]:
        """The events, images or arrays that it has, by the name of their field."""
        own = {"hourly": self.hourly, "pictures": self.pictures, "arrays": self.arrays}
        return {name: each for name, each in own.items() if each is not None}

    def attachments_digest(self) -> bytes:
        """A hash of the `attachments`. It is empty for a plain table."""
        return b"".join(each.digest() for each in self.attachments.values() if each)

    def __len__(self) -> int:
        return len(self.table)

    def has(self, name: str | None) -> bool:
        return name is not None and find(self.table, name) is not None

    def column(self, name: str) -> pd.Series:
        return column(self.table, name, self.source)

    def take(self, rows: Ints, source: str | None = None) -> Self:
        table = self.table.iloc[as_slice(rows)].reset_index(drop=True)
        attached = {name: each[rows] for name, each in self.attachments.items()}
        return replace(self, table=table, source=source or self.source, **attached)

    def without(self, *names: str | None) -> Self:
        own = [find(self.table, name) for name in names if name]
        return replace(self, table=self.table.drop(columns=[name for name in own if name]))

    def with_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """With these columns added, or in place of those that have their names."""
        own = {find(self.table, name) or name: cells for name, cells in columns.items()}
        return replace(self, table=self.table.assign(**own)) if own else self

    def ids(self, name: str) -> pd.Series:
        """A column of identifiers, none of them blank."""
        ids = identifiers(self.column(name))
        if len(blank := np.flatnonzero(ids == "")):
            raise InputError(
                f"{self.source}: column {name!r} is blank in {len(blank):,} of its rows, first in "
                f"record {blank[0] + 1:,}. Fill these in or remove the rows."
            )
        return ids


Source = Records | pd.DataFrame | Path | str | np.ndarray


def patient_numbers(tables: Sequence[Records], column: str) -> Ints:
    """Return each row's patient, numbered from 0 across the tables in the order of their first rows."""
    ids = [unpacked(records.column(column)) for records in tables]
    if any(each.dtype.kind != "i" or each.hasnans for each in ids):  # Others need their spelling.
        ids = [records.ids(column) for records in tables]
    return np.asarray(pd.factorize(pd.concat(ids))[0])
