"""The cohorts that every arm is trained and tested on: the split itself, and its variations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.records import cells
from protocols.records.read.times import OFFSET, Clock, parse_times
from protocols.records.records import Records
from protocols.study.settings import Settings
from protocols.study.study import Study
from simulations.audits.predictions import BLANK
from simulations.comparison.joined import JoinedSplit, rows_of
from simulations.splitting import SET_ASIDE, Split
from student.tasks import task_of

MAIN = "utility"
RARER, SMALLER = (0.5, 0.2), (0.3, 0.1)
MAX_LEFT_OUT = 3
MAX_PERIODS = 40
MIN_TRAINING, MIN_TESTED, MIN_POOL = 500, 100, 50


class Grouping(Frozen):
    """A column's groups, largest first. `names` maps each key to the spelling that is shown."""

    column: str
    names: dict[str, str]

    @property
    def reference(self) -> str:
        return next(iter(self.names.values()))

    def of(self, records: Records) -> "pd.Series[str]":
        return groups_of(records, self.column, self.names)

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


@dataclass(frozen=True)
class Variations:
    """The scenarios of one split. Patients are kept or dropped whole."""

    study: Study
    generator: np.random.Generator

    def main(self, split: Split) -> Scenario:
        """Rows without a label go, and a test set is set aside if there is none."""
        data = labelled(JoinedSplit.of(split), self.study)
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
        return self.generator.random(len(data.records))[patients_of(data.records, self.study)]


def labelled(data: JoinedSplit, study: Study) -> JoinedSplit:
    """Return the split without the rows that have no label."""
    task, test = task_of(study.outcome), data.test
    if test is not None:
        test = rows_of(test, task.read(test, study.label)[0])
    return replace(data.only(task.read(data.records, study.label)[0]), test=test)


def truth_of(records: Records, study: Study) -> Bools:
    task = task_of(study.outcome)
    return task.events(task.read(records, study.label)[1])


def patients_of(records: Records, settings: Settings) -> Ints:
    """Each row's patient, numbered from 0."""
    column = settings.data.patient
    if column and records.has(column):
        return np.asarray(pd.factorize(records.ids(column))[0])
    return np.arange(len(records))


def groups_of(records: Records, column: str, names: dict[str, str]) -> "pd.Series[str]":
    """Each row's group. `names` gives the spelling to show for each key."""
    keyed = cells.keyed(records.column(column))
    shown = np.array([names.get(key, key) or BLANK for key in keyed.spellings], object)
    return pd.Series(shown[keyed.places], dtype="str")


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
