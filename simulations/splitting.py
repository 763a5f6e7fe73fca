"""From the records that a user gives to hospitals, a pool and a test set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.limits import MAX_HOSPITALS, check_limit
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.loading import Events, Role, Table, load_tables
from protocols.records.records import Records, Source, patient_numbers
from protocols.study.settings import Settings

DEALT_HOSPITALS = 10
SET_ASIDE = 0.15
MAX_POOL, MAX_TESTED = 10_000, 20_000

Given = Source | Sequence[Source] | Mapping[str, Source]


@dataclass(frozen=True)
class Split:
    """A simulation's data. The pool has no label."""

    hospitals: dict[str, Records]
    pool: Records
    test: Records | None

    def together(self) -> Records:
        """Return all the hospitals' records, one hospital after another."""
        if isinstance(self.hospitals, _Slices):
            return self.hospitals.whole
        return Records.joined(list(self.hospitals.values()), "The hospitals' records")


class _Slices(dict[str, Records]):
    """Hospitals whose records are consecutive slices of one `whole` table, which need no joining."""

    def __init__(self, hospitals: dict[str, Records], whole: Records) -> None:
        super().__init__(hospitals)
        self.whole = whole


def load_simulation(
    settings: Settings,
    observer: Observer,
    *,
    records: Given | None = None,
    pool: Source | None = None,
    test: Source | None = None,
    events: Events | None = None,
) -> tuple[dict[str, Records], Records | None, Records | None]:
    """The labelled tables by name, the pool and the test set. By default, the settings' files."""
    files, reading = settings.files, settings.reading
    extras: list[tuple[Role, str, Source | None]] = [
        ("pool", "The pool", files.pool if pool is None else pool),
        ("test", "The test set", files.test if test is None else test),
    ]
    others = {role: Table(given, role, name) for role, name, given in extras if given is not None}
    hospitals = _hospital_tables(records, settings, whole=not others)
    tables = [*hospitals.values(), *others.values()]
    loaded = load_tables(tables, reading, files, observer=observer, events=events)
    rest = dict(zip(others, loaded[len(hospitals) :], strict=True))
    return dict(zip(hospitals, loaded, strict=False)), rest.get("pool"), rest.get("test")


def _hospital_tables(given: Given | None, settings: Settings, *, whole: bool) -> dict[str, Table]:
    given = settings.files.records if given is None else given
    if isinstance(given, Source):
        given = [given]
    if not given:
        raise InputError("Name the labelled records: one file a hospital, or one file for all.")
    if not isinstance(given, Mapping):
        paths = [Path(each).resolve() for each in given if isinstance(each, str | Path)]
        if len(set(paths)) < len(paths):
            raise InputError("One file is named twice. Its patients would count at two hospitals.")
        names = [path.name.partition(".")[0] for path in paths]
        if len(set(names)) < len(given):
            names = [path.parent.name for path in paths]
        if len(set(names)) < len(given):
            names = [f"hospital {number}" for number in range(1, len(given) + 1)]
        given = dict(zip(names, given, strict=True))
    return {
        str(name): Table(
            each, "hospital", f"The table of {name}" if len(given) > 1 else "The table", whole
        )
        for name, each in given.items()
    }


@dataclass(frozen=True)
class Share:
    """One hospital's `rows` of the labelled `table` of that name, and how many `patients` they hold."""

    table: str
    rows: Ints
    patients: int
    source: str


@dataclass(frozen=True)
class Assignment:
    """Where each record goes. `most_hospitals` is the most that hold any one patient."""

    shares: dict[str, Share]
    pool: Records
    test: Records | None
    most_hospitals: int

    def deal(self, tables: dict[str, Records]) -> Split:
        """Give each hospital its records. This empties `tables`, so that none is held twice."""
        hospitals, alone = {}, len(tables) == 1
        for name in list(tables):
            own = {site: share for site, share in self.shares.items() if share.table == name}
            rows, first = np.concatenate([np.zeros(0, int), *(s.rows for s in own.values())]), 0
            columns, length = dict(tables[name].table.items()), len(tables[name])
            rest = replace(tables.pop(name), table=pd.DataFrame(index=range(length)))
            moved = {each: columns.pop(each).array.take(rows) for each in list(columns)}
            dealt = replace(rest.take(rows), table=pd.DataFrame(moved, copy=False))
            for site, share in own.items():
                hospitals[site] = dealt.take(first + np.arange(len(share.rows)), share.source)
                first += len(share.rows)
        return Split(_Slices(hospitals, dealt) if alone else hospitals, self.pool, self.test)


