"""A split whose hospitals' records are one table, so that work on it is done once for them all."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from protocols.arrays import Bools, Ints
from protocols.records.records import Records
from simulations.splitting import Split


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedSplit:
    """`hospital` gives each row of `records` its place in `names`. Rows are in that order."""

    records: Records
    hospital: Ints
    names: tuple[str, ...]
    pool: Records
    test: Records | None

    @classmethod
    def of(cls, data: Split) -> Self:
        tables = list(data.hospitals.values())
        return cls(
            records=Records.joined(tables, "The hospitals' records"),
            hospital=np.repeat(np.arange(len(tables)), list(map(len, tables))),
            names=tuple(data.hospitals),
            pool=data.pool,
            test=data.test,
        )

    @cached_property
    def rows(self) -> dict[str, Ints]:
        """Each hospital's rows of `records`."""
        ends = np.searchsorted(self.hospital, np.arange(len(self.names) + 1))
        return {name: np.arange(*ends[at : at + 2]) for at, name in enumerate(self.names)}

    def only(self, kept: Bools) -> Self:
        """Return it with some of the rows. A hospital with none left drops out."""
        present, hospital = np.unique(self.hospital[kept], return_inverse=True)
        names = tuple(self.names[at] for at in present)
        return replace(self, records=rows_of(self.records, kept), hospital=hospital, names=names)

    def split(self) -> Split:
        """Return it with a table for each hospital."""
        tables = {name: self.records.take(rows, name) for name, rows in self.rows.items()}
        return Split(tables, self.pool, self.test)


def rows_of(records: Records, kept: Bools) -> Records:
    return records if kept.all() else records.take(np.flatnonzero(kept))
