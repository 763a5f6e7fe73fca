"""Hourly means, stored only for the hours that have a measurement."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from protocols.arrays import Bools, Floats, Ints

HOUR_BITS, VARIABLE_BITS = 14, 22
LARGEST_VALUE = 1e30
SPARE_PRECISION = 2**28  # under the 53 − 24 bits that a float64 has beyond a float32
HOURLY_LOOKBACK, DISTANT_STEP = 10_000, 240


def slot(hour: Ints | int) -> Ints:
    """An hour from the window's start, except that the distant past goes in steps of ten days."""
    distant = np.minimum(np.add(hour, HOURLY_LOOKBACK), 0)
    return np.asarray(hour - distant + distant // DISTANT_STEP)


def packed(record: Ints, variable: Ints, hour: Ints) -> Ints:
    """One integer that sorts by record, then variable, then hour."""
    return (record.astype(np.int64) << VARIABLE_BITS | variable) << HOUR_BITS | hour


def run_starts(values: Ints) -> Ints:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])


def _sort_inexact(keys: Ints, values: Floats, starts: Ints) -> None:
    """Sort each run of float32 values whose float64 sum could depend on their order.

    That order follows from where a file's chunks end, and so from other patients' rows.
    """
    sizes, counts = np.abs(values), np.diff(starts, append=len(values))
    if counts.max(initial=0) <= 2:
        return
    largest = np.maximum.reduceat(sizes, starts)
    sizes[sizes == 0] = np.inf
    inexact = largest / SPARE_PRECISION * counts > np.minimum.reduceat(sizes, starts)
    rows = np.flatnonzero(inexact.repeat(counts))
    values[rows] = values[rows[np.lexsort([values[rows], keys[rows]])]]


@dataclass(frozen=True)
class Hourly:
    """An entry for each record, variable and hour with an event, grouped in that order.

    Hours are slots, from the look-back's first. A mean is NaN where no event had a number.
    """

    records: int
    variables: tuple[str, ...]
    keys: Ints
    means: Floats

    @classmethod
    def of(cls, records: int, variables: Sequence[str], keys: Ints, values: Floats) -> Self:
        """From `packed` events in any order. Both arrays are overwritten."""
        values[:] = values[np.argsort(keys, kind="stable")]
        keys.sort(kind="stable")
        starts, known = run_starts(keys), ~np.isnan(values)
        values[~known] = 0
        _sort_inexact(keys, values, starts)
        means = np.add.reduceat(values, starts, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            means /= np.add.reduceat(known, starts, dtype=np.int32)
        return cls(records, tuple(variables), keys[starts], means.astype(np.float32))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The records of all parts, one part after another."""
        names = sorted({name for part in parts for name in part.variables})
        firsts = np.cumsum([0, *map(len, parts)])
        alike = [part.named(names) for part in parts]
        keys = [
            part.keys + (first << VARIABLE_BITS + HOUR_BITS)
            for part, first in zip(alike, firsts, strict=False)
        ]
        means = np.concatenate([part.means for part in alike])
        return cls(int(firsts[-1]), tuple(names), np.concatenate(keys), means)

    def __len__(self) -> int:
        return self.records

    def __getitem__(self, rows: Ints) -> Self:
        sizes = self._bounds[rows + 1] - self._bounds[rows]
        entries = np.repeat(self._bounds[rows] - (np.cumsum(sizes) - sizes), sizes)
        entries += np.arange(len(entries))
        moves = np.repeat((np.arange(len(rows)) - rows) << VARIABLE_BITS + HOUR_BITS, sizes)
        moves += self.keys[entries]
        return replace(self, records=len(rows), keys=moves, means=self.means[entries])

    @property
    def record(self) -> Ints:
        return self.keys >> VARIABLE_BITS + HOUR_BITS

    @property
    def variable(self) -> Ints:
        return self.keys >> HOUR_BITS & (1 << VARIABLE_BITS) - 1

    @property
    def hour(self) -> Ints:
        return self.keys & (1 << HOUR_BITS) - 1

    @property
    def series_starts(self) -> Ints:
        """The first entry of each record's each variable."""
        return run_starts(self.keys >> HOUR_BITS)

    @property
    def sizes(self) -> Ints:
        """How many entries each record has."""
        return np.diff(self._bounds)

    def where(self, kept: Bools) -> Self:
        return replace(self, keys=self.keys[kept], means=self.means[kept])

    def named(self, names: Sequence[str]) -> Self:
        """Only these variables, numbered in this order."""
        place = {name: number for number, name in enumerate(names)}
        old = self.variable
        new = np.array([place.get(name, -1) for name in self.variables], np.int64)[old]
        keys = self.keys + (new - old << HOUR_BITS)
        return replace(self, variables=tuple(names), keys=keys).where(new >= 0)

    def digest(self) -> bytes:
        content = hashlib.sha256(repr(self.variables).encode())
        content.update(self.keys.data)
        content.update(self.means.data)
        return content.digest()

    @cached_property
    def _bounds(self) -> Ints:
        return np.searchsorted(self.keys, np.arange(self.records + 1) << VARIABLE_BITS + HOUR_BITS)
