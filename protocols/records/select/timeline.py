"""One record a patient, made from events alone: when they enter the cohort, and their outcome.

Everyone has a row, whether or not they enter, and no code that a study names can cause a fault.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.events.layout import (
    PATIENT_IDS,
    Layout,
    Unread,
    first_of,
    laid_out,
    unread_faults,
)
from protocols.records.events.settings import ENTRY_TIME, EventSettings
from protocols.records.events.tables import EventTable, event_tables, is_meds
from protocols.records.faults import Fault, raise_faults
from protocols.records.read import omop
from protocols.records.read.clock import SECONDS, Clock
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import tables_in
from protocols.records.read.headers import folded, matching, plain
from protocols.records.read.times import BLANK, OFFSET, Times, as_column, parse_times
from protocols.records.records import Records
from protocols.records.select.cohort import DAYS_AT_RISK, OUTCOME_TIME, CohortRules

MEDS_BIRTH = "meds_birth"
MAX_PARTS = 32  # summaries of chunks that are held before they are merged
Matcher = Callable[[str], bool]


def timeline_records(
    path: Path,
    rules: CohortRules,
    series: EventSettings,
    saved_as: FileFormat,
    *,
    patient: str,
    label: str | None,
    censored: bool,
    observer: Observer,
    faults: list[Fault],
) -> Records:
    """The patients of an OMOP or MEDS dataset, or of any tables of events.

    Without a `label`, the records have no outcome, and are only of the patients who enter.
    """
    cdm = omop.tables_by_name(tables_in(path))
    codes = [
        omop.with_descendants(each, cdm, saved_as, observer) if cdm and each else each
        for each in (rules.entry_codes, rules.outcome_codes)
    ]
    tables = event_tables(path, saved_as, id_column=patient, patient=patient)
    unread: Unread = []
    times = _scan(tables, series, patient, unread, entry=codes[0], outcome=codes[1])
    table = pd.DataFrame({patient: times.index})
    if cdm:
        table, times = _omop_people(cdm, times, patient, series, saved_as, unread)
    faults += unread_faults(unread, times.index)
    faults += _kind_faults(times, path, dated=bool(cdm))
    kinds = np.where(times["least_kind"] == times["kind"], times["kind"], BLANK)
    times.loc[kinds == BLANK, ["entry", "outcome"]] = np.nan
    entry, outcome = times["entry"].to_numpy(), times["outcome"].to_numpy()
    names = [*table.columns, ENTRY_TIME, OUTCOME_TIME, DAYS_AT_RISK, *filter(None, [label])]
    if cdm or is_meds(path):
        names.append("age")
    if shared := [name for name, count in Counter(map(plain, names)).items() if count > 1]:
        raise InputError(
            f"Records made from events have a column {shared[0]!r} already. Give the label and "
            "the patient column other names."
        )
    if cdm or is_meds(path):
        table["age"] = np.round((entry - times["birth"].to_numpy()) / SECONDS["years"], 1)
    table[ENTRY_TIME] = as_column(Times(entry, kinds))
    if label is None:
        if not len(entered := np.flatnonzero(~np.isnan(entry))):
            raise_faults(faults)
            raise InputError(f"Nobody in {path} has an event of {', '.join(rules.entry_codes)}.")
        return Records(table, str(path)).take(entered)
    closes, follow_up = entry + 3600 * series.closes, 3600 * (rules.follow_up or np.inf)
    happened = outcome - closes < follow_up
    at_risk = np.minimum(np.where(happened, outcome, times["last"]) - closes, follow_up)
    # Only a CDM says until when a patient was observed. Elsewhere no event means no outcome.
    lost = ~happened & ~(at_risk >= (follow_up if rules.follow_up else 0)) & bool(cdm)
    lost &= not censored  # A time to an event keeps them, for as long as they were at risk.
    table[OUTCOME_TIME] = as_column(Times(outcome, kinds))
    table[DAYS_AT_RISK] = np.maximum(at_risk, 0) / SECONDS["days"]
    table[label] = np.where(lost | np.isnan(entry), np.nan, happened)
    return Records(table, str(path))


def _kind_faults(times: pd.DataFrame, path: Path, *, dated: bool) -> list[Fault]:
    """Return the faults of times that are missing, or are not all offsets or all dates."""
    least, most = times["least_kind"].to_numpy(), times["kind"].to_numpy()
    timed, kinds = ~np.isnan(most), set(np.r_[least, most][np.r_[least, most] > BLANK])
    text = (
        f"The times in {path} must all be offsets, or all be dates. If only some dates name their "
        "zone, give the others' with --timezone."
    )
    found = [
        Fault(text, least < most, stops=len(kinds) > 1),
        Fault(text, ~timed, timed, stops=not kinds),
    ]
    if dated:
        text = f"The dates in {path} are numbers. Give their format, as in --dates %Y%m%d."
        found.append(Fault(text, most == OFFSET, stops=kinds == {OFFSET}))
    return found


def _matcher(patterns: Collection[str], series: EventSettings) -> Matcher:
    """Whether a code, or the variable that the study files it under, is one of `patterns`."""
    exact, variable_of = set(map(folded, patterns)), series.variable_of
    globs = [each for each in patterns if set(each) & set("*?[")]

    @cache
    def matches(code: str) -> bool:
        own = {folded(code), cells.key(code)}
        names = own | {variable_of[each] for each in own & variable_of.keys()}
        return bool(code and (names & exact or matching(names, globs)))

    return matches


def _occurs(chunk: pd.DataFrame, layout: Layout, matches: Matcher, missing: Sequence[str]) -> Bools:
    """Which rows are an event of the matching codes. A value of 0 or "no" says that it is not."""
    found = np.zeros(len(chunk), bool)
    for name in filter(matches, layout.wide):
        found |= np.nan_to_num(cells.numbers_or_truths(chunk[name], missing)) != 0
    if layout.variable:
        codes = cells.distinct(chunk[layout.variable], keep_zeros=True)
        found = np.array([matches(each) for each in codes.spellings])[codes.places]
        if layout.value:
            found[found] = cells.numbers_or_truths(chunk[layout.value][found], missing) != 0
    return found


def _scan(
    tables: Sequence[EventTable],
    series: EventSettings,
    patient: str,
    unread: Unread,
    *,
    entry: Collection[str],
    outcome: Collection[str],
) -> pd.DataFrame:
    """Return each patient's times in seconds, by id, and the least and most of their kinds.

    The times are first, last, birth, entry and outcome. NaN is never.
    """
    matchers = [_matcher(each, series) for each in (entry, outcome, [MEDS_BIRTH])]
    earliest = dict.fromkeys(("first", "entry", "birth", "least_kind"), "min")
    earliest |= {"last": "max", "kind": "max"}
    parts, outcomes = [], []
    for table in tables:
        for chunk, layout, clock in laid_out(
            table, (), series, record=patient, patient=patient, unread=unread
        ):
            if (usual := first_of(chunk, PATIENT_IDS)) not in (None, layout.record):
                raise InputError(
                    f"{table.name} names its patients in column {usual!r}, so records by "
                    f"{layout.record!r} could split one patient. Use --patient {usual!r}."
                )
            ids = cells.identifiers(chunk[layout.record])
            times = _times(chunk[layout.time or ""], ids, clock, table.name, unread)
            enters, ends, born = (_occurs(chunk, layout, m, series.not_measured) for m in matchers)
            seconds, kinds = times.seconds, np.where(times.kinds == BLANK, np.nan, times.kinds)
            own = pd.DataFrame({"id": ids.array, "first": _where(~born, seconds), "last": seconds})
            own = own.assign(entry=_where(enters, seconds), birth=_where(born, seconds))
            own = own.assign(least_kind=kinds, kind=kinds)
            parts.append(own.groupby("id").agg(earliest))
            outcomes.append(own[ends])
            if len(parts) > MAX_PARTS:
                parts = [pd.concat(parts).groupby("id").agg(earliest)]
    nobody = pd.DataFrame({"id": pd.array([], "str")} | {name: [] for name in earliest})
    # Those whose files could not be read are patients all the same.
    parts += [
        nobody.set_index("id").reindex(ids) for ids in (nobody["id"], *(i for _, i in unread))
    ]
    found = pd.concat(parts).groupby(level=0).agg(earliest).drop(index="", errors="ignore")
    if not entry:
        found["entry"] = found["first"].mask(found["kind"] == OFFSET, 0.0)
    ended = pd.concat([nobody, *outcomes])
    # Where the outcome is a second admission, say, the one that gives entry is not it.
    ended = ended[ended["entry"].to_numpy() != found["entry"].reindex(ended["id"]).to_numpy()]
    return found.assign(outcome=ended.groupby("id")["last"].min())


def _times(column: pd.Series, ids: pd.Series, clock: Clock, source: str, unread: Unread) -> Times:
    faults: list[Fault] = []
    times = parse_times(column, clock, source, faults)
    unread += [(fault.text, ids[fault.rows].drop_duplicates()) for fault in faults]
    return times


def _where(rows: Bools, seconds: Floats) -> Floats:
    return np.where(rows, seconds, np.nan)


def _omop_people(
    cdm: omop.Tables,
    times: pd.DataFrame,
    patient: str,
    series: EventSettings,
    saved_as: FileFormat,
    unread: Unread,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Everyone in `person`, with their times. `last` is the end of the period that they enter in."""
    wanted = [omop.PERSON, "year_of_birth", *omop.DEMOGRAPHICS]
    people = omop.columns_of(cdm, "person", wanted, saved_as)
    ids = cells.identifiers(people.pop(omop.PERSON))
    born = (cells.numbers(people.pop("year_of_birth")) + 0.5 - 1970) * SECONDS["years"]
    wanted = [omop.PERSON, "observation_period_start_date", "observation_period_end_date"]
    periods = omop.columns_of(cdm, "observation_period", wanted, saved_as)
    owner = cells.identifiers(periods[omop.PERSON])
    start, end = (
        _times(periods[name], owner, series, "observation_period", unread).seconds
        for name in wanted[1:]
    )
    end = end + SECONDS["days"]
    entry = times["entry"].reindex(owner).to_numpy()
    last = pd.Series(_where((start <= entry) & (entry < end), end)).groupby(owner).max()
    times = times.reindex(ids).assign(birth=born, last=last.reindex(ids).to_numpy())
    return pd.concat([ids.rename(patient), people], axis="columns"), times