def assign(
    tables: dict[str, Records],
    settings: Settings,
    generator: np.random.Generator,
    *,
    pool: Records | None,
    test: Records | None,
) -> Assignment:
    """Without a pool, patients are set aside for one, and for a test set if there is none.

    A validation needs neither.
    """
    data, dealt = settings.data, settings.running.hospitals
    if data.site and len(tables) > 1:
        raise InputError("Several files are one hospital each, so --site does not apply.")
    if dealt and (data.site or len(tables) > 1):
        given = "--site names" if data.site else "Several files are"
        raise InputError(f"{given} the hospitals already, so --hospitals does not apply.")
    patients = _patients(tables, data.patient)
    count = max(int(each.max()) for each in patients.values()) + 1
    place, held_by = generator.permutation(count), np.zeros(count, np.int16)
    wanted = 0 if pool or settings.method.validate else round(SET_ASIDE * count)
    aside = min(wanted, MAX_POOL)
    tested = aside if test else aside + min(wanted, MAX_TESTED)
    if dealt and dealt > count - tested:
        raise InputError(
            f"--hospitals {dealt} is more than the {count - tested:,} patients to deal."
        )
    shares, for_pool, for_test = {}, [], []
    for name, records in tables.items():
        own = place[patients[name]]
        for_pool.append(records.take(np.flatnonzero(own < aside)))
        for_test.append(records.take(np.flatnonzero((aside <= own) & (own < tested))))
        sites, names = _sites(records, name, own, settings, alone=len(tables) == 1)
        kept = np.flatnonzero(own >= tested)
        kept = kept[np.argsort(sites[kept].astype(np.int16), kind="stable")]
        ends = np.bincount(sites[kept], minlength=len(names)).cumsum()
        for site, rows in zip(names, np.split(kept, ends[:-1]), strict=True):
            if len(held := pd.unique(own[rows])):
                source = records.source if len(tables) > 1 else f"{records.source} ({site})"
                shares[site] = Share(name, rows, len(held), source)
                held_by[held] += 1
    if not pool:
        pool = Records.joined(for_pool, "The pool that was set aside").without(
            *settings.outcome_columns, data.site
        )
        test = test or Records.joined(for_test, "The test set that was set aside")
    return Assignment(shares, pool, test, int(held_by.max()))


def _patients(tables: dict[str, Records], column: str | None) -> dict[str, Ints]:
    """Each row's patient, numbered across all the tables."""
    ends = np.cumsum([len(records) for records in tables.values()])
    numbers = patient_numbers(list(tables.values()), column) if column else np.arange(ends[-1])
    return dict(zip(tables, np.split(numbers, ends[:-1]), strict=True))


def _sites(
    records: Records, name: str, place: Ints, settings: Settings, *, alone: bool
) -> tuple[Ints, list[str]]:
    """Each row's hospital, and the hospitals' names."""
    if not alone:
        return np.zeros(len(records), int), [name]
    if not (column := settings.data.site):
        dealt = settings.running.hospitals or DEALT_HOSPITALS
        return place % dealt, [f"hospital {at + 1}" for at in range(dealt)]
    spelt = cells.distinct(records.column(column))
    # NA is as good a name for a site as any, so only case and spacing are evened out.
    sites, keys = pd.factorize(np.array([text.casefold() for text in spelt.spellings]), sort=True)
    if blank := int(np.isin(sites[spelt.places], np.flatnonzero(keys == "")).sum()):
        raise InputError(f"{records.source}: column {column!r} is blank in {blank:,} of its rows.")
    check_limit(len(keys) - 1, MAX_HOSPITALS, f"hospitals in column {column!r}")
    names = dict(zip(sites[::-1].tolist(), spelt.spellings[::-1], strict=True))
    return sites[spelt.places], [names[at] for at in range(len(keys))]
