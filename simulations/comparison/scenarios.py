"""The cohorts that every arm is trained and tested on: the split itself, and its variations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.records import cells
from protocols.records.read.headers import matching
from protocols.records.read.times import OFFSET, Clock, parse_times
from protocols.records.records import Records
from protocols.study.study import Study
from simulations.audits.predictions import BLANK
from simulations.comparison.trial import JoinedSplit, labelled, patients_of, rows_of, truth_of
from simulations.preparing import Simulation
from simulations.splitting import SET_ASIDE

MAIN, CANARY = "utility", "canary"
RARER, SMALLER = (0.5, 0.2), (0.3, 0.1)
MAX_LEFT_OUT = 3
MAX_PERIODS, MAX_GROUPS = 40, 60
MIN_TRAINING, MIN_TESTED, MIN_POOL = 500, 100, 50


@dataclass(frozen=True)
class Grouping:
    """A column's groups, largest first. `names` maps each key to the spelling that is shown."""

    column: str
    names: dict[str, str]

    @classmethod
    def of_column(cls, column: str, data: JoinedSplit, study: Study) -> "Grouping":
        assert data.test is not None
        data.test.column(column)  # which says so if it is missing
        spelt = cells.distinct(data.records.column(column))
        counted = pd.DataFrame({"name": spelt.spellings, "rows": spelt.counts}).query("rows > 0")
        by_key = counted.groupby(counted["name"].map(cells.key))
        groups = by_key.agg({"name": "first", "rows": "sum"}).sort_values("rows", ascending=False)
        if matching([column], filter(None, (study.label, study.data.patient))):
            raise InputError(
                f"--group {column!r} is the label or the patient id. Name another column."
            )
        if not 2 <= len(groups) <= MAX_GROUPS:
            raise InputError(
                f"--group {column!r} has {len(groups):,} different values, and needs from 2 to "
                f"{MAX_GROUPS}. Name a column of categories, or cut a measurement into bands first."
            )
        return cls(
            column, {str(key): name if key else BLANK for key, name in groups["name"].items()}
        )

    @property
    def reference(self) -> str:
        return next(iter(self.names.values()))

    def of(self, records: Records) -> "pd.Series[str]":
        """Return each row's group."""
        keyed = cells.keyed(records.column(self.column))
        shown = np.array([self.names.get(key, key) or BLANK for key in keyed.spellings], object)
        return pd.Series(shown[keyed.places], dtype="str")

    def named(self, group: object) -> str:
        return f"{self.column}={group}"


@dataclass(frozen=True)
class Scenario:
    """`data.test` holds unseen patients like the training ones, and `shifted` unlike them."""

    audit: str
    data: JoinedSplit
    group: str = ""
    period: str = ""
    shifted: Records | None = None


class Variations:
    """The scenarios of one split, from its random `stream`. Patients are kept or dropped whole."""

    def __init__(self, simulation: Simulation, stream: str) -> None:
        self.study, self._split = simulation.study, simulation.data
        self._generator = simulation.entropy.stream(stream)

    def main(self) -> Scenario:
        """Rows without a label go, and a test set is set aside if there is none."""
        data = labelled(self._split, self.study)
        return Scenario(MAIN, self._hold_out(data) if data.test is None else data)

    def smaller(self, data: JoinedSplit) -> Iterator[Scenario]:
        draws = self._draws(data)
        for share in SMALLER:
            yield Scenario("size", data.only(draws < share), group=f"share={share:g}")

    def rarer(self, data: JoinedSplit) -> Iterator[Scenario]:
        """Fewer patients with the outcome, or with the rarest class or finding."""
        truth, patient = truth_of(data.records, self.study), patients_of(data.records, self.study)
        affected = np.isin(patient, patient[truth[:, truth.sum(axis=0).argmin()]])
        draws = self._draws(data)
        for share in RARER:
            kept = data.only(~affected | (draws < share))
            yield Scenario("rarity", kept, group=f"share={share:g}")

    def later(self, data: JoinedSplit, column: str, periods: Floats) -> Iterator[Scenario]:
        """Train on all that came before each period. The pool is as old, if it has the column."""
        when = periods_of(data.records, column)
        for period in periods[1:]:
            earlier = data.only(when < period)
            if data.pool.has(column):
                old = rows_of(data.pool, periods_of(data.pool, column) < period)
                earlier = replace(earlier, pool=old)
            for found in self._shifted("time", earlier, rows_of(data.records, when == period)):
                yield replace(found, period=period_name(period))

    def left_out(self, data: JoinedSplit, names: list[str]) -> Iterator[Scenario]:
        for name in (name for name in names if name in data.names):
            own = data.hospital == data.names.index(name)
            for found in self._shifted("hospital", data.only(~own), rows_of(data.records, own)):
                yield replace(found, group=f"hospital={name}")

    def _shifted(self, audit: str, data: JoinedSplit, shifted: Records) -> Iterator[Scenario]:
        """Nothing, if either side is too small. A patient on both sides is not tested."""
        if len(data.records) < MIN_TRAINING or len(data.pool) < MIN_POOL:
            return
        if column := self.study.data.patient:
            known = data.records.ids(column)
            shifted = rows_of(shifted, ~shifted.ids(column).isin(known).to_numpy())
        if len(shifted) >= MIN_TESTED:
            yield Scenario(audit, self._hold_out(data), shifted=shifted)

    def _hold_out(self, data: JoinedSplit) -> JoinedSplit:
        if not (held := self._draws(data) < SET_ASIDE).any():
            raise InputError("There are too few patients to set any aside for testing.")
        test = data.records.take(np.flatnonzero(held), "The test set that was set aside")
        return replace(data.only(~held), test=test)

    def _draws(self, data: JoinedSplit) -> Floats:
        """One uniform number a patient, repeated on each of their rows at any hospital."""
        return self._generator.random(len(data.records))[patients_of(data.records, self.study)]


def all_periods(records: Records, column: str | None) -> Floats:
    if not column:
        return np.zeros(0)
    found = np.unique(periods_of(records, column))
    found = found[np.isfinite(found)]
    if not 2 <= len(found) <= MAX_PERIODS:
        raise InputError(
            f"--time {column!r} gives {len(found):,} periods, and needs from 2 to "
            f"{MAX_PERIODS}. Name a column of years, of period numbers or of dates."
        )
    return found


def periods_of(records: Records, column: str) -> Floats:
    """A column of numbers as it is, and one of dates as years. A blank is in no period."""
    values = cells.numbers(records.column(column))
    if not cells.unread(records.column(column), values):
        return values
    found = parse_times(records.column(column), Clock(), records.source)
    seconds = np.where(found.kinds == OFFSET, np.nan, found.seconds)
    return np.asarray(pd.to_datetime(seconds, unit="s").year, dtype=float)


def period_name(period: float) -> str:
    return f"{period:.12g}"
